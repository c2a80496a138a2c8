// Reductions along rows. Vector v of a row goes to lane v % lanes, which adds its elements in order; then
// neighbouring lanes are merged, pair by pair. The families differ only in who plays the lanes and what is kept.
#include "kernels/cuda/families.h"
#include "scheduler/holding.h"

namespace cupola::cuda {
namespace {

constexpr int kWarp = 32;
constexpr int kFewRegisters = 48;  // Holding this many still leaves room for 1,024 threads or so.

class Row {
 public:
  // The block takes `lanes` threads to a row.
  Row(Writer& out, int lanes)
      : out_(out),
        kernel_(out.kernel()),
        schedule_(out.schedule()),
        vectors_(ceil_div(out.columns(), kRowVector)),
        place_(place_in_row(out, lanes, schedule_.threads)),
        per_row_(out, {place_.row, 0}),
        held_(schedule_.steps) {}

  const Index& row() const { return place_.row; }

  void start(const Pass& pass) {
    for (const ScalarId id : pass.row_values) per_row_.value(id);
    for (const ScalarId fold : pass.folds) {
      out_.line("auto fold{} = {}::start();", fold, accumulator_type(kernel_, fold, 1));
    }
  }

  // The lane's share of a pass, with the row in registers.
  void held_pass(const Pass& pass, const Holding& holding) {
    start(pass);
    const auto each_step = [&](const std::function<void(Body&)>& work) {
      out_.open("STEPS({})", schedule_.steps);
      out_.line("const idx at = step * {} + player;", schedule_.lanes);
      if (!(vectors_ == int64_t{schedule_.lanes} * schedule_.steps))
        out_.line("if (at >= {}) continue;", out_.text(vectors_));
      at_vector(work, out_.columns().range().low / kRowVector / schedule_.lanes);
      out_.close();
    };
    held_.sweep(out_, each_step, holding.early);
    held_.sweep(out_, each_step, holding.kept, [&](Body& body) { print_work(pass, body); });
  }

  // The same, reading the row.
  void looped_pass(const Pass& pass) {
    start(pass);
    out_.line("UNROLL({})", kernel_.scalars.size() < 40 ? 4 : 1);
    out_.open("for (idx at = player; at < {}; at += {})", out_.text(vectors_), schedule_.lanes);
    at_vector([&](Body& body) { print_work(pass, body); });
    out_.close();
  }

  // Leaves in each thread the merged accumulators of the `lanes` around it.
  void merge_lanes(const std::vector<ScalarId>& folds, int lanes) {
    const int cluster = schedule_.cluster;
    for (const ScalarId fold : folds) out_.line("fold{0} = fold_warp<{1}>(fold{0});", fold, std::min(lanes, kWarp));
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
    for (size_t i = 0; i < folds.size(); ++i) {
      out_.line("fold{} = fold_partials<{}>({});", folds[i], lanes / kWarp, partials[i]);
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

  Function finish() { return {out_.take_lines(), place_.blocks, schedule_.threads, schedule_.cluster}; }

 private:
  // `at` must have been declared. The compiler does not see by itself that the first steps have only full vectors.
  void at_vector(const std::function<void(Body&)>& work, int64_t full_steps = 0) {
    column_ = kRowVector * out_.variable("at", vectors_);
    count_ = count_within(out_, out_.columns(), column_, kRowVector);
    if (!count_.empty() && full_steps > 0) {
      out_.line("const int filled = step < {} ? {} : count;", full_steps, kRowVector);
      count_ = "filled";
    }
    Body body(out_, {place_.row, column_, Points::Along::Columns, kRowVector, count_}, &per_row_);
    work(body);
  }

  void print_work(const Pass& pass, Body& body) {
    for (const ScalarId fold : pass.folds) {
      const std::string operand = body.vector(kernel_.scalars[fold].operands[0]);
      out_.line("add_each(fold{}, {}, {}{});", fold, operand, out_.text(column_), count_.empty() ? "" : ", " + count_);
    }
    body.store(pass.stores);
  }

  Writer& out_;
  const Kernel& kernel_;
  const Schedule& schedule_;
  Index vectors_;
  RowPlace place_;
  Body per_row_;
  Held held_;
  Index column_;
  std::string count_;
  bool cluster_met_ = false;
};

// Loaded in their own pass, the shared values would wait for the reductions, and each for the last step's stores.
void load_shared_values_first(const Writer& out, const Stages& stages, std::vector<Holding>& holdings) {
  const std::vector<ScalarId> loads = shared_loads(out.kernel(), stages);
  int bytes = bytes_held(out.kernel(), stages);
  for (const ScalarId id : loads) bytes += size_of(out.kernel().scalars[id].dtype);
  if (bytes * out.schedule().steps * kRowVector / 4 > kFewRegisters) return;
  for (const ScalarId id : loads) {
    for (Holding& holding : holdings) {
      std::erase(holding.early, id);
      std::erase(holding.kept, id);
    }
    holdings.at(0).early.push_back(id);
  }
}

}  // namespace

Printed print_row(Writer& out) {
  const Schedule& schedule = out.schedule();
  const Stages stages = stages_of(out.kernel());
  std::vector<Holding> holdings = holdings_of(out.kernel(), stages);
  const bool persistent = schedule.family == Family::Persistent;
  if (persistent) load_shared_values_first(out, stages, holdings);
  if (persistent) out.line("// The reduction block is {} elements.", schedule.lanes * schedule.steps * kRowVector);
  // No block may write to another's shared memory before that one has started.
  if (schedule.cluster > 1) out.line("cluster_arrive();");
  Row row(out, schedule.lanes);
  for (size_t number = 0; number < stages.passes.size(); ++number) {
    const Pass& pass = stages.passes[number];
    if (persistent) {
      row.held_pass(pass, holdings[number]);
    } else {
      row.looped_pass(pass);
    }
    row.merge_lanes(pass.folds, schedule.lanes);
    row.publish(pass.folds);
  }
  row.store_row(stages.row_stores);
  return {{row.finish()}};
}

Printed print_split(Writer& out) {
  const Kernel& kernel = out.kernel();
  const Schedule& schedule = out.schedule();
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
      row.merge_lanes(folds, gathering);
      row.publish(folds);
    }
  };

  for (size_t number = 0; number < stages.passes.size(); ++number) {
    const Pass& pass = stages.passes[number];
    Row row(out, schedule.lanes);
    gather(row, number);
    row.looped_pass(pass);
    row.merge_lanes(pass.folds, schedule.threads);
    for (const ScalarId fold : pass.folds) {
      offsets[fold] = printed.workspace_bytes;
      printed.workspace_bytes = printed.workspace_bytes + out.rows() * sharing * accumulator_bytes(kernel, fold);
      out.line("if (thread_index() == 0) ({})[player / {}] = fold{};", partials(fold, row), schedule.threads, fold);
    }
    if (pass.folds.empty()) row.store_row(stages.row_stores);
    printed.functions.push_back(row.finish());
  }
  if (!stages.passes.back().folds.empty()) {
    Row row(out, schedule.threads);
    gather(row, stages.passes.size());
    row.store_row(stages.row_stores);
    printed.functions.push_back(row.finish());
  }
  return printed;
}

}  // namespace cupola::cuda
