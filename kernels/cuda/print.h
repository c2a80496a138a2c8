#pragma once

#include "kernels/source.h"

namespace cupola {

// Whether kernels for this target may be launched before their predecessor in the stream has ended.
bool waits_for_predecessor(const Target& target);

KernelSource print_cuda_kernel(const Kernel& kernel, const Schedule& schedule, const Target& target);

}  // namespace cupola
