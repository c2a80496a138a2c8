// A block holds some rows, and takes the tiles of keys that they need in order, with a running softmax.
#include "kernels/cpu/attention/tiles.h"

namespace cupola::cpu {
namespace {

using Packed = AttentionTiles::Packed;

constexpr int kKeys = AttentionTiles::kKeys;

void weigh(const AttentionTiles& tiles) {
  Writer& out = tiles.out;
  const AttentionKernel& kernel = tiles.kernel;
  tiles.for_each_run(kernel.score != kernel.product, [&](const ScoreRun& run) {
    const std::string slot = tiles.slot_of(run);
    out.line("store<4>((f32*)scores + {}, {});", run.offset, slot);
  });
  out.open("for (idx row = 0; row < rows; ++row)");
  if (!(tiles.keys() % kKeys == 0)) {
    out.line("if (keys < {}) LANES({}) scores[row][lane] = hidden_from(scores[row][lane], keys - lane * {});", kKeys,
             kKeys / tiles.lanes, tiles.lanes);
  }
  out.line("softmax[strip + row].weigh(scores[row], sums[strip + row], {});", tiles.scale());
  out.close();
  if (!kernel.has_dropout()) return;
  tiles.for_each_run(true, [&](const ScoreRun& run) {
    const std::string dropout = run.body.vector(kernel.dropout);
    out.line("store<4>((f32*)scores + {}, mul(products, {}));", run.offset, dropout);
  });
}

void store_rows(const AttentionTiles& tiles) {
  Writer& out = tiles.out;
  const AttentionKernel& kernel = tiles.kernel;
  std::vector<int> outputs;
  std::vector<int> statistics;
  for (const int number : all_stores(kernel))
    (kernel.stores[number].per_column ? outputs : statistics).push_back(number);
  out.open("for (idx row = 0; row < held; ++row)");
  const Index query = tiles.place_row("first_held + row");
  out.line("const Vec<f32, 1> total = sum_of_lanes(softmax[row].totals);");
  tiles.store_line(query, kernel.value_width, outputs, [&](Body& body) {
    body.bind(kernel.output, {"normalised(sums[row][vector], total)", tiles.lanes});
    body.bind(kernel.total, {"total", 1});
  });
  Body body(out, {query, 0});
  body.bind(kernel.peak, {"literal(total.v == total.v ? softmax[row].peak : total.v)", 1});
  body.bind(kernel.total, {"total", 1});
  body.store(statistics);
  out.close();
}

}  // namespace

void print_forward(const AttentionTiles& tiles, Phases& phases) {
  Writer& out = tiles.out;
  const AttentionKernel& kernel = tiles.kernel;
  const RowBlock block(tiles, phases);
  tiles.declare_packed("queries", block.rows, kernel.width);
  tiles.declare_packed("key_panel", kKeys, kernel.width);
  tiles.declare_packed("value_panel", kKeys, kernel.value_width);
  const int vectors = tiles.vectors_in(kernel.value_width);
  out.line("{} scores[{}][{}], sums[{}][{}];", tiles.vector(), block.strip, kKeys / tiles.lanes, block.rows, vectors);
  out.line("RunningSoftmax<{}, {}> softmax[{}];", kernel.settings.scale.has_value(), tiles.lanes, block.rows);
  out.open("for (idx row = 0; row < held; ++row)");
  out.line("softmax[row] = softmax[row].start();");
  out.line("LANES({}) sums[row][lane] = {}{{}};", vectors, tiles.vector());
  out.close();
  tiles.pack_rows("queries", Packed::Rows, kernel.query, kernel.width, "first_held", "held");

  block.open_tiles(tiles, [&] {
    tiles.pack_keys("key_panel", Packed::Panel, kernel.key, kernel.width);
    tiles.pack_keys("value_panel", Packed::PanelAcross, kernel.value, kernel.value_width);
  });
  out.line("multiply_packed<kFactors, {0}>(scores, queries + strip * ({0}), rows, key_panel, {1}, false);",
           tiles.pitch(kernel.width), kernel.width);
  tiles.multiply_sides();
  weigh(tiles);
  out.line(
      "multiply_packed<kFactors, {}>(sums + strip, as_rows<kFactors>(scores, rows), rows, value_panel, keys, true);",
      kKeys);
  RowBlock::close_tiles(tiles);
  store_rows(tiles);
  tiles.close_blocks(phases);
}

}  // namespace cupola::cpu
