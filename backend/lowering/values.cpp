#include "backend/lowering/values.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "backend/lowering/attention/mask_work.h"
#include "backend/lowering/formulas.h"
#include "ir/error.h"
#include "ir/strides.h"

namespace cupola::lowering {

namespace {

// How many elements lie from a layout's first to its last.
Index span_of(const Shape& sizes, const Shape& strides) {
  Index span = 1;
  for (size_t axis = 0; axis < sizes.size(); ++axis) span = span + (sizes[axis] - 1) * strides[axis];
  return span;
}

}  // namespace

bool stays_within(const Shape& sizes, const Shape& strides, const Index& offset, const Index& count, Sizes hints) {
  if (product(sizes).evaluate(hints) == 0) return true;
  const auto is_negative = [&](const Index& index) { return index.evaluate(hints) < 0; };
  return sizes.size() == strides.size() && !is_negative(offset) && std::ranges::none_of(strides, is_negative) &&
         !is_negative(count - offset - span_of(sizes, strides));
}

ValueMap::ValueMap(const Trace& trace, Builder& builder)
    : trace_(trace),
      builder_(builder),
      entries_(trace.values.size()),
      readers_(trace.values.size()),
      mask_work_(mask_work_in(trace)) {
  for (const TraceCall& call : trace.calls) {
    for (const int id : references_in(call.call.arguments)) ++readers_.at(id);
  }
  for (const int id : references_in(trace.outputs)) ++readers_.at(id);
}

ValueMap::Entry& ValueMap::entry(int id) {
  Entry& found = entries_.at(id);
  if (found.base < 0) bug("value {} of the trace is used before it is made", id);
  return found;
}

Value ValueMap::stored(Value x) {
  Value& copy = copies_[x.id()];
  if (!copy) copy = builder_.materialize(x, contiguous_type(x));
  return copy;
}

std::pair<Value, Value> ValueMap::sorted(Value list) {
  std::pair<Value, Value>& results = sorts_[list.id()];
  if (results.first) return results;
  const Value keys = stored(list);
  const Value call =
      builder_.call({.op = "aten::sort.stable", .arguments = {{Reference{keys.id()}}, {true}, {Index(0)}, {false}}});
  Type type = keys.node().type;
  results.first = builder_.result(call, 0, type);
  type.dtype = DType::I64;
  results.second = builder_.result(call, 1, type);
  return results;
}

void ValueMap::set_in_memory(int id, Value memory) {
  entries_.at(id) = {.base = id, .in_memory = true, .value = memory, .tensor = memory};
}

void ValueMap::set_computed(int id, Value value, std::function<Value()> make_tensor) {
  entries_.at(id) = {.base = id, .value = value, .make_tensor = std::move(make_tensor)};
  dependents_.add(id, value.id());
  computed_.push_back(id);
}

void ValueMap::set_view(int id, int viewed) {
  const int base = entry(viewed).base;
  entries_.at(id) = {.base = base};
  entries_[base].views.push_back(id);
}

void ValueMap::store(int id) {
  Entry& found = entries_[id];
  if (found.base != id || found.in_memory) return;
  found.value = tensor(id);  // If nothing reads it after all, it is dropped with the dead nodes.
  found.in_memory = true;
  for (const int view : found.views) {
    if (entries_[view].base == id) entries_[view].value = {};
  }
}

void ValueMap::before_overwriting(NodeId tensor) {
  for (const int id : dependents_.take(builder_.graph(), tensor)) store(id);
}

void ValueMap::store_all() {
  for (const int id : std::exchange(computed_, {})) store(id);
}

bool ValueMap::is_in_input(int id) const {
  const Entry& base = entries_.at(entries_.at(id).base);
  return base.in_memory && base.tensor.node().is<node::Input>();
}

bool ValueMap::lies_within_base(int id, int viewed) const {
  const TraceValue& view = traced(id);
  const TraceValue& base = traced(entries_.at(viewed).base);
  return product(base.type.sizes).evaluate(builder_.hints()) > 0 &&
         stays_within(view.type.sizes, view.type.strides, view.storage_offset - base.storage_offset,
                      span_of(base.type.sizes, base.type.strides), builder_.hints());
}

std::optional<Value> ValueMap::reindexed(int id, int base) {
  const Type& view = traced(id).type;
  const Type& whole = traced(base).type;
  const Index offset = traced(id).storage_offset - traced(base).storage_offset;
  if (view.sizes == whole.sizes && view.strides == whole.strides && offset == 0) return read(base);
  if (entry(base).in_memory || product(view.sizes) == 0) return std::nullopt;
  const std::optional<Axes> order = dense_order(whole.sizes, whole.strides, builder_.hints());
  if (!order || !stays_within(view.sizes, view.strides, offset, product(whole.sizes), builder_.hints())) {
    return std::nullopt;
  }
  Shape strides = view.strides;
  for (Index& stride : strides) stride = stride_unless_empty(stride_unless_empty(stride, whole.sizes), view.sizes);
  const Index address = offset + address_of(axis_variables(view.sizes), strides);
  return builder_.reindex(read(base), view.sizes, unflatten(address, whole.sizes, *order));
}

Value ValueMap::read(int id) {
  Entry& found = entry(id);
  if (!found.value) {
    const std::optional<Value> computed = reindexed(id, found.base);
    found.value = computed ? *computed : tensor(id);
  }
  return found.value;
}

Value ValueMap::tensor(int id) {
  Entry& found = entry(id);
  if (found.tensor) return found.tensor;
  const Type& type = traced(id).type;
  if (found.base != id) {
    const Index offset = traced(id).storage_offset - traced(found.base).storage_offset;
    found.tensor = builder_.view(tensor(found.base), type.sizes, type.strides, offset);
  } else {
    found.tensor = found.make_tensor ? found.make_tensor() : builder_.materialize(found.value, type);
    dependents_.add(id, found.tensor.id());
  }
  return found.tensor;
}

Argument ValueMap::with_tensors(Argument argument) {
  for_each_leaf(argument, [this](Argument& leaf) {
    if (const auto* reference = leaf.get<Reference>()) leaf.value = Reference{tensor(reference->id).id()};
  });
  return argument;
}

Seed& ValueMap::seed(Place place) {
  for (Seed& known : seeds_) {
    if (known.tensor.place() == place) return known;
  }
  const Argument high{Index(std::numeric_limits<int64_t>::max())};
  const Argument size{Argument::List{{Index(1)}}};
  const Call call{.op = "aten::randint.low", .arguments = {{Index(0)}, high, size, {DType::I64}, {}, {place}, {}}};
  const Type type{.dtype = DType::I64, .place = place, .sizes = {1}, .strides = {1}};
  return seeds_.emplace_back(Seed{builder_.result(builder_.call(call), 0, type)});
}

}  // namespace cupola::lowering
