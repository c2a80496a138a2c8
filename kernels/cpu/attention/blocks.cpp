// How threads share out a pass's blocks. Those that may add to one place take turns on one thread, in a fixed order.
#include <algorithm>

#include "ir/strides.h"
#include "kernels/cpu/attention/tiles.h"
#include "kernels/cpu/sources.h"

namespace cupola::cpu {
namespace {

constexpr int kScoresInPoint = 2;  // As Phases counts work.
constexpr int kMostClasses = 16;

// Whether the address tells the variable's remainder by `classes`.
bool separates(const Index& address, const Index& variable, const Index& classes) {
  const auto at = [&](int value) {
    return substitute(address, [&](const Atom& atom) {
      return atom.is_variable(variable.atom()->role) && atom.id == variable.atom()->id ? std::optional<Index>(value)
                                                                                       : std::nullopt;
    });
  };
  const Index stride = at(1) - at(0);
  return stride.is_uniform() && !(stride == 0) && is_nonnegative(stride) &&
         address / stride % classes == variable % classes;
}

// Into how many classes the variable's values fall, by their remainder, so that no two share the place of a sum.
Index classes_of(const AttentionKernel& kernel, const Index& variable, const Index& extent) {
  const auto serves = [&](const Index& classes) {
    return std::ranges::all_of(kernel.backward->sum_stores,
                               [&](int number) { return separates(kernel.stores[number].address, variable, classes); });
  };
  if (extent == 1 || serves(extent)) return extent;
  return serves(kMostClasses) ? kMostClasses : 1;
}

bool has_sums(const AttentionKernel& kernel) { return kernel.backward && !kernel.backward->sum_stores.empty(); }

std::vector<Index> open_turns(const AttentionTiles& tiles, Phases& phases, const Shape& grid, const Index& points) {
  const AttentionKernel& kernel = tiles.kernel;
  const Index key = Index::variable(Role::Loop, kColumn, kernel.keys);
  const Shape classes = {classes_of(kernel, outer_variable(Outer::Batch, grid[0]), grid[0]),
                         classes_of(kernel, outer_variable(Outer::KeyHead, grid[1]), grid[1]),
                         kernel.is_by_keys() && classes_of(kernel, key, kernel.keys) == kernel.keys ? grid[2] : 1};
  Shape turns;
  for (int axis = 0; axis < 3; ++axis)
    turns.push_back(classes[axis] == grid[axis] ? 1 : ceil_div(grid[axis], classes[axis]));
  std::vector<Index> at = unflatten(phases.open_apart(product(classes), points * product(turns)), classes, all_axes(3));
  tiles.out.open("for (idx visit = 0; visit < {}; ++visit)", tiles.out.text(product(turns)));
  const std::vector<Index> turn = unflatten(tiles.out.variable("visit", product(turns)), turns, all_axes(3));
  for (int axis = 0; axis < 3; ++axis) {
    at[axis] = turn[axis] * classes[axis] + at[axis];
    if (turns[axis] * classes[axis] == grid[axis]) continue;
    const std::string position = tiles.out.text(at[axis]);
    tiles.out.line("if ({} >= {}) continue;", position, tiles.out.text(grid[axis]));
  }
  return at;
}

}  // namespace

Index AttentionTiles::open_blocks(Phases& phases, const Index& blocks, const Index& scores_in_block) const {
  const Shape grid = {kernel.batches, kernel.key_heads, blocks};
  const Index points = scores_in_block * kScoresInPoint;
  const std::vector<Index> at = has_sums(kernel) ? open_turns(*this, phases, grid, points)
                                                 : unflatten(phases.open(product(grid), points), grid, all_axes(3));
  out.line("constexpr int kFactors = kInWord<{}>;", name_of(kernel.dtype()));
  out.line("const idx batch = {};", out.text(at[0]));
  out.line("const idx key_head = {};", out.text(at[1]));
  declare_fault(out);
  // A thread takes neighbouring blocks, and under a causal mask one end has the most work. So they come from both ends.
  out.line("const idx turn = {};", out.text(at[2]));
  return out.define("own", blocks, fmt::format("turn % 2 == 0 ? turn / 2 : {} - turn / 2", out.text(blocks - 1)));
}

void AttentionTiles::close_blocks(Phases& phases) const {
  if (has_sums(kernel)) out.close();
  phases.close();
}

}  // namespace cupola::cpu
