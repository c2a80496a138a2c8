#include "backend/passes/strips/fused_attention.h"

#include "backend/fallback/attention.h"
#include "backend/passes/attention/library.h"
#include "ir/trace/builtins.h"

namespace cupola::passes {
namespace {

namespace whole = whole_attention;

constexpr int kFirstSum = 3;  // Among the backward operator's results.

bool is_backward(const TraceCall& call) { return call.call.op == builtins::kAttentionBackward; }
bool is_ours(const TraceCall& call) { return is_backward(call) || call.call.op == builtins::kAttention; }

const Argument::List& list_at(const TraceCall& call, int position) {
  return *call.call.arguments.at(position).get<Argument::List>();
}

Tensor places_of(const Uses& uses, const TraceCall& call, int result) {
  return uses.tensor(list_at(call, whole::kPlaces).at(result - kFirstSum).get<Reference>()->id);
}

// Dropout hashes the number of each row, so a later first row is the same as another seed.
Tensor seed_from_row(Rewriter& r, Tensor seed, Tensor row) {
  const auto as = [&](Tensor x, DType dtype) {
    return r.emit("aten::view.dtype", {x, {dtype}}, {ValueKind::Tensor, dtype, x.place(), x.sizes(), x.strides()});
  };
  const Tensor only_first =
      r.emit("aten::arange.start_step", {{Index(1)}, {Index(-1)}, {Index(-1)}, {DType::I64}, {}, {seed.place()}},
             {ValueKind::Tensor, DType::I64, seed.place(), {2}, {1}});
  const Tensor rows = r.cast(r.pointwise("aten::mul.Tensor", {only_first, row}, DType::I64), DType::I32);
  const Tensor moved = r.pointwise(
      "aten::add.Tensor", {as(r.copy(seed, {1}), DType::I32), rows, {Index(whole::kOddFactors[0])}}, DType::I32);
  return as(moved, DType::F32);
}

}  // namespace

std::optional<Tensor> mask_of_attention(const Uses& uses, const TraceCall& call) {
  const AttentionOperator* library = attention_operator(call);
  if (!is_ours(call) && !(library && library->mask >= 0 && uses.has_one_live_result(call) &&
                          constant_of(call.call.arguments.at(library->dropout)) == 0))
    return std::nullopt;
  if (is_ours(call) && !list_at(call, whole::kSides).empty()) return std::nullopt;
  for (int position = 0; position < 3; ++position) {
    if (!uses.argument(call, position) || uses.argument(call, position)->rank() != 4) return std::nullopt;
  }
  return uses.argument(call, library ? library->mask : whole::kMask);
}

Shape scores_of_attention(const Uses& uses, const TraceCall& call) {
  Shape sizes = uses.argument(call, 0)->sizes();
  sizes.back() = uses.argument(call, 1)->size(2);
  return sizes;
}

Signature signature_of_attention(const Uses& uses, const TraceCall& call) {
  const Shape scores = scores_of_attention(uses, call);
  Signature::Labels labels = {0, 1, Signature::kWhole, Signature::kWhole};
  for (const int axis : {0, 1}) {
    if (uses.argument(call, 1)->size(axis) != scores[axis] || uses.argument(call, 2)->size(axis) != scores[axis])
      labels[axis] = Signature::kWhole;
  }
  Signature signature{.results = labels};
  for (int position = 0; const Argument& argument : call.call.arguments) {
    const bool is_by_row = is_backward(call) && position >= whole::kPeak && position <= whole::kLogTotalGradient;
    for (const int id : references_in(argument)) {
      const int rank = uses.tensor(id).rank();
      signature.operands.emplace_back(is_by_row ? labels.begin() : labels.end() - rank,
                                      is_by_row ? labels.begin() + rank : labels.end());
    }
    ++position;
  }
  signature.first_sum = is_backward(call) ? kFirstSum : is_ours(call) ? Signature::kNoSums : 1;
  return signature;
}

bool keeps_its_draws(const Uses& uses, const TraceCall& call, const Queries& queries, const QueryAxis& at) {
  const Shape scores = scores_of_attention(uses, call);
  const bool has_rows_in_one_run = product({scores.begin(), scores.begin() + at.axis + 1}) == queries.count * at.inner;
  return has_rows_in_one_run || !is_ours(call) || !uses.argument(call, whole::kSeed);
}

std::optional<QueryAxis> axis_of_bias_gradient(const Uses& uses, const TraceCall& call, int result,
                                               const QueryAxis& at) {
  if (!is_backward(call) || result < kFirstSum || !uses.result(call, result)) return std::nullopt;
  const Tensor places = places_of(uses, call, result);
  const TraceCall* source = uses.producer(places);
  const int axis = at.axis + places.rank() - 4;
  const Shape strides = contiguous_strides(places.sizes());
  const bool counts_through = source && source->call.op == "aten::arange" &&
                              is_reshape(uses, places, uses.base(places)) &&
                              product(places.sizes()) == uses.result(call, result)->size(0);
  if (!counts_through || axis < 0 || places.size(axis) == 1) return std::nullopt;
  return QueryAxis{0, strides[axis] * at.inner};
}

void count_from_strip(Rewriter& r, const TraceCall& call, const MatrixRange& strip, std::vector<Argument>& arguments) {
  if (!is_ours(call)) return;
  if (const std::optional<Tensor> seed = r.argument(call, whole::kSeed)) {
    const Shape scores = scores_of_attention(r, call);
    const Index rows_in_each = (strip.at.axis == 0 ? scores[1] : 1) * scores[2] * strip.at.inner;
    arguments[whole::kSeed] =
        seed_from_row(r, *seed, r.pointwise("aten::mul.Scalar", {strip.first, {rows_in_each}}, DType::I64));
  }
  for (int result = kFirstSum; result < std::ssize(call.results); ++result) {
    if (!axis_of_bias_gradient(r, call, result, strip.at)) continue;
    const Tensor all = places_of(r, call, result);
    const Shape sizes = strip.queries.sizes_in_strip(all, {strip.at.axis + all.rank() - 4}, strip.length);
    const Tensor places = r.emit("aten::arange", {{product(sizes)}, {DType::I64}, {}, {all.place()}},
                                 {ValueKind::Tensor, DType::I64, all.place(), {product(sizes)}, {1}});
    std::get<Argument::List>(arguments[whole::kPlaces].value)[result - kFirstSum] = r.reshape(places, sizes);
    std::get<Argument::List>(arguments[whole::kSizes].value)[result - kFirstSum] = {product(sizes)};
  }
}

}  // namespace cupola::passes
