#pragma once

#include <vector>

#include "ir/graph/graph.h"

namespace cupola {

// The nodes that use each node, once for each use.
using Users = std::vector<std::vector<NodeId>>;

Users users_in(const Graph& graph);
// Matmuls and attention count as calls.
std::vector<int> calls_before_each(const Graph& graph);

// Marks the computed nodes that must be stored, or are cheaper to store than to compute in every reader.
std::vector<bool> worth_storing(const Graph& graph, const Users& users, const std::vector<bool>& running_sums);

}  // namespace cupola
