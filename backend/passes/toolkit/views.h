#pragma once

#include <optional>
#include <vector>

#include "backend/passes/toolkit/uses.h"

// Reasoning about layouts, which emits nothing. An empty answer means "not shown at every size".
namespace cupola::passes {

std::optional<Index> exact_quotient(const Index& a, const Index& b);

// The memory of a tensor, from its first element on, under a layout that may differ from its own.
struct View {
  View(Tensor whole);  // NOLINT(google-explicit-constructor)
  View(Tensor tensor, Shape sizes, Shape strides);

  int rank() const { return static_cast<int>(sizes.size()); }

  Tensor tensor;
  Shape sizes;
  Shape strides;
};

// Swaps the last two axes.
View transposed(View view);
std::optional<View> reshaped(const View& view, const Shape& sizes);
std::optional<View> broadcast(const View& view, const Shape& sizes);
// Gives size 1 to those of the first `axes` axes that are expanded.
View unexpanded(View view, int axes);

// Whether both have the same elements at the same addresses, in row-major order, if they start at one address.
bool same_order(const View& a, const View& b);
// Whether `x` is a view that only reshapes `of`.
bool is_reshape(const Uses& uses, Tensor x, Tensor of);

// Evenly spaced elements.
struct Run {
  Index size;
  Index stride;

  bool operator==(const Run&) const = default;
};

// Where the elements of a view were, before they were copied or cast.
struct CopySource {
  const TraceCall* copy;
  Tensor tensor;
  // For each of the view's axes, outermost first. An axis with two runs needed the copy, and one of size 1 has none.
  std::vector<std::vector<Run>> axes;

  // If no axis needed the copy.
  std::optional<View> view() const;
};

// Whether the call is a clone, or a cast on one device.
bool is_copy(const Uses& uses, const TraceCall& call);
// For a view that is the whole of such a call's result, if the source is still the same when `reader` runs.
std::optional<CopySource> source_of_copy(const Uses& uses, const View& view, const TraceCall& reader);

}  // namespace cupola::passes
