#pragma once

#include <variant>

#include "ir/graph/graph.h"
#include "ir/kernel/kernel.h"
#include "scheduler/target.h"

namespace cupola {

struct MatmulContext {
  const Graph& graph;
  const std::vector<NodeId>& owner;  // Storage::owner.
  const std::vector<bool>& is_running_sum;
  const TargetAt& target_at;
};

// One kernel that does the work of both, or why there is none. The reason is empty where nobody would expect one.
using MergedMatmul = std::variant<MatmulKernel, std::string_view>;

// At least one is a matmul. `second` may read what `first` stores, but not the other way round.
MergedMatmul merge(const Kernel& first, const Kernel& second, const MatmulContext& context);

// Also drops the products, scalars and buffers that only those stores need.
MatmulKernel without_unread_stores(const MatmulKernel& kernel, const std::function<bool(const Store&)>& is_read);

}  // namespace cupola
