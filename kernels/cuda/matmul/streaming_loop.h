#pragma once

#include <deque>

#include "kernels/cuda/matmul/staged_activation.h"
#include "kernels/cuda/matmul/weight_patch.h"

namespace cupola::cuda {

// The loops in which a block of a StreamingMatmul goes through its slice of a section's products, a turn at a time.
// The caller declares `memory`, `tile`, `slice`, `first_feature` and the block's tokens.
class StreamingLoop {
 public:
  using Work = std::function<void()>;

  // `after_wait` prints what may run as soon as the kernel before has ended.
  StreamingLoop(Writer& out, const MatmulKernel& kernel, const StreamingMatmul& schedule, const Section& section,
                NormPrologue& norm, Work after_wait);

  // Leaves each product's sums in sums<number>, for the features from `own` on, of which the first `skipped` are
  // another thread's, and for the warp's share `deep` of the slice. Returns the bytes of `memory` that it uses
  // meanwhile.
  int print();

 private:
  using Products = std::vector<int>;  // They have the same activation.

  void declare_slice(const Index& steps);
  void print_start(bool fills_ring);
  void print_whole_steps(const Products& products, bool is_first);
  void print_last_columns(const Products& products);
  void fetch_to_ring(const std::string& turn, const std::string& for_real, bool is_early = false);
  void print_turn(const Products& products, bool has_ring);
  void each_step(const std::string& turn, const Work& work);
  void each_patch(const Work& work);
  std::string own_feature();
  std::string slots_of(size_t patch) const;

  Writer& out_;
  const MatmulKernel& kernel_;
  const StreamingMatmul& schedule_;
  const Section& section_;
  NormPrologue& norm_;
  Work after_wait_;
  Index features_;
  std::string_view half_;
  int own_features_;  // Of each product.
  int together_;      // The features of one patch.
  int unit_;          // What a patch's first feature is a multiple of.
  int step_columns_;
  int turn_steps_;
  int ring_start_;  // In `memory`, after the activations.
  int ring_bytes_ = 0;
  std::deque<WeightPatch> patches_;  // Of the products at hand.
};

}  // namespace cupola::cuda
