// Index arithmetic and random numbers, for CUDA and CPU kernels alike.

//: quotient modulo
// Unsigned division is the cheaper one. A divisor is 0 only for an empty tensor, where the result is not used.
INLINE idx quotient(idx a, idx b) {
  if constexpr (sizeof(idx) == 4) return u32(a) / u32(b ? b : 1);
  return u64(a) / u64(b ? b : 1);
}
INLINE idx modulo(idx a, idx b) {
  if constexpr (sizeof(idx) == 4) return u32(a) % u32(b ? b : 1);
  return u64(a) % u64(b ? b : 1);
}
INLINE idx quotient(idx a, idx, u64 word) { return (u32(u64(u32(a)) * u32(word) >> 32) + u32(a)) >> u32(word >> 32); }
INLINE idx modulo(idx a, idx b, u64 word) { return a - quotient(a, b, word) * b; }

//: floor_div floor_mod
INLINE idx floor_div(idx a, idx b) { return b == 0 ? 0 : a / b - (a % b != 0 && (a < 0) != (b < 0)); }
INLINE idx floor_mod(idx a, idx b) { return a - floor_div(a, b) * b; }

//: least greatest
INLINE idx least(idx a, idx b) { return a < b ? a : b; }
INLINE idx greatest(idx a, idx b) { return a < b ? b : a; }

//: philox uniform_from
struct RandomWords {
  u32 word[4];
};
// Philox4x32-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3".
INLINE RandomWords philox(u64 seed, u32 draw, u64 counter) {
  u32 a = u32(counter), b = u32(counter >> 32), c = draw, d = 0;
  LANES (10) {
    const u64 first = u64(a) * 0xD2511F53U, second = u64(c) * 0xCD9E8D57U;
    a = u32(second >> 32) ^ b ^ (u32(seed) + lane * 0x9E3779B9U);
    c = u32(first >> 32) ^ d ^ (u32(seed >> 32) + lane * 0xBB67AE85U);
    b = u32(second);
    d = u32(first);
  }
  return {{a, b, c, d}};
}
INLINE f32 uniform_from(u32 word) { return f32(word >> 8) * 0x1p-24F; }

//: random_one
INLINE f32 random_one(i64 seed, u32 draw, idx position) {
  const RandomWords r = philox(seed, draw, u64(position) / 4);
  const u32 even = position & 2 ? r.word[2] : r.word[0], odd = position & 2 ? r.word[3] : r.word[1];
  return uniform_from(position & 1 ? odd : even);
}
