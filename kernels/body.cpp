// Values and their lanes. Loads and stores are in body_memory.cpp.
#include "kernels/body.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <set>

namespace cupola {
namespace {

constexpr size_t kMostChecksAtOnce = 8;  // Their indices wait in registers.

uint64_t half_bits(double value) {
  const uint64_t sign = std::signbit(value) ? 0x8000 : 0;
  if (!std::isfinite(value)) return sign | (std::isnan(value) ? 0x7e00 : 0x7c00);
  // Scaling lines the two exponents up, denormals included.
  return sign | std::bit_cast<uint32_t>(static_cast<float>(std::abs(value) * 0x1p-112)) >> 13;
}

std::string literal_text(DType dtype, const Literal& literal) {
  const std::string_view type = name_of(dtype);
  if (dtype == DType::Bool) return fmt::format("literal<bool>({})", literal.integer != 0);
  if (is_integer(dtype) && literal.integer != INT64_MIN) return fmt::format("literal<{}>({})", type, literal.integer);
  const auto single = static_cast<float>(literal.real);
  if (dtype == DType::F32 && std::isfinite(single)) return fmt::format("literal<f32>({:#}F)", single);
  if (dtype == DType::F64 && std::isfinite(literal.real)) return fmt::format("literal<f64>({:#})", literal.real);
  uint64_t bits = literal.integer;
  if (dtype == DType::F64) bits = std::bit_cast<uint64_t>(literal.real);
  if (dtype == DType::F32) bits = std::bit_cast<uint32_t>(single);
  if (dtype == DType::BF16) bits = std::bit_cast<uint32_t>(single) >> 16;
  if (dtype == DType::F16) bits = half_bits(literal.real);
  return fmt::format("from_bits<{}>({:#x})", type, bits);
}

// Whether nothing but its rounding to an integer or an 8-bit float is seen.
bool is_only_quantised(const KernelBody& kernel, ScalarId id) {
  const auto reads = [&](const auto& user) { return std::ranges::count(inputs_of(user), id) > 0; };
  bool is_read = false;
  for (ScalarId later = id + 1; later < std::ssize(kernel.scalars); ++later) {
    const Scalar& user = kernel.scalars[later];
    if (!reads(user)) continue;
    if (user.kind != ScalarKind::Map) return false;
    const bool rounds =
        user.op == Op::Round || (user.op == Op::Cast && size_of(user.dtype) == 1 && user.dtype != DType::Bool);
    const bool clamps = user.op == Op::Min || user.op == Op::Max;
    if (!rounds && !(clamps && is_only_quantised(kernel, later))) return false;
    is_read = true;
  }
  return is_read && std::ranges::none_of(kernel.stores, reads);
}

std::string with_lanes(const Body::Variable& variable, int lanes) {
  return variable.lanes == lanes ? variable.name : fmt::format("splat<{}>({})", lanes, variable.name);
}

// The one-byte value that the scalar converts to bf16 by way of a wider type, if there is one.
ScalarId byte_cast_to_bf16(const KernelBody& kernel, const Scalar& scalar) {
  const auto casts_to = [](const Scalar& each, DType dtype) {
    return each.kind == ScalarKind::Map && each.op == Op::Cast && each.dtype == dtype;
  };
  if (!casts_to(scalar, DType::BF16) || !casts_to(kernel.scalars[scalar.operands[0]], DType::F32)) return kNoScalar;
  const ScalarId source = kernel.scalars[scalar.operands[0]].operands[0];
  return size_of(kernel.scalars[source].dtype) == 1 ? source : kNoScalar;
}

}  // namespace

std::string vector_type(DType dtype, int lanes) { return fmt::format("Vec<{}, {}>", name_of(dtype), lanes); }

std::string accumulator_type(const KernelBody& kernel, ScalarId fold, int lanes) {
  const Scalar& scalar = kernel.scalars[fold];
  return fmt::format("{}<{}, {}>", name_of(scalar.fold), name_of(kernel.scalars[scalar.operands[0]].dtype), lanes);
}

Body::Body(Writer& writer, Points points, const Body* outer)
    : out_(writer),
      kernel_(writer.kernel()),
      points_(std::move(points)),
      outer_(outer),
      // It is declared as an int, whose product with a large stride would overflow.
      lane_(writer.variable(writer.addressing().wide ? "idx(lane)" : "lane", points_.lanes)) {
  if (points_.lanes > 1) lane_variables_.push_back(lane_.atom()->id);
}

const Body::Variable* Body::find(ScalarId id) const {
  const auto found = variables_.find(id);
  if (found != variables_.end()) return &found->second;
  return outer_ != nullptr ? outer_->find(id) : nullptr;
}

void Body::bind(ScalarId id, Variable variable) {
  variables_[id] = std::move(variable);
  lanes_.clear();
}

Body::Variable Body::value(ScalarId id) {
  if (const Variable* known = find(id)) return *known;
  Variable printed = print(id);
  return variables_[id] = std::move(printed);
}

void Body::values(const std::vector<ScalarId>& ids) {
  const std::vector<ScalarId> checks = out_.target().is_cuda ? checks_needed_by(ids) : std::vector<ScalarId>();
  if (checks.size() > 1 && checks.size() <= kMostChecksAtOnce) {
    for (const ScalarId check : checks) {
      for (const ScalarId input : inputs_of(kernel_.scalars[check])) value(input);
    }
    for (const ScalarId check : checks) value(check);
  }
  for (const ScalarId id : ids) value(id);
}

std::vector<ScalarId> Body::checks_needed_by(std::vector<ScalarId> pending) const {
  std::set<ScalarId> unprinted;
  while (!pending.empty()) {
    const ScalarId id = pending.back();
    pending.pop_back();
    if (find(id) != nullptr || !unprinted.insert(id).second) continue;
    std::ranges::copy(inputs_of(kernel_.scalars[id]), std::back_inserter(pending));
  }
  std::erase_if(unprinted, [&](ScalarId id) { return kernel_.scalars[id].kind != ScalarKind::Require; });
  return {unprinted.begin(), unprinted.end()};
}

std::string Body::vector(ScalarId id) { return with_lanes(value(id), points_.lanes); }

std::string Body::in_lane(ScalarId id) {
  const Variable variable = value(id);
  return fmt::format("get({}, {})", variable.name, variable.lanes > 1 ? "lane" : "0");
}

int Body::lanes_of(ScalarId id) const {
  if (const Variable* known = find(id)) return known->lanes;
  if (points_.lanes == 1) return 1;
  if (const auto found = lanes_.find(id); found != lanes_.end()) return found->second;
  const Scalar& scalar = kernel_.scalars[id];
  const bool compares = scalar.kind == ScalarKind::Nonnegative;
  int lanes = varies(compares ? condition_at_points(scalar.index) : at_points(scalar.index)) ? points_.lanes : 1;
  for (const ScalarId input : inputs_of(scalar)) lanes = std::max(lanes, lanes_of(input));
  return lanes_[id] = lanes;
}

Index Body::at_points(const Index& index) const {
  std::vector<Index> point = {points_.row, points_.column};
  Index& moving = point[points_.along == Points::Along::Rows ? kRow : kColumn];
  moving = moving + lane_ * points_.spacing;
  return substitute(out_.with_multiples(index), [&](const Atom& atom) {
    return atom.is_variable(Role::Loop) && atom.id <= kColumn ? std::optional(point[atom.id]) : std::nullopt;
  });
}

// An index with the same sign, which is the same in all lanes if the sign changes only between vectors.
Index Body::condition_at_points(const Index& index) const {
  Index exact = at_points(index);
  if (!varies(exact)) return exact;
  const Index coarse = exact / points_.lanes;
  return varies(coarse) ? exact : coarse;
}

// Gives names to the scalars that an index at these points reads.
Index Body::resolve(const Index& index) {
  return substitute(index, [&](const Atom& atom) -> std::optional<Index> {
    if (!atom.is_variable(Role::Indirect)) return std::nullopt;
    if (!indirect_.contains(atom.id)) {
      const Index named = out_.variable(fmt::format("idx({})", in_lane(atom.id)), Interval::kLimit);
      if (value(atom.id).lanes > 1) lane_variables_.push_back(named.atom()->id);
      indirect_[atom.id] = named;
    }
    return Index::variable(Role::Loop, indirect_[atom.id].atom()->id, atom.left);
  });
}

bool Body::varies(const Index& index) const {
  return std::ranges::any_of(lane_variables_, [&](int id) { return uses(index, Role::Loop, id); });
}

// "a && b" for the conditions under which a lane does anything, or nothing if it always does.
std::string Body::active(ScalarId guard, int lanes) {
  std::string condition = lanes > 1 && !points_.count.empty() ? "lane < " + points_.count : "";
  if (guard != kNoScalar) condition += (condition.empty() ? "" : " && ") + in_lane(guard);
  return condition;
}

std::string Body::columns() {
  const std::string first = out_.text(points_.column);
  if (points_.along == Points::Along::Rows || points_.lanes == 1) {
    return with_lanes({fmt::format("literal<i64>({})", first), 1}, points_.lanes);
  }
  return fmt::format("ramp<{}, 1>({})", points_.lanes, first);
}

Body::Variable Body::declare(ScalarId id, int lanes, const std::string& expression) {
  Variable variable{out_.fresh("t"), lanes};
  out_.line("{}{} {} = {};", expression == "{}" ? "" : "const ", vector_type(kernel_.scalars[id].dtype, lanes),
            variable.name, expression);
  return variable;
}

Body::Variable Body::print(ScalarId id) {
  const Scalar& scalar = kernel_.scalars[id];
  switch (scalar.kind) {
    case ScalarKind::Literal: return {literal_text(scalar.dtype, scalar.literal), 1};
    case ScalarKind::IndexValue:
    case ScalarKind::Nonnegative: return print_index(id);
    case ScalarKind::Load: return print_load(id);
    case ScalarKind::Random: return print_random(id);
    case ScalarKind::Map: return print_map(id);
    case ScalarKind::Require: return print_require(id);
    default: bug("kernel {} reads a reduction before it is complete", kernel_.name);
  }
}

Body::Variable Body::print_index(ScalarId id) {
  const Scalar& scalar = kernel_.scalars[id];
  const bool compares = scalar.kind == ScalarKind::Nonnegative;
  const Index resolved = resolve(compares ? condition_at_points(scalar.index) : at_points(scalar.index));
  for (const int step : {1, -1}) {
    const Index first = resolved - step * lane_;
    if (!lanes_share_register() || lanes_of(id) == 1 || varies(first)) continue;
    return declare(
        id, points_.lanes,
        fmt::format("{}<{}, {}>({})", compares ? "nonnegative_ramp" : "ramp", points_.lanes, step, out_.text(first)));
  }
  const std::string index = out_.text(resolved);
  const std::string element = compares ? index + " >= 0" : "i64(" + index + ")";
  if (lanes_of(id) == 1) return declare(id, 1, fmt::format("literal<{}>({})", name_of(scalar.dtype), element));
  Variable variable = declare(id, points_.lanes, "{}");
  out_.line("LANES({}) set({}, lane, {});", points_.lanes, variable.name, element);
  return variable;
}

Body::Variable Body::print_random(ScalarId id) {
  const Scalar& scalar = kernel_.scalars[id];
  const std::string seed = in_lane(scalar.operands[0]);
  const std::string stream = fmt::format("{}, i32({})", seed, out_.number(scalar.number));
  const Index position = resolve(at_points(scalar.index));
  const int lanes = lanes_of(id);
  if (lanes == 1) return declare(id, 1, fmt::format("literal<f32>(random_one({}, {}))", stream, out_.text(position)));
  const Index first = position - lane_;
  if (lanes % 4 == 0 && lanes_of(scalar.operands[0]) == 1 && !varies(first) && first.known_multiple() % 4 == 0) {
    return declare(id, lanes, fmt::format("random_run<{}>({}, {})", lanes, stream, out_.text(first)));
  }
  Variable variable = declare(id, lanes, "{}");
  out_.line("LANES({}) set({}, lane, random_one({}, {}));", lanes, variable.name, stream, out_.text(position));
  return variable;
}

// Compares lane numbers in 32 bits, where positions would need 64.
std::optional<Body::Variable> Body::print_ramp_comparison(ScalarId id) {
  const Scalar& scalar = kernel_.scalars[id];
  for (const int side : {0, 1}) {
    const ScalarId ramp = scalar.operands[side];
    const ScalarId other = scalar.operands[1 - side];
    if (kernel_.scalars[ramp].kind != ScalarKind::IndexValue || lanes_of(ramp) == 1 || lanes_of(other) > 1) continue;
    const Index first = resolve(at_points(kernel_.scalars[ramp].index)) - lane_;
    if (varies(first)) continue;
    std::array<std::string, 2> operands;
    operands[side] = fmt::format("lane_ramp<{}>()", points_.lanes);
    operands[1 - side] = fmt::format("place_in_ramp<{}>({}, {})", points_.lanes, out_.text(first), in_lane(other));
    return declare(id, points_.lanes, fmt::format("{}({}, {})", name_of(scalar.op), operands[0], operands[1]));
  }
  return std::nullopt;
}

Body::Variable Body::print_map(ScalarId id) {
  const Scalar& scalar = kernel_.scalars[id];
  if (lanes_share_register() && is_comparison(scalar.op)) {
    if (const std::optional<Variable> narrow = print_ramp_comparison(id)) return *narrow;
  }
  if (const ScalarId byte = lanes_share_register() ? byte_cast_to_bf16(kernel_, scalar) : kNoScalar;
      byte != kNoScalar) {
    // In one step, the helper knows that nothing needs rounding.
    const Variable small = value(byte);
    return declare(id, small.lanes, fmt::format("cast<bf16>({})", small.name));
  }
  std::vector<Variable> operands;
  int lanes = 1;
  for (const ScalarId operand : scalar.operands) lanes = std::max(lanes, operands.emplace_back(value(operand)).lanes);
  if (scalar.op == Op::Where && operands[0].lanes == 1) {
    return declare(id, lanes,
                   fmt::format("get({}, 0) ? {} : {}", operands[0].name, with_lanes(operands[1], lanes),
                               with_lanes(operands[2], lanes)));
  }
  if (scalar.op == Op::Div && is_float(scalar.dtype) && operands[1].lanes < lanes) {
    return declare(
        id, lanes,
        fmt::format("divide_by<{}>({}, {})", is_only_quantised(kernel_, id), operands[0].name, operands[1].name));
  }
  std::string call(name_of(scalar.op));
  if (scalar.op == Op::Cast || scalar.op == Op::Bitcast) call += fmt::format("<{}>", name_of(scalar.dtype));
  for (size_t i = 0; i < operands.size(); ++i) call += (i == 0 ? "(" : ", ") + with_lanes(operands[i], lanes);
  return declare(id, lanes, call + ")");
}

Body::Variable Body::print_require(ScalarId id) {
  const Scalar& scalar = kernel_.scalars[id];
  const int lanes = lanes_of(id);
  const Variable checked = value(scalar.operands[0]);
  const std::string condition = active(scalar.guard, lanes);
  std::string fails = (condition.empty() ? "!" : condition + " && !") + in_lane(scalar.operands[1]);
  if (lanes > 1 && lanes_share_register() && condition.empty()) {
    fails = fmt::format("any_lane(bit_not({}).v)", value(scalar.operands[1]).name);
  } else if (lanes > 1) {
    const std::string any = out_.fresh("fails");
    out_.line("bool {} = false;", any);
    out_.line("LANES({}) {} |= {};", lanes, any, fails);
    fails = any;
  }
  out_.fail_if(fails, scalar.fault);
  if (!out_.defers_faults()) return {with_lanes(checked, lanes), lanes};
  return declare(id, lanes,
                 fmt::format("{} ? {}{{}} : {}", fails, vector_type(scalar.dtype, lanes), with_lanes(checked, lanes)));
}

}  // namespace cupola
