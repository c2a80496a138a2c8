#pragma once

#include <optional>
#include <set>

#include "backend/passes/toolkit/uses.h"

namespace cupola::passes {

using CallSet = std::set<const TraceCall*>;

// These calls, and all up to `last` that need their results. Empty if one binds a symbol, whose readers do not show.
std::optional<CallSet> with_dependents(const Uses& uses, CallSet calls, const TraceCall& last);

// Puts them behind the other calls up to `last`, and gives the position of the first. Effects are the caller's care.
int move_behind(Trace& trace, const CallSet& calls, const TraceCall& last);

}  // namespace cupola::passes
