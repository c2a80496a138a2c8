#include "backend/lowering/formulas.h"

#include <c10/util/Float8_e4m3fn.h>

#include <algorithm>
#include <cmath>
#include <numbers>

namespace cupola::lowering {
namespace {

// Halfway from the largest E4M3 number to where the next would be.
constexpr double kE4M3Overflow = 464;

// Some versions of torch saturate, as Op::Cast does.
bool e4m3_overflows_to_nan() { return c10::Float8_e4m3fn(1000.0F).isnan(); }

template <class T>
Bounds range_of() {
  return {std::numeric_limits<T>::lowest(), std::numeric_limits<T>::max()};
}

// Sees through a clamp by constants. NaN is not counted.
Bounds bounds_of(Value x, int depth = 8) {
  if (const std::optional<double> number = literal_of(x)) return {*number, *number};
  const Node& node = x.node();
  if (depth == 0 || !is_float(x.dtype())) return {};
  const auto operand = [&](int i) { return bounds_of({&x.builder(), node.operands[i]}, depth - 1); };
  if (node.is<node::Reindex>()) return operand(0);
  if (node.maps(Op::Cast)) return operand(0);
  if (!node.maps(Op::Min) && !node.maps(Op::Max)) return {};
  const Bounds a = operand(0);
  const Bounds b = operand(1);
  if (node.maps(Op::Min)) return {std::min(a.low, b.low), std::min(a.high, b.high)};
  return {std::max(a.low, b.low), std::max(a.high, b.high)};
}

// Drops the clamps that a conversion which saturates at these limits makes anyway.
Value unclamped(Value x, const Bounds& limits) {
  while (x.node().maps(Op::Min) || x.node().maps(Op::Max)) {
    const std::optional<double> limit = literal_of(x.operand(1));
    if (!limit || !(x.node().maps(Op::Min) ? *limit >= limits.high : *limit <= limits.low)) break;
    x = x.operand(0);
  }
  return x;
}

}  // namespace

Bounds finite_range(DType dtype) {
  switch (dtype) {
    case DType::Bool: return {0, 1};
    case DType::U8: return range_of<uint8_t>();
    case DType::I8: return range_of<int8_t>();
    case DType::I16: return range_of<int16_t>();
    case DType::I32: return range_of<int32_t>();
    case DType::I64: return {-0x1p63, std::nextafter(0x1p63, 0)};
    case DType::E4M3: return {-448, 448};
    case DType::E5M2: return {-57344, 57344};
    case DType::F16: return {-65504, 65504};
    case DType::BF16: return {-0x1.FEp127, 0x1.FEp127};
    case DType::F32: return range_of<float>();
    default: return range_of<double>();
  }
}

Value convert(Value x, DType dtype) {
  if (x.dtype() == dtype) return x;
  if (dtype == DType::U8 && is_float(x.dtype())) return x.to(DType::I64).to(dtype);
  if (dtype != DType::E4M3) return x.to(dtype);
  const Bounds bounds = bounds_of(x);
  if (!e4m3_overflows_to_nan() || (bounds.low >= -kE4M3Overflow && bounds.high <= kE4M3Overflow))
    return unclamped(x, finite_range(dtype)).to(dtype);
  const Value wide = x.to(DType::F32);
  return where(abs(wide) > kE4M3Overflow, wide.like(std::nan("")), wide).to(dtype);
}

Value expand(Value x, const Shape& sizes) {
  const Shape own = x.sizes();
  if (own == sizes) return x;
  const Sizes hints = x.builder().hints();
  const std::vector<Index> variables = axis_variables(sizes);
  const int added = static_cast<int>(sizes.size()) - x.rank();
  std::vector<Index> coordinates(own.size());
  for (int axis = std::max(0, -added); axis < x.rank(); ++axis) {
    const Index& wanted = sizes[axis + added];
    const bool repeats = own[axis] == 1 || (own[axis].evaluate(hints) == 1 && wanted.evaluate(hints) != 1);
    if (!repeats) coordinates[axis] = variables[axis + added];
  }
  return x.builder().reindex(x, sizes, coordinates);
}

Value reshape(Value x, const Shape& sizes) { return x.sizes() == sizes ? x : x.builder().reshape(x, sizes); }

Value over_features(Value x, const Shape& sizes) {
  Shape aligned = x.sizes();
  aligned.resize(sizes.size(), 1);
  return expand(reshape(x, aligned), sizes);
}

Value with_an_axis(Value x) { return x.rank() == 0 ? reshape(x, {1}) : x; }

std::optional<double> literal_of(Value x) {
  const auto* literal = x.node().get<node::Literal>();
  if (!literal) return std::nullopt;
  return is_float(x.dtype()) ? literal->value.real : static_cast<double>(literal->value.integer);
}

Value size_like(Value like, const Index& size) {
  if (const std::optional<int64_t> number = size.constant()) return like.like(*number);
  return like.builder().iota({}, size, like.place()).to(like.dtype());
}

Value fma(Value a, Value b, Value c) { return is_float(a.dtype()) ? apply(Op::Fma, a, b, c) : a * b + c; }

Value fast_exp(Value x) { return x.dtype() == DType::F32 ? apply(Op::FastExp2, x * std::numbers::log2e) : exp(x); }

Value checked_convert(Value x, DType dtype) {
  const auto [low, high] = finite_range(dtype);
  const Bounds own = finite_range(x.dtype());
  if (dtype == DType::Bool || (own.low >= low && own.high <= high)) return convert(x, dtype);
  const Value wide = x.to(DType::F64);
  // An unsigned type takes a negative integer, and wraps it.
  Value fits = (wide >= (low == 0 && !is_float(x.dtype()) ? -high : low)) & (wide <= high);
  if (is_float(dtype)) fits = fits | ~(abs(wide) < kInfinity);
  return x.builder().require(convert(x, dtype), fits, Fault::Overflow);
}

Value checked_index(Value index, const Index& size, Fault fault) {
  const Value at = index.to(DType::I64);
  return at.builder().require(at, (at >= 0) & (at < size_like(at, size)), fault);
}

Value wrapped_index(Value index, const Index& size) {
  const Value at = index.to(DType::I64);
  return checked_index(where(at < 0, at + size_like(at, size), at), size);
}

}  // namespace cupola::lowering
