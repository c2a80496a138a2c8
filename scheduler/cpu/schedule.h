#pragma once

#include <array>
#include <vector>

#include <variant>

#include "ir/kernel/kernel.h"
#include "scheduler/target.h"

namespace cupola {

// The order of a CPU row reduction, which depends on the row's length alone. The row is cut into chunks, whose totals
// combine pairwise. In a chunk, whole groups are dealt to the virtual lanes, which then fold by halves; the columns
// that are left over are added to that total one by one.
constexpr int kCpuRowChunk = 8192;
static_assert(node::Sort::kMostBytes / 4 <= kCpuRowChunk, "a row that is sorted is one chunk");
constexpr int kCpuRowLanes = 64;
constexpr int kCpuRowGroup = 16;
// A column reduction adds this many columns in order, and combines such chunks pairwise.
constexpr int kCpuColumnChunk = 128;
// A matmul's lanes each take one packed element, of up to this many weights.
constexpr int kCpuLongestPeriod = 16;

// The families of CPU schedules. In each, `vector` is how many neighbouring elements share a register.
namespace cpu {

// Vectors along the rows, which are cut into lines so that no address divides the innermost variable.
struct AlongLines {
  int vector = 1;
  int steps = 1;  // The vectors of a line that a block takes.
  Index width;    // Of a line.
  bool operator==(const AlongLines&) const = default;
};

struct Pointwise : AlongLines {};

// Pointwise, with transposed loads going through the stack.
struct Tiled : AlongLines {
  int lines = 1;  // For each block.
  std::vector<ScalarId> transposed;
  bool operator==(const Tiled&) const = default;
};

struct Columns : AlongLines {
  bool chunked = false;  // Each kCpuColumnChunk terms give a partial result.
  bool operator==(const Columns&) const = default;
};

struct ColumnScan : AlongLines {};

// Vectors along the columns.
struct AlongRow {
  int vector = 1;
  bool operator==(const AlongRow&) const = default;
};

struct CachedRows : AlongRow {};  // A row is one chunk, and stays in the cache through every stage.
struct LoopedRows : AlongRow {};
struct SplitRows : AlongRow {};  // Threads share each row.
struct RowScan : AlongRow {};

using LoopSchedule = std::variant<Pointwise, Tiled, Columns, ColumnScan, CachedRows, LoopedRows, SplitRows, RowScan>;

// Weights are computed panel by panel into the first-level cache.
struct PanelMatmul {
  int vector = 1;
  bool across = false;  // The weight's neighbours in memory are features.
  int period = 1;       // How many neighbouring weights are packed into one element.
  bool operator==(const PanelMatmul&) const = default;
};

// Both operands are packed, and multiplied in register tiles. No size and no layout changes its order of summation.
struct TiledMatmul {
  int vector = 1;
  int vectors = 1;      // The features of a block.
  bool across = false;  // As above.
  bool operator==(const TiledMatmul&) const = default;
};

using MatmulSchedule = std::variant<PanelMatmul, TiledMatmul>;

// A block holds some rows, and takes the blocks of the other side that those need one after another.
struct BlockedAttention {
  static constexpr int kEach = 0;

  int vector = 1;
  // The batches, the key heads and a head's blocks each fall into so many classes, by their remainder, or kEach into
  // its own. The blocks of a class may add to one place, so they take turns on one thread.
  std::array<int, 3> classes = {};
  bool operator==(const BlockedAttention&) const = default;
};

using AttentionSchedule = std::variant<BlockedAttention>;

std::array<int, 3> classes_of_blocks(const AttentionKernel& kernel, Sizes sizes);

LoopSchedule schedule_for(const LoopKernel& kernel, const Target& target, Sizes sizes);
MatmulSchedule schedule_for(const MatmulKernel& kernel, const Target& target, Sizes sizes);
AttentionSchedule schedule_for(const AttentionKernel& kernel, const Target& target, Sizes sizes);

}  // namespace cpu

// The same kernel over the `width` rows of one line.
LoopKernel on_line(LoopKernel kernel, const Index& line, const Index& width);

// Marks the scalars whose value changes with the loop variable, which is kRow or kColumn.
std::vector<bool> varying_with(const LoopKernel& kernel, int variable);

// Whether the scan accumulates in F64 although its operand is F32, as eager does on the CPU.
bool scans_in_double(const Scalar& scalar);

}  // namespace cupola
