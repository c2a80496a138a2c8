#include "backend/lowering/attention/dot_product.h"

#include <cmath>

#include "backend/lowering/attention/distance_bias.h"
#include "backend/lowering/formulas.h"

namespace cupola::lowering {
namespace {

constexpr int kBlockKeys = 64;

// No tile of rows that holds a key head's group has fewer queries.
int block_queries_for(const AttentionBuilder& attention) {
  return attention.has_few_queries() ? 1 : attention.group() <= 4 ? 32 : 16;
}

// For one of its kernels torch pads a mask's rows and cuts the padding off again, which would hide what it is made of.
Value without_padding(Value mask) {
  if (!mask.node().rearranges() || !mask.operand(0).node().is<node::Concat>()) return mask;
  const int axis = mask.operand(0).node().as<node::Concat>().axis;
  const Value first = mask.operand(0).operand(0);
  std::vector<Index> at = mask.node().as<node::Reindex>().coordinates;
  if (!is_nonnegative(first.size(axis) - 1 - at[axis])) return mask;
  return mask.builder().reindex(first, mask.sizes(), std::move(at));
}

Value term_of(const Site& s, int position, const Shape& sizes) {
  s.require_broadcast(s.traced(position).sizes, sizes);
  const Value mask = without_padding(expand(s.tensor(position), sizes));
  if (mask.dtype() == DType::Bool) return where(mask, s.literal(0, DType::F32), s.literal(-kInfinity, DType::F32));
  decline_if(!is_half(mask.dtype()) && mask.dtype() != DType::F32);
  return mask.to(DType::F32);
}

Value is_not_later(const Site& s, const Shape& sizes) {
  const std::vector<Index> at = axis_variables(sizes);
  return s.iota(sizes, at[2] - at[3]) >= 0;
}

BlockTable causal_table(const Site& s, const Shape& sizes, int block_queries) {
  const Shape blocks = {ceil_div(sizes[2], block_queries), ceil_div(sizes[3], kBlockKeys)};
  const std::vector<Index> at = axis_variables(blocks);
  const Value distance = s.iota(blocks, at[0] * block_queries - at[1] * kBlockKeys);
  return {distance > -block_queries, distance < kBlockKeys - 1, block_queries, kBlockKeys};
}

Value with_gains(Value x, const DotProduct& call) { return call.gains ? x * call.gains : x; }

Value scaled_products(const DotProduct& call) {
  const Value products = with_gains(call.products, call);
  return call.known_scale == 1 ? products : products * call.scale;
}

Value tanh_of(const DotProduct& call) { return apply(Op::Tanh, scaled_products(call)); }

// Where a mask is a bias, no block is known to have nothing filled.
Value unless_filled(Value x, const DotProduct& call, bool is_masked) {
  return call.filled && (is_masked || call.parts.bias || !call.parts.plain) ? zero_unless(~call.filled, x) : x;
}

bool may_drop(const SideTerm& side, const DotProduct& call, bool is_masked) {
  return side.dropped && (is_masked || !call.parts.plain);
}

Value with_sides(Value score, const DotProduct& call, bool is_masked, double scale = 1) {
  for (const SideTerm& side : call.sides) {
    const Value sum = fma(side.products, scale == 1 ? side.factor : side.factor * scale, score);
    score = may_drop(side, call, is_masked) ? where(side.dropped, score, sum) : sum;
  }
  return score;
}

// Takes a step at a time, as eager does: a large mask then swallows a score in the same way.
Slots stepwise(const DotProduct& call) {
  const Value unmasked = call.cap != 0 ? tanh_of(call) * call.cap : scaled_products(call);
  const auto with = [&](Value added, bool is_masked) {
    const Value sum = with_sides(unless_filled(unmasked, call, is_masked), call, is_masked);
    return added ? widen((sum + added).to(call.rounding.value_or(DType::F32))) : sum;
  };
  const Value score = with(call.parts.bias, false);
  return {score, call.parts.plain ? where(call.parts.plain, score, with(call.term, true)) : score};
}

Slots in_one_step(const AttentionBuilder& attention, const DotProduct& call) {
  const bool folds = call.parts.is_moderate && !call.gains && attention.folds(call.known_scale);
  const Value products = with_gains(call.products, call);
  const auto with = [&](Value added, bool is_masked) {
    if (folds) {
      const Value sum = with_sides(products, call, is_masked, 1 / *call.known_scale);
      return added ? fma(added, added.like(1 / *call.known_scale), sum) : sum;
    }
    if (call.sides.empty()) return added ? fma(products, call.scale, added) : products * call.scale;
    const Value sum = with_sides(products * call.scale, call, is_masked);
    return added ? sum + added : sum;
  };
  const Value score = with(call.parts.bias, false);
  return {score, call.parts.plain ? with(call.term, true) : score, folds ? call.known_scale : std::nullopt};
}

}  // namespace

DotProduct dot_product_of(const Site& s, const AttentionBuilder& attention, int scale, int mask) {
  DotProduct call{.products = attention.products(),
                  .known_scale = s.has(scale) ? s.known(scale) : 1 / std::sqrt(attention.heads().width)};
  call.scale = call.known_scale ? s.literal(*call.known_scale, DType::F32) : s.as(scale, DType::F32);
  if (mask < 0 || !s.has(mask)) return call;
  call.term = with_distance_tables(s, term_of(s, mask, attention.sizes()));
  call.parts = parts_of_mask(call.term);
  return call;
}

Slots slots_of(const Site& s, const AttentionBuilder& attention, const DotProduct& call) {
  const Shape& sizes = attention.sizes();
  Slots slots = call.cap != 0 || call.rounding || call.filled ? stepwise(call) : in_one_step(attention, call);
  slots.table = attention.every_block();
  for (const SideTerm& side : call.sides) slots.sides.push_back(side.lines);
  if (call.is_causal) slots.masked = where(is_not_later(s, sizes), slots.masked, slots.masked.like(-kInfinity));
  if (MaskParts parts = call.parts; parts.plain) {
    if (call.is_causal) parts.keep_only(is_not_later(s, sizes));
    slots.table = table_of(parts, sizes, block_queries_for(attention), kBlockKeys);
  } else if (call.is_causal) {
    slots.table = causal_table(s, sizes, block_queries_for(attention));
  }
  return slots;
}

Value times_factor(Value x, const SideTerm& side, const DotProduct& call, bool is_masked) {
  x = x * side.factor;
  return may_drop(side, call, is_masked) ? zero_unless(~side.dropped, x) : x;
}

Value set_slopes(Pullback& pullback, const AttentionBuilder& attention, const DotProduct& call) {
  Value slope = with_gains(attention.score_gradients(), call);
  if (call.cap != 0) {
    const Value tanh = tanh_of(call);
    slope = slope * fma(-tanh, tanh, tanh.like(1));
  }
  pullback.slope = unless_filled(slope, call, false);
  pullback.masked_slope = unless_filled(slope, call, true);
  return call.cap != 0 ? call.scale * call.cap : call.scale;
}

}  // namespace cupola::lowering
