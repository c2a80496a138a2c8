#include "backend/compile.h"

#include <ATen/Context.h>

#include <algorithm>

#include "runtime/device.h"

namespace cupola {
namespace {

bool is_cpu_tensor(const TraceValue& value) {
  return value.type.kind == ValueKind::Tensor && value.type.place.is_cpu();
}

}  // namespace

Options resolved(Options options) {
  if (!options.deterministic) options.deterministic = at::globalContext().deterministicAlgorithms();
  return options;
}

LoweringOptions lowering_options(const Trace& trace, const Options& options, bool shipped_cpu_kernels) {
  LoweringOptions lowering;
  lowering.cpu_kernels = shipped_cpu_kernels || std::ranges::none_of(trace.values, is_cpu_tensor) || cpu_runs_kernels();
  lowering.deterministic = resolved(options).deterministic == true;
  lowering.batch_invariant = options.batch_invariant;
  lowering.target_at = [](Place place) { return device_at(place)->target(); };
  return lowering;
}

std::shared_ptr<Program> compile(const Trace& trace, std::vector<c10::IValue> constants,
                                 const HostFunctions& host_functions, const Options& options,
                                 bool shipped_cpu_kernels) {
  const Options settled = resolved(options);
  const LoweringOptions lowering = lowering_options(trace, settled, shipped_cpu_kernels);
  Plan plan = make_plan(lower(trace, lowering));
  Replanner replan;
  if (!plan.graph.assumptions.empty()) {
    replan = [trace, lowering](Sizes sizes) {
      LoweringOptions resized = lowering;
      resized.sizes.assign(sizes.begin(), sizes.end());
      return make_plan(lower(trace, resized));
    };
  }
  return std::make_shared<Program>(std::move(plan), std::move(constants), host_functions, settled, std::move(replan));
}

}  // namespace cupola
