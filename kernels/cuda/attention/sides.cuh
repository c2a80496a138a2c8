// Side products that follow the distance. A warp multiplies its own lines by those of all the diagonals that it
// crosses, and shuffles each result to the thread that has its score.

//: side_of_held
// Row r and line c of the tile meet diagonal c - r + 15.
template <int COUNT>
INLINE void side_of_held(f32 (&side)[COUNT], const f32 (&band)[COUNT + 8]) {
  const int pair = thread_index() % 4, shift = 7 - thread_index() % 32 / 4;
  UNROLL(2)
  for (int odd = 0; odd < 2; ++odd) {
    const int source = thread_index() % 32 - pair + (pair + (odd + shift) / 2) % 4;
    const bool gives_odd = (odd + shift) % 2, gives_next = 2 * pair + gives_odd < shift;
    STEPS (2) {
      f32 given[COUNT / 4 + 1];
      LANES (COUNT / 4 + 1) {
        const int own = 4 * (lane + 1 - step) + 2 * step;
        given[lane] = gives_odd ? band[own + 1] : band[own];
      }
      LANES (COUNT / 4)
        side[4 * lane + 2 * step + odd] =
            f32_from(shuffle(f32_bits(gives_next ? given[lane + 1] : given[lane]), source));
    }
  }
}

//: side_of_streamed
// Row r and line c meet diagonal r - c + 16 * RUNS - 1. So each run of 16 lines meets two runs of diagonals, and the
// band has those as its rows.
template <int RUNS>
INLINE void side_of_streamed(f32 (&side)[8 * RUNS], const f32 (&band)[RUNS][2][8]) {
  const int quad = thread_index() % 32 / 4, pair = thread_index() % 4;
  STEPS (RUNS) {
    LANES (8) {
      const int eighth = lane / 4, odd = lane % 2, shift = 7 - 2 * pair - odd, group = lane / 2 % 2 - eighth + 1;
      const auto in_group = [&](int number) { return band[step][number / 2][4 * eighth + number % 2 * 2 + odd]; };
      const f32 given = quad < shift ? in_group(group + 1) : in_group(group);
      side[8 * step + lane] = f32_from(shuffle(f32_bits(given), (quad + shift) % 8 * 4 + pair));
    }
  }
}

//: multiply_band
// That band in 16 bits. Reading shared memory is most of its cost, so each fragment is read once.
template <bool BRAIN, int WIDTH, int RUNS, int DIAGONALS>
INLINE void multiply_band(f32 (&band)[RUNS][2][8], CircularLines<DIAGONALS> diagonals, const u8* lines) {
  LANES (16 * RUNS) band[lane / 16][lane / 8 % 2][lane % 8] = 0;
  STEPS ((WIDTH + 15) / 16) {
    Words<4> later = fragment_of<false>(diagonals, 16 * RUNS, step);
    UNROLL(4)
    for (int run = 0; run < RUNS; ++run) {
      const Words<4> runs[] = {fragment_of<false>(diagonals, 16 * (RUNS - 1 - run), step), later};
      const Words<4> both = fragment_of<true, 16 * RUNS>(lines, 16 * run, step);
      LANES (4) {
        f32* const sums = band[run][lane / 2] + lane % 2 * 4;
        mma<BRAIN>(sums, sums + 2, runs[lane / 2].word, both.word + lane % 2 * 2);
      }
      later = runs[0];
    }
  }
}
