#include "backend/passes/strips/region.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "backend/passes/strips/fused_attention.h"
#include "backend/passes/strips/guesses.h"
#include "backend/passes/strips/signature.h"

namespace cupola::passes {
namespace {

// Scores that pass from layer to layer would be computed again for each later one.
constexpr int kMostProductsOfScores = 12;
// Each computes the scores again.
constexpr int kMostRegions = 3;
// Several products may each make a part of the keys.
constexpr int kMostParts = 8;

// Finds all the calls that work on the scores, whatever their order.
class Growth {
 public:
  Growth(const Uses& uses, const Shape& scores, const Guess& guess, Sizes sizes)
      : uses_(uses),
        region_{
            .queries = {guess.count, sizes}, .has_whole_matrices = guess.has_whole_matrices, .group = guess.at.inner},
        scores_(product(scores).evaluate(sizes)) {
    std::vector<int64_t> others = evaluated(scores, sizes);
    others.erase(others.begin() + guess.at.axis);
    std::ranges::sort(others, std::greater());
    region_.keys = others[guess.has_whole_matrices ? 1 : 0];
  }

  // `position` counts the call's operands, and then stands for its results.
  bool join(const TraceCall& call, size_t position, const QueryAxis& at) {
    const std::optional<StripCall> found = as_strip_call(call, position, at);
    if (!found) return false;
    const auto [place, is_new] = calls_.emplace(&call, *found);
    if (is_new) pending_.push_back(&place->second);
    return place->second.operands == found->operands && place->second.queries == found->queries;
  }

  bool grow() {
    while (!pending_.empty()) {
      const StripCall& each = *pending_.back();
      pending_.pop_back();
      join_sources(each);
      if (each.queries && !std::ranges::all_of(each.call->results, [&](int id) { return join_readers(each, id); }))
        return false;
    }
    for (StripCall& each : std::views::values(calls_)) mark_operands(each);
    int making = 0;
    auto using_up = std::ranges::count_if(std::views::keys(calls_), [&](auto* x) { return is_attention(*x); });
    for (const TraceCall* call :
         std::views::keys(calls_) | std::views::filter([](auto* x) { return is_product(*x); })) {
      making += makes_scores(*call) ? 1 : 0;
      using_up += makes_scores(*call) || is_wide(*uses_.result(*call)) ? 0 : 1;
      // Products may mix the heads. One that is as deep as the keys are many is a layer of some other network.
      if (calls_.at(call).queries && is_wide(*uses_.result(*call)) && 2 * depth_of(*call) > region_.keys) return false;
    }
    return making > 0 && making <= kMostProductsOfScores && using_up > 0;
  }

  const StripCall* find(const TraceCall* call) const { return calls_.contains(call) ? &calls_.at(call) : nullptr; }
  const TraceCall* first() const { return calls_.begin()->first; }
  const TraceCall* last() const { return calls_.rbegin()->first; }
  bool is_wide(Tensor x) const { return 2 * count_of(x) > scores_; }

  // It grows with the square of the length, as a sum of the scores over the batch still does.
  bool is_square(const StripCall& each, int result) const {
    if (!each.queries_of(result)) return false;
    if (is_attention(*each.call)) return each.exceptions.contains(result);
    const Tensor x = uses_.tensor(result);
    return is_wide(x) ||
           (is_product(*each.call) ? makes_scores(*each.call) : !region_.long_axes(x, each.queries).empty());
  }

  ScoreRegion empty_region() const {
    const auto making = std::ranges::find_if(calls_, [&](const auto& entry) { return makes_scores(*entry.first); });
    ScoreRegion region = region_;
    region.width = depth_of(*making->first);
    return region;
  }

 private:
  bool is_attention(const TraceCall& call) const { return mask_of_attention(uses_, call).has_value(); }
  int64_t count_of(Tensor x) const { return product(x.sizes()).evaluate(queries_.sizes); }

  int64_t depth_of(const TraceCall& product) const {
    return uses_.operands(product).back().size(-2).evaluate(queries_.sizes);
  }

  bool makes_scores(const TraceCall& call) const {
    if (!is_product(call)) return false;
    const std::vector<Tensor> operands = uses_.operands(call);
    const int64_t count = count_of(*uses_.result(call));
    return kMostParts * count >= scores_ &&
           count > 2 * std::max(count_of(operands.end()[-1]), count_of(operands.end()[-2]));
  }

  std::optional<StripCall> as_strip_call(const TraceCall& call, size_t position, const QueryAxis& at) const {
    std::optional<Signature> signature = signature_of(uses_, call);
    if (!signature) return std::nullopt;
    std::vector<Tensor> tensors = uses_.operands(call);
    tensors.push_back(*uses_.result(call));
    signature->operands.push_back(signature->results);
    const int label = signature->operands[position][at.axis];
    const Index& size = tensors[position].size(at.axis);
    if (label == Signature::kWhole || !queries_.lie_along(tensors[position], at)) return std::nullopt;
    StripCall found{.call = &call};
    for (size_t k = 0; k < tensors.size(); ++k) {
      const Signature::Labels& labels = signature->operands[k];
      const auto axis = static_cast<int>(std::ranges::find(labels, label) - labels.begin());
      const bool has_them = axis < tensors[k].rank() && tensors[k].size(axis) != 1;
      if (has_them && tensors[k].size(axis) != size) return std::nullopt;
      found.operands.push_back({has_them ? std::optional(QueryAxis{axis, at.inner}) : std::nullopt});
    }
    found.queries = found.operands.back().queries;
    found.operands.pop_back();
    if (is_attention(call) && !(found.queries && keeps_its_draws(uses_, call, queries_, *found.queries)))
      return std::nullopt;
    for (int k = signature->first_sum; found.queries && k < std::ssize(call.results); ++k) {
      const std::optional<QueryAxis> own = axis_of_bias_gradient(uses_, call, k, *found.queries);
      if (!own && uses_.result(call, k) && is_wide(*uses_.result(call, k))) return std::nullopt;
      found.exceptions[call.results[k]] = own;
    }
    const bool sums = std::ranges::count(signature->results, label) == 0;
    return found.queries || sums ? std::optional(found) : std::nullopt;
  }

  std::optional<QueryAxis> in_base(Tensor x, const std::optional<QueryAxis>& at) const {
    return at && uses_.producer(x) ? queries_.axis_of(uses_.base(x), uses_.base(x), x, *at) : std::nullopt;
  }

  int rank_of_first_result(Tensor x) const { return uses_.result(*uses_.producer(x)).value_or(x).rank(); }

  // Whether each query's part of it is computed from that query's scores.
  bool stems_from_scores(Tensor x, const std::optional<QueryAxis>& at, int depth) {
    const std::optional<QueryAxis> own = in_base(x, at);
    if (!own || depth == 0 || is_attention(*uses_.producer(x)) || uses_.base(x).rank() != rank_of_first_result(x))
      return false;
    const TraceCall& call = *uses_.producer(x);
    const std::vector<Tensor> operands = uses_.operands(call);
    const auto [known, is_new] = stems_.emplace(std::pair(&call, own->axis), false);
    const std::optional<StripCall> found = is_new ? as_strip_call(call, operands.size(), *own) : std::nullopt;
    if (!found) return known->second;
    known->second = makes_scores(call) || (is_product(call) && is_wide(uses_.base(x)));
    for (size_t k = 0; k < operands.size() && !is_product(call) && !known->second; ++k)
      known->second = stems_from_scores(operands[k], found->operands[k].queries, depth - 1);
    return known->second;
  }

  void join_sources(const StripCall& each) {
    for (size_t k = 0; const Tensor x : uses_.operands(*each.call)) {
      const std::optional<QueryAxis>& at = each.operands[k++].queries;
      // The other operands of these are another layer's results.
      if (is_product(*each.call) ? !is_wide(uses_.base(x))
                                 : is_attention(*each.call) && region_.long_axes(x, at).empty())
        continue;
      if (stems_from_scores(x, at, kLongestChain))
        join(*uses_.producer(x), uses_.operands(*uses_.producer(x)).size(), *in_base(x, at));
    }
  }

  // False if one needs all the scores.
  bool join_readers(const StripCall& each, int id) {
    if (id < 0 || !is_square(each, id)) return true;
    const Tensor base = uses_.tensor(id);
    bool have_joined = !uses_.is_output(base);
    for (const TraceCall* reader : uses_.readers(base)) {
      const std::vector<Tensor> operands = uses_.operands(*reader);
      for (size_t k = 0; k < operands.size() && !reads_only_type(*reader); ++k) {
        if (uses_.base(operands[k]) != base) continue;
        const std::optional<QueryAxis> at = queries_.axis_of(operands[k], base, base, *each.queries_of(id));
        have_joined &= at && join(*reader, k, *at);
      }
    }
    return have_joined || !is_wide(base);
  }

  void mark_operands(StripCall& each) const {
    for (size_t k = 0; const Tensor x : uses_.operands(*each.call)) {
      StripCall::Operand& operand = each.operands[k++];
      const StripCall* source = find(uses_.producer(x));
      const std::optional<QueryAxis> made = source ? source->queries_of(uses_.base(x).id) : std::nullopt;
      operand.is_from_strip = made && in_base(x, operand.queries) == made;
    }
  }

  const Uses& uses_;
  ScoreRegion region_;  // With no calls.
  const Queries& queries_ = region_.queries;
  int64_t scores_;
  std::map<const TraceCall*, StripCall> calls_;
  std::vector<const StripCall*> pending_;
  std::map<std::pair<const TraceCall*, int>, bool> stems_;
};

// Those that need nothing which exists only after the last strip. There are none if too many regions would follow.
CallSet calls_that_can_start(const Uses& uses, const Growth& growth) {
  CallSet ready;
  std::map<const TraceCall*, int> regions_before;
  for (const TraceCall* call = growth.first(); call <= growth.last(); ++call) {
    if (reads_only_type(*call)) continue;
    const StripCall* own = growth.find(call);
    int before = 0;
    for (size_t k = 0; const Tensor x : uses.operands(*call)) {
      const bool is_from_strip = own && own->operands[k++].is_from_strip;
      before = std::max(before,
                        regions_before[uses.producer(x)] + (growth.find(uses.producer(x)) && !is_from_strip ? 1 : 0));
    }
    regions_before[call] = before;
    if (own && before >= kMostRegions) return {};
    if (own && before == 0) ready.insert(call);
  }
  return ready;
}

void take_needed_calls(ScoreRegion& region, const Uses& uses, const Growth& growth) {
  const CallSet ready = calls_that_can_start(uses, growth);
  CallSet needed;
  for (const TraceCall* call : ready | std::views::reverse) {
    const StripCall& each = *growth.find(call);
    for (const int id : call->results) {
      const auto reads_whole = [&](const TraceCall* reader) {
        const bool is_made_again = growth.find(reader) && growth.is_square(each, id);
        return !ready.contains(reader) && !reads_only_type(*reader) && !is_made_again;
      };
      if (id < 0 ||
          (!uses.is_output(uses.tensor(id)) && std::ranges::none_of(uses.readers(uses.tensor(id)), reads_whole)))
        continue;
      region.results.insert(id);
      needed.insert(call);
    }
    if (!needed.contains(call)) continue;
    region.calls.insert(region.calls.begin(), each);
    for (const Tensor x : uses.operands(*call)) needed.insert(uses.producer(x));
  }
}

// False if the calls cannot all run where the last does.
bool gather_waiting(ScoreRegion& region, const Uses& uses, int first_private) {
  CallSet own;
  for (const StripCall& each : region.calls) own.insert(each.call);
  const std::optional<CallSet> waiting = with_dependents(uses, own, **own.rbegin());
  if (!waiting) return false;
  region.waiting = *waiting;
  return std::none_of(*own.begin(), *own.rbegin(), [&](const TraceCall& call) {
    const std::vector<int> operands = references_in(call.call.arguments);
    return call.has_effects && (waiting->contains(&call) || operands.empty() || operands[0] < first_private);
  });
}

bool reads_whole_product(const ScoreRegion& region, const Uses& uses, const Shape& scores) {
  for (const StripCall& each : region.calls) {
    for (size_t k = 0; const Tensor x : uses.operands(*each.call)) {
      if (!each.operands[k++].is_from_strip && comes_from_wide_product(uses, x, scores, region.queries.sizes))
        return true;
    }
  }
  return false;
}

}  // namespace

Axes ScoreRegion::long_axes(Tensor x, const std::optional<QueryAxis>& at) const {
  Shape sizes = x.sizes();
  if (at) sizes[at->axis] = at->inner;
  Axes axes = all_axes(x.rank());
  std::ranges::stable_sort(axes, std::greater(), [&](int axis) { return sizes[axis].evaluate(queries.sizes); });
  std::erase_if(axes, [&](int axis) { return 2 * sizes[axis].evaluate(queries.sizes) <= keys; });
  return std::ssize(axes) > (has_whole_matrices ? 1 : 0) ? axes : Axes();
}

std::optional<ScoreRegion> find_score_region(const Uses& uses, const TraceCall& weighing, const RegionSearch& search) {
  const std::optional<Shape> scores = scores_weighed_by(uses, weighing, search.sizes);
  if (!scores) return std::nullopt;
  std::optional<ScoreRegion> second_best;
  for (const Guess& guess : guesses_for(uses, weighing, search.sizes, search.may_cut_batch)) {
    Growth growth(uses, *scores, guess, search.sizes);
    if (!growth.join(weighing, uses.operands(weighing).size(), guess.at) || !growth.grow()) continue;
    ScoreRegion region = growth.empty_region();
    take_needed_calls(region, uses, growth);
    // The maximum of all the scores is a region that comes before their weighing.
    const bool helps = std::ranges::any_of(region.calls, [&](const StripCall& x) {
      return x.call == &weighing || (!x.queries && x.call < &weighing && !is_product(*x.call));
    });
    if (!helps || !gather_waiting(region, uses, search.first_private)) continue;
    if (!reads_whole_product(region, uses, *scores)) return region;
    if (!second_best) second_best = region;
  }
  return second_best;
}

}  // namespace cupola::passes
