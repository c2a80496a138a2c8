#pragma once

#include "scheduler/cuda/schedule.h"

// Rows of odd length start at any address. The rows of a warp, or the one row of a block, lie together in memory, so
// they can go through shared memory in aligned blocks.
namespace cupola::cuda {

// The loads and stores that would gain by that.
struct Spans {
  std::vector<ScalarId> loads;
  std::vector<int> stores;
};
Spans spans_of(const LoopKernel& kernel);

// The threads that copy rows together.
inline int threads_of_span(const PersistentRows& schedule) { return std::max(schedule.lanes, kWarp); }
// What one row may take of a tensor.
int bytes_of_row(const LoopKernel& kernel, const PersistentRows& schedule, int buffer);
// What those threads need in shared memory for a tensor.
int bytes_of_span(const LoopKernel& kernel, const PersistentRows& schedule, int buffer);
// Whether there is anything to stage, and a block has room for it.
bool can_stage(const LoopKernel& kernel, const PersistentRows& schedule);

}  // namespace cupola::cuda
