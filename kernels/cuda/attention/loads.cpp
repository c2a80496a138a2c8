// How attention's operands get into shared memory. What lies past their ends becomes zero.
#include <array>

#include "kernels/cuda/attention/tiles.h"
#include "scheduler/cuda/operands.h"

namespace cupola::cuda {
namespace {

using enum Lines::Operand;
using Operand = Lines::Operand;

ScalarId scalar_of(const AttentionKernel& kernel, int which) {
  if (which >= kFirstSide) {
    const AttentionKernel::Side& side = kernel.sides[(which - kFirstSide) / 2];
    return (which - kFirstSide) % 2 == 0 ? side.first : side.second;
  }
  return which == kOutputGradient ? kernel.backward->output_gradient
                                  : std::array{kernel.query, kernel.key, kernel.value}[which];
}

int width_of(const AttentionKernel& kernel, int which) {
  if (which >= kFirstSide) return kernel.sides[(which - kFirstSide) / 2].width;
  return which >= kValue ? kernel.value_width : kernel.width;
}

int elements_of(const AttentionKernel& kernel, int which) {
  return which == kKey ? kernel.key_elements : which == kValue ? kernel.value_elements : width_of(kernel, which);
}

std::vector<Operand> streamed_by(const AttentionKernel& kernel) {
  if (kernel.is_weighted()) return {kKey};
  return kernel.is_by_keys() ? std::vector{kQuery, kOutputGradient} : std::vector{kKey, kValue};
}

void load_statistics(const AttentionTiles& tiles, const Index& first, std::string_view own_line) {
  Writer& out = tiles.out;
  const AttentionKernel::Backward& backward = *tiles.kernel.backward;
  const int lines = tiles.schedule.streamed;
  const Index line = out.define("line", lines, own_line);
  Body body(out, {min(first + line, tiles.length() - 1), 0});
  const std::vector<ScalarId> statistics = {backward.peak, backward.log_total, backward.delta};
  body.values(statistics);
  for (int kind = tiles.is_scaled() ? 1 : 0; kind < TiledAttention::kStatistics; ++kind)
    out.line("{}[{} + line] = get({}, 0);", statistics_at(tiles, "stage"), kind * lines,
             body.value(statistics[kind]).name);
}

void copy_tile(const AttentionTiles& tiles, const Index& first) {
  const int lines = tiles.schedule.streamed;
  for (int offset = 0; const Operand which : streamed_by(tiles.kernel)) {
    load_lines(tiles, {which, lines, first, tiles.length()}, fmt::format("stage_at(stage) + {}", offset));
    offset += tiles.bytes(lines, width_of(tiles.kernel, which));
  }
  if (!tiles.kernel.is_by_keys()) return;
  // The last warps load them, since theirs are the last products to finish.
  tiles.out.line("if (thread_index() < {}) return;", tiles.schedule.threads() - lines);
  load_statistics(tiles, first, fmt::format("thread_index() % {}", lines));
}

void map_tile(const AttentionTiles& tiles, const Index& first) {
  Writer& out = tiles.out;
  const AttentionKernel& kernel = tiles.kernel;
  const int lines = tiles.schedule.streamed;
  out.open("if (thread_index() % 32 == 0)");
  out.line("barrier_expect(stages.full + stage, {});", tiles.schedule.stage_bytes(kernel));
  for (int map = 0, offset = 0; const Operand which : streamed_by(kernel)) {
    const StridedLines strided = strided_lines(kernel, scalar_of(kernel, which)).value();
    std::string place = out.text(first);
    for (const StridedLines::Axis& axis : strided.outer) place += ", " + out.text(axis.place);
    for (int column = 0; column < width_of(kernel, which); column += TiledAttention::kPanel) {
      out.line("load_box_5d(stage_at(stage) + {}, map{}, {}, {}, stages.full + stage);", offset, map, column, place);
      offset += lines * TiledAttention::kLineBytes;
    }
    ++map;
  }
  out.close();
  if (!kernel.is_by_keys()) return;
  out.open("STEPS({})", ceil_div(lines, kWarp));
  load_statistics(tiles, first, fmt::format("(step * 32 + thread_index() % 32) % {}", lines));
  out.close();
  out.line("barrier_arrive(stages.full + stage);");
}

}  // namespace

void load_lines(const AttentionTiles& tiles, const Lines& lines, std::string_view to) {
  Writer& out = tiles.out;
  const AttentionKernel& kernel = tiles.kernel;
  const int which = lines.operand;
  const ScalarId operand = scalar_of(kernel, which);
  const int width = width_of(kernel, which);
  const int in_piece = kAlignment / size_of(kernel.dtype());
  const int pieces = width / in_piece;

  out.open("each_piece<{}, {}, {}, {}>({}, [&](u8* to, idx line, idx piece)", lines.count, pieces,
           tiles.schedule.threads(), lines.in_panel, to);
  Index line = lines.first + out.variable("line", lines.count);
  if (lines.clamps) line = out.define("within", lines.length, out.text(max(min(line, lines.length - 1), 0)));
  const bool is_whole = lines.clamps || lines.length.known_multiple() % lines.count == 0;
  std::string inside = is_whole ? "true" : out.text(line) + " < " + out.text(lines.length);
  const int elements = elements_of(kernel, which);
  const int filled = (elements + in_piece - 1) / in_piece;
  if (filled % 2 != 0 || filled < pieces) inside += fmt::format(" && piece < {}", filled);
  const bool is_ragged = elements % in_piece != 0;
  if (is_ragged) out.line("const int count = least({0} - piece * {1}, {1});", elements, in_piece);
  const int copied = tiles.schedule.copies[which];
  Body body(out, {lines.is_held ? tiles.position_of(line) : line, out.variable("piece", filled) * in_piece,
                  Points::Along::Columns, copied > 0 ? 1 : in_piece, is_ragged && copied == 0 ? "count" : ""});
  if (copied > 0) {
    out.line("{}(to, {}, {} ? {} : 0);", copied < kAlignment ? fmt::format("copy_in_parts<{}>", copied) : "copy_async",
             body.pointer_to(operand), inside, is_ragged ? fmt::format("count * {}", size_of(kernel.dtype())) : "16");
  } else {
    out.line("if (!({})) return write_words(to, 0, Words<4>{{}});", inside);
    const std::string loaded = body.vector(operand);
    out.line("store<16>(scratch<{}>(to), {});", name_of(kernel.dtype()),
             is_ragged ? fmt::format("zero_from({}, count)", loaded) : loaded);
  }
  out.close(");");
}

std::vector<TensorMapSource> tensor_maps_of(const AttentionTiles& tiles) {
  const AttentionKernel& kernel = tiles.kernel;
  std::vector<TensorMapSource> maps;
  if (!tiles.schedule.by_maps) return maps;
  for (const Operand which : streamed_by(kernel)) {
    const StridedLines strided = strided_lines(kernel, scalar_of(kernel, which)).value();
    TensorMapSource& map =
        maps.emplace_back(TensorMapSource{.buffer = strided.buffer,
                                          .offset = strided.offset,
                                          .extents = {elements_of(kernel, which), tiles.length()},
                                          .strides = {strided.line_stride},
                                          .box = {TiledAttention::kPanel, tiles.schedule.streamed, 1}});
    for (const StridedLines::Axis& axis : strided.outer) {
      map.extents.push_back(axis.extent);
      map.strides.push_back(axis.stride);
    }
  }
  return maps;
}

std::string statistics_at(const AttentionTiles& tiles, std::string_view stage) {
  const TiledAttention& schedule = tiles.schedule;
  return fmt::format("scratch<f32>(block_memory() + {} + {} * {})",
                     schedule.held_bytes(tiles.kernel) + schedule.stages * schedule.stage_bytes(tiles.kernel), stage,
                     TiledAttention::kStatistics * schedule.streamed * size_of(DType::F32));
}

void load_rows(const AttentionTiles& tiles) {
  const AttentionKernel& kernel = tiles.kernel;
  const auto rows_of = [&](Operand which) {
    return Lines{which, tiles.schedule.rows, tiles.first_row, tiles.rows(), true};
  };
  load_lines(tiles, rows_of(kernel.is_by_keys() ? kKey : kQuery), "block_memory()");
  if (!kernel.needs_score_gradients()) return;
  load_lines(tiles, rows_of(kernel.is_by_keys() ? kValue : kOutputGradient),
             fmt::format("block_memory() + {}", tiles.bytes(tiles.schedule.rows, kernel.width)));
}

void define_tile_loads(const AttentionTiles& tiles) {
  Writer& out = tiles.out;
  out.open("const auto load_tile = [&](int stage, idx tile)");
  const Index first = tiles.first_line_of(out.variable("tile", tiles.tiles()));
  tiles.schedule.by_maps ? map_tile(tiles, first) : copy_tile(tiles, first);
  out.close(";");
}

}  // namespace cupola::cuda
