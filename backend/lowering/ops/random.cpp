// Random tensors and dropout. A call that names its generator is left to the library.

#include <numbers>

#include "backend/lowering/table.h"
#include "ir/trace/builtins.h"

namespace cupola::lowering {
namespace {

Value numbers(const Site& s, Value seed, int draw) {
  return s.builder().random(s.builder().reshape(seed, {}), draw, s.result().sizes);
}

Value rewritable_draw(const Site& s) {
  Seed& seed = s.values().seed(s.place());
  return numbers(s, seed.tensor, seed.rewritable_draws++);
}

Value draw(const Site& s) {
  constexpr int kFirst = 1 << 30;  // Past the rewritable ones.
  Seed& seed = s.values().seed(s.place());
  return numbers(s, seed.tensor, kFirst + seed.other_draws++);
}

// In [0, 1), also once it is rounded to the result's dtype.
Value unit_uniform(const Site& s) {
  decline_if(!is_float(s.dtype()) || size_of(s.dtype()) == 1);
  const Value coarse = draw(s);
  if (s.dtype() == DType::F64)
    return fma(draw(s).to(DType::F64), s.literal(0x1p-24, DType::F64), coarse.to(DType::F64));
  if (s.dtype() == DType::F32) return coarse;
  const double steps = s.dtype() == DType::F16 ? 0x1p11 : 0x1p8;
  return apply(Op::Floor, coarse * steps) * (1 / steps);
}

Value rand_like(const Site& s) { return s.dtype() == DType::F32 ? rewritable_draw(s) : unit_uniform(s); }

// The Box-Muller transform.
Value standard_normal(const Site& s) {
  decline_if(!is_float(s.dtype()));
  const auto next = [&] { return s.dtype() == DType::F64 ? unit_uniform(s) : draw(s); };
  const Value radius = sqrt(-2 * log(1 - next()));
  return radius * apply(Op::Cos, next() * (2 * std::numbers::pi));
}

Value uniform(const Site& s) {
  decline_if(s.has(3) || !(s.real(1) <= s.real(2)));
  const Value low = s.operand(1);
  const Value high = s.operand(2);
  const Value x = widen(fma(unit_uniform(s), high - low, low).to(s.dtype()));
  return where(x < high, x, low);
}

// Never zero, since samplers divide by it.
Value exponential_draw(const Site& s) {
  decline_if(s.has(2) || !(s.real(1) > 0) || !is_float(s.dtype()));
  const Value u = s.dtype() == DType::F64 ? unit_uniform(s) : draw(s);
  return apply(Op::Log1p, -maximum(u, s.dtype() == DType::F64 ? 0x1p-49 : 0x1p-24)) * (-1 / s.real(1));
}

// One outside [0, 1] is left for the library to reject.
double probability(const Site& s, int i) {
  const double p = s.real(i);
  decline_if(!(p >= 0 && p <= 1));
  return p;
}

// A product, since eager keeps a dropped NaN.
Value rescale_kept(Value x, Value kept, Value scale) { return x * zero_unless(kept, scale); }

Results dropout(const Site& s) {
  if (s.has(2) && !s.flag(2)) return {s.tensor(0), s.literal(1, DType::Bool)};
  decline_if(!is_float(s.dtype()));
  const double p = probability(s, 1);
  const Value x = s.operand(0);
  const Value kept = rewritable_draw(s) >= p;
  return {rescale_kept(x, kept, x.like(p == 1 ? 0 : 1 / (1 - p))), kept};
}

Lowering factory(Value (*distribution)(const Site&)) {
  return [distribution](const Site& s) {
    constexpr int kPinMemory = 4;
    decline_if(s.has(kPinMemory) && s.flag(kPinMemory));
    return distribution(s);
  };
}

}  // namespace

void add_random(Table& table) {
  table.add(builtins::kUniform, [](const Site& s) { return numbers(s, s.tensor(0), static_cast<int>(s.integer(1))); });
  table.add("rand", factory(unit_uniform));
  table.add("rand_like", factory(rand_like));
  table.add("randn randn_like", factory(standard_normal));
  table.add("uniform", uniform);
  table.add("exponential", exponential_draw);
  table.add("normal_functional", [](const Site& s) {
    decline_if(s.has(3) || !(s.real(2) >= 0));
    return fma(standard_normal(s), s.wide(2), s.wide(1));
  });
  table.add("bernoulli.p", [](const Site& s) {
    decline_if(s.has(2));
    const double p = probability(s, 1);
    return rewritable_draw(s) < p;
  });
  table.add("native_dropout", dropout);
  table.add("native_dropout_backward", [](const Site& s) {
    decline_if(!is_float(s.dtype()));
    return rescale_kept(s.operand(0), s.operand(1, DType::Bool), s.wide(2));
  });
}

}  // namespace cupola::lowering
