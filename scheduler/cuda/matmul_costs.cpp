// Times are in microseconds. The constants were fitted to some 300 timings of 35 shapes on an H200.

#include "scheduler/cuda/matmul_costs.h"

#include <algorithm>
#include <cmath>

#include "scheduler/cuda/loops.h"
#include "scheduler/cuda/matmuls.h"
#include "scheduler/step.h"

namespace cupola::cuda {
namespace {

constexpr double kLaunch = 1.5;
// In one stage: for each feature of a usual tile, and for each row that the multiprocessor takes in.
constexpr double kMultiplying = 0.002;
constexpr double kLoading = 0.00095;
constexpr double kShortestStage = 0.14;
constexpr double kLatency = 1.2;  // Of a stage's loads.
// With every multiprocessor busy, the GPU lowers its clock by this share.
constexpr double kThrottling = 0.2;
constexpr double kBetweenTiles = 0.9;
constexpr double kWithFewStages = 1.1;
constexpr double kWithSplitLines = 1.08;  // Neighbouring tiles then write to the same lines of the cache.
constexpr double kWithOneGroup = 1.1;     // The tensor cores rest whenever it does.
// The other warp group multiplies on for so long while one waits for its round.
constexpr double kHiddenWait = 1.4;
// The finishers rest while a tile is written to the place that they have just read, but not if there are two places.
constexpr double kHandingOver = 0.9;
constexpr double kHandingOverAhead = 0.3;
// For each feature of a usual tile's epilogue.
constexpr double kInstruction = 0.0006;
constexpr double kAccess = 0.005;
constexpr double kAccessByElements = 0.2;  // Where neighbouring features are far apart, as in a transposed store.
constexpr double kClusterBarriers = 0.9;
constexpr double kSlice = 0.1;
constexpr double kDeposit = 0.00011;  // For each sum.
constexpr double kBytesInMicrosecond = 4e6;
// Clusters of more than two blocks do not reach every multiprocessor.
constexpr double kShareInLargeClusters = 0.865;
// A tile's loads of the weight are worth sharing only once the power that they draw matters.
constexpr double kSharingCosts = 0.8;
constexpr double kSharingSaves = 0.01;
constexpr double kLibraryLaunch = 4;
constexpr double kLibraryMultiplying = 0.00255;

double typical(const Index& size, Sizes sizes) {
  const auto value = static_cast<double>(size.evaluate(sizes));
  if (size.constant() || value < 1) return value;
  // A short tile should hold all the tokens.
  return std::exp2(value <= Tiles::kTokensInGroup ? std::ceil(std::log2(value)) : std::round(std::log2(value)));
}

// Two kinds of work that overlap still get in each other's way.
double overlapped(double first, double second) { return std::max(first, second) + 0.13 * std::min(first, second); }

double access_at(const Index& address, Sizes sizes) {
  return std::abs(step_along(kFeature, address, sizes)) < TiledMatmul::vector ? kAccess : kAccessByElements;
}

double epilogue_of_feature(const MatmulKernel& kernel, const Section& section, Sizes sizes) {
  std::vector<ScalarId> roots;
  for (const int store : section.stores) std::ranges::copy(inputs_of(kernel.stores[store]), std::back_inserter(roots));
  const std::vector<bool> needed = reachable_from(kernel, std::move(roots));
  const std::vector<bool> varies = varies_with_token(kernel);
  double instructions = 2;
  double accesses = 0;
  for (const int store : section.stores) accesses += access_at(kernel.stores[store].address, sizes);
  for (size_t id = 0; id < needed.size(); ++id) {
    const Scalar& scalar = kernel.scalars[id];
    if (!needed[id] || (!varies[id] && !has(kernel, ScalarKind::Total))) continue;
    instructions += scalar.kind == ScalarKind::Map ? cost_of(scalar.op) : scalar.kind == ScalarKind::Random ? 20 : 0.5;
    if (scalar.kind == ScalarKind::Load && uses(scalar.index, Role::Loop, kFeature) &&
        uses(scalar.index, Role::Outer, static_cast<int>(Outer::Token)))
      accesses += access_at(scalar.index, sizes);
  }
  return kInstruction * instructions + accesses;
}

}  // namespace

MatmulCosts::MatmulCosts(const MatmulKernel& kernel, const Target& target, Sizes sizes)
    : kernel_(kernel),
      multiprocessors_(target.multiprocessors),
      tokens_(typical(kernel.tokens, sizes)),
      batches_(typical(kernel.groups ? kernel.groups->count : kernel.batches, sizes)) {
  for (const Product& product : kernel.products) {
    const double bytes = typical(product.depth, sizes) * size_of(kernel.scalars[product.weight].dtype);
    stages_.push_back(std::ceil(bytes / Tiles::kRowBytes));
  }
  const double weights = kernel.groups ? std::min(batches_, tokens_) : batches_;
  for (const Section& section : kernel.sections) {
    features_.push_back(typical(section.features, sizes));
    epilogues_.push_back(epilogue_of_feature(kernel, section, sizes));
    for (const int product : section.products)
      reading_weights_ += weights * features_.back() * stages_[product] * Tiles::kRowBytes / kBytesInMicrosecond;
  }
}

double MatmulCosts::width_of(const Tiles& tiles, size_t section) const {
  return tiles.width / static_cast<double>(kernel_.sections[section].products.size());
}

double MatmulCosts::tiles_of(const Tiles& tiles, int sharers, size_t section) const {
  const double in_batch = std::ceil(tokens_ / (tiles.tokens * sharers)) * sharers;
  const double of_tokens = kernel_.groups ? std::min(in_batch + batches_ / 2, tokens_) : in_batch * batches_;
  return std::max(of_tokens * std::ceil(features_[section] / width_of(tiles, section)), 1.0);
}

double MatmulCosts::count_tiles(const Tiles& tiles, int sharers) const {
  double count = 0;
  for (size_t section = 0; section < features_.size(); ++section) count += tiles_of(tiles, sharers, section);
  return std::max(count, 1.0);
}

double MatmulCosts::average(const Tiles& tiles, const auto& of_section) const {
  double total = 0;
  for (size_t section = 0; section < features_.size(); ++section)
    total += tiles_of(tiles, 1, section) * of_section(section);
  return total / count_tiles(tiles);
}

double MatmulCosts::epilogue(const Tiles& tiles) const {
  const double height = std::min<double>(tiles.tokens, tokens_) / Tiles::kUsualTokens;
  return average(tiles, [&](size_t section) { return epilogues_[section] * width_of(tiles, section) * height; });
}

double MatmulCosts::products(const Tiles& tiles, int slices, double blocks, double busy) const {
  const double height = std::max(tiles.tokens, Tiles::kTokensInGroup) / double{Tiles::kUsualTokens};
  const bool splits_lines = tiles.width % 64 != 0 && tiles.width > 64;
  const double slowness = blocks * (tiles.stages < 4 ? kWithFewStages : 1) * (splits_lines ? kWithSplitLines : 1);
  const double shortest = std::max(kShortestStage, kLatency / (tiles.stages - 1));
  return average(tiles, [&](size_t section) {
    double time = 0;
    for (const std::vector<int>& pass : passes_of(kernel_, kernel_.sections[section], tiles)) {
      const double width = width_of(tiles, section) * static_cast<double>(pass.size());
      const double stage = overlapped(kMultiplying * width * height * (1 + kThrottling * busy),
                                      kLoading * (tiles.tokens + (tiles.keeps_weights ? 0 : width)));
      time += std::ceil(stages_[pass.front()] / slices) * std::max(shortest, stage * slowness);
    }
    return time;
  });
}

double MatmulCosts::of(const TiledMatmul& schedule) const {
  const double count = count_tiles(schedule, schedule.cluster);
  const double waves = std::ceil(count / multiprocessors_);
  const double slowness = schedule.tokens < Tiles::kUsualTokens ? kWithOneGroup : 1;
  const double multiplying = products(schedule, 1, 1, count / waves / multiprocessors_) * slowness + kBetweenTiles;
  const double finishing = epilogue(schedule);
  const double waiting = schedule.rounds > 1 ? std::max(finishing / 2 - kHiddenWait, 0.05) : 0;
  const double handing_over = schedule.sides > 1 ? kHandingOverAhead : kHandingOver;
  const double all = (waves - 1) * std::max(multiplying + waiting, finishing + handing_over) + multiplying;
  const double sharing = schedule.cluster > 1 ? kSharingCosts - kSharingSaves * all : 0;
  return kLaunch + overlapped(all + sharing, reading_weights_) + finishing;
}

double MatmulCosts::of(const SlicedMatmul& schedule) const {
  const double blocks = count_tiles(schedule) * schedule.slices;
  const double places = std::max(std::floor(multiprocessors_ * (schedule.slices > 2 ? kShareInLargeClusters : 1)), 1.0);
  const double waves = std::ceil(blocks / (places * schedule.resident_blocks));
  const double together = std::ceil(blocks / waves / places);
  const double multiplying = products(schedule, schedule.slices, together, std::min(blocks / waves / places, 1.0));
  const double depositing = kDeposit * std::min<double>(schedule.tokens, tokens_) * schedule.width * together;
  const double adding =
      schedule.slices > 1 ? kClusterBarriers + kSlice * schedule.slices * together + depositing : depositing / 2;
  return waves * (kLaunch + adding + epilogue(schedule) / schedule.slices) +
         overlapped(waves * multiplying, reading_weights_);
}

double MatmulCosts::of_library() const {
  const double usual_tiles = (kernel_.groups ? 1 : batches_) * tokens_ / Tiles::kUsualTokens;
  double stages = 0;
  for (size_t section = 0; section < features_.size(); ++section) {
    for (const int product : kernel_.sections[section].products)
      stages += stages_[product] * features_[section] * usual_tiles;
  }
  return kLibraryLaunch + std::max(kLibraryMultiplying * stages / multiprocessors_, reading_weights_);
}

}  // namespace cupola::cuda
