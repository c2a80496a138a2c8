#include "kernels/cuda/matmul/norm_prologue.h"

#include "scheduler/cuda/loops.h"
#include "scheduler/cuda/register_budget.h"

namespace cupola::cuda {
namespace {

// With positions in the kernel's own stores.
Stages stages_of_prologue(const MatmulKernel& kernel) {
  KernelBody prologue = kernel;
  prologue.stores.clear();
  for (const int store : kernel.prologue_stores) prologue.stores.push_back(kernel.stores[store]);
  Stages stages = stages_of(prologue);
  for (int& store : stages.row_stores) store = kernel.prologue_stores[store];
  for (Pass& pass : stages.passes) {
    for (int& store : pass.stores) store = kernel.prologue_stores[store];
  }
  return stages;
}

}  // namespace

NormPrologue::NormPrologue(Writer& out, const MatmulKernel& kernel, const StreamingMatmul& schedule)
    : out_(out),
      kernel_(kernel),
      tokens_(schedule.tokens),
      threads_(schedule.threads()),
      depth_(kernel.products.front().depth),
      stages_(stages_of_prologue(kernel)) {}

void NormPrologue::prefetch_weights() {
  if (stages_.passes.empty()) return;
  const std::vector<bool> needed = reachable_from(kernel_, {kernel_.products.front().activation});
  for (ScalarId id = 0; id < std::ssize(needed); ++id) {
    const Scalar& load = kernel_.scalars[id];
    const auto first = (load.index - Index::variable(Role::Loop, kDepth, depth_)).constant();
    if (!needed[id] || !is_direct_load(load) || !first) continue;
    out_.line("if (block_index() + thread_index() == 0) prefetch({}, {}, {});", out_.pointer(load.buffer), *first,
              out_.text(depth_));
  }
}

void NormPrologue::declare() {
  for (const Pass& pass : stages_.passes) {
    for (const ScalarId fold : pass.folds) {
      out_.line("SHARED({}, statistic{}, {});", name_of(kernel_.scalars[fold].dtype), fold, tokens_);
      if (players() > kWarp)
        out_.line("SHARED(u64, partials{}, {});", fold,
                  ceil_div(int64_t{tokens_} * players() / kWarp * accumulator_bytes(kernel_, fold), 8));
    }
  }
}

void NormPrologue::print() {
  if (stages_.passes.empty()) return;
  const std::string stores = fmt::format("tile + slice == 0 && thread_index() < {}", players());
  out_.line("UNROLL(1)");
  out_.open("for (int own = 0; own < tokens; ++own)");
  out_.line("const idx token = first_token + own;");
  Body per_token(out_, {});
  for (const Pass& pass : stages_.passes) print_pass(pass, per_token, stores);
  if (!stages_.row_stores.empty()) {
    out_.open("if ({} && thread_index() == 0)", stores);
    Body(out_, {}, &per_token).store(stages_.row_stores);
    out_.close();
  }
  out_.close();
  out_.line("sync_block();");
}

int NormPrologue::players() const { return std::min(lanes_for(depth_.constant().value()), threads_); }

// A thread may play several neighbouring lanes of the row.
void NormPrologue::print_pass(const Pass& pass, Body& per_token, const std::string& stores) {
  const int64_t vectors = ceil_div(depth_.constant().value(), kRowVector);
  const int lanes = lanes_for(depth_.constant().value());
  const int each = lanes / players();
  const int warps = std::max(players() / kWarp, 1);
  per_token.values(pass.row_values);
  for (const ScalarId fold : pass.folds) {
    out_.line("{} lanes{}[{}];", accumulator_type(kernel_, fold, 1), fold, each);
    out_.line("STEPS({0}) lanes{1}[step] = {2}::start();", each, fold, accumulator_type(kernel_, fold, 1));
  }
  out_.line("UNROLL(2)");
  out_.open("for (idx turn = 0; {}turn < {}; turn += {}) STEPS({})", pass.folds.empty() ? stores + " && " : "", vectors,
            lanes, each);
  const Index column =
      kRowVector *
      out_.define("at", vectors, fmt::format("turn + thread_index() % {} * {} + step", lanes / each, each));
  if (vectors % lanes != 0) out_.line("if (at >= {}) continue;", vectors);
  const std::string count = count_within(out_, depth_, column, kRowVector);
  Body body(out_, {0, column, Points::Along::Columns, kRowVector, count}, &per_token);
  for (const ScalarId fold : pass.folds) {
    const std::string operand = body.vector(kernel_.scalars[fold].operands[0]);
    out_.line("add_each(lanes{}[step], {}, {}{});", fold, operand, out_.text(column), count.empty() ? "" : ", count");
  }
  if (!pass.stores.empty()) {
    out_.open("if ({})", stores);
    Body(out_, body.points(), &body).store(pass.stores);
    out_.close();
  }
  out_.close();
  for (const ScalarId fold : pass.folds) {
    out_.line("auto fold{0} = fold_warp<{1}>(fold_run<{2}>(lanes{0}));", fold, std::min(players(), kWarp), each);
    if (warps == 1) continue;
    out_.line("const auto of_warps{0} = scratch<decltype(fold{0})>(partials{0}) + own * {1};", fold, warps);
    out_.line("if (thread_index() % {1} == 0 && thread_index() < {2}) of_warps{0}[thread_index() / {1}] = fold{0};",
              fold, kWarp, players());
  }
  if (warps > 1 && !pass.folds.empty()) out_.line("sync_block();");
  for (const ScalarId fold : pass.folds) {
    if (warps > 1) out_.line("fold{0} = fold_run<{1}>(of_warps{0});", fold, warps);
    out_.line("if (thread_index() == 0) statistic{0}[own] = get(fold{0}.result(), 0);", fold);
    per_token.bind(fold, {fmt::format("fold{}.result()", fold), 1});
  }
}

void NormPrologue::bind(Body& body) const {
  for (const Pass& pass : stages_.passes) {
    for (const ScalarId fold : pass.folds)
      body.bind(fold, {fmt::format("literal(statistic{}[token - first_token])", fold), 1});
  }
}

}  // namespace cupola::cuda
