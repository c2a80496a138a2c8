// How the backward passes of attention add their scores' amounts to memory.

//: add_amount
// A hidden score's amount is zero, and its place may lie anywhere.
INLINE void add_amount(f32* sums, idx place, f32 amount) {
  if (amount != 0) accumulate(sums + place, amount);
}
// In fixed point. No carry reaches the two lowest bits, which note infinities of either sign.
INLINE void add_amount(i64* sums, idx place, f32 amount) {
  const bool is_finite = fabsf(amount) < f32_from(0x7f800000);
  if (is_finite && amount != 0) accumulate(sums + place, i64(u64(i64(amount)) << 2));
  if (!is_finite) set_bits(sums + place, amount > 0 ? 1 : amount < 0 ? 2 : 3);
}

//: AmountRun
// Adds up a row's amounts for as long as they have one place.
struct AmountRun {
  idx place = 0;
  f32 sum = 0;

  template <class T>
  INLINE void take(T* sums, idx next, f32 amount) {
    add_amount(sums, place, next == place ? 0 : sum);
    sum = next == place ? sum + amount : amount;
    place = next;
  }
};

//: Diagonals
// Adds up the amounts of a warp's 16 rows and 8 * RUNS lines along the diagonals, in a fixed order.
template <int RUNS>
struct Diagonals {
  static constexpr int kInThread = (RUNS + 5) / 4;
  // A thread's second row is eight below its first, and so meets the same diagonals a run later.
  f32 amounts[4 * kInThread][2] = {};

  INLINE void take(int own, f32 amount) { amounts[own / 4 + 1 - own / 2 % 2][own % 2] += amount; }

  // Gives `emit` each diagonal's line less its row, and its sum. Beyond the tile's corners that is zero.
  template <class Emit>
  INLINE void finish(const Emit& emit) const {
    const int me = thread_index() % 32, quad = me / 4, pair = me % 4, lag = quad - 2 * pair;
    // The odd lines go to the row above, whose even lines are on their diagonals.
    f32 sums[4 * kInThread] = {};
    LANES (RUNS + 2) {
      const f32 given = quad > 0 ? amounts[lane][1] : lane > 0 ? amounts[lane - (lane > 0)][1] : 0;
      sums[lane] = amounts[lane][0] + f32_from(shuffle(f32_bits(given), (me + 4) % 32));
    }
    LANES (RUNS + 2) {
      const int run = RUNS + 1 - lane;
      if (lag < 0) sums[run] = run > 0 ? sums[run - (run > 0)] : 0;
    }
    // Four threads now have the same diagonals, and each ends with a quarter of them.
    STEPS (2) {
      const int other = pair ^ (1 << step), partner = (lag + 2 * other + 8) % 8 * 4 + other;
      const bool keeps_odd = pair >> step & 1;
      LANES (kInThread << (1 - step)) {
        const f32 even = sums[2 * lane], odd = sums[2 * lane + 1];
        sums[lane] = (keeps_odd ? odd : even) + f32_from(shuffle(f32_bits(keeps_odd ? even : odd), partner));
      }
    }
    LANES (kInThread) emit(8 * (4 * lane + pair - 1) - (lag + 8) % 8, sums[lane]);
  }
};
