#pragma once

#include "ir/graph/builder.h"

namespace cupola::lowering {

// Whether a term by batch, head, query and key is known to vary with the last two, and only by their distance.
bool follows_distance(Value term);

// Whether integers with those axes are known to grow by one from each head to the next.
bool has_heads_innermost(Value places);

// Of a term that follows the distance: one element of each diagonal, and the term that those stand for.
Value diagonals_of(Value term);
Value from_diagonals(Value diagonals, const Shape& sizes);

}  // namespace cupola::lowering
