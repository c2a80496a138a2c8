#include "backend/lowering/reduction.h"

#include <algorithm>

#include "backend/lowering/formulas.h"

namespace cupola::lowering {
namespace {

constexpr int64_t kMostUnrolled = 8;

std::optional<Op> op_of(Fold fold) {
  switch (fold) {
    case Fold::Sum: return Op::Add;
    case Fold::Product: return Op::Mul;
    case Fold::Max: return Op::Max;
    case Fold::Min: return Op::Min;
    default: return std::nullopt;
  }
}

Value unrolled(Op op, Value x, const Axes& axes) {
  for (const int axis : axes) {
    Value folded = x.builder().slice(x, axis, 0, 1);
    for (int64_t k = 1; k < x.size(axis).constant(); ++k) folded = apply(op, folded, x.builder().slice(x, axis, k, 1));
    x = folded;
  }
  return x;
}

}  // namespace

Axes axes_between(int first, int end) {
  Axes axes;
  for (int axis = first; axis < end; ++axis) axes.push_back(axis);
  return axes;
}

Reduction::Reduction(const Type& operand, const Axes& axes, Sizes hints) : sizes_(operand.sizes) {
  // An expanded axis has no place in memory, so it keeps its logical one.
  const auto is_expanded = [&](int axis) { return operand.strides[axis] == 0; };
  Axes in_memory = stride_order(operand.strides, hints);
  std::erase_if(in_memory, is_expanded);
  auto next = in_memory.begin();
  for (int position = 0; position < operand.rank(); ++position) {
    const int axis = is_expanded(position) ? position : *next++;
    const bool reduced = std::ranges::find(axes, axis) != axes.end();
    if (reduced) axes_.push_back(axis);
    if (sizes_[axis] != 1) along_rows_ = reduced;
  }
}

Reduction Reduction::of(const Site& site, int operand, int dims) {
  const Type& type = site.traced(operand);
  const Site named = site.list(dims);
  Axes axes(named.count());
  for (int k = 0; k < named.count(); ++k) axes[k] = named.axis(k, type.rank());
  Reduction reduction(type, axes.empty() ? all_axes(type.rank()) : axes, site.hints());
  reduction.is_mask_work_ = site.values().is_mask_work(site.results().at(0));
  return reduction;
}

Index Reduction::extent() const {
  Index extent = 1;
  for (const int axis : axes_) extent = extent * sizes_[axis];
  return extent;
}

Value Reduction::count(Value like) const { return size_like(like, extent()); }

Value Reduction::fold(Fold fold, Value x) const {
  x = expand(x, sizes_);
  const bool finds_position = fold == Fold::ArgMax || fold == Fold::ArgMin;
  if (axes_.empty()) {
    if (finds_position) return expand(x.builder().literal(int64_t{0}, DType::I64, x.place()), sizes_);
    return fold == Fold::Deviation ? x - x : x;
  }
  if (const std::optional<Op> op = op_of(fold);
      op && is_mask_work_ && extent().constant() >= 1 && extent().constant() <= kMostUnrolled)
    return unrolled(*op, x, axes_);
  Axes axes = axes_;
  if (finds_position) std::ranges::sort(axes);
  return x.builder().reduce(fold, x, axes, along_rows_);
}

}  // namespace cupola::lowering
