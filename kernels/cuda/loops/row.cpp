// Reductions along rows. Vector v of a row goes to lane v % lanes, which adds its elements in order; then
// neighbouring lanes are merged, pair by pair. The families differ only in who plays the lanes and what is kept.
#include <algorithm>
#include <bit>
#include <limits>

#include "kernels/cuda/loops/partials.h"
#include "kernels/cuda/loops/staged_rows.h"
#include "kernels/cuda/print.h"
#include "scheduler/cuda/register_budget.h"

namespace cupola::cuda {
namespace {

constexpr int kFewRegisters = 48;      // Keeping this many still leaves room for 1,024 threads or so.
constexpr int kWorkingRegisters = 32;  // For addresses and the values in flight.
constexpr int kMostFetchedEarly = 16384;
constexpr int kMostReadByAll = 8;
constexpr int64_t kAllSteps = std::numeric_limits<int64_t>::max();

// The 16-bit value whose widened form a maximum or a minimum is taken of, if there is one.
ScalarId compared_half(const LoopKernel& kernel, ScalarId fold) {
  const Scalar& reduction = kernel.scalars[fold];
  const Scalar& operand = kernel.scalars[reduction.operands[0]];
  const bool compares = reduction.fold == Fold::Max || reduction.fold == Fold::Min || reduction.fold == Fold::ExpSum;
  const bool widens = operand.kind == ScalarKind::Map && operand.op == Op::Cast && operand.dtype == DType::F32;
  return compares && widens && is_half(kernel.scalars[operand.operands[0]].dtype) ? operand.operands[0] : kNoScalar;
}

bool is_position(const Scalar& fold) { return fold.fold == Fold::ArgMax || fold.fold == Fold::ArgMin; }

bool folds_f32(const LoopKernel& kernel, const Scalar& fold) {
  return kernel.scalars[fold.operands[0]].dtype == DType::F32;
}

// The function of folds.cuh that merges neighbouring threads: a row's own lanes, or else their partial results.
std::string_view merger_of(const LoopKernel& kernel, const Scalar& fold, bool of_lanes) {
  if (!folds_f32(kernel, fold)) return "fold_warp";
  if (fold.fold == Fold::Max) return "fold_peaks";
  if (is_position(fold)) return "fold_positions";
  return fold.fold == Fold::ExpSum && of_lanes ? "fold_exponentials" : "fold_warp";
}

// What follows a merge.
enum class Next : uint8_t { AllThreads, FirstThread };

class Row {
 public:
  // The block takes `lanes` threads to a row.
  Row(LoopWriter& out, const RowLanes& schedule, int lanes, int cluster = 1)
      : Row(out, schedule, place_in_row(out, lanes, schedule.threads), cluster) {}
  Row(LoopWriter& out, const RowLanes& schedule, RowPlace place, int cluster = 1)
      : out_(out),
        kernel_(out.kernel()),
        schedule_(schedule),
        cluster_(cluster),
        columns_(out.columns()),
        vectors_(ceil_div(columns_, kRowVector)),
        place_(std::move(place)),
        per_row_(out, {place_.row, 0}) {}

  const Index& row() const { return place_.row; }
  void go_through(const StagedRows& staged) { staged_ = &staged; }

  void start(const Pass& pass) {
    per_row_.values(pass.row_values);
    for (const ScalarId fold : pass.folds) {
      out_.line("auto fold{} = {}::start();", fold, accumulator_type(kernel_, fold, 1));
    }
  }

  // The lane's share of a pass, with the row in registers. `meanwhile` is printed while the loads are under way.
  void held_pass(const Pass& pass, Held& held, int steps, const LiveValues& values,
                 const std::function<void()>& meanwhile) {
    start(pass);
    columns_ = pass.kept > 0 ? pass.kept : out_.columns();
    vectors_ = ceil_div(columns_, kRowVector);
    if (pass.kept > 0) steps = static_cast<int>(ceil_div(*vectors_.constant(), schedule_.lanes));
    const int sorted_steps = static_cast<int>(std::bit_ceil<unsigned>(steps));
    for (const ScalarId sort : pass.sorts) {
      out_.line("{} keys{}[{}];", vector_type(kernel_.scalars[sort].dtype, kRowVector), sort, sorted_steps);
      out_.line("clear_keys(keys{});", sort);
    }
    const auto each_step = [&](const std::function<void(Body&)>& work) {
      out_.open("STEPS({})", steps);
      out_.line("const idx at = step * {} + player;", schedule_.lanes);
      if (!(vectors_ == int64_t{schedule_.lanes} * steps)) out_.line("if (at >= {}) continue;", out_.text(vectors_));
      at_vector(work, columns_.range().low / kRowVector / schedule_.lanes);
      out_.close();
    };
    held.sweep(out_, each_step, values.early);
    // The assembler would also put off the ragged step's load, and a cluster has few other threads to hide that.
    if (cluster_ > 1 && !values.early.empty() && !(vectors_ == int64_t{schedule_.lanes} * steps))
      out_.line("keep_order();");
    meanwhile();
    held.sweep(out_, each_step, values.kept, [&](Body& body) {
      print_work(pass, body);
      // The assembler would leave all the stores to the end, and memory would rest until then.
      if (steps > 1 && !pass.stores.empty() && staged_ == nullptr) out_.line("keep_order();");
    });
    for (const ScalarId sort : pass.sorts) {
      const int kept = kernel_.scalars[sort].number;
      const int vectors = kept > 0 ? static_cast<int>(std::bit_ceil<uint64_t>(ceil_div(kept, kRowVector)))
                                   : schedule_.lanes * sorted_steps;
      out_.line("sort_row<{}, {}>(keys{}, player, {});", schedule_.lanes, vectors, sort,
                schedule_.lanes > kWarp ? "exchange" : "nullptr");
      held.adopt(sort, fmt::format("keys{}", sort));
    }
  }

  // Memory would rest while the rows that fill a multiprocessor are being reduced. Each block asks for its share.
  void prefetch(int ahead) {
    if (ahead == 0) return;
    const int threads = std::min(schedule_.lanes, schedule_.threads);
    const Index share = ceil_div(vectors_, cluster_) * kRowVector;
    out_.open("if (player % {} == 0 && row + {} < {})", threads, ahead, out_.text(out_.rows()));
    const Index later = out_.define("later", out_.rows(), fmt::format("row + {}", ahead));
    prefetch_columns(out_, later, place_.player / threads * share, share);
    out_.close();
  }

  // Left to the end, a load that the row's own stores need would keep the block's registers for as long as it takes.
  // One whose address is loaded too must follow the row's loads, or they would wait for it.
  void load_for_stores(const Stages& stages, bool dependent) {
    std::vector<ScalarId> stored;
    stored.reserve(stages.row_stores.size());
    for (const int store : stages.row_stores) stored.push_back(kernel_.stores[store].value);
    const std::vector<bool> needed = reachable_from(kernel_, stored);
    std::vector<bool> waits = stages.per_column;
    for (ScalarId id = 0; id < std::ssize(kernel_.scalars); ++id) {
      const Scalar& scalar = kernel_.scalars[id];
      for (const ScalarId input : inputs_of(scalar)) waits[id] = waits[id] || waits[input];
      waits[id] = waits[id] || scalar.kind == ScalarKind::Reduce;
      const bool is_due = scalar.kind == ScalarKind::Load && (dependent || inputs_of(scalar).empty());
      if (needed[id] && !waits[id] && is_due) per_row_.value(id);
    }
  }

  // The same, reading the row.
  void looped_pass(const Pass& pass) {
    start(pass);
    const auto work = [&](Body& body) { print_work(pass, body); };
    const std::string unroll = fmt::format("UNROLL({})", kernel_.scalars.size() < 40 ? 4 : 1);
    if (out_.columns().known_multiple() % kRowVector == 0) {
      out_.line("{}", unroll);
      out_.open("for (idx at = player; at < {}; at += {})", out_.text(vectors_), schedule_.lanes);
      at_vector(work);
      return out_.close();
    }
    // A ragged end would put branches between the loads, so the warp that has it takes that turn apart.
    const std::string next = out_.fresh("next");
    out_.line("idx {} = player;", next);
    out_.line("{}", unroll);
    const int64_t together = std::min(schedule_.lanes, kWarp);
    out_.open("for (; {0} < {1}; {0} += {2})", next, out_.text(out_.columns() / (together * kRowVector) * together),
              schedule_.lanes);
    out_.line("const idx at = {};", next);
    at_vector(work, kAllSteps);
    out_.close();
    out_.open("if ({} < {})", next, out_.text(vectors_));
    out_.line("const idx at = {};", next);
    at_vector(work);
    out_.close();
  }

  // Leaves in each thread that goes on the merged accumulators of the `lanes` around it.
  void merge(const std::vector<ScalarId>& folds, int lanes, Next next, bool of_lanes = true) {
    const int cluster = cluster_;
    for (const ScalarId fold : folds) {
      out_.line("fold{0} = {1}<{2}>(fold{0});", fold, merger_of(kernel_, kernel_.scalars[fold], of_lanes),
                std::min(lanes, kWarp));
    }
    if (lanes <= kWarp || folds.empty()) return;
    if (cluster > 1 && !std::exchange(cluster_met_, true)) out_.line("cluster_wait();");
    std::vector<std::string> partials;
    for (const ScalarId fold : folds) {
      const std::string& name = partials.emplace_back(out_.fresh("partials"));
      out_.line("SHARED(decltype(fold{}), {}, {});", fold, name, lanes / kWarp);
      if (cluster > 1) {
        out_.line("post_to_cluster<{}>({} + player / 32, fold{});", cluster, name, fold);
      } else {
        out_.line("if (thread_index() % 32 == 0) {}[thread_index() / 32] = fold{};", name, fold);
      }
    }
    out_.line("{}", cluster > 1 ? "sync_cluster();" : "sync_block();");
    if (next == Next::FirstThread) out_.line("if ({} >= 32) return;", cluster > 1 ? "player" : "thread_index()");
    // A few are quicker to read than to shuffle.
    const int sharing = lanes / kWarp <= kMostReadByAll ? 1 : std::min(lanes / kWarp, kWarp);
    for (size_t i = 0; i < folds.size(); ++i) {
      out_.line("fold{0} = {1}<{2}>(share_of<{3}, {2}>({4}));", folds[i],
                merger_of(kernel_, kernel_.scalars[folds[i]], false), sharing, lanes / kWarp, partials[i]);
    }
  }

  void publish(const std::vector<ScalarId>& folds) {
    for (const ScalarId fold : folds) per_row_.bind(fold, {fmt::format("fold{}.result()", fold), 1});
  }

  void store_row(const std::vector<int>& stores) {
    if (stores.empty()) return;
    out_.open("if (player == 0)");
    Body(out_, {place_.row, 0}, &per_row_).store(stores);
    out_.close();
  }

  Function finish(std::string early_lines = {}) {
    return {out_.take_lines(), place_.blocks, schedule_.threads, cluster_, std::move(early_lines)};
  }

 private:
  // `at` must have been declared. The compiler does not see by itself that the first steps have only full vectors.
  void at_vector(const std::function<void(Body&)>& work, int64_t full_steps = 0) {
    Points points = vector_of_row(out_, place_.row, columns_, schedule_.lanes);
    if (full_steps == kAllSteps) {
      points.count.clear();
      points.all_full = "true";
    }
    if (!points.count.empty() && full_steps > 0) {
      out_.line("const int filled = step < {} ? {} : count;", full_steps, kRowVector);
      points.count = "filled";
    }
    if (full_steps > 0 && points.all_full != "true")
      points.all_full = fmt::format("step < {} || {}", full_steps, points.all_full);
    column_ = points.column;
    count_ = points.count;
    Body body(out_, points, &per_row_);
    if (staged_ != nullptr) staged_->bind_loads(body);
    work(body);
  }

  void print_work(const Pass& pass, Body& body) {
    for (const ScalarId fold : pass.folds) {
      const ScalarId half = compared_half(kernel_, fold);
      const std::string operand = body.vector(half != kNoScalar ? half : kernel_.scalars[fold].operands[0]);
      const bool finds = is_position(kernel_.scalars[fold]) && folds_f32(kernel_, kernel_.scalars[fold]);
      out_.line("{}(fold{}, {}, {}{});",
                half != kNoScalar ? "add_halves"
                : finds           ? "add_to_position"
                                  : "add_each",
                fold, operand, out_.text(column_), count_.empty() ? "" : ", " + count_);
    }
    for (const ScalarId sort : pass.sorts) {
      const std::string keys = body.vector(kernel_.scalars[sort].operands[0]);
      out_.line("keys{}[step] = {};", sort, count_.empty() ? keys : fmt::format("padded({}, {})", keys, count_));
    }
    for (const ScalarId total : pass.totals) {
      out_.line("fold{}[step].add({}, {{}});", total, body.vector(kernel_.scalars[total].operands[0]));
    }
    body.store(staged_ != nullptr ? staged_->store(body, pass.stores) : pass.stores);
  }

  LoopWriter& out_;
  const LoopKernel& kernel_;
  const RowLanes& schedule_;
  int cluster_;
  Index columns_;  // Of the current pass.
  Index vectors_;
  RowPlace place_;
  Body per_row_;
  Index column_;
  std::string count_;
  bool cluster_met_ = false;
  const StagedRows* staged_ = nullptr;
};

// Loaded in their own pass, the shared values would wait for the reductions, and each for the last step's stores.
void load_shared_values_first(const LoopWriter& out, const PersistentRows& schedule, const Stages& stages,
                              std::vector<LiveValues>& live) {
  const LoopKernel& kernel = out.kernel();
  std::vector<ScalarId> loads = loads_for_whole_vectors(kernel, stages);
  int in_step = bytes_held(kernel, stages) * kRowVector / 4 + static_cast<int>(loads.size());
  for (const ScalarId id : shared_loads(kernel, stages)) {
    if (std::ranges::count(loads, id) > 0) continue;
    loads.push_back(id);
    in_step += size_of(kernel.scalars[id].dtype) * kRowVector / 4;
  }
  const int available = kRegistersInMultiprocessor / (schedule.threads * std::max(schedule.resident_blocks, 1));
  if (in_step * schedule.steps > std::min(kFewRegisters, available - kWorkingRegisters)) return;
  for (const ScalarId id : loads) {
    for (LiveValues& values : live) {
      std::erase(values.early, id);
      std::erase(values.kept, id);
    }
    live.at(0).early.push_back(id);
  }
}

// Between two matmuls a norm's weight has left the cache, and a few rows would wait longer for it than for all else.
std::string fetch_shared_values(LoopWriter& out, const RowLanes& schedule, const Stages& stages) {
  if (!waits_for_predecessor(out.target()) || schedule.lanes <= kWarp) return "";
  for (const ScalarId id : shared_loads(out.kernel(), stages)) {
    const Scalar& load = out.kernel().scalars[id];
    const std::optional<int64_t> first = (load.index - out.kernel().column()).constant();
    if (!first) continue;
    const std::string pointer = out.pointer(load.buffer);
    out.line("if (block_index() + thread_index() == 0) prefetch({}, {}, {});", pointer, *first,
             out.text(min(out.columns(), kMostFetchedEarly)));
  }
  return out.take_lines();
}

// The warps of a row swap their keys through one array, which serves all the kernel's sorts.
void declare_exchange(LoopWriter& out, const PersistentRows& schedule) {
  int bytes = 0;
  for (const Scalar& scalar : out.kernel().scalars) {
    if (scalar.kind == ScalarKind::Sort) bytes = std::max(bytes, size_of(scalar.dtype));
  }
  if (bytes == 0 || schedule.lanes <= kWarp) return;
  out.line("SHARED(u64, exchange, {});",
           schedule.lanes * std::bit_ceil<unsigned>(schedule.steps) * kRowVector * bytes / 8);
}

void print_held_passes(LoopWriter& out, const PersistentRows& schedule, Row& row, const Stages& stages) {
  std::vector<LiveValues> live = live_values_of(out.kernel(), stages);
  if (stages.totals.empty() && !has(out.kernel(), ScalarKind::Sort))
    load_shared_values_first(out, schedule, stages, live);
  declare_exchange(out, schedule);
  out.line("// The reduction block is {} elements.", schedule.lanes * schedule.steps * kRowVector);
  // No block may write to another's shared memory before that one has started.
  if (schedule.cluster > 1) out.line("cluster_arrive();");
  row.load_for_stores(stages, /*dependent=*/false);
  Held held(schedule.steps, kRowVector);
  for (size_t number = 0; number < stages.passes.size(); ++number) {
    const Pass& pass = stages.passes[number];
    row.held_pass(pass, held, schedule.steps, live[number], [&] {
      if (number > 0) return;
      row.prefetch(schedule.rows_ahead);
      row.load_for_stores(stages, /*dependent=*/true);
    });
    const bool is_last = &pass == &stages.passes.back() && stages.totals.empty() && !schedule.staged;
    row.merge(pass.folds, schedule.lanes, is_last ? Next::FirstThread : Next::AllThreads);
    row.publish(pass.folds);
  }
  row.store_row(stages.row_stores);
}

}  // namespace

// The lanes take a run of rows in turn, so that their totals add up in the order of a column reduction.
Printed print(LoopWriter& out, const RowsWithTotals& schedule) {
  const Stages stages = stages_of(out.kernel());
  const int depth = schedule.threads / schedule.lanes;
  const Index chunks = max(ceil_div(out.rows(), schedule.runs.length * depth), 1);
  const Index chunk = out.define("chunk", chunks, "block_index()");
  const Index player = out.define("player", schedule.lanes, fmt::format("thread_index() % {}", schedule.lanes));
  for (const ScalarId total : stages.totals) {
    out.line("{} fold{}[{}] = {{}};", accumulator_type(out.kernel(), total, kRowVector), total, schedule.steps);
  }
  out.line("const idx first = (chunk * {} + thread_index() / {}) * {};", depth, schedule.lanes, schedule.runs.length);
  out.line("UNROLL(1)");
  out.open("for (idx row = first; row < least(first + {}, {}); ++row)", schedule.runs.length, out.text(out.rows()));
  Row row(out, schedule, {out.variable("row", out.rows()), player, chunks});
  print_held_passes(out, schedule, row, stages);
  if (schedule.lanes > kWarp) out.line("sync_block();");
  out.close();

  Sheet sheet(out, stages.totals, schedule.lanes, depth, kRowVector);
  const Partials partials(out, stages.totals, schedule.runs.partials, chunks, out.columns());
  const Index first = out.variable("step", schedule.steps) * schedule.lanes * kRowVector;
  out.open("STEPS({})", schedule.steps);
  for (const ScalarId total : stages.totals) {
    sheet.save(fmt::format("fold{}[step]", total), partials.pointer(total, chunk, first), out.columns() - first);
  }
  out.close();
  return partials.finish(row.finish(), stages.total_stores, Points::Along::Columns);
}

Printed print(LoopWriter& out, const PersistentRows& schedule) {
  const Stages stages = stages_of(out.kernel());
  std::string early_lines = fetch_shared_values(out, schedule, stages);
  Row row(out, schedule, schedule.lanes, schedule.cluster);
  std::optional<StagedRows> staged;
  if (schedule.staged) {
    row.go_through(staged.emplace(out, schedule, row.row()));
    staged->copy_in();
  }
  print_held_passes(out, schedule, row, stages);
  if (staged) staged->copy_out();
  return {.functions = {row.finish(std::move(early_lines))}, .resident_blocks = schedule.resident_blocks};
}

Printed print(LoopWriter& out, const LoopedRows& schedule) {
  const Stages stages = stages_of(out.kernel());
  std::string early_lines = fetch_shared_values(out, schedule, stages);
  Row row(out, schedule, schedule.lanes);
  row.prefetch(schedule.rows_ahead);
  for (const Pass& pass : stages.passes) {
    row.looped_pass(pass);
    row.merge(pass.folds, schedule.lanes, &pass == &stages.passes.back() ? Next::FirstThread : Next::AllThreads);
    row.publish(pass.folds);
  }
  row.store_row(stages.row_stores);
  return {{row.finish(std::move(early_lines))}};
}

Printed print(LoopWriter& out, const SplitRows& schedule) {
  const LoopKernel& kernel = out.kernel();
  const Stages stages = stages_of(kernel);
  const int sharing = schedule.lanes / schedule.threads;
  Printed printed;
  std::map<ScalarId, Index> offsets;
  const auto partials = [&](ScalarId fold, const Row& row) {
    const std::string offset = out.text(offsets.at(fold));
    return fmt::format("scratch<{}>({} + {}) + {}", accumulator_type(kernel, fold, 1), out.workspace(), offset,
                       out.text(row.row() * sharing));
  };
  // Each launch starts by merging, in every block, what the blocks of the earlier launches left.
  const auto gather = [&](Row& row, size_t passes) {
    for (size_t number = 0; number < passes; ++number) {
      const std::vector<ScalarId>& folds = stages.passes[number].folds;
      const int gathering = sharing <= kWarp ? sharing : schedule.threads;
      for (const ScalarId fold : folds) {
        out.line("auto fold{} = share_of<{}, {}>({});", fold, sharing, gathering, partials(fold, row));
      }
      row.merge(folds, gathering, Next::AllThreads, /*of_lanes=*/false);
      row.publish(folds);
    }
  };

  for (size_t number = 0; number < stages.passes.size(); ++number) {
    const Pass& pass = stages.passes[number];
    Row row(out, schedule, schedule.lanes);
    gather(row, number);
    row.looped_pass(pass);
    row.merge(pass.folds, schedule.threads, Next::FirstThread);
    for (const ScalarId fold : pass.folds) {
      offsets[fold] = printed.workspace_bytes;
      printed.workspace_bytes = printed.workspace_bytes + out.rows() * sharing * accumulator_bytes(kernel, fold);
      out.line("if (thread_index() == 0) ({})[player / {}] = fold{};", partials(fold, row), schedule.threads, fold);
    }
    if (pass.folds.empty()) row.store_row(stages.row_stores);
    printed.functions.push_back(row.finish());
  }
  if (!stages.passes.back().folds.empty()) {
    Row row(out, schedule, schedule.threads);
    gather(row, stages.passes.size());
    row.store_row(stages.row_stores);
    printed.functions.push_back(row.finish());
  }
  return printed;
}

}  // namespace cupola::cuda
