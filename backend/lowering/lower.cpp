#include "backend/lowering/lower.h"

#include <algorithm>
#include <set>
#include <utility>

#include "backend/lowering/attention/attention.h"
#include "backend/lowering/convolution.h"
#include "backend/lowering/effects.h"
#include "backend/lowering/preconditions.h"
#include "backend/lowering/subgraph.h"
#include "backend/lowering/table.h"
#include "ir/error.h"
#include "ir/trace/builtins.h"

namespace cupola {
namespace lowering {
namespace {

// Their results are the first argument's memory under another layout, which the trace holds.
const std::set<std::string>& layout_views() {
  static const std::set<std::string> ops = {"aten::view",
                                            "aten::_unsafe_view",
                                            "aten::_reshape_alias",
                                            "aten::alias",
                                            "aten::detach",
                                            "aten::lift_fresh",
                                            "aten::expand",
                                            "aten::t",
                                            "aten::transpose.int",
                                            "aten::permute",
                                            "aten::unsqueeze",
                                            "aten::squeeze",
                                            "aten::squeeze.dim",
                                            "aten::squeeze.dims",
                                            "aten::slice.Tensor",
                                            "aten::select.int",
                                            "aten::unbind.int",
                                            "aten::split.Tensor",
                                            "aten::split_with_sizes",
                                            "aten::diagonal",
                                            "aten::unfold",
                                            "aten::as_strided",
                                            "aten::unsafe_split.Tensor",
                                            "aten::unsafe_split_with_sizes"};
  return ops;
}

// Their results are the first argument's memory, read in another way.
bool reinterprets(const std::string& op) {
  static const std::set<std::string> ops = {"aten::view.dtype", "aten::view_as_real", "aten::view_as_complex",
                                            "aten::_conj",      "aten::_neg_view",    "prims::view_of"};
  return ops.contains(op);
}

// ATen ends the names of these with an underscore.
bool writes_first_argument(const TraceCall& traced) {
  const std::string name = traced.call.op.substr(0, traced.call.op.find('.'));
  return !traced.call.on_host && name.starts_with("aten::") && name.ends_with('_') && !name.ends_with("__");
}

bool broadcasts_to(const Shape& own, const Shape& sizes) {
  const auto fits = [](const Index& size, const Index& wanted) { return size == 1 || size == wanted; };
  return own.size() <= sizes.size() && std::equal(own.rbegin(), own.rend(), sizes.rbegin(), fits);
}

// Gives a lowering's value the traced dtype, device and sizes.
Value fit(Value x, const Type& type) {
  if (x.place() != type.place) x = where(x.builder().literal(int64_t{1}, DType::Bool, type.place), x, x);
  x = convert(x, type.dtype);
  return broadcasts_to(x.sizes(), type.sizes) ? expand(x, type.sizes) : reshape(x, type.sizes);
}

class Driver {
 public:
  Driver(const LoweringOptions& options, ValueMap& values)
      : options_(options), builder_(values.builder()), values_(values) {}

  void lower_graph(const Trace& trace) {
    for (const int id : trace.inputs) values_.set_in_memory(id, builder_.input(type_of(id), bindings_of(id)));
    for (const int id : trace.constants) values_.set_in_memory(id, builder_.constant(type_of(id)));
    for (const TraceCall& traced : trace.calls) {
      builder_.set_in_quant_region(traced.in_quant_region);
      builder_.set_origin(traced.call.op);
      if (trace.seeds_each_call) values_.forget_seeds();
      try {
        lower_call(traced);
      } catch (const Error& error) {
        throw Error(fmt::format("{} (in {})", error.what(), traced.call.op));
      } catch (const std::exception& error) {
        bug("cannot lower {}: {}", traced.call.op, error.what());
      }
    }
    builder_.set_in_quant_region(false);
  }

  void lower_call(const TraceCall& traced) {
    const Site site(values_, options_, traced.call.arguments, traced.results);
    const auto binds_symbols = [this](int id) { return id >= 0 && !bindings_of(id).empty(); };
    if ((!traced.call.on_host || is_attention(traced.call)) && std::ranges::none_of(traced.results, binds_symbols)) {
      try {
        lower_to_primitives(traced, site);
        return;
      } catch (const Declined& declined) {
        site.note_library(declined.reason);
      }
    }
    call_library(traced);
  }

 private:
  const Type& type_of(int id) const { return values_.traced(id).type; }
  const std::vector<Binding>& bindings_of(int id) const { return values_.traced(id).bindings; }

  void lower_to_primitives(const TraceCall& traced, const Site& site) {
    const std::string& op = traced.call.op;
    if (layout_views().contains(op)) return view(op, site);
    if (op == "aten::view.dtype") return view_as_dtype(traced, site);
    if (op == "aten::copy_") return write(site);
    if (op == builtins::kSeed) return values_.set_in_memory(site.results().at(0), values_.seed(site.place()).tensor);
    if (is_attention(traced.call)) return attend(traced, site);
    const Lowering* lowering = lowerings().find(op);
    decline_if(lowering == nullptr, "Cupola has no kernel for this operator.");
    compute(op, *lowering, site);
  }

  bool is_plain(int id) const {
    const Type& type = type_of(id);
    return type.kind != ValueKind::Opaque && is_computable(type.dtype) && !values_.is_negated(id) &&
           (type.place.is_cpu() || type.place.is_cuda());
  }

  // Declines unless a kernel on `place` can read every argument.
  void check_arguments(const Site& site, Place place) const {
    decline_if(place.is_cpu() && !options_.cpu_kernels, "There is no C++ compiler to build CPU kernels with.");
    for (int i = 0; i < site.count(); ++i) {
      for (const int id : references_in(site.argument(i))) {
        const Type& type = type_of(id);
        decline_if(!is_plain(id) || (type.place != place && !(type.place.is_cpu() && type.rank() == 0)));
      }
    }
  }

  void compute(const std::string& op, const Lowering& lowering, const Site& site) {
    check_arguments(site, site.place());
    for (const int id : site.results()) {
      decline_if(id >= 0 &&
                 (!is_plain(id) || type_of(id).place != site.place() || may_overlap(type_of(id), site.hints())));
    }
    check_preconditions(op, site);
    const NodeId first_node = builder_.graph().size();
    const Results results = lowering(site);
    for (size_t k = 0; k < site.results().size(); ++k) {
      const int id = site.results()[k];
      if (id < 0) continue;
      const Type& type = type_of(id);
      if (product(type.sizes) == 0 || results.uninitialized) {
        values_.set_computed(id, site.filled(type.sizes, 0, type.dtype),
                             [this, &type] { return builder_.uninitialized(type); });
        values_.mark_uninitialized(id);
      } else {
        decline_if(k >= results.values.size() || !results.values[k]);
        const Value value = fit(results.values[k], type);
        const bool is_new_tensor = value.node().is<node::Matmul, node::Materialize>() && value.id() >= first_node;
        if (is_new_tensor && value.node().type.strides == type.strides &&
            (value.node().is<node::Matmul>() || is_convolution(op))) {
          values_.set_in_memory(id, value);
          continue;
        }
        builder_.prefer_layout(value, stride_order(type.strides, builder_.hints()));
        values_.set_computed(id, value);
      }
    }
  }

  // Not in the table, since the library's kernels have results that no lowering could give.
  void attend(const TraceCall& traced, const Site& site) {
    check_arguments(site, site.place());
    const int output = traced.results[0];
    decline_if(output < 0 || !is_plain(output) || may_overlap(type_of(output), site.hints()));
    const std::vector<Value> results = lower_attention(traced.call, site);
    for (size_t k = 0; k < traced.results.size(); ++k) {
      const int id = traced.results[k];
      if (id < 0 || k >= results.size() || !results[k]) continue;
      const Type& type = results[k].node().type;
      if (results[k].node().in_memory() && type.dtype == type_of(id).dtype && type.strides == type_of(id).strides) {
        values_.set_in_memory(id, results[k]);
      } else {
        values_.set_computed(id, fit(results[k], type_of(id)));
      }
    }
  }

  void view(const std::string& op, const Site& site) {
    const int viewed = site.id(0);
    decline_if(!is_plain(viewed));
    if (op == "aten::as_strided") {
      // That offset counts from the start of the storage, and an input may lie anywhere in it.
      decline_if(site.has(3) && values_.is_in_input(viewed));
      // Only the library knows how much lies beyond.
      decline_if(!values_.lies_within_base(site.results().at(0), viewed));
    }
    for (const int id : site.results()) {
      if (id >= 0) values_.set_view(id, viewed);
    }
  }

  // Kernels read the bits of the value. Only the library can make a tensor that shares them.
  void view_as_dtype(const TraceCall& traced, const Site& site) {
    const int id = traced.results.at(0);
    const DType from = site.traced(0).dtype;
    const DType to = site.dtype();
    check_arguments(site, site.place());
    decline_if(!is_plain(id) || size_of(from) != size_of(to) || from == DType::Bool || to == DType::Bool);
    const Value bits = from == to ? site.tensor(0) : builder_.bitcast(site.tensor(0), to);
    values_.set_computed(id, bits, [this, &traced] { return library_results(traced).at(0); });
  }

  void write(const Site& site) {
    const int target = site.id(0);
    const Type& type = site.traced(0);
    check_arguments(site, type.place);
    decline_if(!values_.is_in_input(target));
    const Value contents = fit(expand(site.tensor(1), type.sizes), type);
    const Value memory = values_.tensor(target);
    builder_.write(memory, contents);
    for (const int id : site.results()) {
      if (id >= 0) values_.set_computed(id, contents, [memory] { return memory; });
    }
  }

  std::vector<Value> library_results(const TraceCall& traced) {
    const Effect effect = effect_of(traced);
    if (effect == Effect::Fence) values_.store_all();
    Call call = traced.call;
    for (Argument& argument : call.arguments) argument = values_.with_tensors(argument);
    std::vector<NodeId> mutated = written_by(call);
    for (const NodeId tensor : mutated) values_.before_overwriting(tensor);
    Value viewed;
    if (returns_first_argument(traced)) viewed = {&builder_, call.arguments[0].get<Reference>()->id};

    const Value node = builder_.call(std::move(call), effect, std::move(mutated));
    std::vector<Value> results(traced.results.size());
    for (size_t k = 0; k < results.size(); ++k) {
      const int id = traced.results[k];
      if (id >= 0) results[k] = builder_.result(node, static_cast<int>(k), type_of(id), bindings_of(id), viewed);
    }
    return results;
  }

  void call_library(const TraceCall& traced) {
    const std::vector<Value> results = library_results(traced);
    const bool negated =
        traced.call.op == "aten::_neg_view" ||
        (returns_first_argument(traced) && values_.is_negated(traced.call.arguments[0].get<Reference>()->id));
    for (size_t k = 0; k < results.size(); ++k) {
      if (!results[k]) continue;
      values_.set_in_memory(traced.results[k], results[k]);
      if (negated) values_.mark_negated(traced.results[k]);
    }
  }

  const LoweringOptions& options_;
  Builder& builder_;
  ValueMap& values_;
};

}  // namespace

std::vector<Value> lower_calls(const Trace& trace, const LoweringOptions& options, ValueMap& values) {
  Driver driver(options, values);
  for (const TraceCall& traced : trace.calls) driver.lower_call(traced);
  std::vector<Value> outputs;
  for (const int id : references_in(trace.outputs)) outputs.push_back(values.read(id));
  return outputs;
}

}  // namespace lowering

Graph lower(const Trace& trace, const LoweringOptions& options) {
  Builder builder(trace.hints);
  lowering::ValueMap values(trace, builder);
  lowering::Driver driver(options, values);
  driver.lower_graph(trace);
  std::vector<Argument> outputs;
  outputs.reserve(trace.outputs.size());
  for (const Argument& output : trace.outputs) outputs.push_back(values.with_tensors(output));
  Graph graph = std::move(builder).finish(std::move(outputs));
  for (const TraceCall& traced : trace.calls) graph.front_end_calls.push_back(traced.origin);
  return graph;
}

std::vector<std::string> lowered_operators() {
  std::vector<std::string> ops = lowering::lowerings().operators();
  // Most of these calls are the library's, so nobody may count on a kernel.
  std::erase_if(ops, is_convolution);
  // Only Cupola's own rewrites call these.
  for (const std::string_view op : {builtins::kStrip, builtins::kUniform}) std::erase(ops, op);
  ops.insert(ops.end(), lowering::layout_views().begin(), lowering::layout_views().end());
  ops.insert(ops.end(), {"aten::view.dtype", "aten::copy_"});
  return ops;
}

bool is_layout_view(const std::string& op) { return lowering::layout_views().contains(op); }

bool returns_first_argument(const TraceCall& traced) {
  const std::string& op = traced.call.op;
  const bool aliases = is_layout_view(op) || lowering::reinterprets(op) || lowering::writes_first_argument(traced);
  return aliases && !traced.call.arguments.empty() && traced.call.arguments[0].get<Reference>();
}

}  // namespace cupola
