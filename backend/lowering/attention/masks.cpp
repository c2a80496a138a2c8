#include "backend/lowering/attention/masks.h"

#include "backend/lowering/formulas.h"
#include "backend/lowering/variation.h"

namespace cupola::lowering {
namespace {

// Beside a key whose term is above kClear, one at kHidden or below has no weight in F32, whatever usual scores they
// have. The lowest F16, which torch puts in for cuDNN, is among those.
constexpr double kHidden = -60000;
constexpr double kClear = -30000;
constexpr double kLowestModerate = -1e6;
constexpr int kDeepestTerm = 12;

constexpr int kHeads = 1;
constexpr int kQueries = 2;
constexpr int kKeys = 3;

Value both(Value a, Value b) { return a && b ? a & b : a ? a : b; }

MaskParts hidden_unless(Value condition, double fill, MaskParts parts) {
  parts.keep_only(condition);
  parts.is_finite |= fill != -kInfinity;
  parts.is_moderate &= fill == -kInfinity || fill >= kLowestModerate;
  return parts;
}

// A term that differs among heads is taken for a bias: looking through it would cost as much as the attention.
MaskParts parts_by_value(Value x, AxisSet heads) {
  if (constant_in(x) == 0) return {};
  if (constant_in(x) > kClear || (varying_axes(x) & heads) != 0) return {.bias = x, .is_moderate = false};
  const Value wide = widen(x);
  return {.plain = equal(wide, 0),
          .kept = ~(wide <= kHidden),
          .clear = wide > kClear,
          .is_finite = true,
          .is_moderate = false};
}

MaskParts parts_of(Value x, AxisSet heads, int depth);

MaskParts parts_of_rearrangement(Value x, AxisSet heads, int depth) {
  const std::vector<Index> coordinates = x.node().as<node::Reindex>().coordinates;
  AxisSet inner = 0;
  for (size_t axis = 0; axis < coordinates.size(); ++axis)
    inner |= (axes_in(coordinates[axis]) & heads) != 0 ? AxisSet{1} << axis : 0;
  const Value source = x.operand(0);
  MaskParts parts = parts_of(source, inner, depth);
  for (Value* part : {&parts.bias, &parts.plain, &parts.kept, &parts.clear}) {
    if (*part) *part = x.builder().reindex(expand(*part, source.sizes()), x.sizes(), coordinates);
  }
  return parts;
}

MaskParts parts_of_sum(Value x, const MaskParts& a, const MaskParts& b) {
  if (!a.plain && !b.plain) return {.bias = x, .is_moderate = false};
  return {.bias = a.bias && b.bias ? a.bias + b.bias
                  : a.bias         ? a.bias
                                   : b.bias,
          .plain = both(a.plain, b.plain),
          .kept = both(a.kept, b.kept),
          .clear = both(a.clear, b.clear),
          .is_finite = a.is_finite || b.is_finite,
          .is_moderate = a.is_moderate && b.is_moderate};
}

// `heads` are those of x's axes that follow the heads.
MaskParts parts_of(Value x, AxisSet heads, int depth) {
  if (depth-- == 0) return parts_by_value(x, heads);
  if (x.node().rearranges()) return parts_of_rearrangement(x, heads, depth);
  const auto of_operand = [&](int position) { return parts_of(x.operand(position), heads, depth); };
  if (x.node().maps(Op::Add)) {
    const MaskParts first = of_operand(0);
    return parts_of_sum(x, first, of_operand(1));
  }
  if (x.node().maps(Op::Cast) && is_float(x.operand(0).dtype()) && size_of(x.dtype()) > 1) {
    MaskParts parts = of_operand(0);
    if (parts.bias) parts.bias = parts.bias.to(x.dtype());
    return parts;
  }
  for (int filled = 1; filled <= 2 && x.node().maps(Op::Where); ++filled) {
    const std::optional<double> fill = constant_in(x.operand(filled));
    if (!fill || !(*fill <= kHidden)) continue;
    const Value condition = filled == 2 ? x.operand(0) : ~x.operand(0);
    return hidden_unless(condition, *fill, of_operand(3 - filled));
  }
  return parts_by_value(x, heads);
}

// Folds each run of `block` elements along the axis. The last run is filled up with its last element.
Value fold_blocks(Fold fold, Value x, int axis, int block) {
  if (x.size(axis) == 1 || block == 1) return x;
  Shape sizes = x.sizes();
  sizes[axis] = ceil_div(x.size(axis), block);
  Shape runs = sizes;
  runs.emplace_back(block);
  std::vector<Index> at = axis_variables(runs);
  at[axis] = min(at[axis] * block + at.back(), x.size(axis) - 1);
  at.pop_back();
  Builder& builder = x.builder();
  return reshape(builder.reduce(fold, builder.reindex(x, runs, at), {x.rank()}, axis == kKeys), sizes);
}

}  // namespace

std::optional<double> constant_in(Value x) {
  while (x.node().rearranges()) x = x.operand(0);
  return literal_of(x);
}

void MaskParts::keep_only(Value condition) {
  for (Value* part : {&plain, &kept, &clear}) *part = both(*part, condition);
}

MaskParts parts_of_mask(Value term) { return parts_of(term, AxisSet{1} << kHeads, kDeepestTerm); }

BlockTable table_of(const MaskParts& parts, const Shape& sizes, int block_queries, int block_keys) {
  // One sum counts all three, in a byte each.
  constexpr int kKept = 1;
  constexpr int kMixed = 1 << 8;
  constexpr int kClearKey = 1 << 16;
  Builder& builder = parts.kept.builder();
  const auto counted = [](Value condition, int unit) { return condition.to(DType::I32) * unit; };
  const auto has = [](Value counts, int unit) { return not_equal(counts & (0xff * unit), 0); };
  Value counts = counted(parts.kept, kKept) + counted(~parts.plain, kMixed);
  // Beside a bias, which may hide keys too, none is known to be clear.
  if (parts.is_finite && (!parts.bias || constant_in(parts.bias) > kClear))
    counts = counts + counted(parts.clear, kClearKey);
  counts = expand(counts, sizes);
  const AxisSet varying = varying_axes(counts);
  for (int axis = 0; axis <= kKeys; ++axis) {
    if ((varying >> axis & 1) == 0) counts = builder.slice(counts, axis, 0, 1);
  }
  counts = fold_blocks(Fold::Sum, counts, kKeys, block_keys);

  Value needed = has(counts, kKept);
  // A row with no clear key takes its weights from all of them.
  if (parts.is_finite) needed = needed | (builder.reduce(Fold::Max, counts, {kKeys}, true) < kClearKey);
  const auto in_any_query = [&](Value condition) {
    return fold_blocks(Fold::Max, condition.to(DType::I32), kQueries, block_queries) > 0;
  };
  return {in_any_query(needed), in_any_query(has(counts, kMixed)), block_queries, block_keys};
}

}  // namespace cupola::lowering
