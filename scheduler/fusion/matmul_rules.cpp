#include "scheduler/fusion/matmul_rules.h"

#include "scheduler/cuda/loops.h"
#include "scheduler/cuda/matmul_costs.h"
#include "scheduler/cuda/matmuls.h"
#include "scheduler/fusion/merge.h"
#include "scheduler/packing.h"
#include "scheduler/tuning/traffic.h"

namespace cupola {
namespace {

// Beyond these, registers spill and the compiler's time grows faster than the kernel.
constexpr size_t kMostScalarsInMatmul = 600;
constexpr size_t kMostBuffersInMatmul = 32;
constexpr size_t kMostSections = 4;
constexpr size_t kMostProductsInSection = 2;
// Every block computes the prologue, a warp to a token, before it multiplies anything.
constexpr size_t kMostScalarsInPrologue = 80;
constexpr int64_t kLongestPrologue = 16384;

// What is computed before the epilogue starts.
std::vector<bool> before_epilogue(const MatmulKernel& kernel) {
  std::vector<ScalarId> roots;
  for (const Product& product : kernel.products)
    roots.insert(roots.end(), {product.activation, product.weight, product.result});
  for (const int store : kernel.prologue_stores)
    std::ranges::copy(inputs_of(kernel.stores[store]), std::back_inserter(roots));
  if (kernel.groups) roots.push_back(kernel.groups->end);
  return reachable_from(kernel, std::move(roots));
}

std::string_view reads_no_result(const MatmulKernel& kernel, const std::vector<NodeId>& owner) {
  const std::vector<bool> early = before_epilogue(kernel);
  for (const Store& store : kernel.stores) {
    const NodeId memory = owner[kernel.buffers[store.buffer].slot];
    for (ScalarId id = 0; id < std::ssize(kernel.scalars); ++id) {
      const Scalar& load = kernel.scalars[id];
      if (load.kind != ScalarKind::Load || owner[kernel.buffers[load.buffer].slot] != memory) continue;
      if (!store.in_place) return "one reads the other's result at a different element";
      if (early[id] || load.buffer != store.buffer || !(load.index == store.address)) {
        return "an input would be overwritten while its old value is still needed";
      }
    }
  }
  return "";
}

std::string_view keeps_its_stages_apart(const MatmulKernel& kernel) {
  const std::vector<bool> early = before_epilogue(kernel);
  std::vector<ScalarId> roots;
  for (const Product& product : kernel.products) roots.insert(roots.end(), {product.weight, product.result});
  for (const Section& section : kernel.sections) {
    for (const int store : section.stores)
      std::ranges::copy(inputs_of(kernel.stores[store]), std::back_inserter(roots));
  }
  const std::vector<bool> outside_activation = reachable_from(kernel, std::move(roots));
  for (size_t id = 0; id < early.size(); ++id) {
    const ScalarKind kind = kernel.scalars[id].kind;
    if (kind == ScalarKind::Product && early[id]) return "one product is added to the other before that is rounded";
    if (kind == ScalarKind::Total && std::ranges::any_of(kernel.stores, [&](const Store& store) {
          return uses(store.address, Role::Outer, static_cast<int>(Outer::Token)) &&
                 reachable_from(kernel, inputs_of(store))[id];
        })) {
      return "a token needs the sum over all tokens";
    }
    if (kind == ScalarKind::Reduce && outside_activation[id]) return "the epilogue needs what the prologue computes";
  }
  return "";
}

std::string_view fits(const MatmulKernel& kernel, const Target& target, Sizes hints) {
  const auto is_crowded = [](const Section& section) { return section.products.size() > kMostProductsInSection; };
  if (kernel.scalars.size() > kMostScalarsInMatmul || kernel.buffers.size() > kMostBuffersInMatmul ||
      kernel.sections.size() > kMostSections || std::ranges::any_of(kernel.sections, is_crowded)) {
    return "the kernel would be too large";
  }
  const bool is_simple =
      kernel.products.size() == 1 && kernel.sections[0].group == 1 && !has(kernel, ScalarKind::Reduce);
  if (!target.is_cuda || cuda::multiplies_as_floats(kernel, target)) {
    if (!is_simple || has(kernel, ScalarKind::Total))
      return "on the CPU and in fp32, a matmul takes only an epilogue that reads each result once";
    const auto collides = [](const Store& store) { return store.update != Update::Distinct; };
    const bool would_be_serial =
        !target.is_cuda && kernel.tokens_are == TokenCount::Many && std::ranges::any_of(kernel.stores, collides);
    return would_be_serial ? "a scatter on the CPU would keep the whole matmul on one thread" : "";
  }
  if (has(kernel, ScalarKind::Total) && kernel.sections.size() > 1)
    return "a sum over the tokens needs a kernel's only section";
  const Situation aligned{hints, std::vector<bool>(kernel.buffers.size(), true)};
  if (kernel.tokens_are == TokenCount::Many && cuda::rated_tiles(kernel, target, aligned).empty()) {
    return "no tile holds all that the epilogue reads together";
  }
  // Such a weight is read in another order, which the norm would take too.
  if (has(kernel, ScalarKind::Reduce) && repeats_in_parts(kernel, kernel.products[0], 2, hints)) {
    return "the halves of the weight's rows share their bytes";
  }
  if (has(kernel, ScalarKind::Reduce) && target.has_warp_groups &&
      kernel.scalars[kernel.products[0].weight].kind == ScalarKind::Load &&
      packing_of(kernel, kernel.products[0], hints).across) {
    return "a weight in this layout is read faster by tensor maps, which cannot compute the tokens";
  }
  const auto form_of = [&](const Product& product) {
    const bool streams = kernel.tokens_are != TokenCount::Many;
    return std::tuple(kernel.scalars[product.weight].dtype, kernel.scalars[product.result].dtype,
                      streams ? packing_of(kernel, product, hints) : Packing());
  };
  const auto is_like_first = [&](const Product& product) { return form_of(product) == form_of(kernel.products[0]); };
  return std::ranges::all_of(kernel.products, is_like_first) ? "" : "their weights are stored in different ways";
}

// The estimates' constants, fitted on an H200.
constexpr double kLaunchMicroseconds = 2;
constexpr double kBytesInMicrosecond = 3.8e6;

double memory_microseconds(const Kernel& kernel, const MatmulContext& context) {
  return kLaunchMicroseconds +
         static_cast<double>(bytes_moved(context.graph, kernel, context.graph.hints)) / kBytesInMicrosecond;
}

// Nothing if an operand would have to go through registers.
std::optional<double> own_microseconds(const MatmulKernel& kernel, const MatmulContext& context) {
  const Target target = context.target_at(kernel.place);
  const Situation aligned{context.graph.hints, std::vector<bool>(kernel.buffers.size(), true)};
  const auto [microseconds, schedule] = cuda::rated_tiles(kernel, target, aligned).at(0);
  const cuda::Tiles& tiles = cuda::tiles_of(schedule);
  const auto is_slow = [](const cuda::Route& route) { return route.loader == cuda::Route::Loader::Computed; };
  if (std::ranges::any_of(tiles.activations, is_slow) || std::ranges::any_of(tiles.weights, is_slow))
    return std::nullopt;
  return std::max(microseconds, 1.2 * memory_microseconds(kernel, context));
}

double microseconds_alone(const Kernel& kernel, const MatmulContext& context) {
  const double memory = memory_microseconds(kernel, context);
  const auto* matmul = std::get_if<MatmulKernel>(&kernel);
  if (!matmul) return memory;
  const bool is_plain = matmul->stores.size() == 1 && matmul->products.size() == 1;
  if (!is_plain) return own_microseconds(*matmul, context).value_or(memory);
  return std::max(cuda::MatmulCosts(*matmul, context.target_at(matmul->place), context.graph.hints).of_library(),
                  memory);
}

}  // namespace

std::string_view broken_rule(const MatmulKernel& kernel, const MatmulContext& context) {
  std::string_view verdict = reads_no_result(kernel, context.owner);
  if (verdict.empty()) verdict = keeps_its_stages_apart(kernel);
  if (verdict.empty()) verdict = fits(kernel, context.target_at(kernel.place), context.graph.hints);
  return verdict;
}

std::string_view waste_of(const MatmulKernel& kernel, const Kernel& first, const Kernel& second,
                          const MatmulContext& context) {
  if (!kernel.has_library_form) return "";
  // What the reader has loaded from the matmul is mostly not stored in the end.
  const auto is_kept = [&](const Store& store) {
    const std::vector<Buffer>& read = body_of(second).buffers;
    const auto found = std::ranges::find(read, kernel.buffers[store.buffer].slot, &Buffer::slot);
    return found == read.end() || found->written;
  };
  const std::optional<double> together = own_microseconds(without_unread_stores(kernel, is_kept), context);
  if (!together) return "an operand's rows are not aligned, which the library copes with better";
  // Between two matmuls, the GPU also drains and fills again.
  const bool are_siblings = std::holds_alternative<MatmulKernel>(first) && std::holds_alternative<MatmulKernel>(second);
  const double apart = microseconds_alone(first, context) + microseconds_alone(second, context);
  return *together < apart + (are_siblings ? kLaunchMicroseconds : 0)
             ? ""
             : "at these sizes the library's matmul gains more than fusing would";
}

std::string_view why_not_a_prologue(const LoopKernel& row) {
  const bool is_small = row.scalars.size() <= kMostScalarsInPrologue && row.columns.range().high <= kLongestPrologue;
  const bool is_norm = row.columns.constant() && has(row, ScalarKind::Reduce) && !has(row, ScalarKind::Total) &&
                       !has(row, ScalarKind::Sort);
  const auto sums_exponentials = [](const Scalar& each) {
    return each.kind == ScalarKind::Reduce && each.fold == Fold::ExpSum;
  };
  if (std::ranges::any_of(row.scalars, sums_exponentials))
    return "a prologue would add its exponentials in another order";
  return is_small && is_norm ? "" : "it is too much work for every block of the matmul to repeat";
}

bool may_carry_totals(const MatmulKernel& matmul, const LoopKernel& column) {
  const std::optional<int64_t> tokens = matmul.tokens.constant();
  return matmul.tokens_are == TokenCount::Many && matmul.batches == 1 && !matmul.groups && tokens > 0 &&
         cuda::cut_into_runs(*tokens, 1).length * cuda::TiledMatmul::kRunsInChunk <= cuda::TiledMatmul::kUsualTokens &&
         only_stores_sums(column);
}

bool multiplies_result_of(const MatmulKernel& second, const MatmulKernel& first) {
  std::vector<ScalarId> operands;
  for (const Product& product : second.products) operands.insert(operands.end(), {product.activation, product.weight});
  const std::vector<bool> needed = reachable_from(second, std::move(operands));
  for (size_t id = 0; id < needed.size(); ++id) {
    if (!needed[id] || second.scalars[id].kind != ScalarKind::Load) continue;
    const auto buffer = std::ranges::find(first.buffers, second.buffers[second.scalars[id].buffer].slot, &Buffer::slot);
    if (buffer != first.buffers.end() && buffer->written) return true;
  }
  return false;
}

}  // namespace cupola
