#pragma once

#include "ir/graph/builder.h"

// What a mask hides, and which blocks of scores that settles. Tensors here are [batch, heads, queries, keys].
namespace cupola::lowering {

// A term that is added to the scores, taken apart. The conditions are Bool, and one that is missing always holds.
struct MaskParts {
  Value bias;  // What the term is wherever `plain` holds. If it is missing, zero.
  Value plain;
  Value kept;  // Elsewhere the key has no weight, provided that `clear` holds for some key of the row.
  Value clear;
  bool is_finite = false;   // A row that keeps no key may still have weights.
  bool is_moderate = true;  // Apart from minus infinity, no value is so large that it could not be scaled.

  // Hides what the condition does not keep, as minus infinity would.
  void keep_only(Value condition);
};

MaskParts parts_of_mask(Value term);
// The number, if a literal is all that it repeats.
std::optional<double> constant_in(Value x);

// The operands of a node::Attention, or tensors that broadcast to them.
struct BlockTable {
  Value needed;
  Value mixed;
  int block_queries = 1;
  int block_keys = 1;
};

// Evaluates the conditions, along only those axes of `sizes` on which they vary. Equal masks give the same nodes, so
// the layers of a model share one table.
BlockTable table_of(const MaskParts& parts, const Shape& sizes, int block_queries, int block_keys);

}  // namespace cupola::lowering
