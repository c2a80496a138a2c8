#pragma once

#include "backend/lowering/attention/attention.h"

namespace cupola::lowering {

// A summand of the scores.
struct SideTerm {
  SideLines lines;
  Value products;
  Value factor;
  Value dropped;  // Where it is zero. It may be missing.
};

// Scores of a fixed form: the products are scaled, perhaps capped, and masked.
struct DotProduct {
  Value products;
  std::optional<double> known_scale;
  Value scale;
  Value gains;     // A further scale for each row. It may be missing.
  double cap = 0;  // Unless it is zero, a scaled product becomes this times its tanh.
  Value term;      // The mask, as F32 that is added. It may be missing, as may the next.
  Value filled;    // Where the term stands alone.
  MaskParts parts;
  std::vector<SideTerm> sides;
  bool is_causal = false;
  std::optional<DType> rounding;  // What a score is rounded to once a term is added.
};

// Of the arguments at those positions. The mask's is -1 if the call takes none.
DotProduct dot_product_of(const Site& s, const AttentionBuilder& attention, int scale, int mask);

Slots slots_of(const Site& s, const AttentionBuilder& attention, const DotProduct& call);
// `x` times the term's factor, and zero where it is dropped.
Value times_factor(Value x, const SideTerm& side, const DotProduct& call, bool is_masked);
// Sets the slopes, and gives the factor that they leave out.
Value set_slopes(Pullback& pullback, const AttentionBuilder& attention, const DotProduct& call);

}  // namespace cupola::lowering
