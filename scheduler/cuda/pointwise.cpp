#include <algorithm>

#include "scheduler/cuda/loops.h"
#include "scheduler/step.h"

namespace cupola::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kShortestTiledAxis = 16;
constexpr int kMostTileBytes = 40 << 10;  // A block may declare 48 KB.
// Beyond this, a second step costs more in registers than it gains in loads under way.
constexpr size_t kMostScalarsForSteps = 64;
constexpr int64_t kNarrowestScatteredRow = 32;  // A whole line of the cache.
// The last block's spare threads count up to 16 rows past the end, which must not overflow a 32-bit index.
constexpr int64_t kWidestScatteredRow = 1 << 19;

struct TileAxis {
  Index stride;
  Index height;

  bool operator==(const TileAxis&) const = default;
};

// The axis along which the load is contiguous, if that is not the innermost: a term row / stride % height.
std::optional<TileAxis> transposed_axis(const LoopKernel& kernel, const Scalar& load, Sizes sizes) {
  if (!is_direct_load(load) || std::abs(step_along(kRow, load.index, sizes)) <= 1) return {};
  for (const Term& term : load.index.terms()) {
    if (term.coefficient != 1 || term.factors.size() != 1) continue;
    const Atom* digit = term.factors[0].get();
    const Atom* quotient = digit->kind == AtomKind::Mod ? digit->left.atom() : digit;
    if (quotient == nullptr || quotient->kind != AtomKind::Div || !(quotient->left == kernel.row())) continue;
    TileAxis axis{quotient->right, digit == quotient ? kernel.rows / quotient->right : digit->right};
    const bool tiles =
        axis.stride.is_uniform() && axis.height.is_uniform() && kernel.rows % (axis.stride * axis.height) == 0;
    if (tiles && std::min(axis.stride.evaluate(sizes), axis.height.evaluate(sizes)) >= kShortestTiledAxis) return axis;
  }
  return {};
}

std::optional<Tiled> tiled_schedule(const LoopKernel& kernel, Sizes sizes) {
  Tiled schedule{.threads = kThreads};
  std::optional<TileAxis> shared;
  int bytes = 0;
  for (ScalarId id = 0; id < static_cast<ScalarId>(kernel.scalars.size()); ++id) {
    const auto axis = transposed_axis(kernel, kernel.scalars[id], sizes);
    const int tile_bytes = kTileEdge * (kTileEdge + 4) * size_of(kernel.scalars[id].dtype);
    if (!axis || (shared && !(*shared == *axis)) || bytes + tile_bytes > kMostTileBytes) continue;
    shared = axis;
    bytes += tile_bytes;
    schedule.transposed.push_back(id);
  }
  if (!shared) return {};
  schedule.stride = shared->stride;
  schedule.height = shared->height;
  schedule.vector = std::min(vector_along_rows(kernel, sizes), kRowVector);
  return schedule;
}

// Whether each four rows add to 16 aligned bytes.
bool adds_whole_vectors(const LoopKernel& kernel, const Store& store) {
  if (store.update != Update::Add || kernel.buffers[store.buffer].dtype != DType::F32) return false;
  const Index lane = Index::variable(Role::Axis, 0, 4);
  const Index first = in_vector(kernel, store.address, 4, lane) - lane;
  std::vector<ScalarId> placing = inputs_of(store);
  placing.erase(placing.begin());
  return kernel.rows.known_multiple() % 4 == 0 && !uses(first, Role::Axis, 0) && first.known_multiple() % 4 == 0 &&
         are_same_in_vectors(kernel, std::move(placing), 4);
}

// How many neighbouring elements go to neighbouring places, going by a term row % width.
int64_t scattered_width(const LoopKernel& kernel) {
  for (const Term& term : kernel.stores.at(0).address.terms()) {
    const Atom& atom = *term.factors.at(0);
    if (term.coefficient == 1 && atom.kind == AtomKind::Mod && atom.left == kernel.row())
      return atom.right.constant().value_or(0);
  }
  return 0;
}

// Each address waits for an index, so a thread has several under way.
std::vector<LoopSchedule> atomic_schedules(const LoopKernel& kernel, const Target& target, Sizes sizes) {
  const auto is_whole = [&](const Store& store) { return adds_whole_vectors(kernel, store); };
  const int vector = target.has_vector_atomics() && std::ranges::all_of(kernel.stores, is_whole) ? 4 : 1;
  const Pointwise single{.vector = vector, .steps = 1, .threads = kThreads / 2};
  const bool is_small = kernel.rows.evaluate(sizes) / vector < int64_t{8192} * target.multiprocessors;
  if (is_small || kernel.scalars.size() > kMostScalarsForSteps) return {single};
  const Pointwise several{.vector = vector, .steps = vector == 1 ? 4 : 2, .threads = kThreads};
  const int64_t width = scattered_width(kernel);
  const bool suits_runs = width >= kNarrowestScatteredRow && width <= kWidestScatteredRow && width % vector == 0;
  if (vector == 1 || kernel.stores.size() > 1 || !suits_runs) return {several, single};
  const auto in_runs = [&](int steps) { return ScatteredRows{{vector, steps, kThreads / 2}, width}; };
  return {in_runs(4), in_runs(8), several};
}

}  // namespace

std::vector<LoopSchedule> pointwise_schedules(const LoopKernel& kernel, const Target& target, Sizes sizes) {
  if (auto stencils = stencil_schedules(kernel, target, sizes); !stencils.empty()) return stencils;
  if (const auto tiled = tiled_schedule(kernel, sizes)) return {*tiled};
  if (std::ranges::any_of(kernel.stores, is_atomic, &Store::update)) return atomic_schedules(kernel, target, sizes);
  const int vector = vector_along_rows(kernel, sizes);
  if (!kernel.parts.empty()) return {MultiTensor{{.vector = vector, .steps = 2, .threads = kThreads}}};
  const auto with = [&](int steps, int threads) {
    return Pointwise{.vector = vector, .steps = steps, .threads = threads};
  };
  const int64_t vectors = ceil_div(kernel.rows.evaluate(sizes), vector);
  // Smaller blocks spread a small kernel over more multiprocessors.
  if (vectors < int64_t{2048} * target.multiprocessors) return {with(1, kThreads / 2)};
  if (kernel.scalars.size() > kMostScalarsForSteps) return {with(1, kThreads), with(1, kThreads / 2)};
  return {with(1, kThreads), with(2, kThreads / 2)};
}

}  // namespace cupola::cuda
