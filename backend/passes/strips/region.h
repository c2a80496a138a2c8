#pragma once

#include <map>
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
  std::map<int, std::optional<QueryAxis>> exceptions;  // The results that differ in that, by their numbers.

  std::optional<QueryAxis> queries_of(int result) const {
    return exceptions.contains(result) ? exceptions.at(result) : queries;
  }
};

// Work on an attention's scores, from the products that make them to those that use them up.
struct ScoreRegion {
  Queries queries;
  // Where calls mix the queries, sequences or heads take their place, and a strip has their whole matrices.
  bool has_whole_matrices = false;
  int64_t keys = 0;
  int64_t width = 0;             // The depth of the first product.
  std::vector<StripCall> calls;  // In order.
  std::set<int> results;         // What others read of theirs. None of it is as large as the scores.
  Index group = 1;               // Where the queries are a grid, each of `queries` stands for so many.
  // These calls, and all between them that must wait for their results.
  CallSet waiting;

  // The axes of a tensor that are about as long as the keys, if it has enough of them to grow as the scores do.
  Axes long_axes(Tensor x, const std::optional<QueryAxis>& at) const;
};

struct RegionSearch {
  Sizes sizes;
  int first_private = 0;  // The values from this on are a pass's own, so a write to one changes no operand of a region.
  bool may_cut_batch = true;
};

// The region around a call that weighs scores. It is empty if the program needs all the scores at once. Work on them
// that needs the region's results is left out, and makes a later region that computes them again.
std::optional<ScoreRegion> find_score_region(const Uses& uses, const TraceCall& weighing, const RegionSearch& search);

}  // namespace cupola::passes
