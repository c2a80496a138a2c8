#pragma once

#include "scheduler/schedule.h"

namespace cupola {

// As schedules_for(), which fills in `wide`, `aligned` and `multiples`.
std::vector<Schedule> cuda_schedules(const Kernel& kernel, const Target& target, const Situation& situation);

// The families behind it.
std::vector<Schedule> cuda_pointwise_schedules(const Kernel& kernel, const Target& target, Sizes sizes);
std::vector<Schedule> cuda_row_schedules(const Kernel& kernel, const Target& target, Sizes sizes);
std::vector<Schedule> cuda_matmul_schedules(const Kernel& kernel, const Target& target, Sizes sizes);

// The rows that a thread should take at once for its accesses to be 128 bits wide.
int vector_along_rows(const Kernel& kernel, Sizes sizes);
// The least power of two that is at least `value`, but within [low, high].
int power_of_two_above(int64_t value, int low, int high);

}  // namespace cupola
