#pragma once

#include <string_view>

#include "backend/lowering/lower.h"

// Whose kernel does attention.
namespace cupola::lowering {

// On the CPU, so many take the library about a millisecond, and a kernel takes a second to compile.
constexpr int64_t kMostScoresOfSmallCall = 1 << 16;

struct AttentionHeads {
  Place place;
  DType dtype = DType::F32;
  int64_t width = 0;
  int64_t value_width = 0;
};

// Why no kernel of Cupola's can take such heads. It is empty if one can.
std::string_view obstacle_to_attention(const LoweringOptions& options, const AttentionHeads& heads);

// A forward pass that the library has a fused kernel for.
struct LibraryAttention {
  bool skips = false;              // Its mask may hide whole blocks.
  bool has_computed_bias = false;  // The library would need it stored.
  bool has_few_queries = false;
  bool has_moderate_mask = true;
  bool feeds_library_backward = false;
  bool is_small = false;  // Only on the CPU.
};

// Why that kernel is better. It is empty if Cupola's is.
std::string_view reason_for_library(const LoweringOptions& options, const AttentionHeads& heads,
                                    const LibraryAttention& call);

// Attention that could become a call of cupola::attention, both of whose passes are Cupola's.
struct WholeAttention {
  bool has_mask = false;  // Or a bias.
  // It is written out with a mask or a cap, so the library's fused kernels would not give eager's results.
  bool is_otherwise_unfused = false;
  int64_t scores = 0;
};

// Whether the kernels have room for side products of these widths beside such heads.
bool takes_side_products(const LoweringOptions& options, const AttentionHeads& heads,
                         const std::vector<int64_t>& widths);

bool takes_whole_attention(const LoweringOptions& options, const AttentionHeads& heads, const WholeAttention& call);

}  // namespace cupola::lowering
