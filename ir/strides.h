#pragma once

#include "ir/shape.h"

namespace cupola {

// torch writes max(1, size) into the strides of a tensor that may be empty. This is the stride if none of `sizes` is 0.
Index stride_unless_empty(const Index& stride, const Shape& sizes);

}  // namespace cupola
