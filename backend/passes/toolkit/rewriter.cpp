#include "backend/passes/toolkit/rewriter.h"

#include <algorithm>
#include <utility>

#include "backend/frontends/boxed.h"
#include "backend/passes/toolkit/dead_calls.h"
#include "ir/error.h"
#include "runtime/program/operators.h"

namespace cupola::passes {
namespace {

void add_defaults(Call& call) {
  const std::optional<c10::OperatorHandle> op = find_operator(call.op);
  if (!op) bug("a pass emits {}, which is not registered", call.op);
  const std::vector<c10::Argument>& parameters = op->schema().arguments();
  const auto misfit = [&](const c10::IValue&) -> Argument { bug("a pass gives {} the wrong arguments", call.op); };
  while (call.arguments.size() != parameters.size()) {
    const size_t next = call.arguments.size();
    if (next > parameters.size() || !parameters[next].default_value()) misfit({});
    call.arguments.push_back(to_argument(*parameters[next].default_value(), *parameters[next].real_type(), misfit));
  }
}

void broadcast_with(Shape& sizes, const Shape& other) {
  if (sizes.size() < other.size()) sizes.insert(sizes.begin(), other.size() - sizes.size(), 1);
  auto size = sizes.end() - std::ssize(other);
  for (const Index& offered : other) {
    if (*size == 1) *size = offered;
    ++size;
  }
}

}  // namespace

Trace rewrite(Trace trace, const Rule& rule) {
  Rewriter rewriter(trace);
  for (const TraceCall& call : trace.calls) {
    rewriter.current_ = rewriter.position(call);
    rewriter.model_ = &call;
    rule(rewriter, call);
  }
  if (rewriter.replacements_.empty() && rewriter.erased_.empty()) return trace;
  rewriter.apply_to(trace);
  return remove_dead_calls(std::move(trace));
}

void Rewriter::apply_to(Trace& trace) {
  std::ranges::move(values_, std::back_inserter(trace.values));
  auto next = emitted_.begin();
  for (int position = 0; TraceCall & call : std::exchange(trace.calls, {})) {
    for (; next != emitted_.end() && next->first == position; ++next) trace.calls.push_back(std::move(next->second));
    if (!std::ranges::binary_search(erased_, position++)) trace.calls.push_back(std::move(call));
  }
  const auto redirect = [&](Argument& leaf) {
    auto* reference = std::get_if<Reference>(&leaf.value);
    while (reference && replacements_.contains(reference->id)) reference->id = replacements_[reference->id];
  };
  for (TraceCall& call : trace.calls) {
    for (Argument& argument : call.call.arguments) for_each_leaf(argument, redirect);
  }
  for (Argument& output : trace.outputs) for_each_leaf(output, redirect);
}

Tensor Rewriter::old_or_new(int id) const {
  const int old = static_cast<int>(trace().values.size());
  return id < old ? tensor(id) : Tensor{id, &values_.at(id - old)};
}

Tensor Rewriter::add_call(std::string op, std::vector<Argument> arguments, TraceValue result) {
  const int id = static_cast<int>(trace().values.size() + values_.size());
  values_.push_back(std::move(result));
  TraceCall call{.call = {.op = std::move(op), .arguments = std::move(arguments)},
                 .results = {id},
                 .in_quant_region = model_->in_quant_region,
                 .origin = model_->origin};
  add_defaults(call.call);
  emitted_.emplace_back(current_, std::move(call));
  return old_or_new(id);
}

Tensor Rewriter::emit(std::string op, std::vector<Argument> arguments, Type result) {
  return add_call(std::move(op), std::move(arguments), {std::move(result)});
}

std::vector<Tensor> Rewriter::emit_all(std::string op, std::vector<Argument> arguments,
                                       const std::vector<Type>& results) {
  std::vector<Tensor> tensors = {emit(std::move(op), std::move(arguments), results.front())};
  for (const Type& type : std::span(results).subspan(1)) {
    values_.push_back({type});
    tensors.push_back(old_or_new(tensors.back().id + 1));
    emitted_.back().second.results.push_back(tensors.back().id);
  }
  return tensors;
}

std::vector<std::optional<Tensor>> Rewriter::emit_some(std::string op, std::vector<Argument> arguments,
                                                       const std::vector<std::optional<Type>>& results) {
  std::vector<Type> types;
  for (const std::optional<Type>& type : results) {
    if (type) types.push_back(*type);
  }
  const std::vector<Tensor> defined = emit_all(std::move(op), std::move(arguments), types);
  std::vector<int>& ids = emitted_.back().second.results;
  ids.clear();
  std::vector<std::optional<Tensor>> tensors;
  for (auto next = defined.begin(); const std::optional<Type>& type : results) {
    ids.push_back(type ? next->id : -1);
    tensors.push_back(type ? std::optional(*next++) : std::nullopt);
  }
  return tensors;
}

Tensor Rewriter::pointwise(std::string op, std::vector<Argument> arguments, DType dtype) {
  Type type{.dtype = dtype};
  const std::vector<int> operands = references_in(arguments);
  for (const int id : operands) {
    broadcast_with(type.sizes, old_or_new(id).sizes());
    if (type.place.is_cpu()) type.place = old_or_new(id).place();
  }
  const auto leading = std::ranges::find_if(operands, [&](int id) {
    return old_or_new(id).sizes() == type.sizes && std::ranges::count(old_or_new(id).strides(), 0) == 0;
  });
  const Axes order =
      leading == operands.end() ? all_axes(type.rank()) : stride_order(old_or_new(*leading).strides(), hints());
  type.strides = dense_strides(type.sizes, order);
  return emit(std::move(op), std::move(arguments), std::move(type));
}

Tensor Rewriter::view(const View& view, const Index& skipped) {
  const Tensor x = view.tensor;
  if (view.sizes == x.sizes() && view.strides == x.strides() && skipped == 0) return x;
  const Index offset = x.value->storage_offset + skipped;
  return add_call("aten::as_strided",
                  {x, list_of(view.sizes), list_of(view.strides), skipped == 0 ? Argument() : Argument{offset}},
                  {{ValueKind::Tensor, x.dtype(), x.place(), view.sizes, view.strides}, offset});
}

Tensor Rewriter::slice(Tensor x, int axis, const Index& start, const Index& count) {
  if (count == x.size(axis)) return x;
  TraceValue part{x.type(), x.value->storage_offset + start * x.stride(axis)};
  part.type.sizes.at(axis) = count;
  return add_call("aten::slice.Tensor", {x, {Index(axis)}, {start}, {start + count}}, std::move(part));
}

Tensor Rewriter::empty(const Type& type) {
  return emit("aten::empty_strided", {list_of(type.sizes), list_of(type.strides), {type.dtype}, {}, {type.place}},
              type);
}

Tensor Rewriter::copy(Tensor x, const Shape& strides) {
  return emit("aten::clone", {x}, {ValueKind::Tensor, x.dtype(), x.place(), x.sizes(), strides});
}

Tensor Rewriter::cast(Tensor x, DType dtype) {
  return x.dtype() == dtype ? x : pointwise("aten::_to_copy", {x, {dtype}}, dtype);
}

Tensor Rewriter::reshape(Tensor x, const Shape& sizes) {
  if (const std::optional<View> found = reshaped(x, sizes)) return view(*found);
  return view({copy(x, contiguous_strides(x.sizes())), sizes, contiguous_strides(sizes)});
}

void Rewriter::write(std::string op, std::vector<Argument> arguments) {
  TraceCall call{.call = {.op = std::move(op), .arguments = std::move(arguments)},
                 .results = {-1},
                 .has_effects = true,
                 .origin = model_->origin};
  add_defaults(call.call);
  emitted_.emplace_back(current_, std::move(call));
}

void Rewriter::replace(Tensor old, Tensor by) {
  if (old.dtype() != by.dtype() || old.sizes() != by.sizes()) bug("a pass changes the type of value {}", old.id);
  // Views of the old value find their elements by its strides and its offset.
  TraceValue wanted{old.type(), old.value->storage_offset};
  if (by.value->storage_offset != wanted.storage_offset || !same_order(old, by)) {
    by = add_call("aten::clone", {by}, std::move(wanted));
  } else if (by.strides() != old.strides()) {
    by = add_call("aten::as_strided", {by, list_of(old.sizes()), list_of(old.strides())}, std::move(wanted));
  }
  replacements_[old.id] = by.id;
}

void Rewriter::erase() { erased_.push_back(current_); }

}  // namespace cupola::passes
