#pragma once

#include "scheduler/cuda/schedule.h"

// The rules behind the schedules of loop kernels.
namespace cupola::cuda {

std::vector<LoopSchedule> pointwise_schedules(const LoopKernel& kernel, const Target& target, Sizes sizes);
// None unless the kernel is a stencil.
std::vector<LoopSchedule> stencil_schedules(const LoopKernel& kernel, const Target& target, Sizes sizes);
std::vector<LoopSchedule> row_schedules(const LoopKernel& kernel, const Target& target, Sizes sizes);
std::vector<LoopSchedule> column_schedules(const LoopKernel& kernel, Sizes sizes);

// The lanes that share a row of that length.
int lanes_for(int64_t columns);
// The runs of a column reduction of so many terms, if a block takes `depth` of them.
Runs cut_into_runs(int64_t terms, int depth);
// Whether a row kernel has the registers for its totals, and rows enough to fill a GPU although they go in runs.
bool carries_totals_well(const LoopKernel& kernel, Sizes hints);
// The rows that a thread should take at once for its accesses to be 128 bits wide.
int vector_along_rows(const LoopKernel& kernel, Sizes sizes);
// The index in lane `lane` of any vector of so many rows that starts at a multiple of that.
Index in_vector(const LoopKernel& kernel, const Index& index, int vector, const Index& lane);
// Whether the scalars are the same throughout each such vector.
bool are_same_in_vectors(const LoopKernel& kernel, std::vector<ScalarId> scalars, int vector);
// The least power of two that is at least `value`, but within [low, high].
int power_of_two_above(int64_t value, int low, int high);

}  // namespace cupola::cuda
