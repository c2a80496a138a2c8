// How threads share out a pass's blocks. Those that may add to one place take turns on one thread, in a fixed order.
#include "ir/strides.h"
#include "kernels/cpu/attention/tiles.h"
#include "kernels/cpu/sources.h"

namespace cupola::cpu {
namespace {

constexpr int kScoresInPoint = 2;  // As Phases counts work.

std::vector<Index> open_turns(const AttentionTiles& tiles, Phases& phases, const Shape& grid, const Index& points) {
  Shape classes = grid;
  Shape turns = {1, 1, 1};
  for (int axis = 0; axis < 3; ++axis) {
    if (tiles.classes[axis] == BlockedAttention::kEach) continue;
    classes[axis] = tiles.classes[axis];
    turns[axis] = ceil_div(grid[axis], classes[axis]);
  }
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
  const std::vector<Index> at = kernel.has_sums() ? open_turns(*this, phases, grid, points)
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
  if (kernel.has_sums()) out.close();
  phases.close();
}

}  // namespace cupola::cpu
