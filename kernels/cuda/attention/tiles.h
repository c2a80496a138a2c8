#pragma once

#include <functional>

#include "kernels/cuda/function.h"
#include "scheduler/cuda/schedule.h"

namespace cupola::cuda {

// What the parts of the attention printers share. A block holds some lines in shared memory, its rows, and others go by
// them in tiles. The text declares `batch`, `key_head`, `row_tile`, `split`, `row_warp` and `key_warp`.
struct AttentionTiles {
  Writer& out;
  const AttentionKernel& kernel;
  const TiledAttention& schedule;
  Index head;  // Counted through all batches. A block that keeps biases has none.
  Index first_row;
  Index split;
  Index row_warp;
  Index key_warp;

  Index heads() const { return kernel.batches * kernel.key_heads; }
  Index rows() const { return out.with_multiples(kernel.held_lines()); }
  // Of the lines that go by. In the pass by keys, the members of a group take turns with a tile each.
  Index length() const { return out.with_multiples(kernel.streamed_lines()); }
  int turns() const { return kernel.is_by_keys() ? kernel.group : 1; }
  Index tiles() const { return ceil_div(length(), schedule.streamed) * turns(); }
  // A bundle is one key head of as many sequences as a block takes.
  Index bundles() const { return ceil_div(kernel.batches, schedule.sequences) * kernel.key_heads; }
  Index blocks() const { return bundles() * ceil_div(rows(), schedule.rows) * schedule.splits; }
  bool has_ragged_rows() const { return rows().known_multiple() % schedule.rows != 0; }
  bool has_ragged_tile() const { return length().known_multiple() % schedule.streamed != 0; }
  bool is_scaled() const { return kernel.settings.scale.has_value(); }
  int lines_in_warp() const { return schedule.streamed / schedule.key_warps; }
  int bytes(int lines, int width) const { return TiledAttention::tile_bytes(kernel, lines, width); }

  // Gives the row's query or key, and declares the query's `member`. A row past the end stands for the last.
  Index position_of(const Index& row) const {
    Index within = min(row, rows() - 1);
    if (kernel.is_by_keys()) return within;
    out.line("const idx member = {};", out.text(within % kernel.group));
    return within / kernel.group;
  }
  // Gives the tile's first line, and declares the `member` whose queries it has.
  Index first_line_of(const Index& tile) const {
    if (kernel.is_by_keys()) out.line("const idx member = {};", out.text(tile % turns()));
    return tile / turns() * schedule.streamed;
  }
  // C++ for the number of the tile that an entry of the TileQueue stands for.
  std::string tile_of(std::string_view entry) const {
    return fmt::format("{} / 2 * {} + split", entry, schedule.splits);
  }
  // A thread has two rows. The text must have declared `quad`.
  Index own_row(const Index& half) const {
    return first_row + row_warp * TiledAttention::kRowsInWarp + out.variable("quad", 8) + half * 8;
  }
};

// In ring.cpp.
// Declares `batch` and `key_head`, of the head with that number.
Index place_head(const AttentionTiles& tiles, const Index& number);
// Declares the block's and the thread's place, and sets up the barriers. It reads nothing.
AttentionTiles place_block(Writer& out, const AttentionKernel& kernel, const TiledAttention& schedule);
// Opens the loop over the block's sequences, if it may have several, and starts to load the rows and the first tiles.
void start_sequence(const AttentionTiles& tiles);
void finish_sequence(const AttentionTiles& tiles);
// Opens the loop over the tiles that are needed, and gives the first line of each. Its lines are at `streamed`.
Index open_tile_loop(const AttentionTiles& tiles);
// Declares the rows' products with the tile's lines, and meanwhile starts to load a later tile: `scores`, and if it is
// asked for, `pulls`, which are those of the output's gradient and the values.
void multiply_lines(const AttentionTiles& tiles, bool with_pulls);
// Declares the array as the tensor cores take it, with "rounded_" before its name. F32 needs none.
void round_weights(const AttentionTiles& tiles, std::string_view weights);
// An array of F32 `sums` that the `weights` times the tile's first or second lines are added to.
struct WeightedSum {
  std::string_view sums;
  std::string_view weights;
  bool of_second = false;
};
void add_lines(const AttentionTiles& tiles, const std::vector<WeightedSum>& sums);
// C++ for the function that multiplies a warp's 16 lines by others, from tiles that have so many.
std::string product_in_warp(const AttentionTiles& tiles, int rows, int lines, int width);
// The length of an array of sums.
int sums_in_thread(const AttentionTiles& tiles, int width);
// C++ for the softmax's scale times log2(e).
std::string scale_in_base_2(const AttentionTiles& tiles);

// In loads.cpp. These start to fill a tile in shared memory.
struct Lines {
  // In the order of TiledAttention::copies.
  enum Operand : uint8_t { kQuery, kKey, kValue, kOutputGradient, kFirstSide };

  int operand;
  int count;
  Index first;
  Index length;  // Lines from there on become zeros, or if `clamps`, those beyond either end repeat it.
  bool is_held = false;
  bool clamps = false;
  int in_panel = count;  // They may be a part of their tile.
};
void load_lines(const AttentionTiles& tiles, const Lines& lines, std::string_view to);
void load_rows(const AttentionTiles& tiles);
// Declares load_tile(stage, tile), which all threads call, or with tensor maps one warp.
void define_tile_loads(const AttentionTiles& tiles);
std::vector<TensorMapSource> tensor_maps_of(const AttentionTiles& tiles);
// Of the pass by keys: C++ for where a stage has its queries' peaks, log totals and deltas, one kind after another.
std::string statistics_at(const AttentionTiles& tiles, std::string_view stage);

// In sides.cpp. The first loads the lines that the block holds, and declares load_sides(tile) for the others.
void start_sides(const AttentionTiles& tiles);
// Declares the side products of the tile, like `scores`, and starts to load the lines for the next.
void multiply_sides(const AttentionTiles& tiles);
// For a body in a loop over the thread's scores.
void bind_sides(const AttentionTiles& tiles, Body& body);

// In kept_biases.cpp.
// Computes the schedule's kept scalars for the tile, unless an earlier sequence has left them.
void keep_biases(const AttentionTiles& tiles, const Index& first_line);
// For a body in a loop over the thread's scores.
void bind_kept_biases(const AttentionTiles& tiles, Body& body);

// In slots.cpp.
// Declares look(turn), as TileQueue takes it.
void define_look(const AttentionTiles& tiles);

// One or two neighbours among a thread's scores, from number `own` on, in its row number `half`.
struct ScorePlace {
  Body& body;         // It has the kernel's product bound.
  Index line;         // Within the tile.
  std::string score;  // C++ for each lane's, which is minus infinity past the tile's end, or as a weight 0.
  bool is_mixed = false;
};
// Prints a loop over the thread's `scores` for tiles that are mixed, and one for the others.
// With `changes_only`, a loop is left out if its slot is just the product.
void for_each_score(const AttentionTiles& tiles, const Index& first_line, bool changes_only,
                    const std::function<void(const ScorePlace&)>& print);
// Multiplies the weights in `scores` by the dropout.
void drop_weights(const AttentionTiles& tiles, const Index& first_line);

// In sums.cpp, for a backward pass's row_stores and sum_stores. They are called in this order.
void declare_sums(const AttentionTiles& tiles);
void start_sums_of_tile(const AttentionTiles& tiles);
// `is_seen` is C++ for whether the lane's score counts.
void take_amounts(const AttentionTiles& tiles, Body& body, std::string_view is_seen);
void finish_sums_of_tile(const AttentionTiles& tiles, const Index& first_line);
// These two are for the row number `half`. All threads call the first, whether they have such a row or not.
void finish_sums_of_row(const AttentionTiles& tiles);
void store_row_sums(const AttentionTiles& tiles, const Index& query);

Printed print_forward(Writer& out, const AttentionKernel& kernel, const TiledAttention& schedule);
Printed print_backward(Writer& out, const AttentionKernel& kernel, const TiledAttention& schedule);

}  // namespace cupola::cuda
