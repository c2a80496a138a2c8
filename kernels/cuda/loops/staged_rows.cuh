// Neighbouring rows of odd length, on their way through shared memory. Their copy there starts at the same place in a
// block of 16 bytes as they do, so whole blocks move. Each of `threads` threads, numbered `me`, takes up to TURNS.

//: place_to_stage
template <class T>
INLINE T* place_to_stage(u64* memory, const T* rows) {
  return scratch<T>(memory) + misalignment(rows) / sizeof(T);
}

//: stage_in
template <int TURNS, class T>
INLINE void stage_in(T* staged, const T* rows, int count, int me, int threads) {
#ifdef EXACT_READS
  for (int element = me; element < count; element += threads) staged[element] = rows[element];
#else
  const int first = 16 * me - misalignment(rows), end = count * int(sizeof(T));
  Words<4> blocks[TURNS];
  STEPS (TURNS)
    if (first + 16 * threads * step < end) blocks[step] = read_block(rows, first + 16 * threads * step);
  STEPS (TURNS)
    if (first + 16 * threads * step < end) write_words(staged, first + 16 * threads * step, blocks[step]);
#endif
}

//: stage_out
// The blocks at the two ends also hold other rows, so those go by elements.
template <int TURNS, class T>
INLINE void stage_out(T* rows, const T* staged, int count, int me, int threads) {
  constexpr int kInBlock = 16 / sizeof(T);
  const int head = least((16 - misalignment(rows)) % 16 / int(sizeof(T)), count);
  const int tail = count - (count - head) % kInBlock;
  STEPS (TURNS) {
    const int first = head + kInBlock * (threads * step + me);
    if (first < tail) write_words(rows + first, 0, read_words<4>(staged + first, 0));
  }
  UNROLL(1)
  for (int spot = me; spot < head + count - tail; spot += threads) {
    const int element = spot < head ? spot : tail + spot - head;
    rows[element] = staged[element];
  }
}

//: load_staged
template <int N, class T>
INLINE Vec<T, N> load_staged(const T* staged) {
  if constexpr (sizeof(T) == 2) {
    const int skew = misalignment(staged) % 4;
    u32 words[N / 2 + 1];
    LANES (N / 2 + 1) words[lane] = read_words<1>(staged, 4 * lane - skew).word[0];
    LANES (N / 2) words[lane] = funnel_right(words[lane], words[lane + 1], 8 * skew);
    return from_words<T, N>(words);
  } else {
    Vec<T, N> v;
    LANES (N) set(v, lane, staged[lane]);
    return v;
  }
}
