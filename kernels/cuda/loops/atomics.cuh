// Atomics on one address take turns. So neighbouring threads with the same address combine their values first.
// `place` is the element's number, or negative for none. `all_full` says that the whole warp is here.

//: leads_run
template <class T>
INLINE T of_thread(T value, u32 lane) {
  return each_word(value, [=](u32 word, int) { return shuffle(word, lane); });
}
// Whether this thread is the first of its run, which leaves the run's total in its `x`.
template <class T, class Combine>
INLINE bool leads_run(idx place, Vec<T, 1>& x, Combine combine) {
  const u32 me = thread_index() % 32;
  const bool leads = of_thread(place, me - (me > 0)) != place || me == 0;
  const u32 leaders = lanes_where(leads);
  if (leaders == ~0U) return true;
  const int followers = lowest_bit(leaders >> me >> 1 | 1U << (31 - me));
  STEPS (5) {
    const Vec<T, 1> later = of_thread(x, (me + (1 << step)) % 32);
    if (1 << step <= followers) x = combine(x, later);
  }
  return leads;
}

//: accumulate_in_runs
template <class T>
INLINE void accumulate_in_runs(bool all_full, T* base, idx place, Vec<T, 1> x) {
  const bool leads = !all_full || leads_run(place, x, [](Vec<T, 1> a, Vec<T, 1> b) { return add(a, b); });
  if (leads && place >= 0) accumulate(base + place, get(x, 0));
}

//: keep_largest_in_runs
template <class T>
INLINE void keep_largest_in_runs(bool all_full, T* base, idx place, Vec<T, 1> x) {
  const bool leads = !all_full || leads_run(place, x, [](Vec<T, 1> a, Vec<T, 1> b) { return maximum(a, b); });
  if (leads && place >= 0) keep_largest(base + place, get(x, 0));
}

//: AtomicRun
// The same among one thread's vectors.
struct AtomicRun {
  f32* base;
  idx place = -1;
  Vec<f32, 4> sum = {};

  INLINE void flush() const {
    if (place >= 0) accumulate_four(base + place, sum.cell);
  }
  INLINE void take(idx next, Vec<f32, 4> x) {
    if (next != place) flush();
    sum = next == place ? add(sum, x) : x;
    place = next;
  }
};
