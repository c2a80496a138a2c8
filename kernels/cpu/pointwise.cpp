#include "kernels/cpu/families.h"

namespace cupola {

void print_pointwise(Writer& out, const Lines& lines, Phases& phases) {
  const Schedule& schedule = out.schedule();
  const std::vector<int> stores = all_axes(static_cast<int>(out.kernel().stores.size()));
  const VectorLoop loop(out, out.rows());
  const Index parts = max(loop.parts(schedule.steps), 1);
  const Index block =
      phases.open(lines.count * loop.parts(schedule.steps), min(out.rows(), Index(schedule.steps) * schedule.vector));
  if (!(lines.count == 1)) out.line("const idx line = {};", out.text(block / parts));
  Body outer(out, {});
  hoist_from_line(out.kernel(), outer);
  loop.part(lines.count == 1 ? block : block % parts, schedule.steps).print([&](const VectorStep& step) {
    Body(out, {step.first, 0, Points::Along::Rows, schedule.vector, step.count}, &outer).store(stores);
  });
  phases.close();
}

void print_tiled(Writer& out, Phases& phases) {
  const Kernel& kernel = out.kernel();
  const Schedule& schedule = out.schedule();
  const int edge = schedule.vector;
  const VectorLoop loop(out, out.rows());
  const Index bands = ceil_div(out.columns(), edge);
  // Neighbouring blocks take neighbouring bands of lines, so the transposed loads move forwards through memory.
  const Index block = phases.open(bands * loop.parts(schedule.steps), min(out.rows(), schedule.steps * edge) * edge);
  const Index top = edge * out.define("band", bands, out.text(block % max(bands, 1)));
  const bool full = out.columns().known_multiple() % edge == 0;
  const std::string height = full ? fmt::to_string(edge) : "height";
  if (!full) out.line("const idx height = least({}, {});", edge, out.text(out.columns() - top));

  loop.part(block / max(bands, 1), schedule.steps).print([&](const VectorStep& step) {
    for (const ScalarId id : schedule.transposed) {
      out.line("{} tile{}[{}]{};", vector_type(kernel.scalars[id].dtype, edge), id, edge,
               step.count.empty() ? "" : " = {}");
    }
    out.open("for (idx across = 0; across < {}; ++across)", step.count.empty() ? fmt::to_string(edge) : step.count);
    const Index row = step.first + out.variable("across", edge);
    Body loads(out, {row, top, Points::Along::Columns, edge, full ? "" : height});
    for (const ScalarId id : schedule.transposed) out.line("tile{}[across] = {};", id, loads.vector(id));
    out.close();
    for (const ScalarId id : schedule.transposed) out.line("transpose(tile{});", id);

    out.open("for (idx down = 0; down < {}; ++down)", height);
    Body body(out, {step.first, top + out.variable("down", edge), Points::Along::Rows, edge, step.count});
    for (const ScalarId id : schedule.transposed) body.bind(id, {fmt::format("tile{}[down]", id), edge});
    body.store(all_axes(static_cast<int>(kernel.stores.size())));
    out.close();
  });
  phases.close();
}

}  // namespace cupola
