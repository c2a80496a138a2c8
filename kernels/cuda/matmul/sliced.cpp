// A SlicedMatmul. Once a block's products are done, its table of sums takes the place of its ring.

#include "kernels/cuda/matmul/sum_table.h"
#include "kernels/cuda/matmul/tiling.h"
#include "scheduler/cuda/matmuls.h"

namespace cupola::cuda {
namespace {

constexpr int kPadding = 8;  // Keeps the four tokens that half a warp deposits in different banks.

// These two leave the sums in the table.
void multiply_in_groups(const Tiling& tiling, const Section& section, const TableLayout& layout) {
  Writer& out = tiling.out;
  const Tiles& schedule = tiling.schedule;
  out.line("f32 sums[1][{}] = {{}};", schedule.width / 2);
  out.open("if (thread_index() < {})", schedule.multipliers());
  int first_sum = 0;
  for (const std::vector<int>& pass : passes_of(tiling.kernel, section, schedule)) {
    print_products(tiling, section, pass, first_sum);
    first_sum += tiling.width_of(section) * static_cast<int>(pass.size()) / 2;
  }
  out.close();
  out.line("sync_block();");
  out.line("if (thread_index() < {}) deposit_fragment<{}>(table, sums[0], thread_index() / 32 * 16, tokens);",
           schedule.multipliers(), layout.pitch());
}

void multiply_in_warps(const Tiling& tiling, const Section& section, const TableLayout& layout) {
  Writer& out = tiling.out;
  const Tiles& schedule = tiling.schedule;
  const Product& product = tiling.kernel.products[section.products.front()];
  const int features = schedule.width / schedule.short_warps;
  out.line("f32 sums[{}] = {{}};", features / 2);
  out.line("const int own_feature = thread_index() / 32 * {};", features);
  out.open("if (thread_index() < {})", schedule.multipliers());
  tiling.declare_turns(product);
  out.line("UNROLL(1)");
  out.open("for (idx turn = 0; turn < turns; ++turn, ring.advance())");
  out.line("ring.wait_until_full();");
  out.line("multiply_short_stage<{}, {}, {}, {}>(sums, ring.tiles(), own_feature);",
           tiling.kernel.scalars[product.weight].dtype == DType::BF16, schedule.panels, schedule.tokens,
           tiling.width_of(section));
  out.line("release_stage(ring.empty());");
  out.close();
  out.close();
  out.line("sync_block();");
  out.line("if (thread_index() < {}) deposit_fragment<{}>(table + own_feature, sums, 0, tokens);",
           schedule.multipliers(), layout.pitch());
}

void print_section(const Tiling& tiling, const Section& section, const TableLayout& layout,
                   std::vector<TensorMapSource>& maps) {
  Writer& out = tiling.out;
  const Tiles& schedule = tiling.schedule;
  SumTable table(out, tiling.kernel, section, layout);
  out.open("if (u32(thread_index() - {}) < {})", schedule.multipliers(), schedule.loaders());
  print_loads(tiling, section, "true", maps);
  out.otherwise();
  out.line("wait_for_predecessor({});", out.overlap());
  out.close();
  table.load_early();

  schedule.short_warps > 0 ? multiply_in_warps(tiling, section, layout) : multiply_in_groups(tiling, section, layout);
  table.finish();
  out.line("return;");
}

}  // namespace

Printed print(Writer& out, MatmulKernel& kernel, const SlicedMatmul& schedule) {
  if (schedule.short_warps == 0) out.defer_faults();
  const Tiling tiling{out, kernel, schedule, /*sharers=*/1, schedule.slices, /*has_few_tiles=*/true};
  const bool has_spare_registers = schedule.resident_blocks == 1 && schedule.width / 2 <= schedule.registers() / 4;
  const TableLayout layout{schedule.tokens, schedule.width,     schedule.threads, schedule.slices, 1,
                           kPadding,        has_spare_registers};
  std::vector<TensorMapSource> maps;
  out.line("{}({});", kernel.groups ? "wait_for_predecessor" : "release_early", out.overlap());
  out.line("const idx slice = block_index() % {};", schedule.slices);
  out.line("f32* const table = scratch<f32>(block_memory());");
  tiling.each_tile([&](const Section& section) { print_section(tiling, section, layout, maps); });
  std::string lines = out.take_lines();

  const int barriers_at = std::max(tiling.ring_bytes(), layout.bytes());
  tiling.declare_ring(barriers_at, maps.size());
  Printed printed{.resident_blocks = schedule.resident_blocks, .tensor_maps = std::move(maps)};
  printed.functions.push_back({std::move(lines), tiling.count_tiles() * schedule.slices, schedule.threads,
                               schedule.slices, out.take_lines(),
                               barriers_at + 2 * schedule.stages * size_of(DType::I64), /*waits_itself=*/true});
  return printed;
}

}  // namespace cupola::cuda
