#pragma once

namespace cupola::host_cuda {

// What a kernel that runs on the host asks of the imitated GPU. Kernels include this, so it includes nothing.
class Machine {
 public:
  virtual unsigned thread_index() const = 0;
  virtual unsigned block_index() const = 0;
  virtual unsigned shuffle(unsigned word, unsigned from_lane) = 0;
  virtual void mma(bool brain, float* top, float* bottom, const unsigned* a, const unsigned* b) = 0;
  virtual void sync_block() = 0;
  virtual void cluster_arrive() = 0;
  virtual void cluster_wait() = 0;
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
