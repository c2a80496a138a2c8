// Tiles add along the depth in order, so all schedules with the same number of slices give the same bits.

#include <algorithm>
#include <numeric>

#include "scheduler/cuda/loops.h"
#include "scheduler/cuda/matmul_costs.h"
#include "scheduler/cuda/matmuls.h"
#include "scheduler/cuda/operands.h"

namespace cupola::cuda {
namespace {

constexpr int kWidestInstruction = 256;
constexpr int kWidestTile = 384;
constexpr int kNarrowestTile = 32;
constexpr int kWidestWithoutWarpGroups = 128;  // Every warp then has the same 128 registers.
constexpr int kRowsAcross = 64;                // Tokens or features in one swizzled row.
constexpr int kMostStages = 12;
constexpr int kShortTile = 16;
constexpr int kWidestShortTile = 64;
constexpr int kFewestStagesInHalf = 5;
constexpr int kFewestStagesWithWeights = 3;
constexpr int kIssuers = 4;  // One would take longer to ask for a small stage than the others to multiply it.
constexpr int kBarrierBytes = 256;
constexpr int kTiledThreads = 512;
constexpr int kHalfOfSharedMemory = 112 << 10;

bool cuts_evenly(const MatmulKernel& kernel, const Tiles& tiles) {
  return std::ranges::all_of(kernel.sections, [&](const Section& section) {
    const int width = tiles.width / static_cast<int>(section.products.size());
    const auto lies_across = [&](int product) { return tiles.weights[product].across; };
    const bool in_swizzled_rows = std::ranges::any_of(section.products, lies_across) || has(kernel, ScalarKind::Total);
    return width % (in_swizzled_rows ? kRowsAcross : kNarrowestTile) == 0 && width % section.group == 0;
  });
}

bool takes_one_pass(const MatmulKernel& kernel, const Tiles& tiles) {
  return std::ranges::all_of(kernel.sections,
                             [&](const Section& section) { return passes_of(kernel, section, tiles).size() == 1; });
}

int stages_within(int bytes, const MatmulKernel& kernel, const Tiles& tiles) {
  const int stage_bytes = (tiles.tokens + widest_pass(kernel, tiles)) * Tiles::kRowBytes * tiles.panels;
  return std::min((bytes - kBarrierBytes) / stage_bytes, kMostStages);
}

bool suits(const MatmulKernel& kernel, const TiledMatmul& schedule, const Target& target) {
  if (schedule.stages < (target.has_warp_groups ? 3 : 2)) return false;
  // Only with two warp groups does the rest of the block have just the registers that they lack.
  const bool may_trade = schedule.tokens == Tiles::kUsualTokens;
  if (!may_trade && registers_to_multiply(kernel, schedule, target) > schedule.registers()) return false;
  if (!target.has_warp_groups && !(may_trade && schedule.rounds == 1)) return false;
  if (has(kernel, ScalarKind::Total) &&
      schedule.staged_tokens() % (schedule.runs.length * TiledMatmul::kRunsInChunk) != 0)
    return false;
  const bool is_narrow = !target.has_warp_groups || adds_twice(kernel);
  return widest_pass(kernel, schedule) <= (is_narrow ? kWidestWithoutWarpGroups : kWidestInstruction);
}

// The stages that a tile takes if all tiles have the same weights, and else 0.
int turns_of_only_weights(const MatmulKernel& kernel, const Tiles& tiles) {
  if (kernel.batches != 1 || kernel.groups || kernel.sections.size() > 1 || !tiles.loads_by_maps_alone()) return 0;
  const Section& section = kernel.sections.front();
  if (passes_of(kernel, section, tiles).size() > 1 ||
      !is_nonnegative(tiles.width / std::ssize(section.products) - section.features))
    return 0;
  const Product& product = kernel.products.front();
  const int64_t bytes = product.depth.constant().value_or(0) * size_of(kernel.scalars[product.weight].dtype);
  return static_cast<int>(std::min<int64_t>(ceil_div(bytes, Tiles::kRowBytes), kMostStages + 1));
}

std::vector<TiledMatmul> tiled_schedules(const MatmulKernel& kernel, const Tiles& tiles, const Target& target,
                                         Sizes sizes) {
  std::vector<TiledMatmul> schedules;
  if (tiles.tokens < Tiles::kTokensInGroup || kernel.tokens_are != TokenCount::Many) return schedules;
  const int64_t tokens = kernel.tokens.evaluate(sizes);
  TiledMatmul schedule{tiles};
  if (has(kernel, ScalarKind::Total)) {
    schedule.runs = cut_into_runs(tokens, TiledMatmul::kRunsInChunk);
    schedule.runs.partials = std::max(schedule.runs.partials, 4);
  }
  const bool shares_weights = tiles.loads_by_maps_alone() && !kernel.groups && tokens > tiles.tokens;
  schedule.threads = kTiledThreads;
  for (const auto& [rounds, sides] : {std::pair(1, 1), std::pair(2, 1), std::pair(1, 2)}) {
    if (rounds > tiles.tokens / Tiles::kTokensInGroup) continue;
    schedule.rounds = rounds;
    schedule.sides = sides;
    schedule.stages = stages_within(target.shared_bytes() - schedule.staging_bytes(), kernel, tiles);
    const int turns = turns_of_only_weights(kernel, tiles);
    schedule.keeps_weights = turns > 0 && schedule.stages / turns * turns >= kFewestStagesWithWeights;
    if (schedule.keeps_weights) schedule.stages -= schedule.stages % turns;
    const int most_sharers = shares_weights && !schedule.keeps_weights ? 2 : 1;
    for (schedule.cluster = 1; schedule.cluster <= most_sharers; ++schedule.cluster) {
      if (suits(kernel, schedule, target)) schedules.push_back(schedule);
    }
  }
  return schedules;
}

std::vector<SlicedMatmul> sliced_schedules(const MatmulKernel& kernel, const Tiles& tiles, const Target& target,
                                           double count) {
  std::vector<SlicedMatmul> schedules;
  if (!target.has_warp_groups || adds_twice(kernel) || has(kernel, ScalarKind::Total)) return schedules;
  const int fitting = static_cast<int>(2 * target.multiprocessors / count);  // Slices in one wave, at best.
  if (tiles.width > kWidestInstruction || (fitting == 0 && kernel.tokens_are == TokenCount::Many)) return schedules;
  // An instruction reads 64 rows however short the tile is, and they must lie within the stage.
  if (tiles.tokens + widest_pass(kernel, tiles) < Tiles::kTokensInGroup) return schedules;
  if (tiles.tokens < kRowsAcross && std::ranges::any_of(tiles.activations, &Route::across)) return schedules;
  SlicedMatmul schedule{tiles};
  schedule.threads = tiles.multipliers() + 4 * kWarp;
  const bool fits_twice = tiles.width / 2 + kRegistersBesideSums <= schedule.registers() / 2;
  const int stages_in_half = stages_within(kHalfOfSharedMemory, kernel, tiles);
  schedule.resident_blocks = fits_twice && stages_in_half >= kFewestStagesInHalf ? 2 : 1;
  schedule.stages = schedule.resident_blocks > 1 ? stages_in_half : stages_within(target.shared_bytes(), kernel, tiles);
  // A warp may not get a whole round of the ring ahead, where a barrier's parity would be the same again.
  if (tiles.loads_by_maps_alone() && takes_one_pass(kernel, tiles) && schedule.stages >= kIssuers)
    schedule.issuers = kIssuers;
  const int most_slices = kernel.batch_invariant ? 1 : std::clamp(fitting, 1, kMostSlices);
  for (schedule.slices = 1; schedule.slices <= most_slices; ++schedule.slices) schedules.push_back(schedule);
  return schedules;
}

bool can_be_short(const MatmulKernel& kernel, const Tiles& tiles) {
  const auto has_whole_panels = [&](const Product& product) {
    return is_half(kernel.scalars[product.weight].dtype) && product.depth.known_multiple() * 2 % Tiles::kRowBytes == 0;
  };
  return !kernel.groups && !has(kernel, ScalarKind::Total) && tiles.loads_by_maps_alone() &&
         std::ranges::none_of(tiles.activations, &Route::across) &&
         std::ranges::none_of(tiles.weights, &Route::across) && takes_one_pass(kernel, tiles) &&
         std::ranges::all_of(kernel.products, has_whole_panels);
}

// Where the depth may not be sliced, a few tokens take as long as one chain of products. So the narrowest tile wins.
std::optional<SlicedMatmul> short_schedule(const MatmulKernel& kernel, const Tiles& tiles, const Target& target,
                                           const MatmulCosts& costs) {
  if (!kernel.batch_invariant || costs.tokens() > kShortTile || !can_be_short(kernel, tiles)) return std::nullopt;
  SlicedMatmul schedule{tiles};
  schedule.resident_blocks = 2;
  for (schedule.width = kShortTile; schedule.width <= kWidestShortTile; schedule.width *= 2) {
    const bool is_widest = schedule.width == kWidestShortTile;
    schedule.panels = is_widest ? 2 : 4;
    // A box is slow to fill rows past the end with zeros, but the weights must start after a whole swizzle.
    schedule.tokens = power_of_two_above(static_cast<int64_t>(costs.tokens()), 8 / schedule.panels, kShortTile);
    const auto cuts = [&](const Section& section) {
      return schedule.width % (std::lcm(section.group, 8) * std::ssize(section.products)) == 0;
    };
    const int most_blocks = target.multiprocessors * (is_widest && schedule.tokens < kShortTile ? 2 : 1);
    if (!std::ranges::all_of(kernel.sections, cuts) || costs.count_tiles(schedule) > most_blocks) continue;
    schedule.short_warps = std::min(schedule.width / 8, 4);
    schedule.threads = schedule.multipliers() + schedule.loaders();
    schedule.stages = stages_within(kHalfOfSharedMemory, kernel, schedule);
    return schedule;
  }
  return std::nullopt;
}

Tiles routed(const MatmulKernel& kernel, const Target& target, const Situation& situation) {
  Tiles tiles;
  for (const Product& product : kernel.products) {
    tiles.activations.push_back(activation_route(kernel, product, target, situation));
    tiles.weights.push_back(weight_route(kernel, product, target, situation));
  }
  return tiles;
}

bool streams_better(const MatmulKernel& kernel, const Target& target, const Situation& situation) {
  if (kernel.tokens_are == TokenCount::Many) return false;
  if (!target.has_warp_groups || has(kernel, ScalarKind::Reduce) || !kernel.prologue_stores.empty()) return true;
  const Tiles tiles = routed(kernel, target, situation);
  const auto by_map = [](const Route& route) { return route.loader == Route::Loader::TensorMap; };
  const auto is_computed = [](const Route& route) { return route.loader == Route::Loader::Computed; };
  if (!std::ranges::all_of(tiles.weights, by_map) || std::ranges::any_of(tiles.activations, is_computed)) return true;
  return kernel.tokens_are == TokenCount::Handful && !tiles.weights.front().across;
}

int slices_of(const MatmulSchedule& schedule) {
  const auto* sliced = std::get_if<SlicedMatmul>(&schedule);
  return sliced ? sliced->slices : 1;
}

}  // namespace

bool Tiles::loads_by_maps_alone() const {
  const auto by_map = [](const Route& route) { return route.loader == Route::Loader::TensorMap; };
  return std::ranges::all_of(activations, by_map) && std::ranges::all_of(weights, by_map);
}

int registers_to_multiply(const MatmulKernel& kernel, const Tiles& schedule, const Target& target) {
  if (!target.has_warp_groups) return schedule.registers();
  return widest_pass(kernel, schedule) / (adds_twice(kernel) ? 1 : 2) + kRegistersBesideSums;
}

bool adds_twice(const MatmulKernel& kernel) {
  return std::ranges::any_of(kernel.products, [&](const Product& product) {
    return size_of(kernel.scalars[product.weight].dtype) == 1 && !product.sums_roughly;
  });
}

std::vector<std::vector<int>> passes_of(const MatmulKernel& kernel, const Section& section, const Tiles& schedule) {
  std::vector<std::vector<int>> passes;
  for (const int number : section.products) {
    const auto goes_with = [&](int other) {
      const Product &a = kernel.products[number], &b = kernel.products[other];
      return a.activation == b.activation && a.depth == b.depth &&
             schedule.weights[number].across == schedule.weights[other].across;
    };
    if (passes.empty() || !goes_with(passes.back().front())) passes.emplace_back();
    passes.back().push_back(number);
  }
  return passes;
}

int widest_pass(const MatmulKernel& kernel, const Tiles& schedule) {
  size_t widest = 0;
  for (const Section& section : kernel.sections) {
    for (const std::vector<int>& pass : passes_of(kernel, section, schedule)) {
      widest = std::max(widest, schedule.width / section.products.size() * pass.size());
    }
  }
  return static_cast<int>(widest);
}

const Tiles& tiles_of(const MatmulSchedule& schedule) {
  if (const auto* sliced = std::get_if<SlicedMatmul>(&schedule)) return *sliced;
  return std::get<TiledMatmul>(schedule);
}

std::vector<RatedTiles> rated_tiles(const MatmulKernel& kernel, const Target& target, const Situation& situation) {
  Tiles tiles = routed(kernel, target, situation);
  const MatmulCosts costs(kernel, target, situation.sizes);
  std::vector<RatedTiles> rated;
  const auto rate = [&](const auto& schedules) {
    for (const auto& schedule : schedules) rated.push_back({costs.of(schedule), schedule});
  };
  for (const int tokens : {128, 64, 32, 16}) {
    // A weight is read once for each tile of tokens.
    if (tokens < Tiles::kTokensInGroup && !kernel.groups && tokens < costs.tokens()) break;
    tiles.tokens = tokens;
    for (tiles.width = kWidestTile; tiles.width > 0; tiles.width -= kNarrowestTile) {
      if (!cuts_evenly(kernel, tiles)) continue;
      rate(tiled_schedules(kernel, tiles, target, situation.sizes));
      rate(sliced_schedules(kernel, tiles, target, costs.count_tiles(tiles)));
    }
  }
  std::ranges::stable_sort(rated, {}, &RatedTiles::microseconds);
  if (const auto shortest = short_schedule(kernel, tiles, target, costs); shortest && !rated.empty())
    rated.insert(rated.begin(), {rated.front().microseconds, *shortest});
  return rated;
}

std::vector<MatmulSchedule> schedules_for(const MatmulKernel& kernel, const Target& target,
                                          const Situation& situation) {
  if (multiplies_as_floats(kernel, target)) return {float_schedule(kernel, target, situation.sizes)};
  const std::vector<RatedTiles> rated =
      streams_better(kernel, target, situation) ? std::vector<RatedTiles>() : rated_tiles(kernel, target, situation);
  if (rated.empty() && kernel.tokens_are != TokenCount::Many) return streaming_schedules(kernel, target, situation);
  std::vector<MatmulSchedule> schedules;
  for (const RatedTiles& each : rated) {
    if (slices_of(each.schedule) == slices_of(rated.front().schedule)) schedules.push_back(each.schedule);
  }
  return schedules;
}

}  // namespace cupola::cuda
