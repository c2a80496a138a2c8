// The orders in which CPU kernels combine the accumulators of kernels/accumulators.h.

//: swapped
// Lane i gets lane i ^ distance.
template <class T, int N>
INLINE Vec<T, N> swapped(Vec<T, N> x, int distance) {
  using S = Signed<sizeof(T)>;
  return shuffled(x, x, lane_numbers<S, N>() ^ S(distance));
}
template <class Accumulator>
INLINE Accumulator swapped(Accumulator a, int distance) {
  if constexpr (requires { a.value; }) a.value = swapped(a.value, distance);
  if constexpr (requires { a.position; }) a.position = swapped(a.position, distance);
  if constexpr (requires { a.mean; }) a.mean = swapped(a.mean, distance);
  if constexpr (requires { a.squares; }) a.squares = swapped(a.squares, distance);
  return a;
}

//: Lanes
// The K * N virtual lanes of a row. They fold by halves, so how they are cut into vectors changes no bit.
template <class Accumulator, int N, int K>
struct Lanes {
  Accumulator part[K];

  INLINE Lanes() {
    LANES (K) part[lane] = Accumulator::start();
  }
  INLINE Accumulator& operator[](idx vector) { return part[u64(vector) % K]; }
  INLINE auto total() {
#pragma GCC unroll 4
    for (int half = K / 2; half > 0; half /= 2) {
      LANES (half) part[lane].merge(part[lane + half]);
    }
    Accumulator all = part[0];
#pragma GCC unroll 4
    for (int half = N / 2; half > 0; half /= 2) all.merge(swapped(all, half));
    return all.lane(0);
  }
};

//: add_lanes
// Adds the first `count` lanes to a one-lane accumulator, in order. They are the columns from `first` on.
template <class Accumulator, class T, int N>
INLINE void add_lanes(Accumulator& total, Vec<T, N> x, idx first, idx count) {
  for (int lane = 0; lane < count; ++lane) total.add(pick(x, lane), literal<i64>(first + lane));
}

//: scan_lanes
// The same, and returns the result after each lane.
template <class Accumulator, class T, int N>
INLINE auto scan_lanes(Accumulator& total, Vec<T, N> x, idx first, idx count) {
  auto results = splat<N>(total.result());
  LANES (N) {
    if (lane >= count) break;
    total.add(pick(x, lane), literal<i64>(first + lane));
    set(results, lane, get(total.result(), 0));
  }
  return results;
}

//: Pairwise
// Combines the results of chunks as a balanced tree would, so the error grows with the logarithm of their number.
template <class Accumulator>
struct Pairwise {
  Accumulator pending[48];  // One for each bit that is set in `count`.
  int depth = 0;
  u64 count = 0;

  INLINE void push(const Accumulator& chunk) {
    pending[depth++] = chunk;
    for (u64 carries = count++; carries & 1; carries >>= 1) merge_last();
  }
  INLINE Accumulator total() {
    while (depth > 1) merge_last();
    return depth ? pending[0] : Accumulator::start();
  }
  INLINE void merge_last() {
    --depth;
    pending[depth - 1].merge(pending[depth]);
  }
};

//: combined
// The total of `count` results that lie `stride` apart.
template <class Accumulator>
Accumulator combined(const Accumulator* chunks, idx count, idx stride) {
  Pairwise<Accumulator> tree;
  for (idx chunk = 0; chunk < count; ++chunk) tree.push(chunks[chunk * stride]);
  return tree.total();
}
