#include "scheduler/fusion/storage.h"

#include <algorithm>
#include <unordered_map>

#include "scheduler/fusion/in_place.h"
#include "scheduler/fusion/running_sums.h"

namespace cupola {
namespace {

bool same_layout(const Type& type, const Shape& strides) {
  for (int axis = 0; axis < type.rank(); ++axis) {
    if (!(type.sizes[axis] == 1) && !(type.strides[axis] == strides[axis])) return false;
  }
  return true;
}

std::vector<NodeId> owners_in(const Graph& graph) {
  std::vector<NodeId> owner(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    const NodeId viewed = graph[id].viewed();
    owner[id] = viewed == kNoNode ? id : owner[viewed];
  }
  return owner;
}

}  // namespace

Storage choose_storage(const Graph& graph) {
  const Users users = users_in(graph);
  const std::vector<bool> running_sums = running_sums_in(graph, users);
  std::vector<bool> stored = worth_storing(graph, users, running_sums);
  const std::vector<bool> in_place = scatters_in_place(graph, users, stored);
  Storage storage{std::vector<NodeId>(graph.size(), kNoNode), std::vector<std::optional<Shape>>(graph.size()),
                  owners_in(graph), running_sums};
  std::vector<bool> returned(graph.size());
  std::vector<bool> mutated(graph.size());
  for (const NodeId id : references_in(graph.outputs)) returned[storage.owner[id]] = true;
  for (const Node& node : graph.nodes) {
    for (const NodeId id : node.mutated()) mutated[storage.owner[id]] = true;
  }

  // A tensor takes the slot of the value that it holds, or of an earlier copy, unless it has to be a separate one.
  std::unordered_map<NodeId, NodeId> first_copy;
  const auto slot_of_tensor = [&](NodeId id) {
    const Node& node = graph[id];
    if (node.operands.empty() || mutated[id]) return id;
    NodeId slot = storage.slot_of[node.operands[0]];
    if (!stored[node.operands[0]])
      slot = returned[id] ? id : first_copy.try_emplace(node.operands[0], id).first->second;
    if (!(graph[slot].type.place == node.type.place)) return id;
    if (storage.strides[slot] && (returned[id] || !same_layout(node.type, *storage.strides[slot]))) return id;
    return slot;
  };

  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    NodeId& slot = storage.slot_of[id];
    if (!node.mutated().empty() || node.effect() == Effect::Fence)
      first_copy.clear();  // An earlier copy holds the old contents.
    if (node.is<node::Materialize>()) {
      slot = slot_of_tensor(id);
    } else if (node.is<node::Scatter>()) {
      slot = in_place[id] ? storage.slot_of[node.operands[0]] : id;
    } else if (node.is<node::Write>()) {
      // The new value waits here until the old one is dead.
      slot = stored[node.operands[1]] ? storage.slot_of[node.operands[1]] : id;
    } else if (node.in_memory() || stored[id]) {
      slot = id;
    }
    if (node.in_memory() && !storage.strides[slot]) storage.strides[slot] = node.type.strides;
    if (node.is<node::Write>() && !storage.strides[slot]) {
      const Type& target = graph[node.operands[0]].type;
      storage.strides[slot] = dense_strides(target.sizes, stride_order(target.strides, graph.hints));
    }
  }
  // Eager's layout of a value is the one that its readers' own layouts were derived from.
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Type& type = graph[id].type;
    if (storage.slot_of[id] == id && !storage.strides[id] && !type.strides.empty()) storage.strides[id] = type.strides;
  }
  for (NodeId& owner : storage.owner) owner = storage.is_stored(owner) ? storage.slot_of[owner] : owner;
  return storage;
}

}  // namespace cupola
