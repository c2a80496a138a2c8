#pragma once

#include <optional>
#include <vector>

#include "ir/graph/graph.h"

namespace cupola {

// Which values get memory before fusion. The others are computed again by each kernel that reads them.
// Fusion later removes the stores that no other kernel reads.
struct Storage {
  std::vector<NodeId> slot_of;  // kNoNode for a value with no memory. Several nodes may share a slot.
  // For each slot: its strides, or nothing while its kernel is still free to choose them.
  std::vector<std::optional<Shape>> strides;
  // For each slot: the slot that owns the memory, which is another one for a view.
  std::vector<NodeId> owner;
  std::vector<bool> is_running_sum;  // Its kernel must not wait for its reader's.

  bool is_stored(NodeId id) const { return slot_of[id] != kNoNode; }
};

Storage choose_storage(const Graph& graph);

}  // namespace cupola
