#pragma once

#include "backend/passes/toolkit/views.h"

namespace cupola::passes {

// Where a tensor has the queries: position p along the axis belongs to query p / inner, modulo their number.
struct QueryAxis {
  int axis = 0;
  Index inner = 1;

  bool operator==(const QueryAxis&) const = default;
};

// The queries of one attention, and how tensors lie along them. Layouts tell what any view does, whatever its name.
struct Queries {
  Index count;
  Sizes sizes;  // Those that are planned for.

  bool lie_along(Tensor x, const QueryAxis& at) const;
  // Of a tensor in the memory of `base`, given where `known` has them, which is in that memory too. It is empty
  // if the base overlaps itself, or unless both keep each query's elements apart from the others'.
  std::optional<QueryAxis> axis_of(Tensor x, Tensor base, Tensor known, const QueryAxis& at) const;
  // The layout of such a tensor if its base held only so many queries. Its offset counts from the base's.
  TraceValue in_strip(Tensor x, Tensor base, const QueryAxis& at, const Index& length) const;
  Shape sizes_in_strip(Tensor x, const QueryAxis& at, const Index& length) const;
};

}  // namespace cupola::passes
