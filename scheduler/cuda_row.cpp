#include <algorithm>

#include "scheduler/cuda_schedule.h"
#include "scheduler/holding.h"

namespace cupola {
namespace {

constexpr int kWarp = 32;
constexpr int kMostHeldSteps = 8;
constexpr int kLargestCluster = 8;  // The most that every GPU with clusters allows.
constexpr int kLargestBlock = 512;
constexpr int kSplitThreads = 256;
// For a row and its totals. A thread may have 255.
constexpr int kMostRegistersWithTotals = 160;
constexpr int64_t kFewestRowsWithTotals = 2048;

// The virtual lanes of a row, which with kRowVector fix its order of summation. Nothing but the length may enter.
// Short rows spread thin so that a warp's loads are neighbours; long ones give a lane more, to fold fewer lanes.
int lanes_for(int64_t vectors) {
  if (knob("X_LANES", 0)) return knob("X_LANES", 0);
  if (vectors <= 16) return power_of_two_above(vectors, 1, 16);
  if (vectors <= 64) return power_of_two_above(ceil_div(vectors, 2), 16, kWarp);
  if (vectors <= 1024) return power_of_two_above(ceil_div(vectors, 4), kWarp, 128);
  if (vectors <= 32768) return power_of_two_above(ceil_div(vectors, kMostHeldSteps), 256, 4096);
  return power_of_two_above(ceil_div(vectors, 16), 4096, 1 << 19);
}

// Half of what a thread of such a block may have: the rest is for addresses and the values in flight.
int registers_for_holding(int threads) { return std::min(65536 / threads, 256) / 2; }

bool has(const Kernel& kernel, ScalarKind kind) { return std::ranges::count(kernel.scalars, kind, &Scalar::kind) > 0; }

// The threads that go through a run of rows are few, so each asks for its next row.
std::vector<Schedule> schedules_with_totals(int64_t vectors, const Kernel& kernel, const Target& target, Sizes sizes) {
  const int lanes = lanes_for(vectors);
  Schedule schedule{Family::Persistent, kRowVector, static_cast<int>(ceil_div(vectors, lanes)), std::max(lanes, lanes <= kWarp ? knob("X_TT", 128) : 0), lanes};
  cut_into_runs(schedule, kernel.rows.evaluate(sizes), schedule.threads / lanes);
  schedule.partials = std::max(schedule.partials, 4);
  schedule.ahead = target.architecture >= 90 ? knob("X_TAHEAD", 1) : 0;
  return {schedule};
}

std::vector<Schedule> schedules_with(int lanes, int64_t vectors, const Kernel& kernel, const Target& target) {
  int64_t steps = std::max<int64_t>(ceil_div(vectors, lanes), 1);
  // Fewer classes for a length that changes from call to call.
  if (!kernel.columns.constant()) steps = power_of_two_above(steps, 1, 1 << 30);
  const int64_t held_registers = steps * kRowVector * bytes_held(kernel, stages_of(kernel)) / 4;

  std::vector<Schedule> schedules;
  const auto persistent = [&](int threads) {
    const int cluster = std::max(lanes / threads, 1);
    if (steps > knob("X_STEPS", kMostHeldSteps) || held_registers > registers_for_holding(threads)) return;
    if (cluster > (target.architecture >= 90 ? kLargestCluster : 1)) return;
    schedules.push_back({Family::Persistent, kRowVector, static_cast<int>(steps), threads, lanes, cluster});
    if (target.architecture >= 90 && knob("X_AHEAD", 0)) {
      schedules.back().ahead = std::max<int64_t>(1, knob("X_AHEAD", 0) * (int64_t{1} << 20) / (vectors * 16));
    }
  };
  // Rows share a block only while they need no barrier.
  if (lanes <= kWarp) {
    for (const int threads : {128, 256}) persistent(threads);
  } else {
    persistent(std::min(lanes, 256));
    if (lanes > 256) persistent(kLargestBlock);
    if (lanes > 256 && knob("X_PICK", -1) >= 0) persistent(128);
  }
  if (knob("X_PICK", -1) >= 0) return {schedules.at(knob("X_PICK", 0))};
  if (lanes > kLargestBlock) {
    schedules.push_back({Family::Split, kRowVector, 1, kSplitThreads, lanes});
  } else {
    schedules.push_back({Family::Looped, kRowVector, 1, lanes <= kWarp ? 128 : lanes, lanes});
  }
  return schedules;
}

}  // namespace

bool carries_totals_well(const Kernel& kernel, Sizes hints) {
  if (!knob("X_TOTALS", 1)) return false;
  if (!kernel.columns.constant() || kernel.rows.evaluate(hints) < kFewestRowsWithTotals) return false;
  const int64_t vectors = ceil_div(kernel.columns.evaluate(hints), kRowVector);
  const int lanes = lanes_for(vectors);
  const Stages stages = stages_of(kernel);
  int64_t bytes = bytes_held(kernel, stages);
  for (const ScalarId total : stages.totals) bytes += accumulator_bytes(kernel, total);
  // Shorter rows would share a warp, whose shuffles need all its threads to have a row.
  return lanes >= kWarp && lanes <= 256 && ceil_div(vectors, lanes) * kRowVector * bytes / 4 <= kMostRegistersWithTotals;
}

std::vector<Schedule> cuda_row_schedules(const Kernel& kernel, const Target& target, Sizes sizes) {
  const int64_t vectors = ceil_div(kernel.columns.evaluate(sizes), kRowVector);
  if (has(kernel, ScalarKind::Total)) return schedules_with_totals(vectors, kernel, target, sizes);
  if (has(kernel, ScalarKind::Reduce)) return schedules_with(lanes_for(vectors), vectors, kernel, target);
  // With no order to keep, a lane takes several vectors, to spread the cost of the row's own values.
  const int lanes = power_of_two_above(ceil_div(vectors, 4), 2, 256);
  std::vector<Schedule> schedules;
  for (const int each : {lanes, std::min(2 * lanes, 256), lanes / 2})
    schedules.push_back(schedules_with(each, vectors, kernel, target)[0]);
  return schedules;
}

}  // namespace cupola
