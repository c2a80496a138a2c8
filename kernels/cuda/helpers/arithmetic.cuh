// The functions of ir/ops.h. In each macro, `formula` gives one cell of the result from the cells x and y.
// clang-format off

//: UNARY
#define UNARY(name, formula)                                                   \
  template <class T, int N> INLINE Vec<T, N> name(Vec<T, N> a) {               \
    LANES(a.kCells) { const auto x = a.cell[lane]; a.cell[lane] = formula; }   \
    return a;                                                                  \
  }

//: BINARY
#define BINARY(name, Result, formula)                                                        \
  template <class T, int N> INLINE Vec<Result, N> name(Vec<T, N> a, Vec<T, N> b) {           \
    Vec<Result, N> r;                                                                        \
    LANES(N) { const T x = a.cell[lane], y = b.cell[lane]; r.cell[lane] = formula; }         \
    return r;                                                                                \
  }

//: ARITHMETIC
// 16-bit floats go two at a time where the hardware can, and through f32 where it cannot.
#define ARITHMETIC(name, pair_function, formula)                                                      \
  template <class T, int N> INLINE Vec<T, N> name(Vec<T, N> a, Vec<T, N> b) {                         \
    if constexpr (!kPacked<T>) {                                                                      \
      LANES(N) { const T x = a.cell[lane], y = b.cell[lane]; a.cell[lane] = formula; }                \
    } else if constexpr (kHasPairs) {                                                                 \
      LANES(a.kCells) a.cell[lane] = pair_function<kSame<T, bf16>>(a.cell[lane], b.cell[lane]);       \
    } else {                                                                                          \
      a = cast<T>(name(cast<f32>(a), cast<f32>(b)));                                                  \
    }                                                                                                 \
    return a;                                                                                         \
  }

//: Wrapping wrapped
// Signed integers must not overflow, so they wrap as unsigned ones.
template <class T> using Wrapping = typename Either<kFloat<T>, T, Bits<T>>::Type;
// ptxas 13.0 takes PTX's neg.s16 and abs.s16 never to overflow, and the optimiser makes those of other arithmetic too.
template <class T> INLINE T wrapped(Wrapping<T> x) {
  if constexpr (kSame<T, i16>) return signed_low_half(x);
  else return T(x);
}

//: add
ARITHMETIC(add, add_pair, wrapped<T>(Wrapping<T>(x) + Wrapping<T>(y)))
//: sub
ARITHMETIC(sub, sub_pair, wrapped<T>(Wrapping<T>(x) - Wrapping<T>(y)))
//: mul
ARITHMETIC(mul, mul_pair, wrapped<T>(Wrapping<T>(x) * Wrapping<T>(y)))
//: minimum
template <class T> INLINE T smaller(T x, T y) { return x != x || x < y ? x : y; }
INLINE f32 smaller(f32 x, f32 y) { return minimum_f32(x, y); }
INLINE f64 smaller(f64 x, f64 y) { return x != x || y != y ? x + y : ::fmin(x, y); }
ARITHMETIC(minimum, minimum_pair, smaller(x, y))
//: maximum
template <class T> INLINE T larger(T x, T y) { return x != x || x > y ? x : y; }
INLINE f32 larger(f32 x, f32 y) { return maximum_f32(x, y); }
INLINE f64 larger(f64 x, f64 y) { return x != x || y != y ? x + y : ::fmax(x, y); }
ARITHMETIC(maximum, maximum_pair, larger(x, y))

//: neg negated
template <class T, class Cell> INLINE Cell negated(Cell x) {
  if constexpr (kPacked<T>) return x ^ 0x80008000U;
  else if constexpr (kFloat<T>) return -x;
  else return wrapped<T>(0 - Bits<T>(x));
}
UNARY(neg, negated<T>(x))

//: abs
template <class T, class Cell> INLINE Cell unsigned_size(Cell x) {
  if constexpr (kPacked<T>) return x & 0x7fff7fffU;
  else if constexpr (kFloat<T>) return sizeof(T) == 4 ? T(::fabsf(x)) : T(::fabs(f64(x)));
  else return x > 0 ? x : negated<T>(x);
}
UNARY(abs, unsigned_size<T>(x))

//: divide
template <class T> INLINE T divided(T x, T y) {
  if constexpr (kFloat<T>) return x / y;
  else return y == 0 || i64(y) == -1 ? negated<T>(x) : T(x / y);
}
BINARY(divide, T, divided(x, y))

//: divide_by
// One reciprocal serves the vector. With a correctly rounded reciprocal, one correction makes a quotient correctly
// rounded too (Markstein), provided that nothing overflows or underflows on the way. Underflow spoils only quotients below
// 2^-50, so it need not be looked for if they are to be QUANTISED.
template <bool QUANTISED, class T, int N> INLINE Vec<T, N> divide_by(Vec<T, N> a, Vec<T, 1> divisor) {
  if constexpr (kSame<T, f32>) {
    const f32 y = divisor.cell[0], reciprocal = 1 / y;
    f32 squares = 0;
    u32 smallest = ~0U;  // Twice the bits, less one: zero counts as large.
    LANES(N) {
      squares = ::fmaf(a.cell[lane], a.cell[lane], squares);
      const u32 size = f32_bits(a.cell[lane]) * 2 - 1;
      smallest = size < smallest ? size : smallest;
    }
    if (y > 0x1p-50F && y < 0x1p50F && squares < 0x1p120F && (QUANTISED || smallest > f32_bits(0x1p-60F) * 2)) {
      LANES(N) {
        const f32 estimate = a.cell[lane] * reciprocal;
        a.cell[lane] = ::fmaf(-::fmaf(estimate, y, -a.cell[lane]), reciprocal, estimate);
      }
      return a;
    }
  }
  return divide(a, splat<N>(divisor));
}

//: rem
template <class T> INLINE T left_over(T x, T y) {
  if constexpr (kFloat<T>) return sizeof(T) == 4 ? T(::fmodf(x, y)) : T(::fmod(f64(x), f64(y)));
  else return y == 0 || i64(y) == -1 ? T(0) : T(x % y);
}
BINARY(rem, T, left_over(x, y))

//: fma
template <class T, int N> INLINE Vec<T, N> fma(Vec<T, N> a, Vec<T, N> b, Vec<T, N> c) {
  LANES(N) {
    const T x = a.cell[lane], y = b.cell[lane], z = c.cell[lane];
    if constexpr (kFloat<T>) a.cell[lane] = sizeof(T) == 4 ? T(::fmaf(x, y, z)) : T(::fma(f64(x), f64(y), f64(z)));
    else a.cell[lane] = wrapped<T>(Bits<T>(x) * Bits<T>(y) + Bits<T>(z));
  }
  return a;
}

//: where
template <class T, int N> INLINE Vec<T, N> where(Vec<bool, N> condition, Vec<T, N> a, Vec<T, N> b) {
  LANES(N) set(a, lane, with_bits<T>(condition.cell[lane] ? bits_of(get(a, lane)) : bits_of(get(b, lane))));
  return a;
}

//: eq
BINARY(eq, bool, x == y)
//: ne
BINARY(ne, bool, x != y)
//: lt
BINARY(lt, bool, x < y)
//: le
BINARY(le, bool, x <= y)
//: bit_and
BINARY(bit_and, T, T(x & y))
//: bit_or
BINARY(bit_or, T, T(x | y))
//: bit_xor
BINARY(bit_xor, T, T(x ^ y))
//: bit_not
UNARY(bit_not, (kSame<T, bool> ? T(!x) : T(~Bits<T>(x))))
//: shift_left
BINARY(shift_left, T, T(Bits<T>(x) << (y & (8 * sizeof(Bits<T>) - 1))))
//: shift_right
BINARY(shift_right, T, T(x >> (y & (8 * sizeof(Bits<T>) - 1))))
//: rsqrt
UNARY(rsqrt, inverse_root(x))
//: fast_exp2
UNARY(fast_exp2, rough_exp2(x))
//: fast_reciprocal
UNARY(fast_reciprocal, rough_reciprocal(x))
//: fast_tanh
UNARY(fast_tanh, rough_tanh(x))
//: round_even
UNARY(round_even, sizeof(T) == 4 ? T(::rintf(x)) : T(::rint(f64(x))))

//: LIBM_UNARY
#define LIBM_UNARY(name) UNARY(name, sizeof(T) == 4 ? T(::name##f(x)) : T(::name(f64(x))))
//: LIBM_BINARY
#define LIBM_BINARY(name) BINARY(name, T, sizeof(T) == 4 ? T(::name##f(x, y)) : T(::name(f64(x), f64(y))))
//: floor
LIBM_UNARY(floor)
//: ceil
LIBM_UNARY(ceil)
//: trunc
LIBM_UNARY(trunc)
//: sqrt
LIBM_UNARY(sqrt)
//: exp
LIBM_UNARY(exp)
//: exp2
LIBM_UNARY(exp2)
//: expm1
LIBM_UNARY(expm1)
//: log
LIBM_UNARY(log)
//: log2
LIBM_UNARY(log2)
//: log10
LIBM_UNARY(log10)
//: log1p
LIBM_UNARY(log1p)
//: sin
LIBM_UNARY(sin)
//: cos
LIBM_UNARY(cos)
//: tan
LIBM_UNARY(tan)
//: asin
LIBM_UNARY(asin)
//: acos
LIBM_UNARY(acos)
//: atan
LIBM_UNARY(atan)
//: sinh
LIBM_UNARY(sinh)
//: cosh
LIBM_UNARY(cosh)
//: tanh
LIBM_UNARY(tanh)
//: asinh
LIBM_UNARY(asinh)
//: acosh
LIBM_UNARY(acosh)
//: atanh
LIBM_UNARY(atanh)
//: erf
LIBM_UNARY(erf)
//: erfc
LIBM_UNARY(erfc)
//: lgamma
LIBM_UNARY(lgamma)
//: copysign
LIBM_BINARY(copysign)
//: nextafter
LIBM_BINARY(nextafter)
//: hypot
LIBM_BINARY(hypot)
//: pow
LIBM_BINARY(pow)
//: atan2
LIBM_BINARY(atan2)
