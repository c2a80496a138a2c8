#include "backend/lowering/ops/matmul_rules.h"

#include <algorithm>
#include <cmath>

#include "backend/lowering/assumptions.h"
#include "scheduler/fusion/prologue.h"

namespace cupola::lowering {
namespace {

constexpr int64_t kMostFewTokens = 64;
constexpr int64_t kMostWithoutTiles = 16;  // Beyond that, streaming on mma.sync loses to the library.
constexpr int64_t kMostInHandful = 2;
constexpr int64_t kMostColumnsAsTokens = 8;
constexpr int64_t kMostFewTokensInGroup = 16;  // On average.
// Smaller matrices in a batch leave most of a block idle, and the library has kernels for them.
constexpr int64_t kFewestWeightsInBatch = 1 << 16;
// A small product in fp32, counted in whole tiles and stages.
constexpr int64_t kSmallEdge = 16;
constexpr int64_t kSmallStage = 128;
constexpr int64_t kDeepestSmall = 512;
constexpr int64_t kMostSmallProducts = 1 << 24;

// The reason why these tokens go to the library, or nothing.
std::string too_many(const Site& s, const Index& tokens, int64_t most) {
  if (is_at_most(s, tokens, most)) return "";
  if (!is_known_at_entry(s.builder().graph(), tokens)) return "the number of rows depends on data";
  return "the library is quicker above " + std::to_string(most) + " rows";
}

bool looks_quantised(const Prologue& prologue) {
  return prologue.exists() &&
         (prologue.in_quant_region || (prologue.is_pointwise && prologue.reads_integers() && prologue.expands()));
}

// Computed weights are summed in an order of their own, so under batch_invariant nothing that a batch changes may
// decide it. A quantised weight has a bit or more for each element, which the indices of a gather have not.
bool is_quantised_in_any_batch(const Site& s, const Prologue& prologue, Value weight) {
  const auto elements = static_cast<double>((weight.size(1) * weight.size(2)).evaluate(s.hints()));
  return prologue.exists() && (prologue.in_quant_region || (prologue.has_arithmetic && prologue.codes >= elements));
}

// Whether the prologue fuses. If there is one that does not, the graph keeps the reason.
bool fuses(const Site& s, const Prologue& prologue, Value weight, Value activation) {
  if (!prologue.exists()) return false;
  const Target target = s.options().target_at(s.place());
  const Index rows = activation.size(1) * std::llround(prologue.repeats);
  const bool is_invariant = s.options().batch_invariant;
  std::string reason(illegality_of(prologue, target));
  if (reason.empty() && is_invariant && !is_quantised_in_any_batch(s, prologue, weight))
    reason = "under batch_invariant, only quantised weights are computed on the way in";
  if (reason.empty() && !is_invariant) reason = waste_of(prologue);
  if (reason.empty() && !is_invariant) reason = too_many(s, rows, crossover(prologue, target));
  const std::vector<std::string>& origins = s.builder().graph().origins;
  if (!reason.empty()) s.builder().note({origins[prologue.last_origin], origins.back(), reason});
  return reason.empty();
}

// Without them there is one kernel for any number of tokens, which is taken only on request.
bool has_tensor_core_kernels(const Site& s) {
  return s.options().target_at(s.place()).architecture >= 80 && is_half(s.dtype());
}

// The library takes up to three launches for these, and each lasts longer than all their arithmetic.
bool is_small_in_fp32(const Site& s, const Shape& first, const Index& columns) {
  if (s.dtype() != DType::F32 || !s.runs_gpu_kernels() || s.options().target_at(s.place()).architecture < 80)
    return false;
  const Index tiles = first[0] * ceil_div(first[1], kSmallEdge) * ceil_div(columns, kSmallEdge);
  return is_at_most(s, first[2], kDeepestSmall) &&
         is_at_most(s, tiles * max(first[2], kSmallStage), kMostSmallProducts / (kSmallEdge * kSmallEdge));
}

bool is_always_ours(const Site& s) { return s.options().batch_invariant || s.options().matmuls == KernelChoice::Ours; }

void decline_unless_ours_can(const Site& s, const Index& depth, bool is_small = false) {
  if (!is_always_ours(s) && !is_small) {
    decline_if(!s.runs_gpu_kernels(), "On the CPU, a dense matmul is Cupola's only under batch_invariant.");
    decline_if(!has_tensor_core_kernels(s),
               "In float32, or before sm_80, a dense matmul is Cupola's only under batch_invariant. From sm_80 on, "
               "so is a small one.");
  }
  decline_if(widened(s.dtype()) != DType::F32, "Cupola's dense matmul sums only in float32.");
  decline_if(s.options().matmuls == KernelChoice::Library, "It was asked for, by CUPOLA_MATMUL.");
  decline_if(is_at_most(s, depth, 0), "There is nothing to sum over.");
  decline_if(!is_known_at_entry(s.builder().graph(), depth), "The length of the sum depends on data.");
}

}  // namespace

// A first operand is nearly always computed, so it is the weight only if it looks more like one than the second.
std::optional<int> computed_weight(const Site& s, Value first, Value second) {
  const Prologue of_first = prologue_of(s.builder().graph(), first.id());
  const Prologue of_second = prologue_of(s.builder().graph(), second.id());
  // On a GPU a weight's rows decide how its sum is sliced, and those of a first operand may be a batch.
  const bool is_first = s.options().batch_invariant
                            ? !s.runs_gpu_kernels() && is_quantised_in_any_batch(s, of_first, first) &&
                                  !is_quantised_in_any_batch(s, of_second, second)
                            : looks_quantised(of_first) && !looks_quantised(of_second);
  if (is_first) return fuses(s, of_first, first, second) ? std::optional(0) : std::nullopt;
  return fuses(s, of_second, second, first) ? std::optional(1) : std::nullopt;
}

TokenCount count_of_few(const Site& s, const Index& tokens) {
  return s.runs_gpu_kernels() && is_at_most(s, tokens, kMostInHandful) ? TokenCount::Handful : TokenCount::Few;
}

DenseChoice choose_dense(const Site& s, const Shape& first, const Index& columns) {
  const bool is_small = !is_always_ours(s) && is_small_in_fp32(s, first, columns);
  decline_unless_ours_can(s, first[2], is_small);
  if (is_small) return {.sums_exactly = true};
  const auto are_few = [](const Index& lines) { return is_nonnegative(kMostColumnsAsTokens - lines); };
  // The CPU's vectors run along the features, and it sums in the same order either way round.
  if (!s.runs_gpu_kernels()) return {.weight_is_first = are_few(columns) && !are_few(first[1])};
  // Only the tiles add in one order, whatever the number of tokens.
  if (s.options().batch_invariant || !has_tensor_core_kernels(s)) return {};
  const bool is_forced = s.options().matmuls == KernelChoice::Ours;
  const bool has_tiles = s.options().target_at(s.place()).has_warp_groups;
  const auto streams_well = [&](const Index& features) {
    return is_forced || first[0] == 1 || value_of(s, features * first[2]) >= kFewestWeightsInBatch;
  };
  if (streams_well(columns) && is_at_most(s, first[1], has_tiles || is_forced ? kMostFewTokens : kMostWithoutTiles)) {
    const TokenCount count = count_of_few(s, first[1]);
    return {count, /*computes_tokens=*/count == TokenCount::Handful || !has_tiles};
  }
  if (streams_well(first[1]) && are_few(columns))
    return {TokenCount::Few, /*computes_tokens=*/true, /*weight_is_first=*/true};
  decline_if(!is_forced && !has_tiles,
             "The product is too large to stream, and without wgmma Cupola's tiles are slower than the library's.");
  return {.offers_library = !is_forced};
}

TokenCount choose_grouped(const Site& s, const Shape& tokens, const Index& groups) {
  decline_unless_ours_can(s, tokens[1]);
  const bool are_few = !s.options().batch_invariant && has_tensor_core_kernels(s) &&
                       is_at_most(s, tokens[0], kMostFewTokensInGroup * groups);
  return are_few ? TokenCount::Few : TokenCount::Many;
}

}  // namespace cupola::lowering
