// Moves convolutions to the layout that suits them, and with them all that kernels compute from their results.
//
// Each traced value stays, as a copy of the moved one at eager's strides. Kernels read through that copy, so it is made
// only for what can tell the difference: an output, a library call, or a call that writes.
#include <algorithm>
#include <map>
#include <set>

#include "backend/lowering/effects.h"
#include "backend/passes/layouts/channels_last.h"
#include "backend/passes/layouts/lines_as_images.h"
#include "backend/passes/layouts/moved_views.h"

namespace cupola::passes {
namespace {

bool contains(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

bool is_matmul(std::string_view op) {
  return op == "aten::mm" || op == "aten::addmm" || op == "aten::bmm" || op == "aten::baddbmm";
}

// Whether it is as quick with operands in any order, and its result can have that order too.
bool follows_operands(const std::string& op) {
  static const std::set<std::string> ops = [] {
    const std::vector<std::string> lowered = lowered_operators();
    std::set<std::string> names(lowered.begin(), lowered.end());
    std::erase_if(names, [](const std::string& name) {
      return contains(name, "strided") || contains(name, "_foreach") || contains(name, "mm") || name.ends_with("mv") ||
             name == "aten::view.dtype";
    });
    for (const char* mode : {"nearest", "bilinear"}) {
      for (const char* pass : {"", "_backward"}) names.insert(std::string("aten::upsample_") + mode + "2d" + pass);
    }
    return names;
  }();
  return ops.contains(op);
}

bool reduces(const TraceCall* call) {
  const auto is_named = [&](std::string_view part) { return contains(call->call.op, part); };
  return std::ranges::any_of(std::initializer_list<std::string_view>{"norm", "sum", "mean", "var", "softmax"},
                             is_named);
}

bool is_expanded(Tensor x) {
  return std::ranges::any_of(all_axes(x.rank()), [&](int axis) { return x.stride(axis) == 0 && x.size(axis) != 1; });
}

class Mover {
 public:
  Mover(const Uses& uses, const PassContext& context) : context_(context), pays_(channels_last_pays(uses, context)) {
    const Trace& trace = uses.trace();
    const size_t saved = std::min<size_t>(trace.saved_for_backward, trace.outputs.size());
    for (const int id : references_in(std::span(trace.outputs).first(trace.outputs.size() - saved)))
      seen_by_caller_.insert(uses.base(uses.tensor(id)).id);
    for (const TraceCall& call : trace.calls) {
      if (!call.has_effects) continue;
      has_fence_ |= effect_of(call) == Effect::Fence;
      const std::span arguments(call.call.arguments);
      for (const int id : references_in(call.call.op == "aten::copy_" ? arguments.first(1) : arguments))
        may_change_.insert(uses.base(uses.tensor(id)).id);
    }
    for (const int id : references_in(std::span(trace.outputs).last(saved))) {
      // The caller's changes to these must reach the check of their versions.
      const Tensor x = uses.tensor(id);
      if (uses.producer(x) && !seen_by_caller_.contains(uses.base(x).id)) free_outputs_.insert(id);
    }
  }

  void visit(Rewriter& r, const TraceCall& call) {
    if (!is_repeatable(r, call)) return;
    const std::string& op = call.call.op;
    if (is_layout_view(op)) return move_views(r, call);
    if (const std::optional<Convolution> convolution = convolution_at(r, call))
      return move_convolution(r, call, *convolution);
    if (op == "aten::clone" && skip_copy(r, call)) return;
    if (is_matmul(op)) return move_factors(r, call);
    if (follows_operands(op)) follow(r, call);
  }

  // A reduction of a view that could not move reads across memory, as instance norm would.
  bool has_backfired() const { return 2 * stranded_reductions_ >= std::max(convolutions_, 1); }
  std::optional<Axes> order_of_saved(int id) const {
    const auto found = orders_.find(id);
    return found == orders_.end() ? std::nullopt : std::optional(found->second);
  }

 private:
  struct Moved {
    Tensor tensor;
    bool is_in_input = false;
  };
  using Order = std::function<std::optional<Axes>(Tensor result, size_t position)>;

  static bool is_repeatable(const Rewriter& r, const TraceCall& call) {
    return !call.has_effects && !call.call.on_host && std::ranges::all_of(call.results, [&](int id) {
      return id < 0 || (r.tensor(id).type().kind == ValueKind::Tensor && r.tensor(id).value->bindings.empty());
    });
  }

  const Moved* find(Tensor x) const {
    const auto found = moved_.find(x.id);
    return found == moved_.end() ? nullptr : &found->second;
  }
  Tensor newest(Tensor x) const { return find(x) ? find(x)->tensor : x; }

  void remember(const Rewriter& r, Tensor old, const Moved& moved) {
    if (may_change_.contains(r.base(old).id)) return;
    moved_[old.id] = moved;
    if (free_outputs_.contains(old.id) && !is_expanded(old) && !same_order(old, moved.tensor))
      orders_[old.id] = stride_order(moved.tensor.strides(), r.hints());
  }

  void move_views(Rewriter& r, const TraceCall& call) {
    const std::optional<Tensor> viewed = r.argument(call, 0);
    const Moved* whole = viewed ? find(r.base(*viewed)) : nullptr;
    if (!whole) return;
    for (const int id : call.results) {
      if (id < 0) continue;
      const Tensor view = r.tensor(id);
      if (const std::optional<Tensor> moved = same_view_of(r, view, r.base(view), whole->tensor)) {
        remember(r, view, {*moved, whole->is_in_input});
      } else if (find(*viewed) && std::ranges::any_of(r.readers(view), [&](const TraceCall* reader) {
                   return reduces(reader) && std::ranges::count(references_in(reader->call.arguments), id) > 0;
                 })) {
        ++stranded_reductions_;
      }
    }
  }

  // A copy of a moved value is that value. So is a copy of an input into another order, which is how a backward graph
  // takes what was saved in a layout of our choice.
  bool skip_copy(Rewriter& r, const TraceCall& clone) {
    const std::optional<Tensor> source = r.argument(clone, 0);
    const std::optional<Tensor> copy = r.result(clone);
    if (!source || !copy || may_change_.contains(copy->id)) return false;
    const bool is_steady_input =
        r.base(*source) == *source && !r.producer(*source) && !has_fence_ && !may_change_.contains(source->id);
    if (!find(*source) && !(is_steady_input && !same_order(*source, *copy))) return false;
    const Moved moved = find(*source) ? *find(*source) : Moved{*source, true};
    if (!dense_order(moved.tensor.sizes(), moved.tensor.strides(), r.hints())) return false;
    const bool needs_own_memory = seen_by_caller_.contains(copy->id) || (moved.is_in_input && r.is_output(*copy));
    r.replace(*copy, needs_own_memory ? r.copy(moved.tensor, copy->strides()) : moved.tensor);
    remember(r, *copy, moved);
    return true;
  }

  // Argument `position`, dense in that order.
  Tensor laid_out(Rewriter& r, const TraceCall& call, int position, const Axes& order) {
    const Tensor old = r.tensor(call.call.arguments.at(position).get<Reference>()->id);
    const View wanted(newest(old), old.sizes(), dense_strides(old.sizes(), order));
    // The library also looks at the strides of axes with one element.
    if (same_order(wanted.tensor, wanted)) return r.view(wanted);
    const Tensor copy = r.copy(wanted.tensor, wanted.strides);
    if (r.producer(old) && !find(old)) remember(r, old, {copy});
    return copy;
  }

  void move_convolution(Rewriter& r, const TraceCall& call, Convolution convolution) {
    const Target target = context_.target_at(convolution.input.place);
    const int rank = convolution.input.rank();
    const int weight = convolution.weight_position();
    std::vector<Argument> arguments = call.call.arguments;
    Axes order = channels_last(rank);
    const Tensor input = newest(r.tensor(arguments[convolution.input_position()].get<Reference>()->id));
    convolution.input = input.type();
    ++convolutions_;
    if (why_no_stencil(convolution, target, convolution_choice(context_)).empty()) {
      // A stencil takes its input as it lies. The weight follows, so that neighbouring threads read neighbours.
      arguments[convolution.input_position()] = input;
      if (has_channels_innermost(input.type(), r.hints())) {
        Axes taps_first = all_axes(rank);
        std::ranges::rotate(taps_first, taps_first.begin() + 1);
        arguments[weight] = laid_out(r, call, weight, taps_first);
      } else {
        order = all_axes(rank);
      }
      if (convolution.is_backward) arguments[0] = laid_out(r, call, 0, order);
      return repeat(r, call, std::move(arguments), [&](Tensor /*result*/, size_t position) {
        return position == 0 ? std::optional(order) : std::nullopt;
      });
    }
    if (!pays_ || !suits_channels_last(convolution, target)) return;
    // A matmul gathers its patches from any layout, and takes the filter as it lies.
    const bool has_patches = embeds_patches(convolution, target, convolution_choice(context_)) &&
                             !(convolution.is_backward && r.result(call, Convolution::kOfInput));
    for (int position = 0; position < (has_patches ? convolution.input_position() : weight + 1); ++position)
      arguments[position] = laid_out(r, call, position, order);
    repeat(r, call, std::move(arguments), [&](Tensor result, size_t position) {
      return result.rank() == rank && (position == 0 || !has_patches) ? std::optional(order) : std::nullopt;
    });
  }

  void move_factors(Rewriter& r, const TraceCall& call) {
    std::vector<Argument> arguments = call.call.arguments;
    for (int position = 0; position < std::ssize(arguments); ++position) {
      const std::optional<Tensor> old = r.argument(call, position);
      if (!old || old->rank() < 2) continue;
      const Tensor factor = newest(*old);
      if (factor.stride(-1) == 1 || factor.stride(-2) == 1) arguments[position] = factor;
    }
    repeat(r, call, std::move(arguments), [](Tensor /*result*/, size_t /*position*/) { return std::nullopt; });
  }

  // Results take the order of the largest operand that has moved.
  void follow(Rewriter& r, const TraceCall& call) {
    std::vector<Argument> arguments = call.call.arguments;
    std::optional<Tensor> leader;
    for (Argument& argument : arguments) {
      for_each_leaf(argument, [&](Argument& leaf) {
        const auto* reference = leaf.get<Reference>();
        const Moved* moved = reference ? find(r.tensor(reference->id)) : nullptr;
        if (!moved) return;
        const Tensor x = moved->tensor;
        const bool leads = !is_expanded(x) && !same_order(x, r.tensor(reference->id));
        if (leads && (!leader || elements_in(x.type(), r.hints()) > elements_in(leader->type(), r.hints()))) leader = x;
        leaf = x;
      });
    }
    repeat(r, call, std::move(arguments), [&](Tensor result, size_t /*position*/) -> std::optional<Axes> {
      if (!leader || result.rank() != leader->rank()) return std::nullopt;
      if (!dense_order(result.sizes(), result.strides(), r.hints())) return std::nullopt;
      return stride_order(leader->strides(), r.hints());
    });
  }

  // Makes the call again, if its arguments or the orders of its results have changed.
  void repeat(Rewriter& r, const TraceCall& call, std::vector<Argument> arguments, const Order& order_of) {
    bool differs = references_in(arguments) != references_in(call.call.arguments);
    std::vector<std::optional<Type>> types(call.results.size());
    for (size_t k = 0; k < types.size(); ++k) {
      if (call.results[k] < 0) continue;
      const Tensor old = r.tensor(call.results[k]);
      // A scatter's result may lie in a copy of the whole storage, which as_strided can see.
      if (old.value->storage_offset != 0) return;
      const std::optional<Axes> order = order_of(old, k);
      const Type wanted = order ? dense_type(old, old.sizes(), *order) : old.type();
      const bool moves = !same_order(old, {old, wanted.sizes, wanted.strides});
      // The library's strides on axes of one element would steer later calls, so the old value becomes a view.
      const bool is_librarys = order && is_convolution(call.call.op) && *order == channels_last(old.rank());
      types[k] = moves || is_librarys ? wanted : old.type();
      differs |= moves;
    }
    if (!differs) return;
    const std::vector<std::optional<Tensor>> results = r.emit_some(call.call.op, std::move(arguments), types);
    for (size_t k = 0; k < results.size(); ++k) {
      if (!results[k]) continue;
      const Tensor old = r.tensor(call.results[k]);
      const Tensor fresh = *results[k];
      const bool moves = fresh.strides() != old.strides();
      // If lowering leaves the call to the library, that may follow the operands, and nothing checks an output.
      const bool may_stray = !moves && old.rank() > 1 && r.is_output(old) && follows_operands(call.call.op);
      r.replace(old, may_stray ? r.copy(fresh, old.strides()) : fresh);
      if (moves) remember(r, old, {fresh});
    }
  }

  const PassContext& context_;
  bool pays_;
  bool has_fence_ = false;
  std::set<int> seen_by_caller_;  // These two hold bases.
  std::set<int> may_change_;
  std::set<int> free_outputs_;
  std::map<int, Moved> moved_;  // Valid only while the rewrite lasts.
  std::map<int, Axes> orders_;
  int convolutions_ = 0;
  int stranded_reductions_ = 0;
};

// Only a kernel writes the layout that a copy asks for. The library's clone() keeps its operand's.
bool may_move(const Trace& trace, const PassContext& context) {
  const auto is_cpu_image = [](const TraceValue& value) { return value.type.place.is_cpu() && value.type.rank() >= 3; };
  return convolution_choice(context) != KernelChoice::Library &&
         (context.lowering->cpu_kernels || std::ranges::none_of(trace.values, is_cpu_image));
}

bool has_convolution(const Trace& trace) {
  return std::ranges::any_of(trace.calls, [](const TraceCall& call) { return is_convolution(call.call.op); });
}

struct Outcome {
  Trace trace;
  std::vector<std::optional<Axes>> saved_orders;  // For each output.
};

Outcome moved_if_better(const Trace& trace, const PassContext& context) {
  Trace images = lines_as_images(trace, context);
  if (!channels_last_pays(Uses(images), context)) images = trace;
  Mover mover(Uses(images), context);
  Outcome outcome{rewrite(images, [&](Rewriter& r, const TraceCall& call) { mover.visit(r, call); }), {}};
  outcome.saved_orders.resize(trace.outputs.size());
  if (mover.has_backfired()) return {trace, outcome.saved_orders};
  for (size_t k = 0; k < images.outputs.size(); ++k) {
    if (const auto* output = images.outputs[k].get<Reference>())
      outcome.saved_orders[k] = mover.order_of_saved(output->id);
  }
  return outcome;
}

}  // namespace

Trace choose_layouts(Trace trace, const PassContext& context) {
  if (!has_convolution(trace) || !may_move(trace, context)) return trace;
  return moved_if_better(trace, context).trace;
}

std::vector<std::optional<Axes>> layouts_to_save(const Trace& trace, const PassContext& context) {
  if (!may_move(trace, context)) return std::vector<std::optional<Axes>>(trace.outputs.size());
  return moved_if_better(trace, context).saved_orders;
}

}  // namespace cupola::passes
