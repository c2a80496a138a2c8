#pragma once

#include <set>

#include "backend/passes/strips/queries.h"
#include "backend/passes/toolkit/reordering.h"

namespace cupola::passes {

// A call that can be made for a strip of the queries at a time.
struct StripCall {
  struct Operand {
    std::optional<QueryAxis> queries;  // With none, each strip reads all of it.
    bool is_from_strip = false;        // Another of these calls makes it.

    bool operator==(const Operand&) const = default;
  };

  const TraceCall* call;
  std::vector<Operand> operands;     // In the order of references_in().
  std::optional<QueryAxis> queries;  // Of the results. With none, the strips' results are accumulated.
  bool sums_the_others = false;      // As in Signature.

  std::optional<QueryAxis> queries_of(int result) const {
    return sums_the_others && result != call->results.front() ? std::nullopt : queries;
  }
};

// Work on an attention's scores, from the products that make them to those that use them up.
struct ScoreRegion {
  Queries queries;
  int64_t keys = 0;
  int64_t width = 0;             // The depth of the first product.
  std::vector<StripCall> calls;  // In order.
  std::set<int> results;         // What others read of theirs. None of it is as large as the scores.
  Index group = 1;               // Where the queries are a grid, each of `queries` stands for so many.
  // These calls, and all between them that must wait for their results.
  CallSet waiting;
};

// Whether the call takes exponentials of what may be the scores of an attention.
bool may_weigh_scores(const Uses& uses, const TraceCall& call);

// The region around such a call. It is empty if the program needs all the scores at once. Work on them that needs the
// region's results is left out, and makes a later region that computes them again.
// The values from `first_private` on are a pass's own, so a write to one changes no operand of the region.
std::optional<ScoreRegion> find_score_region(const Uses& uses, const TraceCall& weighing, Sizes sizes,
                                             int first_private);

}  // namespace cupola::passes
