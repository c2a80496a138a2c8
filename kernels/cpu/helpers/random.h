// Philox for several counters at once.

//: random_run
// The 64-bit products of the lanes' low halves.
template <class W>
INLINE W times(W a, u32 b) {
#ifdef __AVX2__
  if constexpr (kFillsRegister<u64, sizeof(W) / 8>) {
    asm("vpmuludq %1, %0, %0" : "+" VECTOR_REGISTER(a) : VECTOR_REGISTER(fill<W>(u64(b))));
    return a;
  }
#endif
  return (a & 0xffffffff) * b;
}
template <int N>
INLINE Vec<f32, N> random_run(i64 seed, u32 draw, idx position) {
  constexpr int counters = (N + 3) / 4;
  using W = Raw<u64, counters>;
  Vec<u64, counters> steps = {};
  LANES (counters) set(steps, lane, lane);
  // Only the low half of each lane counts.
  W a = steps.v + u64(position) / 4, b = a >> 32, c = fill<W>(u64(draw)), d = {};
  LANES (10) {
    const W first = times(a, 0xD2511F53U), second = times(c, 0xCD9E8D57U);
    a = (second >> 32) ^ b ^ u64(u32(seed) + lane * 0x9E3779B9U);
    c = (first >> 32) ^ d ^ u64(u32(u64(seed) >> 32) + lane * 0xBB67AE85U);
    b = second;
    d = first;
  }
  const Vec<u64, counters> front = {(a & 0xffffffff) | (b << 32)}, back = {(c & 0xffffffff) | (d << 32)};
  Vec<u64, 2 * counters> pairs = {};
  LANES (2 * counters) set(pairs, lane, get(lane % 2 ? back : front, lane / 2));
  Raw<u32, N> words;
  __builtin_memcpy(&words, &pairs.v, sizeof(words));
  return {convert<f32>(Vec<i32, N>{bits_as<Raw<i32, N>>(words >> 8)}).v * 0x1p-24F};
}
