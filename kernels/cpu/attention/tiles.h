#pragma once

#include <functional>

#include "kernels/body.h"
#include "kernels/cpu/phases.h"
#include "scheduler/cpu/schedule.h"

// What the passes of attention share. A row is a query of one of the heads that share a key head. A tile is the `rows`
// rows from `first_row` on by the `keys` keys from `first_key` on, and the array `scores` holds a number for each pair.
namespace cupola::cpu {

// One vector of a tile's scores, in its row `row`.
struct ScoreRun {
  Body& body;          // It has the products.
  std::string offset;  // C++ for its place in an array of floats like `scores`.
  bool is_mixed;
};

struct AttentionTiles {
  // Tiles start at multiples of this, so a row meets its keys in the same company however long the sequence is.
  static constexpr int kKeys = 64;

  enum class Packed : uint8_t {
    Rows,         // For the left of a product over the elements,
    Panel,        // and for its right.
    RowsAcross,   // For the left of a product over the positions,
    PanelAcross,  // and for its right.
  };

  Writer& out;
  const AttentionKernel& kernel;
  int lanes;
  std::array<int, 3> classes;  // As in BlockedAttention.

  Index keys() const { return out.with_multiples(kernel.keys); }
  std::string vector() const { return vector_type(DType::F32, lanes); }
  int vectors_in(int width) const { return (width + lanes - 1) / lanes; }
  // C++ for the words from one of such Packed::Rows to the next.
  std::string pitch(int width) const;
  // C++ for what takes a slot to base 2.
  std::string scale() const;

  // In blocks.cpp. Opens the phase, in which each head has so many blocks, and gives the block's number among those.
  Index open_blocks(Phases& phases, const Index& blocks, const Index& scores_in_block) const;
  void close_blocks(Phases& phases) const;
  // Declares `member`, and gives the query.
  Index place_row(std::string_view row) const;

  void declare_packed(std::string_view name, int positions, int width) const;
  // Pack `count` rows from `first` on, or the tile's keys.
  void pack_rows(std::string_view name, Packed as, ScalarId value, int width, std::string_view first = "first_row",
                 std::string_view count = "rows") const;
  void pack_keys(std::string_view name, Packed as, ScalarId value, int width) const;

  // Packs `count` lines from `first` on, of so many. Those beyond either end repeat it.
  void pack_lines(std::string_view name, Packed as, ScalarId value, int width, std::string_view first,
                  std::string_view count, const Index& lines) const;

  // In sides.cpp. The first declares the tile's side products, which are like `scores`.
  void multiply_sides() const;
  void bind_sides(Body& body, std::string_view offset) const;

  // Declares `is_mixed` for the tile, or goes on with the loop around it if the mask hides it all.
  void skip_if_hidden() const;
  // Prints loops over the tile's scores. Unless `is_plain_too`, they run only if the mask hides some.
  void for_each_run(bool is_plain_too, const std::function<void(const ScoreRun&)>& print) const;
  // C++ for the run's scores, which are minus infinity past the last key, or as weights 0.
  std::string slot_of(const ScoreRun& run) const;
  // Prints a loop over the vectors of a line of results. `vector` counts them, for `bind`.
  void store_line(const Index& position, int width, const std::vector<int>& stores,
                  const std::function<void(Body&)>& bind) const;
};

// The rows of a block that holds rows, which it works through in strips.
struct RowBlock {
  static constexpr int kStrip = 24;  // Four register tiles.

  int rows;   // At most. The block has `held` rows from `first_held` on.
  int strip;  // At most.

  RowBlock(const AttentionTiles& tiles, Phases& phases);

  // Opens loops over the tiles that are needed, in which the first row is `strip` among the block's. `pack` is printed
  // where it runs once for all the strips of the same keys.
  void open_tiles(const AttentionTiles& tiles, const std::function<void()>& pack) const;
  static void close_tiles(const AttentionTiles& tiles);
};

void print_forward(const AttentionTiles& tiles, Phases& phases);
void print_backward(const AttentionTiles& tiles, AttentionKernel& kernel, Phases& phases);

}  // namespace cupola::cpu
