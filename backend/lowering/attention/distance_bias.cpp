#include "backend/lowering/attention/distance_bias.h"

#include <algorithm>

#include "backend/lowering/assumptions.h"
#include "backend/lowering/attention/diagonals.h"
#include "backend/lowering/attention/square_work.h"
#include "backend/lowering/formulas.h"
#include "backend/lowering/variation.h"

namespace cupola::lowering {
namespace {

constexpr int kDeepestBias = 8;
constexpr int kCostOfLoad = 8;

bool is_dear(const Node& node) {
  if (node.is<node::Reindex>()) return !node.rearranges();
  return node.is<node::Map>() && cost_of(node.as<node::Map>().op) > kCostOfLoad;
}

Value unmoved(Value x) { return x.node().rearranges() ? x.operand(0) : x; }

// It may join a bias with a mask, which has to stay in sight.
bool joins(Value x) { return x.node().maps(Op::Add) || x.node().maps(Op::Where) || x.node().maps(Op::Cast); }

Value from_table(const Site& s, Value x) {
  never_store_work_for(x);
  const Value diagonals = diagonals_of(x);
  return from_diagonals(expand(s.values().stored(without_repeats(diagonals)), diagonals.sizes()), x.sizes());
}

// Gives x itself if no part is replaced.
Value with_parts_replaced(const Site& s, Value x, int depth) {
  if (depth == 0 || !is_float(x.dtype()) || std::ranges::none_of(work_for_each_score(x), is_dear, &Value::node))
    return x;
  const Value source = unmoved(x);
  if (!joins(source)) {
    const bool has_table = follows_distance(x) && !is_at_most(s, x.size(2), 0) && !is_at_most(s, x.size(3), 0);
    return has_table ? from_table(s, x) : x;
  }

  std::vector<Value> operands;
  bool has_changed = false;
  for (int position = 0; position < std::ssize(source.node().operands); ++position) {
    Value operand = expand(source.operand(position), source.sizes());
    if (source.id() != x.id())
      operand = x.builder().reindex(operand, x.sizes(), x.node().as<node::Reindex>().coordinates);
    has_changed |= operands.emplace_back(with_parts_replaced(s, operand, depth - 1)).id() != operand.id();
  }
  if (!has_changed) return x;
  const Op op = source.node().as<node::Map>().op;
  return op == Op::Cast ? operands[0].to(x.dtype()) : x.builder().map(op, operands);
}

}  // namespace

Value with_distance_tables(const Site& s, Value term) {
  const auto is_known = [&](const Index& size) { return is_known_at_entry(s.builder().graph(), size); };
  return is_known(term.size(2)) && is_known(term.size(3)) ? with_parts_replaced(s, term, kDeepestBias) : term;
}

}  // namespace cupola::lowering
