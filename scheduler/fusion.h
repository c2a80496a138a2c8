#pragma once

#include "scheduler/plan.h"
#include "scheduler/storage.h"
#include "scheduler/task_graph.h"

namespace cupola {

struct Fused {
  std::vector<Task> tasks;  // In the order in which they run.
  std::vector<Refusal> refusals;
};

// Makes a kernel for each stored value, and merges each into the kernels that produce or also read its operands.
Fused fuse(const Graph& graph, Storage& storage, const IsGpu& is_gpu);

}  // namespace cupola
