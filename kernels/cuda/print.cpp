#include "kernels/cuda/print.h"

#include <algorithm>

#include "kernels/cuda/attention/tiled.h"
#include "kernels/cuda/loops/families.h"
#include "kernels/cuda/matmul/families.h"
#include "kernels/prelude.h"
#include "scheduler/schedule.h"

namespace cupola {
namespace {

// Those that are written in terms of hardware.cuh.
std::string portable_helpers(std::string_view user) {
  static const Helpers helpers = {"cuda/helpers/vectors.cuh",    "scalars.h",
                                  "cuda/helpers/memory.cuh",     "cuda/helpers/casts.cuh",
                                  "cuda/helpers/arithmetic.cuh", "accumulators.h",
                                  "cuda/loops/folds.cuh",        "cuda/loops/sorts.cuh",
                                  "cuda/loops/atomics.cuh",      "cuda/loops/staged_rows.cuh",
                                  "cuda/matmul/groups.cuh",      "cuda/matmul/tiled.cuh",
                                  "cuda/matmul/streaming.cuh",   "cuda/matmul/floats.cuh",
                                  "cuda/attention/tiled.cuh",    "cuda/attention/floats.cuh",
                                  "cuda/attention/sums.cuh",     "cuda/attention/sides.cuh"};
  return helpers.used_by(user);
}

std::string hardware_helpers(std::string_view user) {
  static const Helpers helpers = {"cuda/helpers/hardware.cuh", "cuda/helpers/pipelines.cuh",
                                  "cuda/helpers/tensor_cores.cuh"};
  return helpers.used_by(user);
}

// Loads through a const __restrict__ pointer are not coherent, and the compiler may move them above the wait.
std::string type_of(const Writer& out, const Parameter& parameter) {
  const auto loads_it = [&](const Scalar& scalar) {
    return scalar.kind == ScalarKind::Load && scalar.buffer == parameter.buffer;
  };
  const bool coherent = waits_for_predecessor(out.target()) && std::ranges::any_of(out.kernel().scalars, loads_it);
  const std::string type = out.type_of(parameter);
  return coherent ? type.substr(0, type.find(" __restrict__")) : type;
}

KernelSource assembled(Writer& out, cuda::Printed printed) {
  const KernelBody& kernel = out.kernel();
  if (out.raise_noted_faults()) printed.functions.push_back({out.take_lines(), 1, kWarp});
  std::string wait;
  if (waits_for_predecessor(out.target())) {
    const std::string word =
        printed.table.empty() ? out.overlap() : fmt::format("table.word[{}]", printed.table.size());
    if (!printed.table.empty()) printed.table.push_back({Parameter::Kind::Overlap});
    wait = fmt::format("  wait_for_predecessor({});\n", word);
  }
  KernelSource source{.parameters = out.parameters(), .workspace_bytes = printed.workspace_bytes};

  std::string parameters;
  for (const Parameter& parameter : source.parameters) {
    parameters +=
        fmt::format("{}\n    {} {}", parameters.empty() ? "" : ",", type_of(out, parameter), out.name_of(parameter));
  }
  source.tensor_maps = printed.tensor_maps;
  for (size_t map = 0; map < source.tensor_maps.size(); ++map)
    parameters += fmt::format(",\n    TENSOR_MAP(map{})", map);
  if (!printed.table.empty()) {
    source.takes_table = true;
    source.parameters = printed.table;
    parameters = fmt::format("TABLE({})", printed.table.size());
  }
  std::string functions;
  for (const cuda::Function& function : printed.functions) {
    const std::string name =
        source.phases.empty() ? kernel.name : fmt::format("{}_{}", kernel.name, source.phases.size());
    const int blocks_at_once = source.phases.empty() ? printed.resident_blocks : 1;
    const std::string resident = printed.resident_blocks > 0 ? fmt::format(", {}", blocks_at_once) : "";
    const std::string head = function.cluster > 1
                                 ? fmt::format("CLUSTER_KERNEL({}, {}{})", function.cluster, function.threads, resident)
                                 : fmt::format("KERNEL({}{})", function.threads, resident);
    functions += fmt::format("\n{} {}({}) {{\n{}{}{}}}\n", head, name, parameters, function.early_lines,
                             function.waits_itself ? "" : wait, function.lines);
    source.phases.push_back({name, function.blocks, function.threads, function.cluster, 1, function.shared_bytes});
  }
  source.body = fmt::format("namespace cupola {{\nusing idx = {};\n{}{}}}\n", out.addressing().wide ? "i64" : "i32",
                            portable_helpers(functions), functions);
  source.hardware = hardware_helpers(source.body);
  return source;
}

KernelSource print(const LoopKernel& kernel, const Schedule& schedule, const Target& target) {
  LoopWriter out(kernel, schedule.addressing, target);
  const auto print_family = [&](const auto& family) { return cuda::print(out, family); };
  return assembled(out, std::visit(print_family, std::get<cuda::LoopSchedule>(schedule.family)));
}

KernelSource print(MatmulKernel kernel, const Schedule& schedule, const Target& target) {
  Writer out(kernel, schedule.addressing, target);
  const auto print_family = [&](const auto& family) { return cuda::print(out, kernel, family); };
  return assembled(out, std::visit(print_family, std::get<cuda::MatmulSchedule>(schedule.family)));
}

KernelSource print(const AttentionKernel& kernel, const Schedule& schedule, const Target& target) {
  Writer out(kernel, schedule.addressing, target);
  const auto print_family = [&](const auto& family) { return cuda::print(out, kernel, family); };
  return assembled(out, std::visit(print_family, std::get<cuda::AttentionSchedule>(schedule.family)));
}

}  // namespace

bool waits_for_predecessor(const Target& target) { return target.architecture >= 90; }

KernelSource print_cuda_kernel(const Kernel& kernel, const Schedule& schedule, const Target& target) {
  return std::visit([&](const auto& each) { return print(each, schedule, target); }, kernel);
}

}  // namespace cupola
