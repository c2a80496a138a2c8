// Turns attention that is written out by hand into fused attention. Attention that needs gradients never matches,
// since the backward graph reads its weights. python/cupola/_compile/written_out.py fuses that before autograd.
#include <algorithm>
#include <cmath>
#include <functional>

#include "backend/lowering/attention/choice.h"
#include "backend/lowering/formulas.h"
#include "backend/passes/attention/library.h"
#include "backend/passes/attention/written_out.h"
#include "ir/trace/builtins.h"

namespace cupola::passes {
namespace {

using Kind = ScoreStep::Kind;

// A score that is filled with this or less counts as masked out.
constexpr double kHidden = -1e4;
constexpr double kLeastGain = 1.0 / 64;  // backend/fallback/attention.h explains gains.

// The kernels find a row's maximum before they scale it, so only a positive number can join the scale.
std::optional<double> factor_of(const ScoreStep& step) {
  const Call& call = step.call->call;
  const std::optional<double> known = constant_of(call.arguments.at(step.operand));
  if (!(known > 0) || !std::isfinite(*known)) return std::nullopt;
  return call.op.starts_with("aten::div") ? 1 / *known : *known;
}

// The kernels take a scale, a cap and a mask, in that order.
bool fits_the_kernels(const Uses& uses, const std::vector<ScoreStep>& steps) {
  bool is_capped = false;
  for (const ScoreStep& step : steps) {
    if (is_capped && !step.masks() && (step.kind == Kind::Tanh || !factor_of(step))) return false;
    is_capped |= step.kind == Kind::Tanh;
    if (step.kind != Kind::Fill) continue;
    // Eager raises for a fill that its dtype cannot hold, so that call must stay.
    const bool overflows =
        std::isfinite(step.fill) && step.fill < lowering::finite_range(uses.result(*step.call)->dtype()).low;
    if (overflows || !(step.fill <= kHidden)) return false;
  }
  return std::ranges::is_partitioned(steps, std::not_fn(&ScoreStep::masks));
}

bool is_only_scaled(const WrittenOutAttention& attention) {
  return std::ranges::all_of(attention.steps, &ScoreStep::scales);
}

// Otherwise torch would write the attention out again, and run it with no fusion at all.
bool library_fuses(const WrittenOutAttention& attention, Sizes hints) {
  const DType dtype = attention.result.dtype();
  const Index& width = attention.query.sizes[3];
  const Index& value_width = attention.value.sizes[3];
  const bool needs_gains = dtype == DType::F16 && !std::ranges::all_of(attention.steps, [](const ScoreStep& step) {
                             return step.scales() && factor_of(step);
                           });
  if (!is_only_scaled(attention) || needs_gains) return false;
  if (attention.result.place().is_cpu()) return attention.dropout == 0 && width == value_width;
  const auto is_aligned = [&](const Index& size) { return size.evaluate(hints) * size_of(dtype) % kAlignment == 0; };
  const bool is_padded_by_torch = is_half(dtype) && width == value_width;
  return attention.result.place().is_cuda() && dtype != DType::F64 &&
         (is_padded_by_torch || (is_aligned(width) && is_aligned(value_width)));
}

bool is_ours(const WrittenOutAttention& attention, const PassContext& context, Sizes hints) {
  const Shape& query = attention.query.sizes;
  const Sizes sizes = context.sizes.empty() ? hints : context.sizes;
  if (!context.lowering || !(attention.dropout >= 0 && attention.dropout < 1)) return false;
  return lowering::takes_whole_attention(
      *context.lowering,
      {attention.result.place(), attention.result.dtype(), query[3].evaluate(sizes),
       attention.value.sizes[3].evaluate(sizes)},
      {.has_mask = std::ranges::any_of(attention.steps, &ScoreStep::masks),
       .is_otherwise_unfused = !library_fuses(attention, sizes),
       .scores = (query[0] * query[1] * query[2] * attention.key.sizes[2]).evaluate(sizes)});
}

// Gathers the steps into the arguments of the fused call.
class Fusion {
 public:
  Fusion(Rewriter& r, const WrittenOutAttention& attention)
      : r_(r), attention_(attention), dtype_(attention.result.dtype()), query_(r.view(attention.query)) {
    for (const ScoreStep& step : attention.steps) step.masks() ? add_to_mask(step) : add_to_scale(step);
    if (factor_) scale_queries(*factor_);
  }

  Tensor by_library(const PassContext& context) {
    const Tensor query = attention_operand(r_, query_, dtype_);
    const Tensor key = attention_operand(r_, attention_.key, dtype_);
    const Tensor value = attention_operand(r_, attention_.value, dtype_);
    return r_.emit(std::string(kAnyAttention), {query, key, value, {}, {attention_.dropout}, {false}, {scale_}},
                   attention_result(r_, context, kAnyAttention, query, value, false));
  }

  Tensor by_our_kernel() {
    const auto given = [](const std::optional<Tensor>& x) { return x ? Argument(*x) : Argument(); };
    std::optional<Tensor> seed;
    if (attention_.dropout != 0) {
      seed = r_.emit("aten::rand", {list_of({2}), {DType::F32}, {}, {query_.place()}},
                     {.dtype = DType::F32, .place = query_.place(), .sizes = {2}, .strides = {1}});
    }
    Shape sizes = query_.sizes();
    sizes.back() = attention_.value.sizes[3];
    return r_.emit(std::string(builtins::kAttention),
                   {query_,
                    r_.cast(r_.view(attention_.key), dtype_),
                    r_.cast(r_.view(attention_.value), dtype_),
                    given(mask_),
                    given(filled_),
                    given(seed),
                    given(gains_),
                    {scale_},
                    {cap_},
                    {attention_.dropout},
                    {false},
                    {true},
                    {},
                    list_of({0, 1, 2, 3})},
                   dense_type(query_, sizes));
  }

 private:
  void add_to_scale(const ScoreStep& step) {
    if (step.kind == Kind::Tanh) {
      cap_ = 1;
    } else if (const std::optional<double> known = factor_of(step)) {
      (cap_ != 0 ? cap_ : scale_) *= *known;
    } else {
      const std::optional<Tensor> x =
          step.kind == Kind::ScaleRows ? with_four_axes(step) : r_.argument(*step.call, step.operand);
      const Argument by = x ? Argument(r_.cast(*x, wide_)) : step.call->call.arguments.at(step.operand);
      factor_ = r_.pointwise(step.call->call.op, {factor_ ? *factor_ : scalar(1, wide_), by}, wide_);
    }
  }

  void scale_queries(Tensor factor) {
    if (dtype_ == DType::F16 || cap_ != 0) {
      const auto finite = [&](const Tensor& x) { return r_.pointwise("aten::nan_to_num", {x, {}, {}, {}}, wide_); };
      gains_ = r_.pointwise("aten::clamp_min", {r_.pointwise("aten::abs", {factor}, wide_), {kLeastGain}}, wide_);
      factor = r_.pointwise("aten::div.Tensor", {finite(factor), finite(*gains_)}, wide_);
    }
    query_ = r_.cast(r_.pointwise("aten::mul.Tensor", {r_.cast(query_, wide_), factor}, wide_), dtype_);
  }

  // The mask has the dtype in which eager adds it.
  void add_to_mask(const ScoreStep& step) {
    const Tensor operand = with_four_axes(step);
    const DType dtype = r_.result(*step.call)->dtype();
    if (step.kind == Kind::Add) {
      const Tensor term = r_.cast(operand, dtype);
      mask_ = mask_ ? r_.pointwise("aten::add.Tensor", {r_.cast(*mask_, dtype), term}, dtype) : term;
      return;
    }
    const Tensor elsewhere = mask_ ? r_.cast(*mask_, dtype) : scalar(0, dtype);
    mask_ = r_.pointwise("aten::where.self", {operand, scalar(step.fill, dtype), elsewhere}, dtype);
    filled_ = filled_ ? r_.pointwise("aten::bitwise_or.Tensor", {*filled_, operand}, DType::Bool) : operand;
  }

  // The step's operand.
  Tensor with_four_axes(const ScoreStep& step) {
    const Tensor scores = *r_.result(*step.call);
    Tensor x = *r_.argument(*step.call, step.operand);
    Shape sizes = x.sizes();
    sizes.insert(sizes.begin(), 5 - x.rank(), 1);
    if (scores.rank() == 5 && !(sizes[0] * sizes[1] == 1)) {
      std::copy_n(scores.sizes().begin(), 2, sizes.begin());
      x = r_.view(broadcast(x, sizes).value());
    }
    return r_.reshape(x, {sizes[0] * sizes[1], sizes[2], sizes[3], sizes[4]});
  }

  Tensor scalar(double value, DType dtype) {
    return r_.emit("aten::scalar_tensor", {{value}, {dtype}, {}, {query_.place()}},
                   {.dtype = dtype, .place = query_.place()});
  }

  Rewriter& r_;
  const WrittenOutAttention& attention_;
  DType dtype_;
  DType wide_ = dtype_ == DType::F64 ? DType::F64 : DType::F32;
  Tensor query_;
  double scale_ = 1;
  double cap_ = 0;
  std::optional<Tensor> factor_;  // What cannot join the scale.
  std::optional<Tensor> gains_;
  std::optional<Tensor> mask_;
  std::optional<Tensor> filled_;
};

bool can_fuse(const Uses& uses, const WrittenOutAttention& attention) {
  const DType dtype = attention.result.dtype();
  return attention.query.tensor.dtype() == dtype && size_of(dtype) > 1 &&
         product(attention.query.sizes) * product(attention.value.sizes) != 0 &&
         fits_the_kernels(uses, attention.steps);
}

// Models go on to put the heads inside the positions, which the kernel can do as it stores.
void store_as_copied(Rewriter& r, const TraceCall& copy) {
  const std::optional<Tensor> x = copy.call.op == "aten::clone" ? r.argument(copy, 0) : std::nullopt;
  const TraceCall* attention = x ? r.producer(*x) : nullptr;
  if (!attention || attention->call.op != builtins::kAttention || !r.has_one_live_result(*attention)) return;
  const Tensor output = *r.result(*attention);
  const auto swapped = [](const Shape& of) { return Shape{of[0], of[2], of[1], of[3]}; };
  if (x->sizes() != swapped(output.sizes()) || x->strides() != swapped(output.strides())) return;
  if (!r.is_read_only_by(*x, copy) || r.has_effects_between(*attention, copy)) return;
  std::vector<Argument> arguments = attention->call.arguments;
  arguments.back() = list_of({0, 2, 1, 3});
  r.attribute_to(*attention);
  const Tensor stored = r.emit(attention->call.op, arguments, dense_type(output, output.sizes(), {0, 2, 1, 3}));
  r.replace(*r.result(copy), r.view({stored, x->sizes(), swapped(stored.strides())}));
}

}  // namespace

Trace fuse_attention(Trace trace, const PassContext& context) {
  trace = rewrite(std::move(trace), [&](Rewriter& r, const TraceCall& call) {
    const std::optional<WrittenOutAttention> found = find_written_out_attention(r, call);
    if (!found || !can_fuse(r, *found)) return;
    const bool ours = is_ours(*found, context, r.hints());
    if (!ours && !library_fuses(*found, r.hints())) return;
    Fusion fusion(r, *found);
    r.replace(found->result,
              r.reshape(ours ? fusion.by_our_kernel() : fusion.by_library(context), found->result.sizes()));
  });
  return rewrite(std::move(trace), store_as_copied);
}

}  // namespace cupola::passes
