#pragma once

#include "scheduler/fusion/recompute.h"

namespace cupola {

// Marks the partial sums that must be stored at once. Autograd adds up a shared weight's gradient one product at a
// time, and one kernel at the end would keep all those products alive.
std::vector<bool> running_sums_in(const Graph& graph, const Users& users);

}  // namespace cupola
