// Matmuls of many tokens. A tile in shared memory has rows of 128 bytes, whose 16-byte pieces are swizzled by the row's
// number. A row runs along the depth or, if the tile lies ACROSS, along 64 tokens or features, in blocks of 64 rows.

//: place_of_tile
struct TilePlace {
  idx tokens;
  idx features;
};

// Tiles that run at the same time fill a band of token tiles, so that the cache holds most of what they read.
template <int BAND>
INLINE TilePlace place_of_tile(idx tile, idx token_tiles, idx feature_tiles) {
  const idx first = tile / (BAND * feature_tiles) * BAND, within = tile % (BAND * feature_tiles);
  const idx height = least(token_tiles - first, BAND);
  return {first + within % height, within / height};
}

//: Ring
// A thread's place among the stages, which loaders fill and multipliers empty in the same order.
template <int STAGES, int STAGE_BYTES>
struct Ring {
  u8* memory;
  u64* barriers;
  int stage = 0;
  u32 parity = 0;

  INLINE u8* tiles() const { return memory + stage * STAGE_BYTES; }
  INLINE u64* full() const { return barriers + stage; }
  INLINE u64* empty() const { return barriers + STAGES + stage; }
  INLINE void wait_until_full() const { barrier_wait(full(), parity); }
  INLINE void wait_until_empty() const { barrier_wait(empty(), parity ^ 1); }
  INLINE void advance() {
    parity ^= stage == STAGES - 1;
    stage = stage == STAGES - 1 ? 0 : stage + 1;
  }
};

//: release_stage
// The warp has read the stage whose barrier this is.
INLINE void release_stage(u64* empty) {
  if (thread_index() % 32 == 0) barrier_arrive(empty);
}

//: release_shared_stage
// The same where every block of the cluster loads into it.
template <int CLUSTER>
INLINE void release_shared_stage(u64* empty) {
  if (thread_index() % 32 < CLUSTER) barrier_arrive_in(empty, thread_index() % 32);
}

//: piece_in_tile
// Where the 16 bytes lie that start at this row and this byte of the depth.
template <bool ACROSS>
INLINE int piece_in_tile(int row, int byte) {
  if constexpr (ACROSS) return row / 64 * 8192 + byte * 64 + (row / 8 % 8 ^ byte / 2 % 8) * 16;
  return row * 128 + (byte / 16 ^ row % 8) * 16;
}

//: copy_piece
// Of which so many elements exist, if any.
template <class T>
INLINE void copy_piece(u8* to, const T* from, idx count) {
  copy_async(to, from, u32(least(greatest(count, 0), idx(16 / sizeof(T))) * sizeof(T)));
}

//: write_piece
template <class T, int N>
INLINE void write_piece(u8* to, const Vec<T, N>& v, idx count) {
  const int bytes = least(count, N) * int(sizeof(T));
  Words<4> words;
  LANES (4)
    words.word[lane] = bytes >= 4 * lane + 4 ? v.cell[lane]
                       : bytes > 4 * lane    ? v.cell[lane] & ((1U << bytes % 4 * 8) - 1)
                                             : 0;
  write_words(to, 0, words);
}

//: descriptor
// For wgmma, of the 32 bytes of depth numbered `step`. Eight rows are 1024 bytes, and a block across is 8192.
template <bool ACROSS>
INLINE u64 descriptor(const u8* tile, int step) {
  const u32 low = (shared_address(tile) & 0x3ffff) / 16 + step * (ACROSS ? 128 : 2) + (ACROSS ? 512 << 16 : 1 << 16);
  return u64(64 | 1 << 30) << 32 | low;
}

//: multiply_stage load_fragment
// 16 rows by the 16 elements of depth numbered `step`, in the order of an mma's first operand.
template <bool ACROSS>
INLINE Words<4> load_fragment(const u8* tile, int row, int step) {
  const int matrix = thread_index() % 32 / 8, line = thread_index() % 8;
  const int byte = 32 * step + matrix / 2 * 16 + (ACROSS ? 2 * line : 0);
  return load_matrices<ACROSS>(tile + piece_in_tile<ACROSS>(row + matrix % 2 * 8 + (ACROSS ? 0 : line), byte));
}

// With mma.sync. The warp has 32 tokens from `token` on, and half of each product's WIDTH features from `feature` on.
template <bool BRAIN, bool TOKENS_ACROSS, bool WEIGHTS_ACROSS, int WIDTH, int COUNT>
INLINE void multiply_stage(f32 (&sums)[2][COUNT], const u8* tokens, const u8* weights, int token, int feature) {
  STEPS (4) {
    const Words<4> a[] = {load_fragment<TOKENS_ACROSS>(tokens, token, step),
                          load_fragment<TOKENS_ACROSS>(tokens, token + 16, step)};
    LANES (COUNT / 8) {
      const int first = 8 * lane;
      const Words<4> both =
          load_fragment<WEIGHTS_ACROSS>(weights, 32 * lane / WIDTH * WIDTH + feature + 16 * lane % (WIDTH / 2), step);
      LANES (4) {
        const u32 b[] = {both.word[lane % 2], both.word[2 + lane % 2]};
        f32* const own = sums[lane / 2] + first + lane % 2 * 4;
        mma<BRAIN>(own, own + 2, a[lane / 2].word, b);
      }
    }
  }
}

//: value_of_lane
template <class T>
INLINE Vec<T, 2> value_of_lane(const Vec<T, 2>& own, u32 from_lane) {
  return each_word(own, [&](u32 word, int) { return shuffle(word, from_lane); });
}

//: multiply_short_stage
// With mma.sync. Each of the stage's operands has PANELS tiles in a row: of up to 16 TOKENS, and then of WIDTH features
// of each product. The warp has COUNT / 4 times eight of the features, from `feature` on.
template <bool BRAIN, int PANELS, int TOKENS, int WIDTH, int COUNT>
INLINE void multiply_short_stage(f32 (&sums)[COUNT], const u8* stage, int feature) {
  const int own = thread_index() % 32;
  const auto matrices = [&](int row, int byte) {
    return load_matrices<false>(stage + piece_in_tile<false>(row, byte));
  };
  STEPS (2 * PANELS) {
    const int panel = step / 2, byte = step % 2 * 64, token = panel * TOKENS + own % TOKENS;
    const Words<4> a[] = {matrices(token, byte + own / 16 * 16), matrices(token, byte + own / 16 * 16 + 32)};
    LANES (COUNT / 4) {
      const int at = feature + 8 * lane + own % 8;
      const Words<4> b =
          matrices(PANELS * TOKENS + (at / WIDTH * PANELS + panel) * WIDTH + at % WIDTH, byte + own / 8 * 16);
      mma<BRAIN>(sums + 4 * lane, sums + 4 * lane + 2, a[0].word, b.word);
      mma<BRAIN>(sums + 4 * lane, sums + 4 * lane + 2, a[1].word, b.word + 2);
    }
  }
}

//: deposit_fragment
// Writes a thread's sums of the 16 tokens from `first` on into a table with PITCH words for each token.
template <int PITCH, int COUNT>
INLINE void deposit_fragment(f32* table, const f32 (&sums)[COUNT], int first, int tokens) {
  STEPS (2) {
    const int token = first + 8 * step + thread_index() % 32 / 4;
    if (token >= tokens) continue;
    LANES (COUNT / 4) {
      const f32* const two = sums + 4 * lane + 2 * step;
      write_words(table, 4 * (token * PITCH + 8 * lane + thread_index() % 4 * 2),
                  Words<2>{{bits_of(two[0]), bits_of(two[1])}});
    }
  }
}
