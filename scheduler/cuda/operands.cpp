#include "scheduler/cuda/operands.h"

#include "scheduler/packing.h"

namespace cupola::cuda {
namespace {

constexpr int64_t kLargestMapExtent = INT32_MAX;

// The term's one factor that is not uniform, if it has just one, and the rest of it.
std::pair<const Atom*, Index> split_term(Term term) {
  const auto moving = std::ranges::find(term.factors, false, [](const AtomPtr& atom) { return atom->uniform; });
  if (moving == term.factors.end()) return {nullptr, Index::of(term)};
  const Atom* atom = moving->get();
  term.factors.erase(moving);
  return {atom, Index::of(term)};
}

std::optional<Index> outer_extent(const Atom& atom) {
  if (atom.is_variable(Role::Outer)) return atom.left;
  const Atom* dividend = atom.kind == AtomKind::Div && atom.right.constant() > 0 ? atom.left.atom() : nullptr;
  if (!dividend || !dividend->is_variable(Role::Outer)) return std::nullopt;
  return ceil_div(dividend->left, atom.right);
}

// Whether it loads whole rows from places that something else gives, each at an aligned address.
bool gathers_aligned_rows(const MatmulKernel& kernel, ScalarId id, const Situation& situation) {
  const Scalar& load = kernel.scalars[id];
  if (load.kind != ScalarKind::Load || load.guard != kNoScalar || !moves_by_one(load.index, kDepth)) return false;
  const auto reads_depth = [&](ScalarId input) { return depends_on(kernel, input, Role::Loop, kDepth); };
  const auto is_whole = [&](int64_t elements) { return elements * size_of(load.dtype) % kAlignment == 0; };
  return situation.aligned[load.buffer] && std::ranges::none_of(inputs_of(load), reads_depth) &&
         is_whole(load.index.offset()) && std::ranges::all_of(load.index.terms(), [&](const Term& term) {
           const auto [atom, rest] = split_term(term);
           const bool is_depth = atom && atom->is_variable(Role::Loop) && atom->id == kDepth;
           return is_depth || (rest.is_uniform() && is_whole(rest.evaluate(situation.sizes)));
         });
}

Route route_of(const MatmulKernel& kernel, ScalarId id, bool lies_across, bool is_one_row, const Target& target,
               const Situation& situation) {
  const int bytes = size_of(kernel.scalars[id].dtype);
  const Route computed{Route::Loader::Computed, lies_across && bytes == 2};
  const std::optional<StridedOperand> operand = strided_operand(kernel, id);
  if (!operand) return gathers_aligned_rows(kernel, id, situation) ? Route{Route::Loader::Copies} : computed;
  const bool across = !(operand->depth_stride == 1);
  if (across && (!(operand->row_stride == 1) || bytes != 2)) return computed;
  const auto at = [&](const Index& index) { return index.evaluate(situation.sizes); };
  const int64_t pitch = at(across ? operand->depth_stride : operand->row_stride);
  const int64_t all = pitch | at(operand->batch_stride) | at(operand->offset);
  if (!situation.aligned[operand->buffer] || all * bytes % kAlignment != 0) return computed;
  const bool repeats =
      (pitch <= 0 && (across || !is_one_row)) || (at(operand->batch_stride) <= 0 && !(operand->batch_stride == 0));
  const bool suits_map = target.has_warp_groups && !repeats && at(kernel.tokens) <= kLargestMapExtent;
  return {suits_map ? Route::Loader::TensorMap : Route::Loader::Copies, across};
}

}  // namespace

std::optional<StridedOperand> strided_operand(const MatmulKernel& kernel, ScalarId id) {
  const Scalar& load = kernel.scalars[id];
  if (!is_direct_load(load) || kernel.buffers[load.buffer].by_value) return std::nullopt;
  StridedOperand operand{load.buffer, load.index.offset()};
  for (const Term& term : load.index.terms()) {
    const auto [atom, rest] = split_term(term);
    if (!rest.is_uniform() || (atom && atom->kind != AtomKind::Variable)) return std::nullopt;
    Index& part = !atom                                                                     ? operand.offset
                  : atom->role == Role::Outer && atom->id == static_cast<int>(Outer::Batch) ? operand.batch_stride
                  : atom->role == Role::Loop && atom->id == kDepth                          ? operand.depth_stride
                                                                                            : operand.row_stride;
    part = part + rest;
  }
  return operand;
}

std::optional<StridedLines> strided_lines(const AttentionKernel& kernel, ScalarId id) {
  const Scalar& load = kernel.scalars[id];
  if (!is_direct_load(load) || !moves_by_one(load.index, kColumn)) return std::nullopt;
  const Index line = with_variable(load.index, kColumn, 0);
  StridedLines lines{load.buffer, line.offset()};
  for (const Term& term : line.terms()) {
    const auto [atom, rest] = split_term(term);
    if (!rest.is_uniform()) return std::nullopt;
    if (!atom || atom->is_variable(Role::Loop)) {
      Index& part = atom ? lines.line_stride : lines.offset;
      part = part + rest;
      continue;
    }
    const std::optional<Index> extent = outer_extent(*atom);
    const Index place = Index::of(std::make_shared<const Atom>(*atom));
    const auto axis =
        std::ranges::find_if(lines.outer, [&](const auto& each) { return each.place == place || each.place == 0; });
    if (!extent || axis == lines.outer.end()) return std::nullopt;
    *axis = {place, *extent, axis->stride + rest};
  }
  for (StridedLines::Axis& unused : lines.outer) {
    if (unused.place == 0) unused.stride = lines.line_stride;
  }
  return lines;
}

Route activation_route(const MatmulKernel& kernel, const Product& product, const Target& target,
                       const Situation& situation) {
  const Route route = route_of(kernel, product.activation, false, kernel.tokens == 1, target, situation);
  // A group may start at any token, where no piece along the tokens would be aligned.
  return route.across && kernel.groups ? Route() : route;
}

Route weight_route(const MatmulKernel& kernel, const Product& product, const Target& target,
                   const Situation& situation) {
  return route_of(kernel, product.weight, packing_of(kernel, product, situation.sizes).across, false, target,
                  situation);
}

}  // namespace cupola::cuda
