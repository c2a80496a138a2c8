#include <algorithm>

#include "scheduler/cuda/loops.h"
#include "scheduler/cuda/register_budget.h"
#include "scheduler/cuda/staged_rows.h"

namespace cupola::cuda {
namespace {

constexpr int kMostHeldSteps = 8;
constexpr int kLargestCluster = 8;  // The most that every GPU with clusters allows.
constexpr int kLargestBlock = 1024;
constexpr int kSplitThreads = 256;
constexpr int kFewestFreeRegisters = 20;
constexpr int kFewestRegisters = 48;  // With fewer, blocks would exceed the 1,536 threads of some multiprocessors.
// For a row and its totals. A thread may have 255.
constexpr int kMostRegistersWithTotals = 160;
constexpr int64_t kFewestRowsWithTotals = 2048;

// Of what a thread of such a block may have, some is for addresses and the values in flight.
int register_budget(int threads) { return threads <= 256 ? 128 : threads <= 512 ? 64 : 40; }

int blocks_that_fit(int threads, int64_t held_registers) {
  const int64_t each = std::max<int64_t>(held_registers + kFewestFreeRegisters, kFewestRegisters);
  return static_cast<int>(kRegistersInMultiprocessor / (threads * each));
}

// The threads that go through a run of rows are few, so it may pay to ask for the next row early.
std::vector<LoopSchedule> schedules_with_totals(int64_t vectors, const LoopKernel& kernel, const Target& target,
                                                Sizes sizes) {
  const int lanes = lanes_for(kernel.columns.evaluate(sizes));
  RowsWithTotals schedule{{{lanes == kWarp ? 128 : lanes, lanes}, static_cast<int>(ceil_div(vectors, lanes))}};
  schedule.runs = cut_into_runs(kernel.rows.evaluate(sizes), schedule.threads / lanes);
  schedule.runs.partials = std::max(schedule.runs.partials, 4);
  if (target.architecture < 90) return {schedule};
  RowsWithTotals fetching = schedule;
  fetching.rows_ahead = 1;
  if (lanes == kWarp) return {fetching, schedule};
  return {schedule, fetching};
}

// Few long rows fill a multiprocessor, and while they are being reduced they load nothing.
int rows_ahead(const LoopKernel& kernel, const Target& target, int64_t vectors) {
  if (target.architecture < 90) return 0;
  const int64_t row_bytes = std::max(bytes_streamed(kernel), 1) * vectors * kRowVector;
  constexpr int64_t kBytesAhead = 4 << 20;
  if (row_bytes > kBytesAhead) return 0;
  // From 6 to 12 MiB, in few classes. Half or twice as far ahead gains half as much.
  return power_of_two_above(kBytesAhead / row_bytes, 1, 1 << 20) * 3 / 2;
}

std::vector<LoopSchedule> schedules_with(int lanes, int64_t vectors, const LoopKernel& kernel, const Target& target,
                                         Sizes sizes) {
  int64_t steps = std::max<int64_t>(ceil_div(vectors, lanes), 1);
  // Fewer classes for a length that changes from call to call.
  if (!kernel.columns.constant()) steps = power_of_two_above(steps, 1, 1 << 30);
  const int64_t held_registers = steps * kRowVector * bytes_held(kernel, stages_of(kernel)) / 4;

  const int ahead = lanes >= 256 ? rows_ahead(kernel, target, steps * lanes) : 0;
  std::vector<LoopSchedule> schedules;
  const auto persistent = [&](int threads) {
    const int cluster = std::max(lanes / threads, 1);
    if (steps > kMostHeldSteps || held_registers > register_budget(threads)) return;
    if (cluster > (target.architecture >= 90 ? kLargestCluster : 1)) return;
    PersistentRows schedule{{threads, lanes}, static_cast<int>(steps), cluster, ahead};
    // The compiler may have to spill to fit that many, so this is only for a schedule that the tuner times.
    const auto* first = schedules.empty() ? nullptr : std::get_if<PersistentRows>(schedules.data());
    if (cluster > 1 && first && first->cluster == 1)
      schedule.resident_blocks = blocks_that_fit(threads, held_registers);
    schedules.emplace_back(schedule);
  };
  const auto looped = [&] {
    if (lanes <= kLargestBlock) schedules.emplace_back(LoopedRows{{lanes <= kWarp ? 128 : lanes, lanes}, ahead});
  };
  const auto split = [&] {
    if (lanes > 512) schedules.emplace_back(SplitRows{{kSplitThreads, lanes}});
  };
  // Rows share a block only while they need no barrier.
  if (lanes <= kWarp) {
    for (const int threads : {128, 256}) persistent(threads);
    looped();
  } else if (kernel.rows.evaluate(sizes) < target.multiprocessors) {
    persistent(std::min(lanes, 256));
    if (lanes > 256) persistent(512);
    split();
    looped();
  } else if (lanes >= kLargestBlock && stages_of(kernel).passes.size() == 1) {
    // Nothing stays in registers, and small blocks load while others add.
    split();
    looped();
  } else {
    // A cluster waits for room on several multiprocessors at once, and its barriers are slow.
    if (lanes <= kLargestBlock) persistent(lanes);
    if (lanes > 256) persistent(256);
    if (lanes > 2048) persistent(512);
    looped();
    split();
  }
  return schedules;
}

// Its staged form goes before the first schedule, unless the rows are so long that their ragged ends hardly count.
void add_staged(std::vector<LoopSchedule>& schedules, const LoopKernel& kernel, Sizes sizes) {
  const auto* first = std::get_if<PersistentRows>(schedules.data());
  if (first == nullptr || kernel.columns.evaluate(sizes) % kRowVector == 0) return;
  PersistentRows staged = *first;
  staged.staged = true;
  staged.rows_ahead = 0;
  while (!can_stage(kernel, staged) && staged.threads > threads_of_span(staged)) staged.threads /= 2;
  if (can_stage(kernel, staged)) schedules.insert(schedules.begin() + (staged.lanes > 128 ? 1 : 0), staged);
}

// Keys that share a thread meet with no shuffle, but a few rows are done sooner by more threads.
std::vector<LoopSchedule> sorting_schedules(int64_t vectors, const LoopKernel& kernel, const Target& target,
                                            Sizes sizes) {
  const auto with = [&](int lanes) {
    int64_t steps = std::max<int64_t>(ceil_div(vectors, lanes), 1);
    if (!kernel.columns.constant()) steps = power_of_two_above(steps, 1, kMostHeldSteps);
    return PersistentRows{{lanes <= kWarp ? 128 : lanes, lanes}, static_cast<int>(steps)};
  };
  if (has(kernel, ScalarKind::Reduce)) return {with(lanes_for(kernel.columns.evaluate(sizes)))};
  const int most = power_of_two_above(vectors, 1, 512);
  const int fewest = power_of_two_above(ceil_div(vectors, 4), std::min(most, 8), 256);
  if (most == fewest) return {with(most)};
  if (kernel.rows.evaluate(sizes) * fewest < int64_t{256} * target.multiprocessors) return {with(most), with(fewest)};
  return {with(fewest), with(2 * fewest)};
}

}  // namespace

// The virtual lanes of a row, which with kRowVector fix its order of summation. Nothing but the length may enter.
// Several vectors for each lane spread the cost of merging lanes, and waste little on a row's ragged end.
int lanes_for(int64_t columns) {
  const int64_t vectors = ceil_div(columns, kRowVector);
  // Odd rows go through shared memory, where few lanes cost nothing. Each lane's last vector needs a mask.
  if (columns % kRowVector != 0 && vectors > 4 && vectors <= 640)
    return power_of_two_above(ceil_div(vectors, 5), 1, 256);
  if (vectors <= 24) return power_of_two_above(vectors, 1, 8);
  if (vectors <= 128) return power_of_two_above(ceil_div(vectors, 3), 16, kWarp);
  if (vectors <= 192) return 2 * kWarp;
  if (vectors <= 32768) return power_of_two_above(ceil_div(vectors, kMostHeldSteps), 256, 4096);
  return power_of_two_above(ceil_div(vectors, 16), 4096, 1 << 19);
}

bool carries_totals_well(const LoopKernel& kernel, Sizes hints) {
  if (!kernel.columns.constant() || kernel.rows.evaluate(hints) < kFewestRowsWithTotals) return false;
  const int64_t vectors = ceil_div(kernel.columns.evaluate(hints), kRowVector);
  const int lanes = lanes_for(kernel.columns.evaluate(hints));
  const Stages stages = stages_of(kernel);
  int64_t bytes = bytes_held(kernel, stages);
  for (const ScalarId total : stages.totals) bytes += accumulator_bytes(kernel, total);
  // Shorter rows would share a warp, whose shuffles need all its threads to have a row.
  return lanes >= kWarp && lanes <= 256 &&
         ceil_div(vectors, lanes) * kRowVector * bytes / 4 <= kMostRegistersWithTotals;
}

std::vector<LoopSchedule> row_schedules(const LoopKernel& kernel, const Target& target, Sizes sizes) {
  const int64_t vectors = ceil_div(kernel.columns.evaluate(sizes), kRowVector);
  if (has(kernel, ScalarKind::Sort)) return sorting_schedules(vectors, kernel, target, sizes);
  if (has(kernel, ScalarKind::Total)) return schedules_with_totals(vectors, kernel, target, sizes);
  std::vector<LoopSchedule> schedules;
  if (has(kernel, ScalarKind::Reduce)) {
    schedules = schedules_with(lanes_for(kernel.columns.evaluate(sizes)), vectors, kernel, target, sizes);
    add_staged(schedules, kernel, sizes);
    return schedules;
  }
  // With no order to keep, a lane takes several vectors, to spread the cost of the row's own values.
  const int lanes = power_of_two_above(ceil_div(vectors, 4), 2, 256);
  for (const int each : {lanes, 2 * lanes, lanes / 2}) {
    if (each <= 256) schedules.push_back(schedules_with(each, vectors, kernel, target, sizes)[0]);
  }
  return schedules;
}

}  // namespace cupola::cuda
