#include "backend/lowering/attention/shared_bias.h"

#include <algorithm>
#include <functional>

#include "backend/lowering/assumptions.h"
#include "backend/lowering/attention/diagonals.h"
#include "backend/lowering/attention/square_work.h"
#include "backend/lowering/formulas.h"
#include "backend/lowering/variation.h"

namespace cupola::lowering {
namespace {

constexpr AxisSet kAllButBatch = 0b1110;
constexpr int64_t kFewestSharers = 4;
constexpr int kDeepestBias = 8;
constexpr int kCostOfLoad = 8;

bool looks_up(const Node& node) { return node.is<node::Reindex>() && !node.rearranges(); }

bool is_dear(const Node& node) {
  return looks_up(node) || (node.is<node::Map>() && cost_of(node.as<node::Map>().op) > kCostOfLoad);
}

bool takes(Value x, bool (*is_wanted)(const Node&)) {
  return std::ranges::any_of(work_for_each_score(x), is_wanted, &Value::node);
}

Value unmoved(Value x) { return x.node().rearranges() ? x.operand(0) : x; }

bool widens(Value x) { return x.node().maps(Op::Cast) && size_of(x.dtype()) > size_of(x.operand(0).dtype()); }

// It may join a bias with a mask, which has to stay in sight.
bool joins(Value x) { return x.node().maps(Op::Add) || x.node().maps(Op::Where) || x.node().maps(Op::Cast); }

// The value once for each place along the axes on which it varies.
Value without_repeats(Value x) {
  const AxisSet varying = varying_axes(x);
  for (int axis = 0; axis < x.rank(); ++axis) {
    if ((varying >> axis & 1) == 0) x = x.builder().slice(x, axis, 0, 1);
  }
  return x;
}

// Gives nothing for a part that it leaves alone.
using Replace = std::function<Value(Value part)>;

// Gives x itself if no part is replaced.
Value with_parts_replaced(Value x, const Replace& replace, int depth) {
  if (depth == 0 || !is_float(x.dtype()) || !takes(x, is_dear)) return x;
  if (const Value replaced = replace(x)) return replaced;
  const Value source = unmoved(x);
  if (!joins(source)) return x;

  std::vector<Value> operands;
  bool has_changed = false;
  for (int position = 0; position < std::ssize(source.node().operands); ++position) {
    Value operand = expand(source.operand(position), source.sizes());
    if (source.id() != x.id())
      operand = x.builder().reindex(operand, x.sizes(), x.node().as<node::Reindex>().coordinates);
    has_changed |= operands.emplace_back(with_parts_replaced(operand, replace, depth - 1)).id() != operand.id();
  }
  if (!has_changed) return x;
  const Op op = source.node().as<node::Map>().op;
  return op == Op::Cast ? operands[0].to(x.dtype()) : x.builder().map(op, operands);
}

Value by_distance(const Site& s, Value x) {
  if (joins(unmoved(x)) || !follows_distance(x)) return {};
  if (is_at_most(s, x.size(2), 0) || is_at_most(s, x.size(3), 0)) return {};
  never_store_work_for(x);
  const Value diagonals = diagonals_of(x);
  return from_diagonals(expand(s.values().stored(without_repeats(diagonals)), diagonals.sizes()), x.sizes());
}

Value once_for_batch(const Site& s, int64_t width, Value x) {
  if (varying_axes(x) != kAllButBatch || widens(unmoved(x)) || !takes(x, looks_up)) return {};
  if (!is_at_most(s, x.size(3), x.size(0) * width)) return x;
  return expand(s.values().stored(without_repeats(x)), x.sizes());
}

}  // namespace

Value with_shared_bias_stored(const Site& s, Value term, int64_t width) {
  const auto is_known = [&](const Index& size) { return is_known_at_entry(s.builder().graph(), size); };
  if (is_known(term.size(2)) && is_known(term.size(3)))
    term = with_parts_replaced(term, std::bind_front(by_distance, std::cref(s)), kDeepestBias);
  if (!s.runs_gpu_kernels() || !is_known(term.size(0)) || value_of(s, term.size(0)) < kFewestSharers) return term;
  return with_parts_replaced(term, std::bind_front(once_for_batch, std::cref(s), width), kDeepestBias);
}

}  // namespace cupola::lowering
