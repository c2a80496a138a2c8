#include "backend/lowering/attention/fixed_point.h"

#include "backend/lowering/formulas.h"

namespace cupola::lowering {
namespace {

// Of an I64, this leaves the sign, two bits for what is not finite, and room for another pass's rounding.
constexpr double kUnitsInTotal = 0x1p58;
constexpr double kLeastUnit = 0x1p-126;  // Its reciprocal must be finite.
constexpr int32_t kExponentBits = 0x7f800000;

Value is_finite(Value x) { return abs(x) < kInfinity; }

}  // namespace

FixedPoint::FixedPoint(Value magnitudes) {
  Builder& builder = magnitudes.builder();
  const Value total = builder.reduce(Fold::Sum, magnitudes.to(DType::F64), all_axes(magnitudes.rank()), true);
  const Value share = maximum(reshape(total, {}) * (1 / kUnitsInTotal), kLeastUnit).to(DType::F32);
  unit_ = builder.bitcast(builder.bitcast(share, DType::I32) & kExponentBits, DType::F32);
  units_in_one_ = 1 / unit_;
}

Value FixedPoint::magnitude(Value amounts) { return zero_unless(is_finite(amounts), abs(amounts)); }

Value FixedPoint::decoded(Value sums) const {
  const Value infinity = unit_.like(kInfinity);
  return apply(Op::ShiftRight, sums, sums.like(2)).to(DType::F32) * unit_ +
         zero_unless(not_equal(sums & 1, 0), infinity) - zero_unless(not_equal(sums & 2, 0), infinity);
}

Value FixedPoint::scattered(const Site& s, Value amounts, Value places, const Index& size) {
  const FixedPoint fixed(magnitude(amounts));
  const auto sums_of = [&](Value x, Value counts) {
    return s.builder().scatter(s.filled({size}, 0, x.dtype()), x, {indirect(0, size)}, {places}, Update::Add, counts);
  };
  const Value finite = is_finite(amounts);
  const Value units = sums_of(fixed.in_units(zero_unless(finite, amounts)).to(DType::I64), finite);
  // Infinities and NaN need no order.
  return units.to(DType::F32) * fixed.unit_ + sums_of(amounts, ~finite);
}

}  // namespace cupola::lowering
