#include "ir/graph/builder.h"

#include <algorithm>
#include <bit>
#include <tuple>

#include "ir/error.h"
#include "ir/index/size.h"
#include "ir/overloaded.h"

namespace cupola {
namespace {

// Every part of a concatenation costs every element a guarded load.
constexpr size_t kMostSelectedParts = 8;

Type computed(DType dtype, Place place, Shape sizes) { return {ValueKind::Tensor, dtype, place, std::move(sizes), {}}; }

// An operation with no operator== is never the same as another.
bool is_same(const Node& a, const Node& b) {
  const auto does_the_same = [&]<class T>(const T& operation) {
    if constexpr (std::equality_comparable<T>) return b.is<T>() && b.as<T>() == operation;
    return false;
  };
  return a.operands == b.operands && a.type.dtype == b.type.dtype && a.type.place == b.type.place &&
         a.type.sizes == b.type.sizes && (!a.in_memory() || a.type.strides == b.type.strides) &&
         std::visit(does_the_same, a.operation);
}

uint64_t hash_of(const Node& node) {
  uint64_t hash = node.operation.index();
  const auto add = [&](uint64_t word) { hash = hash_combine(hash, word); };
  const auto add_all = [&](const std::vector<Index>& indices) {
    for (const Index& index : indices) add(index.hash());
  };
  std::visit(Overloaded{
                 [&](const node::View& view) { add(view.offset.hash()); },
                 [&](const node::Literal& each) { add(std::bit_cast<uint64_t>(each.value.real) ^ each.value.integer); },
                 [&](const node::Iota& iota) { add(iota.index.hash()); },
                 [&](const node::Map& map) { add(static_cast<uint64_t>(map.op)); },
                 [&](const node::Reindex& reindex) { add_all(reindex.coordinates); },
                 [](const auto&) {},
             },
             node.operation);
  for (const NodeId operand : node.operands) add(operand);
  add_all(node.type.sizes);
  return hash;
}

// CPU values with no axes may join those of any device.
Place common_place(const std::vector<Value>& values) {
  const auto elsewhere = std::ranges::find_if(values, [](Value value) { return !value.place().is_cpu(); });
  return (elsewhere == values.end() ? values.front() : *elsewhere).place();
}

Shape common_sizes(const std::vector<Value>& values) {
  Shape sizes;
  for (const Value& value : values) {
    const Shape& own = value.node().type.sizes;
    if (own.size() > sizes.size()) sizes.insert(sizes.begin(), own.size() - sizes.size(), 1);
    for (size_t axis = 0; axis < own.size(); ++axis) {
      Index& size = sizes[sizes.size() - own.size() + axis];
      if (size == 1) size = own[axis];
    }
  }
  return sizes;
}

void check_operand_types(Op op, const std::vector<Value>& operands) {
  if (static_cast<int>(operands.size()) != arity_of(op)) bug("{} takes {} operands", name_of(op), arity_of(op));
  const DType dtype = operands.back().dtype();
  for (size_t i = 0; i < operands.size(); ++i) {
    const DType wanted = op == Op::Where && i == 0 ? DType::Bool : dtype;
    if (operands[i].dtype() != wanted) {
      bug("operand {} of {} is {}, not {}", i, name_of(op), name_of(operands[i].dtype()), name_of(wanted));
    }
  }
  if (op != Op::Where && widened(dtype) != dtype)
    bug("{} of {}, which has not been widened", name_of(op), name_of(dtype));
}

}  // namespace

Builder::Builder(std::vector<int64_t> hints) { graph_.hints = std::move(hints); }

void Builder::set_origin(std::string op) { graph_.origins.push_back(std::move(op)); }

void Builder::assume(const Index& nonnegative) {
  if (is_nonnegative(nonnegative) || std::ranges::count(graph_.assumptions, nonnegative) > 0) return;
  graph_.assumptions.push_back(nonnegative);
}

Graph Builder::finish(std::vector<Argument> outputs) && {
  graph_.outputs = std::move(outputs);
  Graph graph = without_dead_nodes(std::move(graph_));
  verify(graph);
  return graph;
}

Value Builder::append(Node node) {
  node.origin = static_cast<int>(graph_.origins.size()) - 1;
  node.in_quant_region = in_quant_region_;
  graph_.nodes.push_back(std::move(node));
  return {this, graph_.size() - 1};
}

Value Builder::intern(Node node) {
  const uint64_t hash = hash_of(node);
  for (auto [entry, end] = interned_.equal_range(hash); entry != end; ++entry) {
    if (is_same(graph_[entry->second], node)) return {this, entry->second};
  }
  interned_.emplace(hash, graph_.size());
  return append(std::move(node));
}

Value Builder::input(Type type, std::vector<Binding> bindings) {
  const int position = static_cast<int>(graph_.inputs.size());
  graph_.inputs.push_back(graph_.size());
  return append({node::Input{position, std::move(bindings)}, std::move(type)});
}

Value Builder::constant(Type type) {
  const int position = static_cast<int>(graph_.constants.size());
  graph_.constants.push_back(graph_.size());
  return append({node::Constant{position}, std::move(type)});
}

Value Builder::call(Call call, Effect effect, std::vector<NodeId> mutated) {
  std::vector<NodeId> operands = references_in(call.arguments);
  // What was computed from the old contents must not be found again.
  if (!mutated.empty() || effect == Effect::Fence) interned_.clear();
  if (!mutated.empty()) effect = std::max(effect, Effect::Local);
  node::Call operation{std::make_shared<const Call>(std::move(call)), effect, std::move(mutated)};
  return append({std::move(operation), {ValueKind::Opaque}, std::move(operands)});
}

Value Builder::result(Value call, int position, Type type, std::vector<Binding> bindings, Value viewed) {
  Node node{node::Result{position, std::move(bindings)}, std::move(type), {call.id()}};
  if (viewed) node.operands.push_back(viewed.id());
  return append(std::move(node));
}

Value Builder::materialize(Value x, Type type) {
  if (x.dtype() != type.dtype) bug("a tensor of {} cannot hold {}", name_of(type.dtype), name_of(x.dtype()));
  const NodeId operand = broadcast(x, type.sizes).id();
  return append({node::Materialize{}, std::move(type), {operand}});
}

Value Builder::uninitialized(Type type) { return append({node::Materialize{}, std::move(type)}); }

Value Builder::view(Value memory, Shape sizes, Shape strides, Index offset) {
  if (const auto* inner = memory.node().get<node::View>()) {
    offset = offset + inner->offset;
    memory = memory.operand(0);
  }
  Type type{ValueKind::Tensor, memory.dtype(), memory.place(), std::move(sizes), std::move(strides)};
  return intern({node::View{offset}, std::move(type), {memory.id()}});
}

Value Builder::matmul(node::Matmul matmul, const std::vector<Value>& operands, Type type) {
  Node node{std::move(matmul), std::move(type)};
  for (const Value& operand : operands) node.operands.push_back(operand.id());
  return append(std::move(node));
}

Value Builder::attention(node::Attention attention, const std::vector<Value>& operands) {
  Node node{std::move(attention), {.kind = ValueKind::Opaque, .place = operands.at(0).place()}};
  for (const Value& operand : operands) node.operands.push_back(operand.id());
  return append(std::move(node));
}

Value Builder::attention_result(Value attention, node::AttentionResult result, Type type,
                                const std::vector<Value>& operands) {
  Node node{result, std::move(type), {attention.id()}};
  for (const Value& operand : operands) node.operands.push_back(operand.id());
  return append(std::move(node));
}

void Builder::write(Value input, Value x) {
  if (x.dtype() != input.dtype()) bug("a tensor of {} cannot hold {}", name_of(input.dtype()), name_of(x.dtype()));
  x = broadcast(x, input.sizes());
  if (x.id() == input.id()) return;
  append({node::Write{}, computed(input.dtype(), input.place(), input.sizes()), {input.id(), x.id()}});
}

void Builder::prefer_layout(Value x, const Axes& order) {
  Node& node = graph_.nodes[x.id()];
  if (node.in_memory() || !node.type.strides.empty()) return;
  node.type.strides = dense_strides(node.type.sizes, order);
  // The many parts of a concatenation are stored in the buffer that it started from.
  Node* base = &node;
  size_t parts = 0;
  for (; base->is<node::Scatter>() && base->origin == node.origin; ++parts) base = &graph_.nodes[base->operands[0]];
  if (parts > kMostSelectedParts && base->is<node::Materialize>() && base->origin == node.origin)
    base->type.strides = node.type.strides;
}

void Builder::never_store_from(NodeId first) {
  for (NodeId id = first; id < graph_.size(); ++id) never_store({this, id});
}

void Builder::never_store(Value x) {
  Node& node = graph_.nodes[x.id()];
  node.is_never_stored = node.is<node::Scores, node::Map, node::Require, node::Reindex, node::Concat>();
}

Value Builder::literal(double value, DType dtype, Place place) {
  if (is_float(dtype) && size_of(dtype) == 1) return cast(literal(value, DType::F32, place), dtype);
  return intern({node::Literal{Literal::of(value, dtype)}, computed(dtype, place, {})});
}

Value Builder::literal(int64_t value, DType dtype, Place place) {
  if (is_float(dtype) && size_of(dtype) == 1) return cast(literal(value, DType::F32, place), dtype);
  return intern({node::Literal{Literal::of(value, dtype)}, computed(dtype, place, {})});
}

Value Builder::iota(Shape sizes, Index index, Place place) {
  if (const auto value = index.constant()) return broadcast(literal(*value, DType::I64, place), sizes);
  return intern({node::Iota{std::move(index)}, computed(DType::I64, place, std::move(sizes))});
}

Value Builder::random(Value seed, int draw, Shape sizes) {
  return append({node::Random{draw}, computed(DType::F32, seed.place(), std::move(sizes)), {seed.id()}});
}

Value Builder::scores(node::Scores scores, Shape sizes, Place place) {
  return intern({scores, computed(DType::F32, place, std::move(sizes))});
}

Value Builder::pointwise(Node node, const std::vector<Value>& operands) {
  const Shape sizes = common_sizes(operands);
  node.type.place = common_place(operands);
  for (Value operand : operands) {
    const Node& used = operand.node();
    if (used.is<node::Reindex>() && used.as<node::Reindex>().coordinates.empty()) operand = {this, used.operands[0]};
    if (operand.rank() > 0) {
      operand = broadcast(operand, sizes);
      node.type.sizes = sizes;
    }
    node.operands.push_back(operand.id());
  }
  return broadcast(intern(std::move(node)), sizes);
}

Value Builder::map(Op op, const std::vector<Value>& operands) {
  check_operand_types(op, operands);
  const DType dtype = is_comparison(op) ? DType::Bool : operands.back().dtype();
  return pointwise({node::Map{op}, {.dtype = dtype}}, operands);
}

Value Builder::cast(Value x, DType dtype) {
  const DType from = x.dtype();
  if (from == dtype) return x;
  if (!is_computable(from) || !is_computable(dtype)) bug("no kernel casts {} to {}", name_of(from), name_of(dtype));
  const bool narrow = widened(from) != from || widened(dtype) != dtype;
  if (narrow && from != DType::F32 && dtype != DType::F32) return cast(cast(x, DType::F32), dtype);

  const Node& node = x.node();
  if (node.maps(Op::Cast) && graph_[node.operands[0]].type.dtype == dtype && holds_exactly(from, dtype)) {
    return {this, node.operands[0]};
  }
  if (const auto* number = node.get<node::Literal>(); number && !(is_float(dtype) && size_of(dtype) == 1)) {
    if (!is_float(from)) return literal(number->value.integer, dtype, x.place());
    if (!is_integer(dtype)) return literal(number->value.real, dtype, x.place());
  }
  return pointwise({node::Map{Op::Cast}, {.dtype = dtype}}, {x});
}

Value Builder::bitcast(Value x, DType dtype) {
  if (x.dtype() == dtype) return x;
  if (size_of(x.dtype()) != size_of(dtype)) bug("{} and {} differ in size", name_of(x.dtype()), name_of(dtype));
  return pointwise({node::Map{Op::Bitcast}, {.dtype = dtype}}, {x});
}

Value Builder::require(Value x, Value condition, Fault fault) {
  if (condition.dtype() != DType::Bool) bug("a condition is {}, not bool", name_of(condition.dtype()));
  return pointwise({node::Require{fault}, {.dtype = x.dtype()}}, {x, condition});
}

std::vector<NodeId> Builder::index_operands(const std::vector<Value>& indices, const Shape& sizes) {
  std::vector<NodeId> operands;
  operands.reserve(indices.size());
  for (const Value& index : indices) operands.push_back(broadcast(cast(index, DType::I64), sizes).id());
  return operands;
}

Value Builder::reindex(Value x, Shape sizes, std::vector<Index> coordinates, std::vector<Value> indices) {
  if (static_cast<int>(coordinates.size()) != x.rank()) bug("{} coordinates for {} axes", coordinates.size(), x.rank());
  if (x.node().rearranges()) {
    // A coordinate that vanishes here would take its index's range check with it.
    if (indices.empty()) {
      std::vector<Index> composed = x.node().as<node::Reindex>().coordinates;
      for (Index& coordinate : composed) coordinate = substitute(coordinate, Role::Axis, coordinates);
      if (size_of_coordinates(composed) <= kLargestCoordinates) {
        coordinates = std::move(composed);
        x = x.operand(0);
      }
    }
  }
  if (indices.empty() && sizes == x.node().type.sizes && coordinates == axis_variables(sizes)) return x;
  std::vector<NodeId> operands = index_operands(indices, sizes);
  operands.insert(operands.begin(), x.id());
  indices.push_back(x);
  return intern({node::Reindex{std::move(coordinates)}, computed(x.dtype(), common_place(indices), std::move(sizes)),
                 std::move(operands)});
}

Value Builder::broadcast(Value x, const Shape& sizes) {
  const Shape own = x.sizes();
  if (own == sizes) return x;
  if (own.size() > sizes.size()) bug("{} axes do not broadcast to {}", own.size(), sizes.size());
  std::vector<Index> coordinates = axis_variables(sizes);
  coordinates.erase(coordinates.begin(), coordinates.end() - x.rank());
  for (size_t axis = 0; axis < own.size(); ++axis) {
    if (own[axis] == 1) coordinates[axis] = 0;
  }
  return reindex(x, sizes, std::move(coordinates));
}

Value Builder::reshape(Value x, const Shape& sizes) {
  const Index position = address_of(axis_variables(sizes), contiguous_strides(sizes));
  return reindex(x, sizes, unflatten(position, x.sizes(), all_axes(x.rank())));
}

Value Builder::permute(Value x, const Axes& order) {
  Shape sizes;
  for (const int axis : order) sizes.push_back(x.size(axis));
  const std::vector<Index> variables = axis_variables(sizes);
  std::vector<Index> coordinates(order.size());
  for (size_t i = 0; i < order.size(); ++i) coordinates[order[i]] = variables[i];
  return reindex(x, std::move(sizes), std::move(coordinates));
}

Value Builder::slice(Value x, int axis, const Index& start, const Index& length, const Index& step) {
  Shape sizes = x.sizes();
  sizes.at(axis) = length;
  std::vector<Index> coordinates = axis_variables(sizes);
  coordinates[axis] = start + coordinates[axis] * step;
  return reindex(x, std::move(sizes), std::move(coordinates));
}

Value Builder::concat(std::vector<Value> parts, int axis, bool is_halo) {
  const Value first = parts.at(0);
  std::erase_if(parts, [&](Value part) { return part.size(axis) == 0; });
  if (parts.size() <= 1) return parts.empty() ? first : parts[0];
  Type type = computed(first.dtype(), common_place(parts), first.sizes());
  type.sizes[axis] = 0;
  std::vector<NodeId> operands;
  for (const Value& part : parts) {
    if (part.dtype() != type.dtype) bug("a part of {} among parts of {}", name_of(part.dtype()), name_of(type.dtype));
    type.sizes[axis] = type.sizes[axis] + part.size(axis);
    operands.push_back(part.id());
  }
  if (parts.size() <= kMostSelectedParts) {
    return intern({node::Concat{axis, is_halo}, std::move(type), std::move(operands)});
  }
  type.strides = contiguous_strides(type.sizes);
  Value whole = uninitialized(std::move(type));
  Index start = 0;
  for (const Value& part : parts) {
    std::vector<Index> coordinates = axis_variables(part.sizes());
    coordinates[axis] = coordinates[axis] + start;
    whole = scatter(whole, part, std::move(coordinates), {}, Update::Distinct);
    start = start + part.size(axis);
  }
  return whole;
}

Value Builder::reduce(Fold fold, Value x, Axes axes, bool along_rows) {
  const bool gives_position = fold == Fold::ArgMax || fold == Fold::ArgMin;
  Type type = computed(gives_position ? DType::I64 : x.dtype(), x.place(), x.sizes());
  for (const int axis : axes) type.sizes.at(axis) = 1;
  return intern({node::Reduce{fold, std::move(axes), along_rows}, std::move(type), {x.id()}});
}

Value Builder::scan(Fold fold, Value x, int axis, bool along_rows) {
  return intern({node::Scan{fold, axis, along_rows}, computed(x.dtype(), x.place(), x.sizes()), {x.id()}});
}

Value Builder::reduce_segments(Fold fold, Value x, int axis, Value lengths) {
  Type type = computed(x.dtype(), x.place(), x.sizes());
  type.sizes.at(axis) = 1;
  const NodeId counts = broadcast(lengths, type.sizes).id();
  return intern({node::Reduce{fold, {axis}}, std::move(type), {x.id(), counts}});
}

Value Builder::sort(Value keys, int kept) {
  if (keys.dtype() != DType::I32 && keys.dtype() != DType::I64) bug("no kernel sorts {}", name_of(keys.dtype()));
  Type type = computed(keys.dtype(), keys.place(), keys.sizes());
  if (kept > 0) type.sizes.back() = kept;
  return intern({node::Sort{kept}, std::move(type), {keys.id()}});
}

Value Builder::scatter(Value base, Value source, std::vector<Index> coordinates, const std::vector<Value>& indices,
                       Update update, Value mask) {
  if (base.dtype() != source.dtype()) bug("{} is scattered into {}", name_of(source.dtype()), name_of(base.dtype()));
  const Shape sizes = source.sizes();
  mask = broadcast(mask ? mask : literal(int64_t{1}, DType::Bool, base.place()), sizes);
  std::vector<NodeId> operands = index_operands(indices, sizes);
  operands.insert(operands.begin(), {base.id(), source.id(), mask.id()});
  return intern({node::Scatter{std::move(coordinates), update}, computed(base.dtype(), base.place(), base.sizes()),
                 std::move(operands)});
}

}  // namespace cupola
