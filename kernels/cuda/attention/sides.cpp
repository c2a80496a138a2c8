// Side products. They come first in a tile's work, so their lines need no stages: the next arrive during the rest.
#include "kernels/cuda/attention/tiles.h"

namespace cupola::cuda {
namespace {

using Side = node::Attention::Side;

constexpr int kWarpBytes = TiledAttention::kRowsInWarp * TiledAttention::kLineBytes;

// One side's two tiles.
struct SideTiles {
  const AttentionTiles& tiles;
  int number;
  const AttentionKernel::Side& side = tiles.kernel.sides[number];
  std::array<int, 2> counts = tiles.schedule.side_lines(tiles.kernel, side);

  bool first_is_held() const { return (side.kind == Side::ByKey) == tiles.kernel.is_by_keys(); }
  bool is_held(int which) const { return which == 0 ? first_is_held() : side.kind == Side::Direct && !first_is_held(); }

  std::string memory(int which) const {
    return fmt::format("block_memory() + {}",
                       tiles.schedule.side_at(tiles.kernel, number) + which * tiles.bytes(counts[0], side.width));
  }

  void load(int which, const Index& first_line) const {
    Lines lines{Lines::kFirstSide + 2 * number + which, counts[which], first_line, tiles.length()};
    if (is_held(which)) {
      lines.first = tiles.first_row;
      lines.length = tiles.rows();
    } else if (which == 1 && side.kind != Side::Direct) {
      lines.first = first_is_held() ? first_line - tiles.first_row + tiles.rows() - tiles.schedule.rows
                                    : tiles.first_row - first_line + tiles.length() - tiles.schedule.streamed;
      lines.length = tiles.rows() + tiles.length() - 1;
      lines.clamps = true;
    }
    load_lines(tiles, lines, memory(which));
  }

  void multiply() const {
    Writer& out = tiles.out;
    out.line("f32 side{}[{}];", number, tiles.lines_in_warp() / 2);
    const auto of_warp = [&](int which) { return fmt::format("{} + row_warp * {}", memory(which), kWarpBytes); };
    // The tile whose lines are the rows of the warp's product.
    const int left = first_is_held() ? 0 : 1;
    const std::string product = product_in_warp(tiles, counts[left], counts[1 - left], side.width);
    if (side.kind == Side::Direct) return out.line("{}(side{}, {}, {});", product, number, of_warp(left), memory(1 - left));
    const std::string call = fmt::format("[](f32 (&band)[{}], const u8* a, const u8* b) {{ {}(band, a, b); }}", first_is_held() ? tiles.lines_in_warp() / 2 + 8 : 8, product);
    if (!first_is_held()) return out.line("side_of_streamed(side{}, {}, {}, {});", number, memory(0), of_warp(1), call);
    out.line("side_of_held(side{}, {}, {} + ({} - row_warp) * {}, {});", number, of_warp(0), memory(1),
             tiles.schedule.rows / TiledAttention::kRowsInWarp - 1, kWarpBytes, call);
  }
};

void load_sides(const AttentionTiles& tiles, bool held, const Index& first_line) {
  for (int number = 0; number < std::ssize(tiles.kernel.sides); ++number) {
    const SideTiles side{tiles, number};
    for (const int which : {0, 1}) {
      if (side.is_held(which) == held) side.load(which, first_line);
    }
  }
}

}  // namespace

void start_sides(const AttentionTiles& tiles) {
  Writer& out = tiles.out;
  if (tiles.kernel.sides.empty()) return;
  load_sides(tiles, true, 0);
  out.open("const auto load_sides = [&](idx tile)");
  load_sides(tiles, false, tiles.first_line_of(out.variable("tile", tiles.tiles())));
  out.close(";");
  out.line("if (queue.entries[0] >= 0) load_sides({});", tiles.tile_of("queue.entries[0]"));
}

void multiply_sides(const AttentionTiles& tiles) {
  Writer& out = tiles.out;
  if (tiles.kernel.sides.empty()) return;
  for (int number = 0; number < std::ssize(tiles.kernel.sides); ++number) SideTiles{tiles, number}.multiply();
  out.line("sync_block();");
  out.line("if (next >= 0) load_sides({});", tiles.tile_of("next"));
  out.line("commit_copies();");
}

void bind_sides(const AttentionTiles& tiles, Body& body) {
  const int lanes = body.points().lanes;
  for (int number = 0; const AttentionKernel::Side& side : tiles.kernel.sides) {
    tiles.out.line("Vec<f32, {}> of_side{};", lanes, number);
    tiles.out.line("LANES({0}) set(of_side{1}, lane, side{1}[own + lane]);", lanes, number);
    body.bind(side.product, {fmt::format("of_side{}", number++), lanes});
  }
}

}  // namespace cupola::cuda
