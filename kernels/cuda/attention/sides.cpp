// Side products. They come first in a tile's work, so their lines need no stages: the next arrive during the rest.
#include "kernels/cuda/attention/tiles.h"

namespace cupola::cuda {
namespace {

using Side = node::Attention::Side;

constexpr int kRun = TiledAttention::kRowsInWarp;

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

  void load(int which, const Index& tile) const {
    if (which == 1 && side.kind != Side::Direct) return load_diagonals(tile);
    const int operand = Lines::kFirstSide + 2 * number + which;
    load_lines(tiles,
               is_held(which) ? Lines{operand, counts[which], tiles.first_row, tiles.rows()}
                              : Lines{operand, counts[which], tile * tiles.schedule.streamed, tiles.length()},
               memory(which));
  }

  // From one tile to the next, the diagonals move on by a part as long as the tile. Only that one is then loaded.
  int parts() const { return counts[1] / tiles.schedule.streamed; }
  Index first_slot(const Index& tile) const { return (first_is_held() ? tile : tile * (parts() - 1)) % parts(); }

  void load_diagonals(const Index& tile) const {
    Writer& out = tiles.out;
    const int lines = tiles.schedule.streamed;
    const Index first = first_is_held() ? tile * lines - tiles.first_row + tiles.rows() - tiles.schedule.rows
                                        : tiles.first_row - tile * lines + tiles.length() - lines;
    out.line("UNROLL(1)");
    if (first_is_held()) {
      out.open("for (idx part = follows ? {} : 0; part < {}; ++part)", parts() - 1, parts());
    } else {
      out.open("for (idx part = 0; part < (follows ? 1 : {}); ++part)", parts());
    }
    const Index part = out.variable("part", parts());
    load_lines(tiles,
               {.operand = Lines::kFirstSide + 2 * number + 1,
                .count = lines,
                .first = first + part * lines,
                .length = tiles.rows() + tiles.length() - 1,
                .clamps = true,
                .in_panel = counts[1]},
               memory(1) + " + " + out.text((first_slot(tile) + part) % parts() * lines * TiledAttention::kLineBytes));
    out.close();
  }

  void multiply(const Index& tile) const {
    Writer& out = tiles.out;
    const int lines = tiles.schedule.streamed;
    out.line("f32 side{}[{}];", number, lines / 2);
    // The tile whose lines are the rows of the warp's product.
    const int left = first_is_held() ? 0 : 1;
    const std::string product = product_in_warp(tiles, counts[left], counts[1 - left], side.width);
    const std::string rows = fmt::format("{} + row_warp * {}", memory(left), kRun * TiledAttention::kLineBytes);
    if (side.kind == Side::Direct) return out.line("{}(side{}, {}, {});", product, number, rows, memory(1 - left));

    out.open("");
    const Index run = first_is_held() ? tiles.schedule.rows / kRun - 1 - tiles.row_warp : tiles.row_warp;
    out.line("const CircularLines<{}> diagonals = {{{}, u32({})}};", counts[1], memory(1),
             out.text(first_slot(tile) * lines + run * kRun));
    if (first_is_held()) {
      out.line("f32 band[{}];", (lines + kRun) / 2);
      out.line("{}(band, {}, diagonals);", product, rows);
    } else {
      out.line("f32 band[{}][2][8];", lines / kRun);
      if (const DType dtype = tiles.kernel.dtype(); is_half(dtype)) {
        out.line("multiply_band<{}, {}>(band, diagonals, {});", dtype == DType::BF16, side.width, memory(0));
      } else {
        out.line(
            "STEPS({0}) LANES(2) {1}(band[step][lane], line_at(diagonals, ({0} - 1 - step + lane) * {2}), line_at({3}, "
            "step * {2}));",
            lines / kRun, product, kRun, memory(0));
      }
    }
    out.line("side_of_{}(side{}, band);", first_is_held() ? "held" : "streamed", number);
    out.close();
  }
};

void load_sides(const AttentionTiles& tiles, bool held, const Index& tile) {
  for (int number = 0; number < std::ssize(tiles.kernel.sides); ++number) {
    const SideTiles side{tiles, number};
    for (const int which : {0, 1}) {
      if (side.is_held(which) == held) side.load(which, tile);
    }
  }
}

}  // namespace

void start_sides(const AttentionTiles& tiles) {
  Writer& out = tiles.out;
  if (tiles.kernel.sides.empty()) return;
  load_sides(tiles, true, 0);
  out.open("const auto load_sides = [&](idx tile, bool follows)");
  load_sides(tiles, false, out.variable("tile", tiles.tiles()));
  out.close(";");
  out.line("if (queue.entries[0] >= 0) load_sides({}, false);", tiles.tile_of("queue.entries[0]"));
}

void multiply_sides(const AttentionTiles& tiles) {
  Writer& out = tiles.out;
  if (tiles.kernel.sides.empty()) return;
  for (int number = 0; number < std::ssize(tiles.kernel.sides); ++number)
    SideTiles{tiles, number}.multiply(out.variable("tile", tiles.tiles()));
  out.line("sync_block();");
  out.line("if (next >= 0) load_sides({0}, {0} == tile + 1);", tiles.tile_of("next"));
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
