#pragma once

#include <cstdint>
#include <string_view>

namespace cupola {

// Scalar operations: X(enumerator, function in the kernels' preludes, operands, rough cost in instructions).
//
// Operands share one type, which is also the result's, except: Cast and Bitcast; comparisons, which give Bool; and
// Where's condition. Floats are F32 or F64. Only Cast, Bitcast and Where take narrower ones in a graph; in a kernel
// Add, Sub, Mul, Neg, Abs, Min and Max take F16 and BF16 too, and mean "widen, compute, round".
//
//   Cast        As a C++ cast, rounding to nearest even. Narrow floats convert to and from F32 only.
//               To E4M3 it saturates at 448; to E5M2 it overflows to infinity. To Bool it is x != 0.
//   Add ... Neg Integers wrap. Bool is not allowed.
//   Div, Rem    Floats: IEEE division and fmod. Integers: as in C++, but they never trap: by 0 the result is
//               unspecified, and the lowest value by -1 wraps.
//   Min, Max    A NaN in either operand is the result.
//   And ... Not Bitwise on integers, logical on Bool.
//   Shift...    A count outside [0, bits) gives an unspecified result.
//   Round       To nearest, ties to even.
//   Fast...     F32 only, and as cheap as the hardware makes them. Relative error: 2^-21 for FastExp2, 2^-22 for
//               FastReciprocal, 2^-10.9 for FastTanh. The first two may take what is below 2^-126 for zero.
// clang-format off
#define CUPOLA_OPS(X)                                                                                                 \
  X(Cast, "cast", 1, 1) X(Bitcast, "bitcast", 1, 0) X(Where, "where", 3, 1)                                           \
  X(Add, "add", 2, 1) X(Sub, "sub", 2, 1) X(Mul, "mul", 2, 1) X(Neg, "neg", 1, 1) X(Abs, "abs", 1, 1)                 \
  X(Div, "divide", 2, 6) X(Rem, "rem", 2, 20) X(Fma, "fma", 3, 1) X(Min, "minimum", 2, 1) X(Max, "maximum", 2, 1)     \
  X(Eq, "eq", 2, 1) X(Ne, "ne", 2, 1) X(Lt, "lt", 2, 1) X(Le, "le", 2, 1)                                             \
  X(And, "bit_and", 2, 1) X(Or, "bit_or", 2, 1) X(Xor, "bit_xor", 2, 1) X(Not, "bit_not", 1, 1)                       \
  X(ShiftLeft, "shift_left", 2, 1) X(ShiftRight, "shift_right", 2, 1)                                                 \
  X(Floor, "floor", 1, 1) X(Ceil, "ceil", 1, 1) X(Trunc, "trunc", 1, 1) X(Round, "round_even", 1, 1)                  \
  X(CopySign, "copysign", 2, 1) X(NextAfter, "nextafter", 2, 10) X(Hypot, "hypot", 2, 20) X(Pow, "pow", 2, 60)        \
  X(Sqrt, "sqrt", 1, 6) X(Rsqrt, "rsqrt", 1, 4) X(Exp, "exp", 1, 16) X(Exp2, "exp2", 1, 16) X(Expm1, "expm1", 1, 24)  \
  X(Log, "log", 1, 24) X(Log2, "log2", 1, 24) X(Log10, "log10", 1, 24) X(Log1p, "log1p", 1, 30)                       \
  X(Sin, "sin", 1, 40) X(Cos, "cos", 1, 40) X(Tan, "tan", 1, 40) X(Asin, "asin", 1, 30) X(Acos, "acos", 1, 30)        \
  X(Atan, "atan", 1, 30) X(Atan2, "atan2", 2, 40) X(Sinh, "sinh", 1, 30) X(Cosh, "cosh", 1, 30)                       \
  X(Tanh, "tanh", 1, 24) X(Asinh, "asinh", 1, 40) X(Acosh, "acosh", 1, 40) X(Atanh, "atanh", 1, 40)                   \
  X(Erf, "erf", 1, 30) X(Erfc, "erfc", 1, 50) X(Lgamma, "lgamma", 1, 100)                                             \
  X(FastExp2, "fast_exp2", 1, 8) X(FastReciprocal, "fast_reciprocal", 1, 4) X(FastTanh, "fast_tanh", 1, 8)
// clang-format on

enum class Op : uint8_t {
#define CUPOLA_ENUMERATOR(op, ...) op,
  CUPOLA_OPS(CUPOLA_ENUMERATOR)
#undef CUPOLA_ENUMERATOR
};

std::string_view name_of(Op op);
int arity_of(Op op);
int cost_of(Op op);
bool is_comparison(Op op);

// How a reduction or a scan combines elements. The operand is F32, F64, I32 or I64, and so is the result.
enum class Fold : uint8_t {
  Sum,
  Product,
  Max,  // NaN wins, here and in the next three.
  Min,
  ArgMax,  // Gives I64: the first position of the extreme, counted along the reduced axes in their given order.
  ArgMin,
  Deviation,  // The sum of squared distances from the mean, in one pass (Welford). Floats only.
  ExpSum,     // The sum of exp(x - maximum) in one pass, or 0 if every x is -infinity. F32 on CUDA only.
};

// The accumulator's name in kernels/accumulators.h.
std::string_view name_of(Fold fold);

// Why a kernel stopped, or may not start. The numbers are what a CPU kernel returns.
enum class Fault : uint8_t {
  None,
  IndexOutOfRange,
  ZeroDivision,
  BadOffsets,
  IndexOutOfBounds,  // Of a gather or a scatter, for which eager raises no IndexError.
  InputNotProbability,
  TargetNotProbability,
  ExtremeOfEmptyAxis,
  ExtremeOfNothing,
  SizesDiffer,
  SourceTooShort,
  Overflow,
};

std::string_view message_of(Fault fault);
// Whether Python sees an IndexError, as it does in eager, and not a RuntimeError.
inline bool is_index_error(Fault fault) {
  return fault == Fault::IndexOutOfRange || fault == Fault::ExtremeOfEmptyAxis;
}

}  // namespace cupola
