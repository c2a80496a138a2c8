#include "scheduler/fusion/kernel_builder.h"

#include <algorithm>
#include <bit>

namespace cupola {
namespace {

uint64_t hash_of(const Scalar& scalar) {
  uint64_t hash = hash_combine(scalar.index.hash(), static_cast<uint64_t>(scalar.op) << 32 ^ scalar.buffer);
  hash = hash_combine(hash, std::bit_cast<uint64_t>(scalar.literal.real) ^ scalar.literal.integer);
  for (const ScalarId operand : scalar.operands) hash = hash_combine(hash, operand);
  return hash;
}

// Rounding these to F32 and then to 16 bits equals rounding once, so the hardware may do two at a time.
bool has_packed_form(Op op) {
  return op == Op::Add || op == Op::Sub || op == Op::Mul || op == Op::Neg || op == Op::Abs || op == Op::Min ||
         op == Op::Max;
}

// Sizes count elements that exist, so in 64 bits only a huge constant could make it.
bool cannot_wrap(const Index& index, DType dtype) {
  const auto is_small = [](int64_t number) { return number >= INT32_MIN && number <= INT32_MAX; };
  return is_small(index.offset()) && std::ranges::all_of(index.terms(), is_small, &Term::coefficient) &&
         (dtype == DType::I64 || (is_small(index.range().low) && is_small(index.range().high)));
}

}  // namespace

int KernelBuilder::buffer(const Buffer& buffer) {
  const auto found = std::ranges::find(kernel_.buffers, buffer.slot, &Buffer::slot);
  if (found != kernel_.buffers.end()) return static_cast<int>(found - kernel_.buffers.begin());
  kernel_.buffers.push_back({buffer.slot, buffer.dtype, buffer.by_value});
  return static_cast<int>(kernel_.buffers.size()) - 1;
}

ScalarId KernelBuilder::add(Scalar scalar) {
  if (is_always(scalar.guard, true)) scalar.guard = kNoScalar;
  if (const ScalarId simpler = simplified(scalar); simpler != kNoScalar) return simpler;
  const uint64_t hash = hash_of(scalar);
  for (auto [entry, end] = interned_.equal_range(hash); entry != end; ++entry) {
    if (kernel_.scalars[entry->second] == scalar) return entry->second;
  }
  kernel_.scalars.push_back(std::move(scalar));
  return interned_.emplace(hash, kernel_.scalars.size() - 1)->second;
}

void KernelBuilder::add(Store store) {
  if (is_always(store.guard, true)) store.guard = kNoScalar;
  kernel_.buffers[store.buffer].written = true;
  kernel_.stores.push_back(std::move(store));
}

ScalarId KernelBuilder::literal(DType dtype, Literal value) {
  return add(Scalar{.kind = ScalarKind::Literal, .dtype = dtype, .literal = value});
}

ScalarId KernelBuilder::map(Op op, DType dtype, std::vector<ScalarId> operands) {
  return add(Scalar{.kind = ScalarKind::Map, .dtype = dtype, .operands = std::move(operands), .op = op});
}

ScalarId KernelBuilder::nonnegative(const Index& index) {
  return add(Scalar{.kind = ScalarKind::Nonnegative, .dtype = DType::Bool, .index = index});
}

ScalarId KernelBuilder::both(ScalarId a, ScalarId b) {
  if (a == kNoScalar || b == kNoScalar) return a == kNoScalar ? b : a;
  return map(Op::And, DType::Bool, {a, b});
}

bool KernelBuilder::is_always(ScalarId condition, bool value) const {
  if (condition == kNoScalar) return value;
  const Scalar& scalar = (*this)[condition];
  return scalar.kind == ScalarKind::Literal && scalar.dtype == DType::Bool && (scalar.literal.integer != 0) == value;
}

ScalarId KernelBuilder::simplified(const Scalar& scalar) {
  switch (scalar.kind) {
    case ScalarKind::Nonnegative:
      if (is_nonnegative(scalar.index)) return literal(DType::Bool, {.integer = 1});
      return is_nonnegative(-scalar.index - 1) ? literal(DType::Bool, {}) : kNoScalar;
    case ScalarKind::Load: return is_always(scalar.guard, false) ? literal(scalar.dtype, {}) : kNoScalar;
    case ScalarKind::Require: return by_indices(scalar.operands[1]) == true ? scalar.operands[0] : kNoScalar;
    case ScalarKind::Map: return simplified_map(scalar);
    default: return kNoScalar;
  }
}

ScalarId KernelBuilder::simplified_map(const Scalar& scalar) {
  const std::vector<ScalarId>& operands = scalar.operands;
  if (scalar.op == Op::Where) {
    if (is_always(operands[0], true)) return operands[1];
    if (is_always(operands[0], false)) return operands[2];
  } else if (scalar.op == Op::And) {
    if (is_always(operands[0], true) || is_always(operands[1], false)) return operands[1];
    if (is_always(operands[1], true) || is_always(operands[0], false)) return operands[0];
  } else if (scalar.op == Op::Cast && is_half(scalar.dtype)) {
    const ScalarId narrow = narrow_form(operands[0], scalar.dtype);
    return narrow != kNoScalar ? narrow : packed(operands[0], scalar.dtype);
  }
  return kNoScalar;
}

// It is not folded into a literal, since a Where would then drop its other operand, and that one's checks.
std::optional<bool> KernelBuilder::by_indices(ScalarId condition, int depth) const {
  const Scalar& scalar = (*this)[condition];
  if (scalar.kind == ScalarKind::Literal) return scalar.literal.integer != 0;
  if (scalar.kind != ScalarKind::Map || depth == 0) return std::nullopt;
  if (scalar.op == Op::And) {
    const auto holds = [&](ScalarId operand) { return by_indices(operand, depth - 1) == true; };
    return std::ranges::all_of(scalar.operands, holds) ? std::optional(true) : std::nullopt;
  }
  if (scalar.op != Op::Lt && scalar.op != Op::Le) return std::nullopt;
  const std::optional<Index> left = as_index(scalar.operands[0], depth - 1);
  const std::optional<Index> right = as_index(scalar.operands[1], depth - 1);
  if (!left || !right) return std::nullopt;
  const Index room = *right - *left - (scalar.op == Op::Lt ? 1 : 0);
  return is_nonnegative(room) ? true : is_nonnegative(-room - 1) ? std::optional(false) : std::nullopt;
}

std::optional<Index> KernelBuilder::as_index(ScalarId id, int depth) const {
  const Scalar& scalar = (*this)[id];
  if ((scalar.dtype != DType::I32 && scalar.dtype != DType::I64) || depth == 0) return std::nullopt;
  const auto operand = [&](int position) { return as_index(scalar.operands[position], depth - 1); };
  const auto maps = [&](Op op) { return scalar.kind == ScalarKind::Map && scalar.op == op; };
  std::optional<Index> index;
  if (scalar.kind == ScalarKind::IndexValue && inputs_of(scalar).empty()) {
    index = scalar.index;
  } else if (scalar.kind == ScalarKind::Literal) {
    index = scalar.literal.integer;
  } else if (maps(Op::Cast)) {
    index = operand(0);
  } else if (maps(Op::Add) || maps(Op::Sub)) {
    if (const auto a = operand(0), b = operand(1); a && b) index = maps(Op::Add) ? *a + *b : *a - *b;
  } else if (maps(Op::Where)) {
    const std::optional<bool> is_first = by_indices(scalar.operands[0], depth - 1);
    if (const auto a = operand(1), b = operand(2); is_first && a && b) index = *is_first ? a : b;
  }
  return index && cannot_wrap(*index, scalar.dtype) ? index : std::nullopt;
}

// The 16-bit scalar that has exactly this F32 one's value, if there is one at hand.
ScalarId KernelBuilder::narrow_form(ScalarId id, DType narrow) {
  const Scalar scalar = (*this)[id];
  if (scalar.kind == ScalarKind::Literal && Literal::of(scalar.literal.real, narrow) == scalar.literal) {
    return literal(narrow, scalar.literal);
  }
  const bool widens = scalar.kind == ScalarKind::Map && scalar.op == Op::Cast;
  return widens && (*this)[scalar.operands[0]].dtype == narrow ? scalar.operands[0] : kNoScalar;
}

ScalarId KernelBuilder::packed(ScalarId wide, DType narrow) {
  const Scalar scalar = (*this)[wide];
  if (scalar.kind != ScalarKind::Map || !has_packed_form(scalar.op)) return kNoScalar;
  std::vector<ScalarId> operands;
  for (const ScalarId operand : scalar.operands) {
    operands.push_back(narrow_form(operand, narrow));
    if (operands.back() == kNoScalar) return kNoScalar;
  }
  return map(scalar.op, narrow, std::move(operands));
}

Transplant::Transplant(const KernelBody& source, KernelBuilder& builder, std::vector<Index> point)
    : source_(source), builder_(builder), point_(std::move(point)), copies_(source.scalars.size(), kNoScalar) {}

Index Transplant::renamed(const Index& index) const {
  if (index.is_uniform()) return index;
  return substitute(index, [&](const Atom& atom) -> std::optional<Index> {
    if (atom.is_variable(Role::Indirect)) return Index::variable(Role::Indirect, copies_[atom.id], atom.left);
    if (atom.is_variable(Role::Loop) && atom.id < std::ssize(point_)) return point_[atom.id];
    return std::nullopt;
  });
}

Scalar Transplant::renamed(Scalar scalar) {
  for (ScalarId& operand : scalar.operands) operand = copies_[operand];
  scalar.guard = renamed_guard(scalar.guard);
  scalar.index = renamed(scalar.index);
  if (scalar.kind == ScalarKind::Load) scalar.buffer = builder_.buffer(source_.buffers[scalar.buffer]);
  return scalar;
}

Store Transplant::renamed(Store store) {
  store.buffer = builder_.buffer(source_.buffers[store.buffer]);
  store.address = renamed(store.address);
  store.value = copies_[store.value];
  store.guard = renamed_guard(store.guard);
  return store;
}

LoopKernel pruned(const LoopKernel& kernel) {
  std::vector<ScalarId> roots;
  for (const Store& store : kernel.stores) std::ranges::copy(inputs_of(store), std::back_inserter(roots));
  const std::vector<bool> needed = reachable_from(kernel, std::move(roots));
  KernelBuilder builder(kernel.place);
  Transplant transplant(kernel, builder);
  for (ScalarId id = 0; id < static_cast<ScalarId>(needed.size()); ++id) {
    if (needed[id]) transplant.place(id, builder.add(transplant.renamed(kernel.scalars[id])));
  }
  for (const Store& store : kernel.stores) builder.add(transplant.renamed(store));
  builder.kernel().origins = kernel.origins;
  return {std::move(builder.kernel()), kernel};
}

}  // namespace cupola
