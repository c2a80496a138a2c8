// Attention. A tile's scores are a row of vectors for each query, and become the factors of the next product in place.

//: kMinusInfinity
constexpr f32 kMinusInfinity = -__builtin_inff();

//: hidden_from
template <int N>
INLINE Vec<f32, N> hidden_from(Vec<f32, N> scores, idx count, f32 fill = kMinusInfinity) {
  return where(nonnegative_ramp<N, -1>(count - 1), scores, splat<N>(literal(fill)));
}

//: sum_of_lanes
template <int N>
INLINE Vec<f32, 1> sum_of_lanes(Vec<f32, N> x) {
#pragma GCC unroll 4
  for (int half = N / 2; half > 0; half /= 2) x.v += swapped(x, half).v;
  return pick(x, 0);
}

//: RunningSoftmax
// A row's softmax so far. A tile whose keys are all hidden changes no bit of it. If the scores are SCALED, `scale` and
// the peak are in base 2. Otherwise the peak is as the scores are, which might overflow there.
template <bool SCALED, int N>
struct RunningSoftmax {
  using F = Raw<f32, N>;
  Vec<f32, N> totals;
  f32 peak;

  static INLINE RunningSoftmax start() { return {Vec<f32, N>{}, kMinusInfinity}; }

  // Turns a tile's scores into weights, and brings the sums to the same peak.
  template <int KEYS, int WIDTH>
  INLINE void weigh(Vec<f32, N> (&scores)[KEYS], Vec<f32, N> (&sums)[WIDTH], f32 scale) {
    // A NaN may get lost here, but not among the weights.
    const auto larger = [](F a, F b) { return a > b ? a : b; };
    Vec<f32, N> most = scores[0];
    LANES (KEYS - 1) most.v = larger(most.v, scores[lane + 1].v);
#pragma GCC unroll 4
    for (int half = N / 2; half > 0; half /= 2) most.v = larger(most.v, swapped(most, half).v);
    if (const f32 found = SCALED ? get(most, 0) * scale : get(most, 0); found > peak) {
      const F factor = fast_exp2(splat<N>(literal(SCALED ? peak - found : (peak - found) * scale))).v;
      totals.v *= factor;
      LANES (WIDTH) sums[lane].v *= factor;
      peak = found;
    }
    // With every key hidden so far, the peak itself would give NaN.
    const F shift = fill<F>(peak == kMinusInfinity ? 0.0F : peak);
    F total = {};
    LANES (KEYS) {
      // The product is rounded as the peak was. Otherwise a huge one would leave enough over to overflow.
      const F x = scores[lane].v;
      scores[lane] = fast_exp2(Vec<f32, N>{SCALED ? x * scale - shift : (x - shift) * scale});
      total += scores[lane].v;
    }
    totals.v += total;
  }
};

//: normalised
template <int N>
INLINE Vec<f32, N> normalised(Vec<f32, N> sums, Vec<f32, 1> total) {
  return {total.v == 0 ? Raw<f32, N>{} : sums.v / total.v};
}

//: weights_again
template <int N>
INLINE Vec<f32, N> weights_again(Vec<f32, N> scores, f32 peak, f32 scale, f32 log_total) {
  return fast_exp2(Vec<f32, N>{(scores.v - peak) * scale - log_total});
}

//: shift_rows
// Of the two tiles side by side, the last row starts at its first number, and each earlier one a number later.
template <int N, int KEYS>
INLINE void shift_rows(Vec<f32, N> (*to)[KEYS], Vec<f32, N> (*left)[KEYS], Vec<f32, N> (*right)[KEYS], idx rows) {
  for (idx row = 0; row < rows; ++row) {
    Vec<f32, N> both[2 * KEYS];
    LANES (KEYS) both[lane] = left[row][lane], both[KEYS + lane] = right[row][lane];
    LANES (KEYS) to[row][lane] = load<N, 4>((const f32*)both + rows - 1 - row + lane * N);
  }
}

//: shift_columns
// The last column starts at the band's first row, and each earlier one a row later. Each step does one bit of that.
template <int N, int KEYS>
INLINE void shift_columns(Vec<f32, N> (*to)[KEYS], Vec<f32, N> (*band)[KEYS], idx rows) {
  Raw<i32, N> lag;
  LANES (N) lag[lane] = N - 1 - lane;
  for (int vector = 0; vector < KEYS; ++vector) {
    Vec<f32, N>(*const own)[KEYS] = band + (KEYS - 1 - vector) * N;
    for (int bit = N / 2; bit > 0; bit /= 2) {
      for (idx row = 0; row < rows + bit - 1; ++row)
        (bit > 1 ? own : to)[row][vector].v = (lag & bit) != 0 ? own[row + bit][vector].v : own[row][vector].v;
    }
  }
}

//: as_rows as_panel
// The first's lanes and then the second's, as bf16.
template <int N>
INLINE Vec<f32, N> rounded_together(Vec<f32, N> first, Vec<f32, N> second) {
  Vec<f32, N> both;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both.v) : "v"(first.v), "v"(second.v));
  return both;
}

// As rows whose depth is the keys. They stay as far apart as they were.
template <int IN_WORD, int N, int KEYS>
INLINE const u32* as_rows(Vec<f32, N> (*tile)[KEYS], idx rows) {
  if constexpr (IN_WORD == 2) {
    for (idx row = 0; row < rows; ++row) {
      LANES (KEYS / 2) tile[row][lane] = rounded_together(tile[row][2 * lane], tile[row][2 * lane + 1]);
    }
  }
  return (const u32*)tile;
}

// As a panel whose depth is the rows.
template <int IN_WORD, int N, int KEYS>
INLINE const u32* as_panel(Vec<f32, N> (*tile)[KEYS], idx rows) {
  if constexpr (IN_WORD == 2) {
    constexpr Raw<u16, 2 * N> pairs = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                                       8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    for (idx row = 0; row < rows; row += 2) {
      LANES (KEYS) {
        const auto both = rounded_together(tile[row][lane], row + 1 < rows ? tile[row + 1][lane] : Vec<f32, N>{});
        asm("vpermw %1, %2, %0" : "=v"(tile[row / 2][lane].v) : "v"(both.v), "v"(pairs));
      }
    }
  }
  return (const u32*)tile;
}
