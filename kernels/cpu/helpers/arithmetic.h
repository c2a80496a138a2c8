// The operations of ir/ops.h whose results are exact or correctly rounded.

//: BINARY
// Defines a function of two vectors by an expression in the raw vectors a and b.
#define BINARY(name, expression)                        \
  template <class T, int N>                             \
  INLINE Vec<T, N> name(Vec<T, N> x, Vec<T, N> y) {     \
    if constexpr (kSame<T, bf16>) {                     \
      return rounded_to_bf16(name(widen(x), widen(y))); \
    } else if constexpr (kIsNarrow<T>) {                \
      return narrow(name(widen(x), widen(y)), T{});     \
    } else {                                            \
      const auto a = x.v, b = y.v;                      \
      return {typename Vec<T, N>::Bits(expression)};    \
    }                                                   \
  }

//: add
BINARY(add, a + b)
//: sub
BINARY(sub, a - b)
//: mul
BINARY(mul, a* b)
//: minimum
BINARY(minimum, b != b ? b : (b < a ? b : a))
//: maximum
BINARY(maximum, b != b ? b : (a < b ? b : a))
//: bit_and
BINARY(bit_and, a& b)
//: bit_or
BINARY(bit_or, a | b)
//: bit_xor
BINARY(bit_xor, a ^ b)
//: shift_left
BINARY(shift_left, a << (b & T(8 * sizeof(T) - 1)))
//: shift_right
BINARY(shift_right, a >> (b & T(8 * sizeof(T) - 1)))

//: bit_not
template <class T, int N>
INLINE Vec<T, N> bit_not(Vec<T, N> x) {
  return {typename Vec<T, N>::Bits(~x.v)};
}

//: neg
template <class T, int N>
INLINE Vec<T, N> neg(Vec<T, N> x) {
  if constexpr (kIsNarrow<T>) {
    return narrow(neg(widen(x)), T{});
  } else {
    return {Raw<T, N>(-x.v)};
  }
}

//: copysign
template <class T, int N>
INLINE Vec<T, N> copysign(Vec<T, N> x, Vec<T, N> sign) {
  using U = Unsigned<sizeof(T)>;
  constexpr U magnitude = U(-1) >> 1;
  return {bits_as<Raw<T, N>>((bits_as<Raw<U, N>>(x.v) & magnitude) | (bits_as<Raw<U, N>>(sign.v) & ~magnitude))};
}

//: abs
template <class T, int N>
INLINE Vec<T, N> abs(Vec<T, N> x) {
  if constexpr (kIsNarrow<T>) {
    return narrow(abs(widen(x)), T{});
  } else if constexpr (kIsReal<T>) {
    return copysign(x, Vec<T, N>{});
  } else {
    return {Raw<T, N>(x.v < 0 ? -x.v : x.v)};
  }
}

//: eq ne
template <class T, int N>
INLINE Vec<bool, N> eq(Vec<T, N> x, Vec<T, N> y) {
  return truth<N>(x.v == y.v);
}
template <class T, int N>
INLINE Vec<bool, N> ne(Vec<T, N> x, Vec<T, N> y) {
  return truth<N>(x.v != y.v);
}

//: lt le
// True is held as -1, so bools compare the other way round.
template <class T, int N>
INLINE Vec<bool, N> lt(Vec<T, N> x, Vec<T, N> y) {
  return truth<N>(kSame<T, bool> ? x.v > y.v : x.v < y.v);
}
template <class T, int N>
INLINE Vec<bool, N> le(Vec<T, N> x, Vec<T, N> y) {
  return truth<N>(kSame<T, bool> ? x.v >= y.v : x.v <= y.v);
}

//: where
template <class T, int N>
INLINE Vec<T, N> where(Vec<bool, N> condition, Vec<T, N> x, Vec<T, N> y) {
  return {convert<Signed<sizeof(Lane<T>)>>(Vec<i32, N>{condition.v}).v != 0 ? x.v : y.v};
}

//: divide
template <class T, int N>
INLINE Vec<T, N> divide(Vec<T, N> x, Vec<T, N> y) {
  if constexpr (kIsReal<T>) {
    return {x.v / y.v};
  } else {
    Vec<T, N> result = {};
    LANES (N) {
      const T a = get(x, lane), b = get(y, lane);
      set(result, lane, T(b == 0 ? 0 : b == -1 ? -a : a / b));
    }
    return result;
  }
}

//: divide_by
template <bool QUANTISED, class T, int N>
INLINE Vec<T, N> divide_by(Vec<T, N> x, Vec<T, 1> divisor) {
  return {x.v / divisor.v};
}

//: rem
template <class T, int N>
INLINE Vec<T, N> rem(Vec<T, N> x, Vec<T, N> y) {
  Vec<T, N> result = {};
  LANES (N) {
    const T a = get(x, lane), b = get(y, lane);
    if constexpr (kIsReal<T>) {
      set(result, lane, kSame<T, f32> ? __builtin_fmodf(a, b) : __builtin_fmod(a, b));
    } else {
      set(result, lane, T(b == 0 || b == -1 ? 0 : a % b));
    }
  }
  return result;
}

//: kFillsRegister
template <class T, int N>
constexpr bool kFillsRegister = N * sizeof(T) >= 16 && N * sizeof(T) <= VECTOR_BYTES;

//: fma
template <class T, int N>
INLINE Vec<T, N> fma(Vec<T, N> a, Vec<T, N> b, Vec<T, N> c) {
  constexpr bool single = kSame<T, f32>;
#if __has_builtin(__builtin_elementwise_fma)
  return {__builtin_elementwise_fma(a.v, b.v, c.v)};
#else
#ifdef __FMA__
  if constexpr (single && N == 4) return {__builtin_ia32_vfmaddps(a.v, b.v, c.v)};
  if constexpr (single && N == 8) return {__builtin_ia32_vfmaddps256(a.v, b.v, c.v)};
  if constexpr (!single && N == 4) return {__builtin_ia32_vfmaddpd256(a.v, b.v, c.v)};
#endif
#ifdef __AVX512F__
  if constexpr (single && N == 16) return {__builtin_ia32_vfmaddps512_mask(a.v, b.v, c.v, 0xffff, 4)};
  if constexpr (!single && N == 8) return {__builtin_ia32_vfmaddpd512_mask(a.v, b.v, c.v, 0xff, 4)};
#endif
  LANES (N) {
    const T x = get(a, lane), y = get(b, lane), z = get(c, lane);
    set(c, lane, single ? __builtin_fmaf(x, y, z) : __builtin_fma(x, y, z));
  }
  return c;
#endif
}

//: sqrt
template <class T, int N>
INLINE Vec<T, N> sqrt(Vec<T, N> x) {
#ifdef __AVX__
  if constexpr (kFillsRegister<T, N>) {
    if constexpr (kSame<T, f32>) asm("vsqrtps %0, %0" : "+" VECTOR_REGISTER(x.v));
    if constexpr (kSame<T, f64>) asm("vsqrtpd %0, %0" : "+" VECTOR_REGISTER(x.v));
    return x;
  }
#endif
  LANES (N) set(x, lane, kSame<T, f32> ? __builtin_sqrtf(get(x, lane)) : __builtin_sqrt(get(x, lane)));
  return x;
}

//: rsqrt fast_reciprocal
// The hardware's estimates differ between vector widths, and its division is nearly as fast as refining them.
template <class T, int N>
INLINE Vec<T, N> fast_reciprocal(Vec<T, N> x) {
  return {T(1) / x.v};
}
template <class T, int N>
INLINE Vec<T, N> rsqrt(Vec<T, N> x) {
  return {T(1) / sqrt(x).v};
}

//: round_even floor ceil trunc
// Adding 2^23 to a smaller f32, or 2^52 to an f64, leaves no room for a fraction.
template <class T, int N>
INLINE Vec<T, N> round_even(Vec<T, N> x) {
  constexpr T whole = kSame<T, f32> ? 0x1p23 : 0x1p52;
  const auto size = abs(x).v;
  return copysign(Vec<T, N>{size < whole ? (size + whole) - whole : size}, x);
}
template <class T, int N>
INLINE Vec<T, N> floor(Vec<T, N> x) {
  const auto nearest = round_even(x).v;
  return {nearest > x.v ? nearest - 1 : nearest};
}
template <class T, int N>
INLINE Vec<T, N> ceil(Vec<T, N> x) {
  return neg(floor(neg(x)));
}
template <class T, int N>
INLINE Vec<T, N> trunc(Vec<T, N> x) {
  return copysign(floor(abs(x)), x);
}
