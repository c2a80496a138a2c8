#include <algorithm>
#include <bit>

#include "scheduler/cuda/loops.h"
#include "scheduler/cuda/register_budget.h"

namespace cupola::cuda {
namespace {

constexpr int kColumnThreads = 256;
constexpr int64_t kLongestSingleRun = 16;
constexpr int64_t kMostRuns = 32768;
constexpr int kFewestPartials = 16;  // Fewer would only make more classes of sizes.
// For all of a thread's accumulators, which are also laid out in shared memory one after another.
constexpr int kMostAccumulatorBytes = 128;
constexpr int kMostBytesUnderWay = 128;  // For each thread.

// It fixes the order of summation, so nothing but the number of terms may enter.
int64_t run_length(int64_t terms) {
  if (terms <= kLongestSingleRun) return kLongestSingleRun;
  if (terms <= 256) return power_of_two_above(ceil_div(terms, 16), 4, 16);
  // Long runs make few partial results, and many runs keep the GPU busy.
  if (terms <= 32 * kMostRuns) return power_of_two_above(ceil_div(terms, 1024), 8, 32);
  return power_of_two_above(ceil_div(terms, kMostRuns), 32, 1 << 30);
}

int vector_for(const LoopKernel& kernel, Sizes sizes) {
  int bytes = 0;
  const Stages stages = stages_of(kernel);
  for (const ScalarId fold : stages.passes.at(0).folds) bytes += accumulator_bytes(kernel, fold);
  int vector = std::min(vector_along_rows(kernel, sizes), kRowVector);
  while (vector > 1 && bytes * vector > kMostAccumulatorBytes) vector /= 2;
  const int64_t rows = kernel.rows.evaluate(sizes);
  return rows < 64 && rows % vector != 0 ? 1 : vector;
}

// How many columns a thread asks for before it uses the first.
int loads_at_once(const LoopKernel& kernel, int vector) {
  const int bytes = std::max(bytes_held(kernel, stages_of(kernel)) * vector, 1);
  const int most = kernel.scalars.size() < 96 ? 4 : 1;
  return std::clamp(static_cast<int>(std::bit_floor(static_cast<unsigned>(kMostBytesUnderWay / bytes))), 1, most);
}

}  // namespace

Runs cut_into_runs(int64_t terms, int depth) {
  const int64_t length = run_length(terms);
  if (terms <= length * depth) return {length};
  return {length, length * depth, power_of_two_above(ceil_div(terms, length * depth), kFewestPartials, 1 << 30)};
}

std::vector<LoopSchedule> column_schedules(const LoopKernel& kernel, Sizes sizes) {
  const int64_t terms = kernel.columns.evaluate(sizes);
  const int64_t runs = ceil_div(terms, run_length(terms));
  const int vector = vector_for(kernel, sizes);
  const int64_t vectors = ceil_div(kernel.rows.evaluate(sizes), vector);
  const auto with = [&](int most_across) {
    const int across = power_of_two_above(vectors, 1, most_across);
    // When the lanes are merged, each of a vector's results needs a thread.
    const int lanes = runs <= 1 ? 1 : power_of_two_above(runs, kRowVector, kColumnThreads / across);
    Columns schedule{.vector = vector, .depth = lanes, .runs = cut_into_runs(terms, lanes)};
    schedule.threads = power_of_two_above(vectors * lanes, 64, kColumnThreads);
    schedule.steps = static_cast<int>(std::min<int64_t>(schedule.runs.length, loads_at_once(kernel, vector)));
    if (schedule.steps > 1) schedule.resident_blocks = 2 * kColumnThreads / schedule.threads;
    return schedule;
  };
  // Adjacent threads read 256 or 128 bytes in a row.
  const Columns wide = with(16);
  const Columns deep = with(8);
  if (wide == deep) return {wide};
  return {wide, deep};
}

}  // namespace cupola::cuda
