// The two products of attention in F32, for the tiles and the sums of tiled.cuh.

//: multiply_f32_lines
// With no tensor cores. One long chain would be less exact than the library's trees, so after each eight
// products a sum passes on all that it can, and keeps what rounding leaves.
template <int ROWS, int KEYS, int WIDTH, int COUNT, class Lines>
INLINE void multiply_f32_lines(f32 (&scores)[COUNT], const u8* rows, Lines keys) {
  f32 rests[COUNT] = {};
  LANES (COUNT) scores[lane] = 0;
  const int quad = thread_index() % 32 / 4, pair = thread_index() % 4 * 2;
  UNROLL(1)
  for (int piece = 0; piece < WIDTH / 4; ++piece) {
    const auto piece_of = [&](const u8* tile, int lines, int line) {
      return from_words<f32, 4>(
          read_words<4>(tile, piece / 8 * lines * 128 + piece_in_tile<false>(line, piece % 8 * 16)).word);
    };
    const Vec<f32, 4> own[] = {piece_of(rows, ROWS, quad), piece_of(rows, ROWS, quad + 8)};
    STEPS (COUNT / 2) {
      const Vec<f32, 4> key = piece_of(line_at(keys, step / 2 * 8), KEYS, pair + step % 2);
      LANES (8) {
        f32& rest = rests[step / 2 * 4 + lane / 4 * 2 + step % 2];
        rest = fmaf(own[lane / 4].cell[lane % 4], key.cell[lane % 4], rest);
      }
    }
    if (piece % 2 == 0) continue;
    LANES (COUNT) {
      const f32 total = scores[lane] + rests[lane];
      // An infinite total leaves NaN, which this drops.
      rests[lane] = fmaxf(rests[lane] - (total - scores[lane]), -0x1p127F);
      scores[lane] = total;
    }
  }
}

//: add_f32_lines
// The four threads that share rows hand their weights round in turn. A tile's products are added up before they join
// the sums, for 32 columns at a time.
template <int KEYS, int COUNT, int WEIGHTS>
INLINE void add_f32_lines(f32 (&sums)[COUNT], const f32 (&weights)[WEIGHTS], const u8* values) {
  const int pair = thread_index() % 4 * 2;
  UNROLL(8)
  for (int panel = 0; panel < (COUNT + 15) / 16; ++panel) {
    f32 parts[16] = {};
    UNROLL(1)
    for (int owner = 0; owner < 4; ++owner) {
      STEPS (WEIGHTS / 2) {
        f32 both[2];
        LANES (2)
          both[lane] =
              f32_from(shuffle(f32_bits(weights[step / 2 * 4 + 2 * lane + step % 2]), thread_index() / 4 * 4 + owner));
        LANES (4) {
          if (16 * panel + 4 * lane >= COUNT) continue;
          const int byte = 4 * (lane * 8 + pair), line = step / 2 * 8 + 2 * owner + step % 2;
          const Words<2> value =
              read_words<2>(values, panel * KEYS * 128 + piece_in_tile<false>(line, byte) + byte % 16);
          UNROLL(4)
          for (int own = 0; own < 4; ++own)
            parts[4 * lane + own] = fmaf(both[own / 2], f32_from(value.word[own % 2]), parts[4 * lane + own]);
        }
      }
    }
    LANES (16)
      if (16 * panel + lane < COUNT) sums[16 * panel + lane] += parts[lane];
  }
}

//: Halved add_product with_rest
// Floats as two numbers of TF32 each, whose sum has all but their last bit.
template <int N>
struct Halved {
  u32 high[N];
  u32 low[N];

  // The tensor cores cut the low bits off, so adding half of the last place rounds.
  INLINE Halved(const u32 (&words)[N]) {
    LANES (N) {
      const f32 x = f32_from(words[lane]);
      high[lane] = (fabsf(x) < 0x1.ffcp127F ? words[lane] + 0x1000 : words[lane]) & 0xffffe000;
      low[lane] = f32_bits(x - f32_from(high[lane])) + 0x1000;
    }
  }
};

// Three products of 16 by 8 by 8 make one of floats. The large one is added outside the tensor cores, which truncate.
INLINE void add_product(f32* sums, f32* rests, const Halved<4>& a, const Halved<2>& b) {
  f32 large[4] = {};
  mma_tf32(large, large + 2, a.high, b.high);
  mma_tf32(rests, rests + 2, a.low, b.high);
  mma_tf32(rests, rests + 2, a.high, b.low);
  LANES (4) sums[lane] += large[lane];
}

// Beside an infinite sum the rest may be NaN, or infinite with the other sign.
INLINE f32 with_rest(f32 sum, f32 rest) { return fabsf(rest) < 0x1p127F ? sum + rest : sum; }

//: multiply_halved_lines
template <int ROWS, int KEYS, int WIDTH, int COUNT, class Lines>
INLINE void multiply_halved_lines(f32 (&scores)[COUNT], const u8* rows, Lines keys) {
  f32 rests[COUNT] = {};
  LANES (COUNT) scores[lane] = 0;
  UNROLL(1)
  for (int step = 0; step < WIDTH / 8; ++step) {
    const Halved<4> a(load_fragment<false>(rows + step / 4 * ROWS * 128, 0, step % 4).word);
    LANES (COUNT / 8) {
      const Words<4> both = fragment_of<false, KEYS>(keys, 16 * lane, step);
      const u32 first[] = {both.word[0], both.word[2]}, second[] = {both.word[1], both.word[3]};
      add_product(scores + 8 * lane, rests + 8 * lane, a, first);
      add_product(scores + 8 * lane + 4, rests + 8 * lane + 4, a, second);
    }
  }
  LANES (COUNT) scores[lane] = with_rest(scores[lane], rests[lane]);
}

//: add_halved_lines
// A tile's products are added up before they join the sums, for 32 columns at a time. A thread's two neighbouring keys
// take the two places that it has along the instruction's depth.
template <int KEYS, int COUNT, int WEIGHTS>
INLINE void add_halved_lines(f32 (&sums)[COUNT], const f32 (&weights)[WEIGHTS], const u8* values) {
  const int quad = thread_index() % 32 / 4, pair = thread_index() % 4 * 2;
  UNROLL(8)
  for (int panel = 0; panel < (COUNT + 15) / 16; ++panel) {
    f32 parts[16] = {}, rests[16] = {};
    STEPS (WEIGHTS / 4) {
      u32 own[4];
      LANES (4) own[lane] = f32_bits(weights[4 * step + lane % 2 * 2 + lane / 2]);
      const Halved<4> a(own);
      LANES (4) {
        if (16 * panel + 4 * lane >= COUNT) continue;
        const auto value_of = [&](int line) {
          const int byte = 4 * (8 * lane + quad);
          return read_words<1>(values, panel * KEYS * 128 + piece_in_tile<false>(line, byte) + byte % 16).word[0];
        };
        const u32 both[] = {value_of(8 * step + pair), value_of(8 * step + pair + 1)};
        add_product(parts + 4 * lane, rests + 4 * lane, a, both);
      }
    }
    LANES (16)
      if (16 * panel + lane < COUNT) sums[16 * panel + lane] += with_rest(parts[lane], rests[lane]);
  }
}
