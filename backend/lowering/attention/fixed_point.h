#pragma once

#include "backend/lowering/site.h"

namespace cupola::lowering {

// Integers add up to the same bits in any order. So a GPU's atomics may add F32 amounts as multiples of one unit,
// which is about 2^-58 of all their magnitudes together.
class FixedPoint {
 public:
  // Those of the amounts, or sums of them.
  explicit FixedPoint(Value magnitudes);
  // Zero for an amount that is not finite, which then spoils only its own place.
  static Value magnitude(Value amounts);

  // F32, as node::AttentionResult takes amounts for I64 sums.
  Value in_units(Value amounts) const { return amounts * units_in_one_; }
  // From such sums to F32.
  Value decoded(Value sums) const;

  // An F32 vector of zeros, to which the amounts are added at their places.
  static Value scattered(const Site& s, Value amounts, Value places, const Index& size);

 private:
  Value unit_;
  Value units_in_one_;
};

}  // namespace cupola::lowering
