#include "scheduler/fusion/inliner.h"

#include "ir/error.h"
#include "ir/overloaded.h"
#include "ir/strides.h"

namespace cupola {
namespace {

constexpr int64_t kMostUnguardedElements = 1024;

bool is_zero(const Scalar& scalar) { return scalar.kind == ScalarKind::Literal && scalar.literal == Literal(); }

bool is_guarded_load(const KernelBody& kernel, ScalarId id) {
  const Scalar& scalar = kernel.scalars[id];
  return scalar.kind == ScalarKind::Load && scalar.guard != kNoScalar && !kernel.buffers[scalar.buffer].by_value;
}

// Whether the coordinates lie in the tensor wherever the kernel runs. An index is checked only under its guard.
bool are_always_within(const Inliner::Coordinates& at, const Shape& sizes, const KernelBody& kernel) {
  std::vector<ScalarId> indices;
  for (size_t axis = 0; axis < at.size(); ++axis) {
    if (!is_nonnegative(at[axis]) || !is_nonnegative(sizes[axis] - 1 - at[axis])) return false;
    for_each_atom(at[axis], [&](const Atom& atom) {
      if (atom.is_variable(Role::Indirect)) indices.push_back(atom.id);
    });
  }
  const std::vector<bool> reached = indices.empty() ? std::vector<bool>() : reachable_from(kernel, indices);
  for (size_t id = 0; id < reached.size(); ++id) {
    if (reached[id] && kernel.scalars[id].guard != kNoScalar) return false;
  }
  return true;
}

}  // namespace

ScalarId Inliner::read(NodeId id, const Coordinates& at, ScalarId guard) {
  if (graph_[id].type.rank() == 0 && !at.empty()) return read(id, {}, guard);
  uint64_t point = 0;
  for (const Index& coordinate : at) point = hash_combine(point, coordinate.hash());
  const std::tuple key(id, point, guard);
  if (const auto found = known_.find(key); found != known_.end()) return found->second;
  return known_[key] = storage_.is_stored(id) ? load(storage_.slot_of[id], at, guard) : compute(id, at, guard);
}

std::pair<int, Index> Inliner::locate(NodeId slot, const Coordinates& at) {
  Shape strides = storage_.strides[slot].value();
  for (Index& stride : strides) stride = stride_unless_empty(stride, graph_[slot].type.sizes);
  Index address = address_of(at, strides);
  if (graph_[slot].is<node::View>()) {
    address = address + graph_[slot].as<node::View>().offset;
    slot = storage_.slot_of[graph_[slot].operands[0]];
  }
  const Type& type = graph_[slot].type;
  const bool by_value = type.kind == ValueKind::Number || (type.place.is_cpu() && !builder_.kernel().place.is_cpu());
  if (by_value && !address.is_uniform()) bug("a GPU kernel indexes a CPU tensor");
  return {builder_.buffer({slot, type.dtype, by_value}), address};
}

ScalarId Inliner::load(NodeId slot, const Coordinates& at, ScalarId guard) {
  const Type& type = graph_[slot].type;
  // An empty tensor has no memory, and the loop around this load never runs.
  const Index elements = product(type.sizes);
  if (elements == 0) return builder_.literal(type.dtype, {});
  // Under a guard, each lane would load for itself what all could share.
  const bool is_small = elements.range().high <= kMostUnguardedElements && elements.range().low > 0;
  if (guard != kNoScalar && is_small && are_always_within(at, type.sizes, builder_.kernel())) guard = kNoScalar;
  const auto [buffer, address] = locate(slot, at);
  return builder_.add(
      Scalar{.kind = ScalarKind::Load, .dtype = type.dtype, .guard = guard, .buffer = buffer, .index = address});
}

Store Inliner::store_to(NodeId slot, const Coordinates& at) {
  const auto [buffer, address] = locate(slot, at);
  return {buffer, address};
}

void Inliner::note_origin(NodeId id) {
  std::vector<int>& origins = builder_.kernel().origins;
  if (graph_[id].origin >= 0 && (origins.empty() || origins.back() != graph_[id].origin)) {
    origins.push_back(graph_[id].origin);
  }
}

ScalarId Inliner::compute(NodeId id, const Coordinates& at, ScalarId guard) {
  const Node& node = graph_[id];
  if (const auto* literal = node.get<node::Literal>()) return builder_.literal(node.type.dtype, literal->value);
  if (node.is<node::Materialize, node::Write>()) return read(node.operands.back(), at, guard);
  if (!node.rearranges()) note_origin(id);
  if (node.is<node::Reindex>()) return compute_reindex(node, at, guard);
  if (node.is<node::Concat>()) return compute_concat(node, at, guard);

  Scalar scalar{.dtype = node.type.dtype};
  std::visit(Overloaded{
                 [&](const node::Iota& iota) {
                   scalar.kind = ScalarKind::IndexValue;
                   scalar.index = substitute(iota.index, Role::Axis, at);
                 },
                 [&](const node::Random& random) {
                   scalar.kind = ScalarKind::Random;
                   scalar.number = random.draw;
                   scalar.index = address_of(at, contiguous_strides(node.type.sizes));
                 },
                 [&](const node::Scores& scores) {
                   scalar.kind = ScalarKind::Sum;
                   scalar.number = static_cast<int>(scores.kind) + scores.number;
                 },
                 [&](const node::Map& map) {
                   scalar.kind = ScalarKind::Map;
                   scalar.op = map.op;
                 },
                 [&](const node::Require& require) {
                   scalar.kind = ScalarKind::Require;
                   scalar.fault = require.fault;
                   scalar.guard = guard;
                 },
                 [&](const auto&) { bug("node %{} cannot be computed inside another's kernel", id); },
             },
             node.operation);
  for (const NodeId operand : node.operands) scalar.operands.push_back(read(operand, at, guard));
  return builder_.add(std::move(scalar));
}

Inliner::Coordinates Inliner::coordinates_at(const Coordinates& mapping, const Coordinates& at,
                                             const std::vector<ScalarId>& indices) {
  Coordinates coordinates;
  for (const Index& coordinate : mapping) {
    coordinates.push_back(substitute(coordinate, [&](const Atom& atom) -> std::optional<Index> {
      if (atom.is_variable(Role::Axis)) return at.at(atom.id);
      if (atom.is_variable(Role::Indirect)) return Index::variable(Role::Indirect, indices.at(atom.id), atom.left);
      return std::nullopt;
    }));
  }
  return coordinates;
}

ScalarId Inliner::keeping_checks(ScalarId value, const Index& address, const std::vector<ScalarId>& indices,
                                 ScalarId guard) {
  if (indices.empty()) return value;
  const std::vector<bool> reached = reachable_from(builder_.kernel(), {value});
  for (const ScalarId index : indices) {
    if (reached[index] || uses(address, Role::Indirect, index)) continue;
    const ScalarId valid = builder_.map(Op::Le, DType::Bool, {builder_.literal(DType::I64, {}), index});
    value = builder_.add(Scalar{.kind = ScalarKind::Require,
                                .dtype = builder_[value].dtype,
                                .operands = {value, valid},
                                .guard = guard,
                                .fault = Fault::IndexOutOfRange});
  }
  return value;
}

ScalarId Inliner::compute_reindex(const Node& node, const Coordinates& at, ScalarId guard) {
  std::vector<ScalarId> indices;
  for (size_t i = 1; i < node.operands.size(); ++i) indices.push_back(read(node.operands[i], at, guard));
  Coordinates coordinates = coordinates_at(node.as<node::Reindex>().coordinates, at, indices);
  // A gather by positions, as in the functions of flex attention, is a plain load.
  for (Index& coordinate : coordinates) {
    coordinate = substitute(coordinate, [&](const Atom& atom) {
      const std::optional<Index> index = atom.is_variable(Role::Indirect) ? builder_.as_index(atom.id) : std::nullopt;
      return index && is_nonnegative(*index) && is_nonnegative(atom.left - 1 - *index) ? index : std::nullopt;
    });
  }
  return keeping_checks(read(node.operands[0], coordinates, guard), 0, indices, guard);
}

ScalarId Inliner::compute_concat(const Node& node, const Coordinates& at, ScalarId guard) {
  const auto [axis, is_halo] = node.as<node::Concat>();
  ScalarId value = kNoScalar;
  Index start = 0;
  std::vector<ScalarId> nonzero;
  for (size_t i = 0; i < node.operands.size(); ++i) {
    const Index end = start + graph_[node.operands[i]].type.sizes[axis];
    const ScalarId begun = i == 0 ? kNoScalar : builder_.nonnegative(at[axis] - start);
    const ScalarId unfinished = i + 1 == node.operands.size() ? kNoScalar : builder_.nonnegative(end - 1 - at[axis]);
    const ScalarId inside = builder_.both(begun, unfinished);
    if (!builder_.is_always(inside, false)) {
      Coordinates within = at;
      within[axis] = at[axis] - start;
      const ScalarId part = read(node.operands[i], within, builder_.both(guard, inside));
      if (!is_zero(builder_[part])) nonzero.push_back(part);
      value = value == kNoScalar ? part : builder_.map(Op::Where, node.type.dtype, {begun, part, value});
    }
    start = end;
  }
  // A load is zero outside its own part anyway. Fusion puts a stored value in place of a load, whatever its guard, so
  // this is only for the padding of a stencil, which reads no neighbour's result.
  if (is_halo && nonzero.size() == 1 && is_guarded_load(builder_.kernel(), nonzero[0])) return nonzero[0];
  return value == kNoScalar ? builder_.literal(node.type.dtype, {}) : value;
}

}  // namespace cupola
