#pragma once

#include "backend/lowering/site.h"

namespace cupola::lowering {

// `term` is added to the scores, and has their sizes. A bias that is looked up, or dear to compute, would take longer
// than the attention. If it follows only the distance from query to key, this reads it from a table of distances.
// Any other that a whole batch looks up is looked up once, if that gives no more numbers than the queries, of this
// `width`, have.
Value with_shared_bias_stored(const Site& s, Value term, int64_t width);

}  // namespace cupola::lowering
