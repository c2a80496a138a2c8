// Conversions between all the types.

//: widen_small narrow_small
// Floats with E exponent bits and M mantissa bits, in integer arithmetic. Only e4m3 lacks infinities.
template <int E, int M, int N>
INLINE Vec<f32, N> widen_small(Vec<i32, N> x) {
  using I = Raw<i32, N>;
  using F = Raw<f32, N>;
  constexpr i32 bias = (1 << (E - 1)) - 1, magnitudes = (1 << (E + M)) - 1;
  constexpr i32 infinity = E == 4 ? magnitudes - 1 : ((1 << E) - 1) << M;
  const I magnitude = x.v & magnitudes;
  I bits = (magnitude << (23 - M)) + ((127 - bias) << 23);
  const F denormal = convert<f32>(Vec<i32, N>{magnitude}).v * bits_as<f32>((128 - bias - M) << 23);
  bits = magnitude < (1 << M) ? bits_as<I>(denormal) : bits;
  if constexpr (E != 4) bits = magnitude == infinity ? fill<I>(0x7f800000) : bits;
  bits = magnitude > infinity ? bits | 0x7fc00000 : bits;
  return {bits_as<F>(bits | (x.v >> (E + M) << 31))};
}
template <int E, int M, int N>
INLINE Vec<i32, N> narrow_small(Vec<f32, N> x) {
  using I = Raw<i32, N>;
  using F = Raw<f32, N>;
  constexpr i32 bias = (1 << (E - 1)) - 1, magnitudes = (1 << (E + M)) - 1;
  constexpr i32 highest = E == 4 ? magnitudes - 1 : ((1 << E) - 1) << M;
  // Adding this power of two rounds a small number to a multiple of the smallest denormal.
  constexpr i32 aligner = (151 - bias - M) << 23;
  const I magnitude = bits_as<I>(x.v) & 0x7fffffff;
  const I odd = (magnitude >> (23 - M)) & 1;
  I bits = (magnitude - ((127 - bias) << 23) + ((1 << (22 - M)) - 1) + odd) >> (23 - M);
  const I denormal = bits_as<I>(bits_as<F>(magnitude) + bits_as<f32>(aligner)) - aligner;
  bits = magnitude < ((128 - bias) << 23) ? denormal : bits;
  bits = bits > highest ? fill<I>(highest) : bits;
  // A 16-bit NaN keeps its payload, as in the hardware's conversion.
  const I nan = M == 10 ? ((magnitude >> 13) & 0x3ff) | 0x7e00 : fill<I>(magnitudes);
  bits = magnitude > 0x7f800000 ? nan : bits;
  return {bits | ((bits_as<I>(x.v) >> 31) & (magnitudes + 1))};
}

//: widen narrow
// Whether one instruction converts N lanes.
template <int N>
#ifdef __F16C__
constexpr bool kHasHalves = N >= 4 && 4 * N <= VECTOR_BYTES;
#else
constexpr bool kHasHalves = false;
#endif
template <int N>
INLINE Vec<f32, N> widen(Vec<f16, N> x) {
  if constexpr (kHasHalves<N>) {
    Vec<f32, N> wide;
    asm("vcvtph2ps %1, %0" : "=" VECTOR_REGISTER(wide.v) : VECTOR_REGISTER(bits_as<Raw<f64, N / 4>>(x.v)));
    return wide;
  } else {
    return widen_small<5, 10>(convert<i32>(Vec<u16, N>{x.v}));
  }
}
template <int N>
INLINE Vec<f16, N> narrow(Vec<f32, N> x, f16) {
  if constexpr (kHasHalves<N>) {
    Raw<f64, N / 4> bits;
    asm("vcvtps2ph $0, %1, %0" : "=" VECTOR_REGISTER(bits) : VECTOR_REGISTER(x.v));
    return {bits_as<Raw<u16, N>>(bits)};
  } else {
    return {convert<u16>(narrow_small<5, 10>(x)).v};
  }
}

template <int N>
INLINE Vec<f32, N> widen(Vec<bf16, N> x) {
  return {bits_as<Raw<f32, N>>(x.v)};
}
// Keeps a NaN only if its low half is zero, as after arithmetic on bf16 operands.
template <int N>
INLINE Vec<bf16, N> rounded_to_bf16(Vec<f32, N> x) {
  using U = Raw<u32, N>;
  const U bits = bits_as<U>(x.v);
#if VECTOR_BYTES == 64
  if constexpr (N == 16) {
    u16 odd;
    U sum = bits + 0x7fff;
    asm("vptestmd %2, %1, %0" : "=Yk"(odd) : "v"(bits), "v"(fill<U>(0x10000U)));
    asm("vpaddd %2, %1, %0%{%3%}" : "+v"(sum) : "v"(bits), "v"(fill<U>(0x8000U)), "Yk"(odd));
    return {sum & 0xffff0000};
  }
#endif
  return {(bits + 0x7fff + ((bits >> 16) & 1)) & 0xffff0000};
}
template <int N>
INLINE Vec<bf16, N> narrow(Vec<f32, N> x, bf16) {
  return {x.v == x.v ? rounded_to_bf16(x).v : fill<Raw<u32, N>>(0x7fc00000U)};
}

template <int N>
INLINE Vec<f32, N> widen(Vec<e4m3, N> x) {
  return widen_small<4, 3>(convert<i32>(Vec<u8, N>{x.v}));
}
template <int N>
INLINE Vec<e4m3, N> narrow(Vec<f32, N> x, e4m3) {
  return {convert<u8>(narrow_small<4, 3>(x)).v};
}

template <int N>
INLINE Vec<f32, N> widen(Vec<e5m2, N> x) {
  return widen_small<5, 2>(convert<i32>(Vec<u8, N>{x.v}));
}
template <int N>
INLINE Vec<e5m2, N> narrow(Vec<f32, N> x, e5m2) {
  return {convert<u8>(narrow_small<5, 2>(x)).v};
}

//: cast
template <class To, class From, int N>
INLINE Vec<To, N> cast(Vec<From, N> x) {
  if constexpr (kSame<To, From>) {
    return x;
  } else if constexpr (kIsNarrow<From>) {
    return cast<To>(widen(x));
  } else if constexpr (kSame<To, bf16> && sizeof(From) == 1) {
    return {bits_as<Raw<u32, N>>(cast<f32>(x).v)};  // Eight bits need no rounding.
  } else if constexpr (kIsNarrow<To>) {
    return narrow(cast<f32>(x), To{});
  } else if constexpr (kSame<To, bool>) {
    return truth<N>(x.v != 0);
  } else if constexpr (kSame<From, bool>) {
    return convert<To>(Vec<i32, N>{x.v & 1});
  } else if constexpr (kIsReal<From> && sizeof(To) < 4) {
    // As in eager, a float that is too large for a small integer wraps.
    return convert<To>(convert<i32>(x));
  } else {
    return convert<To>(x);
  }
}

//: bitcast
template <class To, class From, int N>
INLINE Vec<To, N> bitcast(Vec<From, N> x) {
  return from_memory<To>(Vec<Unsigned<sizeof(To)>, N>{to_memory(x)});
}
