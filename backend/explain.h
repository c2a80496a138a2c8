#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "include/cupola/options.h"
#include "ir/trace.h"
#include "scheduler/plan.h"

namespace cupola {

struct KernelReport {
  std::string name;
  std::string kind;  // The name of its schedule's Family.
  std::string source;
  std::vector<std::string> operators;
  int64_t bytes = 0;  // Read and written.
};

struct Explanation {
  std::vector<KernelReport> kernels;       // In the order they run.
  std::vector<std::string> library_calls;  // Likewise, as in Call::op.
  std::vector<Refusal> refusals;
};

// What compile() would build, at the hints' sizes and with aligned pointers. Nothing is compiled or run.
// `target` is empty for the tensors' own devices, or such as "sm_90", which takes CPU tensors for CUDA ones.
Explanation explain(const Trace& trace, const Options& options, const std::string& target);

}  // namespace cupola
