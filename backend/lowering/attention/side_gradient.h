#pragma once

#include "backend/lowering/attention/dot_product.h"

namespace cupola::lowering {

// Attention whose slots take one side's products for their own, and the queries' and the keys' for that side's.
struct SwappedAttention {
  const DotProduct& call;
  const Slots& slots;
  const Pullback& pullback;
  SideLines own;    // The queries and the keys.
  SideLines pulls;  // The output's gradient and the values.
};

// The gradient of that side's first or second lines, for each sequence and head.
Value side_gradient(const Site& s, const AttentionBuilder& attention, const SwappedAttention& swapped, int number,
                    bool of_first, DType dtype);

}  // namespace cupola::lowering
