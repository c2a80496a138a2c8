#include "backend/passes/attention/written_out.h"

#include <algorithm>
#include <array>

namespace cupola::passes {
namespace {

// Each sum offers two ways back, so the search needs a bound.
constexpr int kMostSteps = 12;

struct Product {
  Tensor left;
  Tensor right;
  Tensor result;
};

struct Scores {
  const TraceCall* product;
  std::vector<ScoreStep> steps;
};

struct Weighing {
  const TraceCall* softmax = nullptr;
  std::optional<Tensor> sinks;
  const TraceCall* normaliser = nullptr;
  double dropout = 0;
};

std::optional<Product> product_of(const Uses& uses, const TraceCall& call) {
  const bool adds = call.call.op == "aten::baddbmm";
  if (!adds && call.call.op != "aten::bmm") return std::nullopt;
  const auto fits = [](const std::optional<Tensor>& x) { return x && x->rank() == 3 && is_float(x->dtype()); };
  const std::optional<Tensor> left = uses.argument(call, adds ? 1 : 0);
  const std::optional<Tensor> right = uses.argument(call, adds ? 2 : 1);
  const std::optional<Tensor> result = uses.result(call);
  return fits(left) && fits(right) && fits(result) ? std::optional(Product{*left, *right, *result}) : std::nullopt;
}

bool names_last_axis(const Argument& argument, Tensor x) {
  const auto* list = argument.get<Argument::List>();
  const std::optional<double> axis = constant_of(list && list->size() == 1 ? list->front() : argument);
  return axis == -1 || axis == x.rank() - 1;
}

// Walks back from the second product, through tensors that have one element for each score.
class Matcher {
 public:
  Matcher(const Uses& uses, Tensor weights) : uses_(uses), weights_(weights) {}

  // Gives the call that makes the scores which the softmax takes, apart from any sinks.
  const TraceCall* through_softmax(const TraceCall& last, Weighing& found) {
    const Tensor weights = weights_;
    found.softmax = softmax_before(last, found.dropout);
    if (!found.softmax) return nullptr;
    const TraceCall* call = found.softmax;
    do {
      const TraceCall* normaliser = found.normaliser ? nullptr : normaliser_beside(*call);
      if (normaliser) found.normaliser = normaliser;
      call = feeder(*call, 0, normaliser);
    } while (call && is_copy(uses_, *call));
    if (found.normaliser) return weights_ == weights ? call : nullptr;
    if (call && call->call.op == "aten::sub.Tensor") {
      if (const TraceCall* maximum = maximum_taken_by(*call)) call = before_copies(feeder(*call, 0, maximum));
    }
    if (weights_ == weights || !call) return call;
    const std::vector<int> parts = references_in(call->call.arguments);
    if (call->call.op != "aten::cat" || parts.size() != 2 || !holds_scores(*uses_.result(*call)) ||
        !names_last_axis(call->call.arguments[1], *uses_.result(*call)))
      return nullptr;
    weights_ = weights;
    found.sinks = uses_.tensor(parts[1]);
    return feeder(*call, uses_.tensor(parts[0]));
  }

  // From a call that gives scores back to the first product.
  std::optional<Scores> scores_from(const TraceCall* call, int steps_left) const {
    call = before_copies(call);
    if (!call) return std::nullopt;
    const bool is_reshaped = !holds_scores(*uses_.result(*call));
    if (product_of(uses_, *call)) return is_reshaped ? std::nullopt : scores_of_product(*call);
    for (int side = 0; side < std::min<int>(3, std::ssize(call->call.arguments)) && steps_left > 0; ++side) {
      const std::optional<ScoreStep> step = step_of(*call, side);
      std::optional<Scores> scores = step ? scores_from(feeder(*call, side), steps_left - 1) : std::nullopt;
      if (!scores || (is_reshaped && step->kind == ScoreStep::Kind::ScaleRows)) continue;
      scores->steps.push_back(*step);
      scores->steps.back().is_reshaped = is_reshaped;
      return scores;
    }
    return std::nullopt;
  }

 private:
  // The call that makes an argument, for this call and `other` alone. Only reshapes may lie between.
  const TraceCall* feeder(const TraceCall& call, Tensor x, const TraceCall* other = nullptr) const {
    const TraceCall* producer = sole_source(call, x, other);
    const Tensor base = uses_.base(x);
    return producer && has_all_scores(x) && is_reshape(uses_, x, base) ? producer : nullptr;
  }

  const TraceCall* feeder(const TraceCall& call, int position, const TraceCall* other = nullptr) const {
    const std::optional<Tensor> x = uses_.argument(call, position);
    return x ? feeder(call, *x, other) : nullptr;
  }

  const TraceCall* sole_source(const TraceCall& call, Tensor x, const TraceCall* other = nullptr) const {
    const TraceCall* producer = uses_.producer(x);
    const bool is_private =
        other ? !uses_.is_output(x) && std::ranges::is_permutation(uses_.readers(x), std::array{other, &call})
              : uses_.is_read_only_by(x, call);
    const bool is_sole = producer && is_private && uses_.has_one_live_result(*producer);
    return is_sole && uses_.base(x) == uses_.result(*producer) ? producer : nullptr;
  }

  // As feeder(), but the call may read all keys except a last one, which from then on counts among the scores.
  const TraceCall* weights_feeder(const TraceCall& call, bool may_cut) {
    const Tensor x = *uses_.argument(call, 0);
    const Tensor base = uses_.base(x);
    if (!may_cut || base.rank() < 2 || base.size(-1) != weights_.size(-1) + 1) return feeder(call, x);
    View kept = base;
    kept.sizes.back() = weights_.size(-1);
    const bool is_cut = base.size(-2) == weights_.size(-2) && holds_scores(x) && same_order(x, kept) &&
                        x.value->storage_offset == base.value->storage_offset;
    weights_ = base;
    return is_cut ? sole_source(call, x) : nullptr;
  }

  const TraceCall* before_copies(const TraceCall* call) const {
    while (call && is_copy(uses_, *call)) call = feeder(*call, 0);
    return call;
  }

  const TraceCall* softmax_before(const TraceCall& last, double& dropout) {
    const Tensor weights = weights_;
    const TraceCall* call = weights_feeder(last, true);
    for (; call && call->call.op != "aten::_softmax"; call = weights_feeder(*call, weights_ == weights)) {
      if (is_copy(uses_, *call)) continue;
      if (call->call.op != "aten::native_dropout" || dropout != 0) return nullptr;
      const std::optional<double> probability = constant_of(call->call.arguments.at(1));
      if (!probability) return nullptr;
      if (constant_of(call->call.arguments.at(2)) != 0) dropout = *probability;
    }
    const bool is_by_keys = call && holds_scores(*uses_.result(*call));
    return is_by_keys && names_last_axis(call->call.arguments.at(1), *uses_.result(*call)) ? call : nullptr;
  }

  // The call that finds each row's maximum, if that is what the difference takes off.
  const TraceCall* maximum_taken_by(const TraceCall& difference) const {
    const std::optional<Tensor> scores = uses_.argument(difference, 0);
    const std::optional<Tensor> peaks = uses_.argument(difference, 1);
    const TraceCall* call = scores && peaks ? sole_source(difference, *peaks) : nullptr;
    if (!call || (call->call.op != "aten::amax" && call->call.op != "aten::max.dim")) return nullptr;
    const Tensor x = *uses_.argument(*call, 0);
    Shape rows = scores->sizes();
    rows.back() = 1;
    const bool is_of_rows = holds_scores(x) && x.sizes() == scores->sizes() && is_reshape(uses_, x, *scores) &&
                            peaks->sizes() == rows && is_reshape(uses_, *peaks, uses_.base(*peaks)) &&
                            names_last_axis(call->call.arguments[1], x);
    return is_of_rows && constant_of(difference.call.arguments.at(2)) == 1 ? call : nullptr;
  }

  // The call that takes the log-sum-exp of each row of what this one reads.
  const TraceCall* normaliser_beside(const TraceCall& call) const {
    for (const TraceCall* reader : uses_.readers(*uses_.argument(call, 0))) {
      if (reader->call.op != "aten::logsumexp") continue;
      const Tensor x = *uses_.argument(*reader, 0);
      if (holds_scores(x) && is_reshape(uses_, x, uses_.base(x)) && names_last_axis(reader->call.arguments[1], x))
        return reader;
    }
    return nullptr;
  }

  bool holds_scores(Tensor x) const {
    return x.rank() >= 2 && x.size(-1) == weights_.size(-1) && x.size(-2) == weights_.size(-2) && has_all_scores(x);
  }

  bool has_all_scores(Tensor x) const {
    return product(x.sizes()) == product(weights_.sizes()) && is_float(x.dtype()) && x.place() == weights_.place();
  }

  std::optional<Scores> scores_of_product(const TraceCall& call) const {
    if (call.call.op == "aten::bmm") return Scores{&call};
    const std::optional<double> beta = constant_of(call.call.arguments.at(3));
    if (!beta || !fits(call, 0)) return std::nullopt;
    Scores scores{&call, {{ScoreStep::Kind::Scale, &call, 4}}};
    if (*beta != 0) scores.steps.push_back({ScoreStep::Kind::Add, &call, 0, *beta});
    return scores;
  }

  bool fits(const TraceCall& call, int position) const {
    const std::optional<Tensor> x = uses_.argument(call, position);
    return x && x->place() == weights_.place() && broadcast(*x, uses_.result(call)->sizes());
  }

  // The call as a step, if the scores are its argument at `side`.
  std::optional<ScoreStep> step_of(const TraceCall& call, int side) const {
    using Kind = ScoreStep::Kind;
    const std::string& op = call.call.op;
    const auto only_if = [](bool holds, const ScoreStep& step) { return holds ? std::optional(step) : std::nullopt; };
    if (op == "aten::tanh") return ScoreStep{Kind::Tanh, &call, 0};
    // On a GPU a fill may be a number that the CPU holds.
    const auto fills = [&](int position) {
      return fits(call, position) || uses_.argument(call, position)->rank() == 0;
    };
    if (op == "aten::where.self")
      return only_if(side > 0 && uses_.argument(call, 3 - side) && fits(call, 0) && fills(3 - side),
                     {Kind::Fill, &call, 3 - side, 1, 0, side == 2});
    if (op == "aten::masked_fill.Scalar" || op == "aten::masked_fill.Tensor") {
      const bool is_plain = constant_of(call.call.arguments.at(2)) ||
                            (fits(call, 2) && uses_.argument(call, 2)->dtype() == uses_.result(call)->dtype());
      return only_if(side == 0 && fits(call, 1) && is_plain, {Kind::Fill, &call, 2, 1, 1});
    }
    const int other = 1 - side;
    if (other < 0) return std::nullopt;
    if (op == "aten::add.Tensor" || (op == "aten::sub.Tensor" && side == 0)) {
      // Zero stands for a bias that a model leaves out. Then the step is as a scale by its `alpha`, which is one.
      if (constant_of(call.call.arguments.at(other)) == 0)
        return only_if(constant_of(call.call.arguments.at(2)) == 1, {Kind::Scale, &call, 2});
      // Eager subtracts no bools.
      if (op == "aten::sub.Tensor" && fits(call, 1) && uses_.argument(call, 1)->dtype() == DType::Bool)
        return std::nullopt;
      return only_if(fits(call, other) && constant_of(call.call.arguments.at(2)) == 1,
                     {Kind::Add, &call, other, op == "aten::add.Tensor" ? 1.0 : -1.0});
    }
    const bool divides = side == 0 && (op == "aten::div.Tensor" || op == "aten::div.Scalar");
    if (!divides && op != "aten::mul.Tensor" && op != "aten::mul.Scalar") return std::nullopt;
    const std::optional<Tensor> by = uses_.argument(call, other);
    if (!by || by->rank() == 0) return ScoreStep{Kind::Scale, &call, other};
    const bool by_rows = by->size(-1) == 1;
    return only_if(fits(call, other) && (by_rows || !divides), {by_rows ? Kind::ScaleRows : Kind::Gain, &call, other});
  }

  const Uses& uses_;
  Tensor weights_;
};

// The batch and the heads. The products merge them, so they are known from a step's tensor, or else the softmax.
Shape leading_sizes(const Uses& uses, const std::vector<ScoreStep>& steps, const TraceCall& softmax) {
  const auto shows_heads = [&](const ScoreStep& step) {
    return step.kind != ScoreStep::Kind::Scale && step.kind != ScoreStep::Kind::Tanh && !step.is_reshaped &&
           uses.result(*step.call)->rank() > 3;
  };
  const auto step = std::ranges::find_if(steps, shows_heads);
  const Tensor scores = *uses.result(step != steps.end() ? *step->call : softmax);
  if (scores.rank() < 3) return {1, 1};
  return {product({scores.sizes().begin(), scores.sizes().end() - 3}), scores.size(-3)};
}

std::optional<View> operand_of(const Uses& uses, const TraceCall& product, Tensor x, const Shape& leading) {
  std::optional<View> view = reshaped(x, {leading[0], leading[1], x.size(1), x.size(2)});
  if (!view || !uses.is_read_only_by(x, product)) return view;
  const std::optional<CopySource> source = source_of_copy(uses, *view, product);
  const std::optional<View> earlier = source ? source->view() : std::nullopt;
  // Not every fused kernel takes an operand that the matmul had broadcast.
  const bool is_plain = earlier && earlier->tensor.dtype() == x.dtype() && std::ranges::count(earlier->strides, 0) == 0;
  return is_plain ? earlier : view;
}

}  // namespace

std::optional<WrittenOutAttention> find_written_out_attention(const Uses& uses, const TraceCall& last) {
  const std::optional<Product> mixing = product_of(uses, last);
  if (!mixing || last.call.op != "aten::bmm") return std::nullopt;
  Matcher matcher(uses, mixing->left);
  Weighing weighing;
  std::optional<Scores> scores = matcher.scores_from(matcher.through_softmax(last, weighing), kMostSteps);
  if (!scores || uses.has_effects_between(*scores->product, last)) return std::nullopt;
  const Shape leading = leading_sizes(uses, scores->steps, *weighing.softmax);
  const Product first = *product_of(uses, *scores->product);
  const std::optional<View> query = operand_of(uses, *scores->product, first.left, leading);
  const std::optional<View> key = operand_of(uses, *scores->product, first.right, leading);
  const std::optional<View> value = operand_of(uses, last, mixing->right, leading);
  if (!query || !key || !value) return std::nullopt;
  return WrittenOutAttention{*query,         transposed(*key),    *value,           std::move(scores->steps),
                             weighing.sinks, weighing.normaliser, weighing.dropout, mixing->result};
}

}  // namespace cupola::passes
