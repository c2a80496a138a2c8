#pragma once

#include "backend/passes/passes.h"
#include "backend/passes/strips/region.h"
#include "backend/passes/toolkit/rewriter.h"

namespace cupola::passes {

// Emits the region's calls once for each strip, and replaces its results. `bounds` runs from 0 to the number of
// queries.
void emit_in_strips(Rewriter& r, const ScoreRegion& region, const Shape& bounds, const PassContext& context);

}  // namespace cupola::passes
