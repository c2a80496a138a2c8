#pragma once

#include "kernels/cuda/matmul/tiling.h"

// The roles of a TiledMatmul's warps. The kernel declares `staged`, and the barriers `staged_full` and `staged_empty`,
// of which each round has its own.
namespace cupola::cuda {

// Both roles have a `side` and a `staged_parity`. These declare `staged` for that side, and go on to the next.
void declare_side(Writer& out, const TiledMatmul& schedule);
void turn_side(Writer& out, const TiledMatmul& schedule);

void print_multipliers(const Tiling& tiling, const TiledMatmul& schedule);
void print_finishers(const Tiling& tiling, const TiledMatmul& schedule);
// Adds the launch that completes the epilogue's sums over tokens, if it has any.
Printed with_totals(const Tiling& tiling, const TiledMatmul& schedule, Function first);

}  // namespace cupola::cuda
