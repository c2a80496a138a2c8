// Asynchronous copies into shared memory, and the barriers that tell of them. The tests have a twin for the host.
// clang-format off

//: shared_address
INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

//: copy_async commit_copies wait_for_copies
// Starts to copy 16 aligned bytes into shared memory. Those from `bytes` on are not read, and become zero.
INLINE void copy_async(void* to, const void* from, u32 bytes = 16) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(bytes) : "memory");
}
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Waits for all but the thread's last PENDING commits.
template <int PENDING> INLINE void wait_for_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

//: copy_part_async
// As copy_async(), for 4 or 8 aligned bytes.
template <int SIZE> INLINE void copy_part_async(void* to, const void* from, u32 bytes) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;" ::"r"(shared_address(to)), "l"(from), "n"(SIZE), "r"(bytes) : "memory");
}

//: barrier_init barrier_arrive barrier_wait
// A barrier's phase ends when so many arrivals, and all the bytes that it expects, have come.
INLINE void barrier_init(u64* barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}
INLINE void barrier_arrive(u64* barrier) {
  asm volatile("{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(shared_address(barrier)) : "memory");
}
// Until the phase of that parity has ended. The one before the first counts as odd.
INLINE void barrier_wait(u64* barrier, u32 parity) {
#if __CUDA_ARCH__ >= 900
#define BARRIER_TEST "try_wait"
#else
#define BARRIER_TEST "test_wait"
#endif
  asm volatile("{.reg .pred done; AGAIN: mbarrier." BARRIER_TEST ".parity.shared.b64 done, [%0], %1; @!done bra AGAIN;}"
               ::"r"(shared_address(barrier)), "r"(parity) : "memory");
}

//: show_barriers_to_cluster
INLINE void show_barriers_to_cluster() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

//: barrier_arrive_after_copies
// Arrives once the thread's copy_async() calls so far have landed.
INLINE void barrier_arrive_after_copies(u64* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}

//: barrier_arrive_in
// At the same barrier in block `rank` of the cluster.
INLINE void barrier_arrive_in(u64* barrier, u32 rank) {
  asm volatile("{.reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [remote];}"
               ::"r"(shared_address(barrier)), "r"(rank) : "memory");
}

//: TENSOR_MAP barrier_expect load_box fetch_map
// A TensorMapOf in kernels/source.h, as the driver encodes it.
struct alignas(64) TensorMap { u64 word[16]; };
#define TENSOR_MAP(name) const __grid_constant__ TensorMap name
INLINE void fetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }
// Arrives, and has the phase wait for so many more bytes of boxes.
INLINE void barrier_expect(u64* barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes) : "memory");
}
// Starts to load the box at these coordinates into the first BLOCKS of the cluster, each of whose barriers is told.
template <int BLOCKS> INLINE void load_box(void* to, const TensorMap& map, int x, int y, int z, u64* barrier) {
#define LOAD_BOX "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
  if constexpr (BLOCKS == 1) {
    asm volatile(LOAD_BOX " [%0], [%1, {%2, %3, %4}], [%5];"
                 ::"r"(shared_address(to)), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(shared_address(barrier)) : "memory");
  } else {
    asm volatile(LOAD_BOX ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;"
                 ::"r"(shared_address(to)), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(shared_address(barrier)), "h"(u16((1 << BLOCKS) - 1)) : "memory");
  }
}

//: load_weight_box
// As load_box<1>(). If it `is_read_once`, the L2 cache drops its lines first, and so keeps what later kernels read.
INLINE void load_weight_box(void* to, const TensorMap& map, int x, int y, int z, u64* barrier, bool is_read_once) {
  if (!is_read_once) return load_box<1>(to, map, x, y, z, barrier);
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile(LOAD_BOX ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;"
               ::"r"(shared_address(to)), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(shared_address(barrier)), "l"(policy) : "memory");
}

//: load_box_5d
INLINE void load_box_5d(void* to, const TensorMap& map, int x, int y, int z, int v, int w, u64* barrier) {
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5, %6}], [%7];"
               ::"r"(shared_address(to)), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(v), "r"(w), "r"(shared_address(barrier)) : "memory");
}

//: count_round
// Atomically steps a shared counter, which starts again after `last`, and gives what it held.
INLINE u32 count_round(u32* counter, u32 last) {
  u32 before;
  asm volatile("atom.shared.inc.u32 %0, [%1], %2;" : "=r"(before) : "r"(shared_address(counter)), "r"(last) : "memory");
  return before;
}

//: raise_registers lower_registers
// Sets how many registers each thread of the warp group has. One waits for what others give up.
template <int COUNT> INLINE void raise_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> INLINE void lower_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
