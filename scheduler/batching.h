#pragma once

#include "scheduler/plan.h"
#include "scheduler/storage.h"
#include "scheduler/task_graph.h"

namespace cupola {

// Where a GPU would do the same pointwise work on many sets of tensors, as in an optimizer's step, makes those the
// parts of a few kernels. The tasks come and go in the order in which they run.
std::vector<Task> batch_alike(std::vector<Task> tasks, const Graph& graph, const Storage& storage, const IsGpu& is_gpu);

}  // namespace cupola
