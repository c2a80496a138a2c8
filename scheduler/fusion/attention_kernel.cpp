#include "scheduler/fusion/attention_kernel.h"

#include <limits>
#include <numbers>

#include "scheduler/fusion/inliner.h"

namespace cupola {
namespace {

using Attention = node::Attention;
using Coordinates = Inliner::Coordinates;

Coordinates by_key_head(const AttentionKernel& kernel, const Index& rows, const Index& columns) {
  return {outer_variable(Outer::Batch, kernel.batches), outer_variable(Outer::KeyHead, kernel.key_heads),
          Index::variable(Role::Loop, kRow, rows), Index::variable(Role::Loop, kColumn, columns)};
}

Coordinates by_head(const AttentionKernel& kernel, const Index& rows, const Index& columns) {
  Coordinates at = by_key_head(kernel, rows, columns);
  at[1] = at[1] * kernel.group + outer_variable(Outer::Member, kernel.group);
  return at;
}

using Kind = node::AttentionResult::Kind;

ScalarId number(KernelBuilder& builder, double value) {
  return builder.literal(DType::F32, Literal::of(value, DType::F32));
}

ScalarId forward_result(Kind kind, const AttentionKernel& kernel, KernelBuilder& builder) {
  const auto map = [&](Op op, const std::vector<ScalarId>& operands) { return builder.map(op, DType::F32, operands); };
  const bool is_in_base_2 = kernel.settings.scale.has_value();
  const auto is_blank = [&] { return builder.map(Op::Eq, DType::Bool, {kernel.total, number(builder, 0)}); };
  if (kind == Kind::Output) {
    if (!kernel.settings.blank_rows_are_nan) return kernel.output;
    // With no keys at all, there is no weight to be NaN.
    const ScalarId is_nan = builder.both(is_blank(), builder.nonnegative(kernel.keys - 1));
    return map(Op::Where, {is_nan, number(builder, std::numeric_limits<double>::quiet_NaN()), kernel.output});
  }
  const ScalarId peak = is_in_base_2 ? map(Op::Mul, {kernel.peak, number(builder, std::numbers::ln2)}) : kernel.peak;
  if (kind == Kind::Peak) return peak;
  const ScalarId log_total = map(Op::Log2, {kernel.total});
  if (kind == Kind::LogTotal) {
    if (!is_in_base_2) return log_total;
    // What a huge peak loses in its change of base could overflow a weight.
    const ScalarId lost = map(Op::Fma, {peak, number(builder, -std::numbers::log2e), kernel.peak});
    return map(Op::Where, {is_blank(), log_total, map(Op::Add, {log_total, lost})});
  }
  return map(Op::Add, {is_in_base_2 ? kernel.peak : map(Op::Mul, {kernel.peak, number(builder, std::numbers::log2e)}),
                       log_total});
}

Store forward_store(const Node& result, NodeId id, const AttentionKernel& kernel, Inliner& inliner) {
  const Kind kind = result.as<node::AttentionResult>().kind;
  Coordinates at = by_head(kernel, kernel.queries, kernel.value_width);
  at.resize(result.type.rank());
  Store store = inliner.store_to(id, at);
  store.per_column = kind == Kind::Output;
  store.value = forward_result(kind, kernel, inliner.builder());
  return store;
}

Store gradient_store(const Node& result, NodeId id, ScalarId sum, const AttentionKernel& kernel, Inliner& inliner) {
  const Index& width = result.type.sizes[3];
  Coordinates at =
      kernel.is_by_keys() ? by_key_head(kernel, kernel.keys, width) : by_head(kernel, kernel.queries, width);
  Store store = inliner.store_to(id, at);
  store.per_column = true;
  at.pop_back();
  store.value = inliner.builder().map(Op::Mul, DType::F32, {sum, inliner.read(result.operands[1], at)});
  return store;
}

Store row_store(const Node& result, NodeId id, const AttentionKernel& kernel, Inliner& inliner) {
  Store store = inliner.store_to(id, by_head(kernel, kernel.queries, 1));
  store.value = inliner.read(result.operands[1], by_head(kernel, kernel.queries, kernel.keys));
  return store;
}

Store sum_store(const Node& result, NodeId id, const AttentionKernel& kernel, Inliner& inliner) {
  const Coordinates at = by_head(kernel, kernel.queries, kernel.keys);
  const Shape& sizes = result.type.sizes;
  const ScalarId place = inliner.read(result.operands[2], at);
  const Scalar& scalar = inliner.builder()[place];
  const Index slot = scalar.kind == ScalarKind::IndexValue ? scalar.index
                     : sizes[2] == 1                       ? 0
                                                           : Index::variable(Role::Indirect, place, sizes[2]);
  Store store =
      inliner.store_to(id, {at[0] % sizes[0], at[1] % sizes[1], slot, at[kernel.is_by_keys() ? 3 : 2] % sizes[3]});
  store.per_column = true;
  store.update = result.as<node::AttentionResult>().has_place_for_each_score ? Update::Distinct : Update::Add;
  store.value = inliner.read(result.operands[1], at);
  return store;
}

void add_result(const Node& result, NodeId id, AttentionKernel& kernel, Inliner& inliner) {
  KernelBuilder& builder = inliner.builder();
  const Kind kind = result.as<node::AttentionResult>().kind;
  const int position = static_cast<int>(builder.kernel().stores.size());
  Store store;
  if (!kernel.backward) {
    store = forward_store(result, id, kernel, inliner);
  } else if (kind == Kind::RowSums) {
    store = row_store(result, id, kernel, inliner);
    kernel.backward->row_stores.push_back(position);
  } else if (kind == Kind::Sums) {
    store = sum_store(result, id, kernel, inliner);
    kernel.backward->sum_stores.push_back(position);
  } else {
    const bool is_own = kind == Kind::Gradient;
    store = gradient_store(result, id, is_own ? kernel.output : kernel.backward->value_gradient, kernel, inliner);
    (is_own ? kernel.backward->own_stores : kernel.backward->value_stores).push_back(position);
  }
  if (is_half(result.type.dtype)) store.value = builder.map(Op::Cast, result.type.dtype, {store.value});
  builder.add(std::move(store));
}

}  // namespace

std::vector<NodeId> results_of_attention(const Graph& graph, NodeId id) {
  std::vector<NodeId> results;
  for (NodeId next = id + 1; next < graph.size() && graph[next].is<node::AttentionResult>(); ++next)
    results.push_back(next);
  return results;
}

AttentionKernel attention_kernel(const Graph& graph, const Storage& storage, NodeId id) {
  const Node& node = graph[id];
  const Shape& query = graph[node.operands[Attention::kQuery]].type.sizes;
  const Shape& value = graph[node.operands[Attention::kValue]].type.sizes;
  const auto& settings = node.as<Attention>();
  const auto fixed = [](const Index& size) { return static_cast<int>(size.constant().value()); };
  AttentionKernel kernel{.batches = query[0],
                         .key_heads = value[1],
                         .queries = query[2],
                         .keys = value[2],
                         .group = fixed(query[1] / value[1]),
                         .width = fixed(query[3]),
                         .value_width = fixed(ceil_div(value[3], settings.piece) * settings.piece),
                         .key_elements = fixed(graph[node.operands[Attention::kKey]].type.sizes[3]),
                         .value_elements = fixed(value[3]),
                         .settings = settings};

  Inliner inliner(graph, storage, node.type.place);
  AttentionKernel::Backward backward;
  // The first are those that the inliner makes of Scores.
  int count = 0;
  const auto next_bound = [&] { return inliner.builder().add(Scalar{.kind = ScalarKind::Sum, .number = count++}); };
  kernel.product = next_bound();
  backward.score_gradient = next_bound();
  for (const Attention::Side kind : settings.sides) kernel.sides.push_back({.kind = kind, .product = next_bound()});
  for (ScalarId* bound : {&kernel.output, &kernel.peak, &kernel.total, &backward.value_gradient}) *bound = next_bound();
  const auto read = [&](int position, const Coordinates& at) { return inliner.read(node.operands[position], at); };
  kernel.query = read(Attention::kQuery, by_head(kernel, kernel.queries, kernel.width));
  kernel.key = read(Attention::kKey, by_key_head(kernel, kernel.keys, kernel.key_elements));
  if (kernel.is_weighted()) {
    kernel.value_width = kernel.value_elements = 0;
  } else {
    kernel.value = read(Attention::kValue, by_key_head(kernel, kernel.keys, kernel.value_elements));
  }
  for (int position = static_cast<int>(node.operands.size() - 2 * kernel.sides.size()); auto& side : kernel.sides) {
    for (ScalarId* lines : {&side.first, &side.second}) {
      const Shape& sizes = graph[node.operands[position]].type.sizes;
      side.width = fixed(sizes[3]);
      *lines = read(position++, by_key_head(kernel, sizes[2], side.width));
    }
  }
  kernel.score = read(Attention::kScore, by_head(kernel, kernel.queries, kernel.keys));
  kernel.masked = read(Attention::kMasked, by_head(kernel, kernel.queries, kernel.keys));
  kernel.needed = read(Attention::kNeeded, by_head(kernel, kernel.query_blocks(), kernel.key_blocks()));
  kernel.mixed = read(Attention::kMixed, by_head(kernel, kernel.query_blocks(), kernel.key_blocks()));
  kernel.dropout = read(Attention::kDropout, by_head(kernel, kernel.queries, kernel.keys));
  if (settings.pass == Attention::Pass::ByQueries || kernel.is_by_keys()) {
    Coordinates by_query = by_head(kernel, kernel.queries, kernel.value_width);
    backward.output_gradient = read(Attention::kOutputGradient, by_query);
    by_query.pop_back();
    backward.peak = read(Attention::kPeak, by_query);
    backward.log_total = read(Attention::kLogTotal, by_query);
    backward.delta = read(Attention::kDelta, by_query);
    backward.slope = read(Attention::kSlope, by_head(kernel, kernel.queries, kernel.keys));
    backward.masked_slope = read(Attention::kMaskedSlope, by_head(kernel, kernel.queries, kernel.keys));
  }
  if (settings.pass != Attention::Pass::Forward) kernel.backward = std::move(backward);
  for (const NodeId result : results_of_attention(graph, id)) add_result(graph[result], result, kernel, inliner);
  inliner.note_origin(id);
  static_cast<KernelBody&>(kernel) = std::move(inliner.builder().kernel());
  return kernel;
}

}  // namespace cupola
