#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "kernels/source.h"

namespace cupola {

KernelSource print_cpu_kernel(const Kernel& kernel, const Schedule& schedule, const Target& target);

std::vector<std::string> cpu_compiler_flags();

// The helpers that `user` needs, to be put inside `namespace cupola`.
std::string cpu_helpers(std::string_view user);

}  // namespace cupola
