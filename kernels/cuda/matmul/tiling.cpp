#include "kernels/cuda/matmul/tiling.h"

#include "scheduler/cuda/matmuls.h"

namespace cupola::cuda {
namespace {

constexpr int kTokensInBand = 2048;

}  // namespace

int Tiling::ring_bytes() const {
  return schedule.stages * (schedule.tokens + widest_pass(kernel, schedule)) * Tiles::kRowBytes * schedule.panels;
}

Index Tiling::feature_tiles() const {
  Index tiles = 0;
  for (const Section& section : kernel.sections) tiles = tiles + ceil_div(section.features, width_of(section));
  return tiles;
}

Index Tiling::count_tiles() const { return token_tiles(kernel, schedule.tokens * sharers) * feature_tiles(); }

void Tiling::each_tile(const std::function<void(const Section&)>& work) const {
  const int tokens = schedule.tokens * sharers;
  const Index count = token_tiles(kernel, tokens);
  out.line("UNROLL(1)");
  out.open("for (idx tile = block_index() / {0}; tile < {1}; tile += grid_size() / {0})", sharers * slices,
           out.text(count_tiles()));
  const std::string of_tokens = out.text(count);
  const bool shares_weight = kernel.batches == 1 && !kernel.groups;
  out.line("const TilePlace place = place_of_tile<{}>(tile, {}, {});", shares_weight ? kTokensInBand / tokens : 2,
           of_tokens, out.text(feature_tiles()));
  place_token_tile(out, kernel, tokens, out.variable("place.tokens", count), sharers);
  if (kernel.groups) out.line("if (tokens == 0) continue;");
  Index first = 0;
  for (const Section& section : kernel.sections) {
    const Index end = first + ceil_div(section.features, width_of(section));
    const bool is_last = &section == &kernel.sections.back();
    out.open("{}", is_last ? "" : fmt::format("if (place.features < {})", out.text(end)));
    out.line("const idx first_feature = (place.features - {}) * {};", out.text(first), width_of(section));
    work(section);
    if (!is_last) out.line("continue;");
    out.close();
    first = end;
  }
  out.close();
}

void Tiling::declare_ring(int barriers_at, size_t maps, const std::function<void()>& more) const {
  out.line("u64* const barriers = scratch<u64>(block_memory() + {});", barriers_at);
  out.line("Ring<{}, {}> ring{{block_memory(), barriers}};", schedule.stages, ring_bytes() / schedule.stages);
  out.open("if (thread_index() == 0)");
  for (size_t map = 0; map < maps; ++map) out.line("fetch_map(map{});", map);
  const int fillers =
      (schedule.loads_by_maps_alone() ? 0 : schedule.loaders()) + (out.target().has_warp_groups ? 1 : 0);
  out.line("STEPS({}) barrier_init(barriers + step, {});", schedule.stages, fillers);
  out.line("STEPS({0}) barrier_init(barriers + {0} + step, {1});", schedule.stages,
           schedule.multipliers() / kWarp * sharers);
  if (more) more();
  if (out.target().has_warp_groups) out.line("show_barriers_to_cluster();");
  out.close();
  out.line("{}", sharers > 1 ? "sync_cluster();" : "sync_block();");
}

void Tiling::declare_turns(const Product& product) const {
  const Index all =
      ceil_div(product.depth, schedule.panels * Tiles::kRowBytes / size_of(kernel.scalars[product.weight].dtype));
  if (slices == 1) return out.line("const idx first_turn = 0, turns = {};", out.text(all));
  out.line("const idx first_turn = slice * {0}, turns = least({0}, {1} - first_turn);", out.text(ceil_div(all, slices)),
           out.text(all));
}

}  // namespace cupola::cuda
