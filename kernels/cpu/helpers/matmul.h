// The products of a panel of weights with the activations of some tokens. A token's sums get the same operations in
// the same order, whichever tokens are beside it.

//: four_tokens
// Calls work(first, Count<n>) for groups of four tokens, then for single ones.
template <int N>
struct Count {
  static constexpr int value = N;
};
template <class Work>
INLINE void four_tokens(idx tokens, Work work) {
  idx token = 0;
  for (; token + 4 <= tokens; token += 4) work(token, Count<4>{});
  for (; token < tokens; ++token) work(token, Count<1>{});
}

//: multiply_along
// Each of the panel's four features has `depth` vectors of columns, in the order that `x` has them.
template <int N, int DEPTH>
void multiply_along(Vec<f32, N> (*sums)[4], const Vec<f32, N> (&panel)[4][DEPTH], idx depth, const f32* x, idx pitch,
                    idx tokens) {
  four_tokens(tokens, [&](idx token, auto count) {
    constexpr int kSums = 4 * count.value;
    Vec<f32, N> held[kSums];
    LANES (kSums) held[lane] = sums[token + lane / 4][lane % 4];
    for (idx at = 0; at < depth; ++at) {
      LANES (kSums)
        held[lane] = fma(load<N, 4>(x + (token + lane / 4) * pitch + at * N), panel[lane % 4][at], held[lane]);
    }
    LANES (kSums) sums[token + lane / 4][lane % 4] = held[lane];
  });
}

//: lane_totals
template <int N>
INLINE Vec<f32, 4> lane_totals(const Vec<f32, N> (&sums)[4]) {
  Vec<f32, 4> totals = {};
  LANES (4) {
    Vec<f32, N> sum = sums[lane];
#pragma GCC unroll 4
    for (int half = N / 2; half > 0; half /= 2) sum.v += swapped(sum, half).v;
    set(totals, lane, get(sum, 0));
  }
  return totals;
}

//: multiply_across
// Each of the panel's `depth` columns has WIDTH vectors of features.
template <int N, int WIDTH>
void multiply_across(Vec<f32, N> (*sums)[WIDTH], const Vec<f32, N> (*panel)[WIDTH], idx depth, const f32* x, idx pitch,
                     idx tokens) {
  four_tokens(tokens, [&](idx token, auto count) {
    constexpr int kSums = 4 * count.value;
    for (int first = 0; first < WIDTH; first += 4) {
      Vec<f32, N> held[kSums];
      LANES (kSums) held[lane] = sums[token + lane / 4][first + lane % 4];
      for (idx at = 0; at < depth; ++at) {
        LANES (kSums) {
          held[lane] =
              fma(splat<N>(literal(x[(token + lane / 4) * pitch + at])), panel[at][first + lane % 4], held[lane]);
        }
      }
      LANES (kSums) sums[token + lane / 4][first + lane % 4] = held[lane];
    }
  });
}

//: zero_from
// Lanes past the end hold anything, and a NaN would survive the product with zero.
template <int N>
INLINE Vec<f32, N> zero_from(Vec<f32, N> x, idx count) {
  return {lane_numbers<i32, N>() < i32(count) ? x.v : Raw<f32, N>{}};
}
