// flex_attention and its backward pass, as ir/trace/builtins.h describes the calls.
#include <numbers>

#include "backend/lowering/assumptions.h"
#include "backend/lowering/attention/attention.h"
#include "backend/lowering/formulas.h"
#include "backend/lowering/subgraph.h"

namespace cupola::lowering {
namespace {

constexpr int kModify = 3;
constexpr int kOperands = 4;
constexpr int kBlockLists = 5;
constexpr int kBlockSize = 6;
constexpr int kScale = 7;
constexpr int kOutput = 8;
constexpr int kLogSumExp = 9;
constexpr int kOutputGradient = 10;
constexpr int kLogSumExpGradient = 11;
constexpr int kOwners = 12;
// Among the outputs of `modify`.
constexpr int kSlope = 2;
constexpr int kFirstAmount = 3;

// The one block that torch makes where there is no mask.
constexpr int64_t kBlockOfEverything = 1 << 30;

// Whether each block is among the first so many in the list of its queries. The arguments are those two tensors.
Value is_listed(const Site& lists, int position, const Shape& blocks) {
  if (!lists.has(position)) return lists.literal(0, DType::Bool);
  const Shape& own = lists.traced(position + 1).sizes;
  decline_if(own.size() != 4);
  lists.require_same(lists.traced(position).sizes, {own[0], own[1], own[2]});
  lists.require_broadcast({own[0], own[1]}, {blocks[0], blocks[1]});
  decline_if(!is_at_most(lists, blocks[2], own[2]));
  const Shape pairs = {own[0], own[1], blocks[2], blocks[3], own[3]};
  const std::vector<Index> at = axis_variables(pairs);
  Builder& builder = lists.builder();
  const Value count = builder.reindex(lists.as(position, DType::I64), pairs, {at[0], at[1], at[2]});
  const Value entry = builder.reindex(lists.as(position + 1, DType::I64), pairs, {at[0], at[1], at[2], at[4]});
  const Value matches = (lists.iota(pairs, at[4]) < count) & equal(entry, lists.iota(pairs, at[3]));
  const Value found = builder.reduce(Fold::Max, matches.to(DType::I32), {4}, true);
  return expand(reshape(found, {own[0], own[1], blocks[2], blocks[3]}), blocks) > 0;
}

Value for_each_score(Value of_block, const BlockTable& table, const Shape& sizes) {
  if (of_block.rank() == 0) return of_block;
  const std::vector<Index> at = axis_variables(sizes);
  return of_block.builder().reindex(of_block, sizes,
                                    {at[0], at[1], at[2] / table.block_queries, at[3] / table.block_keys});
}

// Only what a kernel computes element by element may lie between the scores and a slot.
void decline_unless_inlined(const std::vector<Value>& slots) {
  const Graph& graph = slots.front().builder().graph();
  std::vector<bool> reads(graph.size());
  std::vector<bool> stores(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (node.is<node::Attention, node::AttentionResult>()) continue;
    for (const NodeId operand : node.operands) {
      reads[id] = reads[id] || reads[operand];
      stores[id] = stores[id] || stores[operand];
    }
    if (reads[id] && !node.is<node::Map, node::Require, node::Reindex, node::Concat>()) stores[id] = true;
    if (node.is<node::Scores>()) reads[id] = true;
  }
  decline_if(std::ranges::any_of(slots, [&](Value slot) { return stores[slot.id()]; }),
             "Its score function has an operator that cannot be computed element by element.");
}

Value scaled_products(const Site& s, const AttentionBuilder& attention) {
  return attention.products() * s.as(kScale, DType::F32);
}

std::vector<Value> modified(const Site& s, const std::vector<Value>& inputs) {
  decline_if(!s.argument(kModify).get<Subgraph>());
  std::vector<Value> outputs = inline_subgraph(s, *s.argument(kModify).get<Subgraph>(), inputs, s.list(kOperands));
  decline_unless_inlined(outputs);
  return outputs;
}

Slots slots_of(const Site& s, const AttentionBuilder& attention, const std::vector<Value>& outputs) {
  const Shape& sizes = attention.sizes();
  const bool folds = outputs.at(0).id() == scaled_products(s, attention).id() && attention.folds(s.known(kScale));
  const Value score = folds ? attention.products() : expand(outputs.at(0), sizes);
  Value kept = expand(outputs.at(1), sizes);

  BlockTable table = attention.every_block();
  const Site block = s.list(kBlockSize);
  const int64_t block_queries = specialized(s, block.index(0));
  const int64_t block_keys = specialized(s, block.index(1));
  decline_if(std::min(block_queries, block_keys) < 1);
  if (std::max(block_queries, block_keys) >= kBlockOfEverything) {
    decline_if(block_queries != block_keys);
    table.mixed = table.needed;
  } else {
    const Shape blocks = {sizes[0], sizes[1], ceil_div(sizes[2], block_queries), ceil_div(sizes[3], block_keys)};
    const Value partial = is_listed(s.list(kBlockLists), 0, blocks);
    const Value full = is_listed(s.list(kBlockLists), 2, blocks);
    table = {partial | full, ~full, static_cast<int>(block_queries), static_cast<int>(block_keys)};
    // A kernel's tile may span several blocks.
    kept = for_each_score(full, table, sizes) | (for_each_score(partial, table, sizes) & kept);
  }
  return {score, where(kept, score, score.like(-kInfinity)), folds ? s.known(kScale) : std::nullopt, table};
}

}  // namespace

std::vector<Value> lower_flex_attention(const Site& s) {
  decline_if(s.count() <= kScale || s.results().size() != 3);
  const AttentionBuilder attention(s);
  const Attended attended = attention.forward(slots_of(s, attention, modified(s, {scaled_products(s, attention)})));
  return {attended.output, attended.log_sum_exp, attended.peak * std::numbers::log2e};
}

std::vector<Value> lower_flex_attention_backward(const Site& s) {
  decline_if(s.count() <= kOwners);
  const std::vector<int64_t> owners = s.integers(kOwners);
  const AttentionBuilder attention(s);
  const Value output = attention.like_output(kOutput);
  const Value log_sum_exp = attention.by_row(kLogSumExp);
  const std::vector<Value> outputs = modified(s, {scaled_products(s, attention), attention.score_gradients()});
  Slots slots = slots_of(s, attention, outputs);
  slots.scale = slots.scale.value_or(1);

  const Value scale = s.as(kScale, DType::F32);
  Pullback pullback{.output_gradient = s.has(kOutputGradient) ? attention.like_output(kOutputGradient)
                                                              : expand(output.like(0), output.sizes()),
                    .peak = scale.like(0),
                    .log_total = where(equal(log_sum_exp, -kInfinity), scale.like(kInfinity), log_sum_exp),
                    .slope = outputs.at(kSlope),
                    .masked_slope = outputs.at(kSlope),
                    .query_factor = scale,
                    .key_factor = scale,
                    .value_factor = scale.like(1)};
  pullback.delta = row_products(pullback.output_gradient, output);
  if (s.has(kLogSumExpGradient))
    pullback.delta = pullback.delta - attention.by_row(kLogSumExpGradient) * std::numbers::log2e;

  const auto sizes_of = [&](int64_t owner) { return s.values().traced(s.results().at(owner)).type.sizes; };
  for (size_t k = 0; k < owners.size(); ++k) {
    const Index size = product(sizes_of(owners[k]));
    const Value place = outputs.at(kFirstAmount + 2 * k + 1);
    pullback.sums.push_back(
        {outputs.at(kFirstAmount + 2 * k), minimum(maximum(place, 0), size_like(place, size - 1)), size});
  }
  const std::vector<Value> gradients = attention.backward(slots, pullback);
  std::vector<Value> results(gradients.begin(), gradients.end() - std::ssize(owners));
  const size_t first_sum = results.size();
  results.resize(s.results().size());
  for (size_t k = 0; k < owners.size(); ++k) {
    const Value sums = reshape(gradients[first_sum + k], sizes_of(owners[k]));
    results[owners[k]] = results[owners[k]] ? results[owners[k]] + sums : sums;
  }
  for (size_t k = first_sum; k < results.size(); ++k) {
    if (!results[k] && s.results()[k] >= 0) results[k] = expand(scale.like(0), sizes_of(static_cast<int64_t>(k)));
  }
  return results;
}

}  // namespace cupola::lowering
