#pragma once

#include <algorithm>
#include <array>
#include <variant>

#include "ir/kernel/kernel.h"
#include "scheduler/addressing.h"
#include "scheduler/target.h"

// The families of CUDA schedules. In each, `vector` is how many neighbouring elements a thread handles at once,
// `steps` how many vectors it has under way, and `threads` the size of a block.
namespace cupola::cuda {

struct Pointwise {
  int vector = 1;
  int steps = 1;
  int threads = 1;
  bool operator==(const Pointwise&) const = default;
};

// Pointwise, over the parts of a kernel that has them.
struct MultiTensor : Pointwise {};

// Pointwise, where rows are added to places that an index gives. A thread's steps are the same elements of neighbouring
// rows, and those with one place share an atomic.
struct ScatteredRows : Pointwise {
  int64_t width = 1;
  bool operator==(const ScatteredRows&) const = default;
};

// Pointwise, with transposed loads going through shared memory.
struct Tiled {
  int vector = 1;
  int threads = 1;
  // Those loads are contiguous along an axis of `height` elements, `stride` rows apart.
  Index stride;
  Index height;
  std::vector<ScalarId> transposed;
  bool operator==(const Tiled&) const = default;
};

// Pointwise, where neighbouring points share loads. A thread's steps are neighbours along one axis.
struct Stencil {
  int vector = 1;
  int steps = 1;
  int threads = 1;
  Shape extents;      // The axes of the kernel's rows. The vector divides the last.
  int axis = -1;      // Of the steps, if there are any. It has at least that many places.
  int64_t strip = 0;  // If not 0, threads take so many vectors of the last axis, and then go on to the next pixel.
  bool operator==(const Stencil&) const = default;
};

// What the families that work along rows have in common.
struct RowLanes {
  static constexpr int vector = kRowVector;
  int threads = 1;
  int lanes = 1;  // The virtual lanes that share one row. They fix its order of summation.
  bool operator==(const RowLanes&) const = default;
};

// A row is read once and held in registers through every stage.
struct PersistentRows : RowLanes {
  int steps = 1;
  int cluster = 1;     // Blocks that share a row.
  int rows_ahead = 0;  // Which later row the cache is asked to fetch; 0 for none.
  // How many blocks must fit a multiprocessor, or 0 to let the compiler choose. Told a number, it uses all the
  // registers that this leaves, where it would otherwise save some by putting off loads.
  int resident_blocks = 0;
  bool staged = false;  // Rows that are not aligned go through shared memory.
  bool operator==(const PersistentRows&) const = default;
};

// A block reads its row again for each stage.
struct LoopedRows : RowLanes {
  int rows_ahead = 0;
  bool operator==(const LoopedRows&) const = default;
};

// Many blocks share a row, with one launch for each stage.
struct SplitRows : RowLanes {};

// How a sum across rows of memory is cut up.
struct Runs {
  int64_t length = 0;  // The terms that one thread adds in order.
  int64_t chunk = 0;   // The terms of a block's partial result; 0 if one block has them all.
  int partials = 1;    // A power of two that the number of partial results does not exceed.
  bool operator==(const Runs&) const = default;
};

// Persistent rows that are also summed over, a run of them after another.
struct RowsWithTotals : PersistentRows {
  Runs runs;
  bool operator==(const RowsWithTotals&) const = default;
};

struct Columns {
  int vector = 1;
  int steps = 1;
  int threads = 1;
  int depth = 1;  // The runs of one result that a block takes.
  Runs runs;
  int resident_blocks = 0;
  bool operator==(const Columns&) const = default;
};

struct Scan : RowLanes {
  int tiles_ahead = 0;
  bool block_per_tile = false;  // Else a row's tiles are scanned one after another.
  bool operator==(const Scan&) const = default;
};

// A thread adds up its results by itself, in order.
struct Segments {
  int vector = 1;
  int threads = 1;
  bool operator==(const Segments&) const = default;
};

using LoopSchedule = std::variant<Pointwise, MultiTensor, ScatteredRows, Tiled, Stencil, PersistentRows, LoopedRows,
                                  SplitRows, RowsWithTotals, Columns, Scan, Segments>;

// A matmul's depth is cut into at most this many slices among blocks, which is also the largest portable cluster.
constexpr int kMostSlices = 8;

// Few tokens. Each thread fetches and computes its own weights, and the block shares the activation.
struct StreamingMatmul {
  static constexpr int kRunsInStep = 4;  // This many threads take neighbouring runs of the depth.
  static constexpr int kPiece = 8;       // The columns in 128 bits of the activation.

  int vector = 1;      // The length of a run.
  int steps = 1;       // For each warp in one turn.
  int features = 1;    // For each thread, in all the products of a section.
  int tokens = 1;      // For each block.
  int warps = 1;       // Along the features.
  int warps_deep = 1;  // These take `steps_at_once()` steps in turn, and their sums are added in order.
  // If not 0, each of those warps has a whole slice of this many steps instead, as a block would.
  int steps_in_warp = 0;
  int stages = 0;  // The turns of weights that a ring in shared memory holds. With none, registers hold one.
  int slices = 1;
  int cluster = 1;      // Adds the slices. With none, a second launch does.
  bool across = false;  // The weight's neighbours in memory are features.
  int row_parts = 1;    // A run takes the same places from each of this many equal parts of the weight's row.
  int resident_blocks = 0;
  // The block computes its whole slice of the activation first, and its warps never meet again until their sums are
  // done. Otherwise it computes each turn's during the one before.
  bool stages_whole = false;
  bool in_groups = false;  // Warp groups multiply with wgmma, which reads the activation in swizzled tiles.
  int sides = 2;           // The turns of activations that shared memory holds.

  // Two steps make whole lines of the cache.
  int steps_at_once() const { return warps_deep > 1 && steps > 1 && steps_in_warp == 0 ? 2 : 1; }
  int turn_columns() const { return steps * warps_deep * kRunsInStep * vector; }
  // The bytes from one token's activations to the next one's in shared memory. An odd multiple of 64 keeps the two
  // tokens that are read together in different banks.
  int pitch() const { return 2 * turn_columns() | (in_groups ? 0 : 64); }
  int threads() const { return warps * warps_deep * kWarp; }
  // In the ring, which has a piece for each of a thread's features.
  int turn_bytes() const { return steps * features * threads() * kAlignment; }
  int block_features() const { return warps * features * kWarp / kRunsInStep; }
  bool operator==(const StreamingMatmul&) const = default;
};

// How an operand's tiles get into shared memory.
struct Route {
  enum class Loader : uint8_t {
    TensorMap,  // One thread asks for the whole tile.
    Copies,     // Each thread of a warp group copies aligned pieces.
    Computed,   // The same threads compute their pieces, which suits any operand.
  };

  Loader loader = Loader::Computed;
  bool across = false;  // The tile's neighbouring elements are tokens or features, and not along the depth.
  bool operator==(const Route&) const = default;
};

// Some warps load stages of the depth into a ring in shared memory, and others multiply them.
struct Tiles {
  static constexpr int kTokensInGroup = 64;  // That four warps multiply. A shorter tile leaves some of their rows idle.
  static constexpr int kRowBytes = 128;      // Of the depth, in one stage.
  static constexpr int kUsualTokens = 128;

  int tokens = kUsualTokens;  // Of a tile.
  int width = 1;              // A tile's features, in all the products of a section.
  int threads = 1;
  int stages = 1;
  std::vector<Route> activations;  // For each product.
  std::vector<Route> weights;

  // Each stage is for the same weights in every tile, so they are loaded only in the first time round the ring.
  bool keeps_weights = false;
  int issuers = 1;  // The warps that take turns to ask for a stage, if tensor maps load all of it.
  // If not 0, the tile is short, and so many warps share out its features with mma.sync. A chain of those is twice as
  // quick as one of wgmma, and has the same bits.
  int short_warps = 0;
  // A short tile's stage has so many times kRowBytes of the depth, since small boxes cannot be loaded quickly enough.
  int panels = 1;

  bool loads_by_maps_alone() const;
  // The block's first threads, in this order.
  int multipliers() const { return (short_warps > 0 ? short_warps : std::max(tokens / kTokensInGroup, 1) * 4) * kWarp; }
  int loaders() const { return (loads_by_maps_alone() ? issuers : 4) * kWarp; }
  // What each thread starts with, if the block is alone on its multiprocessor.
  int registers() const { return kRegistersInMultiprocessor / threads / 8 * 8; }
  bool operator==(const Tiles&) const = default;
};

// Many tiles. A block stays on its multiprocessor for tile after tile. The multipliers leave the rounded tile in shared
// memory, and the remaining warps run the epilogue from there while the next is multiplied.
struct TiledMatmul : Tiles {
  static constexpr int vector = 8;
  static constexpr int kRunsInChunk = 4;  // Of a sum over the tokens.

  int rounds = 1;   // If several, the warp groups hand their results over in turn, which leaves room for more stages.
  int sides = 1;    // With two, a shallow product hands a tile over while the last one is still being finished.
  int cluster = 1;  // Blocks with neighbouring tokens, which share their loads of the weight.
  Runs runs;        // If the epilogue sums over the tokens.

  int finishers() const { return threads - multipliers() - loaders(); }
  int staged_tokens() const { return tokens / rounds; }
  int staging_pitch() const { return 2 * width + kAlignment; }  // In bytes. The extra keeps eight rows in other banks.
  int staging_bytes() const { return sides * staged_tokens() * staging_pitch(); }
  bool operator==(const TiledMatmul&) const = default;
};

// Too few tiles to fill the GPU (split-K). A cluster has one tile, and each of its blocks a slice of the depth. All
// their threads add the slices in order and run the epilogue.
struct SlicedMatmul : Tiles {
  static constexpr int vector = 4;

  int slices = 1;
  int resident_blocks = 1;  // With two, the next kernel's weights arrive while this one runs.

  bool operator==(const SlicedMatmul&) const = default;
};

// For fp32, and for GPUs before sm_80. A block has one square tile, which it stages as floats and multiplies with fused
// multiply-adds, or as TF32 if the product sums roughly.
struct FloatMatmul {
  static constexpr int vector = 4;
  static constexpr int kThreads = 256;

  int edge = 1;
  int depth = 1;  // Of a stage.
  // Whether the operand's neighbours in memory are tokens or features, and not along the depth.
  bool tokens_across = false;
  bool weights_across = false;

  bool operator==(const FloatMatmul&) const = default;
};

using MatmulSchedule = std::variant<StreamingMatmul, TiledMatmul, SlicedMatmul, FloatMatmul>;

// A block holds a tile of rows, and takes the tiles of keys that those need one after another. A row is a query of one
// of the heads that share a key head. In the backward pass by keys it holds keys, and takes each head's queries.
struct TiledAttention {
  static constexpr int vector = 8;
  static constexpr int kRowsInWarp = 16;
  static constexpr int kLineBytes = 128;  // Shared memory holds this much of each line together, as a panel.
  static constexpr int kPanel = 64;       // The same in 16-bit elements.
  // What the driver keeps of a multiprocessor's shared memory for each block.
  static constexpr int kReservedBytes = 1 << 10;

  int rows = kRowsInWarp;  // The lines that a block holds: rows of queries, or keys in the pass by keys.
  int streamed = 1;        // The lines of a tile that goes by them.
  int key_warps = 1;       // The warps that share rows, and each take a part of the tile's keys.
  int stages = 2;
  int splits = 1;  // The blocks that share rows, and take tiles in turn. A second launch merges what they find.
  int resident_blocks = 1;
  bool by_warp_groups = false;
  bool halves_floats = false;  // The tensor cores multiply F32, as two halves in TF32.
  // The bytes in one asynchronous copy of the queries, keys, values, the output's gradient and each side's lines, or 0
  // if threads load them.
  std::vector<int> copies;
  bool by_maps = false;        // Tensor maps load the tiles that go by.
  int sequences = 1;           // A block takes the same rows of so many in turn.
  std::vector<ScalarId> kept;  // Scalars of the slots that it keeps in shared memory, from one sequence to the next,
  int kept_tiles = 0;          // for so many tiles.

  int threads() const { return rows / kRowsInWarp * key_warps * kWarp; }
  static int tile_bytes(const AttentionKernel& kernel, int lines, int width) {
    return lines * ((width * size_of(kernel.dtype()) + kLineBytes - 1) / kLineBytes * kLineBytes);
  }
  // Of a side product's two tiles. The second of one that follows the distance has a line for each diagonal.
  std::array<int, 2> side_lines(const AttentionKernel& kernel, const AttentionKernel::Side& side) const;
  // Those tiles follow the rows, and have no stages. With the count of the sides, it gives their end.
  int side_at(const AttentionKernel& kernel, int number) const;
  int held_bytes(const AttentionKernel& kernel) const { return side_at(kernel, static_cast<int>(kernel.sides.size())); }
  int stage_bytes(const AttentionKernel& kernel) const;
  // The F32 numbers in a row's partial result: its sums, peak and total, and a gap that spreads rows over banks.
  static int partial_size(const AttentionKernel& kernel) { return kernel.value_width + vector; }
  // Of the pass by keys: the F32 numbers that each stage has for each query, after all the tiles.
  static constexpr int kStatistics = 3;
  int barriers_at(const AttentionKernel& kernel) const;
  int kept_at(const AttentionKernel& kernel) const { return barriers_at(kernel) + stages * kAlignment; }
  int kept_tile_bytes(const AttentionKernel& kernel) const;
  int shared_bytes(const AttentionKernel& kernel) const {
    return kept_at(kernel) + kept_tiles * kept_tile_bytes(kernel);
  }
  bool operator==(const TiledAttention&) const = default;
};

using AttentionSchedule = std::variant<TiledAttention>;

// As cupola::schedules_for().
std::vector<LoopSchedule> schedules_for(const LoopKernel& kernel, const Target& target, const Situation& situation);
std::vector<MatmulSchedule> schedules_for(const MatmulKernel& kernel, const Target& target, const Situation& situation);
std::vector<AttentionSchedule> schedules_for(const AttentionKernel& kernel, const Target& target,
                                             const Situation& situation);

}  // namespace cupola::cuda
