#include "backend/explain.h"

#include <charconv>

#include "backend/compile.h"
#include "ir/error.h"
#include "runtime/device.h"
#include "runtime/traffic.h"

namespace cupola {
namespace {

Target parse_target(const std::string& name) {
  constexpr std::string_view kPrefix = "sm_";
  int architecture = 0;
  const char* end = name.data() + name.size();
  if (!name.starts_with(kPrefix) || std::from_chars(name.data() + kPrefix.size(), end, architecture).ptr != end ||
      architecture < 50) {
    fail("unknown target '{}'; name a CUDA architecture, such as 'sm_90'", name);
  }
  return Target::cuda(architecture);
}

// Python numbers reach a graph as 0-d float64 tensors, which stay on the CPU beside CUDA tensors.
std::vector<bool> host_scalars(const Trace& trace) {
  std::vector<bool> stays(trace.values.size());
  for (const int id : trace.inputs) {
    const Type& type = trace.values[id].type;
    stays[id] = type.dtype == DType::F64 && type.rank() == 0;
  }
  return stays;
}

Trace moved_to_gpu(Trace trace) {
  constexpr Place kGpu = {Place::kCuda, 0};
  const std::vector<bool> stays = host_scalars(trace);
  for (size_t id = 0; id < trace.values.size(); ++id) {
    Type& type = trace.values[id].type;
    if (type.kind == ValueKind::Tensor && type.place.is_cpu() && !stays[id]) type.place = kGpu;
  }
  for (TraceCall& call : trace.calls) {
    for (Argument& argument : call.call.arguments) {
      if (const auto* place = argument.get<Place>(); place && place->is_cpu()) argument.value = kGpu;
    }
  }
  return trace;
}

KernelReport report_on(const Graph& graph, const Kernel& kernel, const Target& target) {
  const Situation situation{graph.hints, std::vector<bool>(kernel.buffers.size(), true)};
  const Schedule schedule = schedules_for(kernel, target, situation).front();
  KernelReport report{kernel.name, std::string(name_of(schedule.family)),
                      print_kernel(kernel, schedule, target).text()};
  for (const int origin : kernel.origins) report.operators.push_back(graph.origins[origin]);
  report.bytes = bytes_moved(graph, kernel, graph.hints);
  return report;
}

}  // namespace

Explanation explain(const Trace& trace, const Options& options, const std::string& target) {
  const std::optional<Target> gpu = target.empty() ? std::nullopt : std::optional(parse_target(target));
  const Trace placed = gpu ? moved_to_gpu(trace) : trace;
  LoweringOptions lowering = lowering_options(placed, options);
  lowering.target_at = [&](Place place) { return gpu && place.is_cuda() ? *gpu : device_at(place)->target(); };
  const Plan plan = make_plan(lower(placed, lowering));
  Explanation explanation{.refusals = plan.refusals};
  for (const Step& step : plan.steps) {
    if (step.kind == Step::Kind::Call) explanation.library_calls.push_back(plan.graph[step.slot].call->op);
    if (step.kind != Step::Kind::Launch) continue;
    const Kernel& kernel = plan.kernels[step.kernel];
    if (kernel.rows.evaluate(plan.graph.hints) <= 0) continue;
    explanation.kernels.push_back(report_on(plan.graph, kernel, lowering.target_at(kernel.place)));
  }
  return explanation;
}

}  // namespace cupola
