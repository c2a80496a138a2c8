#include "kernels/source.h"

#include <bit>

#include "ir/deep_stack.h"
#include "kernels/cpu/print.h"
#include "kernels/cuda/print.h"

namespace cupola {

// Granlund and Montgomery's method: n / d = (high half of n * multiplier, plus n) >> shift.
uint64_t divisor_word(int64_t divisor) {
  if (divisor < 1 || divisor > INT32_MAX) return 0;
  const auto d = static_cast<uint64_t>(divisor);
  const uint64_t shift = std::bit_width(d - 1);
  return shift << 32 | ((((uint64_t{1} << shift) - d) << 32) / d + 1);
}

KernelSource print_kernel(const Kernel& kernel, const Schedule& schedule, const Target& target) {
  KernelSource source;
  with_deep_stack([&] { source = (target.is_cuda ? print_cuda_kernel : print_cpu_kernel)(kernel, schedule, target); });
  return source;
}

std::vector<std::string> compiler_flags(const Target& target) {
  return target.is_cuda ? std::vector<std::string>{"--std=c++17", "--fmad=false"} : cpu_compiler_flags();
}

}  // namespace cupola
