// The run and the slices fix the order of summation, so they never follow from the number of tokens or batches.
#include <algorithm>

#include "scheduler/cuda/loops.h"
#include "scheduler/cuda/matmuls.h"
#include "scheduler/packing.h"

namespace cupola::cuda {
namespace {

constexpr int kTokenTile = 8;
constexpr int kMostTokens = 64;  // Of a block. With that many, wgmma pays.
// Accumulators that a thread can hold beside two turns' weights.
constexpr int kMostSums = 64;
constexpr int kMostSharedBytes = 44 << 10;
// Enough loads under way for the memory of the largest GPUs.
constexpr int64_t kWantedWarps = 1500;
constexpr int64_t kFewestStepsInSlice = 2;
constexpr int kWarpsInBlock = 8;
constexpr int kBytesInTurn = 32 << 10;
constexpr int kSharedBytesOfOneInTwo = 111 << 10;
constexpr int kShortestRun = StreamingMatmul::kPiece;
constexpr int64_t kMostPiecesAtOnce = 4;  // For each thread.
constexpr int64_t kMostEarlyPiecesAtOnce = 8;
constexpr int kMostFeatures = 128;  // Of a block.
// Of computed weights, for each multiprocessor. With more, unpacking outlasts the latency that an early start hides.
constexpr int64_t kMostEarlyBytes = 128 << 10;
constexpr int kRingBytesOfComputed = 80 << 10;
constexpr int kMostEarlyThreads = 512;
constexpr int64_t kMostEarlyTokens = 4;

// Along the columns, a run is one 128-bit load.
int run_for(const Packing& packing) {
  if (packing.across) return packing.columns > 1 ? 16 : 8;
  return std::clamp(kAlignment * packing.columns / packing.bytes, kShortestRun, 32);
}

// Changes `packing` to that of the row as a run sees it, with its parts interleaved.
int join_row_parts(Packing& packing, const MatmulKernel& kernel, Sizes sizes) {
  if (packing.across || packing.columns > 1) return 1;
  const Product& product = kernel.products.front();
  for (const int parts : {4, 2}) {
    Packing joined = packing;
    joined.columns = parts;
    joined.addresses = std::max(packing.addresses / parts, 1);
    const int run = run_for(joined);
    const bool fits = run >= kShortestRun * parts && product.depth.evaluate(sizes) % run == 0;
    const auto repeats = [&](const Product& each) {
      return each.depth == product.depth && repeats_in_parts(kernel, each, parts, sizes);
    };
    if (!fits || !std::ranges::all_of(kernel.products, repeats)) continue;
    packing = joined;
    return parts;
  }
  return 1;
}

int slices_for(int64_t features, int64_t steps, int features_in_warp) {
  int slices = power_of_two_above(ceil_div(kWantedWarps, ceil_div(features, features_in_warp)), 1, kMostSlices);
  while (slices > 1 && steps < slices * kFewestStepsInSlice) slices /= 2;
  return slices;
}

// The features of all sections, and the fewest that a block's tile may have.
std::pair<int64_t, int> features_of(const MatmulKernel& kernel, Sizes sizes) {
  int64_t features = 0;
  int narrowest_tile = 1;
  for (const Section& section : kernel.sections) {
    features += section.features.evaluate(sizes) * std::ssize(section.products);
    narrowest_tile = std::max(narrowest_tile, section.group * static_cast<int>(section.products.size()));
  }
  return {features, narrowest_tile};
}

int products_in_section(const MatmulKernel& kernel) { return kernel.products.size() > kernel.sections.size() ? 2 : 1; }

int64_t steps_in_depth(const MatmulKernel& kernel, const StreamingMatmul& schedule, Sizes sizes) {
  return kernel.products.front().depth.evaluate(sizes) / (int64_t{StreamingMatmul::kRunsInStep} * schedule.vector);
}

// A block's tokens, if the groups share them evenly enough.
int64_t tokens_to_tile(const MatmulKernel& kernel, Sizes sizes) {
  const int64_t tokens = kernel.tokens.evaluate(sizes);
  if (!kernel.groups) return tokens;
  return std::min(tokens, std::max<int64_t>(ceil_div(2 * tokens, kernel.groups->count.evaluate(sizes)), kTokenTile));
}

void stage_activation(StreamingMatmul& schedule, const MatmulKernel& kernel) {
  int64_t deepest = 0;
  for (const Product& product : kernel.products)
    deepest = std::max(deepest, product.depth.constant().value_or(INT32_MAX));
  const int64_t step = int64_t{StreamingMatmul::kRunsInStep} * schedule.vector;
  const int64_t steps = schedule.steps_in_warp > 0 ? int64_t{schedule.steps_in_warp} * schedule.warps_deep
                                                   : ceil_div(deepest / step, schedule.slices);
  const int64_t turns = std::max<int64_t>(ceil_div(steps * step, schedule.turn_columns()), 1);
  const int64_t pieces = turns * schedule.tokens * schedule.turn_columns() / StreamingMatmul::kPiece;
  const int64_t most_pieces = schedule.steps_in_warp > 0 ? kMostEarlyPiecesAtOnce : kMostPiecesAtOnce;
  schedule.stages_whole = pieces <= most_pieces * schedule.threads();
  if (schedule.stages_whole) schedule.sides = static_cast<int>(turns);
}

bool leaves_many_idle(int64_t blocks, const Target& target) { return 3 * blocks < int64_t{2} * target.multiprocessors; }

// Weights that need no arithmetic wait in shared memory, where a block asks for them before its predecessor has ended.
// Two blocks fit a multiprocessor, so that the next kernel can do the same.
StreamingMatmul dense_schedule(const MatmulKernel& kernel, const Target& target, bool across, Sizes sizes) {
  const auto [features, narrowest_tile] = features_of(kernel, sizes);
  const int64_t tokens = tokens_to_tile(kernel, sizes);
  const int products = products_in_section(kernel);
  StreamingMatmul schedule{.vector = kShortestRun, .across = across, .resident_blocks = 2};
  schedule.tokens = power_of_two_above(tokens, 1, across ? 32 : 64);
  const int64_t token_tiles = kernel.groups ? min(kernel.tokens, kernel.groups->count).evaluate(sizes)
                                            : kernel.batches.evaluate(sizes) * ceil_div(tokens, schedule.tokens);
  const int64_t steps = steps_in_depth(kernel, schedule, sizes);

  // Every block reads all its tokens, which should cost well under what its weights do.
  const int64_t filling = features * token_tiles / target.multiprocessors;
  const int width = power_of_two_above(
      std::max({filling, int64_t{2} * schedule.tokens, int64_t{narrowest_tile}, across ? 64 : int64_t{16} * products}),
      16, std::max(narrowest_tile, kMostFeatures));
  schedule.features = across ? 8 : products > 1 || width > 128 || (schedule.tokens > 16 && width >= 32) ? 4 : 2;
  schedule.warps = width / (8 * schedule.features);
  schedule.warps_deep = kWarpsInBlock / schedule.warps;
  const int64_t blocks = ceil_div(features, width) * token_tiles;
  const int most_slices = target.architecture >= 90 ? kMostSlices : kernel.groups ? 1 : 4;
  while (schedule.slices < most_slices && leaves_many_idle(blocks * schedule.slices, target) &&
         steps >= int64_t{4} * schedule.slices * schedule.warps_deep) {
    schedule.slices *= 2;
  }
  schedule.cluster = target.architecture >= 90 ? schedule.slices : 1;

  const auto side_bytes = [&] { return schedule.tokens * schedule.pitch(); };
  while (2 * schedule.turn_bytes() + side_bytes() <= kBytesInTurn + (4 << 10)) schedule.steps *= 2;
  stage_activation(schedule, kernel);
  const int room = std::min(target.shared_bytes(), kSharedBytesOfOneInTwo) - schedule.sides * side_bytes();
  const int64_t turns = ceil_div(steps, int64_t{schedule.slices} * schedule.steps * schedule.warps_deep);
  schedule.stages = std::max(std::min(room / schedule.turn_bytes(), power_of_two_above(turns, 1, 8)), 1);
  if (schedule.features * schedule.tokens / 4 >= kMostSums) schedule.resident_blocks = 1;
  return schedule;
}

// A second wave of blocks could not start early.
bool takes_one_wave(int64_t features, int slices, int features_in_thread, const Target& target) {
  const int64_t warps = ceil_div(features, int64_t{8} * features_in_thread) * slices;
  return warps * kWarp <= int64_t{kMostEarlyThreads} * target.multiprocessors;
}

// A launch of a few tokens and a small weight is mostly latency.
bool starts_early(const MatmulKernel& kernel, const Target& target, const Packing& packing, Sizes sizes) {
  const Index& depth = kernel.products.front().depth;
  const auto is_as_deep = [&](const Product& product) { return product.depth == depth; };
  if (target.architecture < 90 || kernel.groups || packing.across || !depth.constant() ||
      !std::ranges::all_of(kernel.products, is_as_deep)) {
    return false;
  }
  const auto weights = static_cast<double>(features_of(kernel, sizes).first * *depth.constant());
  return (kernel.batches * kernel.tokens).evaluate(sizes) <= kMostEarlyTokens &&
         weights * packing.bytes_per_weight() <= static_cast<double>(kMostEarlyBytes * target.multiprocessors);
}

// The same slices become warps of one block, so that few need a cluster, and the weights wait in a ring as dense ones
// do.
StreamingMatmul early_schedule(StreamingMatmul schedule, const MatmulKernel& kernel, const Target& target,
                               Sizes sizes) {
  const auto [features, narrowest_tile] = features_of(kernel, sizes);
  const int products = products_in_section(kernel);
  const bool is_crowded = !takes_one_wave(features, schedule.slices, 2, target);
  const int narrowest = std::max(narrowest_tile, products > 1 || is_crowded ? 32 : 16);
  const int width =
      power_of_two_above(features / target.multiprocessors / 2, narrowest, std::max(narrowest, kMostFeatures));
  const int64_t steps = steps_in_depth(kernel, schedule, sizes);
  schedule.tokens = power_of_two_above(kernel.tokens.evaluate(sizes), 1, kTokenTile);
  schedule.features = products > 1 || width >= kMostFeatures || is_crowded ? 4 : 2;
  schedule.warps = width / (8 * schedule.features);
  schedule.steps_in_warp = static_cast<int>(ceil_div(steps, schedule.slices));
  schedule.steps = std::min(4 / schedule.features, schedule.steps_in_warp);
  const int64_t blocks = ceil_div(features, width);
  while (schedule.slices > 1 && 2 * schedule.threads() <= kMostEarlyThreads &&
         !leaves_many_idle(blocks * schedule.slices / 2, target)) {
    schedule.slices /= 2;
    schedule.warps_deep *= 2;
  }
  schedule.cluster = schedule.slices;
  schedule.resident_blocks = std::max(kMostEarlyThreads / schedule.threads(), 1);
  stage_activation(schedule, kernel);

  const int64_t sharing =
      std::min<int64_t>(ceil_div(blocks * schedule.slices, target.multiprocessors), schedule.resident_blocks);
  const int64_t room = std::min(kRingBytesOfComputed, target.shared_bytes()) / std::max<int64_t>(sharing, 1) -
                       int64_t{schedule.sides} * schedule.tokens * schedule.pitch();
  schedule.stages = static_cast<int>(
      std::clamp<int64_t>(room / schedule.turn_bytes(), 1, ceil_div(schedule.steps_in_warp, schedule.steps)));
  return schedule;
}

}  // namespace

std::vector<MatmulSchedule> streaming_schedules(const MatmulKernel& kernel, const Target& target,
                                                const Situation& situation) {
  const Sizes sizes = situation.sizes;
  const auto [features, narrowest_tile] = features_of(kernel, sizes);
  Packing packing = packing_of(kernel, kernel.products.front(), sizes);
  packing.across &= std::ranges::all_of(kernel.sections,
                                        [&](const Section& section) { return section.features.evaluate(sizes) >= 8; });
  if (kernel.scalars[kernel.products.front().weight].kind == ScalarKind::Load) {
    return {dense_schedule(kernel, target, packing.across, sizes)};
  }
  const int parts = join_row_parts(packing, kernel, sizes);
  StreamingMatmul base{.vector = run_for(packing), .across = packing.across, .row_parts = parts};
  const int usual_features = packing.across ? 8 : 4;
  base.slices = slices_for(features, steps_in_depth(kernel, base, sizes), 8 * usual_features);

  if (base.slices > 1 && takes_one_wave(features, base.slices, usual_features, target) &&
      starts_early(kernel, target, packing, sizes)) {
    return {early_schedule(base, kernel, target, sizes)};
  }
  // A second launch knows no groups.
  if (kernel.groups) base.slices = 1;
  std::vector<MatmulSchedule> schedules;
  const auto add = [&](int features_in_thread, int warps, int bytes_in_turn, int resident = 0) {
    StreamingMatmul schedule = base;
    schedule.features = features_in_thread;
    schedule.warps = std::max(warps, narrowest_tile / (8 * features_in_thread));
    schedule.resident_blocks = resident;
    const int most_tokens = std::min(kMostTokens, kMostSums / 2 / features_in_thread * kTokenTile);
    schedule.tokens = power_of_two_above(tokens_to_tile(kernel, sizes), 1, most_tokens);
    const double bytes_in_step = packing.bytes_per_weight() * packing.addresses * base.vector * features_in_thread;
    schedule.steps = std::clamp(static_cast<int>(bytes_in_turn / bytes_in_step), 1, 128 / base.vector);
    const auto staged = [&] { return 2 * schedule.tokens * schedule.pitch(); };
    while (schedule.steps > 1 && staged() > kMostSharedBytes) --schedule.steps;
    schedule.in_groups = target.has_warp_groups && schedule.tokens == kMostTokens && schedule.warps % 4 == 0 &&
                         schedule.turn_columns() % 64 == 0 && !has(kernel, ScalarKind::Reduce);
    // With so many sums a multiprocessor holds two blocks, and the largest clusters no longer all fit at once.
    const bool crowded = (schedule.tokens == kMostTokens || schedule.tokens * features_in_thread / 4 == kMostSums) &&
                         base.slices == kMostSlices;
    schedule.cluster = target.architecture >= 90 && !crowded ? base.slices : 1;
    stage_activation(schedule, kernel);
    if (std::ranges::count(schedules, MatmulSchedule(schedule)) == 0) schedules.emplace_back(schedule);
  };
  const bool has_one_product = !packing.across && products_in_section(kernel) == 1;
  // The more warps share the staged tokens, the less each has to stage.
  if (has_one_product && target.has_warp_groups && tokens_to_tile(kernel, sizes) > kMostTokens / 2) add(2, 16, 64);
  // A warp that has its scheduler to itself waits for each of its instructions, so a small weight takes twice as many.
  const bool is_small =
      features / (int64_t{8} * usual_features) * base.slices < int64_t{kWarpsInBlock} * target.multiprocessors;
  if (has_one_product && is_small && tokens_to_tile(kernel, sizes) <= kTokenTile) add(2, 4, 64);
  // Few sums leave registers for more weights under way, which pays where memory is the limit and not unpacking.
  const bool streams = packing.bytes_per_weight() >= 1 && kernel.tokens.evaluate(sizes) <= kTokenTile;
  add(usual_features, 4, streams ? 128 : 64);
  // The compiler may have to spill to fit that many, so this one is used only if it times faster.
  if (packing.bytes_per_weight() >= 1 && kernel.tokens.evaluate(sizes) <= 2 * kTokenTile)
    add(usual_features, 4, streams ? 128 : 64, 4);
  add(usual_features, 4, streams ? 64 : 128);
  if (has_one_product) add(2, 8, 64);
  return schedules;
}

}  // namespace cupola::cuda
