// Running reductions of N independent lanes, for CUDA and CPU kernels alike.
// add() takes the next element of each lane, and merge() the elements of another accumulator.
// kSymmetric says that a.merge(b) and b.merge(a) give the same bits.

//: Sum
template <class T, int N>
struct Sum {
  static constexpr bool kSymmetric = true;
  Vec<T, N> value;

  static INLINE Sum start() { return {splat<N>(literal<T>(0))}; }
  INLINE void add(Vec<T, N> x, Vec<i64, N>) { value = cupola::add(value, x); }
  INLINE void merge(const Sum& other) { value = cupola::add(value, other.value); }
  INLINE Sum<T, 1> lane(int i) const { return {pick(value, i)}; }
  INLINE Vec<T, N> result() const { return value; }
};

//: Product
template <class T, int N>
struct Product {
  static constexpr bool kSymmetric = true;
  Vec<T, N> value;

  static INLINE Product start() { return {splat<N>(literal<T>(1))}; }
  INLINE void add(Vec<T, N> x, Vec<i64, N>) { value = mul(value, x); }
  INLINE void merge(const Product& other) { value = mul(value, other.value); }
  INLINE Product<T, 1> lane(int i) const { return {pick(value, i)}; }
  INLINE Vec<T, N> result() const { return value; }
};

//: weakest
// The value that loses to every other.
template <class T, bool LARGEST>
INLINE Vec<T, 1> weakest() {
  if constexpr (T(0.5) == T(0)) {
    constexpr T highest = T(~0ULL >> (65 - 8 * sizeof(T)));
    return literal<T>(LARGEST ? -highest - 1 : highest);
  } else {
    return cast<T>(bitcast<f32>(literal<i32>(LARGEST ? -0x800000 : 0x7f800000)));
  }
}

//: Max Min Extreme
template <class T, int N, bool LARGEST>
struct Extreme {
  static constexpr bool kSymmetric = true;
  Vec<T, N> value;

  static INLINE Extreme start() { return {splat<N>(weakest<T, LARGEST>())}; }
  INLINE void add(Vec<T, N> x, Vec<i64, N>) { merge({x}); }
  INLINE void merge(const Extreme& other) {
    value = LARGEST ? maximum(value, other.value) : minimum(value, other.value);
  }
  INLINE Extreme<T, 1, LARGEST> lane(int i) const { return {pick(value, i)}; }
  INLINE Vec<T, N> result() const { return value; }
};
template <class T, int N>
using Max = Extreme<T, N, true>;
template <class T, int N>
using Min = Extreme<T, N, false>;

//: ArgMax ArgMin ArgExtreme
template <class T, int N, bool LARGEST>
struct ArgExtreme {
  static constexpr bool kSymmetric = true;
  Vec<T, N> value;
  Vec<i64, N> position;

  // If no element ever beats the start, all are equal to it, and the first is the answer.
  static INLINE ArgExtreme start() { return {splat<N>(weakest<T, LARGEST>()), splat<N>(literal<i64>(0))}; }
  static INLINE auto beats(Vec<T, N> a, Vec<T, N> b) {
    return bit_and(eq(b, b), bit_not(LARGEST ? le(a, b) : le(b, a)));
  }
  INLINE void add(Vec<T, N> x, Vec<i64, N> at) {
    const auto wins = beats(x, value);
    value = where(wins, x, value);
    position = where(wins, at, position);
  }
  INLINE void merge(const ArgExtreme& other) {
    const auto wins_tie = bit_and(bit_not(beats(value, other.value)), lt(other.position, position));
    const auto wins = bit_or(beats(other.value, value), wins_tie);
    value = where(wins, other.value, value);
    position = where(wins, other.position, position);
  }
  INLINE ArgExtreme<T, 1, LARGEST> lane(int i) const { return {pick(value, i), pick(position, i)}; }
  INLINE Vec<i64, N> result() const { return position; }
};
template <class T, int N>
using ArgMax = ArgExtreme<T, N, true>;
template <class T, int N>
using ArgMin = ArgExtreme<T, N, false>;

//: Deviation
template <class T, int N>
struct Deviation {
  static constexpr bool kSymmetric = false;
  Vec<T, N> mean;
  Vec<T, N> squares;
  Vec<T, 1> count;  // All lanes advance together.

  static INLINE Deviation start() { return {splat<N>(literal<T>(0)), splat<N>(literal<T>(0)), literal<T>(0)}; }
  // A GPU's exact division has a branch, which would keep the next loads from starting.
  static INLINE Vec<T, 1> inverse(Vec<T, 1> x) {
    if constexpr (sizeof(T) == 4) {
      return fast_reciprocal(x);
    } else {
      return divide(literal<T>(1), x);
    }
  }
  INLINE void add(Vec<T, N> x, Vec<i64, N>) {
    count = cupola::add(count, literal<T>(1));
    const auto distance = sub(x, mean);
    mean = fma(distance, splat<N>(inverse(count)), mean);
    squares = fma(distance, sub(x, mean), squares);
  }
  INLINE void merge(const Deviation& other) {
    const auto total = cupola::add(count, other.count);
    // An empty side must change no bit of the other.
    const auto share = get(count, 0) == 0 ? literal<T>(1) : mul(other.count, inverse(total));
    const auto distance = sub(other.mean, mean);
    mean = fma(distance, splat<N>(share), mean);
    squares = fma(mul(distance, splat<N>(mul(count, share))), distance, cupola::add(squares, other.squares));
    count = total;
  }
  INLINE Deviation<T, 1> lane(int i) const { return {pick(mean, i), pick(squares, i), count}; }
  INLINE Vec<T, N> result() const { return squares; }
};
