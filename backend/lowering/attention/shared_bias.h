#pragma once

#include "backend/lowering/site.h"

namespace cupola::lowering {

// `term` is added to the scores, and has their sizes. If it looks up a bias for each head that a whole batch shares,
// and the L2 cache could hold that, then this reads a stored copy: the look-ups would take longer than the attention.
Value with_shared_bias_stored(const Site& s, Value term);

}  // namespace cupola::lowering
