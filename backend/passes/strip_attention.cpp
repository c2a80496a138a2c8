// Works through attention that no kernel takes a strip of queries at a time, so that its scores never exist all at
// once. So too with a product that makes the bias of a fused attention. In training, python/cupola/_compile/strips.py
// has had the backward pass compute them again.
#include <algorithm>
#include <utility>

#include "backend/passes/passes.h"
#include "backend/passes/strips/fused_attention.h"
#include "backend/passes/strips/guesses.h"
#include "backend/passes/strips/signature.h"
#include "backend/passes/strips/strip_size.h"
#include "backend/passes/strips/strips.h"

namespace cupola::passes {
namespace {

// Strips of a multiple of this keep their matrices aligned.
constexpr int64_t kQueriesInStep = 8;

int64_t step_of_strips(const Queries& queries, int64_t count) {
  int64_t step = kQueriesInStep;
  // The last strip takes what is left over.
  while (step > 1 && 2 * step * count * count > queries.count.evaluate(queries.sizes)) step /= 2;
  return step;
}

Shape bounds_of_strips(const ScoreRegion& region, int64_t count) {
  const Queries& queries = region.queries;
  const int64_t step = step_of_strips(queries, count);
  Index length = queries.count / (step * count) * step;
  // Of few heads, what is left over would be many strips' worth.
  if (region.has_whole_matrices && queries.count.constant()) {
    length = ceil_div(queries.count, count);
    count = ceil_div(queries.count, length).offset();
  }
  Shape bounds;
  for (int64_t strip = 0; strip < count; ++strip) bounds.push_back(length * strip);
  bounds.push_back(queries.count);
  return bounds;
}

// The same draw as the dropout's, but one that does not depend on the scores, so that strips can share it out.
void draw_apart(Rewriter& r, const TraceCall& dropout) {
  const Tensor x = *r.argument(dropout, 0);
  const double share = constant_of(dropout.call.arguments[2]) == 0 ? 0 : *constant_of(dropout.call.arguments[1]);
  const Type type = {ValueKind::Tensor, DType::F32, x.place(), x.sizes(), contiguous_strides(x.sizes())};
  const Tensor draws = r.emit("aten::rand", {list_of(x.sizes()), {DType::F32}, {}, {x.place()}}, type);
  const Tensor kept = r.emit("aten::ge.Scalar", {draws, {share}}, r.result(dropout, 1)->type());
  r.replace(*r.result(dropout), r.emit("aten::native_dropout_backward", {x, kept, {share == 1 ? 0 : 1 / (1 - share)}},
                                       r.result(dropout)->type()));
  r.replace(*r.result(dropout, 1), kept);
}

void mask_triangle_apart(Rewriter& r, const TraceCall& call) {
  const Tensor x = *r.argument(call, 0);
  const Shape sides = {x.size(-2), x.size(-1)};
  const Type type = {ValueKind::Tensor, DType::Bool, x.place(), sides, contiguous_strides(sides)};
  const Tensor all = r.emit("aten::ones", {list_of(sides), {DType::Bool}, {}, {x.place()}}, type);
  const Tensor kept = r.emit(call.call.op, {all, call.call.arguments.at(1)}, type);
  const Tensor dropped = r.emit("aten::bitwise_not", {kept}, type);
  r.replace(*r.result(call), r.emit("aten::masked_fill.Scalar", {x, dropped, {Index(0)}}, r.result(call)->type()));
}

// Gives the call another tensor of the same type.
void read_type_apart(Rewriter& r, const TraceCall& call) {
  std::vector<Argument> arguments = call.call.arguments;
  arguments[0] = r.empty(r.argument(call, 0)->type());
  r.replace(*r.result(call), r.emit(call.call.op, arguments, r.result(call)->type()));
}

// What a call of the region, or one that waits for it, needs before there can be strips.
Rule preparation_for(const TraceCall& call, const ScoreRegion& region) {
  if (reads_only_type(call)) return read_type_apart;
  if (std::ranges::count(region.calls, &call, &StripCall::call) == 0) return nullptr;
  if (call.call.op == "aten::native_dropout") return draw_apart;
  return call.call.op == "aten::tril" || call.call.op == "aten::triu" ? mask_triangle_apart : nullptr;
}

struct Weighing {
  int result;
  Shape scores;
  DType dtype;
  Place place;
  bool is_fused;
};

class StripCutter {
 public:
  StripCutter(Trace trace, const PassContext& context)
      : trace_(std::move(trace)),
        context_(context),
        sizes_(context.sizes.empty() ? trace_.hints : context.sizes),
        first_private_(static_cast<int>(trace_.values.size())),
        uses_(trace_) {}

  Trace run() && {
    std::vector<Weighing> weighings;
    for (const TraceCall& call : trace_.calls) {
      if (const std::optional<Shape> scores = scores_weighed_by(*uses_, call, sizes_))
        weighings.push_back({call.results[0], *scores, uses_->result(call)->dtype(), uses_->result(call)->place(),
                             mask_of_attention(*uses_, call).has_value()});
    }
    for (const Weighing& each : weighings) {
      if (!is_large(each)) continue;
      while (uses_->producer(uses_->tensor(each.result)) && split(each)) uses_.emplace(trace_);
    }
    return std::move(trace_);
  }

 private:
  bool is_on_gpu(const Weighing& weighing) const { return context_.target_at(weighing.place).is_cuda; }

  // Under batch_invariant, nothing may follow from the batch.
  Index bytes_of(const Weighing& weighing) const {
    const Shape& scores = weighing.scores;
    const Index count = context_.options.batch_invariant ? scores.end()[-1] * scores.end()[-2] : product(scores);
    return count * size_of(weighing.dtype);
  }

  // Another plan is made once the scores are four times as large or small.
  bool is_large(const Weighing& weighing) const {
    if (!weighing.place.is_cpu() && !weighing.place.is_cuda()) return false;
    const Index bytes = bytes_of(weighing);
    const int64_t now = bytes.evaluate(sizes_);
    int64_t least = 0;
    int64_t most = most_bytes_in_one_strip(is_on_gpu(weighing));
    while (now > most) least = std::exchange(most, 4 * most) + 1;
    if (context_.assume && is_known_at_entry(trace_, bytes)) {
      context_.assume(most - bytes);
      context_.assume(bytes - least);
    }
    return least > 0;
  }

  std::optional<ScoreRegion> region_at(const Uses& uses, int weights) const {
    return find_score_region(uses, *uses.producer(uses.tensor(weights)),
                             {sizes_, first_private_, !context_.options.batch_invariant});
  }

  // With too few queries, all strips but the last are empty.
  bool suits_every_size(const ScoreRegion& region, int64_t count) const {
    const Index spare = region.queries.count - step_of_strips(region.queries, count) * count;
    if (spare.constant()) return true;
    if (context_.assume && is_known_at_entry(trace_, spare)) {
      context_.assume(spare);
      return true;
    }
    return std::ranges::none_of(region.calls,
                                [](const StripCall& each) { return needs_a_query(*each.call, !each.queries); });
  }

  int64_t count_for(const ScoreRegion& region, const Weighing& weighing) const {
    const int64_t bytes = bytes_of(weighing).evaluate(sizes_);
    const int64_t groups = region.queries.count.evaluate(sizes_);
    if (region.has_whole_matrices) {
      const Shape& scores = weighing.scores;
      const int64_t matrices =
          context_.options.batch_invariant ? groups : product({scores.begin(), scores.end() - 2}).evaluate(sizes_);
      return std::min(groups, count_of_strips_of_matrices(matrices, scores.end()[-2].evaluate(sizes_), region.width,
                                                          bytes, is_on_gpu(weighing), weighing.is_fused));
    }
    const bool accumulates = std::ranges::any_of(region.calls, [](const StripCall& each) { return !each.queries; });
    return std::min(groups, count_of_strips(groups * region.group.evaluate(sizes_), region.width, bytes,
                                            is_on_gpu(weighing), accumulates));
  }

  // Whether it changed the trace.
  bool split(const Weighing& weighing) {
    const std::optional<ScoreRegion> region = region_at(*uses_, weighing.result);
    const int64_t count = region ? count_for(*region, weighing) : 0;
    if (count <= 1 || !suits_every_size(*region, count)) return false;
    trace_.hints = sizes_;  // At the old ones, the strips may be empty.
    for (const TraceCall* call : region->waiting) {
      const Rule preparation = preparation_for(*call, *region);
      if (!preparation) continue;
      rewrite_at(uses_->position(*call), preparation);
      return true;
    }
    rewrite_at(move_behind(trace_, region->waiting, *region->calls.back().call), [&](Rewriter& r, const TraceCall&) {
      emit_in_strips(r, region_at(r, weighing.result).value(), bounds_of_strips(*region, count), context_);
    });
    return true;
  }

  void rewrite_at(int position, const Rule& rule) {
    trace_ = rewrite(std::move(trace_), [&](Rewriter& r, const TraceCall& call) {
      if (r.position(call) == position) rule(r, call);
    });
  }

  Trace trace_;
  const PassContext& context_;
  std::vector<int64_t> sizes_;
  int first_private_;
  std::optional<Uses> uses_;
};

}  // namespace

Trace strip_attention(Trace trace, const PassContext& context) { return StripCutter(std::move(trace), context).run(); }

}  // namespace cupola::passes
