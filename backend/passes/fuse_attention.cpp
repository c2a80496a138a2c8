// Turns attention that is written out by hand into fused attention. Attention that needs gradients never matches,
// since the backward graph reads its weights. python/cupola/_compile/written_out.py fuses that before autograd.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "backend/lowering/attention/choice.h"
#include "backend/lowering/formulas.h"
#include "backend/passes/attention/library.h"
#include "backend/passes/attention/repeated_heads.h"
#include "backend/passes/attention/written_out.h"
#include "backend/passes/toolkit/reordering.h"
#include "ir/trace/builtins.h"

namespace cupola::passes {
namespace {

using Kind = ScoreStep::Kind;

constexpr double kLeastGain = 1.0 / 64;  // backend/fallback/attention.h explains gains.

// The kernels find a row's maximum before they scale it, so only a positive number can join the scale.
std::optional<double> factor_of(const ScoreStep& step) {
  const Call& call = step.call->call;
  const std::optional<double> known = constant_of(call.arguments.at(step.operand));
  if (!(known > 0) || !std::isfinite(*known)) return std::nullopt;
  return step.divides() ? 1 / *known : *known;
}

// The kernels take a scale, a cap and a mask, in that order. A later scale can join the first or the second.
bool fits_the_kernels(const Uses& uses, const std::vector<ScoreStep>& steps) {
  bool is_capped = false;
  bool is_masked = false;
  std::vector<DType> added_in;
  for (const ScoreStep& step : steps) {
    if (step.kind == Kind::Tanh ? is_capped || is_masked : is_capped && !step.masks() && !factor_of(step)) return false;
    // In a wider dtype, a large mask would no longer swallow the scores.
    const DType dtype = uses.result(*step.call)->dtype();
    if (!step.masks() && std::ranges::any_of(added_in, [&](DType other) { return other != dtype; })) return false;
    if (step.kind == Kind::Add) added_in.push_back(dtype);
    is_capped |= step.kind == Kind::Tanh;
    is_masked |= step.masks();
    // Eager raises for a fill that its dtype cannot hold, so that call must stay.
    const double fill = step.kind == Kind::Fill ? constant_of(step.call->call.arguments[step.operand]).value_or(0) : 0;
    if (std::isfinite(fill) && std::abs(fill) > lowering::finite_range(dtype).high) return false;
  }
  return true;
}

bool reads_statistics(const WrittenOutAttention& attention) { return attention.sinks || attention.normaliser; }

bool is_only_scaled(const WrittenOutAttention& attention) {
  return !reads_statistics(attention) && std::ranges::all_of(attention.steps, &ScoreStep::scales);
}

// Otherwise torch would write the attention out again, and run it with no fusion at all.
bool library_fuses(const WrittenOutAttention& attention, const PassContext& context, Sizes hints) {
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
  if (!attention.result.place().is_cuda() || dtype == DType::F64) return false;
  return (dtype != DType::BF16 || context.target_at(attention.result.place()).architecture >= 80) &&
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
       .is_otherwise_unfused = !library_fuses(attention, context, sizes),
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

  Tensor by_our_kernel(const TraceCall& last) {
    const auto given = [](const std::optional<Tensor>& x) { return x ? Argument(*x) : Argument(); };
    std::optional<Tensor> seed;
    if (attention_.dropout != 0) {
      seed = r_.emit("aten::rand", {list_of({2}), {DType::F32}, {}, {query_.place()}},
                     {.dtype = DType::F32, .place = query_.place(), .sizes = {2}, .strides = {1}});
    }
    Shape sizes = query_.sizes();
    sizes.back() = attention_.value.sizes[3];
    const Shape rows(sizes.begin(), sizes.end() - 1);
    const Type of_rows = {ValueKind::Tensor, DType::F32, query_.place(), rows, contiguous_strides(rows)};
    const auto [key, value] = keys_and_values(last);
    const std::vector<Tensor> results = r_.emit_all(std::string(builtins::kAttention),
                                                    {query_,
                                                     r_.cast(r_.view(key), dtype_),
                                                     r_.cast(r_.view(value), dtype_),
                                                     given(mask_),
                                                     given(filled_),
                                                     given(seed),
                                                     given(gains_),
                                                     {scale_},
                                                     {cap_},
                                                     {attention_.dropout},
                                                     {false},
                                                     {!attention_.sinks},
                                                     list_of({}),
                                                     list_of({}),
                                                     {},
                                                     list_of({0, 1, 2, 3})},
                                                    {dense_type(query_, sizes), of_rows, of_rows});
    if (attention_.normaliser) replace_normaliser(*r_.result(*attention_.normaliser), results[1], results[2]);
    return attention_.sinks ? beside_sinks(results[0], results[1], results[2]) : results[0];
  }

 private:
  // share_heads leaves a call alone whose statistics are read.
  std::pair<View, View> keys_and_values(const TraceCall& last) const {
    const auto key = reads_statistics(attention_) ? find_repeated_heads(r_, attention_.key, last) : std::nullopt;
    const auto value = key ? find_repeated_heads(r_, attention_.value, last) : std::nullopt;
    return value && key->times == value->times ? std::pair(key->source, value->source)
                                               : std::pair(attention_.key, attention_.value);
  }

  // A sink takes its share of each row's weight.
  Tensor beside_sinks(Tensor output, Tensor peak, Tensor log_total) {
    Shape rows = peak.sizes();
    rows.emplace_back(1);
    const Tensor sinks = r_.cast(with_four_axes(*attention_.sinks, attention_.sinks->sizes()), wide_);
    Tensor above = r_.pointwise("aten::sub.Tensor", {r_.reshape(peak, rows), sinks}, wide_);
    above = r_.pointwise("aten::add.Tensor", {above, r_.reshape(log_total, rows), {std::numbers::ln2}}, wide_);
    const Tensor share = r_.pointwise("aten::sigmoid", {above}, wide_);
    return r_.cast(r_.pointwise("aten::mul.Tensor", {output, share}, wide_), dtype_);
  }

  void replace_normaliser(Tensor old, Tensor peak, Tensor log_total) {
    const Tensor total = r_.pointwise("aten::add.Tensor", {peak, log_total, {std::numbers::ln2}}, wide_);
    r_.replace(old, r_.reshape(r_.cast(total, old.dtype()), old.sizes()));
  }

  Tensor times(const std::optional<Tensor>& x, Tensor by) {
    return x ? r_.pointwise("aten::mul.Tensor", {*x, by}, wide_) : by;
  }

  void add_to_scale(const ScoreStep& step) {
    if (step.kind == Kind::Tanh) {
      cap_ = 1;
      return;
    }
    const std::optional<Tensor> x =
        step.kind == Kind::Scale ? r_.argument(*step.call, step.operand) : operand_of(step, step.operand);
    const Argument by = x ? Argument(r_.cast(*x, wide_)) : step.call->call.arguments.at(step.operand);
    const auto applied_to = [&](Tensor other) {
      return r_.pointwise(std::string(step.divides() ? "aten::div" : "aten::mul") + (x ? ".Tensor" : ".Scalar"),
                          {other, by}, wide_);
    };
    if (mask_) mask_ = r_.cast(applied_to(r_.cast(*mask_, wide_)), r_.result(*step.call)->dtype());
    if (step.kind == Kind::Gain) {
      gains_ = times(gains_, r_.cast(*x, wide_));
    } else if (const std::optional<double> known = factor_of(step)) {
      (cap_ != 0 ? cap_ : scale_) *= *known;
    } else {
      factor_ = applied_to(factor_ ? *factor_ : scalar(1, wide_));
    }
  }

  void scale_queries(Tensor factor) {
    if (dtype_ == DType::F16 || cap_ != 0) {
      const auto finite = [&](const Tensor& x) { return r_.pointwise("aten::nan_to_num", {x, {}, {}, {}}, wide_); };
      const Tensor gains =
          r_.pointwise("aten::clamp_min", {r_.pointwise("aten::abs", {factor}, wide_), {kLeastGain}}, wide_);
      factor = r_.pointwise("aten::div.Tensor", {finite(factor), finite(gains)}, wide_);
      gains_ = times(gains_, gains);
    }
    query_ = r_.cast(r_.pointwise("aten::mul.Tensor", {r_.cast(query_, wide_), factor}, wide_), dtype_);
  }

  // The mask has the dtype in which eager adds it.
  void add_to_mask(const ScoreStep& step) {
    const DType dtype = r_.result(*step.call)->dtype();
    const std::optional<double> number = constant_of(step.call->call.arguments[step.operand]);
    Tensor term = number ? scalar(*number, dtype) : r_.cast(operand_of(step, step.operand), dtype);
    if (step.kind == Kind::Add) {
      if (step.weight != 1) term = r_.pointwise("aten::mul.Scalar", {term, {step.weight}}, dtype);
      mask_ = mask_ ? r_.pointwise("aten::add.Tensor", {r_.cast(*mask_, dtype), term}, dtype) : term;
      return;
    }
    Tensor hidden = r_.cast(operand_of(step, step.condition), DType::Bool);
    if (!step.fills_at) hidden = r_.pointwise("aten::bitwise_not", {hidden}, DType::Bool);
    const Tensor elsewhere = mask_ ? r_.cast(*mask_, dtype) : scalar(0, dtype);
    mask_ = r_.pointwise("aten::where.self", {hidden, term, elsewhere}, dtype);
    filled_ = filled_ ? r_.pointwise("aten::bitwise_or.Tensor", {*filled_, hidden}, DType::Bool) : hidden;
  }

  Tensor operand_of(const ScoreStep& step, int position) {
    const Tensor x = *r_.argument(*step.call, position);
    const Shape& sizes = r_.result(*step.call)->sizes();
    if (!step.is_reshaped || x.rank() == 0) return with_four_axes(x, x.rank() == 0 ? Shape() : sizes);
    Shape scores = query_.sizes();
    scores.back() = attention_.key.sizes[2];
    return r_.reshape(r_.view(broadcast(x, sizes).value()), scores);
  }

  // For a tensor that broadcasts to `scores`. The axes that are taken apart in another way there are filled in.
  Tensor with_four_axes(Tensor x, Shape scores) {
    if (x.place() != query_.place()) return x;
    scores.insert(scores.begin(), std::max<int>(4 - std::ssize(scores), 0), 1);
    Shape sizes = x.sizes();
    sizes.insert(sizes.begin(), scores.size() - sizes.size(), 1);
    const int kept = scores.end()[-3] == query_.size(1) ? 3 : 2;
    Shape wanted(4 - kept, 1);
    if (product({sizes.begin(), sizes.end() - kept}) != 1) {
      std::copy(scores.begin(), scores.end() - kept, sizes.begin());
      std::copy_n(query_.sizes().begin(), wanted.size(), wanted.begin());
      x = r_.view(broadcast(x, sizes).value());
    }
    wanted.insert(wanted.end(), sizes.end() - kept, sizes.end());
    return r_.reshape(x, wanted);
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

// The fused call will give the log-sum-exp, so that and all that reads it must follow the second product.
Trace delay_normalisers(Trace trace, const PassContext& context) {
  if (std::ranges::none_of(trace.calls, [](const TraceCall& x) { return x.call.op == "aten::logsumexp"; }))
    return trace;
  std::optional<Uses> uses(trace);
  for (TraceCall& last : trace.calls) {
    const std::optional<WrittenOutAttention> found = find_written_out_attention(*uses, last);
    if (!found || !found->normaliser || found->normaliser > &last) continue;
    if (!can_fuse(*uses, *found) || !is_ours(*found, context, trace.hints)) continue;
    const std::optional<CallSet> waiting = with_dependents(*uses, {found->normaliser}, last);
    if (!waiting || waiting->contains(&last)) continue;
    move_behind(trace, *waiting, last);
    uses.emplace(trace);
  }
  return trace;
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
  trace = rewrite(delay_normalisers(std::move(trace), context), [&](Rewriter& r, const TraceCall& call) {
    const std::optional<WrittenOutAttention> found = find_written_out_attention(r, call);
    if (!found || !can_fuse(r, *found) || (found->normaliser && found->normaliser < &call)) return;
    const bool ours = is_ours(*found, context, r.hints());
    if (!ours && !library_fuses(*found, context, r.hints())) return;
    Fusion fusion(r, *found);
    r.replace(found->result,
              r.reshape(ours ? fusion.by_our_kernel(call) : fusion.by_library(context), found->result.sizes()));
  });
  return rewrite(std::move(trace), store_as_copied);
}

}  // namespace cupola::passes
