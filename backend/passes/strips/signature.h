#pragma once

#include <climits>
#include <optional>
#include <vector>

#include "backend/passes/toolkit/uses.h"

namespace cupola::passes {

// Names the axes of a call's tensors, as einsum does. The call can be made for a range of one label at a time, and the
// results are then joined along that label's axis, or accumulated if they have none.
struct Signature {
  static constexpr int kWhole = -1;  // The call needs all of such an axis at once.
  static constexpr int kNoSums = INT_MAX;
  using Labels = std::vector<int>;

  std::vector<Labels> operands;  // In the order of references_in().
  Labels results;
  int first_sum = kNoSums;  // The results from this one on lack those labels, as the gradients of weights do.
};

// Empty for a view, and for any call that is not known to work in that way. Dropout and triangles count as going by
// element, which they do once their masks are made apart.
std::optional<Signature> signature_of(const Uses& uses, const TraceCall& call);

// The operator that takes a further range's result into the total.
std::string accumulator_of(const TraceCall& call);
// Whether it raises for an empty range.
bool needs_a_query(const TraceCall& call, bool accumulates);

bool is_product(const TraceCall& call);
// Such a call reads nothing of its tensor but the dtype, the device and the shape.
bool reads_only_type(const TraceCall& call);

}  // namespace cupola::passes
