#include "backend/passes/toolkit/views.h"

#include <algorithm>
#include <utility>

#include "ir/strides.h"

namespace cupola::passes {
namespace {

using Runs = std::vector<Run>;

// The fewest runs that go through the elements, with the axes taken in that order.
Runs runs_of(const View& view, const Axes& order) {
  Runs runs;
  for (const int axis : order) {
    const Run run{view.sizes[axis], view.strides[axis]};
    if (run.size == 1) continue;
    if (!runs.empty() && runs.back().stride == run.size * run.stride) {
      runs.back() = {runs.back().size * run.size, run.stride};
    } else {
      runs.push_back(run);
    }
  }
  return runs;
}

Runs runs_of(const View& view) { return runs_of(view, all_axes(view.rank())); }

// Deals the runs to axes of those sizes, which are taken in that order. It cuts a run where an axis ends inside it.
std::optional<std::vector<Runs>> deal(Runs runs, const Shape& sizes, const Axes& order) {
  std::vector<Runs> axes(sizes.size());
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    Runs& dealt = axes[*axis];
    for (Index missing = sizes[*axis]; missing != 1;) {
      if (runs.empty()) return std::nullopt;
      Run& run = runs.back();
      if (const std::optional<Index> rest = exact_quotient(missing, run.size)) {
        dealt.insert(dealt.begin(), run);
        runs.pop_back();
        missing = *rest;
      } else if (const std::optional<Index> outer = exact_quotient(run.size, missing)) {
        dealt.insert(dealt.begin(), {missing, run.stride});
        run = {*outer, run.stride * missing};
        missing = 1;
      } else {
        return std::nullopt;
      }
    }
  }
  return runs.empty() ? std::optional(std::move(axes)) : std::nullopt;
}

std::optional<View> view_of(Tensor tensor, const std::vector<Runs>& axes) {
  Shape sizes(axes.size());
  Shape strides(axes.size());
  // An axis of size 1 gets the stride that torch would give it, since libraries look at those too.
  Run inner{1, 1};
  for (size_t axis = axes.size(); axis-- > 0;) {
    if (axes[axis].size() > 1) return std::nullopt;
    inner = axes[axis].empty() ? Run{1, inner.size * inner.stride} : axes[axis][0];
    sizes[axis] = inner.size;
    strides[axis] = inner.stride;
  }
  return View(tensor, std::move(sizes), std::move(strides));
}

bool starts_at(Tensor x, Tensor other) { return x.value->storage_offset == other.value->storage_offset; }

}  // namespace

std::optional<Index> exact_quotient(const Index& a, const Index& b) {
  if (b == 0) return std::nullopt;
  Index quotient = a / b.as_size();
  return quotient * b == a ? std::optional(std::move(quotient)) : std::nullopt;
}

View::View(Tensor whole) : View(whole, whole.sizes(), whole.strides()) {}

View::View(Tensor tensor, Shape sizes, Shape strides)
    : tensor(tensor), sizes(std::move(sizes)), strides(std::move(strides)) {
  for (Index& stride : this->strides) stride = stride_unless_empty(stride, this->sizes);
}

View transposed(View view) {
  const int last = view.rank() - 1;
  std::swap(view.sizes.at(last), view.sizes.at(last - 1));
  std::swap(view.strides.at(last), view.strides.at(last - 1));
  return view;
}

std::optional<View> reshaped(const View& view, const Shape& sizes) {
  const auto axes = deal(runs_of(view), sizes, all_axes(static_cast<int>(sizes.size())));
  return axes ? view_of(view.tensor, *axes) : std::nullopt;
}

std::optional<View> broadcast(const View& view, const Shape& sizes) {
  const int added = static_cast<int>(sizes.size()) - view.rank();
  if (added < 0) return std::nullopt;
  Shape strides(sizes.size());
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (view.sizes[axis] == sizes[added + axis]) {
      strides[added + axis] = view.strides[axis];
    } else if (view.sizes[axis] != 1) {
      return std::nullopt;
    }
  }
  return View(view.tensor, sizes, std::move(strides));
}

View unexpanded(View view, int axes) {
  for (int axis = 0; axis < axes; ++axis) {
    if (view.strides.at(axis) == 0) view.sizes[axis] = 1;
  }
  return view;
}

bool same_order(const View& a, const View& b) { return runs_of(a) == runs_of(b); }

bool is_reshape(const Uses& uses, Tensor x, Tensor of) {
  return uses.base(x) == uses.base(of) && starts_at(x, of) && same_order(x, of);
}

std::optional<View> CopySource::view() const { return view_of(tensor, axes); }

bool is_copy(const Uses& uses, const TraceCall& call) {
  const std::string& op = call.call.op;
  if (op != "aten::clone" && op != "aten::_to_copy" && op != "prims::convert_element_type") return false;
  const std::optional<Tensor> from = uses.argument(call, 0);
  const std::optional<Tensor> to = uses.result(call);
  return from && to && from->place() == to->place() && from->sizes() == to->sizes();
}

std::optional<CopySource> source_of_copy(const Uses& uses, const View& view, const TraceCall& reader) {
  const TraceCall* copy = uses.producer(view.tensor);
  if (!copy || !is_copy(uses, *copy) || uses.has_effects_between(*copy, reader)) return std::nullopt;
  const Tensor result = uses.base(view.tensor);
  const Sizes hints = uses.trace().hints;
  const std::optional<Axes> written = dense_order(result.sizes(), result.strides(), hints);
  const std::optional<Axes> read = dense_order(view.sizes, view.strides, hints);
  if (!written || !read || !starts_at(view.tensor, result)) return std::nullopt;
  const Tensor source = *uses.argument(*copy, 0);
  auto axes = deal(runs_of(source, *written), view.sizes, *read);
  return axes ? std::optional(CopySource{copy, source, std::move(*axes)}) : std::nullopt;
}

}  // namespace cupola::passes
