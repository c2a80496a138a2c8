#include "backend/passes/strips/region.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "backend/lowering/lower.h"
#include "backend/passes/heads/head.h"
#include "backend/passes/strips/signature.h"
#include "backend/passes/strips/strip_size.h"

namespace cupola::passes {
namespace {

constexpr int kLongestChain = 64;
// Scores that pass from layer to layer would be computed again for each later one.
constexpr int kMostProductsOfScores = 12;
// Each computes the scores again.
constexpr int kMostRegions = 3;
// Several products may each make a part of the keys.
constexpr int kMostParts = 8;

bool is_softmax(const TraceCall& call) {
  return call.call.op == "aten::_softmax" || call.call.op == "aten::_safe_softmax";
}

std::vector<Tensor> operands_of(const Uses& uses, const TraceCall& call) {
  std::vector<Tensor> operands;
  for (const int id : references_in(call.call.arguments)) operands.push_back(uses.tensor(id));
  return operands;
}

// Finds all the calls that work on the scores, whatever their order.
class Growth {
 public:
  Growth(const Uses& uses, Tensor scores, int axis, const Queries& queries)
      : uses_(uses), queries_(queries), scores_(count_of(scores)) {
    Shape others = scores.sizes();
    others.erase(others.begin() + axis);
    keys_ = std::ranges::max(evaluated(others, queries.sizes));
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
    int using_up = 0;
    for (const TraceCall* call :
         std::views::keys(calls_) | std::views::filter([](auto* x) { return is_product(*x); })) {
      making += makes_scores(*call) ? 1 : 0;
      using_up += makes_scores(*call) || is_wide(*uses_.result(*call)) ? 0 : 1;
      // Products may mix the heads. One that is as deep as the keys are many is a layer of some other network.
      if (calls_.at(call).queries && is_wide(*uses_.result(*call)) && 2 * depth_of(*call) > keys_) return false;
    }
    return making > 0 && making <= kMostProductsOfScores && using_up > 0;
  }

  const StripCall* find(const TraceCall* call) const { return calls_.contains(call) ? &calls_.at(call) : nullptr; }
  const TraceCall* first() const { return calls_.begin()->first; }
  const TraceCall* last() const { return calls_.rbegin()->first; }
  bool is_wide(Tensor x) const { return 2 * count_of(x) > scores_; }

  // It grows with the square of the length, as a sum of the scores over the batch still does.
  bool is_square(const StripCall& each) const {
    const Tensor x = *uses_.result(*each.call);
    if (!each.queries || is_wide(x) || is_product(*each.call))
      return each.queries && (is_wide(x) || makes_scores(*each.call));
    Shape sizes = x.sizes();
    sizes[each.queries->axis] = each.queries->inner;
    return 2 * std::ranges::max(evaluated(sizes, queries_.sizes)) > keys_;
  }

  ScoreRegion empty_region() const {
    const auto making = std::ranges::find_if(calls_, [&](const auto& entry) { return makes_scores(*entry.first); });
    return {queries_, keys_, depth_of(*making->first)};
  }

 private:
  int64_t count_of(Tensor x) const { return product(x.sizes()).evaluate(queries_.sizes); }

  int64_t depth_of(const TraceCall& product) const {
    return operands_of(uses_, product).back().size(-2).evaluate(queries_.sizes);
  }

  bool makes_scores(const TraceCall& call) const {
    if (!is_product(call)) return false;
    const std::vector<Tensor> operands = operands_of(uses_, call);
    const int64_t count = count_of(*uses_.result(call));
    return kMostParts * count >= scores_ &&
           count > 2 * std::max(count_of(operands.end()[-1]), count_of(operands.end()[-2]));
  }

  std::optional<StripCall> as_strip_call(const TraceCall& call, size_t position, const QueryAxis& at) const {
    std::optional<Signature> signature = signature_of(uses_, call);
    if (!signature) return std::nullopt;
    std::vector<Tensor> tensors = operands_of(uses_, call);
    tensors.push_back(*uses_.result(call));
    signature->operands.push_back(signature->results);
    const int label = signature->operands[position][at.axis];
    const Index& size = tensors[position].size(at.axis);
    if (label == Signature::kWhole || !queries_.lie_along(tensors[position], at)) return std::nullopt;
    StripCall found{.call = &call, .sums_the_others = signature->sums_the_others};
    for (size_t k = 0; k < tensors.size(); ++k) {
      const Signature::Labels& labels = signature->operands[k];
      const auto axis = static_cast<int>(std::ranges::find(labels, label) - labels.begin());
      const bool has_them = axis < tensors[k].rank() && tensors[k].size(axis) != 1;
      if (has_them && tensors[k].size(axis) != size) return std::nullopt;
      found.operands.push_back({has_them ? std::optional(QueryAxis{axis, at.inner}) : std::nullopt});
    }
    found.queries = found.operands.back().queries;
    found.operands.pop_back();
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
    if (!own || depth == 0 || uses_.base(x).rank() != rank_of_first_result(x)) return false;
    const TraceCall& call = *uses_.producer(x);
    const std::vector<Tensor> operands = operands_of(uses_, call);
    const auto [known, is_new] = stems_.emplace(std::pair(&call, own->axis), false);
    const std::optional<StripCall> found = is_new ? as_strip_call(call, operands.size(), *own) : std::nullopt;
    if (!found) return known->second;
    known->second = makes_scores(call) || (is_product(call) && is_wide(uses_.base(x)));
    for (size_t k = 0; k < operands.size() && !is_product(call) && !known->second; ++k)
      known->second = stems_from_scores(operands[k], found->operands[k].queries, depth - 1);
    return known->second;
  }

  void join_sources(const StripCall& each) {
    for (size_t k = 0; const Tensor x : operands_of(uses_, *each.call)) {
      const std::optional<QueryAxis>& at = each.operands[k++].queries;
      if (stems_from_scores(x, at, kLongestChain))
        join(*uses_.producer(x), operands_of(uses_, *uses_.producer(x)).size(), *in_base(x, at));
    }
  }

  // False if one needs all the scores.
  bool join_readers(const StripCall& each, int id) {
    if (!is_square(each) || !each.queries_of(id)) return true;
    const Tensor base = uses_.tensor(id);
    bool have_joined = !uses_.is_output(base);
    for (const TraceCall* reader : uses_.readers(base)) {
      const std::vector<Tensor> operands = operands_of(uses_, *reader);
      for (size_t k = 0; k < operands.size() && !reads_only_type(*reader); ++k) {
        if (uses_.base(operands[k]) != base) continue;
        const std::optional<QueryAxis> at = queries_.axis_of(operands[k], base, base, *each.queries);
        have_joined &= at && join(*reader, k, *at);
      }
    }
    return have_joined || !is_wide(base);
  }

  void mark_operands(StripCall& each) const {
    for (size_t k = 0; const Tensor x : operands_of(uses_, *each.call)) {
      StripCall::Operand& operand = each.operands[k++];
      const StripCall* source = find(uses_.producer(x));
      const std::optional<QueryAxis> made = source ? source->queries_of(uses_.base(x).id) : std::nullopt;
      operand.is_from_strip = made && in_base(x, operand.queries) == made;
    }
  }

  const Uses& uses_;
  Queries queries_;
  int64_t scores_;
  int64_t keys_;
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
    for (size_t k = 0; const Tensor x : operands_of(uses, *call)) {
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
        const bool is_made_again = growth.find(reader) && growth.is_square(each) && each.queries_of(id);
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
    for (const Tensor x : operands_of(uses, *call)) needed.insert(uses.producer(x));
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

// Back from the call, nearest first. The last is a product that may make the scores, unless the list is empty.
std::vector<const TraceCall*> calls_from_product(const Uses& uses, const TraceCall& call) {
  std::vector<const TraceCall*> sources = {&call};
  for (size_t next = 0; next < std::min<size_t>(sources.size(), kLongestChain); ++next) {
    if (is_product(*sources[next])) {
      const std::optional<Linear> linear = linear_of(uses, *sources[next]);
      if (linear && !(is_softmax(call) && linear->left.size(-1).evaluate(uses.trace().hints) <= kWidestLinearHead))
        continue;
      sources.resize(next + 1);
      return sources;
    }
    for (const Tensor x : operands_of(uses, *sources[next])) {
      const TraceCall* source = uses.producer(x);
      if (source && std::ranges::count(sources, source) == 0) sources.push_back(source);
    }
  }
  return {};
}

struct Guess {
  QueryAxis at;
  Index queries;
};

std::vector<Guess> guesses_for(const Uses& uses, const TraceCall& weighing, Sizes sizes) {
  const Tensor scores = *uses.result(weighing);
  Axes axes = all_axes(scores.rank());
  std::ranges::stable_sort(axes, std::greater(), [&](int axis) { return scores.size(axis).evaluate(sizes); });
  std::vector<Guess> guesses = {{{axes[0]}, scores.size(axes[0])}, {{axes[1]}, scores.size(axes[1])}};
  const std::vector<const TraceCall*> calls = calls_from_product(uses, weighing);
  if (calls.empty()) return guesses;
  // The softmax may have the heads on the queries' axis.
  guesses.push_back({{scores.rank() - 2}, uses.result(*calls.back())->size(-2)});
  // A step may see the queries as a grid, whose rows are then kept whole.
  for (const TraceCall* call : calls) {
    const std::optional<Tensor> x = uses.result(*call);
    for (int axis = 1; x && axis < x->rank() && product(x->sizes()) == product(scores.sizes()); ++axis) {
      if (x->size(axis - 1) * x->size(axis) == scores.size(-2) && x->size(axis - 1) != 1 && x->size(axis) != 1)
        guesses.push_back({{scores.rank() - 2, x->size(axis)}, x->size(axis - 1)});
    }
  }
  return guesses;
}

}  // namespace

bool may_weigh_scores(const Uses& uses, const TraceCall& call) {
  const bool weighs = is_softmax(call) || call.call.op == "aten::exp" || call.call.op == "aten::exp2";
  return weighs && uses.result(call) && uses.result(call)->rank() > 1 && !calls_from_product(uses, call).empty();
}

std::optional<ScoreRegion> find_score_region(const Uses& uses, const TraceCall& weighing, Sizes sizes,
                                             int first_private) {
  for (const auto& [at, queries] : guesses_for(uses, weighing, sizes)) {
    Growth growth(uses, *uses.result(weighing), at.axis, {queries, sizes});
    if (!growth.join(weighing, operands_of(uses, weighing).size(), at) || !growth.grow()) continue;
    ScoreRegion region = growth.empty_region();
    region.group = at.inner;
    take_needed_calls(region, uses, growth);
    // The maximum of all the scores is a region that comes before their weighing.
    const bool helps = std::ranges::any_of(region.calls, [&](const StripCall& x) {
      return x.call == &weighing || (!x.queries && x.call < &weighing && !is_product(*x.call));
    });
    if (helps && gather_waiting(region, uses, first_private)) return region;
  }
  return std::nullopt;
}

}  // namespace cupola::passes
