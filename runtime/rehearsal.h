#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <vector>

#include "ir/kernel.h"
#include "runtime/slots.h"

namespace cupola {

// Buffers on which a kernel can be run again and again with no effect. It reads the call's own data, so indices and
// offsets are as valid and as scattered as in real use, and it writes to scratch memory.
class Rehearsal {
 public:
  Rehearsal(const Kernel& kernel, const Slots& slots, std::span<const void* const> buffers);

  std::span<const void* const> buffers() const { return buffers_; }
  // Puts back what the kernel both reads and writes.
  void reset() const;

 private:
  struct Copy {
    at::Tensor scratch;
    at::Tensor original;
  };

  std::vector<const void*> buffers_;
  std::vector<at::Tensor> scratch_;
  std::vector<Copy> copies_;
};

}  // namespace cupola
