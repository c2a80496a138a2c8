// The biases that a block keeps in shared memory for its later sequences. A slot has one tile's, in the order in which
// the threads hold their scores: a pair for each thread, and then each thread's next pair.
#include "kernels/cuda/attention/tiles.h"

namespace cupola::cuda {
namespace {

constexpr int kRun = 8;  // The keys that neighbouring threads look up. With fewer, their indices take more cache lines.

// A warp fills what its own threads read.
void fill_slot(const AttentionTiles& tiles, const Index& first_line) {
  Writer& out = tiles.out;
  const bool is_by_keys = tiles.kernel.is_by_keys();
  const int lines = tiles.lines_in_warp();
  const int runs = (is_by_keys ? TiledAttention::kRowsInWarp : lines) / kRun;
  const int steps = TiledAttention::kRowsInWarp * lines / kWarp;
  out.hold_faults();
  out.open("STEPS({})", steps);
  const Index step = out.variable("step", steps);
  const Index thread = out.define("thread", kWarp, "thread_index() % 32");
  const Index query = step / runs * (kWarp / kRun) + thread / kRun;
  const Index key = step % runs * kRun + thread % kRun;
  const Index& row = is_by_keys ? key : query;
  const Index& column = is_by_keys ? query : key;

  const Index held = tiles.position_of(tiles.first_row + tiles.row_warp * TiledAttention::kRowsInWarp + row);
  const Index line = min(first_line + tiles.key_warp * lines + column, tiles.length() - 1);
  Body body(out, is_by_keys ? Points{line, held} : Points{held, line});
  const Index pair = column / 8 * 2 + row / 8;
  const Index reader = row % 8 * 4 + column % 8 / 2;
  const std::string place = out.text((pair * tiles.schedule.threads() + reader - thread) * 2 + column % 2);
  for (const ScalarId id : tiles.schedule.kept) out.line("kept{}[{}] = get({}, 0);", id, place, body.value(id).name);
  out.close();
  out.release_faults();
}

}  // namespace

void keep_biases(const AttentionTiles& tiles, const Index& first_line) {
  Writer& out = tiles.out;
  const TiledAttention& schedule = tiles.schedule;
  if (schedule.kept.empty()) return;
  out.line("u8* const slot = block_memory() + {} + kept_tiles.slot_of(tile) * {};", schedule.kept_at(tiles.kernel),
           schedule.kept_tile_bytes(tiles.kernel));
  for (int offset = 0; const ScalarId id : schedule.kept) {
    const DType dtype = tiles.kernel.scalars[id].dtype;
    out.line("{0}* const kept{1} = scratch<{0}>(slot + {2}) + 2 * thread_index();", name_of(dtype), id, offset);
    offset += schedule.rows * schedule.streamed * size_of(dtype);
  }
  out.open("if (kept_tiles.lacks(tile))");
  out.line("sync_warp();");
  fill_slot(tiles, first_line);
  out.line("sync_warp();");
  out.close();
}

void bind_kept_biases(const AttentionTiles& tiles, Body& body) {
  const int lanes = body.points().lanes;
  for (const ScalarId id : tiles.schedule.kept) {
    body.bind(id, {fmt::format("load<{}, {}>(kept{} + own / 2 * {} + odd)", lanes,
                               lanes * size_of(tiles.kernel.scalars[id].dtype), id, 2 * tiles.schedule.threads()),
                   lanes});
  }
}

}  // namespace cupola::cuda
