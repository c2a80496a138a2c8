#include "scheduler/cuda/staged_rows.h"

namespace cupola::cuda {
namespace {

constexpr int kMostStagedBytes = 44 << 10;  // A block may declare 48 KiB, and its reductions need some.

bool is_span(const LoopKernel& kernel, int buffer, const Index& address) {
  const int size = size_of(kernel.buffers[buffer].dtype);
  return kernel.columns != 1 && kernel.columns.known_multiple() * size % kAlignment != 0 &&
         !kernel.buffers[buffer].by_value && (address - kernel.row() * kernel.columns - kernel.column()).is_uniform();
}

}  // namespace

Spans spans_of(const LoopKernel& kernel) {
  Spans spans;
  for (ScalarId id = 0; id < std::ssize(kernel.scalars); ++id) {
    const Scalar& load = kernel.scalars[id];
    if (is_direct_load(load) && is_span(kernel, load.buffer, load.index)) spans.loads.push_back(id);
  }
  for (const int number : all_stores(kernel)) {
    const Store& store = kernel.stores[number];
    const bool is_plain = store.per_column && store.guard == kNoScalar && store.update == Update::Distinct;
    if (is_plain && is_span(kernel, store.buffer, store.address)) spans.stores.push_back(number);
  }
  return spans;
}

int bytes_of_row(const LoopKernel& kernel, const PersistentRows& schedule, int buffer) {
  const int64_t columns = kernel.columns.constant().value_or(schedule.lanes * schedule.steps * kRowVector);
  return static_cast<int>(columns) * size_of(kernel.buffers[buffer].dtype);
}

int bytes_of_span(const LoopKernel& kernel, const PersistentRows& schedule, int buffer) {
  const int rows = threads_of_span(schedule) / schedule.lanes;
  // The span starts within its first block, and its last vector is read whole, with a word to shift from.
  const int bytes = rows * bytes_of_row(kernel, schedule, buffer) + kRowVector * size_of(kernel.buffers[buffer].dtype);
  return static_cast<int>(ceil_div(bytes, kAlignment) + 2) * kAlignment;
}

bool can_stage(const LoopKernel& kernel, const PersistentRows& schedule) {
  const Spans spans = spans_of(kernel);
  int bytes = 0;
  for (const ScalarId load : spans.loads) bytes += bytes_of_span(kernel, schedule, kernel.scalars[load].buffer);
  for (const int store : spans.stores) bytes += bytes_of_span(kernel, schedule, kernel.stores[store].buffer);
  return bytes > 0 && schedule.cluster == 1 &&
         bytes * (schedule.threads / threads_of_span(schedule)) <= kMostStagedBytes;
}

}  // namespace cupola::cuda
