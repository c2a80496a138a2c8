#include "scheduler/cuda/batch_biases.h"

#include <algorithm>
#include <set>

namespace cupola::cuda {
namespace {

constexpr int64_t kMostKeptTiles = 32;  // Each has a bit in a word.
constexpr int64_t kMostSequences = 64;

// What a scalar is computed from.
enum Source : uint8_t { kQuery = 1, kKey = 2, kSequence = 4, kLookUp = 8, kSquareTensor = 16 };

std::vector<int> sources_of_scalars(const AttentionKernel& kernel) {
  std::vector<int> sources;
  for (const Scalar& scalar : kernel.scalars) {
    int own = 0;
    for (const ScalarId input : inputs_of(scalar)) own |= sources[input];
    if (uses(scalar.index, Role::Loop, kRow)) own |= kQuery;
    if (uses(scalar.index, Role::Loop, kColumn)) own |= kKey;
    if (scalar.kind == ScalarKind::Sum || uses(scalar.index, Role::Outer, static_cast<int>(Outer::Batch)))
      own |= kSequence;
    const bool is_square = (own & kQuery) != 0 && (own & kKey) != 0;
    if (scalar.kind == ScalarKind::Load && is_square) own |= is_direct_load(scalar) ? kSquareTensor : kLookUp;
    sources.push_back(own);
  }
  return sources;
}

// Leaving these in the slots lets both share one bias, in its narrowest type.
bool widens_or_masks(const AttentionKernel& kernel, const Scalar& scalar) {
  if (scalar.kind != ScalarKind::Map) return false;
  if (scalar.op == Op::Cast) return size_of(scalar.dtype) > size_of(kernel.scalars[scalar.operands[0]].dtype);
  return scalar.op == Op::Where || scalar.op == Op::Add;
}

std::vector<ScalarId> biases_of_batch(const AttentionKernel& kernel, const std::vector<int>& sources) {
  const auto looks_up = [&](ScalarId id) { return (sources[id] & kLookUp) != 0; };
  std::set<ScalarId> pending = {kernel.score, kernel.masked};
  std::vector<ScalarId> biases;
  while (!pending.empty()) {
    const ScalarId id = pending.extract(std::prev(pending.end())).value();
    if (!looks_up(id)) continue;
    const Scalar& scalar = kernel.scalars[id];
    const std::vector<ScalarId> inputs = inputs_of(scalar);
    const bool passes_one_on = widens_or_masks(kernel, scalar) && std::ranges::count_if(inputs, looks_up) == 1;
    if ((sources[id] & kSequence) != 0 || passes_one_on) {
      pending.insert(inputs.begin(), inputs.end());
    } else if (is_float(scalar.dtype)) {
      biases.push_back(id);
    }
  }
  return biases;
}

// Estimates a kernel's time in microseconds. The numbers are fitted to heads of 64 on an H200.
struct Estimate {
  int64_t batches;
  int64_t blocks_for_sequence;
  int64_t tiles;
  int multiprocessors;
  bool may_skip;     // Then blocks end at different times.
  bool has_indices;  // They are in memory, one for each score.

  double of(const TiledAttention& schedule) const {
    const auto ceiling = [](int64_t a, int64_t b) { return (a + b - 1) / b; };
    const int64_t load = ceiling(blocks_for_sequence * ceiling(batches, schedule.sequences), multiprocessors);
    const double waves = static_cast<double>(ceiling(load, schedule.resident_blocks)) + (may_skip ? 0.5 : 0);
    const auto resident = static_cast<double>(std::min<int64_t>(schedule.resident_blocks, load));
    const int64_t steps = tiles * schedule.sequences;
    const int64_t lasting = tiles <= schedule.kept_tiles ? tiles : std::max(schedule.kept_tiles - 1, 0);
    const int64_t look_ups = steps - lasting * (schedule.sequences - 1);
    const double look_up = !schedule.kept.empty() ? 0.1 + 0.55 * resident : (has_indices ? 1.0 : 0.36) * resident;
    return waves * (static_cast<double>(steps) * (0.8 + 0.33 * resident) + static_cast<double>(look_ups) * look_up);
  }
};

}  // namespace

void keep_batch_biases(TiledAttention& schedule, const AttentionKernel& kernel, const Target& target, Sizes sizes) {
  const std::vector<int> sources = sources_of_scalars(kernel);
  TiledAttention trial = schedule;
  trial.kept = biases_of_batch(kernel, sources);
  if (trial.kept.empty() || schedule.splits > 1) return;
  const Index tiles = ceil_div(kernel.streamed_lines(), schedule.streamed) * (kernel.is_by_keys() ? kernel.group : 1);
  const Estimate estimate{
      .batches = kernel.batches.evaluate(sizes),
      .blocks_for_sequence = (kernel.key_heads * ceil_div(kernel.held_lines(), schedule.rows)).evaluate(sizes),
      .tiles = tiles.evaluate(sizes),
      .multiprocessors = target.multiprocessors,
      .may_skip = tiles.evaluate(sizes) > 1 && !kernel.is_always(kernel.needed, true),
      .has_indices = std::ranges::any_of(trial.kept, [&](ScalarId id) { return (sources[id] & kSquareTensor) != 0; })};
  // A dynamic length takes all the room, so that it needs no new text as it grows.
  const int64_t most_tiles = std::min(tiles.constant().value_or(kMostKeptTiles), kMostKeptTiles);
  for (; trial.resident_blocks > 0; --trial.resident_blocks) {
    constexpr int kReserved = TiledAttention::kReservedBytes;
    const int room = (target.shared_bytes() + kReserved) / trial.resident_blocks - kReserved - trial.kept_at(kernel);
    trial.kept_tiles = static_cast<int>(std::min<int64_t>(room / trial.kept_tile_bytes(kernel), most_tiles));
    if (trial.kept_tiles < 1) continue;
    for (trial.sequences = 1; trial.sequences <= std::min(estimate.batches, kMostSequences); ++trial.sequences) {
      if (estimate.of(trial) < estimate.of(schedule)) schedule = trial;
    }
  }
}

}  // namespace cupola::cuda
