#include "kernels/cuda/loops/staged_rows.h"

namespace cupola::cuda {

StagedRows::StagedRows(LoopWriter& out, const PersistentRows& schedule, const Index& row)
    : out_(out), schedule_(schedule), spans_(spans_of(out.kernel())) {
  const int threads = threads_of_span(schedule);
  const int rows = threads / schedule.lanes;
  out.line("const int copier = thread_index() % {}, row_in_span = copier / {};", threads, schedule.lanes);
  first_row_ = out.define("first_row", out.rows(), out.text(row) + " - row_in_span");
  // The threads that have no row have returned.
  const Index present = out.rows().known_multiple() % rows == 0 ? rows : min(out.rows() - first_row_, rows);
  out.line("const int copiers = {}, span = {}, own_start = row_in_span * {};", out.text(present * schedule.lanes),
           out.text(present * out.columns()), out.text(out.columns()));
}

void StagedRows::declare(const std::string& name, int buffer, const Index& address) {
  const int words = bytes_of_span(out_.kernel(), schedule_, buffer) / size_of(DType::I64);
  const int threads = threads_of_span(schedule_);
  const std::string pointer = out_.pointer(buffer);
  out_.line("SHARED(u64, {}_memory, {});", name, words * schedule_.threads / threads);
  out_.line("const auto {}_rows = {} + ({});", name, pointer,
            out_.text(Body(out_, {first_row_, 0}).at_points(address)));
  out_.line("const auto {0} = place_to_stage({0}_memory + thread_index() / {1} * {2}, {0}_rows);", name, threads,
            words);
}

int StagedRows::turns(int buffer) const {
  const int64_t blocks = ceil_div(bytes_of_row(out_.kernel(), schedule_, buffer) + kAlignment - 1, kAlignment);
  return static_cast<int>(ceil_div(blocks, schedule_.lanes));
}

void StagedRows::meet() { out_.line("{}", schedule_.lanes > kWarp ? "sync_block();" : "sync_warp();"); }

void StagedRows::copy_in() {
  for (const ScalarId id : spans_.loads) {
    const Scalar& load = out_.kernel().scalars[id];
    declare(fmt::format("loaded{}", id), load.buffer, load.index);
    out_.line("stage_in<{1}>(loaded{0}, loaded{0}_rows, span, copier, copiers);", id, turns(load.buffer));
  }
  for (const int number : spans_.stores) {
    const Store& store = out_.kernel().stores[number];
    declare(fmt::format("stored{}", number), store.buffer, store.address);
  }
  if (!spans_.loads.empty()) meet();
}

void StagedRows::bind_loads(Body& body) const {
  const std::string column = out_.text(body.points().column);
  for (const ScalarId id : spans_.loads)
    body.bind(id, {fmt::format("load_staged<{}>(loaded{} + (own_start + {}))", kRowVector, id, column), kRowVector});
}

std::vector<int> StagedRows::store(Body& body, std::vector<int> stores) const {
  const Points& points = body.points();
  for (const int number : spans_.stores) {
    if (std::erase(stores, number) == 0) continue;
    const Store& store = out_.kernel().stores[number];
    const std::string value = body.vector(store.value);
    out_.line("store<{}>(stored{} + (own_start + {}), {}{});", size_of(out_.kernel().buffers[store.buffer].dtype),
              number, out_.text(points.column), value, points.count.empty() ? "" : ", " + points.count);
  }
  return stores;
}

void StagedRows::copy_out() {
  if (!spans_.stores.empty()) meet();
  for (const int number : spans_.stores) {
    out_.line("stage_out<{1}>(stored{0}_rows, stored{0}, span, copier, copiers);", number,
              turns(out_.kernel().stores[number].buffer));
  }
}

}  // namespace cupola::cuda
