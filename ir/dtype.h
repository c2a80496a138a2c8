#pragma once

#include <cstdint>
#include <string_view>

namespace cupola {

// The numbers are c10::ScalarType's, so a dtype that only library calls understand passes through unnamed.
enum class DType : int8_t {
  U8 = 0,
  I8 = 1,
  I16 = 2,
  I32 = 3,
  I64 = 4,
  F16 = 5,
  F32 = 6,
  F64 = 7,
  Bool = 11,
  BF16 = 15,
  E5M2 = 23,
  E4M3 = 24,
};

// Whether kernels can load, cast and store it: one of the names above.
bool is_computable(DType dtype);
bool is_float(DType dtype);
bool is_integer(DType dtype);  // Not Bool.
bool is_half(DType dtype);     // F16 or BF16.
int size_of(DType dtype);      // 0 unless computable.
// The type that eager computes in: F32 for narrower floats, else the type itself.
DType widened(DType dtype);
// Whether every value of `from` is also one of `to`.
bool holds_exactly(DType to, DType from);
// The type's name in generated code and in the text form.
std::string_view name_of(DType dtype);

// A constant. Floats are kept in `real`, integers and bools in `integer`.
struct Literal {
  double real = 0;
  int64_t integer = 0;

  // Rounds or wraps as a cast to `dtype` does. An 8-bit float is no literal's type.
  static Literal of(double value, DType dtype);
  static Literal of(int64_t value, DType dtype);
  bool operator==(const Literal& other) const;  // By bits.
};

// Where a tensor lives. The numbers are c10::DeviceType's.
struct Place {
  static constexpr int8_t kCpu = 0;
  static constexpr int8_t kCuda = 1;

  int8_t type = kCpu;
  int8_t index = -1;

  bool is_cpu() const { return type == kCpu; }
  bool is_cuda() const { return type == kCuda; }
  bool operator==(const Place&) const = default;
};

}  // namespace cupola
