#include "backend/lowering/attention/attention.h"

#include "backend/lowering/assumptions.h"
#include "backend/lowering/attention/square_work.h"
#include "backend/lowering/formulas.h"
#include "ir/trace/builtins.h"

namespace cupola::lowering {
namespace {

using Pass = node::Attention::Pass;
using Kind = node::AttentionResult::Kind;

constexpr int64_t kMostFewRows = 64;
constexpr int64_t kLargestGroup = 1 << 10;
// Beyond these, a moderate mask over the scale would swamp the products, or a product times the scale overflow.
constexpr Bounds kFoldedScales = {0x1p-10, 0x1p4};
// A GPU's registers hold the gradients of this many elements of a key and its value, which go in runs of 64.
constexpr int64_t kMostElementsAtOnce = 256;
constexpr int64_t kRun = 64;
constexpr int kPiece = 8;
constexpr int64_t kKeysInBlock = 128;

// From [batch, key heads, ...] to [batch, heads, ...].
Value for_each_member(Value x, int64_t group) {
  Shape sizes = x.sizes();
  sizes[1] = sizes[1] * group;
  std::vector<Index> at = axis_variables(sizes);
  at[1] = at[1] / group;
  return x.builder().reindex(x, sizes, at);
}

Value unpadded(const Site& s, Value lines, int64_t width) {
  return value_of(s, lines.size(3)) == width ? lines : s.builder().slice(lines, 3, 0, width);
}

}  // namespace

bool is_attention(const Call& call) {
  if (call.on_host)
    return call.op.starts_with(builtins::kFlexAttention) || call.op.starts_with(builtins::kFlexAttentionBackward);
  return call.op == builtins::kAttention || call.op == builtins::kAttentionBackward ||
         call.op == builtins::kSideGradient || is_library_attention(call.op);
}

std::vector<Value> lower_attention(const Call& call, const Site& s) {
  if (call.op.starts_with(builtins::kFlexAttention)) return lower_flex_attention(s);
  if (call.op.starts_with(builtins::kFlexAttentionBackward)) return lower_flex_attention_backward(s);
  if (call.op == builtins::kAttention) return lower_whole_attention(s);
  if (call.op == builtins::kSideGradient) return lower_side_gradient(s);
  return call.op == builtins::kAttentionBackward ? lower_whole_attention_backward(s)
                                                 : lower_library_attention(call.op, s);
}

std::vector<Value> operands_with(std::vector<Value> operands, const Slots& slots) {
  const BlockTable& table = slots.table;
  const Value query = operands[0];
  const Shape sizes = {query.size(0), query.size(1), query.size(2), operands[1].size(2)};
  const Shape blocks = {sizes[0], sizes[1], ceil_div(sizes[2], table.block_queries),
                        ceil_div(sizes[3], table.block_keys)};
  operands.insert(
      operands.end(),
      {expand(slots.score, sizes), expand(slots.masked, sizes), expand(table.needed, blocks),
       expand(table.mixed, blocks),
       expand(slots.dropout ? slots.dropout : query.builder().literal(1.0, DType::F32, query.place()), sizes)});
  return operands;
}

Value add_pass(const Site& s, Pass pass, const Slots& slots, std::vector<Value> operands) {
  node::Attention settings{.pass = pass,
                           .block_queries = slots.table.block_queries,
                           .block_keys = slots.table.block_keys,
                           .piece = s.runs_gpu_kernels() ? kPiece : 1,
                           .scale = slots.scale,
                           .blank_rows_are_nan = slots.blank_rows_are_nan,
                           .is_batch_invariant = s.options().batch_invariant,
                           .queries_of_scores = slots.queries_of_scores};
  for (const SideLines& side : slots.sides) {
    settings.sides.push_back(side.kind);
    operands.insert(operands.end(), {side.first, side.second});
  }
  return s.builder().attention(std::move(settings), operands);
}

Value summed_to(Value x, const Shape& sizes) {
  const Index batches = sizes[0] == 1 ? x.size(0) : 1;
  const Value apart = reshape(x, {sizes[0], batches, sizes[1], x.size(1) / sizes[1], x.size(2), x.size(3)});
  return reshape(x.builder().reduce(Fold::Sum, apart, {1, 3}, false), sizes);
}

Value row_products(Value a, Value b) {
  const Value sums = a.builder().reduce(Fold::Sum, widen(a) * widen(b), {3}, true);
  return reshape(sums, {a.size(0), a.size(1), a.size(2)});
}

AttentionBuilder::AttentionBuilder(const Site& s) : s_(s) {
  decline_if(s.count() < 3);
  for (int position = 0; position < 3; ++position) {
    const Type& type = s.traced(position);
    decline_if(type.rank() != 4 || type.dtype != s.dtype() || value_of(s, product(type.sizes)) == 0);
  }
  heads_ = {s.place(), s.dtype(), value_of(s, s.traced(0).sizes[3]), value_of(s, s.traced(2).sizes[3])};
  const std::string_view obstacle = obstacle_to_attention(s.options(), heads_);
  decline_if(!obstacle.empty(), obstacle);
  const Shape& query = s.traced(0).sizes;
  const Shape& key = s.traced(1).sizes;
  const Shape& value = s.traced(2).sizes;
  const Index& key_heads = key[1];
  group_ = specialized(s, query[1] / key_heads);
  decline_if(group_ == 0 || group_ > kLargestGroup);
  sizes_ = {query[0], key_heads * group_, query[2], key[2]};
  const int64_t width = specialized(s, query[3]);
  const int64_t value_width = specialized(s, value[3]);
  s.require_same({query[1], key[3], value[1], value[2]}, {sizes_[1], query[3], key_heads, key[2]});
  for (const Shape* shared : {&key, &value}) s.require_broadcast({shared->front()}, {query[0]});
  operands_ = {expand(s.tensor(0), {query[0], sizes_[1], query[2], width}),
               expand(s.tensor(1), {query[0], key_heads, key[2], width}),
               expand(s.tensor(2), {query[0], key_heads, key[2], value_width})};
  operands_[0] = padded(operands_[0]);
  // Many queries repay a copy that is quicker to load. For a few it would be most of the work, and read a whole cache.
  const bool is_ragged = width % kPiece != 0 || value_width % kPiece != 0;
  if (s.runs_gpu_kernels() && is_ragged && !is_at_most(s, query[2], kMostFewRows)) {
    for (const int position : {1, 2}) operands_[position] = padded(operands_[position]);
  }
  first_ = s.builder().graph().size();
}

Type AttentionBuilder::padded(Type lines) const {
  const int64_t width = value_of(s_, lines.sizes[3]);
  if (!s_.runs_gpu_kernels() || width % kPiece == 0) return lines;
  lines.sizes[3] = ceil_div(width, kPiece) * kPiece;
  return contiguous_type(lines.dtype, lines.place, lines.sizes);
}

Value AttentionBuilder::padded(Value lines) const {
  Shape zeros = lines.sizes();
  zeros[3] = padded(lines.node().type).sizes[3] - zeros[3];
  if (zeros[3] == 0) return lines;
  return s_.values().stored(s_.builder().concat({lines, expand(lines.like(0), zeros)}, 3));
}

Value AttentionBuilder::lines(Value tensor) const {
  decline_if(tensor.rank() != 4 || tensor.dtype() != heads_.dtype || group_ > 1);
  s_.require_broadcast({tensor.size(0), tensor.size(1)}, {sizes_[0], sizes_[1]});
  const Value whole =
      padded(expand(tensor, {tensor.size(0), tensor.size(1), tensor.size(2), specialized(s_, tensor.size(3))}));
  return expand(whole, {sizes_[0], sizes_[1], whole.size(2), whole.size(3)});
}

bool AttentionBuilder::has_few_queries() const { return is_at_most(s_, sizes_[2] * group_, kMostFewRows); }

bool AttentionBuilder::folds(std::optional<double> scale) const {
  // A batch-invariant result must not depend on the form of the mask.
  return !s_.options().batch_invariant && scale >= kFoldedScales.low && scale <= kFoldedScales.high;
}

BlockTable AttentionBuilder::every_block() const {
  constexpr int kHuge = 1 << 20;
  return {s_.literal(1, DType::Bool), s_.literal(0, DType::Bool), kHuge, kHuge};
}

Value AttentionBuilder::like_output(int position) const {
  const Shape sizes = {sizes_[0], sizes_[1], sizes_[2], heads_.value_width};
  s_.require_same(s_.traced(position).sizes, sizes);
  return expand(s_.as(position, heads_.dtype), sizes);
}

Value AttentionBuilder::by_row(int position) const {
  s_.require_same(s_.traced(position).sizes, rows());
  return expand(s_.as(position, DType::F32), rows());
}

void AttentionBuilder::never_store(const Slots& slots) const {
  s_.builder().never_store_from(first_);
  for (const Value slot : {slots.score, slots.masked}) never_store_work_for(expand(slot, sizes_));
}

Attended AttentionBuilder::forward(const Slots& slots) const {
  s_.require_same(s_.result().sizes, {sizes_[0], sizes_[1], sizes_[2], heads_.value_width});
  Builder& builder = s_.builder();
  const std::vector<Value> operands = operands_with(operands_, slots);
  never_store(slots);
  const Value attention = add_pass(s_, Pass::Forward, slots, operands);
  const auto statistic = [&](Kind kind) {
    return builder.attention_result(attention, {kind}, contiguous_type(DType::F32, s_.place(), rows()));
  };
  const Type output = padded(s_.result());
  Attended attended = {builder.attention_result(attention, {Kind::Output}, output), statistic(Kind::LogSumExp),
                       statistic(Kind::Peak), statistic(Kind::LogTotal)};
  attended.output = unpadded(s_, attended.output, heads_.value_width);
  return attended;
}

const Type& AttentionBuilder::result_like(int position) const {
  decline_if(position >= std::ssize(s_.results()) || s_.results()[position] < 0);
  const Type& type = s_.values().traced(s_.results()[position]).type;
  decline_if(type.dtype != heads_.dtype);
  s_.require_same(type.sizes, s_.traced(position).sizes);
  return type;
}

std::vector<Value> AttentionBuilder::backward(const Slots& slots, const Pullback& pullback) const {
  Builder& builder = s_.builder();
  std::vector<Value> operands = operands_with(operands_, slots);
  operands.insert(operands.end(), {padded(pullback.output_gradient), expand(pullback.slope, sizes_),
                                   expand(pullback.masked_slope, sizes_), expand(pullback.peak, rows()),
                                   expand(pullback.log_total, rows()), expand(pullback.delta, rows())});
  const Value factor = expand(pullback.query_factor, rows());
  std::vector<Collector> collectors;
  collectors.reserve(pullback.sums.size());
  for (const ScoreSum& sum : pullback.sums) collectors.emplace_back(s_, sizes_, heads_.width, sum);
  never_store(slots);

  const Value by_queries = add_pass(s_, Pass::ByQueries, slots, operands);
  std::vector<Value> results = {
      builder.attention_result(by_queries, {Kind::Gradient}, padded(result_like(0)), {factor})};
  for (Collector& collector : collectors) collector.join_pass_by_queries(by_queries);
  for (Collector& collector : collectors) collector.choose_unit();
  std::ranges::copy(gradients_by_keys(slots, operands, pullback, collectors), std::back_inserter(results));
  if (std::ranges::any_of(collectors, &Collector::needs_further_pass)) {
    const Value further = add_pass(s_, Pass::ByQueries, slots, operands);
    for (Collector& collector : collectors) collector.join_further_pass(further);
  }
  for (int position = 0; position < 3; ++position)
    results[position] = unpadded(s_, results[position], position == 2 ? heads_.value_width : heads_.width);
  std::ranges::transform(collectors, std::back_inserter(results), &Collector::total);
  return results;
}

std::vector<Value> AttentionBuilder::gradients_by_keys(const Slots& slots, std::vector<Value> operands,
                                                       const Pullback& pullback,
                                                       std::vector<Collector>& collectors) const {
  Builder& builder = s_.builder();
  const Target target = s_.options().target_at(s_.place());
  const Shape heads = {sizes_[0], operands_[1].size(1)};
  // With too few keys to occupy the GPU, each head of a group gets gradients of its own, which are then added.
  const bool spreads = group_ > 1 && target.is_cuda &&
                       value_of(s_, product(heads) * ceil_div(sizes_[3], kKeysInBlock)) < target.multiprocessors;
  std::vector<Value> factors;
  for (int position = 1; const Value factor : {pullback.key_factor, pullback.value_factor}) {
    factors.push_back(expand(reshape(expand(factor, heads), {heads[0], heads[1], 1}), {heads[0], heads[1], sizes_[3]}));
    if (spreads) {
      factors.back() = for_each_member(factors.back(), group_);
      operands[position] = for_each_member(operands[position], group_);
    }
    ++position;
  }

  const auto in_runs = [](int64_t width) { return (width + kRun - 1) / kRun * kRun; };
  const bool fits = !target.is_cuda || in_runs(heads_.width) + in_runs(heads_.value_width) <= kMostElementsAtOnce;
  const auto is_summed = [&](int position) { return spreads || !(s_.traced(position).sizes[0] == sizes_[0]); };
  std::vector<Value> results;
  Value pass;
  for (const int position : {1, 2}) {
    if (!pass || !fits) pass = add_pass(s_, Pass::ByKeys, slots, operands);
    const Type type = padded(is_summed(position) ? contiguous_type(DType::F32, s_.place(), operands[position].sizes())
                                                 : result_like(position));
    results.push_back(builder.attention_result(pass, {position == 1 ? Kind::Gradient : Kind::ValueGradient}, type,
                                               {factors[position - 1]}));
    if (position == 1) {
      for (Collector& collector : collectors) collector.join_pass_by_keys(pass);
    }
  }
  for (const int position : {1, 2}) {
    if (is_summed(position))
      results[position - 1] = summed_to(results[position - 1], padded(result_like(position)).sizes);
  }
  return results;
}

}  // namespace cupola::lowering
