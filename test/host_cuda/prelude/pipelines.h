#pragma once

// The host's twin of kernels/cuda/helpers/pipelines.cuh and tensor_cores.cuh.
// clang-format off
#include "test/host_cuda/prelude/hardware.h"

INLINE u32 shared_address(const void* pointer) { return static_cast<const u8*>(pointer) - block_memory(); }
INLINE void copy_async(void* to, const void* from, u32 bytes = 16) { machine->copy_async(to, from, 16, bytes); }
template <int SIZE> INLINE void copy_part_async(void* to, const void* from, u32 bytes) { machine->copy_async(to, from, SIZE, bytes); }
INLINE void commit_copies() { machine->commit_copies(); }
template <int PENDING> INLINE void wait_for_copies() { machine->wait_for_copies(PENDING); }

INLINE void barrier_init(u64* barrier, u32 arrivals) { machine->barrier_init(barrier, arrivals); }
INLINE void barrier_arrive(u64* barrier) { machine->barrier_arrive(barrier, -1, 0); }
INLINE void barrier_arrive_in(u64* barrier, u32 rank) { machine->barrier_arrive(barrier, rank, 0); }
INLINE void barrier_expect(u64* barrier, u32 bytes) { machine->barrier_arrive(barrier, -1, bytes); }
INLINE void barrier_arrive_after_copies(u64* barrier) { machine->barrier_arrive_after_copies(barrier); }
INLINE void barrier_wait(u64* barrier, u32 parity) { machine->barrier_wait(barrier, parity); }
INLINE void show_barriers_to_cluster() {}

struct TensorMap { int position; };
#define TENSOR_MAP(name) const TensorMap name
INLINE void fetch_map(const TensorMap&) {}
template <int BLOCKS> INLINE void load_box(void* to, const TensorMap& map, int x, int y, int z, u64* barrier) {
  static_assert(ARCHITECTURE >= 90 || BLOCKS == 0);
  const int coordinates[] = {x, y, z};
  machine->load_box(to, map.position, coordinates, barrier, BLOCKS);
}
INLINE void load_weight_box(void* to, const TensorMap& map, int x, int y, int z, u64* barrier, bool) {
  load_box<ARCHITECTURE >= 90>(to, map, x, y, z, barrier);
}
INLINE void load_box_5d(void* to, const TensorMap& map, int x, int y, int z, int v, int w, u64* barrier) {
  const int coordinates[] = {x, y, z, v, w};
  machine->load_box(to, map.position, coordinates, barrier, 1);
}
INLINE u32 count_round(u32* counter, u32 last) {
  const u32 before = *counter;
  *counter = before == last ? 0 : before + 1;
  return before;
}
template <int COUNT> INLINE void raise_registers() {}
template <int COUNT> INLINE void lower_registers() {}

template <bool BRAIN> INLINE void mma(f32* top, f32* bottom, const u32* a, const u32* b) { machine->mma(BRAIN, top, bottom, a, b); }
INLINE void mma_tf32(f32* top, f32* bottom, const u32* a, const u32* b) { machine->mma_tf32(top, bottom, a, b); }
template <bool TRANSPOSED> INLINE Words<4> load_matrices(const void* row) {
  Words<4> words;
  machine->load_matrices(TRANSPOSED, row, words.word);
  return words;
}

#define GROUP_MMA(N, form, transposes, sums, a, b, keep) \
  static_assert(ARCHITECTURE == 90); machine->group_mma(form, transposes, sums, a, b, keep)
INLINE void group_fence() { sync_warp(); }
template <bool BRAIN, bool ACROSS = true> INLINE void group_mma_from_registers(f32* sums, const u32* a, u64 b) {
  machine->group_mma_from_registers(BRAIN ? "m64n64k16.f32.bf16.bf16" : "m64n64k16.f32.f16.f16", ACROSS, sums, a, b);
}
template <int COUNT, int WORDS> INLINE void group_fence(f32 (&)[COUNT], u32 (&)[WORDS]) { group_fence(); }
INLINE void group_commit() { machine->group_commit(); }
template <int PENDING> INLINE void group_wait() { machine->group_wait(PENDING); sync_warp(); }
template <int COUNT> INLINE void group_wait(f32 (&)[COUNT]) { group_wait<0>(); }
INLINE void show_to_tensor_cores() {}
