#pragma once

#include <memory>
#include <vector>

#include "backend/lower.h"
#include "ir/trace.h"
#include "runtime/program.h"

namespace cupola {

// Fills in what `options` leaves to torch's global state. Do this once for a forward graph and its backward, and
// before making a cache key or saving.
Options resolved(Options options);

// For the devices of this machine. `shipped_cpu_kernels` says that those will be at hand even if no host compiler is.
LoweringOptions lowering_options(const Trace& trace, const Options& options, bool shipped_cpu_kernels = false);

// `constants` holds a value for each of Trace::constants.
std::shared_ptr<Program> compile(const Trace& trace, std::vector<c10::IValue> constants,
                                 const HostFunctions& host_functions, const Options& options,
                                 bool shipped_cpu_kernels = false);

}  // namespace cupola
