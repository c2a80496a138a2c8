#pragma once

namespace cupola::host_cuda {

// What a kernel that runs on the host asks of the imitated GPU. Kernels include this, so it includes nothing.
class Machine {
 public:
  virtual unsigned thread_index() const = 0;
  virtual unsigned block_index() const = 0;
  virtual unsigned grid_size() const = 0;
  virtual unsigned shuffle(unsigned word, unsigned from_lane) = 0;
  virtual void mma(bool brain, float* top, float* bottom, const unsigned* a, const unsigned* b) = 0;
  virtual void mma_tf32(float* top, float* bottom, const unsigned* a, const unsigned* b) = 0;
  virtual void sync_block() = 0;
  virtual void cluster_arrive() = 0;
  virtual void cluster_wait() = 0;
  virtual void wait_for_predecessor(unsigned overlap) = 0;

  // A copy reads its source when it starts, and lands as late as it may.
  virtual void copy_async(void* to, const void* from, unsigned size, unsigned bytes) = 0;
  virtual void commit_copies() = 0;
  virtual void wait_for_copies(int pending) = 0;

  // The mbarrier instructions. `rank` is a block of the cluster, or -1 for this one.
  virtual void barrier_init(void* barrier, unsigned arrivals) = 0;
  virtual void barrier_arrive(void* barrier, int rank, unsigned expected_bytes) = 0;
  virtual void barrier_arrive_after_copies(void* barrier) = 0;
  virtual void barrier_wait(void* barrier, unsigned parity) = 0;
  // It lands only when a thread waits at the barrier.
  virtual void load_box(void* to, int map, const int* coordinates, void* barrier, int blocks) = 0;

  virtual void load_matrices(bool transposed, const void* row, unsigned* words) = 0;
  // A product reads shared memory and changes the sums only when it is waited for.
  virtual void group_mma(const char* form, const char* transposes, float* sums, unsigned long long a,
                         unsigned long long b, bool keep) = 0;
  virtual void group_mma_from_registers(const char* form, bool across, float* sums, const unsigned* a,
                                        unsigned long long b) = 0;
  virtual void group_commit() = 0;
  virtual void group_wait(int pending) = 0;

  virtual void* block_memory() = 0;
  // This block's copy of the shared array that `declaration` stands for.
  virtual void* shared(const void* declaration, unsigned long bytes) = 0;
  // The same place in the shared memory of block `rank` of the cluster.
  virtual void* remote(void* place, unsigned rank) = 0;

  // These end the launch with an error: the first two if the access is bad.
  virtual void check_bounds(const void* address, unsigned long bytes) = 0;
  virtual void check_alignment(const void* address, unsigned long bytes) = 0;
  virtual void fault(int number) = 0;

  // Torch's own conversions, so that they share no mistake with the kernels'.
  virtual float from_f16(unsigned short bits) const = 0;
  virtual float from_e4m3(unsigned char bits) const = 0;
  virtual unsigned to_f16(float x) const = 0;
  virtual unsigned to_bf16(float x) const = 0;
  virtual unsigned to_e4m3(float x) const = 0;

 protected:
  ~Machine() = default;
};

using Entry = void (*)(Machine* machine, const unsigned long long* words);

}  // namespace cupola::host_cuda
