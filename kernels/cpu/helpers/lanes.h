// Work across the lanes of a vector.

//: any_lane
template <class Mask>
INLINE bool any_lane(Mask mask) {
  if constexpr (sizeof(Mask) <= 8) {
    return bits_as<Unsigned<sizeof(Mask)>>(mask) != 0;
  } else {
    struct Halves {
      Raw<u64, sizeof(Mask) / 16> low, high;
    };
    const auto halves = bits_as<Halves>(mask);
    return any_lane(halves.low | halves.high);
  }
}

//: lane_numbers
template <class S, int N>
INLINE Raw<S, N> lane_numbers() {
  static_assert(N <= 16);
  constexpr S numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<N, 1>(numbers).v;
}

//: ramp
template <int N, int STEP>
INLINE Vec<i64, N> ramp(i64 first) {
  return {STEP > 0 ? first + lane_numbers<i64, N>() : first - lane_numbers<i64, N>()};
}

//: lane_ramp place_in_ramp
template <int N>
INLINE Vec<i32, N> lane_ramp() {
  return {lane_numbers<i32, N>()};
}
// Compares with each lane number as `position` does with first + lane.
template <int N>
INLINE Vec<i32, N> place_in_ramp(i64 first, i64 position) {
  return splat<N>(literal(i32(position < first ? -1 : position >= first + N ? N : position - first)));
}

//: nonnegative_ramp
template <int N, int STEP>
INLINE Vec<bool, N> nonnegative_ramp(i64 first) {
  const i32 near = i32(first < -N ? -N : first > N ? N : first);
  return truth<N>(STEP > 0 ? lane_numbers<i32, N>() >= -near : lane_numbers<i32, N>() <= near);
}

//: load_where
template <class T, int N>
INLINE Vec<T, N> load_where(const T* pointer, i64 first, Vec<bool, N> guard, i64 count = N) {
  if (count < N) guard.v &= nonnegative_ramp<N, -1>(count - 1).v;
  // The first element may lie outside the tensor, where C++ allows no pointer.
  const T* place = bits_as<const T*>(u64(pointer) + first * sizeof(T));
#if VECTOR_BYTES == 64
  if constexpr (N >= 4 && N * sizeof(T) >= 16 && N * sizeof(T) <= 64) {
    u16 mask;
    asm("vptestmd %1, %1, %0" : "=Yk"(mask) : "v"(guard.v));
    Vec<Unsigned<sizeof(T)>, N> x;
    const auto& memory = *(const char(*)[N * sizeof(T)]) place;
    if constexpr (sizeof(T) == 1) asm("vmovdqu8 %1, %0%{%2%}%{z%}" : "=v"(x.v) : "m"(memory), "Yk"(mask));
    if constexpr (sizeof(T) == 2) asm("vmovdqu16 %1, %0%{%2%}%{z%}" : "=v"(x.v) : "m"(memory), "Yk"(mask));
    if constexpr (sizeof(T) == 4) asm("vmovdqu32 %1, %0%{%2%}%{z%}" : "=v"(x.v) : "m"(memory), "Yk"(mask));
    if constexpr (sizeof(T) == 8) asm("vmovdqu64 %1, %0%{%2%}%{z%}" : "=v"(x.v) : "m"(memory), "Yk"(mask));
    return from_memory<T>(x);
  }
#endif
  if (!any_lane(~guard.v)) return load<N, 1>(place);
  if (!any_lane(guard.v)) return Vec<T, N>{};
  T elements[N] = {};
  for (int lane = 0; lane < N; ++lane) {
    if (guard.v[lane]) elements[lane] = place[lane];
  }
  return load<N, 1>(elements);
}

//: shuffled
// Lane i gets lane from[i] of a, or lane from[i] - N of b.
template <class T, int N, class From>
INLINE Vec<T, N> shuffled(Vec<T, N> a, Vec<T, N> b, From from) {
  if constexpr (N == 1) {
    return a;
  } else {
#ifdef __clang__
    Vec<T, N> result = {};
    LANES (N) result.v[lane] = from[lane] < N ? a.v[from[lane]] : b.v[from[lane] - N];
    return result;
#else
    return {__builtin_shuffle(a.v, b.v, from)};
#endif
  }
}

//: transpose
// Interleaving the two halves, once for each bit of N, swaps the bits of the row number with those of the lane.
template <class T, int N>
INLINE void transpose(Vec<T, N> (&tile)[N]) {
  using S = Signed<sizeof(Lane<T>)>;
  const auto front = (lane_numbers<S, N>() >> 1) + (lane_numbers<S, N>() & 1) * S(N), back = front + S(N / 2);
  for (int bit = 1; bit < N; bit *= 2) {
    Vec<T, N> mixed[N];
    LANES (N) mixed[lane] = shuffled(tile[lane / 2], tile[lane / 2 + N / 2], lane % 2 ? back : front);
    LANES (N) tile[lane] = mixed[lane];
  }
}
