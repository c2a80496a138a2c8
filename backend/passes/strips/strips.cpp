#include "backend/passes/strips/strips.h"

#include "backend/passes/strips/fused_attention.h"
#include "backend/passes/strips/signature.h"
#include "ir/trace/builtins.h"

namespace cupola::passes {
namespace {

// With the queries on an axis of their own, which follows that one.
Shape taken_apart(Shape sizes, const QueryAxis& at, const Index& queries) {
  sizes[at.axis] = sizes[at.axis] / (queries * at.inner);
  sizes.insert(sizes.begin() + at.axis + 1, {queries, at.inner});
  return sizes;
}

View taken_apart(Tensor x, const QueryAxis& at, const Shape& sizes) {
  Shape strides = View(x).strides;
  const Index stride = strides[at.axis];
  strides[at.axis] = stride * at.inner * sizes[at.axis + 1];
  strides.insert(strides.begin() + at.axis + 1, {stride * at.inner, stride});
  return {x, sizes, strides};
}

class StripEmitter {
 public:
  StripEmitter(Rewriter& r, const ScoreRegion& region, const PassContext& context)
      : r_(r), region_(region), context_(context), queries_(region.queries) {}

  void emit(const Index& first, const Index& end) {
    first_ = first;
    length_ = (end - first).as_size();
    r_.attribute_to(*region_.calls.front().call);
    // As a number it would be part of each kernel's text.
    start_ = r_.empty({.dtype = DType::I64, .place = r_.result(*region_.calls.back().call)->place()});
    r_.write("aten::fill_.Scalar", {start_, {first}});
    for (const StripCall& each : region_.calls) {
      r_.attribute_to(*each.call);
      compute(each);
    }
    // A kernel could put this off, and thereby keep all the strips alive. A library call cannot.
    for (const StripCall& each : region_.calls) {
      r_.attribute_to(*each.call);
      for (const int id : each.call->results) {
        if (region_.results.contains(id) && !adds_itself(each)) collect(r_.tensor(id), each.queries_of(id));
      }
    }
  }

  void replace_results() {
    for (const auto& [id, whole] : wholes_) {
      r_.attribute_to(*r_.producer(r_.tensor(id)));
      r_.replace(r_.tensor(id), r_.cast(whole, r_.tensor(id).dtype()));
    }
  }

 private:
  View apart(Tensor x, const QueryAxis& at) const {
    return taken_apart(x, at, taken_apart(x.sizes(), at, queries_.count));
  }

  // A strip of all of it, so that the work on a mask is never stored.
  Tensor with_its_work(Tensor x, const std::optional<QueryAxis>& at) {
    const Axes sides = region_.long_axes(x, at);
    if (sides.empty()) return x;
    return r_.emit(std::string(builtins::kStrip), {x, {Index(sides[0])}, start_, {x.size(sides[0])}, {Index(sides[1])}},
                   dense_type(x, x.sizes(), stride_order(x.strides(), queries_.sizes)));
  }

  Tensor from_outside(Tensor x, const QueryAxis& at) {
    const View whole = apart(x, at);
    Shape sizes = whole.sizes;
    sizes[at.axis + 1] = length_;
    std::vector<int64_t> others = evaluated(whole.sizes, queries_.sizes);
    others[at.axis + 1] = 0;
    const auto longest = std::ranges::max_element(others);
    const bool has_keys = !region_.has_whole_matrices && 2 * *longest > region_.keys;
    const Argument key_axis = has_keys ? Argument{Index(longest - others.begin())} : Argument();
    const Shape joined = queries_.sizes_in_strip(x, at, length_);
    const Type type = dense_type(x, joined, stride_order(x.strides(), queries_.sizes));
    const TraceValue layout{type};
    const Tensor strip =
        r_.emit(std::string(builtins::kStrip), {r_.view(whole), {Index(at.axis + 1)}, start_, {length_}, key_axis},
                {ValueKind::Tensor, x.dtype(), x.place(), sizes, taken_apart({.value = &layout}, at, sizes).strides});
    return r_.view({strip, type.sizes, type.strides});
  }

  Tensor from_strip(Tensor x, const QueryAxis& at) {
    const TraceValue view = queries_.in_strip(x, r_.base(x), at, length_);
    return r_.view({parts_.at(r_.base(x).id), view.type.sizes, view.type.strides}, view.storage_offset);
  }

  void compute(const StripCall& each) {
    Call call = each.call->call;
    auto operand = each.operands.begin();
    const auto cut = [&](Argument& leaf) {
      if (!leaf.get<Reference>()) return;
      Tensor x = r_.tensor(leaf.get<Reference>()->id);
      const auto& [at, is_from_strip] = *operand++;
      if (region_.has_whole_matrices && !is_from_strip && !is_product(*each.call)) x = with_its_work(x, at);
      leaf = !at ? x : is_from_strip ? from_strip(x, *at) : from_outside(x, *at);
    };
    for (Argument& argument : call.arguments) for_each_leaf(argument, cut);
    if (each.queries) count_from_strip(r_, *each.call, {*each.queries, queries_, start_, length_}, call.arguments);
    if (adds_itself(each)) return add_product(*r_.result(*each.call), call.arguments);
    std::vector<std::optional<Type>> types;
    types.reserve(each.call->results.size());
    for (const int id : each.call->results)
      types.push_back(id < 0 ? std::nullopt : std::optional(type_in_strip(r_.tensor(id), each.queries_of(id))));
    const Type first = types.front().value();
    if (call.op == "aten::slice_backward" || call.op == "aten::select_backward")
      call.arguments[1] = list_of(first.sizes);
    const bool adds_to_base = !each.queries && (call.op == "aten::index_put" || call.op == "aten::scatter_add");
    if (adds_to_base && first_ != 0) call.arguments[0] = r_.emit("aten::zeros_like", {call.arguments[0]}, first);
    for (size_t k = 0; const std::optional<Tensor>& part : r_.emit_some(call.op, call.arguments, types))
      parts_[each.call->results[k++]] = part.value_or(Tensor());
  }

  Type type_in_strip(Tensor x, const std::optional<QueryAxis>& at) const {
    return at ? queries_.in_strip(x, x, *at, length_).type : x.type();
  }

  Tensor whole_of(Tensor old, DType dtype) {
    Type type = old.type();
    type.dtype = dtype;
    if (first_ == 0) wholes_[old.id] = r_.empty(type);
    return wholes_.at(old.id);
  }

  // Whether it is a product over the queries that the library can add to the total, so that its part is never stored.
  bool adds_itself(const StripCall& each) const {
    if (each.queries || each.call->call.op != "aten::bmm" || context_.options.batch_invariant) return false;
    const Tensor x = *r_.result(*each.call);
    const bool widens = is_half(x.dtype()) && x.place().is_cuda() && context_.target_at(x.place()).architecture >= 80;
    return widens || x.dtype() == DType::F32 || x.dtype() == DType::F64;
  }

  void add_product(Tensor old, const std::vector<Argument>& factors) {
    const Tensor total = whole_of(old, widened(old.dtype()));
    const Argument beta{Index(first_ == 0 ? 0 : 1)};
    if (total.dtype() == old.dtype()) return r_.write("aten::baddbmm_", {total, factors[0], factors[1], beta});
    r_.write("aten::baddbmm.dtype_out", {total, factors[0], factors[1], {total.dtype()}, beta, {Index(1)}, total});
  }

  void collect(Tensor old, const std::optional<QueryAxis>& at) {
    const Tensor part = parts_.at(old.id);
    const Tensor whole = whole_of(old, at ? old.dtype() : widened(old.dtype()));
    if (!at) return r_.write(first_ == 0 ? "aten::copy_" : accumulator_of(*r_.producer(old)), {whole, part});
    const Tensor place = r_.slice(r_.view(apart(whole, *at)), at->axis + 1, first_, length_);
    r_.write("aten::copy_", {place, r_.view(taken_apart(part, *at, place.sizes()))});
  }

  Rewriter& r_;
  const ScoreRegion& region_;
  const PassContext& context_;
  Queries queries_;
  Index first_;
  Index length_;
  Tensor start_;
  // Both by the number of a call's result.
  std::map<int, Tensor> parts_;
  std::map<int, Tensor> wholes_;
};

}  // namespace

void emit_in_strips(Rewriter& r, const ScoreRegion& region, const Shape& bounds, const PassContext& context) {
  StripEmitter emitter(r, region, context);
  for (size_t strip = 0; strip + 1 < bounds.size(); ++strip) emitter.emit(bounds[strip], bounds[strip + 1]);
  emitter.replace_results();
}

}  // namespace cupola::passes
