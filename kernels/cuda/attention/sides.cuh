// Side products that follow the distance. A warp multiplies its own lines by those of all the diagonals that it
// crosses, and shuffles each result to the thread that has its score. `multiply` is as multiply_lines().

//: side_of_held
// Row r and line c of the tile meet diagonal c - r + 15.
template <int COUNT, class Multiply>
INLINE void side_of_held(f32 (&side)[COUNT], const u8* rows, const u8* diagonals, const Multiply& multiply) {
  f32 band[COUNT + 8];
  multiply(band, rows, diagonals);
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
        side[4 * lane + 2 * step + odd] = f32_from(shuffle(f32_bits(gives_next ? given[lane + 1] : given[lane]), source));
    }
  }
}

//: side_of_streamed
// Row r and line c meet diagonal r - c + 2 * COUNT - 1. So each 16 lines meet two runs of 16 diagonals.
template <int COUNT, class Multiply>
INLINE void side_of_streamed(f32 (&side)[COUNT], const u8* lines, const u8* diagonals, const Multiply& multiply) {
  const int quad = thread_index() % 32 / 4, pair = thread_index() % 4;
  STEPS (COUNT / 8) {
    f32 band[2][8];
    LANES (2) multiply(band[lane], diagonals + (COUNT / 8 - 1 - step + lane) * 16 * 128, lines + step * 16 * 128);
    LANES (8) {
      const int run = lane / 4, odd = lane % 2, shift = 7 - 2 * pair - odd, group = lane / 2 % 2 - run + 1;
      const auto in_group = [&](int number) { return band[number / 2][4 * run + number % 2 * 2 + odd]; };
      const f32 given = quad < shift ? in_group(group + 1) : in_group(group);
      side[8 * step + lane] = f32_from(shuffle(f32_bits(given), (quad + shift) % 8 * 4 + pair));
    }
  }
}
