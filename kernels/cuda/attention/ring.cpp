// What every pass of attention does with its tiles: they go through a ring of stages, and into two kinds of product.
#include <bit>
#include <numbers>

#include "kernels/cuda/attention/tiles.h"

namespace cupola::cuda {
namespace {

constexpr int kLineBytes = TiledAttention::kLineBytes;
constexpr int kDepthOfProduct = 16;

// With tensor maps, the warp for which `is_loader` holds does it alone.
void fetch(const AttentionTiles& tiles, std::string_view stage, std::string_view is_loader) {
  const bool by_maps = tiles.schedule.by_maps;
  tiles.out.line("if (next >= 0 && {}) load_tile({}, {});", by_maps ? is_loader : "true", stage, tiles.tile_of("next"));
  if (!by_maps) tiles.out.line("commit_copies();");
}

void set_up_barriers(const AttentionTiles& tiles) {
  Writer& out = tiles.out;
  const TiledAttention& schedule = tiles.schedule;
  out.line("auto& stages = *scratch<MappedStages<{}, {}>>(block_memory() + {});", schedule.stages,
           schedule.threads() / kWarp, schedule.barriers_at(tiles.kernel));
  out.open("if (thread_index() == 0)");
  out.line("fetch_map(map0){};", tiles.kernel.is_weighted() ? "" : ", fetch_map(map1)");
  // Each of the loading warp's threads also brings statistics.
  out.line("stages.init({});", tiles.kernel.is_by_keys() ? 1 + kWarp : 1);
  out.line("show_barriers_to_cluster();");
  out.close();
  out.line("sync_block();");
}

void wait_for_block(const AttentionTiles& tiles, int pending_commits) {
  tiles.out.line("wait_for_copies<{}>();", pending_commits);
  if (tiles.schedule.by_warp_groups) tiles.out.line("show_to_tensor_cores();");
  tiles.out.line("sync_block();");
}

// Then a head's sequences run side by side, and find its sums in L2.
bool sequences_share_sums(const AttentionKernel& kernel) {
  return kernel.has_sums() && std::ranges::any_of(kernel.backward->sum_stores, [&](int number) {
           return !uses(kernel.stores[number].address, Role::Outer, static_cast<int>(Outer::Batch));
         });
}

struct LineProduct {
  std::string_view name;
  int width;
  int held_offset;
  int streamed_offset;
};

void start_multiplying(const AttentionTiles& tiles, const LineProduct& product) {
  Writer& out = tiles.out;
  const TiledAttention& schedule = tiles.schedule;
  out.open("STEPS({})", ceil_div(product.width, kDepthOfProduct));
  out.line("const u64 a = descriptor<false>(block_memory() + {} + row_warp / 4 * {} + step / 4 * {}, step % 4);",
           product.held_offset, 4 * TiledAttention::kRowsInWarp * kLineBytes, schedule.rows * kLineBytes);
  out.line("const u64 b = descriptor<false>(streamed + {} + step / 4 * {}, step % 4);", product.streamed_offset,
           schedule.streamed * kLineBytes);
  out.line(R"(GROUP_MMA({0}, "m64n{0}k16.f32.{1}.{1}", ", 0, 0", {2}, a, b, step > 0);)", schedule.streamed,
           name_of(tiles.kernel.dtype()), product.name);
  out.close();
}

void multiply_in_warp(const AttentionTiles& tiles, const LineProduct& product) {
  tiles.out.line("{}({}, block_memory() + {} + row_warp * {}, streamed + {});",
                 product_in_warp(tiles, tiles.schedule.rows, tiles.schedule.streamed, product.width), product.name,
                 product.held_offset, TiledAttention::kRowsInWarp * kLineBytes, product.streamed_offset);
}

}  // namespace

std::string product_in_warp(const AttentionTiles& tiles, int rows, int lines, int width) {
  const DType dtype = tiles.kernel.dtype();
  return fmt::format("{}{}, {}, {}>",
                     is_half(dtype)                 ? fmt::format("multiply_lines<{}, ", dtype == DType::BF16)
                     : tiles.schedule.halves_floats ? "multiply_halved_lines<"
                                                    : "multiply_f32_lines<",
                     rows, lines, width);
}

Index place_head(const AttentionTiles& tiles, const Index& number) {
  Writer& out = tiles.out;
  Index head = out.define("head", tiles.heads(), out.text(number));
  const std::string batch = out.text(head / tiles.kernel.key_heads);
  out.line("const idx batch = {}, key_head = {};", batch, out.text(head % tiles.kernel.key_heads));
  return head;
}

AttentionTiles place_block(Writer& out, const AttentionKernel& kernel, const TiledAttention& schedule) {
  AttentionTiles tiles{out, kernel, schedule};
  const Index row_tiles = ceil_div(tiles.rows(), schedule.rows);
  const std::vector<Index> at = unflatten(out.define("block", tiles.blocks(), "block_index()"),
                                          {tiles.bundles(), row_tiles, schedule.splits}, {0, 1, 2});
  if (schedule.kept.empty()) {
    const Index by_heads = at[0] % kernel.batches * kernel.key_heads + at[0] / kernel.batches;
    tiles.head = place_head(tiles, sequences_share_sums(kernel) ? by_heads : at[0]);
  } else {
    out.define("key_head", kernel.key_heads, out.text(at[0] % kernel.key_heads));
    // As a parameter, it lets batches of different sizes share their text.
    out.line("const idx sequences = {};", out.number(schedule.sequences));
    out.line("const idx first_batch = sequences * ({});", out.text(at[0] / kernel.key_heads));
  }
  // Under a causal mask the last queries and the first keys have the most work, so they start first.
  const Index row_tile = kernel.is_by_keys() ? at[1] : row_tiles - 1 - at[1];
  tiles.first_row = out.define("row_tile", row_tiles, out.text(row_tile)) * schedule.rows;
  tiles.split = out.define("split", schedule.splits, out.text(at[2]));
  const int row_warps = schedule.rows / TiledAttention::kRowsInWarp;
  tiles.row_warp = out.define("row_warp", row_warps, fmt::format("thread_index() / {} % {}", kWarp, row_warps));
  tiles.key_warp = out.define("key_warp", schedule.key_warps,
                              schedule.key_warps > 1 ? fmt::format("thread_index() / {}", kWarp * row_warps) : "0");
  out.line("const idx quad = thread_index() % 32 / 4, pair = thread_index() % 4;");
  if (schedule.by_maps) set_up_barriers(tiles);
  return tiles;
}

void start_sequence(const AttentionTiles& tiles) {
  Writer& out = tiles.out;
  const TiledAttention& schedule = tiles.schedule;
  if (schedule.by_maps) out.line("u32 parities = 0;");
  if (!schedule.kept.empty()) {
    out.line("KeptTiles<{}> kept_tiles;", schedule.kept_tiles);
    out.line("UNROLL(1)");
    out.open("for (idx batch = first_batch; batch < least(first_batch + sequences, {}); ++batch)",
             out.text(tiles.kernel.batches));
  }
  load_rows(tiles);
  define_look(tiles);
  out.line("const auto stage_at = [](int stage) {{ return block_memory() + {} + stage * {}; }};",
           schedule.held_bytes(tiles.kernel), schedule.stage_bytes(tiles.kernel));
  define_tile_loads(tiles);
  out.line("TileQueue<{}> queue = {{{}}};", schedule.stages - 1,
           out.text(ceil_div(tiles.tiles() - tiles.split, schedule.splits)));
  out.line("UNROLL(1)");
  out.open("for (int stage = 0; stage < {}; ++stage)", schedule.stages - 1);
  out.line("const idx next = queue.advance(look);");
  fetch(tiles, "stage", fmt::format("thread_index() / 32 == stage % {}", schedule.threads() / kWarp));
  out.close();
  start_sides(tiles);
  if (schedule.by_maps || !tiles.kernel.sides.empty()) out.line("commit_copies();");
}

void finish_sequence(const AttentionTiles& tiles) {
  if (tiles.schedule.kept.empty()) return;
  // The next one's loads overwrite what threads have written and read.
  if (tiles.schedule.by_maps) tiles.out.line("show_to_tensor_cores();");
  tiles.out.line("sync_block();");
  tiles.out.close();
}

Index open_tile_loop(const AttentionTiles& tiles) {
  Writer& out = tiles.out;
  const int stages = tiles.schedule.stages;
  if (tiles.schedule.by_maps) wait_for_block(tiles, 0);
  out.line("UNROLL(1)");
  out.open("for (int stage = 0; queue.entries[0] >= 0; stage = stage == {} ? 0 : stage + 1)", stages - 1);
  Index first = tiles.first_line_of(out.define("tile", tiles.tiles(), tiles.tile_of("queue.entries[0]")));
  out.line("const bool is_mixed = queue.entries[0] & 1;");
  out.line("const idx next = queue.advance(look);");
  keep_biases(tiles, first);
  if (tiles.schedule.by_maps) {
    out.line("barrier_wait(stages.full + stage, parities >> stage & 1);");
    out.line("parities ^= 1 << stage;");
    if (!tiles.kernel.sides.empty()) out.line("wait_for_copies<0>(), sync_block();");
  } else {
    wait_for_block(tiles, stages - 2);
  }
  out.line("const u8* const streamed = stage_at(stage) + key_warp * {};", tiles.lines_in_warp() * kLineBytes);
  return first;
}

void multiply_lines(const AttentionTiles& tiles, bool with_pulls) {
  Writer& out = tiles.out;
  const AttentionKernel& kernel = tiles.kernel;
  const TiledAttention& schedule = tiles.schedule;
  std::vector<LineProduct> products = {{"scores", kernel.width, 0, 0}};
  if (with_pulls) {
    products.push_back({"pulls", kernel.value_width, tiles.bytes(schedule.rows, kernel.width),
                        tiles.bytes(schedule.streamed, kernel.width)});
  }
  for (const LineProduct& product : products) out.line("f32 {}[{}];", product.name, tiles.lines_in_warp() / 2);
  multiply_sides(tiles);
  if (schedule.by_warp_groups) {
    out.line("group_fence();");
    for (const LineProduct& product : products) start_multiplying(tiles, product);
    out.line("group_commit();");
  }
  out.line("const int last_stage = stage == 0 ? {} : stage - 1;", schedule.stages - 1);
  fetch(tiles, "last_stage", "stages.leaves_last(last_stage)");
  for (const LineProduct& product : products)
    schedule.by_warp_groups ? out.line("group_wait({});", product.name) : multiply_in_warp(tiles, product);
}

void round_weights(const AttentionTiles& tiles, std::string_view weights) {
  if (!is_half(tiles.kernel.dtype())) return;
  tiles.out.line("u32 rounded_{}[{}];", weights, tiles.lines_in_warp() / 4);
  tiles.out.line("LANES({0}) rounded_{1}[lane] = {2}_pair({1}[2 * lane], {1}[2 * lane + 1]);",
                 tiles.lines_in_warp() / 4, weights, name_of(tiles.kernel.dtype()));
}

void add_lines(const AttentionTiles& tiles, const std::vector<WeightedSum>& sums) {
  Writer& out = tiles.out;
  const TiledAttention& schedule = tiles.schedule;
  const DType dtype = tiles.kernel.dtype();
  const bool brain = dtype == DType::BF16;
  for (const WeightedSum& sum : sums) {
    const int offset = sum.of_second ? tiles.bytes(schedule.streamed, tiles.kernel.width) : 0;
    if (is_half(dtype)) {
      out.line("{}<{}, {}>({}, rounded_{}, streamed + {});",
               schedule.by_warp_groups ? "start_adding_lines" : "add_lines", brain, schedule.streamed, sum.sums,
               sum.weights, offset);
    } else {
      out.line("{}<{}>({}, {}, streamed + {});", schedule.halves_floats ? "add_halved_lines" : "add_f32_lines",
               schedule.streamed, sum.sums, sum.weights, offset);
    }
  }
  for (const WeightedSum& sum : sums) {
    if (schedule.by_warp_groups) out.line("group_wait({});", sum.sums);
  }
}

int sums_in_thread(const AttentionTiles& tiles, int width) {
  const int at_once = tiles.schedule.by_warp_groups ? TiledAttention::kPanel : kDepthOfProduct;
  return (width + at_once - 1) / at_once * at_once / 2;
}

// As a parameter, it lets layers that differ in it share their text.
std::string scale_in_base_2(const AttentionTiles& tiles) {
  const auto scale = static_cast<float>(tiles.kernel.settings.scale.value_or(1) * std::numbers::log2e);
  return fmt::format("f32_from({})", tiles.out.number(std::bit_cast<uint32_t>(scale)));
}

}  // namespace cupola::cuda
