#pragma once

#include <limits>
#include <optional>

#include "ir/graph/builder.h"
#include "ir/strides.h"

// Pieces that several families of lowerings share.
namespace cupola::lowering {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Bounds {
  double low = -kInfinity;
  double high = kInfinity;
};

// The least and the greatest finite value, or for I64 the nearest doubles inside them.
Bounds finite_range(DType dtype);

inline Type contiguous_type(DType dtype, Place place, const Shape& sizes) {
  return {ValueKind::Tensor, dtype, place, sizes, contiguous_strides(sizes)};
}
inline Type contiguous_type(Value x) { return contiguous_type(x.dtype(), x.place(), x.sizes()); }

inline Value widen(Value x) { return x.to(widened(x.dtype())); }
// A cast as eager does it, out of range too.
Value convert(Value x, DType dtype);
// Eager's broadcasting. Sizes that the trace's guards make equal need not be written alike.
Value expand(Value x, const Shape& sizes);
Value reshape(Value x, const Shape& sizes);
// `x`, repeated along the axes of `sizes` that follow its own.
Value over_features(Value x, const Shape& sizes);
// Eager lets a tensor with no axes be reduced, scanned or indexed as if it had one.
Value with_an_axis(Value x);
// The number of a Literal node.
std::optional<double> literal_of(Value x);
// `size` as a value with no axes, of like's dtype and place.
Value size_like(Value like, const Index& size);

inline Value abs(Value x) { return apply(Op::Abs, x); }
inline Value exp(Value x) { return apply(Op::Exp, x); }
inline Value log(Value x) { return apply(Op::Log, x); }
inline Value sqrt(Value x) { return apply(Op::Sqrt, x); }
inline Value rsqrt(Value x) { return apply(Op::Rsqrt, x); }
inline Value is_nan(Value x) { return not_equal(x, x); }
inline Value zero_unless(Value condition, Value x) { return where(condition, x, x.like(0)); }
// a * b + c, which for floats is rounded once.
Value fma(Value a, Value b, Value c);
// e^x by the hardware's exp2, where the dtype has one. It is meant for x <= 0.
Value fast_exp(Value x);

// A cast that faults where a finite value does not fit, as eager's does of a tensor that stands for a number.
Value checked_convert(Value x, DType dtype);
// An I64 index below `size`, or a fault.
Value checked_index(Value index, const Index& size, Fault fault = Fault::IndexOutOfRange);
// The same where eager counts negative ones from the end.
Value wrapped_index(Value index, const Index& size);
inline Index indirect(int number, const Index& size) { return Index::variable(Role::Indirect, number, size); }

}  // namespace cupola::lowering
