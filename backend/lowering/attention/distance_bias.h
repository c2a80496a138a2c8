#pragma once

#include "backend/lowering/site.h"

namespace cupola::lowering {

// `term` is added to the scores, and has their sizes. A bias that is looked up, or dear to compute, would take longer
// than the attention. If it follows only the distance from query to key, this reads it from a table of distances.
Value with_distance_tables(const Site& s, Value term);

}  // namespace cupola::lowering
