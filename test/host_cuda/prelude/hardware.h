// The host's twin of kernels/cuda/helpers/hardware.cuh. ARCHITECTURE is 90 for sm_90.
// clang-format off
#include "test/host_cuda/machine.h"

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
#define INLINE inline
#define UNROLL(count)
#define LANES(count) for (int lane = 0; lane < (count); ++lane)
#define STEPS(count) for (int step = 0; step < (count); ++step)
#define KERNEL(...) static void
#define CLUSTER_KERNEL(blocks, ...) static_assert(ARCHITECTURE >= 90); static void
#define FAULT(number, message) machine->fault(number)
#define SHARED(type, name, count) \
  static char name##_declaration; \
  type* const name = static_cast<type*>(machine->shared(&name##_declaration, sizeof(type) * (count)))

static cupola::host_cuda::Machine* machine;

// A kernel's argument, which becomes whatever its parameter is.
struct Word {
  u64 bits;
  template <class T> operator T() const { return (T)bits; }
};

// GCC's address sanitizer is told to call these before each access to memory.
#define UNCHECKED __attribute__((no_sanitize_address))
#define HOOK extern "C" UNCHECKED __attribute__((visibility("hidden"))) void
#define HOOKS(bytes)                                                                \
  HOOK __asan_load##bytes##_noabort(void* address) { machine->check_bounds(address, bytes); } \
  HOOK __asan_store##bytes##_noabort(void* address) { machine->check_bounds(address, bytes); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
HOOK __asan_loadN_noabort(void* address, long bytes) { machine->check_bounds(address, bytes); }
HOOK __asan_storeN_noabort(void* address, long bytes) { machine->check_bounds(address, bytes); }
HOOK __asan_handle_no_return() {}

// Including <cmath> would double the time that a kernel takes to compile.
#define C_UNARY(name) extern "C" f32 name##f(f32); extern "C" f64 name(f64);
#define C_BINARY(name) extern "C" f32 name##f(f32, f32); extern "C" f64 name(f64, f64);
C_UNARY(fabs) C_UNARY(rint) C_UNARY(floor) C_UNARY(ceil) C_UNARY(trunc) C_UNARY(sqrt) C_UNARY(exp) C_UNARY(exp2)
C_UNARY(expm1) C_UNARY(log) C_UNARY(log2) C_UNARY(log10) C_UNARY(log1p) C_UNARY(sin) C_UNARY(cos) C_UNARY(tan)
C_UNARY(asin) C_UNARY(acos) C_UNARY(atan) C_UNARY(sinh) C_UNARY(cosh) C_UNARY(tanh) C_UNARY(asinh) C_UNARY(acosh)
C_UNARY(atanh) C_UNARY(erf) C_UNARY(erfc) C_UNARY(lgamma)
C_BINARY(fmin) C_BINARY(fmax) C_BINARY(fmod) C_BINARY(copysign) C_BINARY(nextafter) C_BINARY(hypot) C_BINARY(pow)
C_BINARY(atan2)
extern "C" f32 fmaf(f32, f32, f32);
extern "C" f64 fma(f64, f64, f64);
extern "C" void* memcpy(void*, const void*, unsigned long);

INLINE u32 thread_index() { return machine->thread_index(); }
INLINE u32 grid_size() { return machine->grid_size(); }
INLINE u32 block_index() { return machine->block_index(); }
INLINE u32 f32_bits(f32 x) { return __builtin_bit_cast(u32, x); }
INLINE f32 f32_from(u32 bits) { return __builtin_bit_cast(f32, bits); }
INLINE u64 f64_bits(f64 x) { return __builtin_bit_cast(u64, x); }
INLINE f64 f64_from(u64 bits) { return __builtin_bit_cast(f64, bits); }

INLINE void release_early(u32) {}
INLINE void wait_for_predecessor(u32 overlap) { machine->wait_for_predecessor(overlap); }
INLINE u8* block_memory() { return static_cast<u8*>(machine->block_memory()); }
INLINE void fetch_line(const void* pointer) { machine->check_bounds(pointer, 1); }
INLINE void sync_block() { machine->sync_block(); }
INLINE u32 shuffle(u32 word, u32 from_lane) { return machine->shuffle(word, from_lane % 32); }
INLINE void sync_warp() { shuffle(0, thread_index()); }
INLINE u32 shuffle_xor(u32 word, int distance) { return shuffle(word, thread_index() ^ distance); }
INLINE u32 first_lane_where(bool condition) {
  u32 first = condition ? thread_index() % 32 : 32;
  STEPS(5) { const u32 other = shuffle_xor(first, 1 << step); first = other < first ? other : first; }
  return first;
}
INLINE void keep_order() {}
static u32 noted_fault;
INLINE void note_fault(u32 number) { noted_fault = number; }
INLINE u32 take_fault() {
  const u32 number = noted_fault;
  noted_fault = 0;
  return number;
}
INLINE i32 largest_in_warp(i32 x) {
  STEPS (5) {
    const i32 other = shuffle(x, thread_index() ^ 1 << step);
    x = other > x ? other : x;
  }
  return x;
}
INLINE u32 lanes_where(bool condition) {
  u32 bits = u32(condition) << thread_index() % 32;
  STEPS(5) bits |= shuffle_xor(bits, 1 << step);
  return bits;
}
INLINE int lowest_bit(u32 word) { return __builtin_ctz(word); }
INLINE void cluster_arrive() { machine->cluster_arrive(); }
INLINE void cluster_wait() { machine->cluster_wait(); }
INLINE void sync_cluster() { cluster_arrive(); cluster_wait(); }
UNCHECKED INLINE void write_remote(void* object, int number, u32 rank, u32 word) {
  memcpy(machine->remote(static_cast<u32*>(object) + number, rank), &word, 4);
}

template <int N> struct alignas(4 * N) Words { u32 word[N]; };
template <int N> INLINE Words<N> read_words(const void* pointer, int offset) {
  const void* place = static_cast<const u8*>(pointer) + offset;
  machine->check_alignment(place, 4 * N);
  machine->check_bounds(place, 4 * N);
  return *static_cast<const Words<N>*>(place);
}
template <int N> INLINE void write_words(void* pointer, int offset, Words<N> words) {
  void* place = static_cast<u8*>(pointer) + offset;
  machine->check_alignment(place, 4 * N);
  machine->check_bounds(place, 4 * N);
  *static_cast<Words<N>*>(place) = words;
}
INLINE Words<4> read_ahead(const void* pointer) { return read_words<4>(pointer, 0); }
INLINE int misalignment(const void* pointer) { return reinterpret_cast<u64>(pointer) % 16; }
// Allocations are aligned, so the block overlaps one exactly if its first byte lies inside.
UNCHECKED INLINE Words<4> read_block(const void* pointer, int offset) {
  const void* place = static_cast<const u8*>(pointer) + offset;
  machine->check_alignment(place, 16);
#ifdef EXACT_READS
  machine->check_bounds(place, 16);
#else
  machine->check_bounds(place, 1);
#endif
  return *static_cast<const Words<4>*>(place);
}
INLINE void fetch_to_cache(const void* pointer, int offset, u32 bytes) {
  read_block(pointer, offset);
  read_block(pointer, offset + bytes - 16);
}
struct Table { const u64* word; };
#define TABLE(count) const Table table
template <class T> INLINE T* pointer_in(u64 word) { return reinterpret_cast<T*>(word); }
UNCHECKED INLINE Words<4> read_remote(const void* object, int offset, u32 rank) {
  void* place = static_cast<u8*>(const_cast<void*>(object)) + offset;
  machine->check_alignment(place, 16);
  return *static_cast<const Words<4>*>(machine->remote(place, rank));
}
INLINE u32 two_bytes(u32 first, int low, u32 second, int high) { return (first >> 8 * low & 0xff) * 0x101 | (second >> 8 * high & 0xff) * 0x1010000; }
INLINE u32 masked_xor(u32 x, u32 mask, u32 bits) { return (x & mask) ^ bits; }
template <class T> INLINE T* scratch(void* memory) {
  machine->check_alignment(memory, alignof(T));
  return static_cast<T*>(memory);
}

// Only one thread runs at a time.
template <class T> INLINE void accumulate(T* pointer, T x) { *pointer += x; }
INLINE void set_bits(i64* pointer, u64 bits) { *pointer |= bits; }
#if ARCHITECTURE >= 90
INLINE void accumulate_four(f32* pointer, const f32* x) {
  machine->check_alignment(pointer, 16);
  LANES(4) pointer[lane] += x[lane];
}
#endif
template <class T> INLINE void keep_largest(T* pointer, T x) { if (*pointer < x) *pointer = x; }

INLINE u32 funnel_right(u32 low, u32 high, u32 bits) { return (u64(high) << 32 | low) >> bits % 32; }

INLINE f32 f16_to_f32(u16 bits) { return machine->from_f16(bits); }
INLINE u32 f16_pair(f32 low, f32 high) { return machine->to_f16(low) | machine->to_f16(high) << 16; }
INLINE u32 bf16_pair(f32 low, f32 high) { return machine->to_bf16(low) | machine->to_bf16(high) << 16; }
constexpr bool kHasE4m3 = ARCHITECTURE >= 89;
INLINE u16 e4m3_pair(f32 low, f32 high) { return machine->to_e4m3(low) | machine->to_e4m3(high) << 8; }
INLINE u32 e4m3_to_f16_pair(u16 bytes) { return f16_pair(machine->from_e4m3(bytes), machine->from_e4m3(bytes >> 8)); }

INLINE i16 signed_low_half(u32 word) { return i16(word); }

// The GPU takes -0 to be less than +0.
INLINE f32 minimum_f32(f32 a, f32 b) { return a != a || b != b ? a + b : a == b ? f32_from(f32_bits(a) | f32_bits(b)) : a < b ? a : b; }
INLINE f32 maximum_f32(f32 a, f32 b) { return -minimum_f32(-a, -b); }

constexpr bool kHasPairs = ARCHITECTURE >= 90;
#define PAIRWISE(name, formula)                                                                     \
  template <bool BRAIN> INLINE u32 name(u32 first, u32 second) {                                    \
    const auto widen = [](u16 bits) { return BRAIN ? f32_from(u32(bits) << 16) : f16_to_f32(bits); }; \
    const auto half = [&](int shift) { const f32 a = widen(first >> shift), b = widen(second >> shift); return formula; }; \
    return BRAIN ? bf16_pair(half(0), half(16)) : f16_pair(half(0), half(16));                      \
  }
PAIRWISE(add_pair, a + b)
PAIRWISE(sub_pair, a - b)
PAIRWISE(mul_pair, a * b)
PAIRWISE(minimum_pair, minimum_f32(a, b))
PAIRWISE(maximum_pair, maximum_f32(a, b))

// The GPU's approximations are not imitated: only a GPU shows their error.
INLINE f32 inverse_root(f32 x) { return 1 / sqrtf(x); }
INLINE f64 inverse_root(f64 x) { return 1 / sqrt(x); }
INLINE f32 rough_exp2(f32 x) { return x < -126 ? 0 : exp2f(x); }
INLINE f32 rough_reciprocal(f32 x) { return 1 / x; }
INLINE f32 rough_tanh(f32 x) { return tanhf(x); }
