#pragma once

#include <vector>

#include "ir/kernel/loop.h"

namespace cupola {

// What a thread keeps in registers when it holds its share of the work instead of reading it again.
struct LiveValues {
  std::vector<ScalarId> early;  // Loads that are issued for all of the thread's steps before any is used.
  std::vector<ScalarId> kept;   // Values that this pass computes, early loads aside, and that a later pass needs.
};

// One entry for each pass.
std::vector<LiveValues> live_values_of(const LoopKernel& kernel, const Stages& stages);
// The loads that all rows share, such as a norm's weight, and that wait for no other value.
std::vector<ScalarId> shared_loads(const LoopKernel& kernel, const Stages& stages);
// Those that give one value for a whole vector, such as the weight of an image's channel.
std::vector<ScalarId> loads_for_whole_vectors(const LoopKernel& kernel, const Stages& stages);
// The most bytes that are held at once, for each column.
int bytes_held(const LoopKernel& kernel, const Stages& stages);

// What is read for each element, apart from what all rows share.
int bytes_streamed(const LoopKernel& kernel);

// An upper bound on sizeof of the accumulator of one lane.
int accumulator_bytes(const KernelBody& kernel, ScalarId fold);

}  // namespace cupola
