// All that generated CUDA knows of the GPU, apart from C's math functions. The tests have a twin for the host.
// clang-format off
using u8 = unsigned char;
using i8 = signed char;
using u16 = unsigned short;
using i16 = short;
using u32 = unsigned;
using i32 = int;
using u64 = unsigned long long;
using i64 = long long;
using f32 = float;
using f64 = double;
#define INLINE __device__ __forceinline__
#define PRAGMA(text) _Pragma(#text)
#define UNROLL(count) PRAGMA(unroll count)
#define LANES(count) _Pragma("unroll") for (int lane = 0; lane < (count); ++lane)
#define STEPS(count) _Pragma("unroll") for (int step = 0; step < (count); ++step)
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
INLINE u32 thread_index() { return threadIdx.x; }
INLINE u32 block_index() { return blockIdx.x; }
INLINE u32 f32_bits(f32 x) { return __float_as_uint(x); }
INLINE f32 f32_from(u32 bits) { return __uint_as_float(bits); }
INLINE u64 f64_bits(f64 x) { return __double_as_longlong(x); }
INLINE f64 f64_from(u64 bits) { return __longlong_as_double(bits); }

//: wait_for_predecessor release_early
// `overlap` has the bits of Overlap in kernels/source.h.
// Lets the next kernel be set up before this one has waited. What that reads early must not depend on work outside.
INLINE void release_early(u32 overlap) { if (overlap % 4 == 3) asm volatile("griddepcontrol.launch_dependents;"); }
// Waits until the kernel before this one has ended and its writes can be seen.
INLINE void wait_for_predecessor(u32 overlap) {
  release_early(overlap);
  asm volatile("griddepcontrol.wait;" ::: "memory");
  if (overlap % 4 == 1) asm volatile("griddepcontrol.launch_dependents;");
}

//: FAULT
#define FAULT(number, message) __assertfail("cupola: " message, "generated kernel", 0, __func__, 1)

//: note_fault take_fault
// One for all launches will do, since nothing runs on the GPU after a fault.
__device__ u32 noted_fault;
INLINE void note_fault(u32 number) { noted_fault = number; }
INLINE u32 take_fault() { return atomicExch(&noted_fault, 0); }

//: SHARED sync_block
// An array that the block's threads share.
#define SHARED(type, name, count) __shared__ __align__(16) type name[count]
INLINE void sync_block() { __syncthreads(); }

//: block_memory
// The Phase::shared_bytes of the block, from a multiple of 1024 on.
INLINE u8* block_memory() {
  extern __shared__ __align__(1024) u8 block_bytes[];
  return block_bytes;
}

//: fetch_line
// Starts to bring the line into L2.
INLINE void fetch_line(const void* pointer) { asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer)); }

//: first_lane_where
// Of the warp's threads, or 32 if the condition holds in none.
INLINE u32 first_lane_where(bool condition) { return __clz(__brev(__ballot_sync(~0U, condition))); }

//: lanes_where
// A bit for each thread of the warp.
INLINE u32 lanes_where(bool condition) { return __ballot_sync(~0U, condition); }

//: lowest_bit
INLINE int lowest_bit(u32 word) { return __ffs(word) - 1; }

//: grid_size
INLINE u32 grid_size() { return gridDim.x; }

//: sync_warp
INLINE void sync_warp() { __syncwarp(); }

//: keep_order
// ptxas moves nothing across this, though it only signals an event that no counter listens to.
INLINE void keep_order() { asm volatile("pmevent 0;" ::: "memory"); }

//: shuffle
// The word of another thread of the warp. Threads that have returned take no part, and are never asked.
INLINE u32 shuffle(u32 word, u32 from_lane) { return __shfl_sync(~0U, word, from_lane); }

//: shuffle_xor
INLINE u32 shuffle_xor(u32 word, int distance) { return __shfl_xor_sync(~0U, word, distance); }

//: largest_in_warp
INLINE i32 largest_in_warp(i32 x) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(~0U, x);
#else
  STEPS (5) x = max(x, __shfl_xor_sync(~0U, x, 1 << step));
  return x;
#endif
}

//: CLUSTER_KERNEL cluster_arrive cluster_wait sync_cluster write_remote
#define CLUSTER_KERNEL(blocks, ...) extern "C" __global__ void __cluster_dims__(blocks) __launch_bounds__(__VA_ARGS__)
// The two halves of a barrier that orders no memory.
INLINE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;"); }
INLINE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
INLINE void sync_cluster() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }
// Writes word `number` of a shared object, in the copy that block `rank` of the cluster has.
INLINE void write_remote(void* object, int number, u32 rank, u32 word) {
  u32 remote;
  asm volatile("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(u32(__cvta_generic_to_shared(object)) + 4 * number), "r"(rank));
  asm volatile("st.shared::cluster.u32 [%0], %1;" ::"r"(remote), "r"(word) : "memory");
}

//: Words read_words write_words read_block misalignment
template <int N> struct alignas(4 * N) Words { u32 word[N]; };
// One access of 1, 2 or 4 words, `offset` bytes after `pointer`. It must be aligned to its size.
template <int N> INLINE Words<N> read_words(const void* pointer, int offset) {
  return *reinterpret_cast<const Words<N>*>(static_cast<const u8*>(pointer) + offset);
}
template <int N> INLINE void write_words(void* pointer, int offset, Words<N> words) {
  *reinterpret_cast<Words<N>*>(static_cast<u8*>(pointer) + offset) = words;
}
INLINE int misalignment(const void* pointer) { return u32(reinterpret_cast<u64>(pointer)) % 16; }
// 16 aligned bytes, of which at least one belongs to the tensor. The others share its page, so they can be read.
INLINE Words<4> read_block(const void* pointer, int offset) { return read_words<4>(pointer, offset); }

//: read_ahead
// As read_words<4>, but the cache fetches the whole line: memory is slow to deliver its two halves apart.
INLINE Words<4> read_ahead(const void* pointer) {
  Words<4> w;
  asm volatile("ld.global.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(w.word[0]), "=r"(w.word[1]), "=r"(w.word[2]), "=r"(w.word[3]) : "l"(pointer));
  return w;
}

//: fetch_to_cache
// Starts to bring whole blocks of 16 bytes into L2. It needs sm_90.
INLINE void fetch_to_cache(const void* pointer, int offset, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(static_cast<const u8*>(pointer) + offset), "r"(bytes));
}

//: TABLE pointer_in
// A kernel's only parameter: words that it may index as it runs.
template <int N> struct Table { u64 word[N]; };
#define TABLE(count) const __grid_constant__ Table<count> table
template <class T> INLINE T* pointer_in(u64 word) {
  T* pointer = reinterpret_cast<T*>(word);
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

//: read_remote
// 16 aligned bytes of a shared object, from the copy that block `rank` of the cluster has.
INLINE Words<4> read_remote(const void* object, int offset, u32 rank) {
  u32 remote;
  Words<4> w;
  asm volatile("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(u32(__cvta_generic_to_shared(object)) + offset), "r"(rank));
  asm volatile("ld.shared::cluster.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(w.word[0]), "=r"(w.word[1]), "=r"(w.word[2]), "=r"(w.word[3]) : "r"(remote) : "memory");
  return w;
}

//: two_bytes masked_xor
// Byte `low` of `first` and byte `high` of `second`, each twice.
INLINE u32 two_bytes(u32 first, int low, u32 second, int high) { return __byte_perm(first, second, low * 0x11 + (4 + high) * 0x1100); }
// (x & mask) ^ bits, in the one instruction that the compiler does not find for two constants.
INLINE u32 masked_xor(u32 x, u32 mask, u32 bits) { asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(x) : "r"(mask), "r"(bits)); return x; }

//: scratch
template <class T> INLINE T* scratch(void* memory) { return static_cast<T*>(memory); }

//: accumulate
template <class T> INLINE void accumulate(T* pointer, T x) { atomicAdd(pointer, x); }
INLINE void accumulate(i64* pointer, i64 x) { atomicAdd(reinterpret_cast<u64*>(pointer), u64(x)); }

//: set_bits
INLINE void set_bits(i64* pointer, u64 bits) { atomicOr(reinterpret_cast<u64*>(pointer), bits); }

//: accumulate_four
// 16 aligned bytes of global memory, each float atomically. It needs sm_90.
INLINE void accumulate_four(f32* pointer, const f32* x) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(pointer)), "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]) : "memory");
}

//: keep_largest
template <class T> INLINE void keep_largest(T* pointer, T x) { atomicMax(pointer, x); }

//: funnel_right
// The word that starts `bits` (below 32) into high:low.
INLINE u32 funnel_right(u32 low, u32 high, u32 bits) { return __funnelshift_r(low, high, bits); }

//: f16_to_f32 f16_pair
INLINE f32 f16_to_f32(u16 bits) { f32 x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); return x; }
INLINE u32 f16_pair(f32 low, f32 high) {
  u32 pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
  asm("{.reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}" : "=r"(pair) : "f"(low), "f"(high));
#endif
  return pair;
}

//: bf16_pair
INLINE u32 bf16_pair(f32 low, f32 high) {
#if __CUDA_ARCH__ >= 800
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  const auto rounded = [](f32 x) { return x != x ? 0x7fffU : (f32_bits(x) + 0x7fff + (f32_bits(x) >> 16 & 1)) >> 16; };
  return rounded(low) | rounded(high) << 16;
#endif
}

//: kHasE4m3 e4m3_pair e4m3_to_f16_pair
constexpr bool kHasE4m3 = __CUDA_ARCH__ >= 890;
INLINE u16 e4m3_pair(f32 low, f32 high) {
  u16 pair = 0;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
#endif
  return pair;
}
INLINE u32 e4m3_to_f16_pair(u16 bytes) {
  u32 pair = 0;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bytes));
#endif
  return pair;
}

//: kHasPairs add_pair sub_pair mul_pair minimum_pair maximum_pair
// Arithmetic on two bf16 (BRAIN) or two f16 at once. The explicit rounding keeps a multiply and an add apart.
constexpr bool kHasPairs = __CUDA_ARCH__ >= 900;
#define PAIRWISE(name, instruction)                                                 \
  template <bool BRAIN> INLINE u32 name(u32 a, u32 b) {                             \
    u32 pair;                                                                       \
    if (BRAIN) asm(instruction ".bf16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b)); \
    else asm(instruction ".f16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));        \
    return pair;                                                                    \
  }
PAIRWISE(add_pair, "add.rn")
PAIRWISE(sub_pair, "sub.rn")
PAIRWISE(mul_pair, "mul.rn")
PAIRWISE(minimum_pair, "min.NaN")
PAIRWISE(maximum_pair, "max.NaN")

//: signed_low_half
// The optimiser cannot see through it, so what it is given is computed in 32 bits.
INLINE i16 signed_low_half(u32 word) { i32 x; asm("prmt.b32 %0, %1, 0, 0x9910;" : "=r"(x) : "r"(word)); return i16(x); }

//: minimum_f32 maximum_f32
#if __CUDA_ARCH__ >= 800
INLINE f32 minimum_f32(f32 a, f32 b) { f32 x; asm("min.NaN.f32 %0, %1, %2;" : "=f"(x) : "f"(a), "f"(b)); return x; }
INLINE f32 maximum_f32(f32 a, f32 b) { f32 x; asm("max.NaN.f32 %0, %1, %2;" : "=f"(x) : "f"(a), "f"(b)); return x; }
#else
INLINE f32 minimum_f32(f32 a, f32 b) { return a != a || b != b ? a + b : fminf(a, b); }
INLINE f32 maximum_f32(f32 a, f32 b) { return a != a || b != b ? a + b : fmaxf(a, b); }
#endif

//: inverse_root
INLINE f32 inverse_root(f32 x) { return rsqrtf(x); }
INLINE f64 inverse_root(f64 x) { return rsqrt(x); }

//: rough_exp2
INLINE f32 rough_exp2(f32 x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }

//: rough_reciprocal
INLINE f32 rough_reciprocal(f32 x) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }

//: rough_tanh
INLINE f32 rough_tanh(f32 x) { asm("tanh.approx.f32 %0, %0;" : "+f"(x)); return x; }
