// The loop bodies in an attention kernel: its table of blocks, and its slots.
#include <numeric>

#include "kernels/cuda/attention/tiles.h"

namespace cupola::cuda {
namespace {

// Opens a loop over the blocks that `length` neighbours may touch. The first of those is a multiple of `alignment`.
// The count is fixed, so that all the loads are under way at once, and the last block may come several times.
Index open_blocks(Writer& out, const std::string& name, const Index& first, const Index& last, int64_t length,
                  int64_t alignment, int64_t block) {
  const int64_t count = (block - std::gcd(alignment, block) + length - 1) / block + 1;
  out.line("UNROLL(8)");
  out.open("for (idx {0} = 0; {0} < {1}; ++{0})", name, count);
  return min(first / block + out.variable(name, count), last / block);
}

// Loops over the blocks that the block's rows and the tile touch, and gives their place in the table.
Points open_table_loops(const AttentionTiles& tiles, const Index& first_line) {
  Writer& out = tiles.out;
  const AttentionKernel& kernel = tiles.kernel;
  const TiledAttention& schedule = tiles.schedule;
  const node::Attention& settings = kernel.settings;
  const Index last_row = min(tiles.first_row + schedule.rows - 1, tiles.rows() - 1);
  const Index last_line = min(first_line + schedule.streamed - 1, tiles.length() - 1);
  const int64_t most_queries = kernel.queries.range().high;
  if (kernel.is_by_keys()) {
    out.open("");
    const Index down =
        open_blocks(out, "down", first_line, last_line, std::min<int64_t>(schedule.streamed, most_queries),
                    schedule.streamed, settings.block_queries);
    return {down,
            open_blocks(out, "across", tiles.first_row, last_row, schedule.rows, schedule.rows, settings.block_keys)};
  }
  const auto varies_by_member = [&](ScalarId id) {
    return depends_on(kernel, id, Role::Outer, static_cast<int>(Outer::Member));
  };
  out.open("for (idx member = 0; member < {}; ++member)",
           varies_by_member(kernel.needed) || varies_by_member(kernel.mixed) ? kernel.group : 1);
  const bool has_whole_groups = schedule.rows % kernel.group == 0;
  const int64_t queries = schedule.rows / kernel.group + (has_whole_groups ? 0 : 2);
  const Index down =
      open_blocks(out, "down", tiles.first_row / kernel.group, last_row / kernel.group, std::min(queries, most_queries),
                  has_whole_groups ? queries : 1, settings.block_queries);
  return {down,
          open_blocks(out, "across", first_line, last_line, schedule.streamed, schedule.streamed, settings.block_keys)};
}

struct Sweep {
  ScalarId slot;
  bool is_mixed;
};

void sweep_scores(const AttentionTiles& tiles, const Index& first_line, const Sweep& sweep,
                  const std::function<void(const ScorePlace&)>& print) {
  Writer& out = tiles.out;
  const int steps = tiles.lines_in_warp() / 8;
  const bool may_be_ragged = sweep.is_mixed && tiles.has_ragged_tile();
  const int lanes = may_be_ragged && tiles.length().known_multiple() % 2 != 0 ? 1 : 2;
  out.hold_faults();
  out.line("UNROLL({})", 4 * steps / lanes);
  out.open("for (int own = 0; own < {}; own += {})", 4 * steps, lanes);
  const Index in_tile = tiles.key_warp * tiles.lines_in_warp() + out.variable("pair", 4) * 2 +
                        out.define("run", steps, "own / 4") * 8 + out.define("odd", 3 - lanes, "own % 2");
  const Index held = tiles.position_of(tiles.own_row(out.define("half", 2, "own / 2 % 2")));
  const Index line = first_line + in_tile;
  const Index within = may_be_ragged ? min(line / lanes, tiles.length() / lanes - 1) * lanes : line;
  Body body(out, tiles.kernel.is_by_keys() ? Points{within, held, Points::Along::Rows, lanes}
                                           : Points{held, within, Points::Along::Columns, lanes});
  out.line("Vec<f32, {}> product;", lanes);
  out.line("LANES({}) set(product, lane, scores[own + lane]);", lanes);
  body.bind(tiles.kernel.product, {"product", lanes});
  bind_sides(tiles, body);
  bind_kept_biases(tiles, body);
  std::string score = fmt::format("get({}, lane)", body.vector(sweep.slot));
  if (may_be_ragged) {
    const std::string place = out.text(line);
    score = fmt::format("{} < {} ? {} : {}", place, out.text(tiles.length()), score,
                        tiles.kernel.is_weighted() ? "0" : "minus_infinity()");
  }
  print({body, in_tile, score, sweep.is_mixed});
  out.close();
  out.release_faults();
}

}  // namespace

void define_look(const AttentionTiles& tiles) {
  Writer& out = tiles.out;
  const TiledAttention& schedule = tiles.schedule;
  out.open("const auto look = [&](idx turn)");
  const Index first_line = tiles.first_line_of(
      out.define("tile", tiles.tiles(), out.text(out.variable("turn", tiles.tiles()) * schedule.splits + tiles.split)));
  out.line("u32 state = {};",
           tiles.has_ragged_tile()
               ? fmt::format("{} > {} ? 2 : 0", out.text(first_line + schedule.streamed), out.text(tiles.length()))
               : "0");
  Body body(out, open_table_loops(tiles, first_line));
  const std::string needed = body.value(tiles.kernel.needed).name;
  out.line("state |= u32(get({}, 0)) | u32(get({}, 0)) << 1;", needed, body.value(tiles.kernel.mixed).name);
  for (int loop = 0; loop < 3; ++loop) out.close();
  out.line("return state;");
  out.close(";");
}

void for_each_score(const AttentionTiles& tiles, const Index& first_line, bool changes_only,
                    const std::function<void(const ScorePlace&)>& print) {
  Writer& out = tiles.out;
  const AttentionKernel& kernel = tiles.kernel;
  const bool may_be_mixed = kernel.masked != kernel.score ||
                            (kernel.backward && kernel.backward->masked_slope != kernel.backward->slope) ||
                            tiles.has_ragged_tile();
  if (may_be_mixed) {
    out.open("if (is_mixed)");
    sweep_scores(tiles, first_line, {kernel.masked, true}, print);
  }
  if (!changes_only || kernel.score != kernel.product) {
    if (may_be_mixed) out.otherwise();
    sweep_scores(tiles, first_line, {kernel.score, false}, print);
  }
  if (may_be_mixed) out.close();
}

void drop_weights(const AttentionTiles& tiles, const Index& first_line) {
  sweep_scores(tiles, first_line, {tiles.kernel.product, true}, [&](const ScorePlace& place) {
    const std::string dropout = place.body.vector(tiles.kernel.dropout);
    tiles.out.line("LANES({}) scores[own + lane] *= get({}, lane);", place.body.points().lanes, dropout);
  });
}

}  // namespace cupola::cuda
