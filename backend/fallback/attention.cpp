#include "backend/fallback/attention.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_permuted.h>
#include <torch/library.h>

#include <cmath>
#include <limits>
#include <numbers>
#include <optional>
#include <tuple>
#include <vector>

#include "ir/graph/node.h"

namespace cupola::whole_attention {
namespace {

using at::Tensor;
using Maybe = const std::optional<Tensor>&;

constexpr double kHidden = -std::numeric_limits<double>::infinity();

Tensor wide(const Tensor& x) { return x.to(c10::promoteTypes(x.scalar_type(), at::kFloat)); }

Tensor for_each_head(const Tensor& shared, const Tensor& query) {
  return wide(shared).repeat_interleave(query.size(1) / shared.size(1), 1);
}

Tensor summed_to(const Tensor& shared, const Tensor& of_heads) {
  return at::empty_like(shared).copy_(of_heads.unflatten(1, {shared.size(1), -1}).sum(2).sum_to_size(shared.sizes()));
}

Tensor dropout_of(const Tensor& scores, Maybe seed, double share) {
  if (share == 0 || scores.numel() == 0) return scores.new_ones({});
  const auto stirred = [&](int which, int64_t count) {
    return at::arange(count, scores.options().dtype(at::kInt))
        .mul(kOddFactors[which])
        .add(seed.value().view(at::kInt)[which]);
  };
  const Tensor by_row = stirred(0, scores.numel() / scores.size(3)).view({scores.size(0), scores.size(1), -1, 1});
  Tensor hash = by_row.bitwise_xor(stirred(1, scores.size(3))).mul(kOddFactors[2]);
  hash = hash.bitwise_xor(hash.bitwise_right_shift(16).bitwise_and(0xffff)).mul(kOddFactors[3]);
  return hash.ge(lowest_kept_hash(share)).to(scores.dtype()).div(1 - share);
}

// One side product, by way of all products of its first lines with its second.
struct Side {
  Tensor first;
  Tensor second;
  Tensor factor;
  Tensor dropped;
  node::Attention::Side kind;

  Side(at::TensorList sides, at::IntArrayRef kinds, size_t number)
      : first(wide(sides.at(number * kTensorsInSide + kFirstLines))),
        second(wide(sides.at(number * kTensorsInSide + kSecondLines))),
        factor(sides.at(number * kTensorsInSide + kSideFactor)),
        dropped(sides.at(number * kTensorsInSide + kSideDropped)),
        kind(static_cast<node::Attention::Side>(kinds.at(number))) {}

  // The view of those that the scores take.
  Tensor of_scores(const Tensor& products) const {
    if (kind == node::Attention::Side::Direct) return products;
    const int64_t lines = products.size(2), pitch = products.size(3);
    const Tensor band = products.as_strided({products.size(0), products.size(1), lines, pitch - lines + 1},
                                            {products.stride(0), products.stride(1), pitch - 1, 1}, lines - 1);
    return kind == node::Attention::Side::ByKey ? band.mT() : band;
  }

  Tensor scaled(const Tensor& x) const { return x.mul(factor).masked_fill(dropped, 0); }
  Tensor term() const { return scaled(of_scores(first.matmul(second.mT()).contiguous())); }
};

struct Scores {
  Tensor values;
  Tensor slopes;  // With respect to the products.
};

Scores scores_of(const Tensor& query, const Tensor& key, Maybe mask, Maybe filled, Maybe gains,
                 std::optional<double> given_scale, double cap, bool is_causal, bool as_written, at::TensorList sides,
                 at::IntArrayRef kinds) {
  const double scale = given_scale.value_or(1 / std::sqrt(query.size(3)));
  Tensor scores = wide(query).matmul(for_each_head(key, query).mT());
  Tensor slopes = gains ? gains->mul(scale) : scores.new_full({}, scale);
  scores = scores.mul(slopes);
  if (cap != 0) {
    slopes = scores.tanh().square().neg().add(1).mul(slopes.mul(cap));
    scores = scores.tanh().mul(cap);
  }
  if (filled) {
    scores = scores.masked_fill(*filled, 0);
  }
  for (size_t number = 0; number < kinds.size(); ++number) scores = scores.add(Side(sides, kinds, number).term());
  if (mask && mask->scalar_type() == at::kBool) {
    scores = scores.masked_fill(mask->logical_not(), kHidden);
  } else if (mask) {
    scores = scores.add(*mask).to(as_written ? mask->dtype() : scores.dtype()).to(scores.dtype());
  }
  if (is_causal) scores = scores.add(scores.new_full({query.size(2), key.size(2)}, kHidden).triu(1));
  return {scores, slopes};
}

Tensor peak_of(const Tensor& scores) {
  return scores.size(3) > 0 ? scores.amax(3) : scores.new_full(scores.sizes().slice(0, 3), kHidden);
}

Tensor exponentials(const Tensor& scores, const Tensor& peak, bool as_written) {
  return scores.sub((as_written ? peak : peak.masked_fill(peak.isneginf(), 0)).unsqueeze(3)).exp();
}

std::tuple<Tensor, Tensor, Tensor> forward(const Tensor& query, const Tensor& key, const Tensor& value, Maybe mask,
                                           Maybe filled, Maybe seed, Maybe gains, std::optional<double> scale,
                                           double cap, double dropout, bool is_causal, bool as_written,
                                           at::TensorList sides, at::IntArrayRef kinds, Maybe /*learned*/,
                                           at::IntArrayRef order) {
  const Tensor scores =
      scores_of(query, key, mask, filled, gains, scale, cap, is_causal, as_written, sides, kinds).values;
  const Tensor peak = peak_of(scores);
  const Tensor weights = exponentials(scores, peak, as_written);
  const Tensor total = weights.sum(3);
  const Tensor output = weights.mul(dropout_of(scores, seed, dropout))
                            .matmul(for_each_head(value, query))
                            .div(total.clamp_min(1).unsqueeze(3));
  return {at::empty_permuted(output.sizes(), order, query.options()).copy_(output), peak.to(at::kFloat),
          total.log2().masked_fill(peak.isneginf(), kHidden).to(at::kFloat)};
}

Tensor sum_at(const Tensor& places, Maybe factors, int64_t size, const Tensor& gradients) {
  const Tensor amounts = factors ? gradients.mul(*factors).masked_fill(factors->eq(0), 0) : gradients;
  const Tensor by_place = amounts.sum_to_size(places.sizes()).flatten();
  return by_place.new_zeros({size}).index_add(0, places.flatten(), by_place).to(at::kFloat);
}

struct Differentiated {
  Tensor weights;  // After dropout.
  Tensor of_scores;
};

Differentiated differentiate(const Tensor& scores, const Tensor& query, const Tensor& value, Maybe seed, double dropout,
                             bool as_written, const Tensor& gradient, const Tensor& output, Maybe of_log_total) {
  Tensor weights = exponentials(scores, peak_of(scores), as_written);
  weights = weights.div(weights.sum(3, true).clamp_min(1));
  const Tensor kept = dropout_of(scores, seed, dropout);
  const Tensor pulls = wide(gradient).matmul(for_each_head(value, query).mT()).mul(kept);
  Tensor delta = wide(gradient).mul(output).sum(3, true);
  if (of_log_total) delta = delta.sub(of_log_total->unsqueeze(3), std::numbers::log2e);
  return {weights.mul(kept), weights.mul(pulls.sub(delta))};
}

Tensor side_gradient(const Tensor& query, const Tensor& key, const Tensor& value, Maybe mask, Maybe filled, Maybe seed,
                     Maybe gains, std::optional<double> scale, double cap, double dropout, bool is_causal,
                     bool as_written, at::TensorList sides, at::IntArrayRef kinds, const Tensor& gradient,
                     const Tensor& output, const Tensor& /*peak*/, const Tensor& /*log_total*/, Maybe of_log_total,
                     int64_t wanted) {
  const Tensor scores =
      scores_of(query, key, mask, filled, gains, scale, cap, is_causal, as_written, sides, kinds).values;
  const Side side(sides, kinds, wanted / kTensorsInSide);
  const Tensor of_products =
      scores.new_zeros({scores.size(0), scores.size(1), side.first.size(2), side.second.size(2)});
  side.of_scores(of_products)
      .copy_(side.scaled(
          differentiate(scores, query, value, seed, dropout, as_written, gradient, output, of_log_total).of_scores));
  const Tensor of_lines =
      wanted % kTensorsInSide == kFirstLines ? of_products.matmul(side.second) : of_products.mT().matmul(side.first);
  return at::empty_like(sides.at(wanted)).copy_(of_lines.sum_to_size(sides[wanted].sizes()));
}

std::tuple<Tensor, Tensor, Tensor, std::vector<Tensor>> backward(
    const Tensor& query, const Tensor& key, const Tensor& value, Maybe mask, Maybe filled, Maybe seed, Maybe gains,
    std::optional<double> scale, double cap, double dropout, bool is_causal, bool as_written, at::TensorList sides,
    at::IntArrayRef kinds, const Tensor& gradient, const Tensor& output, const Tensor& /*peak*/,
    const Tensor& /*log_total*/, Maybe of_log_total, at::TensorList places,
    const c10::List<std::optional<Tensor>>& factors, at::IntArrayRef sizes) {
  const auto [scores, slopes] =
      scores_of(query, key, mask, filled, gains, scale, cap, is_causal, as_written, sides, kinds);
  const auto [weights, of_scores] =
      differentiate(scores, query, value, seed, dropout, as_written, gradient, output, of_log_total);
  const Tensor of_products = filled ? of_scores.mul(slopes).masked_fill(*filled, 0) : of_scores.mul(slopes);
  std::vector<Tensor> sums;
  sums.reserve(sizes.size());
  for (size_t k = 0; k < sizes.size(); ++k) sums.push_back(sum_at(places.at(k), factors.get(k), sizes[k], of_scores));
  return {at::empty_like(query).copy_(of_products.matmul(for_each_head(key, query))),
          summed_to(key, of_products.mT().matmul(wide(query))), summed_to(value, weights.mT().matmul(wide(gradient))),
          sums};
}

}  // namespace

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
TORCH_LIBRARY_FRAGMENT(cupola, library) {
  const std::string shared =
      "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? filled, Tensor? seed, "
      "Tensor? gains, float? scale, float cap, float dropout, bool is_causal, bool as_written, Tensor[] sides, int[] "
      "side_kinds";
  library.def(("attention(" + shared + ", Tensor? learned, int[] order) -> (Tensor, Tensor, Tensor)").c_str());
  const std::string backwards =
      shared + ", Tensor gradient, Tensor output, Tensor peak, Tensor log_total, Tensor? of_log_total";
  library.def(("attention_backward(" + backwards +
               ", Tensor[] places, Tensor?[] factors, SymInt[] sizes) -> (Tensor, Tensor, Tensor, Tensor[])")
                  .c_str());
  library.def(("side_gradient(" + backwards + ", int wanted) -> Tensor").c_str());
  library.impl("side_gradient", torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, side_gradient));
  library.impl("attention", torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, forward));
  library.impl("attention_backward", torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, backward));
}

}  // namespace cupola::whole_attention
