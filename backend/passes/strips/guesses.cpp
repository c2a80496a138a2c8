#include "backend/passes/strips/guesses.h"

#include <algorithm>

#include "backend/passes/heads/head.h"
#include "backend/passes/strips/fused_attention.h"
#include "backend/passes/strips/strip_size.h"

namespace cupola::passes {
namespace {

using Calls = std::vector<const TraceCall*>;

// Beyond so many, the batch is as good as the heads. Its strips lie in one piece, and suit any dropout.
constexpr int64_t kEnoughStrips = 8;

bool is_softmax(const TraceCall& call) {
  return call.call.op == "aten::_softmax" || call.call.op == "aten::_safe_softmax";
}

bool is_exponential(const TraceCall& call) { return call.call.op == "aten::exp" || call.call.op == "aten::exp2"; }

// Back from a call, through tensors of over so many elements. The last is the nearest product that
// may make scores, unless the list is empty.
Calls back_to_product(const Uses& uses, const TraceCall* start, int64_t elements, Sizes sizes) {
  Calls sources(start ? 1 : 0, start);
  for (size_t next = 0; next < std::min<size_t>(sources.size(), kLongestChain); ++next) {
    if (is_product(*sources[next])) {
      const std::optional<Linear> linear = linear_of(uses, *sources[next]);
      if (linear && (is_exponential(*start) || linear->left.size(-1).evaluate(sizes) > kWidestLinearHead)) continue;
      std::swap(sources[next], sources.back());
      return sources;
    }
    for (const Tensor x : uses.operands(*sources[next])) {
      const TraceCall* source = uses.producer(x);
      if (source && std::ranges::count(sources, source) == 0 &&
          product(uses.base(x).sizes()).evaluate(sizes) > elements)
        sources.push_back(source);
    }
  }
  return {};
}

Calls back_to_wide_product(const Uses& uses, Tensor x, const Shape& scores, Sizes sizes) {
  const int64_t half = product(scores).evaluate(sizes) / 2;
  const bool is_wide = product(uses.base(x).sizes()).evaluate(sizes) > half;
  return is_wide ? back_to_product(uses, uses.producer(x), half, sizes) : Calls();
}

Calls calls_from_product(const Uses& uses, const TraceCall& weighing, Sizes sizes) {
  const std::optional<Tensor> mask = mask_of_attention(uses, weighing);
  return mask ? back_to_wide_product(uses, *mask, scores_of_attention(uses, weighing), sizes)
              : back_to_product(uses, &weighing, -1, sizes);
}

// The ways in which the calls' results take an axis of that size apart.
std::vector<std::pair<Index, Index>> factors_of(const Index& size, const Uses& uses, const Calls& calls) {
  std::vector<std::pair<Index, Index>> factors;
  for (const TraceCall* call : calls) {
    const std::optional<Tensor> x = uses.result(*call);
    for (int axis = 1; x && axis < x->rank(); ++axis) {
      const std::pair pair(x->size(axis - 1), x->size(axis));
      if (pair.first * pair.second == size && pair.first != 1 && pair.second != 1 &&
          std::ranges::count(factors, pair) == 0)
        factors.push_back(pair);
    }
  }
  return factors;
}

std::vector<Guess> along_queries(const Shape& scores, const Uses& uses, const Calls& calls, const Axes& longest) {
  const int rows = static_cast<int>(scores.size()) - 2;
  // The softmax may have the heads on the queries' axis.
  std::vector<Guess> guesses = {{{longest[0]}, scores[longest[0]]},
                                {{longest[1]}, scores[longest[1]]},
                                {{rows}, uses.result(*calls.back())->size(-2)}};
  // A step may see the queries as a grid, whose rows are then kept whole.
  for (const auto& [outer, inner] : factors_of(scores[rows], uses, calls)) guesses.push_back({{rows, inner}, outer});
  return guesses;
}

std::vector<Guess> along_matrices(const Shape& scores, const Uses& uses, const Calls& calls, const Axes& axes,
                                  Sizes sizes) {
  std::vector<Guess> guesses;
  for (const int axis : axes) {
    if (scores[axis] != 1) guesses.push_back({{axis}, scores[axis], true});
    for (const auto& [outer, inner] : factors_of(scores[axis], uses, calls))
      guesses.insert(guesses.end(), {{{axis, inner}, outer, true}, {{axis}, inner, true}});
  }
  // Of a dynamic count, the last strip may take half.
  std::ranges::stable_sort(guesses, std::greater(), [&](const Guess& guess) {
    return std::min(guess.count.evaluate(sizes), kEnoughStrips) * (guess.count.constant() ? 2 : 1);
  });
  return guesses;
}

}  // namespace

std::optional<Shape> scores_weighed_by(const Uses& uses, const TraceCall& call, Sizes sizes) {
  const bool is_fused = mask_of_attention(uses, call).has_value();
  const bool weighs = (is_fused || is_softmax(call) || is_exponential(call)) && uses.result(call);
  if (!weighs || uses.result(call)->rank() < 2 || calls_from_product(uses, call, sizes).empty()) return std::nullopt;
  return is_fused ? scores_of_attention(uses, call) : uses.result(call)->sizes();
}

bool comes_from_wide_product(const Uses& uses, Tensor x, const Shape& scores, Sizes sizes) {
  return !back_to_wide_product(uses, x, scores, sizes).empty();
}

std::vector<Guess> guesses_for(const Uses& uses, const TraceCall& weighing, Sizes sizes, bool may_cut_batch) {
  const Shape scores = scores_weighed_by(uses, weighing, sizes).value();
  const Calls calls = calls_from_product(uses, weighing, sizes);
  std::vector<Guess> guesses;
  Axes others = {0, 1};
  if (!mask_of_attention(uses, weighing)) {
    others = all_axes(static_cast<int>(scores.size()));
    std::ranges::stable_sort(others, std::greater(), [&](int axis) { return scores[axis].evaluate(sizes); });
    guesses = along_queries(scores, uses, calls, others);
    others.erase(others.begin(), others.begin() + 2);
    std::ranges::sort(others);
  }
  if (!may_cut_batch) std::erase(others, 0);
  std::ranges::copy(along_matrices(scores, uses, calls, others, sizes), std::back_inserter(guesses));
  return guesses;
}

}  // namespace cupola::passes
