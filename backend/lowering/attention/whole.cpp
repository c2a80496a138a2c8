// cupola::attention and its backward passes, as backend/fallback/attention.h describes them.
#include <numbers>

#include "backend/fallback/attention.h"
#include "backend/lowering/attention/dot_product.h"
#include "backend/lowering/attention/side_gradient.h"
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

void add_sides(const Site& s, const AttentionBuilder& attention, DotProduct& call) {
  using Side = node::Attention::Side;
  const Shape& sizes = attention.sizes();
  const Site tensors = s.list(whole::kSides);
  const std::vector<int64_t> kinds = s.integers(whole::kSideKinds);
  decline_if(tensors.count() != std::ssize(kinds) * whole::kTensorsInSide);
  for (int number = 0; number < std::ssize(kinds); ++number) {
    const int at = number * whole::kTensorsInSide;
    const auto lines_at = [&](int position, const Index& count) {
      const Value lines = attention.lines(tensors.in_memory(position));
      s.require_same({lines.size(2)}, {count});
      return expand(lines, {sizes[0], sizes[1], count, lines.size(3)});
    };
    const auto for_each_score = [&](int position, DType dtype) {
      s.require_broadcast(tensors.traced(position).sizes, sizes);
      return expand(tensors.as(position, dtype), sizes);
    };
    const auto kind = static_cast<Side>(kinds[number]);
    SideTerm side{{kind, lines_at(at + whole::kFirstLines, sizes[kind == Side::ByKey ? 3 : 2]),
                   lines_at(at + whole::kSecondLines, kind == Side::Direct ? sizes[3] : sizes[2] + sizes[3] - 1)},
                  attention.side_products(number),
                  for_each_score(at + whole::kSideFactor, DType::F32)};
    s.require_same({side.lines.first.size(3)}, {side.lines.second.size(3)});
    if (const Value dropped = for_each_score(at + whole::kSideDropped, DType::Bool); constant_in(dropped) != 0) {
      side.dropped = dropped;
      if (call.parts.plain) call.parts.plain = call.parts.plain & ~dropped;
    }
    call.sides.push_back(side);
  }
}

DotProduct call_of(const Site& s, const AttentionBuilder& attention) {
  DotProduct call = dot_product_of(s, attention, whole::kScale, whole::kMask);
  call.cap = s.real(whole::kCap);
  call.is_causal = s.flag(whole::kIsCausal);
  if (s.has(whole::kGains)) {
    s.require_broadcast(s.traced(whole::kGains).sizes, attention.sizes());
    call.gains = expand(s.as(whole::kGains, DType::F32), attention.sizes());
  }
  add_sides(s, attention, call);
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

Value are_blank(const AttentionBuilder& attention) { return equal(attention.by_row(whole::kLogTotal), -kInfinity); }

// Without slopes or factors.
Pullback pullback_of(const Site& s, const AttentionBuilder& attention, const Slots& slots) {
  const Value peak = attention.by_row(whole::kPeak);
  Value log_total = attention.by_row(whole::kLogTotal);
  const Value is_blank = are_blank(attention);
  if (slots.scale) log_total = fma(peak, peak.like(std::numbers::log2e), log_total);
  Pullback pullback{.output_gradient = attention.like_output(whole::kGradient),
                    .peak = zero_unless(~is_blank, peak),
                    .log_total = where(is_blank, peak.like(kInfinity), log_total)};
  Value delta = row_products(pullback.output_gradient, attention.like_output(whole::kOutput));
  if (s.has(whole::kLogTotalGradient)) delta = delta - attention.by_row(whole::kLogTotalGradient) * std::numbers::log2e;
  pullback.delta = zero_unless(~is_blank, delta);
  return pullback;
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
  decline_if(s.count() <= whole::kSideKinds);
  const AttentionBuilder attention(s);
  const Attended attended = attention.forward(all_slots(s, attention, call_of(s, attention)));
  return {attended.output, attended.peak, attended.log_total};
}

std::vector<Value> lower_whole_attention_backward(const Site& s) {
  decline_if(s.count() <= whole::kSizes);
  const AttentionBuilder attention(s);
  const DotProduct call = call_of(s, attention);
  const Slots slots = all_slots(s, attention, call);

  Pullback pullback = pullback_of(s, attention, slots);
  pullback.query_factor = pullback.key_factor = set_slopes(pullback, attention, call);
  pullback.value_factor = pullback.peak.like(1);
  if (slots.blank_rows_are_nan) spread_nan(pullback, are_blank(attention), attention, call);
  pullback.sums = sums_of(s, attention);
  return attention.backward(slots, pullback);
}

std::vector<Value> lower_side_gradient(const Site& s) {
  decline_if(s.count() <= whole::kWanted);
  const AttentionBuilder attention(s);
  DotProduct call = call_of(s, attention);
  const auto [number, which] = std::div(static_cast<int>(s.integer(whole::kWanted)), whole::kTensorsInSide);
  decline_if(number >= std::ssize(call.sides) || which > whole::kSecondLines);
  // The pass multiplies that side's lines as its own, and the queries and the keys as a side.
  std::swap(call.products, call.sides[number].products);
  const Slots slots = all_slots(s, attention, call);
  const Pullback pullback = pullback_of(s, attention, slots);
  const auto lines_at = [&](int position) { return attention.lines(s.in_memory(position)); };
  const SideLines own = {node::Attention::Side::Direct, lines_at(0), lines_at(1)};
  decline_if(s.traced(whole::kGradient).dtype != s.dtype());
  const SideLines pulls = {node::Attention::Side::Direct, lines_at(whole::kGradient), lines_at(2)};
  const Shape& sizes = s.result().sizes;
  const bool is_shared = !(sizes[0] == attention.sizes()[0] && sizes[1] == attention.sizes()[1]);
  Value sums = side_gradient(s, attention, {call, slots, pullback, own, pulls}, number, which == whole::kFirstLines,
                             is_shared ? DType::F32 : s.dtype());
  sums = s.builder().slice(sums, 3, 0, sizes[3]);
  return {is_shared ? summed_to(sums, {sizes[0], sizes[1], sums.size(2), sizes[3]}) : sums};
}

}  // namespace cupola::lowering
