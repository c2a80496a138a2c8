#include "backend/frontends/recording/recorder.h"

#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <random>
#include <span>

#include "backend/frontends/recording/operator_facts.h"
#include "runtime/program/arguments.h"
#include "runtime/support/scratch_generators.h"

// From ATen/autocast_mode.h, which includes every operator's header.
namespace at::autocast {
ScalarType get_autocast_dtype(DeviceType device_type);
bool is_autocast_cache_enabled();
void set_autocast_cache_enabled(bool enabled);
}  // namespace at::autocast

namespace cupola::recording {
namespace {

using Key = c10::DispatchKey;
using Operator = c10::OperatorHandle;

// A new CPU tensor up to this size is taken for a table that the host is filling.
constexpr size_t kSmallBytes = 4096;

// A number that eager has put in a tensor, to pass where an operator wants one.
bool is_number(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->is_wrapped_number() && !memory_of(tensor);
}

bool is_alias(const c10::Argument& result) { return result.alias_info() != nullptr; }

bool is_known(const at::Tensor& tensor) { return is_number(tensor) || memory_of(tensor)->is_known; }

Stack mapped(const Stack& values, c10::function_ref<at::Tensor(const at::Tensor&)> replace) {
  Stack results;
  results.reserve(values.size());
  for (const c10::IValue& value : values) results.push_back(map_tensors(value, replace));
  return results;
}

std::vector<at::Tensor> tensors_at(const Stack& values, const std::vector<size_t>& positions) {
  Stack chosen;
  for (const size_t position : positions) chosen.push_back(values[position]);
  return tensors_in(chosen);
}

// Bytes that the host will not write by chance, so that any write shows.
void scramble(const at::Tensor& real) {
  std::minstd_rand bits;
  for (char& byte : std::span(static_cast<char*>(real.storage().mutable_data()), real.storage().nbytes())) {
    byte = static_cast<char>(bits());
  }
}

// Calls made while it lives are run for their results' layouts, and move no generator on.
class ShadowRun {
 public:
  explicit ShadowRun(const Operator& op) {
    if (is_random(op) || !is_aten(op)) scratch_generators_.emplace();
  }

 private:
  Unrecorded unrecorded_;
  std::optional<ScratchGenerators> scratch_generators_;
};

// Gives the operator's results, and then the tensors that it wrote, which are copies.
Stack call_on_copies(const Operator& op, Stack arguments, const std::vector<size_t>& written) {
  for (const size_t i : written)
    arguments[i] = map_tensors(arguments[i], [](const at::Tensor& x) { return x.clone(); });
  const std::vector<at::Tensor> copies = tensors_at(arguments, written);
  op.callBoxed(arguments);
  for (size_t k = 0; k < arguments.size(); ++k) {
    if (op.schema().returns()[k].alias_info()) arguments[k] = c10::IValue();
  }
  arguments.insert(arguments.end(), copies.begin(), copies.end());
  return arguments;
}

// What an operator returns that has written to its arguments. `fresh` holds the results that alias none.
Stack results_after_write(const Operator& op, const Stack& arguments, const Stack& fresh) {
  const std::vector<c10::Argument>& parameters = op.schema().arguments();
  Stack results;
  for (const c10::Argument& result : op.schema().returns()) {
    const auto aliased = std::ranges::find_if(parameters, [&](const c10::Argument& parameter) {
      return result.alias_info() && parameter.alias_info() &&
             parameter.alias_info()->beforeSets() == result.alias_info()->beforeSets();
    });
    results.push_back(aliased == parameters.end() ? fresh.at(results.size()) : arguments[aliased - parameters.begin()]);
  }
  return results;
}

class Recorder final : public DispatchMode {
 public:
  Recorder(const IsFixed& is_fixed, const void* caller_frame) : tape_(is_fixed, caller_frame) {}

  Tape& tape() { return tape_; }

  void intercept(const Operator& op, c10::DispatchKeySet keys, Stack& stack) override {
    const auto first = stack.end() - std::ssize(op.schema().arguments());
    const Stack arguments(std::make_move_iterator(first), std::make_move_iterator(stack.end()));
    stack.erase(first, stack.end());
    for (c10::IValue& result : call(op, keys, arguments)) stack.push_back(std::move(result));
  }

 private:
  Stack call(const Operator& op, c10::DispatchKeySet keys, const Stack& given) {
    Stack arguments = mapped(given, [&](const at::Tensor& x) { return is_number(x) ? x : tape_.stand_in_for(x); });
    for (const Key autocast : {Key::AutocastCUDA, Key::AutocastCPU}) {
      if (!keys.has(autocast) || !op.hasKernelForDispatchKey(autocast)) continue;
      op.callBoxedForDispatchKey(autocast, arguments);
      return arguments;
    }
    if (is_composite(op, keys)) return expand(op, arguments);
    if (op.hasTag(at::Tag::inplace_view)) return change_layout(op, arguments);
    check_independence(op, arguments);
    const std::vector<size_t> written = written_arguments(op, arguments);
    return written.empty() ? compute(op, arguments) : update(op, arguments, written);
  }

  static void check_independence(const Operator& op, const Stack& arguments) {
    const std::vector<at::Tensor> tensors = tensors_in(arguments);
    if (is_aten(op) && std::ranges::all_of(tensors, is_known)) return;
    if (reads_values(op)) {
      throw Unrecordable(fmt::format("a read of a tensor's value on the host, as by item() ({}): later calls would "
                                     "reuse this call's value. Compute with the tensor, as with where(), or read it "
                                     "outside the compiled function",
                                     name_of(op)),
                         true);
    }
    if (sizes_depend_on_values(op, arguments)) {
      throw Unrecordable(fmt::format("{}: the size of its result depends on a tensor's values. Call it outside the "
                                     "compiled function",
                                     name_of(op)),
                         true);
    }
  }

  // A composite that reaches for raw data, or checks its indices on the host, is recorded whole.
  Stack expand(const Operator& op, const Stack& arguments) {
    try {
      Stack results = arguments;
      op.callBoxedForDispatchKey(Key::CompositeImplicitAutograd, results);
      return results;
    } catch (const std::exception& error) {
      const auto* refusal = dynamic_cast<const Unrecordable*>(&error);
      const bool refused = std::string_view(error.what()).starts_with(kRefusal);
      const bool only_checks = name_of(op) == "aten::one_hot";
      if (!refused || op.schema().hasAnyAliasInfo() || (refusal && refusal->reads_values && !only_checks)) throw;
    }
    check_independence(op, arguments);
    return compute(op, arguments, /*check_sizes=*/true);
  }

  static Stack shadows_of(const Stack& arguments) {
    const Unrecorded unrecorded;
    return mapped(arguments, [](const at::Tensor& x) { return is_number(x) ? x : shadow_of(x); });
  }

  static Stack run(const Operator& op, const Stack& arguments) {
    Stack stack = shadows_of(arguments);
    const std::vector<at::Tensor> shadows = tensors_in(stack);
    ShadowRun shadow_run(op);
    op.callBoxed(stack);
    if (!is_aten(op) && !std::ranges::equal(shadows, tensors_in(arguments), same_layout)) {
      refuse("{}: it resizes a tensor that has elements", name_of(op));
    }
    for (const at::Tensor& result : tensors_in(stack)) {
      if (!is_plain(result)) refuse("{}: its result is sparse, nested, quantized or negated", name_of(op));
    }
    return stack;
  }

  // The argument whose memory a real result lies in, if any.
  static at::Tensor viewed_by(const at::Tensor& real, const Stack& arguments) {
    for (const at::Tensor& tensor : tensors_in(arguments)) {
      if (!is_number(tensor) && memory_of(tensor)->real.is_alias_of(real)) return tensor;
    }
    return {};
  }

  static void note_offset(const Operator& op, const Stack& arguments) {
    if (!name_of(op).starts_with("aten::as_strided") || !arguments.back().isInt()) return;
    memory_of(arguments[0].toTensor())->offset_matters = true;
  }

  std::vector<Argument> traced_arguments(const Operator& op, const Stack& arguments) {
    const auto refer = [&](const c10::IValue& value) -> Argument {
      if (!value.isTensor()) return {tape_.add_opaque(value)};
      if (!is_number(value.toTensor())) return {tape_.read(value.toTensor())};
      const Unrecorded unrecorded;
      return to_argument(value.toTensor().item(), *c10::AnyType::get(), {});
    };
    std::vector<Argument> traced;
    for (const c10::Argument& parameter : op.schema().arguments()) {
      traced.push_back(to_argument(arguments[traced.size()], *parameter.real_type(), refer));
    }
    return traced;
  }

  Stack compute(const Operator& op, const Stack& arguments, bool check_sizes = false) {
    Stack results = run(op, arguments);
    const std::vector<at::Tensor> reals = tensors_in(results);
    if (reals.empty() && !results.empty() && is_aten(op)) return results;
    note_offset(op, arguments);
    const auto is_view = [&](const at::Tensor& real) {
      const at::Tensor viewed = viewed_by(real, arguments);
      return viewed.defined() && viewed.dtype() == real.dtype() && viewed.is_conj() == real.is_conj();
    };
    if (is_aten(op) && !reals.empty() && std::ranges::all_of(reals, is_view)) {
      return mapped(results, [&](const at::Tensor& real) { return Tape::add_view(viewed_by(real, arguments), real); });
    }

    TraceCall traced{
        {name_of(op), false, traced_arguments(op, arguments)}, {}, results.empty() || op.schema().is_mutable()};
    Stack leaves;
    for (const c10::IValue& result : results) flatten(result, leaves);
    std::vector<int> values;
    for (const c10::IValue& leaf : leaves) {
      const bool is_tensor = leaf.isTensor() && leaf.toTensor().defined();
      traced.results.push_back(is_tensor ? values.emplace_back(tape_.add_value(leaf.toTensor())) : -1);
    }
    tape_.add_call(std::move(traced));
    auto value = values.begin();
    return mapped(results, [&](const at::Tensor& real) {
      if (check_sizes || !is_aten(op)) hold_to_sizes(op, real, *value);
      return add_result(op, arguments, real, *value++);
    });
  }

  at::Tensor add_result(const Operator& op, const Stack& arguments, const at::Tensor& real, int value) {
    const std::vector<at::Tensor> tensors = tensors_in(arguments);
    const bool known = is_aten(op) && !is_random(op) && std::ranges::all_of(tensors, is_known);
    const bool blank = leaves_uninitialized(op);
    if (!real.is_cpu() || !(blank || (known && tensors.empty()))) {
      const at::Tensor viewed = viewed_by(real, arguments);
      return tape_.add_result(real, value, known, viewed.defined() ? memory_of(viewed) : nullptr);
    }
    if (blank) scramble(real);
    return tape_.add_open_result(real, blank && real.storage().nbytes() <= kSmallBytes ? -1 : value);
  }

  // Nothing says whether such an operator's sizes depend on data, and the function may have read them.
  void hold_to_sizes(const Operator& op, const at::Tensor& real, int value) {
    const auto check = [name = name_of(op), sizes = real.sizes().vec()](const Stack& given) {
      const c10::IntArrayRef found = given[0].toTensor().sizes();
      if (!found.equals(sizes)) {
        fail(
            "{} gave a result of sizes {} when it was recorded, and now gives {}. Call it outside the compiled "
            "function",
            name, c10::str(c10::IntArrayRef(sizes)), c10::str(found));
      }
      return Stack();
    };
    tape_.add_host_call("check_sizes", check, {{Reference{value}}}, {}, /*has_effects=*/true);
  }

  Stack update(const Operator& op, const Stack& arguments, const std::vector<size_t>& written) {
    const auto is_small_table = [](const at::Tensor& x) {
      return is_number(x) || (memory_of(x)->open_hash && x.storage().nbytes() <= kSmallBytes);
    };
    const std::string& name = op.operator_name().name;
    const bool fills = name == "aten::fill_" || name == "aten::zero_" || name == "aten::copy_";
    if (fills && std::ranges::all_of(tensors_in(arguments), is_small_table)) {
      run(op, arguments);
      return {arguments[0]};
    }
    const std::vector<at::Tensor> targets = tensors_at(arguments, written);
    if (!is_aten(op) && std::ranges::none_of(op.schema().returns(), is_alias) &&
        std::ranges::all_of(targets, Tape::can_lend)) {
      tape_.lend(targets);
      return compute(op, arguments);
    }
    Stack fresh;
    std::vector<at::Tensor> contents = through_twin(op, arguments, targets);
    if (contents.empty()) {
      fresh = through_copies(op, arguments, written);
      contents = tensors_in(c10::ArrayRef(fresh).slice(op.schema().returns().size()));
    }
    for (size_t k = 0; k < targets.size(); ++k) {
      if (targets[k].sizes().equals(contents[k].sizes())) {
        tape_.write(targets[k], contents[k]);
      } else {
        become(op, targets[k], contents[k]);
      }
    }
    return results_after_write(op, arguments, fresh);
  }

  // Empty unless a functional operator gives just what `op` would write.
  static std::vector<at::Tensor> through_twin(const Operator& op, Stack arguments,
                                              const std::vector<at::Tensor>& targets) {
    const std::optional<Operator> twin = functional_twin(op);
    if (!twin || !std::ranges::all_of(op.schema().returns(), is_alias)) return {};
    const bool in_place = twin->schema().arguments().size() == arguments.size();
    arguments.resize(twin->schema().arguments().size());
    // Autocast leaves operators that write alone.
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    twin->callBoxed(arguments);
    const std::vector<at::Tensor> contents = tensors_in(arguments);
    const auto fits = [&](const at::Tensor& from, const at::Tensor& to) {
      if (from.device() != to.device()) return false;
      if (in_place) return from.sizes().equals(to.sizes()) && c10::canCast(from.scalar_type(), to.scalar_type());
      return from.dtype() == to.dtype() && (from.sizes().equals(to.sizes()) || to.numel() == 0);
    };
    return std::ranges::equal(contents, targets, fits) ? contents : std::vector<at::Tensor>();
  }

  // Records a host function that calls the operator itself, and gives stand-ins for what call_on_copies() does.
  Stack through_copies(const Operator& op, const Stack& arguments, const std::vector<size_t>& written) {
    Stack shadows = shadows_of(arguments);
    ShadowRun shadow_run(op);
    const Stack results = call_on_copies(op, std::move(shadows), written);
    const at::Tensor slot = at::empty({0});
    std::vector<Argument> passed;
    const Stack pattern = mapped(arguments, [&](const at::Tensor& x) {
      if (!is_number(x)) passed.push_back({tape_.read(x)});
      return is_number(x) ? x : slot;
    });
    const auto function = [op, pattern, written](const Stack& given) {
      auto next = given.begin();
      const Stack filled = mapped(pattern, [&](const at::Tensor& x) { return is_number(x) ? x : next++->toTensor(); });
      const std::vector<at::Tensor> tensors = tensors_in(call_on_copies(op, filled, written));
      return Stack(tensors.begin(), tensors.end());
    };
    std::vector<int> values;
    Stack stand_ins = mapped(results, [&](const at::Tensor& real) {
      return tape_.add_result(real, values.emplace_back(tape_.add_value(real)), /*is_known=*/false);
    });
    tape_.add_host_call(name_of(op), function, std::move(passed), std::move(values), !is_aten(op));
    return stand_ins;
  }

  // Resizes an empty tensor, as an out= operator does.
  void become(const Operator& op, const at::Tensor& target, const at::Tensor& contents) {
    if (target.numel() != 0 || tape_.is_the_callers(target)) {
      refuse("{}: it resizes a tensor that has elements, or that the function did not make", name_of(op));
    }
    c10::TensorImpl& impl = *target.unsafeGetTensorImpl();
    impl.set_storage_keep_dtype(contents.storage());
    impl.set_sizes_and_strides(contents.sizes(), contents.strides(), contents.storage_offset());
  }

  Stack change_layout(const Operator& op, const Stack& arguments) {
    const at::Tensor& target = arguments[0].toTensor();
    const std::string& name = op.operator_name().name;
    if (name == "aten::resize_") {
      const std::vector<int64_t> sizes = arguments[1].toIntVector();
      const auto format = arguments[2].toOptional<c10::MemoryFormat>();
      if (format || !target.sizes().equals(sizes)) become(op, target, at::empty(sizes, target.options(), format));
      return {target};
    }
    if (name == "aten::set_" || name.find("resize") != std::string::npos) refuse("{}", name_of(op));
    note_offset(op, arguments);
    const at::Tensor view = Tape::add_view(target, run(op, arguments)[0].toTensor());
    if (same_layout(view, target)) return {target};
    if (tape_.is_the_callers(target)) refuse("{} on a tensor that the function did not make", name_of(op));
    target.unsafeGetTensorImpl()->set_sizes_and_strides(view.sizes(), view.strides(), view.storage_offset());
    return {target};
  }

  Tape tape_;
};

}  // namespace

Recording record(const Stack& arguments, Body body, const IsFixed& is_fixed) {
  const c10::NoGradGuard no_grad;
  Recorder recorder(is_fixed, __builtin_frame_address(0));
  Stack stand_ins = mapped(arguments, [&](const at::Tensor& real) { return recorder.tape().add_argument(real); });
  c10::IValue result;
  {
    // Autocast's cache of weights would keep stand-ins.
    const auto restore = c10::make_scope_exit(
        [cached = at::autocast::is_autocast_cache_enabled()] { at::autocast::set_autocast_cache_enabled(cached); });
    at::autocast::set_autocast_cache_enabled(false);
    const DispatchMode::Scope recorded(recorder);
    result = body(std::move(stand_ins));
  }
  return std::move(recorder.tape()).finish(std::move(result));
}

bool is_recording() { return dynamic_cast<const Recorder*>(DispatchMode::current()) != nullptr; }

void describe_modes(c10::SmallVectorImpl<int64_t>& words) {
  const c10::DispatchKeySet excluded = c10::impl::tls_local_dispatch_key_set().excluded_;
  const auto autocast = [&](Key key, c10::DeviceType type) {
    return excluded.has(key) ? -1 : static_cast<int64_t>(at::autocast::get_autocast_dtype(type));
  };
  words.append({autocast(Key::AutocastCPU, c10::kCPU), autocast(Key::AutocastCUDA, c10::kCUDA),
                static_cast<int64_t>(c10::get_default_dtype_as_scalartype()),
                static_cast<int64_t>(at::globalContext().deterministicAlgorithms())});
}

}  // namespace cupola::recording
