#pragma once

#include <vector>

#include "ir/trace/trace.h"

namespace cupola::lowering {

// For each value: whether it has a number for each query and key, and goes into the mask or the bias of an attention.
// Its lowering should then give what a slot can compute, even where a kernel of its own would otherwise be quicker.
std::vector<bool> mask_work_in(const Trace& trace);

}  // namespace cupola::lowering
