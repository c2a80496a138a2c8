// Merging accumulators across threads. Lanes always merge with their neighbours first, then pairs with pairs, so the
// tree is the same whether a thread, a warp, a block or several blocks do the merging.

//: add_each
template <class A, class T, int N>
INLINE void add_each(A& fold, const Vec<T, N>& v, idx column, int count = N) {
  LANES (N)
    if (lane < count) fold.add(pick(v, lane), literal<i64>(column + lane));
}

//: add_to_position
// Only a vector's best element is compared with the best so far.
template <bool LARGEST, int N>
INLINE void add_to_position(ArgExtreme<f32, 1, LARGEST>& fold, const Vec<f32, N>& v, idx column, int count = N) {
  Extreme<f32, 1, LARGEST> best = {pick(v, 0)};
  add_each(best, v, column, count);
  const f32 value = get(best.value, 0);
  int first = N - 1;
  LANES (N - 1) first = v.cell[N - 2 - lane] == value ? N - 2 - lane : first;
  if (value != value)
    LANES (N - 1) first = v.cell[N - 2 - lane] != v.cell[N - 2 - lane] ? N - 2 - lane : first;
  fold.add(best.value, literal<i64>(column + first));
}

//: add_halves
// For a vector of 16-bit floats, which can be compared in pairs before they are widened.
template <bool LARGEST, class T, int N>
INLINE void add_halves(Extreme<f32, 1, LARGEST>& fold, const Vec<T, N>& v, idx column, int count = N) {
  if (count < N) return add_each(fold, cast<f32>(v), column, count);
  Vec<T, 2> best = {v.cell[0]};
  STEPS (N / 2 - 1) {
    const Vec<T, 2> next = {v.cell[step + 1]};
    best = LARGEST ? maximum(best, next) : minimum(best, next);
  }
  add_each(fold, cast<f32>(best), column);
}

//: ExpSum
// The total is of exp(x - peak), and is scaled down whenever the peak rises. A finite start keeps -infinity from NaN.
template <class T, int N>
struct ExpSum {
  static constexpr bool kSymmetric = true;
  Vec<T, N> peak;
  Vec<T, N> total;

  static INLINE ExpSum start() { return {splat<N>(literal<T>(-0x1.fffffep127F)), splat<N>(literal<T>(0))}; }
  INLINE Vec<T, N> weight(Vec<T, N> x) const { return fast_exp2(mul(sub(x, peak), splat<N>(literal<T>(1.442695F)))); }
  INLINE void raise_peak(Vec<T, N> x) {
    const Vec<T, N> old = peak;
    peak = maximum(peak, x);
    total = mul(total, weight(old));
  }
  INLINE void add_below_peak(Vec<T, N> x) { total = cupola::add(total, weight(x)); }
  INLINE void add(Vec<T, N> x, Vec<i64, N>) {
    raise_peak(x);
    add_below_peak(x);
  }
  INLINE void merge(const ExpSum& other) {
    raise_peak(other.peak);
    total = cupola::add(total, mul(other.total, weight(other.peak)));
  }
  INLINE ExpSum<T, 1> lane(int i) const { return {pick(peak, i), pick(total, i)}; }
  INLINE Vec<T, N> result() const { return total; }
};
// Along a row, the peak rises once for each vector.
template <int N>
INLINE void add_with_peak(ExpSum<f32, 1>& fold, const Vec<f32, N>& v, Max<f32, 1> peak, int count) {
  fold.raise_peak(peak.result());
  LANES (N)
    if (lane < count) fold.add_below_peak(pick(v, lane));
}
template <int N>
INLINE void add_each(ExpSum<f32, 1>& fold, const Vec<f32, N>& v, idx column, int count = N) {
  Max<f32, 1> peak = {fold.peak};
  add_each(peak, v, column, count);
  add_with_peak(fold, v, peak, count);
}
template <class T, int N>
INLINE void add_halves(ExpSum<f32, 1>& fold, const Vec<T, N>& v, idx column, int count = N) {
  Max<f32, 1> peak = {fold.peak};
  add_halves(peak, v, column, count);
  add_with_peak(fold, cast<f32>(v), peak, count);
}

//: each_word
// The accumulator whose words are `change(word, number)` of this one's.
template <class A, class Change>
INLINE A each_word(A fold, Change change) {
  u32 words[sizeof(A) / 4];
  memcpy(words, &fold, sizeof(A));
  LANES (int(sizeof(A) / 4)) words[lane] = change(words[lane], lane);
  memcpy(&fold, words, sizeof(A));
  return fold;
}

//: fold_warp
// Every thread gets the total of the COUNT neighbours that it is among.
template <int COUNT, int DISTANCE = 1, class A>
INLINE A fold_warp(A fold) {
  if constexpr (DISTANCE < COUNT) {
    const A other = each_word(fold, [](u32 word, int) { return shuffle_xor(word, DISTANCE); });
    const bool second = !A::kSymmetric && (thread_index() & DISTANCE) != 0;
    A first = second ? other : fold;
    first.merge(second ? fold : other);
    return fold_warp<COUNT, 2 * DISTANCE>(first);
  } else {
    return fold;
  }
}

//: rank_of
// An integer that is ordered as the float is, with NaN above all. Its low bits turn back in the same way.
INLINE i32 ordered(i32 bits) { return bits ^ (bits >> 31 & 0x7fffffff); }
INLINE i32 rank_of(f32 x) { return x != x ? 0x7fffffff : ordered(f32_bits(x)); }

//: fold_peaks
// As fold_warp(), in one instruction for a whole warp.
template <int COUNT>
INLINE Max<f32, 1> fold_peaks(Max<f32, 1> fold) {
  if constexpr (COUNT < 32) return fold_warp<COUNT>(fold);
  return {literal(f32_from(ordered(largest_in_warp(rank_of(get(fold.value, 0))))))};
}

//: fold_positions
// The same in two. Both zeros have one rank.
template <int COUNT, bool LARGEST>
INLINE ArgExtreme<f32, 1, LARGEST> fold_positions(ArgExtreme<f32, 1, LARGEST> fold) {
  if constexpr (COUNT < 32 || sizeof(idx) > 4) return fold_warp<COUNT>(fold);
  const f32 sign = LARGEST ? 1 : -1;
  const i32 own = rank_of(fmaf(get(fold.value, 0), sign, 0.F)), best = largest_in_warp(own);
  const i32 first = -largest_in_warp(own == best ? -i32(get(fold.position, 0)) : -0x7fffffff);
  return {literal(f32_from(ordered(best)) * sign), literal<i64>(first)};
}

//: fold_exponentials
// Each total is scaled once, to the peak of all. These are not fold_warp()'s bits, so it is only for a row's own lanes.
template <int COUNT>
INLINE ExpSum<f32, 1> fold_exponentials(ExpSum<f32, 1> fold) {
  fold.raise_peak(fold_peaks<COUNT>({fold.peak}).value);
  return {fold.peak, fold_warp<COUNT>(Sum<f32, 1>{fold.total}).value};
}

//: share_of fold_run
template <int COUNT, class A>
INLINE A fold_run(const A* partials) {
  if constexpr (COUNT == 1) {
    return partials[0];
  } else {
    A first = fold_run<COUNT / 2>(partials);
    first.merge(fold_run<COUNT / 2>(partials + COUNT / 2));
    return first;
  }
}
// This thread's part of COUNT partial results that THREADS threads are about to merge.
template <int COUNT, int THREADS, class A>
INLINE A share_of(const A* partials) {
  const u32 thread = thread_index() % THREADS;
  if constexpr (COUNT < THREADS) {
    return thread < COUNT ? partials[thread] : A::start();
  } else {
    return fold_run<COUNT / THREADS>(partials + thread * (COUNT / THREADS));
  }
}

//: post_to_cluster
// Puts the warp's result at `slot` in the shared memory of every block.
template <int BLOCKS, class A>
INLINE void post_to_cluster(A* slot, const A& fold) {
  const u32 rank = thread_index() % 32;
  if (rank >= BLOCKS) return;
  each_word(fold, [&](u32 word, int number) {
    write_remote(slot, number, rank, word);
    return word;
  });
}

//: fold_strided
// The total of COUNT accumulators that lie `stride` apart, of which only the first `count` exist.
template <int COUNT, class A>
INLINE A fold_strided(const A* partials, idx stride, idx count) {
  if constexpr (COUNT == 1) {
    return count > 0 ? partials[0] : A::start();
  } else if constexpr (COUNT <= 16) {
    A first = fold_strided<COUNT / 2>(partials, stride, count);
    first.merge(fold_strided<COUNT / 2>(partials + COUNT / 2 * stride, stride, count - COUNT / 2));
    return first;
  } else {
    A total = A::start();
    UNROLL(1)
    for (idx first = 0; first < COUNT && first < count; first += COUNT / 2) {
      total.merge(fold_strided<COUNT / 2>(partials + first * stride, stride, count - first));
    }
    return total;
  }
}

//: Sheet
// A block's threads, ACROSS wide and DEPTH deep. Each has an accumulator of N lanes, which is merged in depth.
template <int ACROSS, int DEPTH, int N>
struct Sheet {
  static constexpr u32 kResults = ACROSS * N;
  static constexpr u32 kPitch = kResults + (N == 1 && DEPTH > 32);  // Against conflicts among the banks.
  static constexpr u32 kSharing = DEPTH < N ? 1 : DEPTH < 32 * N ? DEPTH / N : 32;  // The threads for each result.

  // The result whose total this thread gets, and whether it is the one to store that.
  static INLINE u32 result(int step = 0) { return (step * ACROSS * DEPTH + thread_index()) / kSharing; }
  static INLINE bool leads(int step = 0) { return thread_index() % kSharing == 0 && result(step) < kResults; }

  template <class A>
  static INLINE auto lay_out(const A& fold, u64* exchange) {
    const auto all = scratch<decltype(fold.lane(0))>(exchange);
    sync_block();
    LANES (N) all[thread_index() / ACROSS * kPitch + thread_index() % ACROSS * N + lane] = fold.lane(lane);
    sync_block();
    return all;
  }
  template <class A>
  static INLINE A total(const A* all, int step = 0) {
    constexpr int kEach = DEPTH / kSharing;
    const A* mine = all + thread_index() % kSharing * kEach * kPitch + result(step) % kResults;
    return fold_warp<kSharing>(fold_strided<kEach>(mine, kPitch, kEach));
  }
  // Stores the first `count` totals.
  template <class A>
  static INLINE void save(const A* all, A* totals, idx count) {
    STEPS (DEPTH < N ? N / DEPTH : 1) {
      const A one = total(all, step);
      if (leads(step) && idx(result(step)) < count) totals[result(step)] = one;
    }
  }
};

//: scan_tile
// The inclusive scan of the vectors of COUNT neighbouring threads, after `carry`, which then takes in their total.
template <int COUNT, class A, class T, int N>
INLINE Vec<T, N> scan_tile(Vec<T, N> v, A& carry, A* partials) {
  constexpr u32 kInWarp = COUNT < 32 ? COUNT : 32;
  const u32 me = thread_index() % 32, place = me % kInWarp;
  const auto from = [](const A& fold, u32 lane) {
    return each_word(fold, [=](u32 word, int) { return shuffle(word, lane); });
  };
  A through = A::start();
  LANES (N) {
    through.add(pick(v, lane), {});
    set(v, lane, get(through.result(), 0));
  }
  A before = carry;
  if constexpr (COUNT > 1) {
    STEPS (5) {
      if (1U << step >= kInWarp) continue;
      const A earlier = from(through, place >= 1U << step ? me - (1 << step) : me);
      if (place >= 1U << step) through.merge(earlier);
    }
    const A previous = from(through, place > 0 ? me - 1 : me);
    if constexpr (COUNT > 32) {
      if (me == 31) partials[thread_index() / 32] = through;
      sync_block();
      A warps_before = through = A::start();
      STEPS (COUNT / 32) {
        if (u32(step) == thread_index() / 32) warps_before = through;
        through.merge(partials[step]);
      }
      before.merge(warps_before);
      sync_block();
    } else {
      through = from(through, me - place + kInWarp - 1);
    }
    if (place > 0) before.merge(previous);
  }
  carry.merge(through);
  LANES (N) {
    A total = before;
    total.add(pick(v, lane), {});
    set(v, lane, get(total.result(), 0));
  }
  return v;
}

//: carry_through
// One warp replaces each of `count` totals by the merge, in order, of those before it.
template <class A>
INLINE void carry_through(A* totals, idx count) {
  const u32 me = thread_index() % 32;
  A carry = A::start();
  for (idx first = 0; first < count; first += 32) {
    const A mine = first + me < count ? totals[first + me] : A::start();
    A before = carry;
    LANES (32) {
      if (u32(lane) == me) before = carry;
      carry.merge(each_word(mine, [=](u32 word, int) { return shuffle(word, lane); }));
    }
    if (first + me < count) totals[first + me] = before;
  }
}
