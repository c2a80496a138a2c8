#pragma once

#include "kernels/cuda/attention/tiles.h"

namespace cupola::cuda {

inline Printed print(Writer& out, const AttentionKernel& kernel, const TiledAttention& schedule) {
  if (schedule.by_warp_groups) out.defer_faults();
  return kernel.backward ? print_backward(out, kernel, schedule) : print_forward(out, kernel, schedule);
}

}  // namespace cupola::cuda
