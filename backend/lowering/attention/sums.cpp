#include "backend/lowering/attention/sums.h"

#include <algorithm>
#include <bit>
#include <set>
#include <utility>

#include "backend/lowering/assumptions.h"
#include "backend/lowering/attention/diagonals.h"
#include "backend/lowering/attention/distance_bias.h"
#include "backend/lowering/attention/square_work.h"
#include "backend/lowering/formulas.h"
#include "backend/lowering/variation.h"

namespace cupola::lowering {
namespace {

using Kind = node::AttentionResult::Kind;

enum Axis : uint8_t { kBatch, kHead, kQuery, kKey };

// Pairs spare each sequence its look-ups. Their limit keeps memory linear in the length.
constexpr int64_t kMostPairsForElementOfQuery = 8;
// A small collection has copies. On a GPU they keep atomics from queueing, and on the CPU they give threads their own.
constexpr int64_t kCopiesByBatch = 16;
constexpr int64_t kFewestSequencesForPairs = 4;  // In each copy.
constexpr int64_t kCopiesByQuery = 32;
constexpr int64_t kMostCopiedOnGpu = 1 << 18;
constexpr int64_t kMostCopiedOnCpu = 1 << 20;

bool needs_fixed_point(const Site& s) { return s.options().deterministic && s.runs_gpu_kernels(); }

Value times(Value amount, Value factor) { return factor ? zero_unless(not_equal(factor, 0), amount * factor) : amount; }

// Then only the attention's own kernels can compute it.
bool reads_scores(Value x) {
  const Graph& graph = x.builder().graph();
  for (std::set<NodeId> pending = {x.id()}; !pending.empty();) {
    const Node& node = graph[pending.extract(std::prev(pending.end())).value()];
    if (node.is<node::Scores>()) return true;
    if (node.is<node::Map, node::Require, node::Reindex, node::Concat>())
      pending.insert(node.operands.begin(), node.operands.end());
  }
  return false;
}

// Whether the places just count through a vector of that size.
bool counts_through(Value places, const Index& size) {
  const Value source = places.node().rearranges() ? places.operand(0) : places;
  if (!(product(places.sizes()) == size)) return false;
  if (!source.node().is<node::Iota>()) return size == 1;
  Index index = source.node().as<node::Iota>().index;
  if (source.id() != places.id()) index = substitute(index, Role::Axis, places.node().as<node::Reindex>().coordinates);
  return index == address_of(axis_variables(places.sizes()), contiguous_strides(places.sizes()));
}

Value summed_over_repeats(Value x, const Shape& sizes) {
  Axes axes;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (sizes[axis] == 1 && !(x.size(axis) == 1)) axes.push_back(axis);
  }
  return axes.empty() ? x : x.builder().reduce(Fold::Sum, x, axes, axes.back() == x.rank() - 1);
}

}  // namespace

Collector::Collector(const Site& s, const Shape& scores, int64_t width, const ScoreSum& sum)
    : s_(s),
      scores_(scores),
      sum_{expand(sum.amount, scores), expand(sum.place, scores), sum.size,
           sum.factor ? expand(sum.factor, scores) : Value(), sum.precision},
      is_in_order_(counts_through(without_repeats(sum.place), sum.size)),
      form_(choose_form(width)) {
  if (sum_.factor) never_store_work_for(sum_.factor);
  if (sum_.factor && (form_ != Form::Pairs || (varying_axes(sum_.factor) & ~varying_axes(sum_.place)) != 0))
    sum_.amount = times(sum_.amount, with_distance_tables(s, std::exchange(sum_.factor, {})));
  never_store_work_for(sum_.place);
  if (form_ == Form::Queries) return;
  lay_out();
  is_fixed_ = needs_fixed_point(s) && !has_place_for_each_score();
  if (is_fixed_) magnitude_ = FixedPoint::magnitude(sum_.amount);
}

Collector::Form Collector::choose_form(int64_t width) const {
  if (reads_scores(sum_.place)) return Form::Places;
  const AxisSet varying = varying_axes(sum_.place);
  if ((varying >> kKey & 1) == 0) return Form::Queries;
  if ((varying >> kQuery & 1) == 0) return Form::Keys;
  const Index lengths = scores_[kQuery] + scores_[kKey];
  if (follows_distance(sum_.place) && is_at_most(s_, 1, lengths)) return Form::Diagonals;
  if (is_in_order_) return Form::Pairs;
  const Value places = without_repeats(sum_.place);
  const Index pairs = product(places.sizes());
  const Index room = product(scores_) / scores_[kKey] * width * kMostPairsForElementOfQuery;
  const bool gains = places.sizes() != scores_ && value_of(s_, pairs) > value_of(s_, sum_.size);
  return gains && is_at_most(s_, pairs, room) ? Form::Pairs : Form::Places;
}

void Collector::lay_out() {
  const std::vector<Index> at = axis_variables(scores_);
  const auto copy_along = [&](Axis axis, const Index& copies) {
    const int64_t most = s_.runs_gpu_kernels() ? kMostCopiedOnGpu : kMostCopiedOnCpu;
    if (sizes_[axis] == 1 && !(copies == 1) && is_at_most(s_, product(sizes_) * copies, most)) sizes_[axis] = copies;
  };
  if (form_ == Form::Keys) {
    sizes_ = {scores_[kBatch], scores_[kHead], 1, scores_[kKey]};
    slot_ = s_.iota(scores_, 0);
  } else if (form_ == Form::Diagonals) {
    sizes_ = {scores_[kBatch], scores_[kHead], scores_[kQuery] + scores_[kKey] - 1, 1};
    slot_ = s_.iota(scores_, at[kKey] - at[kQuery] + scores_[kQuery] - 1);
  } else if (form_ == Form::Pairs) {
    sizes_ = without_repeats(sum_.place).sizes();
    slot_ = s_.iota(scores_, at[kQuery]);
  } else {
    sizes_ = {1, 1, sum_.size, 1};
    slot_ = sum_.place;
    if (s_.runs_gpu_kernels()) copy_along(kKey, kCopiesByQuery);
    if (s_.runs_gpu_kernels() && sizes_[kKey] == 1) put_heads_outermost();
  }
  const int64_t sequences = value_of(s_, scores_[kBatch]) / (form_ == Form::Pairs ? kFewestSequencesForPairs : 1);
  copy_along(kBatch, static_cast<int64_t>(std::bit_floor<uint64_t>(std::clamp<int64_t>(sequences, 1, kCopiesByBatch))));
  if (form_ == Form::Places && (varying_axes(sum_.place) >> kHead & 1) == 0) copy_along(kHead, scores_[kHead]);
}

// A warp has one head, and its atomics are several times as fast if they share cache lines.
void Collector::put_heads_outermost() {
  const std::optional<int64_t> heads = scores_[kHead].constant();
  if (!heads || !(sum_.size % *heads == 0) || !has_heads_innermost(sum_.place) || !is_at_most(s_, sum_.size, INT32_MAX))
    return;
  columns_ = *heads;
  const Value place = sum_.place.to(DType::I32);
  const Value row = place / columns_;
  slot_ = ((place - row * columns_) * size_like(place, sum_.size / columns_) + row).to(DType::I64);
}

Value Collector::sums_of(Value pass) const {
  const bool only_stores = has_place_for_each_score() && s_.runs_gpu_kernels();
  const Type type = contiguous_type(is_fixed_     ? DType::I64
                                    : only_stores ? sum_.precision
                                                  : DType::F32,
                                    s_.place(), sizes_);
  return s_.builder().attention_result(pass, {Kind::Sums, only_stores}, type, {sum_.amount, slot_});
}

Value Collector::row_sums_of(Value pass, Value amount) const {
  const Type type = contiguous_type(DType::F32, s_.place(), {scores_[kBatch], scores_[kHead], scores_[kQuery], 1});
  return s_.builder().attention_result(pass, {Kind::RowSums}, type, {amount});
}

void Collector::join_pass_by_queries(Value pass) {
  if (is_fixed_) {
    magnitude_ = row_sums_of(pass, magnitude_);
  } else if (form_ == Form::Queries) {
    collected_ = row_sums_of(pass, sum_.amount);
  } else if (form_ == Form::Places) {
    collected_ = sums_of(pass);
  }
}

void Collector::choose_unit() {
  if (!is_fixed_) return;
  sum_.amount = fixed_.emplace(magnitude_).in_units(sum_.amount);
  s_.builder().never_store(sum_.amount);
}

void Collector::join_pass_by_keys(Value pass) {
  if (form_ != Form::Queries && form_ != Form::Places) collected_ = sums_of(pass);
}

void Collector::join_further_pass(Value pass) {
  if (needs_further_pass()) collected_ = sums_of(pass);
}

Value Collector::total() const {
  const Value collected = fixed_ ? fixed_->decoded(collected_) : collected_.to(DType::F32);
  if (form_ == Form::Places) {
    const Value table = reshape(summed_over_repeats(collected, {1, 1, sum_.size, 1}), {columns_, sum_.size / columns_});
    return reshape(s_.builder().permute(table, {1, 0}), {sum_.size});
  }
  if (form_ != Form::Diagonals) return at_places(collected, sum_.place);
  const Value places = diagonals_of(sum_.place);
  return at_places(reshape(collected, places.sizes()), places);
}

Value Collector::at_places(Value collected, Value places) const {
  places = without_repeats(places);
  Value amounts = summed_over_repeats(collected, places.sizes());
  if (sum_.factor) amounts = times(amounts, without_repeats(sum_.factor));
  if (is_in_order_) return reshape(amounts, {sum_.size});
  // Neighbouring threads then add to neighbouring places.
  if (form_ == Form::Pairs && has_heads_innermost(places)) {
    for (Value* x : {&amounts, &places}) *x = s_.builder().permute(*x, {kBatch, kQuery, kKey, kHead});
  }
  if (needs_fixed_point(s_)) return FixedPoint::scattered(s_, amounts, places, sum_.size);
  return s_.builder().scatter(s_.filled({sum_.size}, 0, DType::F32), amounts, {indirect(0, sum_.size)}, {places},
                              Update::Add);
}

}  // namespace cupola::lowering
