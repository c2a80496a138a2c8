#include "backend/fallback/interpreter.h"

#include <ATen/core/jit_type.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/empty_permuted.h>
#include <ATen/ops/linear.h>
#include <c10/core/GradMode.h>

#include <atomic>

#include "backend/fallback/input_screen.h"
#include "ir/error.h"
#include "runtime/program/arguments.h"
#include "runtime/program/host_functions.h"
#include "runtime/program/input_check.h"
#include "runtime/program/operators.h"
#include "runtime/support/log.h"

namespace cupola {
namespace {

using Values = std::vector<c10::IValue>;

std::string_view why_not_all_plain(std::span<const c10::IValue> inputs) {
  const bool may_be_dual = has_dual_level();
  for (const c10::IValue& input : inputs) {
    if (!input.isTensor()) continue;
    if (const std::string_view reason = why_not_plain(input.toTensor(), may_be_dual); !reason.empty()) return reason;
  }
  return "";
}

// A frozen model calls oneDNN's own operators, which have no rules for tangents or batches.
at::Tensor with_weight_unpacked(const std::string& op, const Values& arguments) {
  const at::Tensor& x = arguments.at(0).toTensor();
  const at::Tensor weight = arguments.at(1).toTensor().to_dense();
  const std::optional<at::Tensor> bias = arguments.at(2).toOptional<at::Tensor>();
  if (op == "mkldnn::_linear_pointwise") return at::linear(x, weight, bias);
  const auto pair_at = [&](int position) { return arguments.at(position).toIntVector(); };
  return at::convolution(x, weight, bias, /*stride=*/pair_at(4), /*padding=*/pair_at(3), /*dilation=*/pair_at(5),
                         /*transposed=*/false, {0, 0}, arguments.at(6).toInt());
}

class Interpreter {
 public:
  Interpreter(const Trace& trace, const HostFunctions& host_functions)
      : trace_(trace), host_functions_(host_functions), values_(trace.values.size()), symbols_(trace.hints) {}

  Values run(Values inputs, const Values& constants) {
    for (size_t i = 0; i < inputs.size(); ++i) define(trace_.inputs[i], std::move(inputs[i]));
    for (size_t i = 0; i < constants.size(); ++i) define(trace_.constants[i], constants[i]);
    std::vector<const TraceCall*> last_reader(values_.size());
    for (const TraceCall& traced : trace_.calls) {
      for (const int id : references_in(traced.call.arguments)) last_reader[id] = &traced;
    }
    for (const int id : references_in(trace_.outputs)) last_reader[id] = nullptr;

    for (const TraceCall& traced : trace_.calls) {
      Values results = leaves_of(traced.call.on_host ? call_host(traced.call) : call_operator(traced.call));
      if (traced.call.op == "aten::clone" && traced.results.at(0) >= 0)
        lay_out_as_traced(results[0], traced.results[0]);
      for (size_t k = 0; k < traced.results.size(); ++k) {
        if (traced.results[k] >= 0) define(traced.results[k], std::move(results.at(k)));
      }
      for (const int id : references_in(traced.call.arguments)) {
        if (last_reader[id] == &traced) values_[id] = {};
      }
    }
    return untyped(trace_.outputs);
  }

 private:
  void define(int id, c10::IValue value) {
    for (const Binding& binding : trace_.values[id].bindings) {
      if (!bind_symbol(binding, value, symbols_)) fail("value {} is not what was traced, but {}", id, value.tagKind());
    }
    values_[id] = std::move(value);
  }

  // Such a copy is how a saved tensor gets eager's layout back, which some of the library's kernels take on trust.
  void lay_out_as_traced(c10::IValue& copy, int id) const {
    const at::Tensor tensor = copy.toTensor();
    if (tensor.layout() != at::kStrided || !why_not_plain(tensor, has_dual_level()).empty()) return;
    const Axes order = stride_order(trace_.values[id].type.strides, symbols_);
    const std::vector<int64_t> axes(order.begin(), order.end());
    if (!tensor.permute(axes).is_contiguous())
      copy = at::empty_permuted(tensor.sizes(), axes, tensor.options()).copy_(tensor);
  }

  c10::IValue boxed(const Argument& argument, const c10::Type& type) const {
    return box(argument, type, symbols_, [this](int id) { return values_[id]; });
  }

  Values untyped(const std::vector<Argument>& arguments) const {
    Values values;
    values.reserve(arguments.size());
    for (const Argument& argument : arguments) values.push_back(boxed(argument, *c10::AnyType::get()));
    return values;
  }

  Values call_host(const Call& call) const { return host_function_for(call, host_functions_)(untyped(call.arguments)); }

  Values call_operator(const Call& call) const {
    // is_grads_batched has no rule for it.
    if (call.op == "aten::alias") return untyped(call.arguments);
    if (call.op == "aten::_lazy_clone") {  // Which would make the caller's storage copy-on-write.
      const at::Tensor tensor = untyped(call.arguments).front().toTensor();
      return {tensor.new_empty_strided(tensor.sizes(), tensor.strides()).copy_(tensor)};
    }
    // A transform may lay a result out in another way than was traced.
    const bool is_view = call.op == "aten::view" || call.op == "aten::_unsafe_view";
    const std::optional<c10::OperatorHandle> op = find_operator(is_view ? "aten::reshape" : call.op);
    if (!op) fail("the operator {} is not registered; load the library that defines it first", call.op);
    Values stack;
    for (size_t i = 0; i < call.arguments.size(); ++i) {
      const c10::Argument& parameter = op->schema().arguments().at(i);
      stack.push_back(boxed(repeated_to_fit(call.arguments[i], parameter), *parameter.type()));
    }
    const bool is_packed = call.op == "mkldnn::_linear_pointwise" || call.op == "mkldnn::_convolution_pointwise";
    if (is_packed && stack.at(1).toTensor().is_mkldnn() && stack.at(stack.size() - 3).toStringRef() == "none") {
      return {with_weight_unpacked(call.op, stack)};
    }
    op->callBoxed(stack);
    return stack;
  }

  const Trace& trace_;
  const HostFunctions& host_functions_;
  Values values_;
  std::vector<int64_t> symbols_;
};

}  // namespace

Fallback aten_fallback(std::shared_ptr<const Trace> trace, Values constants, HostFunctions host_functions) {
  return [trace = std::move(trace), constants = std::move(constants), host_functions = std::move(host_functions),
          has_logged = std::make_shared<std::atomic_flag>()](Values& inputs) -> std::optional<Values> {
    const std::string_view reason = why_not_all_plain(inputs);
    if (reason.empty()) return std::nullopt;
    if (!has_logged->test_and_set()) log_message(LogLevel::Info, "a call runs through ATen, since {}", reason);
    // Tangents pass through autograd's kernels. The trace holds the casts already.
    const c10::NoGradGuard no_grad;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    return Interpreter(*trace, host_functions).run(std::move(inputs), constants);
  };
}

}  // namespace cupola
