// Rows that are added to places which an index gives. Indices are often sorted, and atomics on one address take turns.
#include "kernels/cuda/loops/families.h"

namespace cupola::cuda {
namespace {

// First those that wait for no load, then those that wait only for these, and so on.
std::vector<std::vector<ScalarId>> loads_in_waves(const LoopKernel& kernel) {
  std::vector<std::vector<ScalarId>> waves;
  std::vector<size_t> waves_until(kernel.scalars.size());
  for (ScalarId id = 0; id < std::ssize(kernel.scalars); ++id) {
    const Scalar& scalar = kernel.scalars[id];
    for (const ScalarId input : inputs_of(scalar)) waves_until[id] = std::max(waves_until[id], waves_until[input]);
    if (scalar.kind != ScalarKind::Load || scalar.index.is_uniform()) continue;
    waves.resize(std::max(waves.size(), waves_until[id] + 1));
    waves[waves_until[id]++].push_back(id);
  }
  return waves;
}

}  // namespace

Printed print(LoopWriter& out, const ScatteredRows& schedule) {
  const int64_t pieces = schedule.width / schedule.vector;
  const Index lines = ceil_div(out.rows(), schedule.width);
  const Index threads = ceil_div(lines, schedule.steps) * pieces;
  out.line("const idx spot = idx(block_index()) * {} + thread_index();", schedule.threads);
  const Index piece = out.define("piece", pieces, fmt::format("spot % {}", pieces));
  const auto each_step = [&](const std::function<void(Body&)>& work) {
    out.open("STEPS({})", schedule.steps);
    const Index line = out.define("line", lines, fmt::format("spot / {} * {} + step", pieces, schedule.steps));
    const Index first = line * schedule.width + piece * schedule.vector;
    const std::string place = out.text(first);
    out.line("if ({} >= {}) continue;", place, out.text(out.rows()));
    Body body(out, {.row = first, .lanes = schedule.vector, .run = "run"});
    work(body);
    out.close();
  };
  Held held(schedule.steps, schedule.vector);
  for (const std::vector<ScalarId>& wave : loads_in_waves(out.kernel())) held.sweep(out, each_step, wave);
  out.line("AtomicRun run{{{}}};", out.pointer(out.kernel().stores.at(0).buffer));
  held.sweep(out, each_step, {}, [](Body& body) { body.store({0}); });
  out.line("run.flush();");
  return {{{out.take_lines(), ceil_div(threads, schedule.threads), schedule.threads}}};
}

}  // namespace cupola::cuda
