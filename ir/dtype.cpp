#include "ir/dtype.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "ir/error.h"

namespace cupola {
namespace {

struct Traits {
  std::string_view name = "other";
  int size = 0;
  int digits = 0;        // Binary digits of an integer's magnitude, or of a float's significand.
  int max_exponent = 0;  // Floats: every finite value is below 2^max_exponent.
};

Traits traits_of(DType dtype) {
  switch (dtype) {
    case DType::Bool: return {"bool", 1, 1};
    case DType::U8: return {"u8", 1, 8};
    case DType::I8: return {"i8", 1, 7};
    case DType::I16: return {"i16", 2, 15};
    case DType::I32: return {"i32", 4, 31};
    case DType::I64: return {"i64", 8, 63};
    case DType::E5M2: return {"e5m2", 1, 3, 16};
    case DType::E4M3: return {"e4m3", 1, 4, 9};
    case DType::F16: return {"f16", 2, 11, 16};
    case DType::BF16: return {"bf16", 2, 8, 128};
    case DType::F32: return {"f32", 4, 24, 128};
    case DType::F64: return {"f64", 8, 53, 1024};
  }
  return {};
}

double round_to_half(float value, DType dtype) {
  if (!std::isfinite(value) || value == 0) return value;
  const Traits traits = traits_of(dtype);
  const int last_place = std::max(std::ilogb(value), 2 - traits.max_exponent) + 1 - traits.digits;
  const double rounded = std::ldexp(std::nearbyint(std::ldexp(double{value}, -last_place)), last_place);
  return std::abs(rounded) < std::ldexp(1.0, traits.max_exponent) ? rounded : std::copysign(HUGE_VAL, rounded);
}

}  // namespace

bool is_computable(DType dtype) { return size_of(dtype) != 0; }
bool is_float(DType dtype) { return traits_of(dtype).max_exponent != 0; }
bool is_integer(DType dtype) { return is_computable(dtype) && !is_float(dtype) && dtype != DType::Bool; }
bool is_half(DType dtype) { return dtype == DType::F16 || dtype == DType::BF16; }
int size_of(DType dtype) { return traits_of(dtype).size; }
DType widened(DType dtype) { return is_float(dtype) && size_of(dtype) < 4 ? DType::F32 : dtype; }
std::string_view name_of(DType dtype) { return traits_of(dtype).name; }

bool holds_exactly(DType to, DType from) {
  if (to == from) return true;
  if (to == DType::U8 && from != DType::Bool) return false;
  return traits_of(to).digits >= traits_of(from).digits && traits_of(to).max_exponent >= traits_of(from).max_exponent;
}

Literal Literal::of(double value, DType dtype) {
  switch (dtype) {
    case DType::F64: return {.real = value};
    case DType::F32: return {.real = static_cast<float>(value)};
    case DType::F16:
    case DType::BF16: return {.real = round_to_half(static_cast<float>(value), dtype)};
    case DType::Bool: return {.integer = value != 0};
    default: break;
  }
  if (!is_integer(dtype)) bug("no literal has the type {}", name_of(dtype));
  return of(std::abs(value) < 0x1p63 ? static_cast<int64_t>(value) : INT64_MIN, dtype);
}

Literal Literal::of(int64_t value, DType dtype) {
  switch (dtype) {
    case DType::Bool: return {.integer = value != 0};
    case DType::U8: return {.integer = static_cast<uint8_t>(value)};
    case DType::I8: return {.integer = static_cast<int8_t>(value)};
    case DType::I16: return {.integer = static_cast<int16_t>(value)};
    case DType::I32: return {.integer = static_cast<int32_t>(value)};
    case DType::I64: return {.integer = value};
    case DType::F64: return {.real = static_cast<double>(value)};
    default: return of(double{static_cast<float>(value)}, dtype);
  }
}

bool Literal::operator==(const Literal& other) const {
  return std::bit_cast<uint64_t>(real) == std::bit_cast<uint64_t>(other.real) && integer == other.integer;
}

}  // namespace cupola
