#include "backend/lowering/attention/square_work.h"

#include <set>

#include "backend/lowering/variation.h"

namespace cupola::lowering {
namespace {

// A thread repeats a slot's text for 32 scores.
constexpr size_t kMostWork = 256;

// With those of its axes that follow the query, and those that follow the key.
struct Placed {
  Value value;
  AxisSet queries = 1 << 2;
  AxisSet keys = 1 << 3;

  bool is_square() const {
    const AxisSet varying = varying_axes(value);
    return (varying & queries) != 0 && (varying & keys) != 0;
  }

  Placed operand(int position) const {
    const auto* reindex = value.node().get<node::Reindex>();
    if (!reindex || position > 0) return {value.operand(position), queries, keys};
    Placed source{value.operand(0), 0, 0};
    for (size_t axis = 0; axis < reindex->coordinates.size(); ++axis) {
      const AxisSet outer = axes_in(reindex->coordinates[axis]);
      source.queries |= (outer & queries) != 0 ? AxisSet{1} << axis : 0;
      source.keys |= (outer & keys) != 0 ? AxisSet{1} << axis : 0;
    }
    return source;
  }
};

}  // namespace

std::vector<Value> work_for_each_score(Value term) {
  std::vector<Placed> found = {{term}};
  std::set<NodeId> seen;
  std::vector<Value> work;
  for (size_t next = 0; next < found.size() && work.size() < kMostWork; ++next) {
    const Placed x = found[next];
    const Node& node = x.value.node();
    const bool is_inlined = node.is<node::Map, node::Require, node::Reindex, node::Concat>();
    if (!is_inlined || !x.is_square() || !seen.insert(x.value.id()).second) continue;
    work.push_back(x.value);
    for (int position = 0; position < std::ssize(node.operands); ++position) found.push_back(x.operand(position));
  }
  return work;
}

void never_store_work_for(Value term) {
  for (const Value work : work_for_each_score(term)) term.builder().never_store(work);
}

bool is_computed_for_each_score(Value term) {
  Placed x{term};
  if (!x.is_square()) return false;
  while (x.value.node().rearranges() || x.value.node().maps(Op::Cast)) x = x.operand(0);
  return !x.value.node().in_memory() || x.value.node().is<node::Materialize>();
}

}  // namespace cupola::lowering
