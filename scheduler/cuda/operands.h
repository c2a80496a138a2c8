#pragma once

#include "scheduler/cuda/schedule.h"

namespace cupola::cuda {

// An operand of a matmul that is a tensor as it lies in memory. Its rows are tokens or features.
struct StridedOperand {
  int buffer = 0;
  Index offset;
  Index batch_stride;
  Index row_stride;
  Index depth_stride;
};

// Nothing for an operand that is computed, or gathered.
std::optional<StridedOperand> strided_operand(const MatmulKernel& kernel, ScalarId id);

// The same of attention, whose lines are contiguous.
struct StridedLines {
  int buffer = 0;
  Index offset;
  Index line_stride;
  // Batches and heads. A place is an Outer variable, or where heads are repeated a quotient of one.
  struct Axis {
    Index place = 0;
    Index extent = 1;
    Index stride;
  };
  std::array<Axis, 3> outer;
};

std::optional<StridedLines> strided_lines(const AttentionKernel& kernel, ScalarId id);

// The quickest way for each that the call's addresses allow.
Route activation_route(const MatmulKernel& kernel, const Product& product, const Target& target,
                       const Situation& situation);
Route weight_route(const MatmulKernel& kernel, const Product& product, const Target& target,
                   const Situation& situation);

}  // namespace cupola::cuda
