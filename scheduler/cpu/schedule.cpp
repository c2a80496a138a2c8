#include "scheduler/cpu/schedule.h"

#include <algorithm>
#include <bit>

#include "ir/error.h"
#include "scheduler/packing.h"

namespace cupola {
namespace cpu {
namespace {

// Shorter lines waste more lanes than their divisions would cost.
constexpr int64_t kShortestLine = 8;
constexpr int kPointwiseBlock = 4096;
// Long enough for the prefetcher, and short enough for the accumulators to stay in the first-level cache.
constexpr int kColumnStrip = 512;
constexpr int kTiledStrip = 256;
constexpr int kTiledLines = 32;  // A cache line of 16-bit elements.
// With fewer rows than this, threads share each long row.
constexpr int64_t kRowsToShare = 32;
constexpr int64_t kChunksToShare = 4;
constexpr int64_t kTileFeatures = 64;

int floats_in_vector(const Target& target) { return std::min(target.vector_bytes / size_of(DType::F32), kCpuRowGroup); }

// The shortest innermost axis of the rows that is worth a loop of its own.
Index line_width(const LoopKernel& kernel, Sizes sizes) {
  Index width = kernel.rows;
  const auto consider = [&](const Atom& atom) {
    if (atom.kind != AtomKind::Div && atom.kind != AtomKind::Mod) return;
    if (!uses(atom.left, Role::Loop, kRow) || uses(atom.left - kernel.row(), Role::Loop, kRow)) return;
    if (!atom.right.is_uniform() || !(kernel.rows / atom.right * atom.right == kernel.rows)) return;
    const int64_t value = atom.right.evaluate(sizes);
    if (value >= kShortestLine && (width == kernel.rows || value < width.evaluate(sizes))) width = atom.right;
  };
  for (const Index& index : indices_of(kernel)) for_each_atom(index, consider);
  return width;
}

// Marks the scalars that need a register. A position needs none if it is only compared with one number.
std::vector<bool> in_registers(const LoopKernel& kernel, int variable) {
  const std::vector<bool> varies = varying_with(kernel, variable);
  const Index moving = variable == kRow ? kernel.row() : kernel.column();
  std::vector<bool> needed(varies.size());
  for (size_t id = 0; id < varies.size(); ++id) {
    const Scalar& scalar = kernel.scalars[id];
    const bool ramps = scalar.kind == ScalarKind::IndexValue && !uses(scalar.index - moving, Role::Loop, variable);
    needed[id] = varies[id] && !ramps;
    const bool compares = scalar.kind == ScalarKind::Map && is_comparison(scalar.op);
    if (compares && varies[scalar.operands[0]] != varies[scalar.operands[1]]) continue;
    for (const ScalarId input : inputs_of(scalar)) needed[input] = varies[input];
  }
  for (const Store& store : kernel.stores) {
    for (const ScalarId input : inputs_of(store)) needed[input] = varies[input];
  }
  return needed;
}

// As many lanes as fit in a register, for the widest value that has lanes: compilers handle longer vectors badly.
int vector_for(const LoopKernel& kernel, int variable, const Target& target) {
  const std::vector<bool> needed = in_registers(kernel, variable);
  int bytes = size_of(DType::F32);
  for (size_t id = 0; id < kernel.scalars.size(); ++id) {
    const Scalar& scalar = kernel.scalars[id];
    const bool folds = scalar.kind == ScalarKind::Reduce || scalar.kind == ScalarKind::Scan;
    if (needed[id] || folds) bytes = std::max(bytes, size_of(scans_in_double(scalar) ? DType::F64 : scalar.dtype));
  }
  const int lanes = std::min(target.vector_bytes / bytes, kCpuRowGroup);
  const int64_t longest = (variable == kRow ? kernel.rows : kernel.columns).range().high;
  return longest < lanes ? static_cast<int>(std::bit_ceil<uint64_t>(std::max<int64_t>(longest, 1))) : lanes;
}

// A block takes so many `elements` of a line.
AlongLines along_lines(int elements, const LoopKernel& kernel, const Target& target, Sizes sizes) {
  const Index width = line_width(kernel, sizes);
  const Index line = Index::variable(Role::Axis, 0, kernel.rows / width);
  const int vector = vector_for(on_line(kernel, line, width), kRow, target);
  return {vector, elements / vector, width};
}

Columns column_schedule(const LoopKernel& kernel, const Target& target, Sizes sizes) {
  return {along_lines(kColumnStrip, kernel, target, sizes), kernel.columns.evaluate(sizes) > kCpuColumnChunk};
}

// The loads that jump along a line, and are neighbours from one line to the next.
std::vector<ScalarId> transposed_loads(const LoopKernel& kernel, int64_t width, Sizes sizes) {
  std::vector<ScalarId> loads;
  for (ScalarId id = 0; id < std::ssize(kernel.scalars); ++id) {
    const Scalar& load = kernel.scalars[id];
    if (!is_direct_load(load)) continue;
    const auto at = [&](int64_t row) { return evaluate(load.index, sizes, [&](const Atom&) { return row; }); };
    if (at(width) - at(0) == 1 && at(1) - at(0) >= kShortestLine) loads.push_back(id);
  }
  return loads;
}

LoopSchedule pointwise_schedule(const LoopKernel& kernel, const Target& target, Sizes sizes) {
  AlongLines lines = along_lines(kPointwiseBlock, kernel, target, sizes);
  const bool in_order = std::ranges::count(kernel.stores, Update::Distinct, &Store::update) < std::ssize(kernel.stores);
  if (in_order || lines.width == kernel.rows) return Pointwise{lines};
  std::vector<ScalarId> transposed = transposed_loads(kernel, lines.width.evaluate(sizes), sizes);
  if (transposed.empty()) return Pointwise{lines};
  lines.steps = std::max<int>(kTiledStrip / lines.vector / std::ssize(transposed), 1);
  return Tiled{lines, kTiledLines, std::move(transposed)};
}

LoopSchedule row_schedule(const LoopKernel& kernel, const Target& target, Sizes sizes) {
  // Less than one group is added in order, just as a column reduction would, which fills its vectors with rows.
  const std::vector<Pass> passes = stages_of(kernel).passes;
  if (kernel.columns.range().high < kCpuRowGroup && passes.size() == 1 && passes[0].stores.empty()) {
    return column_schedule(kernel, target, sizes);
  }
  const AlongRow along{vector_for(kernel, kColumn, target)};
  const int64_t columns = kernel.columns.evaluate(sizes);
  if (columns <= kCpuRowChunk) return CachedRows{along};
  if (columns > kChunksToShare * kCpuRowChunk && kernel.rows.evaluate(sizes) < kRowsToShare) return SplitRows{along};
  return LoopedRows{along};
}

}  // namespace

LoopSchedule schedule_for(const LoopKernel& kernel, const Target& target, Sizes sizes) {
  switch (kernel.kind) {
    case LoopKind::Pointwise: return pointwise_schedule(kernel, target, sizes);
    case LoopKind::Row: return row_schedule(kernel, target, sizes);
    case LoopKind::Column: return column_schedule(kernel, target, sizes);
    case LoopKind::Segments: bug("kernel {} reduces segments, which only a GPU does", kernel.name);
    case LoopKind::Scan: break;
  }
  if (kernel.along_rows) return RowScan{{vector_for(kernel, kColumn, target)}};
  return ColumnScan{along_lines(kColumnStrip, kernel, target, sizes)};
}

MatmulSchedule schedule_for(const MatmulKernel& kernel, const Target& target, Sizes sizes) {
  const Packing packing = packing_of(kernel, kernel.products.front(), sizes);
  const int vector = floats_in_vector(target);
  if (kernel.tokens_are == TokenCount::Many) {
    const int64_t width = std::min(kernel.sections.front().features.range().high, kTileFeatures);
    return TiledMatmul{vector, static_cast<int>(ceil_div(width, vector)), packing.across};
  }
  return PanelMatmul{.vector = vector,
                     .across = packing.across,
                     .period = std::min(packing.across ? packing.features : packing.columns, kCpuLongestPeriod)};
}

AttentionSchedule schedule_for(const AttentionKernel& kernel, const Target& target, Sizes sizes) {
  return BlockedAttention{floats_in_vector(target), classes_of_blocks(kernel, sizes)};
}

}  // namespace cpu

LoopKernel on_line(LoopKernel kernel, const Index& line, const Index& width) {
  if (width == kernel.rows) return kernel;
  kernel.rows = width;
  const Index row = line * width + kernel.row();
  return at_row(std::move(kernel), row);
}

std::vector<bool> varying_with(const LoopKernel& kernel, int variable) {
  std::vector<bool> varies;
  for (const Scalar& scalar : kernel.scalars) {
    const bool inherits = std::ranges::any_of(inputs_of(scalar), [&](ScalarId input) { return varies[input]; });
    if (scalar.kind == ScalarKind::Reduce) {
      varies.push_back(variable == kRow);
    } else {
      const bool is_new = scalar.kind == ScalarKind::Scan || scalar.kind == ScalarKind::Sort;
      varies.push_back(inherits || is_new || uses(scalar.index, Role::Loop, variable));
    }
  }
  return varies;
}

bool scans_in_double(const Scalar& scalar) {
  return scalar.kind == ScalarKind::Scan && scalar.dtype == DType::F32 &&
         (scalar.fold == Fold::Sum || scalar.fold == Fold::Product);
}

}  // namespace cupola
