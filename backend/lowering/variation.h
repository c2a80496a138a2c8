#pragma once

#include "ir/graph/builder.h"

namespace cupola::lowering {

// Bit k stands for axis k.
using AxisSet = uint64_t;

AxisSet axes_in(const Index& index);
// Those along which the value is not known to repeat.
AxisSet varying_axes(Value x);
// The value with one element along each other axis.
Value without_repeats(Value x);

}  // namespace cupola::lowering
