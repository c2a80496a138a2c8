#include "backend/passes/attention/written_out.h"

#include <algorithm>

namespace cupola::passes {
namespace {

// Each sum offers two ways back, so the search needs a bound.
constexpr int kMostSteps = 10;

struct Product {
  Tensor left;
  Tensor right;
  Tensor result;
};

struct Scores {
  const TraceCall* product;
  std::vector<ScoreStep> steps;
};

std::optional<Product> product_of(const Uses& uses, const TraceCall& call) {
  if (call.call.op != "aten::bmm") return std::nullopt;
  const auto fits = [](const std::optional<Tensor>& x) { return x && x->rank() == 3 && is_float(x->dtype()); };
  const std::optional<Tensor> left = uses.argument(call, 0);
  const std::optional<Tensor> right = uses.argument(call, 1);
  const std::optional<Tensor> result = uses.result(call);
  return fits(left) && fits(right) && fits(result) ? std::optional(Product{*left, *right, *result}) : std::nullopt;
}

// Walks back from the second product, through tensors that have one element for each score.
class Matcher {
 public:
  Matcher(const Uses& uses, Tensor weights) : uses_(uses), weights_(weights) {}

  // The call that makes an argument, for this call alone. Only reshapes of the leading axes may lie between them.
  const TraceCall* feeder(const TraceCall& call, int position) const {
    const std::optional<Tensor> x = uses_.argument(call, position);
    const TraceCall* producer = x ? uses_.producer(*x) : nullptr;
    if (!producer || !uses_.is_read_only_by(*x, call) || !uses_.has_one_live_result(*producer)) return nullptr;
    const Tensor base = uses_.base(*x);
    return base == uses_.result(*producer) && holds_scores(base) && holds_scores(*x) && is_reshape(uses_, *x, base)
               ? producer
               : nullptr;
  }

  // From the weights back to the softmax.
  const TraceCall* softmax_before(const TraceCall& last, double& dropout) const {
    const TraceCall* call = feeder(last, 0);
    for (; call && call->call.op != "aten::_softmax"; call = feeder(*call, 0)) {
      if (is_copy(uses_, *call)) continue;
      if (call->call.op != "aten::native_dropout" || dropout != 0) return nullptr;
      const std::optional<double> probability = constant_of(call->call.arguments.at(1));
      if (!probability) return nullptr;
      if (constant_of(call->call.arguments.at(2)) != 0) dropout = *probability;
    }
    if (!call) return nullptr;
    const std::optional<double> axis = constant_of(call->call.arguments.at(1));
    return axis == -1 || axis == uses_.result(*call)->rank() - 1 ? call : nullptr;
  }

  // From a call that gives scores back to the first product.
  std::optional<Scores> scores_from(const TraceCall* call, int steps_left) const {
    if (!call) return std::nullopt;
    if (product_of(uses_, *call)) return Scores{call};
    if (steps_left == 0) return std::nullopt;
    if (is_copy(uses_, *call)) return scores_from(feeder(*call, 0), steps_left - 1);
    for (const int side : {0, 1}) {
      const std::optional<ScoreStep> step = step_of(*call, side);
      std::optional<Scores> scores = step ? scores_from(feeder(*call, side), steps_left - 1) : std::nullopt;
      if (!scores) continue;
      scores->steps.push_back(*step);
      return scores;
    }
    return std::nullopt;
  }

 private:
  bool holds_scores(Tensor x) const {
    return x.rank() >= 2 && x.size(-1) == weights_.size(-1) && x.size(-2) == weights_.size(-2) &&
           product(x.sizes()) == product(weights_.sizes()) && is_float(x.dtype()) && x.place() == weights_.place();
  }

  // The call as a step, if the scores are its argument at `side`.
  std::optional<ScoreStep> step_of(const TraceCall& call, int side) const {
    const std::string& op = call.call.op;
    if (op == "aten::tanh") return side == 0 ? std::optional(ScoreStep{ScoreStep::Kind::Tanh, &call, 0}) : std::nullopt;
    const std::optional<Tensor> other = uses_.argument(call, 1 - side);
    const bool divides = side == 0 && (op == "aten::div.Tensor" || op == "aten::div.Scalar");
    const bool scales = divides || op == "aten::mul.Tensor" || op == "aten::mul.Scalar";
    if (scales && (!other || other->rank() == 0)) return ScoreStep{ScoreStep::Kind::Scale, &call, 1 - side};
    if (!other || other->place() != weights_.place() || !broadcast(*other, uses_.result(call)->sizes()))
      return std::nullopt;
    if (scales && other->size(-1) == 1) return ScoreStep{ScoreStep::Kind::ScaleRows, &call, 1 - side};
    if (op == "aten::add.Tensor" && is_float(other->dtype()) && constant_of(call.call.arguments.at(2)) == 1) {
      return ScoreStep{ScoreStep::Kind::Add, &call, 1 - side};
    }
    const bool fills = op == "aten::masked_fill.Scalar" && side == 0;
    const std::optional<double> fill = fills ? constant_of(call.call.arguments.at(2)) : std::nullopt;
    return fill ? std::optional(ScoreStep{ScoreStep::Kind::Fill, &call, 1, *fill}) : std::nullopt;
  }

  const Uses& uses_;
  Tensor weights_;
};

// The batch and the heads. The products merge them, so they are known from a step's tensor, or else the softmax.
std::optional<Shape> leading_sizes(const Uses& uses, const std::vector<ScoreStep>& steps, const TraceCall& softmax) {
  std::optional<Shape> sizes;
  for (const ScoreStep& step : steps) {
    if (!step.masks() && step.kind != ScoreStep::Kind::ScaleRows) continue;
    Shape own = uses.result(*step.call)->sizes();
    // Attention in windows takes the batch apart for a mask that goes by the window.
    if (own.size() == 5) {
      own[1] = own[0] * own[1];
      own.erase(own.begin());
    }
    if (sizes && *sizes != own) return std::nullopt;
    sizes = own;
  }
  if (!sizes) sizes = uses.result(softmax)->sizes();
  if (sizes->size() == 3) return Shape{1, (*sizes)[0]};
  return sizes->size() == 4 ? std::optional(Shape{(*sizes)[0], (*sizes)[1]}) : std::nullopt;
}

std::optional<View> operand_of(const Uses& uses, const TraceCall& product, int position, const Shape& leading) {
  const Tensor x = *uses.argument(product, position);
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
  if (!mixing) return std::nullopt;
  const Matcher matcher(uses, mixing->left);
  double dropout = 0;
  const TraceCall* softmax = matcher.softmax_before(last, dropout);
  std::optional<Scores> scores = softmax ? matcher.scores_from(matcher.feeder(*softmax, 0), kMostSteps) : std::nullopt;
  if (!scores || uses.has_effects_between(*scores->product, last)) return std::nullopt;
  const std::optional<Shape> leading = leading_sizes(uses, scores->steps, *softmax);
  if (!leading) return std::nullopt;
  const std::optional<View> query = operand_of(uses, *scores->product, 0, *leading);
  const std::optional<View> key = operand_of(uses, *scores->product, 1, *leading);
  const std::optional<View> value = operand_of(uses, last, 1, *leading);
  if (!query || !key || !value) return std::nullopt;
  return WrittenOutAttention{*query, transposed(*key), *value, std::move(scores->steps), dropout, mixing->result};
}

}  // namespace cupola::passes
