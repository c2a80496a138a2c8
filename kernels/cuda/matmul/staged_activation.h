#pragma once

#include "kernels/cuda/loops/families.h"
#include "kernels/cuda/matmul/norm_prologue.h"

namespace cupola::cuda {

// C++ for where the step lies that a block takes as its number `taken`, which counts on from `start`.
std::string step_along_depth(const StreamingMatmul& schedule, const std::string& taken);
// C++ for whether there is no such step.
std::string is_past_slice(const StreamingMatmul& schedule, const std::string& taken);

// Brings a StreamingMatmul's activation into shared memory, in the schedule's way. The loop's turns read the sides of
// `memory` one after another. It declares `start`, `stop`, `turn` and `side`, and calls these in order.
class StagedActivation {
 public:
  StagedActivation(Writer& out, const StreamingMatmul& schedule, const Product& product, NormPrologue& norm,
                   bool prints_norm);

  void start();
  void begin_turn();
  // The loop begins with a turn that only fetches weights.
  void instead_of_products();
  void end_turn();

 private:
  void each_piece(const std::string& turn, int turns, const std::function<void(Body&)>& work);
  int64_t pieces_in_thread(int turns) const;
  void put(std::string_view first_side, std::string_view value);
  void publish();

  Writer& out_;
  const StreamingMatmul& schedule_;
  const Product& product_;
  NormPrologue& norm_;
  bool prints_norm_;
  int turn_steps_;
  int side_bytes_;
};

}  // namespace cupola::cuda
