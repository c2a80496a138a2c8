#include "backend/lowering/attention/choice.h"

#include <ATen/cpu/Utils.h>

#include <algorithm>

namespace cupola::lowering {
namespace {

constexpr int64_t kWidest = 256;
// In F32, wider heads need the shared memory of a data-centre GPU.
constexpr int64_t kWidestInLittleMemory = 128;
constexpr int kLittleMemory = 128 << 10;
constexpr int kAvx2Bytes = 32;
// Each side takes a register for every score that a thread has.
constexpr size_t kMostSides = 2;
constexpr int64_t kWidestBesideSides = 128;
// With the smallest tiles, a product has so many lines in shared memory, in whole panels.
constexpr int64_t kFewestLinesOfSide = 80;
constexpr int64_t kPanelBytes = 128;

bool is_always_ours(const LoweringOptions& options) {
  return options.attention == KernelChoice::Ours || options.batch_invariant;
}

bool has_matrix_units() {
  static const bool has_them = [] {
    const auto capabilities = at::cpu::get_cpu_capabilities();
    const auto found = capabilities.find("amx_bf16");
    return found != capabilities.end() && found->second.toBool();
  }();
  return has_them;
}

// With the same vectors, both multiply equally fast. But torch's BLAS leaves AVX-512 unused on some processors, and
// Cupola has no kernel for AMX.
bool is_quicker_on_cpu(const Target& target, DType dtype, bool has_few_queries, bool has_mask) {
  if (target.vector_bytes < kAvx2Bytes) return false;
  if (has_few_queries) return true;
  return !(is_half(dtype) && has_matrix_units()) && (has_mask || target.vector_bytes > kAvx2Bytes);
}

}  // namespace

std::string_view obstacle_to_attention(const LoweringOptions& options, const AttentionHeads& heads) {
  if (options.attention == KernelChoice::Library) return "It was asked for, by CUPOLA_ATTENTION.";
  if (!is_half(heads.dtype) && heads.dtype != DType::F32)
    return "Cupola's attention takes only bfloat16, float16 and float32.";
  const auto [narrowest, widest] = std::minmax(heads.width, heads.value_width);
  if (narrowest == 0 || widest > kWidest) return "Cupola's attention takes widths up to 256.";
  if (!heads.place.is_cpu() && !heads.place.is_cuda()) return "Cupola has no kernels for this device.";
  if (heads.place.is_cpu() && !options.cpu_kernels) return "There is no C++ compiler to build CPU kernels with.";
  const Target target = options.target_at(heads.place);
  if (!target.is_cuda) return "";
  if (target.architecture < 80) return "Cupola's attention needs a GPU from sm_80 on.";
  if (heads.dtype == DType::F32 && widest > kWidestInLittleMemory && target.shared_bytes() < kLittleMemory)
    return "This GPU has too little shared memory for float32 heads that are wider than 128.";
  return "";
}

std::string_view reason_for_library(const LoweringOptions& options, const AttentionHeads& heads,
                                    const LibraryAttention& call) {
  if (is_always_ours(options)) return "";
  if (const Target target = options.target_at(heads.place); !target.is_cuda) {
    if (call.is_small) return "The call is too small to repay compiling a kernel for the CPU.";
    if (call.feeds_library_backward) return "The backward pass is the library's, and needs its own forward pass.";
    const bool is_quicker = is_quicker_on_cpu(target, heads.dtype, call.has_few_queries, call.skips);
    return is_quicker ? "" : "On this CPU the library is as quick.";
  }
  // A huge mask swamps the log-sum-exp, and what the backward pass then makes of it suits only its own forward pass.
  if (call.feeds_library_backward && !(call.skips && call.has_moderate_mask))
    return "In training, the library is quicker unless a mask hides keys that can be skipped.";
  if (call.skips || call.has_few_queries || call.has_computed_bias) return "";
  return "The queries are many, and the library is quicker unless a mask hides keys that can be skipped.";
}

bool takes_side_products(const LoweringOptions& options, const AttentionHeads& heads,
                         const std::vector<int64_t>& widths) {
  // A decoding step has no shift to recognise, and would round the product as a matmul does.
  if (options.batch_invariant || !obstacle_to_attention(options, heads).empty() || widths.size() > kMostSides)
    return false;
  std::vector<int64_t> all = widths;
  all.insert(all.end(), {heads.width, heads.value_width});
  if (std::ranges::min(all) == 0 || std::ranges::max(all) > kWidestBesideSides) return false;
  const Target target = options.target_at(heads.place);
  int64_t panels = 0;
  for (const int64_t width : all) panels += (width * size_of(heads.dtype) + kPanelBytes - 1) / kPanelBytes;
  return !target.is_cuda || panels * kPanelBytes * kFewestLinesOfSide < target.shared_bytes();
}

bool takes_whole_attention(const LoweringOptions& options, const AttentionHeads& heads, const WholeAttention& call) {
  if (call.scores == 0 || !obstacle_to_attention(options, heads).empty()) return false;
  if (is_always_ours(options)) return true;
  if (const Target target = options.target_at(heads.place); !target.is_cuda) {
    return call.is_otherwise_unfused ||
           (call.scores > kMostScoresOfSmallCall && is_quicker_on_cpu(target, heads.dtype, false, call.has_mask));
  }
  return call.is_otherwise_unfused || call.has_mask;
}

}  // namespace cupola::lowering
