#include "backend/lowering/attention/square_work.h"

#include <set>

#include "ir/index/size.h"

namespace cupola::lowering {
namespace {

// A thread repeats a slot's text for 32 scores.
constexpr size_t kMostWork = 256;
// A sum of more, such as the scores of all layers so far, would keep them all in memory.
constexpr int kMostLoads = 3;

struct Placed {
  Value value;
  std::vector<Index> at;  // Where a score reads it, in terms of the scores' axes.

  bool is_square(AxisSet sides) const {
    const AxisSet varying = varying_axes(value);
    AxisSet followed = 0;
    for (int axis = 0; axis < value.rank(); ++axis) followed |= (varying >> axis & 1) != 0 ? axes_in(at[axis]) : 0;
    return (followed & sides) == sides;
  }

  Placed operand(int position) const {
    Placed source{value.operand(position), at};
    if (const auto* reindex = value.node().get<node::Reindex>(); reindex && position == 0) {
      source.at = reindex->coordinates;
      for (Index& coordinate : source.at) coordinate = substitute(coordinate, Role::Axis, at);
    } else if (const auto* concat = value.node().get<node::Concat>()) {
      for (int part = 0; part < position; ++part)
        source.at[concat->axis] = source.at[concat->axis] - value.operand(part).size(concat->axis);
    }
    return source;
  }

  uint64_t hash() const {
    uint64_t hash = value.id();
    for (const Index& coordinate : at) hash = hash_combine(hash, coordinate.hash());
    return hash;
  }
};

// What a slot would do for each score. A node counts once for each place at which it is read.
struct Work {
  std::vector<Value> nodes;
  int loads = 0;  // Of tensors that have a number for each score already.
  bool is_whole = true;
};

Work work_of(Value term, AxisSet sides) {
  std::vector<Placed> found = {{term, axis_variables(term.sizes())}};
  std::set<uint64_t> seen;
  Work work;
  for (size_t next = 0; next < found.size() && work.is_whole; ++next) {
    const Placed x = found[next];
    const Node& node = x.value.node();
    if (node.is<node::Scores, node::Iota, node::Random>() || !x.is_square(sides) || !seen.insert(x.hash()).second)
      continue;
    if (!node.is<node::Map, node::Require, node::Reindex, node::Concat>()) {
      ++work.loads;
      continue;
    }
    work.nodes.push_back(x.value);
    work.is_whole = work.nodes.size() <= kMostWork && size_of_coordinates(x.at) <= kLargestCoordinates;
    for (int position = 0; position < std::ssize(node.operands); ++position) found.push_back(x.operand(position));
  }
  return work;
}

}  // namespace

std::vector<Value> work_for_each_score(Value term) { return work_of(term, kQueriesAndKeys).nodes; }

void never_store_work_for(Value term, AxisSet sides) {
  const Work work = work_of(term, sides);
  if (!work.is_whole || work.loads > kMostLoads) return;
  for (const Value node : work.nodes) term.builder().never_store(node);
}

bool is_computed_for_each_score(Value term) {
  Placed x{term, axis_variables(term.sizes())};
  if (!x.is_square(kQueriesAndKeys)) return false;
  while (x.value.node().rearranges() || x.value.node().maps(Op::Cast)) x = x.operand(0);
  return !x.value.node().in_memory() || x.value.node().is<node::Materialize>();
}

}  // namespace cupola::lowering
