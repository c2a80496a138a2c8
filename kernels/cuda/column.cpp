// Reductions across rows of memory. The columns are cut into chunks of a fixed length. In a chunk, column c goes to
// lane c % lanes, and the lanes are merged by halves. A second launch reduces the chunks in the same way.
#include "kernels/cuda/families.h"

namespace cupola::cuda {
namespace {

// A block's threads: side by side along the rows, and `lanes` deep.
class Sheet {
 public:
  Sheet(Writer& out, const Pass& pass, int vector, int lanes, int threads, const Index& chunks)
      : out_(out), pass_(pass), vector_(vector), lanes_(lanes), threads_(threads), across_(threads / lanes) {
    const Index vectors = ceil_div(out.rows(), vector);
    const Shape grid = {chunks, ceil_div(vectors, across_)};
    blocks_ = product(grid);
    const std::vector<Index> block = unflatten(out.define("block", blocks_, "block_index()"), grid, all_axes(2));
    chunk_ = out.define("chunk", chunks, out.text(block[0]));
    out.line("const idx player = thread_index() / {};", across_);
    const std::string at = fmt::format("{} + thread_index() % {}", out.text(block[1] * across_), across_);
    row_ = vector * out.define("at", vectors, at);
    out.line("const bool active = at < {};", out.text(vectors));
    count_ = count_within(out, out.rows(), row_, vector);
    for (const ScalarId fold : pass.folds) {
      out.line("auto fold{} = {}::start();", fold, accumulator_type(out.kernel(), fold, vector));
    }
  }

  const Index& row() const { return row_; }
  const Index& chunk() const { return chunk_; }
  Points points(const Index& column) const { return {row_, column, Points::Along::Rows, vector_, count_}; }
  std::string each_lane() const {
    return fmt::format("LANES({}) {}", vector_, count_.empty() ? "" : "if (lane < count) ");
  }

  // Merges the lanes, and opens the scope of the threads that hold the totals.
  void open_totals() {
    int largest = 0;
    for (const ScalarId fold : pass_.folds) largest = std::max(largest, accumulator_bytes(out_.kernel(), fold));
    if (lanes_ > 1 && largest > 0) {
      out_.line("SHARED(u64, exchange, {});", threads_ / 2 * vector_ * largest / 8);
      for (const ScalarId fold : pass_.folds) out_.line("fold_down<{}, {}>(fold{}, exchange);", across_, lanes_, fold);
    }
    out_.open("if (active && player == 0)");
  }

  void store_totals(const std::vector<int>& stores) {
    Body body(out_, points(0));
    for (const ScalarId fold : pass_.folds) body.bind(fold, {fmt::format("fold{}.result()", fold), vector_});
    body.store(stores);
  }

  Function finish() {
    out_.close();
    return {out_.take_lines(), blocks_, threads_};
  }

 private:
  Writer& out_;
  const Pass& pass_;
  int vector_;
  int lanes_;
  int threads_;
  int across_;
  Index blocks_;
  Index chunk_;
  Index row_;
  std::string count_;
};

void print_sweep(Writer& out, const Sheet& sheet, const Pass& pass) {
  const Kernel& kernel = out.kernel();
  const Schedule& schedule = out.schedule();
  out.open("if (active)");
  Body per_row(out, sheet.points(0));
  for (const ScalarId id : pass.row_values) per_row.value(id);
  const Index start = sheet.chunk() * schedule.chunk;
  const std::string first = out.text(start);
  const std::string end = out.text(schedule.chunk == 0 ? out.columns() : min(start + schedule.chunk, out.columns()));
  out.line("UNROLL({})", kernel.scalars.size() < 16 ? 8 : kernel.scalars.size() < 64 ? 4 : 1);
  out.open("for (idx column = {} + player; column < {}; column += {})", first, end, schedule.lanes);
  Body body(out, sheet.points(out.variable("column", out.columns())), &per_row);
  for (const ScalarId fold : pass.folds) {
    const std::string operand = body.vector(kernel.scalars[fold].operands[0]);
    out.line("fold{}.add({}, {});", fold, operand, body.columns());
  }
  body.store(pass.stores);
  out.close();
  out.close();
}

}  // namespace

Printed print_column(Writer& out) {
  const Kernel& kernel = out.kernel();
  const Schedule& schedule = out.schedule();
  const Stages stages = stages_of(kernel);
  const Pass& pass = stages.passes.at(0);
  const Index chunks = schedule.chunk == 0 ? 1 : ceil_div(out.columns(), schedule.chunk);

  Sheet sheet(out, pass, schedule.vector, schedule.lanes, schedule.threads, chunks);
  print_sweep(out, sheet, pass);
  sheet.open_totals();
  if (schedule.chunk == 0) {
    sheet.store_totals(stages.row_stores);
    return {{sheet.finish()}};
  }

  Printed printed;
  std::map<ScalarId, std::string> partials;
  for (const ScalarId fold : pass.folds) {
    const std::string offset = out.text(printed.workspace_bytes);
    partials[fold] = fmt::format("scratch<{}>({} + {})", accumulator_type(kernel, fold, 1), out.workspace(), offset);
    const Index bytes = chunks * out.rows() * accumulator_bytes(kernel, fold);
    printed.workspace_bytes = printed.workspace_bytes + ceil_div(bytes, kAlignment) * kAlignment;
    out.line("{}{}[{} + lane] = fold{}.lane(lane);", sheet.each_lane(), partials[fold],
             out.text(sheet.chunk() * out.rows() + sheet.row()), fold);
  }
  printed.functions.push_back(sheet.finish());

  Sheet last(out, pass, 1, schedule.final_lanes, std::max(schedule.final_lanes * 8, 128), 1);
  out.line("UNROLL(8)");
  out.open("for (idx part = player; active && part < {}; part += {})", out.text(chunks), schedule.final_lanes);
  const std::string address = out.text(out.variable("part", chunks) * out.rows() + last.row());
  for (const ScalarId fold : pass.folds) out.line("fold{}.merge({}[{}]);", fold, partials[fold], address);
  out.close();
  last.open_totals();
  last.store_totals(stages.row_stores);
  printed.functions.push_back(last.finish());
  return printed;
}

}  // namespace cupola::cuda
