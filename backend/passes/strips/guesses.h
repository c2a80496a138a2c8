#pragma once

#include "backend/passes/strips/queries.h"

// Where a search for strips starts.
namespace cupola::passes {

constexpr int kLongestChain = 64;  // Of calls, from a product to the weighing of its scores.

// The sizes of the scores, if the call takes exponentials of what may be those of an attention, or is a fused attention
// whose bias comes from a product of their size.
std::optional<Shape> scores_weighed_by(const Uses& uses, const TraceCall& call, Sizes sizes);

// Whether it, a product that it is made from, and all between them have over half as many elements as the scores.
bool comes_from_wide_product(const Uses& uses, Tensor x, const Shape& scores, Sizes sizes);

// An axis of the scores along which they might be cut.
struct Guess {
  QueryAxis at;
  Index count;
  bool has_whole_matrices = false;  // As in ScoreRegion.
};

// For such a call, the best first.
std::vector<Guess> guesses_for(const Uses& uses, const TraceCall& weighing, Sizes sizes, bool may_cut_batch);

}  // namespace cupola::passes
