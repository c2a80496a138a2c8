// The rules behind the schedules of attention kernels.
#include <bit>
#include <numeric>

#include "scheduler/cuda/batch_biases.h"
#include "scheduler/cuda/operands.h"

namespace cupola::cuda {
namespace {

constexpr int kRowsInWarp = TiledAttention::kRowsInWarp;
constexpr int kMostFewRows = 2 * kRowsInWarp;
constexpr int kRowsInWarpGroup = 4 * kRowsInWarp;
constexpr int kMostSplits = 64;
// One block reads this much in less time than a second launch takes.
constexpr int64_t kMostBytesUnsplit = 128 << 10;

constexpr int kNarrow = 64;
constexpr int kFewestLines = 16;

int bytes_in_copy(const AttentionKernel& kernel, ScalarId id, const Situation& situation) {
  constexpr int kSmallestCopy = 4;
  const Scalar& load = kernel.scalars[id];
  if (!is_direct_load(load) || !situation.aligned[load.buffer] || !moves_by_one(load.index, kColumn)) return 0;
  const Index line = with_variable(load.index, kColumn, 0);
  int64_t elements = std::gcd(line.offset(), kAlignment / size_of(load.dtype));
  for (Term term : line.terms()) {
    std::erase_if(term.factors, [](const AtomPtr& atom) { return !atom->uniform; });
    elements = std::gcd(elements, Index::of(term).evaluate(situation.sizes));
  }
  const int bytes = static_cast<int>(elements) * size_of(load.dtype);
  return bytes >= kSmallestCopy ? bytes : 0;
}

bool suits_map(const AttentionKernel& kernel, ScalarId id, const Situation& situation) {
  const std::optional<StridedLines> lines = strided_lines(kernel, id);
  const auto steps_on = [&](const Index& stride) { return stride.evaluate(situation.sizes) > 0; };
  return lines && bytes_in_copy(kernel, id, situation) == kAlignment && steps_on(lines->line_stride) &&
         std::ranges::all_of(lines->outer, steps_on, &StridedLines::Axis::stride);
}

bool streams_by_maps(const AttentionKernel& kernel, const Situation& situation) {
  const auto is_extent = [&](const Index& size) {
    const int64_t extent = size.evaluate(situation.sizes);
    return extent > 0 && extent <= INT32_MAX;
  };
  return std::ranges::all_of(std::array{kernel.batches, kernel.queries, kernel.keys}, is_extent) &&
         suits_map(kernel, kernel.is_by_keys() ? kernel.query : kernel.key, situation) &&
         (kernel.is_weighted() ||
          suits_map(kernel, kernel.is_by_keys() ? kernel.backward->output_gradient : kernel.value, situation));
}

int widest(const AttentionKernel& kernel) { return std::max(kernel.width, kernel.value_width); }

// The registers in which a thread adds up its results.
int sums_of(const AttentionKernel& kernel) {
  const auto of_width = [](int width) { return (width + kNarrow - 1) / kNarrow * kNarrow / 2; };
  if (!kernel.backward) return of_width(kernel.value_width);
  return (kernel.backward->own_stores.empty() ? 0 : of_width(kernel.width)) +
         (kernel.backward->value_stores.empty() ? 0 : of_width(kernel.value_width));
}

// Reading the keys and values is all the cost, so the warps share them out.
TiledAttention for_few_rows(const AttentionKernel& kernel, int64_t rows) {
  TiledAttention schedule{.rows = std::max<int>(static_cast<int>(std::bit_ceil<uint64_t>(rows)), kRowsInWarp),
                          .streamed = widest(kernel) <= kNarrow ? 128 : 64,
                          .stages = 3};
  schedule.key_warps = schedule.streamed / schedule.rows;
  return schedule;
}

// Under batch_invariant these serve any number of rows, so the keys of a tile follow from nothing but the widths.
TiledAttention for_many_rows(const AttentionKernel& kernel, int64_t rows, const Target& target) {
  const bool has_warp_groups = target.has_warp_groups && is_half(kernel.dtype());
  // Narrow heads spend most of their time in the softmax, which more and smaller blocks hide better.
  const bool is_small = widest(kernel) <= kNarrow || rows <= kRowsInWarpGroup;
  // Several blocks take turns on the tensor cores, where the warp groups of one would want them at the same time.
  if (has_warp_groups && widest(kernel) <= (kernel.backward ? 2 * kNarrow : kNarrow))
    return {.rows = kRowsInWarpGroup, .streamed = 64, .stages = 2, .by_warp_groups = true};
  // Any other backward pass has a multiprocessor to itself, and so room for a further stage.
  return {.rows = is_small ? kRowsInWarpGroup : 2 * kRowsInWarpGroup,
          .streamed = 64,
          .stages = is_small || kernel.backward ? 3 : 2,
          .by_warp_groups = has_warp_groups};
}

// Short tiles leave registers for the halves.
TiledAttention for_halved_floats(const AttentionKernel& kernel) {
  const bool is_alone = kernel.backward && widest(kernel) > kNarrow;
  return {.rows = (is_alone ? 2 : 1) * kRowsInWarpGroup, .streamed = 32, .stages = 2, .halves_floats = true};
}

TiledAttention tiles_for(const AttentionKernel& kernel, const Target& target, Sizes sizes) {
  const int64_t rows = kernel.held_lines().evaluate(sizes);
  if (kernel.settings.is_batch_invariant) return for_many_rows(kernel, rows, target);
  if (rows <= kMostFewRows && !kernel.backward && kernel.sides.empty()) return for_few_rows(kernel, rows);
  // For few queries the library adds in trees, which only fused multiply-adds come near.
  if (!is_half(kernel.dtype()) &&
      kernel.settings.queries_of_scores.value_or(kernel.queries).evaluate(sizes) > kMostFewRows)
    return for_halved_floats(kernel);
  return for_many_rows(kernel, rows, target);
}

void fit_shared_memory(TiledAttention& schedule, const AttentionKernel& kernel, const Target& target) {
  const auto fits = [&] { return schedule.shared_bytes(kernel) <= target.shared_bytes(); };
  // Waiting for the sides' lines waits for every stage.
  if (!fits() || !kernel.sides.empty()) schedule.stages = 2;
  if (!fits()) schedule.rows = std::min(schedule.rows, kRowsInWarpGroup);
  while (!fits() && schedule.streamed > kFewestLines) {
    schedule.streamed /= 2;
    schedule.key_warps = std::max(schedule.key_warps / 2, 1);
  }
  if (!fits()) schedule.rows /= 2;
  schedule.by_warp_groups &= schedule.rows >= kRowsInWarpGroup && schedule.streamed > kFewestLines;
}

int resident_blocks(const TiledAttention& schedule, const AttentionKernel& kernel, const Target& target) {
  const int beside_tiles = !is_half(kernel.dtype()) ? 96 : kernel.has_dropout() ? 64 : kernel.backward ? 40 : 32;
  const int scores = schedule.streamed / schedule.key_warps / (kernel.needs_score_gradients() ? 1 : 2);
  const int of_sides = static_cast<int>(kernel.sides.size()) * schedule.streamed / 2;
  const int registers = sums_of(kernel) + scores + of_sides + beside_tiles;
  constexpr int kReserved = TiledAttention::kReservedBytes;
  const int by_memory = (target.shared_bytes() + kReserved) / (schedule.shared_bytes(kernel) + kReserved);
  return std::clamp(std::min(by_memory, kRegistersInMultiprocessor / schedule.threads() / registers), 1,
                    schedule.by_warp_groups || schedule.halves_floats ? 4 : 2);
}

// If the sides' lines leave room for one block, four warps are too few to hide their latencies.
void share_sides_lines(TiledAttention& schedule, const AttentionKernel& kernel, const Target& target) {
  TiledAttention taller = schedule;
  taller.rows = 2 * kRowsInWarpGroup;
  if (!kernel.sides.empty() && resident_blocks(schedule, kernel, target) == 1 &&
      taller.shared_bytes(kernel) <= target.shared_bytes())
    schedule = taller;
}

// About a block for each multiprocessor. More would only lengthen the merge.
int splits_for(const TiledAttention& schedule, const AttentionKernel& kernel, const Target& target, Sizes sizes) {
  const int64_t tiles = ceil_div(kernel.keys, schedule.streamed).evaluate(sizes);
  if (kernel.backward || kernel.settings.is_batch_invariant ||
      tiles * schedule.stage_bytes(kernel) <= kMostBytesUnsplit)
    return 1;
  const int64_t blocks = (kernel.batches * kernel.key_heads * ceil_div(kernel.rows(), schedule.rows)).evaluate(sizes);
  const int64_t room = int64_t{target.multiprocessors} * 3 / 2 / std::max<int64_t>(blocks, 1);
  return static_cast<int>(std::bit_floor<uint64_t>(std::clamp<int64_t>(std::min(room, tiles / 2), 1, kMostSplits)));
}

}  // namespace

std::array<int, 2> TiledAttention::side_lines(const AttentionKernel& kernel, const AttentionKernel::Side& side) const {
  using Side = node::Attention::Side;
  const int queries = kernel.is_by_keys() ? streamed : rows;
  const int keys = kernel.is_by_keys() ? rows : streamed;
  return {side.kind == Side::ByKey ? keys : queries, side.kind == Side::Direct ? keys : queries + keys};
}

int TiledAttention::side_at(const AttentionKernel& kernel, int number) const {
  int bytes = tile_bytes(kernel, rows, kernel.width) +
              (kernel.needs_score_gradients() ? tile_bytes(kernel, rows, kernel.value_width) : 0);
  for (const AttentionKernel::Side& side : std::span(kernel.sides).first(number)) {
    for (const int lines : side_lines(kernel, side)) bytes += tile_bytes(kernel, lines, side.width);
  }
  return bytes;
}

int TiledAttention::stage_bytes(const AttentionKernel& kernel) const {
  return tile_bytes(kernel, streamed, kernel.width) + tile_bytes(kernel, streamed, kernel.value_width);
}

int TiledAttention::barriers_at(const AttentionKernel& kernel) const {
  const int statistics = kernel.is_by_keys() ? kStatistics * streamed * size_of(DType::F32) : 0;
  const int partials = kernel.backward ? 0 : key_warps * rows * partial_size(kernel) * size_of(DType::F32);
  return std::max(held_bytes(kernel) + stages * (stage_bytes(kernel) + statistics), partials);
}

int TiledAttention::kept_tile_bytes(const AttentionKernel& kernel) const {
  int bytes = 0;
  for (const ScalarId id : kept) bytes += rows * streamed * size_of(kernel.scalars[id].dtype);
  return bytes;
}

std::vector<AttentionSchedule> schedules_for(const AttentionKernel& kernel, const Target& target,
                                             const Situation& situation) {
  TiledAttention schedule = tiles_for(kernel, target, situation.sizes);
  fit_shared_memory(schedule, kernel, target);
  share_sides_lines(schedule, kernel, target);
  schedule.resident_blocks = resident_blocks(schedule, kernel, target);
  schedule.splits = splits_for(schedule, kernel, target, situation.sizes);
  keep_batch_biases(schedule, kernel, target, situation.sizes);
  std::vector<ScalarId> operands = {kernel.query, kernel.key, kernel.value,
                                    kernel.backward ? kernel.backward->output_gradient : kNoScalar};
  for (const AttentionKernel::Side& side : kernel.sides) operands.insert(operands.end(), {side.first, side.second});
  for (const ScalarId operand : operands)
    schedule.copies.push_back(operand == kNoScalar ? 0 : bytes_in_copy(kernel, operand, situation));
  schedule.by_maps = schedule.by_warp_groups && streams_by_maps(kernel, situation);
  return {schedule};
}

}  // namespace cupola::cuda
