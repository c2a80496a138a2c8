#include "scheduler/description.h"

#include <fmt/format.h>

namespace cupola {
namespace {

constexpr const char* kPointwise = "Nothing is reduced, so each element is computed by itself.";
constexpr const char* kScan = "Each result depends on the one before it.";
constexpr const char* kValuesOfRows = "Some values are the same along a row, so they are computed once for each row.";

std::string counted(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

// ", 3 blocks in a cluster", or nothing unless `count` is at least `least`.
std::string also(int64_t count, int64_t least, fmt::format_string<int64_t&> format) {
  return count < least ? "" : ", " + fmt::format(format, count);
}

std::string_view line_of(const LoopKernel& kernel) {
  return kernel.kind == LoopKind::Row || kernel.along_rows ? "row" : "column";
}

std::string extents(const LoopKernel& kernel, Sizes sizes) {
  const int64_t rows = kernel.rows.evaluate(sizes);
  if (!kernel.parts.empty()) return fmt::format("{} in {} parts", counted(rows, "element"), kernel.parts.size());
  if (kernel.kind == LoopKind::Pointwise) return counted(rows, "element");
  if (kernel.kind == LoopKind::Segments) return counted(rows, "segment");
  return fmt::format("{} of {}", counted(rows, line_of(kernel)), kernel.columns.evaluate(sizes));
}

std::string extents(const MatmulKernel& kernel, Sizes sizes) {
  int64_t features = 0;
  for (const Section& section : kernel.sections) {
    features += section.features.evaluate(sizes) * std::ssize(section.products);
  }
  return fmt::format("{} by {}, summed over {}", counted((kernel.batches * kernel.tokens).evaluate(sizes), "token"),
                     counted(features, "feature"), kernel.products.front().depth.evaluate(sizes));
}

std::string extents(const AttentionKernel& kernel, Sizes sizes) {
  return fmt::format("{} of {} by {}, {} wide",
                     counted((kernel.batches * kernel.key_heads * kernel.group).evaluate(sizes), "head"),
                     kernel.queries.evaluate(sizes), counted(kernel.keys.evaluate(sizes), "key"), kernel.width);
}

// Has an operator() for each family.
class Describer {
 public:
  Describer(const Kernel& kernel, const Target& target, Sizes sizes)
      : kernel_(kernel), target_(target), sizes_(sizes) {}

  ScheduleDescription operator()(const cuda::Pointwise& s) const {
    return {"pointwise", blocks(s.threads, 1, 1, s.vector, s.steps), kPointwise};
  }

  ScheduleDescription operator()(const cuda::ScatteredRows& s) const {
    return {"pointwise", blocks(s.threads, 1, 1, s.vector, s.steps),
            "Neighbouring rows that go to one place are added up before their atomics."};
  }

  ScheduleDescription operator()(const cuda::MultiTensor& s) const {
    return {"multi-tensor", blocks(s.threads, 1, 1, s.vector, s.steps),
            "Many sets of tensors get the same work, so they share a launch."};
  }

  ScheduleDescription operator()(const cuda::Tiled& s) const {
    return {"tiled", blocks(s.threads, 1, 1, s.vector, 1), reason_for_tiles(s.transposed)};
  }

  ScheduleDescription operator()(const cuda::Stencil& s) const {
    return {"stencil", blocks(s.threads, 1, 1, s.vector, s.steps),
            "Neighbouring elements read the same data, so a thread takes several and loads that once."};
  }

  ScheduleDescription operator()(const cuda::PersistentRows& s) const {
    if (has(loop(), ScalarKind::Sort)) {
      return {"sort", blocks(s.threads, 1, s.lanes, kRowVector, s.steps), "A network sorts each row in the registers."};
    }
    const char* holder = s.cluster > 1 ? "a cluster" : s.lanes > kWarp ? "a block" : "a warp";
    return {"persistent",
            blocks(s.threads, s.cluster, s.lanes, kRowVector, s.steps) + fetching(s.rows_ahead) +
                resident(s.resident_blocks) + (s.staged ? ", through shared memory" : ""),
            has(loop(), ScalarKind::Reduce)
                ? fmt::format("A row fits the registers of {}, so it is read only once.", holder)
                : kValuesOfRows};
  }

  ScheduleDescription operator()(const cuda::RowsWithTotals& s) const {
    return {"persistent",
            blocks(s.threads, 1, s.lanes, kRowVector, s.steps) + fetching(s.rows_ahead) + chunks(s.runs.chunk),
            "A row fits the registers, beside the sums over rows that are taken from the same read."};
  }

  ScheduleDescription operator()(const cuda::LoopedRows& s) const {
    return {"looped", blocks(s.threads, 1, s.lanes, kRowVector, 1) + fetching(s.rows_ahead),
            reason_for_streaming("is too much to hold in registers, so each stage reads it again")};
  }

  ScheduleDescription operator()(const cuda::SplitRows& s) const {
    return {"split", blocks(s.threads, 1, s.lanes, kRowVector, 1),
            reason_for_streaming(
                fmt::format("is more than {} can hold, so many blocks share it, with a launch for each stage",
                            target_.architecture >= 90 ? "a cluster" : "a block"))};
  }

  ScheduleDescription operator()(const cuda::Columns& s) const {
    return {"column", blocks(s.threads, 1, s.depth, s.vector, s.steps) + chunks(s.runs.chunk),
            reason_for_columns(s.runs.chunk > 0)};
  }

  ScheduleDescription operator()(const cuda::Scan& s) const {
    return {"scan", blocks(s.threads, 1, s.lanes, kRowVector, 1) + chunks(s.block_per_tile ? s.lanes * kRowVector : 0),
            std::string(kScan) + (s.block_per_tile ? " The rows are few and long, so each tile has a block." : "")};
  }

  ScheduleDescription operator()(const cuda::Segments& s) const {
    return {"segments", blocks(s.threads, 1, 1, s.vector, 1),
            "The data say how many terms each result has, so one thread takes them all, in order."};
  }

  ScheduleDescription operator()(const cuda::StreamingMatmul& s) const {
    return {"matmul",
            fmt::format("blocks of {} threads{}{}, {} in a block, the sum in {}, {} at a time{}", s.threads(),
                        s.in_groups ? " on wgmma" : "", also(s.cluster, 2, "clusters of {} blocks"),
                        counted(s.tokens, "token"), counted(int64_t{s.slices} * s.warps_deep, "slice"),
                        counted(s.steps, "step"), resident(s.resident_blocks)),
            reason_for_matmul()};
  }

  ScheduleDescription operator()(const cuda::TiledMatmul& s) const {
    return {"matmul",
            tiles(s, also(s.cluster, 2, "clusters of {} blocks") + also(s.rounds, 2, "{} rounds") +
                         also(s.sides, 2, "{} tiles being finished") + (s.keeps_weights ? ", weights kept" : "")),
            reason_for_matmul()};
  }

  ScheduleDescription operator()(const cuda::SlicedMatmul& s) const {
    return {"matmul", tiles(s, ", the sum in " + counted(s.slices, "slice")), reason_for_matmul()};
  }

  ScheduleDescription operator()(const cuda::FloatMatmul& s) const {
    const bool as_tf32 = std::get<MatmulKernel>(kernel_).products.front().sums_roughly;
    return {"matmul",
            fmt::format("tiles of {0} by {0} in {1}, {2} threads", s.edge, as_tf32 ? "TF32" : "fp32", s.kThreads),
            reason_for_matmul()};
  }

  ScheduleDescription operator()(const cuda::TiledAttention& s) const {
    const auto& kernel = std::get<AttentionKernel>(kernel_);
    const std::string tiles = kernel.is_by_keys() ? fmt::format("{} keys by {} queries", s.rows, s.streamed)
                                                  : fmt::format("{} rows by {} keys", s.rows, s.streamed);
    const std::string_view products = s.by_warp_groups                             ? "wgmma"
                                      : is_half(kernel.dtype()) || s.halves_floats ? "mma.sync"
                                                                                   : "fma";
    return {"attention",
            fmt::format("{}tiles of {} on {}, {} threads, {} stages{}{}{}", kernel.backward ? "backward, in " : "",
                        tiles, products, s.threads(), s.stages, s.by_maps ? " by tensor maps" : "",
                        also(s.splits, 2, "the keys in {} splits"),
                        also(s.sequences, 2, "{} sequences in turn with one bias")),
            reason_for_attention()};
  }

  ScheduleDescription operator()(const cpu::Pointwise& s) const { return {"pointwise", vectors(s.vector), kPointwise}; }

  ScheduleDescription operator()(const cpu::Tiled& s) const {
    return {"tiled", vectors(s.vector) + chunks(s.lines), reason_for_tiles(s.transposed)};
  }

  ScheduleDescription operator()(const cpu::Columns& s) const {
    return {"column", vectors(s.vector) + chunks(s.chunked ? kCpuColumnChunk : 0), reason_for_columns(s.chunked)};
  }

  ScheduleDescription operator()(const cpu::CachedRows& s) const {
    if (has(loop(), ScalarKind::Sort)) return {"sort", vectors(s.vector), "A network sorts each row in the cache."};
    return {"persistent", vectors(s.vector),
            has(loop(), ScalarKind::Reduce)
                ? fmt::format("A row of at most {} stays in the cache through every stage.", kCpuRowChunk)
                : kValuesOfRows};
  }

  ScheduleDescription operator()(const cpu::LoopedRows& s) const {
    return {"looped", vectors(s.vector),
            fmt::format("A row of {} is too much to hold in the cache, so each stage reads it again.", columns())};
  }

  ScheduleDescription operator()(const cpu::SplitRows& s) const {
    return {"split", vectors(s.vector), "The rows are few and long, so the threads share each one."};
  }

  ScheduleDescription operator()(const cpu::ColumnScan& s) const { return {"scan", vectors(s.vector), kScan}; }
  ScheduleDescription operator()(const cpu::RowScan& s) const { return {"scan", vectors(s.vector), kScan}; }
  ScheduleDescription operator()(const cpu::PanelMatmul& s) const {
    return {"matmul", vectors(s.vector), reason_for_matmul()};
  }

  ScheduleDescription operator()(const cpu::TiledMatmul& s) const {
    return {"matmul",
            fmt::format("{}, tiles of {}", vectors(s.vector), counted(int64_t{s.vector} * s.vectors, "feature")),
            reason_for_matmul()};
  }

  ScheduleDescription operator()(const cpu::BlockedAttention& s) const {
    return {"attention", vectors(s.vector), reason_for_attention()};
  }

 private:
  const LoopKernel& loop() const { return std::get<LoopKernel>(kernel_); }
  int64_t columns() const { return loop().columns.evaluate(sizes_); }

  static std::string vectors(int vector) { return fmt::format("vectors of {}", vector); }
  static std::string chunks(int64_t chunk) { return also(chunk, 1, "chunks of {}"); }
  static std::string fetching(int rows) {
    return rows > 0 ? fmt::format(", fetching {} ahead", counted(rows, "row")) : "";
  }
  static std::string resident(int blocks) { return also(blocks, 1, "{} blocks on a multiprocessor"); }

  std::string blocks(int threads, int cluster, int lanes, int vector, int steps) const {
    std::string text = fmt::format("blocks of {} threads{}", threads, also(cluster, 2, "clusters of {} blocks"));
    if (lanes > 1) text += fmt::format(", {} threads for each {}", lanes, line_of(loop()));
    text += fmt::format(", {} at a time", counted(vector, "element"));
    return steps > 1 ? fmt::format("{} in {} steps", text, steps) : text;
  }

  static std::string reason_for_tiles(const std::vector<ScalarId>& transposed) {
    return fmt::format("It reads {} across the order that it writes in, so it works in tiles.",
                       counted(std::ssize(transposed), "operand"));
  }

  std::string reason_for_streaming(std::string_view with_several_passes) const {
    const bool once = stages_of(loop()).passes.size() == 1;
    return fmt::format("A row of {} {}.", columns(),
                       once ? "takes a single pass, so nothing of it is held" : with_several_passes);
  }

  std::string reason_for_columns(bool chunked) const {
    if (loop().along_rows) return "The rows are too short to fill a vector, so each lane reduces one of its own.";
    return std::string("The reduced axis is not the innermost, so neighbouring results are computed together.") +
           (chunked ? " It is long, so it is cut into chunks, whose totals are added afterwards." : "");
  }

  std::string tiles(const cuda::Tiles& s, const std::string& sharing) const {
    const auto route = [](const cuda::Route& each) {
      return std::array{"tensor maps", "copies", "threads"}[static_cast<size_t>(each.loader)];
    };
    return fmt::format("tiles of {} by {} on {}{}, {} threads, {} stages, tokens loaded by {} and weights by {}",
                       s.tokens, s.width, target_.has_warp_groups && s.short_warps == 0 ? "wgmma" : "mma.sync", sharing,
                       s.threads, s.stages, route(s.activations.front()), route(s.weights.front()));
  }

  std::string reason_for_attention() const {
    const auto& kernel = std::get<AttentionKernel>(kernel_);
    return std::string(kernel.is_weighted()   ? "It adds up the gradient of one factor of a product in the bias."
                       : kernel.sides.empty() ? "The scores are never stored."
                                              : "Neither the scores nor the products in their bias are stored.") +
           (kernel.is_always(kernel.needed, true) ? "" : " Keys that the mask hides are skipped, a tile at a time.");
  }

  std::string reason_for_matmul() const {
    const auto& kernel = std::get<MatmulKernel>(kernel_);
    const Product& first = kernel.products.front();
    if (kernel.tokens_are != TokenCount::Many) {
      return kernel.scalars[first.weight].kind == ScalarKind::Load
                 ? "The tokens are few, so reading the weight is all the cost, and that starts before the last kernel "
                   "ends."
                 : "The weight is computed on the way in and the tokens are few, so the weight is never stored.";
    }
    if (kernel.groups) return "Each group of tokens has its own weight, and the groups are found on the device.";
    if (!kernel.has_library_form) return "It was asked for, by batch_invariant or CUPOLA_MATMUL.";
    return "It does the work of its neighbours too, which saves more than the library would.";
  }

  const Kernel& kernel_;
  const Target& target_;
  Sizes sizes_;
};

}  // namespace

ScheduleDescription describe(const Kernel& kernel, const Schedule& schedule, const Target& target, Sizes sizes) {
  ScheduleDescription description = schedule.visit(Describer(kernel, target, sizes));
  if (target.is_cuda && schedule.addressing.wide) description.layout += ", 64-bit indices";
  return description;
}

std::string describe_extents(const Kernel& kernel, Sizes sizes) {
  return std::visit([&](const auto& each) { return extents(each, sizes); }, kernel);
}

}  // namespace cupola
