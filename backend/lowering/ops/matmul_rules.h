#pragma once

#include "backend/lowering/site.h"

// Which kernel takes a matmul. It is a rule, never a timing. Where the answer depends on a symbolic size, the graph
// records it as an assumption, and the other answer gets a plan of its own when it is due.
namespace cupola::lowering {

// Which operand is a weight that should be computed on the way in, if either.
std::optional<int> computed_weight(const Site& s, Value first, Value second);
// For tokens that are known to be few.
TokenCount count_of_few(const Site& s, const Index& tokens);

struct DenseChoice {
  TokenCount tokens_are = TokenCount::Many;
  bool computes_tokens = false;  // On their way in.
  bool weight_is_first = false;
  bool offers_library = false;
  bool sums_exactly = false;  // Even where TF32 is allowed.
};

// These decline where the library must do it. `first` is [batches, rows, depth].
DenseChoice choose_dense(const Site& s, const Shape& first, const Index& columns);
// `tokens` is [rows, depth].
TokenCount choose_grouped(const Site& s, const Shape& tokens, const Index& groups);

}  // namespace cupola::lowering
