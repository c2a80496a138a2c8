#include "backend/lowering/variation.h"

#include <map>

namespace cupola::lowering {
namespace {

class Variation {
 public:
  explicit Variation(const Graph& graph) : graph_(graph) {}

  AxisSet of(NodeId id, int depth = kDeepest) {
    if (const auto found = known_.find(id); found != known_.end()) return found->second;
    const Node& node = graph_[id];
    AxisSet axes = 0;
    if (const auto* iota = node.get<node::Iota>()) {
      axes = axes_in(iota->index);
    } else if (depth > 0 && node.is<node::Map, node::Require, node::Reindex>()) {
      for (const NodeId operand : std::span(node.operands).subspan(node.is<node::Reindex>() ? 1 : 0))
        axes |= of(operand, depth - 1);
      if (const auto* reindex = node.get<node::Reindex>()) {
        const AxisSet inner = of(node.operands[0], depth - 1);
        for (size_t axis = 0; axis < reindex->coordinates.size(); ++axis)
          axes |= (inner >> axis & 1) != 0 ? axes_in(reindex->coordinates[axis]) : 0;
      }
    } else {
      for (int axis = 0; axis < node.type.rank(); ++axis) {
        const bool repeats = node.type.sizes[axis] == 1 || (node.in_memory() && node.type.strides[axis] == 0);
        axes |= repeats ? 0 : AxisSet{1} << axis;
      }
    }
    return known_[id] = axes;
  }

 private:
  static constexpr int kDeepest = 64;

  const Graph& graph_;
  std::map<NodeId, AxisSet> known_;
};

}  // namespace

AxisSet axes_in(const Index& index) {
  AxisSet axes = 0;
  for_each_atom(index, [&](const Atom& atom) { axes |= atom.is_variable(Role::Axis) ? AxisSet{1} << atom.id : 0; });
  return axes;
}

AxisSet varying_axes(Value x) { return Variation(x.builder().graph()).of(x.id()); }

Value without_repeats(Value x) {
  const AxisSet varying = varying_axes(x);
  for (int axis = 0; axis < x.rank(); ++axis) {
    if ((varying >> axis & 1) == 0) x = x.builder().slice(x, axis, 0, 1);
  }
  return x;
}

}  // namespace cupola::lowering
