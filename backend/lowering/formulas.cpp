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

struct Bounds {
  double low = -kInfinity;
  double high = kInfinity;
};

// Sees through a clamp by constants. NaN is not counted.
Bounds bounds_of(Value x, int depth = 8) {
  if (const std::optional<double> number = literal_of(x)) return {*number, *number};
  const Node& node = x.node();
  if (depth == 0 || !is_float(x.dtype())) return {};
  const auto operand = [&](int i) { return bounds_of({&x.builder(), node.operands[i]}, depth - 1); };
  if (node.kind == NodeKind::Reindex) return operand(0);
  if (node.kind != NodeKind::Map) return {};
  if (node.op == Op::Cast) return operand(0);
  if (node.op != Op::Min && node.op != Op::Max) return {};
  const Bounds a = operand(0);
  const Bounds b = operand(1);
  if (node.op == Op::Min) return {std::min(a.low, b.low), std::min(a.high, b.high)};
  return {std::max(a.low, b.low), std::max(a.high, b.high)};
}

}  // namespace

Value convert(Value x, DType dtype) {
  if (x.dtype() == dtype) return x;
  if (dtype == DType::U8 && is_float(x.dtype())) return x.to(DType::I64).to(dtype);
  if (dtype != DType::E4M3 || !e4m3_overflows_to_nan()) return x.to(dtype);
  const Bounds bounds = bounds_of(x);
  if (bounds.low >= -kE4M3Overflow && bounds.high <= kE4M3Overflow) return x.to(dtype);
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

Value with_an_axis(Value x) { return x.rank() == 0 ? reshape(x, {1}) : x; }

std::optional<double> literal_of(Value x) {
  const Node& node = x.node();
  if (node.kind != NodeKind::Literal) return std::nullopt;
  return is_float(x.dtype()) ? node.literal.real : static_cast<double>(node.literal.integer);
}

Value size_like(Value like, const Index& size) {
  if (const std::optional<int64_t> number = size.constant()) return like.like(*number);
  return like.builder().iota({}, size, like.place()).to(like.dtype());
}

Value fma(Value a, Value b, Value c) { return is_float(a.dtype()) ? apply(Op::Fma, a, b, c) : a * b + c; }

Value fast_exp(Value x) { return x.dtype() == DType::F32 ? apply(Op::FastExp2, x * std::numbers::log2e) : exp(x); }

Value checked_index(Value index, const Index& size) {
  const Value at = index.to(DType::I64);
  return at.builder().require(at, (at >= 0) & (at < size_like(at, size)), Fault::IndexOutOfRange);
}

Value wrapped_index(Value index, const Index& size) {
  const Value at = index.to(DType::I64);
  return checked_index(where(at < 0, at + size_like(at, size), at), size);
}

}  // namespace cupola::lowering
