#pragma once

#include <string_view>

#include "ir/graph/graph.h"
#include "scheduler/target.h"

namespace cupola {

// The work that computes a matmul's operand from values in memory.
struct Prologue {
  DType dtype = DType::F32;
  int nodes = 0;          // Views aside. The count stops once it is too large.
  int last_origin = -1;   // The operator that it ends in.
  double bytes_read = 0;  // For each byte of its results, apart from their padding.
  double repeats = 1;     // How often a broadcast shows each of its results.
  double codes = 0;       // The bits in the largest tensor of integers or 8-bit floats that it reads from.
  bool is_pointwise = true;
  bool has_arithmetic = false;
  bool in_quant_region = true;  // All of it.

  bool exists() const { return nodes > 0; }
  bool reads_integers() const { return codes > 0; }
  bool expands() const;
};

Prologue prologue_of(const Graph& graph, NodeId operand);

// These give the reason against fusing the prologue, or nothing.
std::string_view illegality_of(const Prologue& prologue, const Target& target);
std::string_view waste_of(const Prologue& prologue);

// With more rows than this in the other operand, it is quicker to store the prologue's result and call the library.
int64_t crossover(const Prologue& prologue, const Target& target);

}  // namespace cupola
