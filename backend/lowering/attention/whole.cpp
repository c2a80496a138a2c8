// cupola::attention and its backward pass, as backend/fallback/attention.h describes them.
#include <numbers>

#include "backend/fallback/attention.h"
#include "backend/lowering/attention/dot_product.h"
#include "backend/lowering/formulas.h"

namespace cupola::lowering {
namespace {

namespace whole = whole_attention;

Value dropout_of(const Site& s, const Shape& sizes) {
  const double share = s.real(whole::kDropout);
  if (share == 0) return {};
  s.require_same(s.traced(whole::kSeed).sizes, {2});
  decline_if(s.traced(whole::kSeed).dtype != DType::F32 || !(share > 0 && share < 1));
  Builder& builder = s.builder();
  const std::vector<Index> at = axis_variables(sizes);
  const auto stirred = [&](int which, const Index& position) {
    const Value seed = builder.bitcast(builder.reindex(s.tensor(whole::kSeed), {}, {which}), DType::I32);
    return s.iota(sizes, position).to(DType::I32) * whole::kOddFactors[which] + seed;
  };
  const Value by_row = stirred(0, (at[0] * sizes[1] + at[1]) * sizes[2] + at[2]);
  Value hash = (by_row ^ stirred(1, at[3])) * whole::kOddFactors[2];
  hash = (hash ^ (apply(Op::ShiftRight, hash, hash.like(16)) & 0xffff)) * whole::kOddFactors[3];
  return zero_unless(hash >= whole::lowest_kept_hash(share), s.literal(1 / (1 - share), DType::F32));
}

DotProduct call_of(const Site& s, const AttentionBuilder& attention) {
  DotProduct call = dot_product_of(s, attention, whole::kScale, whole::kMask);
  call.cap = s.real(whole::kCap);
  call.is_causal = s.flag(whole::kIsCausal);
  if (s.has(whole::kGains)) {
    s.require_broadcast(s.traced(whole::kGains).sizes, attention.sizes());
    call.gains = expand(s.as(whole::kGains, DType::F32), attention.sizes());
  }
  if (!call.term) return call;
  if (s.flag(whole::kAsWritten)) call.rounding = s.traced(whole::kMask).dtype;
  decline_if(call.rounding && !is_float(*call.rounding));
  if (s.has(whole::kFilled)) {
    s.require_broadcast(s.traced(whole::kFilled).sizes, attention.sizes());
    call.filled = expand(s.as(whole::kFilled, DType::Bool), attention.sizes());
    // A fill of zero leaves no trace in the mask.
    if (call.parts.plain) call.parts.plain = call.parts.plain & ~call.filled;
  }
  return call;
}

Slots all_slots(const Site& s, const AttentionBuilder& attention, const DotProduct& call) {
  Slots slots = slots_of(s, attention, call);
  slots.dropout = dropout_of(s, attention.sizes());
  slots.blank_rows_are_nan = s.flag(whole::kAsWritten);
  return slots;
}

// As in eager, a row of NaN weights spoils the values' gradient, and the others' unless a fill stops it.
void spread_nan(Pullback& pullback, Value is_blank, const AttentionBuilder& attention, const DotProduct& call) {
  const Shape& sizes = attention.sizes();
  // With no keys at all, there is no weight to be NaN.
  if (!is_nonnegative(sizes[3] - 1)) is_blank = is_blank & (size_like(call.scale, sizes[3]) > 0);
  const Index key_heads = sizes[1] / attention.group();
  const Value in_groups = reshape(is_blank.to(DType::I32), {sizes[0], key_heads, sizes[2] * attention.group()});
  const Value has_blank =
      reshape(is_blank.builder().reduce(Fold::Max, in_groups, {2}, true), {sizes[0], key_heads}) > 0;
  const Value nan = call.scale.like(std::numeric_limits<double>::quiet_NaN());
  pullback.value_factor = where(has_blank, nan, pullback.value_factor);
  if (call.filled) return;
  pullback.key_factor = where(has_blank, nan, pullback.key_factor);
  pullback.query_factor = where(is_blank, nan, pullback.query_factor);
}

std::vector<ScoreSum> sums_of(const Site& s, const AttentionBuilder& attention) {
  const Site places = s.list(whole::kPlaces);
  const Site factors = s.list(whole::kFactors);
  const Shape sizes = s.shape(whole::kSizes);
  decline_if(places.count() != std::ssize(sizes) || factors.count() != places.count());
  const auto for_each_score = [&](const Site& list, int position, DType dtype) {
    s.require_broadcast(list.traced(position).sizes, attention.sizes());
    return list.as(position, dtype);
  };
  const bool is_narrow = s.has(whole::kMask) && s.traced(whole::kMask).dtype == s.dtype();
  std::vector<ScoreSum> sums;
  sums.reserve(sizes.size());
  for (int k = 0; k < places.count(); ++k) {
    sums.push_back({attention.score_gradients(), for_each_score(places, k, DType::I64), sizes[k],
                    factors.has(k) ? for_each_score(factors, k, DType::F32) : Value(),
                    is_narrow && !factors.has(k) ? s.dtype() : DType::F32});
  }
  return sums;
}

}  // namespace

std::vector<Value> lower_whole_attention(const Site& s) {
  decline_if(s.count() <= whole::kAsWritten);
  const AttentionBuilder attention(s);
  const Attended attended = attention.forward(all_slots(s, attention, call_of(s, attention)));
  return {attended.output, attended.peak, attended.log_total};
}

std::vector<Value> lower_whole_attention_backward(const Site& s) {
  decline_if(s.count() <= whole::kSizes);
  const AttentionBuilder attention(s);
  const DotProduct call = call_of(s, attention);
  const Slots slots = all_slots(s, attention, call);

  const Value peak = attention.by_row(whole::kPeak);
  Value log_total = attention.by_row(whole::kLogTotal);
  const Value is_blank = equal(log_total, -kInfinity);
  if (slots.scale) log_total = fma(peak, peak.like(std::numbers::log2e), log_total);
  Pullback pullback{.output_gradient = attention.like_output(whole::kGradient),
                    .peak = zero_unless(~is_blank, peak),
                    .log_total = where(is_blank, peak.like(kInfinity), log_total)};
  Value delta = row_products(pullback.output_gradient, attention.like_output(whole::kOutput));
  if (s.has(whole::kLogTotalGradient)) delta = delta - attention.by_row(whole::kLogTotalGradient) * std::numbers::log2e;
  pullback.delta = zero_unless(~is_blank, delta);
  pullback.query_factor = pullback.key_factor = set_slopes(pullback, attention, call);
  pullback.value_factor = peak.like(1);
  if (slots.blank_rows_are_nan) spread_nan(pullback, is_blank, attention, call);
  pullback.sums = sums_of(s, attention);
  return attention.backward(slots, pullback);
}

}  // namespace cupola::lowering
