// Attention. A tile in shared memory is cut into panels of 128 bytes, each laid out as a matmul's tile. A warp has 16
// rows, of which each thread holds two: its sums 4 * n and 4 * n + 1 are of the first, and the next two of the second.

//: TileQueue
// The tiles that a block needs, AHEAD of their use. Each warp finds them for itself, 32 at a time.
// An entry is twice a tile's number, plus one if the mask hides a part of it, or -1 after the last.
template <int AHEAD>
struct TileQueue {
  idx count;
  idx first = -32;
  u32 needed = 0;
  u32 mixed = 0;
  idx entries[AHEAD] = {};

  // Drops the oldest entry, and gives the new one. `look` gives 1 for a tile that is needed, plus 2 if it is mixed.
  template <class Look>
  INLINE idx advance(const Look& look) {
    while (needed == 0 && first + 32 < count) {
      first += 32;
      const idx own = first + idx(thread_index() % 32);
      const u32 state = own < count ? look(own) : 0;
      needed = lanes_where(state & 1);
      mixed = lanes_where(state & 2);
    }
    LANES (AHEAD - 1) entries[lane] = entries[lane + 1];
    entries[AHEAD - 1] = needed == 0 ? -1 : 2 * (first + lowest_bit(needed)) + idx(mixed >> lowest_bit(needed) & 1);
    needed &= needed - 1;
    return entries[AHEAD - 1];
  }
};

//: MappedStages
// Stages that tensor maps fill. The last warp to leave one loads it again, so no warp ever waits for another.
template <int STAGES, int WARPS>
struct MappedStages {
  u64 full[STAGES];
  u32 left[STAGES];

  INLINE void init(u32 arrivals) {
    STEPS (STAGES) barrier_init(full + step, arrivals), left[step] = 0;
  }
  INLINE bool leaves_last(int stage) {
    const u32 before = thread_index() % 32 == 0 ? count_round(left + stage, WARPS - 1) : 0;
    return shuffle(before, 0) == WARPS - 1;
  }
};

//: KeptTiles
// Which tiles' biases a thread has in shared memory. The tiles that have no slot of their own share the last.
template <int SLOTS>
struct KeptTiles {
  u32 filled = 0;

  INLINE int slot_of(idx tile) const { return least(tile, SLOTS - 1); }
  // Whether the slot must be filled, which the caller then does.
  INLINE bool lacks(idx tile) {
    const u32 slot = 1U << slot_of(tile), before = filled;
    filled = tile < SLOTS ? filled | slot : filled & ~slot;
    return (before & filled & slot) == 0;
  }
};

//: each_piece
// Shares out the PIECES of 16 bytes in each of LINES lines. Tensor cores read two at a time, so there may be one more.
template <int LINES, int PIECES, int THREADS, int IN_PANEL, class Fill>
INLINE void each_piece(u8* tile, const Fill& fill) {
  constexpr int kPieces = (PIECES + 1) / 2 * 2, kAtOnce = THREADS / 8;
  const int line = thread_index() / 8, piece = thread_index() % 8;
  u8* const own = tile + piece_in_tile<false>(line, 16 * piece);
  STEPS ((LINES + kAtOnce - 1) / kAtOnce) {
    LANES ((kPieces + 7) / 8) {
      if (kPieces % 8 != 0 && 8 * lane + piece >= kPieces) continue;
      if (LINES % kAtOnce != 0 && step * kAtOnce + line >= LINES) continue;
      fill(own + (lane * IN_PANEL + step * kAtOnce) * 128, step * kAtOnce + line, 8 * lane + piece);
    }
  }
}

//: copy_in_parts
// As copy_async(), from an address of which only PART bytes are a divisor.
template <int PART>
INLINE void copy_in_parts(u8* to, const void* from, int bytes) {
  STEPS (16 / PART) {
    const int left = bytes - PART * step;
    copy_part_async<PART>(to + PART * step, (const u8*)from + PART * step, left < 0 ? 0 : least(left, PART));
  }
}

//: zero_from
template <class T, int N>
INLINE Vec<T, N> zero_from(const Vec<T, N>& v, int count) {
  Vec<T, N> kept = {};
  LANES (N)
    if (lane < count) set(kept, lane, get(v, lane));
  return kept;
}

//: line_at CircularLines
// The lines of a tile from `first` on, which go on at its start.
template <int LINES>
struct CircularLines {
  const u8* tile;
  u32 first;
};

// The line is a multiple of eight.
INLINE const u8* line_at(const u8* lines, int line) { return lines + line * 128; }
template <int LINES>
INLINE const u8* line_at(const CircularLines<LINES>& lines, int line) {
  return lines.tile + (lines.first + line) % LINES * 128;
}

//: own_piece fragment_of
// 16 lines of a tile that has LINES in each panel, as an mma's first operand or as two SECOND ones. An operand's words
// must be neighbours, or each costs a move.
template <bool SECOND>
INLINE u32 own_piece() {
  const int matrix = thread_index() % 32 / 8, down = SECOND ? matrix / 2 : matrix % 2;
  return piece_in_tile<false>(8 * down + thread_index() % 8, 16 * (SECOND ? matrix % 2 : matrix / 2));
}
template <bool SECOND, int LINES>
INLINE Words<4> fragment_of(const u8* lines, int line, int step) {
  return load_matrices<false>(line_at(lines, step / 4 * LINES + line) + (own_piece<SECOND>() ^ step % 4 * 32));
}
template <bool SECOND, int LINES>
INLINE Words<4> fragment_of(const CircularLines<LINES>& lines, int line, int step) {
  const u32 offset = (lines.first + line) % LINES * 128 + own_piece<SECOND>();
  return load_matrices<false>(line_at(lines.tile, step / 4 * LINES) + (offset ^ step % 4 * 32));
}

//: multiply_lines
// With mma.sync. The operands start at the warp's first row and first key.
template <bool BRAIN, int ROWS, int KEYS, int WIDTH, int COUNT, class Lines>
INLINE void multiply_lines(f32 (&scores)[COUNT], const u8* rows, Lines keys) {
  LANES (COUNT) scores[lane] = 0;
  STEPS ((WIDTH + 15) / 16) {
    const Words<4> a = fragment_of<false, ROWS>(rows, 0, step);
    LANES (COUNT / 8) {
      const Words<4> both = fragment_of<true, KEYS>(keys, 16 * lane, step);
      mma<BRAIN>(scores + 8 * lane, scores + 8 * lane + 2, a.word, both.word);
      mma<BRAIN>(scores + 8 * lane + 4, scores + 8 * lane + 6, a.word, both.word + 2);
    }
  }
}

//: add_lines
template <bool BRAIN, int KEYS, int COUNT, int WORDS>
INLINE void add_lines(f32 (&sums)[COUNT], const u32 (&weights)[WORDS], const u8* values) {
  STEPS (WORDS / 4) {
    LANES (COUNT / 8) {
      const Words<4> both =
          load_matrices<true>(line_at(values, lane / 4 * KEYS + 16 * step) + (own_piece<false>() ^ lane % 4 * 32));
      mma<BRAIN>(sums + 8 * lane, sums + 8 * lane + 2, weights + 4 * step, both.word);
      mma<BRAIN>(sums + 8 * lane + 4, sums + 8 * lane + 6, weights + 4 * step, both.word + 2);
    }
  }
}

//: start_adding_lines
// The same with wgmma.
template <bool BRAIN, int KEYS, int COUNT, int WORDS>
INLINE void start_adding_lines(f32 (&sums)[COUNT], u32 (&weights)[WORDS], const u8* values) {
  group_fence(sums, weights);
  STEPS (WORDS / 4) {
    LANES (COUNT / 32) {
      group_mma_from_registers<BRAIN>(sums + 32 * lane, weights + 4 * step,
                                      descriptor<true>(values + lane * KEYS * 128, step));
    }
  }
  group_commit();
}

//: minus_infinity weight_below
INLINE f32 minus_infinity() { return f32_from(0xff800000); }
// What is subtracted from a row's scores. With every key hidden so far, the peak itself would give NaN.
INLINE f32 shift_for(f32 peak) { return peak == minus_infinity() ? 0 : peak; }
// A peak is in base 2 if the scores are SCALED, and otherwise as they are, where that could overflow.
template <bool SCALED>
INLINE f32 weight_below(f32 shift, f32 x) {
  return rough_exp2(SCALED ? x - shift : (x - shift) * 1.44269504F);
}

//: is_huge weight_again
// Rounding so large a peak may leave enough over for a weight to overflow, unless the scores are rounded alike.
INLINE bool is_huge(f32 peak) { return fabsf(peak) >= 0x1p22F; }
// Of a score that is yet to be scaled. Asking whether it is huge is worth the time only in F32.
template <bool PRECISE>
INLINE f32 weight_again(f32 x, f32 scale, f32 log_total) {
  return rough_exp2(PRECISE && !is_huge(log_total) ? fmaf(x, scale, -log_total) : x * scale - log_total);
}

//: Softmax
// The thread's share of the softmax so far. A tile whose keys are all hidden changes no bit of it.
template <bool SCALED, int COUNT>
struct Softmax {
  f32 peaks[2] = {minus_infinity(), minus_infinity()};
  f32 totals[2] = {};
  f32 sums[COUNT] = {};

  // Gives `take` a tile's weights, as two neighbours and the number of their pair, and brings the sums to the same
  // peaks. It is called at once, so that rounded weights free their registers early.
  template <int SCORES, class Take>
  INLINE void weigh(f32 (&scores)[SCORES], f32 scale, const Take& take) {
    f32 shifts[2], factors[2];
    UNROLL(2)
    for (int half = 0; half < 2; ++half) {
      const f32* const own = scores + 2 * half;
      f32 peak = maximum_f32(own[0], own[1]);
      LANES (SCORES / 4 - 1) peak = maximum_f32(peak, maximum_f32(own[4 * lane + 4], own[4 * lane + 5]));
      STEPS (2) peak = maximum_f32(peak, f32_from(shuffle_xor(f32_bits(peak), 1 << step)));
      peak = maximum_f32(peaks[half], SCALED ? peak * scale : peak);
      shifts[half] = shift_for(peak);
      factors[half] = weight_below<SCALED>(shifts[half], peaks[half]);
      peaks[half] = peak;
    }
    if (SCALED && (is_huge(shifts[0]) || is_huge(shifts[1]))) {
      LANES (SCORES) scores[lane] *= scale;
      scale = 1;
    }
    UNROLL(2)
    for (int half = 0; half < 2; ++half) {
      const f32* const own = scores + 2 * half;
      const f32 shift = shifts[half], factor = factors[half];
      const auto weight = [&](f32 x) {
        return SCALED ? rough_exp2(fmaf(x, scale, -shift)) : weight_below<false>(shift, x);
      };
      totals[half] *= factor;
      LANES (SCORES / 4) {
        const f32 first = weight(own[4 * lane]), second = weight(own[4 * lane + 1]);
        totals[half] += first + second;
        take(first, second, 2 * lane + half);
      }
      LANES (COUNT / 2) sums[lane / 2 * 4 + 2 * half + lane % 2] *= factor;
    }
  }

  // As the partial results of the warp's rows, each of which takes WIDTH + 8 numbers.
  template <int WIDTH>
  INLINE void write(f32* partials) const {
    STEPS (2) {
      f32* const row = partials + (thread_index() % 32 / 4 + 8 * step) * (WIDTH + 8);
      LANES (WIDTH / 8) {
        const Vec<f32, 2> pair = {{sums[4 * lane + 2 * step], sums[4 * lane + 2 * step + 1]}};
        store<8>(row + 8 * lane + thread_index() % 4 * 2, pair);
      }
      f32 total = totals[step];
      LANES (2) total += f32_from(shuffle_xor(f32_bits(total), 1 << lane));
      if (thread_index() % 4 == 0) store<8>(row + WIDTH, Vec<f32, 2>{{peaks[step], total}});
    }
  }
};

//: merge_partials
// Eight sums of a row over some of the keys.
struct PartialRow {
  Vec<f32, 8> sums;
  f32 peak;
  f32 total;

  template <int WIDTH>
  INLINE void write(f32* row, int piece) const {
    store<16>(row + 8 * piece, sums);
    if (piece == 0) store<8>(row + WIDTH, Vec<f32, 2>{{peak, total}});
  }

  INLINE Vec<f32, 8> output() const {
    const f32 factor = total == 0 ? 0 : rough_reciprocal(total);
    Vec<f32, 8> v;
    LANES (8) v.cell[lane] = sums.cell[lane] * factor;
    return v;
  }
};

// Adds COUNT partial results, which lie `stride` apart, in order.
template <bool SCALED, int WIDTH, int COUNT>
INLINE PartialRow merge_partials(const f32* row, int stride, int piece) {
  const Vec<f32, 2> first = load<2, 8>(row + WIDTH);
  PartialRow merged = {load<8, 16>(row + 8 * piece), first.cell[0], first.cell[1]};
  UNROLL(16)
  for (int part = 1; part < COUNT; ++part) {
    const Vec<f32, 2> next = load<2, 8>(row + part * stride + WIDTH);
    const Vec<f32, 8> sums = load<8, 16>(row + part * stride + 8 * piece);
    const f32 peak = maximum_f32(merged.peak, next.cell[0]), shift = shift_for(peak);
    const f32 before = weight_below<SCALED>(shift, merged.peak), now = weight_below<SCALED>(shift, next.cell[0]);
    LANES (8) merged.sums.cell[lane] = fmaf(sums.cell[lane], now, merged.sums.cell[lane] * before);
    merged.total = fmaf(next.cell[1], now, merged.total * before);
    merged.peak = peak;
  }
  return merged;
}
