#include "backend/lowering/attention/shared_bias.h"

#include <algorithm>

#include "backend/lowering/assumptions.h"
#include "backend/lowering/formulas.h"
#include "backend/lowering/variation.h"

namespace cupola::lowering {
namespace {

constexpr AxisSet kAllButBatch = 0b1110;
constexpr int64_t kFewestSharers = 4;
constexpr int64_t kMostBiasBytes = 16 << 20;
constexpr int kDeepestBias = 8;

bool looks_up(Value x, int depth) {
  const Node& node = x.node();
  if (node.is<node::Reindex>() && !node.rearranges()) return true;
  if (depth == 0 || !node.is<node::Map, node::Reindex>()) return false;
  return std::ranges::any_of(node.operands, [&](NodeId id) { return looks_up({&x.builder(), id}, depth - 1); });
}

Value stored_for_batch(const Site& s, Value x) {
  const Value one = s.builder().slice(x, 0, 0, 1);
  if (!is_at_most(s, product(one.sizes()) * size_of(x.dtype()), kMostBiasBytes)) return x;
  return expand(s.values().stored(one), x.sizes());
}

// Gives x itself if nothing in it is stored.
Value with_stored_parts(const Site& s, Value x, int depth) {
  if (depth == 0 || !is_float(x.dtype()) || !looks_up(x, depth)) return x;
  const bool is_moved = x.node().rearranges();
  const Value source = is_moved ? x.operand(0) : x;
  const bool casts = source.node().maps(Op::Cast);
  const bool widens = casts && size_of(source.dtype()) > size_of(source.operand(0).dtype());
  if (varying_axes(x) == kAllButBatch && !widens) return stored_for_batch(s, x);
  if (!casts && !source.node().maps(Op::Add) && !source.node().maps(Op::Where)) return x;

  std::vector<Value> operands;
  bool has_changed = false;
  for (int position = 0; position < std::ssize(source.node().operands); ++position) {
    Value operand = expand(source.operand(position), source.sizes());
    if (is_moved) operand = s.builder().reindex(operand, x.sizes(), x.node().as<node::Reindex>().coordinates);
    has_changed |= operands.emplace_back(with_stored_parts(s, operand, depth - 1)).id() != operand.id();
  }
  if (!has_changed) return x;
  return casts ? operands[0].to(x.dtype()) : s.builder().map(source.node().as<node::Map>().op, operands);
}

}  // namespace

Value with_shared_bias_stored(const Site& s, Value term) {
  const Index batch = term.size(0);
  if (!s.runs_gpu_kernels() || !is_known_at_entry(s.builder().graph(), batch)) return term;
  return value_of(s, batch) < kFewestSharers ? term : with_stored_parts(s, term, kDeepestBias);
}

}  // namespace cupola::lowering
