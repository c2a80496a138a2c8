#pragma once

#include "scheduler/cuda/schedule.h"

namespace cupola::cuda {

// Looking a bias up can take longer than the attention. If every sequence would look up the same, this lets a block
// take several, and keep the bias in shared memory. That may lower the schedule's resident blocks.
void keep_batch_biases(TiledAttention& schedule, const AttentionKernel& kernel, const Target& target, Sizes sizes);

}  // namespace cupola::cuda
