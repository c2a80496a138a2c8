#pragma once

#include <map>

#include "kernels/cuda/matmul/families.h"

namespace cupola::cuda {

// The reductions that a matmul's activation needs, which every block computes for its own tokens. They are added in
// the order of a row kernel, so fusing them changes no bit.
class NormPrologue {
 public:
  NormPrologue(Writer& out, const MatmulKernel& kernel, const StreamingMatmul& schedule);

  void declare();
  // Asks the cache for what all tokens share. It may run before the kernel before has ended.
  void prefetch_weights();
  // The block takes its tokens in turn. The first block of each does the prologue's stores.
  void print();
  // For a body at the block's `token`.
  void bind(Body& body) const;

 private:
  // The threads that share a row. Any others repeat their work.
  int players() const;
  void print_pass(const Pass& pass, Body& per_token, const std::string& stores);

  Writer& out_;
  const MatmulKernel& kernel_;
  int tokens_;
  int threads_;
  Index depth_;
  Stages stages_;
};

}  // namespace cupola::cuda
