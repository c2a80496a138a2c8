// Transcendental functions. The common ones are polynomials in f32, within 2 units in the last place.
// The rest, and all in f64, come from library.h.

//: mad polynomial
// These work on raw f32 vectors. A fused multiply-add is used only where the hardware has one.
template <class F>
INLINE F mad(F a, F b, F c) {
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
  using V = Vec<f32, sizeof(F) / 4>;
  return fma(V{a}, V{b}, V{c}).v;
#else
  return a * b + c;
#endif
}
// The highest power's coefficient comes first.
template <class F, class... Rest>
INLINE F polynomial(F x, f32 first, Rest... rest) {
  F sum = fill<F>(first);
  ((sum = mad(sum, x, fill<F>(rest))), ...);
  return sum;
}

//: at_least at_most clamped
// A NaN stays. GCC would spend a comparison and a blend on each bound.
template <class F>
INLINE F at_least(F x, f32 low) {
#ifdef __AVX__
  if constexpr (kFillsRegister<f32, sizeof(F) / 4>) {
    asm("vmaxps %0, %1, %0" : "+" VECTOR_REGISTER(x) : VECTOR_REGISTER(fill<F>(low)));
    return x;
  }
#endif
  return x < low ? fill<F>(low) : x;
}
template <class F>
INLINE F at_most(F x, f32 high) {
#ifdef __AVX__
  if constexpr (kFillsRegister<f32, sizeof(F) / 4>) {
    asm("vminps %0, %1, %0" : "+" VECTOR_REGISTER(x) : VECTOR_REGISTER(fill<F>(high)));
    return x;
  }
#endif
  return x > high ? fill<F>(high) : x;
}
template <class F>
INLINE F clamped(F x, f32 low, f32 high) {
  return at_most(at_least(x, low), high);
}

//: kRounder scaled
// Adding this rounds a small number to an integer, which the sum holds in its low bits.
constexpr f32 kRounder = 0x1.8p23F;
// x * 2^n, rounded once, for x near 1 and a whole n within 250 of zero.
template <class F>
INLINE F scaled(F x, F n) {
#if VECTOR_BYTES == 64
  if constexpr (kFillsRegister<f32, sizeof(F) / 4>) {
    asm("vscalefps %1, %0, %0" : "+v"(x) : "v"(n));
    return x;
  }
#endif
  const auto whole = bits_as<Raw<i32, sizeof(F) / 4>>(n + kRounder) - bits_as<i32>(kRounder), half = whole >> 1;
  return x * bits_as<F>((half + 127) << 23) * bits_as<F>((whole - half + 127) << 23);
}

//: reduced_expm1
// Returns q, where e^x = 2^n * (1 + q).
template <class F>
INLINE F reduced_expm1(F x, F& n) {
  n = mad(x, fill<F>(1.44269504F), fill<F>(kRounder)) - kRounder;
  const F r = mad(n, fill<F>(2.12194440e-4F), mad(n, fill<F>(-0.693359375F), x));
  return mad(r * r, polynomial(r, 0.0013870646F, 0.008366259F, 0.041667435F, 0.16666546F, 0.49999997F), r);
}

//: exp
LIBRARY(exp, u10, kNoLimit)
template <int N>
INLINE Vec<f32, N> exp(Vec<f32, N> x) {
  Raw<f32, N> n;
  const auto q = reduced_expm1(clamped(x.v, -104, 89), n);
  return {scaled(q + 1, n)};
}

//: expm1
LIBRARY(expm1, u10, kNoLimit)
template <int N>
INLINE Vec<f32, N> expm1(Vec<f32, N> x) {
  using F = Raw<f32, N>;
  F n;
  const F q = reduced_expm1(clamped(x.v, -20, 89), n);
  const F power = scaled(fill<F>(1.0F), n);
  return copysign(Vec<f32, N>{n > 64 ? scaled(q + 1, n) : mad(power, q, power - 1)}, x);
}

//: exp2
LIBRARY(exp2, u10, kNoLimit)
template <int N>
INLINE Vec<f32, N> exp2(Vec<f32, N> x) {
  const auto t = clamped(x.v, -152, 129), n = (t + kRounder) - kRounder;
  return {scaled(
      polynomial(t - n, 0.0001532931F, 0.001339097F, 0.009618499F, 0.055503596F, 0.24022648F, 0.6931472F, 1.0F), n)};
}

//: fast_exp2
// It makes no denormals, which some processors take a hundred cycles over.
template <int N>
INLINE Vec<f32, N> fast_exp2(Vec<f32, N> x) {
  using F = Raw<f32, N>;
  const auto near_one = [](F r) {
    return polynomial(r, 0.0013269406F, 0.009671294F, 0.055507112F, 0.24022247F, 0.693147F, 1.0F);
  };
#if VECTOR_BYTES == 64 && defined(__AVX512DQ__)
  // These instructions cope with every exponent, so nothing needs clamping.
  if constexpr (kFillsRegister<f32, N>) {
    F r, y;
    u16 normal;
    asm("vreduceps $8, %1, %0" : "=v"(r) : "v"(x.v));
    asm("vcmpnltps %2, %1, %0" : "=Yk"(normal) : "v"(x.v), "v"(fill<F>(-126.0F)));
    asm("vscalefps %2, %1, %0%{%3%}%{z%}" : "=v"(y) : "v"(near_one(r)), "v"(x.v - r), "Yk"(normal));
    return {y};
  }
#endif
  using U = Raw<u32, N>;
  const F t = at_most(x.v, 128), rounded = t + kRounder;
  const U y = bits_as<U>(near_one(t - (rounded - kRounder))) + (bits_as<U>(rounded) << 23);
  return {x.v >= -126 ? bits_as<F>(y) : at_least(x.v, 0)};
}

//: reduced_log finished_log
// Returns q, where log(x) = e * log(2) + q, for a positive and finite x.
template <class F>
INLINE F reduced_log(F x, F& e) {
  constexpr int N = sizeof(F) / 4;
  constexpr i32 root_of_half = 0x3f3504f3;
  const auto tiny = x < 0x1p-126F;
  const auto bits = bits_as<Raw<i32, N>>(tiny ? x * 0x1p23F : x) - root_of_half;
  e = convert<f32>(Vec<i32, N>{bits >> 23}).v;
  e = tiny ? e - 23 : e;
  const F f = bits_as<F>((bits & 0x7fffff) + root_of_half) - 1;
  return mad(f * f,
             polynomial(f, -0.076219074F, 0.12908173F, -0.13244839F, 0.14181265F, -0.16608757F, 0.20001999F, -0.250016F,
                        0.33333325F, -0.49999988F),
             f);
}
// A logarithm of any x, from the result y that holds for positive and finite ones.
template <class F>
INLINE F finished_log(F x, F y) {
  y = x < __builtin_inff() ? y : x;
  y = x == 0 ? fill<F>(-__builtin_inff()) : y;
  return x < 0 ? fill<F>(__builtin_nanf("")) : y;
}

//: log
LIBRARY(log, u10, kNoLimit)
template <int N>
INLINE Vec<f32, N> log(Vec<f32, N> x) {
  using F = Raw<f32, N>;
  F e;
  const F q = reduced_log(x.v, e);
  return {finished_log(x.v, mad(e, fill<F>(0.693359375F), mad(e, fill<F>(-2.12194440e-4F), q)))};
}

//: log2
LIBRARY(log2, u10, kNoLimit)
template <int N>
INLINE Vec<f32, N> log2(Vec<f32, N> x) {
  using F = Raw<f32, N>;
  F e;
  const F q = reduced_log(x.v, e);
  return {finished_log(x.v, mad(q, fill<F>(0.44269504F), q) + e)};
}

//: log1p
LIBRARY(log1p, u10, kNoLimit)
template <int N>
INLINE Vec<f32, N> log1p(Vec<f32, N> x) {
  using F = Raw<f32, N>;
  const F sum = x.v + 1;
  F e;
  const F q = reduced_log(sum, e) + (x.v - (sum - 1)) / sum;  // Makes up for the rounding of the sum.
  const F y = mad(e, fill<F>(0.693359375F), mad(e, fill<F>(-2.12194440e-4F), q));
  return {sum == 1 ? x.v : finished_log(sum, y)};
}

//: tanh
LIBRARY(tanh, u10, kNoLimit)
template <int N>
INLINE Vec<f32, N> tanh(Vec<f32, N> x) {
  using F = Raw<f32, N>;
  const F a = clamped(abs(x).v, 0, 10), s = a * a;
  const F near = mad(a * s, polynomial(s, -0.005716203F, 0.020649709F, -0.053743172F, 0.13331486F, -0.33333284F), a);
  F n;
  const F q = reduced_expm1(a + a, n);
  return copysign(Vec<f32, N>{a < 0.625F ? near : 1 - 2 / (scaled(q + 1, n) + 1)}, x);
}

//: fast_tanh
// Lambert's continued fraction, cut after seven terms.
template <int N>
INLINE Vec<f32, N> fast_tanh(Vec<f32, N> x) {
  const auto t = clamped(x.v, -5, 5), s = t * t;
  const auto above = polynomial(s, 1.0F, 378.0F, 17325.0F, 135135.0F);
  const auto below = polynomial(s, 28.0F, 3150.0F, 62370.0F, 135135.0F);
  return {clamped(t * (above / below), -1, 1)};
}

//: erf
LIBRARY(erf, u10, kNoLimit)
template <int N>
INLINE Vec<f32, N> erf(Vec<f32, N> x) {
  using F = Raw<f32, N>;
  const F a = clamped(abs(x).v, 0, 4);
  const F near = mad(
      a, polynomial(a * a, -0.0006006129F, 0.0049967514F, -0.026769469F, 0.112819076F, -0.37612504F, 0.12837915F), a);
  const F log2_of_rest = polynomial(a - 0.875F, 0.00041760475F, -0.0034334238F, 0.01683369F, -0.06797212F, -1.1923655F,
                                    -3.506073F, -2.2113981F);
  return copysign(Vec<f32, N>{a < 0.875F ? near : 1 - fast_exp2(Vec<f32, N>{log2_of_rest}).v}, x);
}

//: sin cos
LIBRARY(sin, u10, kSmallAngle<T>)
LIBRARY(cos, u10, kSmallAngle<T>)
// sin(x + QUARTERS * pi / 2). The angle is reduced in f64, which is exact enough below 2^20.
template <int QUARTERS, int N>
INLINE Vec<f32, N> turned_sine(Vec<f32, N> x) {
  using F = Raw<f32, N>;
  const auto wide = convert<f64>(x).v, turns = (wide * 0.6366197723675814 + 0x1.8p52) - 0x1.8p52;
  const F r = convert<f32>(Vec<f64, N>{(wide - turns * 0x1.921fb544p0) - turns * 0x1.0b4611a626331p-34}).v, s = r * r;
  const auto quarter = bits_as<Raw<i32, N>>(convert<f32>(Vec<f64, N>{turns}).v + kRounder) + QUARTERS;
  const F sine = s == 0 ? r : mad(r * s, polynomial(s, -0.00019506023F, 0.008332098F, -0.16666654F), r);
  const F cosine = polynomial(s, 2.4428646e-05F, -0.0013887291F, 0.041666646F, -0.5F, 1.0F);
  const F y = (quarter & 1) != 0 ? cosine : sine;
  Vec<f32, N> result = {(quarter & 2) != 0 ? -y : y};
  const Vec<bool, N> large = truth<N>(abs(x).v > 0x1p20F);
  if (__builtin_expect(any_lane(large.v), 0)) {
    result = where(large, QUARTERS ? cos<f32, N>(x) : sin<f32, N>(x), result);
  }
  return result;
}
template <int N>
INLINE Vec<f32, N> sin(Vec<f32, N> x) {
  return turned_sine<0>(x);
}
template <int N>
INLINE Vec<f32, N> cos(Vec<f32, N> x) {
  return turned_sine<1>(x);
}
