// With wgmma a warp has 16 tokens and all the features. With mma.sync it has 32 tokens and half of each product's.
// In both, a thread has two neighbouring features out of each eight, for two tokens out of each 16.

#include "kernels/cuda/matmul/tiling.h"
#include "scheduler/cuda/matmuls.h"

namespace cupola::cuda {
namespace {

constexpr int kStepsInStage = 4;

std::string release(const Tiling& tiling, std::string_view barrier) {
  return tiling.sharers > 1 ? fmt::format("release_shared_stage<{}>({});", tiling.sharers, barrier)
                            : fmt::format("release_stage({});", barrier);
}

void start_group_products(const Tiling& tiling, int product, int features, const std::string& sums,
                          std::string_view keep) {
  Writer& out = tiling.out;
  const Tiles& schedule = tiling.schedule;
  const DType of_tokens = tiling.kernel.scalars[tiling.kernel.products[product].activation].dtype;
  const DType of_weights = tiling.kernel.scalars[tiling.kernel.products[product].weight].dtype;
  const bool tokens_across = schedule.activations[product].across;
  const bool weights_across = schedule.weights[product].across;
  const std::string form = fmt::format("k{}.f32.{}.{}", Tiles::kRowBytes / kStepsInStage / size_of(of_tokens),
                                       name_of(of_tokens), name_of(of_weights));
  const std::string transposes = is_half(of_tokens) ? fmt::format(", {:d}, {:d}", tokens_across, weights_across) : "";
  if (!schedule.loads_by_maps_alone()) out.line("show_to_tensor_cores();");
  out.line("group_fence();");
  // The rest of a shallow product's one stage is zero.
  const int64_t bytes =
      std::min<int64_t>(tiling.kernel.products[product].depth.range().high, Tiles::kRowBytes) * size_of(of_tokens);
  out.open("STEPS({})", std::clamp<int64_t>(ceil_div(bytes, Tiles::kRowBytes / kStepsInStage), 1, kStepsInStage));
  out.line("const u64 a = descriptor<{}>(ring.tiles() + thread_index() / {} * {}, step);", tokens_across, 4 * kWarp,
           Tiles::kTokensInGroup * Tiles::kRowBytes);
  // The assembler holds each instruction to the registers that a thread starts with, however many it is given later.
  const int piece = features / 2 + kRegistersBesideSums > schedule.registers() ? 128 : features;
  for (int feature = 0; feature < features; feature += piece) {
    out.line(R"(GROUP_MMA({0}, "m64n{0}{1}", "{2}", ({3} + {4}), a, descriptor<{5}>(ring.tiles() + {6}, step), {7});)",
             std::min(piece, features - feature), form, transposes, sums, feature / 2, weights_across,
             (schedule.tokens + feature) * Tiles::kRowBytes, keep);
  }
  out.close();
  out.line("group_commit();");
}

}  // namespace

bool adds_to_sums(const Tiling& tiling) {
  return !tiling.out.target().has_warp_groups || tiling.kernel.groups || adds_twice(tiling.kernel);
}

void print_products(const Tiling& tiling, const Section& section, const std::vector<int>& pass, int first_sum) {
  Writer& out = tiling.out;
  const MatmulKernel& kernel = tiling.kernel;
  const Tiles& schedule = tiling.schedule;
  const Product& first = kernel.products[pass.front()];
  const bool overlaps = out.target().has_warp_groups && !adds_twice(kernel);
  const int features = tiling.width_of(section) * static_cast<int>(pass.size());
  // The tokens after the last group have no weight.
  out.open("{}", kernel.groups ? fmt::format("if (batch < {})", out.text(kernel.groups->count)) : "");
  tiling.declare_turns(first);
  // Were the wait reached with no product before it, the assembler would make every product wait.
  out.open("if (turns > 0)");
  if (overlaps) out.line("u64* previous = nullptr;");
  out.line("UNROLL(1)");
  out.open("for (idx turn = 0; turn < turns; ++turn, ring.advance())");
  out.line("ring.wait_until_full();");
  if (overlaps) {
    start_group_products(tiling, pass.front(), features, fmt::format("sums[0] + {}", first_sum), "turn + step > 0");
    out.line("group_wait<1>();");
    out.line("if (turn > 0) {}", release(tiling, "previous"));
    out.line("previous = ring.empty();");
  } else if (out.target().has_warp_groups) {
    out.line("f32 rough[{}];", features / 2);
    start_group_products(tiling, pass.front(), features, "rough", "step > 0");
    out.line("group_wait(rough);");
    out.line("{}", release(tiling, "ring.empty()"));
    out.line("LANES({}) sums[0][lane] += rough[lane];", features / 2);
  } else {
    out.line("multiply_stage<{}, {}, {}, {}>(sums, ring.tiles(), ring.tiles() + {}, own_token, own_feature);",
             kernel.scalars[first.weight].dtype == DType::BF16, schedule.activations[pass.front()].across,
             schedule.weights[pass.front()].across, tiling.width_of(section), schedule.tokens * Tiles::kRowBytes);
    out.line("sync_warp();");
    out.line("{}", release(tiling, "ring.empty()"));
  }
  out.close();
  if (overlaps) {
    out.line("group_wait(sums[0]);");
    out.line("{}", release(tiling, "previous"));
  }
  out.close();
  out.close();
}

}  // namespace cupola::cuda
