#include "backend/lowering/attention/diagonals.h"

#include <map>

#include "backend/lowering/variation.h"

namespace cupola::lowering {
namespace {

constexpr int kQueryAxis = 2;
constexpr int kKeyAxis = 3;
constexpr int kDeepest = 64;

// How far each coordinate moves.
using Step = std::vector<int64_t>;
// By how much a value grows with a step, if that is the same everywhere. Only integers grow by other than 0.
using Growth = std::optional<int64_t>;

Growth growth_of(const Index& index, const Step& step) {
  const Index moved = substitute(index, [&](const Atom& atom) -> std::optional<Index> {
    if (!atom.is_variable(Role::Axis)) return std::nullopt;
    return Index::variable(Role::Axis, atom.id, atom.left) + step[atom.id];
  });
  return (moved - index).constant();
}

class Growths {
 public:
  Growth of(Value x, const Step& step, int depth = kDeepest) {
    const auto [entry, is_new] = known_.try_emplace({x.id(), step});
    if (is_new && depth > 0) entry->second = find(x, step, depth - 1);
    return entry->second;
  }

 private:
  Growth find(Value x, const Step& step, int depth) {
    AxisSet moving = 0;
    for (int axis = 0; axis < x.rank(); ++axis) moving |= step[axis] != 0 ? AxisSet{1} << axis : 0;
    if ((varying_axes(x) & moving) == 0) return 0;
    const Node& node = x.node();
    if (const auto* iota = node.get<node::Iota>()) return wrapping(x, growth_of(iota->index, step));
    if (!node.is<node::Map, node::Require, node::Reindex>()) return std::nullopt;

    const auto* reindex = node.get<node::Reindex>();
    std::vector<int64_t> growths;
    for (int position = reindex ? 1 : 0; position < std::ssize(node.operands); ++position) {
      const Value operand = x.operand(position);
      const Growth growth = of(operand, operand.rank() == 0 ? Step() : step, depth);
      if (!growth) return std::nullopt;
      growths.push_back(*growth);
    }
    if (node.maps(Op::Add)) return growths[0] + growths[1];
    if (node.maps(Op::Sub)) return growths[0] - growths[1];
    if (node.maps(Op::Neg)) return -growths[0];
    if (node.maps(Op::Cast) && x.dtype() == DType::I32 && x.operand(0).dtype() == DType::I64) return growths[0];
    if (std::ranges::any_of(growths, std::identity())) return std::nullopt;
    if (!reindex) return 0;

    Step inner;
    for (const Index& coordinate : reindex->coordinates) {
      const Growth growth = growth_of(coordinate, step);
      if (!growth) return std::nullopt;
      inner.push_back(*growth);
    }
    return of(x.operand(0), inner, depth);
  }

  // Sums and differences of integers agree even where they wrap. Floats round.
  static Growth wrapping(Value x, Growth growth) { return is_float(x.dtype()) && growth != 0 ? std::nullopt : growth; }

  std::map<std::pair<NodeId, Step>, Growth> known_;
};

}  // namespace

bool follows_distance(Value term) {
  constexpr AxisSet kBoth = 1 << kQueryAxis | 1 << kKeyAxis;
  return (varying_axes(term) & kBoth) == kBoth && Growths().of(term, {0, 0, 1, 1}) == 0;
}

bool has_heads_innermost(Value places) { return Growths().of(places, {0, 1, 0, 0}) == 1; }

Value diagonals_of(Value term) {
  const Index last_query = term.size(kQueryAxis) - 1;
  const Shape sizes = {term.size(0), term.size(1), last_query + term.size(kKeyAxis)};
  const std::vector<Index> at = axis_variables(sizes);
  return term.builder().reindex(term, sizes, {at[0], at[1], max(last_query - at[2], 0), max(at[2] - last_query, 0)});
}

Value from_diagonals(Value diagonals, const Shape& sizes) {
  const std::vector<Index> at = axis_variables(sizes);
  return diagonals.builder().reindex(diagonals, sizes,
                                     {at[0], at[1], at[kKeyAxis] - at[kQueryAxis] + sizes[kQueryAxis] - 1});
}

}  // namespace cupola::lowering
