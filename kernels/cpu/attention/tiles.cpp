#include "kernels/cpu/attention/tiles.h"

#include <algorithm>
#include <bit>
#include <numbers>

#include "kernels/cpu/attention/attention.h"
#include "kernels/cpu/sources.h"

namespace cupola {
namespace cpu {
namespace {

using Packed = AttentionTiles::Packed;

constexpr int kKeys = AttentionTiles::kKeys;
// Enough rows to repay packing the keys. Wider ones are fewer, which keeps a block's stack small.
constexpr int kMostRows = 8 * RowBlock::kStrip;
constexpr int kWidestWithMostRows = 128;

int padded(const AttentionTiles& tiles, int width) { return (tiles.vectors_in(width) + 1) / 2 * 2 * tiles.lanes; }

void pack(const AttentionTiles& tiles, std::string_view name, Packed as, ScalarId value, int width,
          std::string_view count, const std::function<Index()>& place) {
  Writer& out = tiles.out;
  out.open("");
  const auto first_of_run = [&] {
    const Index position = place();
    const Index run = out.define("run_number", tiles.vectors_in(width), fmt::format("u64(inner) / {}", tiles.lanes));
    return Points{position, run * tiles.lanes, Points::Along::Columns};
  };
  declare_source(out, "source",
                 {value, tiles.lanes, lies_along(tiles.kernel, value, Role::Loop, kColumn), first_of_run});
  const bool across = as == Packed::RowsAcross || as == Packed::PanelAcross;
  const std::string pitch = as == Packed::Rows ? tiles.pitch(width)
                            : as == Packed::RowsAcross
                                ? fmt::format("{} / kFactors", kKeys)
                                : std::to_string(across ? tiles.vectors_in(width) * tiles.lanes : kKeys);
  out.line("pack<kFactors, {}, {}, {}, {}>({}, source, {});", tiles.lanes, across,
           as == Packed::Panel || as == Packed::PanelAcross, pitch, name,
           across ? fmt::format("{}, {}", width, count) : fmt::format("{}, {}", count, width));
  return_fault(out);
  out.close();
}

// Compilers handle vectors badly that are longer than a register. A key's position is mostly just compared, in 32 bits.
int lanes_for(const AttentionTiles& tiles, ScalarId slot) {
  const AttentionKernel& kernel = tiles.kernel;
  const std::vector<bool> in_slots = reachable_from(kernel, {slot});
  for (ScalarId id = 0; id < std::ssize(in_slots); ++id) {
    const Scalar& scalar = kernel.scalars[id];
    const bool is_position = scalar.kind == ScalarKind::IndexValue && moves_by_one(scalar.index, kColumn);
    const bool is_wide = size_of(scalar.dtype) > size_of(DType::F32) && !is_position;
    if (in_slots[id] && is_wide && depends_on(kernel, id, Role::Loop, kColumn)) return tiles.lanes / 2;
  }
  return tiles.lanes;
}

void sweep(const AttentionTiles& tiles, bool is_mixed, const std::function<void(const ScoreRun&)>& print) {
  Writer& out = tiles.out;
  const int lanes = lanes_for(tiles, is_mixed ? tiles.kernel.masked : tiles.kernel.score);
  out.open("for (idx row = 0; row < rows; ++row)");
  const Index query = tiles.place_row("first_row + row");
  const auto print_run = [&](const std::string& count) {
    const Index key =
        lanes * out.define("run_number", ceil_div(tiles.keys(), lanes), fmt::format("u64(first_key + at) / {}", lanes));
    const std::string offset = fmt::format("row * {} + at", kKeys);
    out.line("const auto products = load<{}, 4>((const f32*)scores + {});", lanes, offset);
    Body body(out, {query, key, Points::Along::Columns, lanes, count});
    body.bind(tiles.kernel.product, {"products", lanes});
    tiles.bind_sides(body, offset);
    print({body, offset, is_mixed});
    out.close();
  };
  out.line("idx at = 0;");
  out.open("for (; at + {0} <= keys; at += {0})", lanes);
  print_run("");
  if (is_mixed && !(tiles.keys() % lanes == 0)) {
    out.open("if (const idx count = keys - at; count > 0)");
    print_run("count");
  }
  out.close();
}

}  // namespace

std::string AttentionTiles::pitch(int width) const { return fmt::format("{} / kFactors", padded(*this, width)); }

// As a parameter, the scale lets layers that differ in it share their text.
std::string AttentionTiles::scale() const {
  const auto in_base_2 = static_cast<float>(kernel.settings.scale.value_or(1) * std::numbers::log2e);
  return fmt::format("bits_as<f32>(u32({}))", out.number(std::bit_cast<uint32_t>(in_base_2)));
}

Index AttentionTiles::place_row(std::string_view row) const {
  out.line("const idx member = u64({}) % {};", row, kernel.group);
  return out.define("query", kernel.queries, fmt::format("u64({}) / {}", row, kernel.group));
}

void AttentionTiles::declare_packed(std::string_view name, int positions, int width) const {
  out.line("alignas(64) u32 {}[{} * {}];", name, positions, pitch(width));
}

void AttentionTiles::pack_rows(std::string_view name, Packed as, ScalarId value, int width, std::string_view first,
                               std::string_view count) const {
  pack(*this, name, as, value, width, count, [&] { return place_row(fmt::format("{} + outer", first)); });
}

void AttentionTiles::pack_keys(std::string_view name, Packed as, ScalarId value, int width) const {
  pack(*this, name, as, value, width, "keys", [&] { return out.define("key", keys(), "first_key + outer"); });
}

void AttentionTiles::pack_lines(std::string_view name, Packed as, ScalarId value, int width, std::string_view first,
                                std::string_view count, const Index& lines) const {
  pack(*this, name, as, value, width, count, [&] {
    return out.define("line", lines, fmt::format("greatest(least({} + outer, {}), 0)", first, out.text(lines - 1)));
  });
}

void AttentionTiles::skip_if_hidden() const {
  const auto varies_by_member = [&](ScalarId id) {
    return depends_on(kernel, id, Role::Outer, static_cast<int>(Outer::Member));
  };
  out.line("bool is_needed = false, is_mixed = keys < {};", kKeys);
  out.open("for (idx member = 0; member < {}; ++member)",
           varies_by_member(kernel.needed) || varies_by_member(kernel.mixed) ? kernel.group : 1);
  out.open("for (idx down = first_row / {0}; down * {0} < first_row + rows; ++down)",
           int64_t{kernel.settings.block_queries} * kernel.group);
  out.open("for (idx across = first_key / {0}; across * {0} < first_key + keys; ++across)", kernel.settings.block_keys);
  Body body(out, {out.variable("down", kernel.query_blocks()), out.variable("across", kernel.key_blocks())});
  out.line("is_needed |= get({}, 0);", body.value(kernel.needed).name);
  out.line("is_mixed |= get({}, 0);", body.value(kernel.mixed).name);
  for (int loop = 0; loop < 3; ++loop) out.close();
  out.line("if (!is_needed) continue;");
}

void AttentionTiles::for_each_run(bool is_plain_too, const std::function<void(const ScoreRun&)>& print) const {
  const bool slopes_differ = kernel.backward && kernel.backward->masked_slope != kernel.backward->slope;
  if (is_plain_too && kernel.masked == kernel.score && !slopes_differ) return sweep(*this, true, print);
  out.open("if (is_mixed)");
  sweep(*this, true, print);
  if (is_plain_too) {
    out.otherwise();
    sweep(*this, false, print);
  }
  out.close();
}

std::string AttentionTiles::slot_of(const ScoreRun& run) const {
  std::string slot = run.body.vector(run.is_mixed ? kernel.masked : kernel.score);
  if (run.body.points().count.empty()) return slot;
  return fmt::format("hidden_from({}, count{})", slot, kernel.is_weighted() ? ", 0" : "");
}

void AttentionTiles::store_line(const Index& position, int width, const std::vector<int>& stores,
                                const std::function<void(Body&)>& bind) const {
  out.open("for (idx vector = 0; vector < {}; ++vector)", vectors_in(width));
  const bool is_whole = width % lanes == 0;
  if (!is_whole) out.line("const idx count = least({0} - vector * {1}, {1});", width, lanes);
  const Index column = out.variable("vector", vectors_in(width)) * lanes;
  Body body(out, {position, column, Points::Along::Columns, lanes, is_whole ? "" : "count"});
  bind(body);
  body.store(stores);
  out.close();
}

RowBlock::RowBlock(const AttentionTiles& tiles, Phases& phases) {
  const AttentionKernel& kernel = tiles.kernel;
  const int most = std::max(kernel.width, kernel.value_width) <= kWidestWithMostRows ? kMostRows : kMostRows / 2;
  // A side product packs its lines for each tile, so those are square.
  rows = static_cast<int>(std::min<int64_t>(kernel.rows().range().high, kernel.sides.empty() ? most : kKeys));
  strip = kernel.sides.empty() ? std::min(rows, kStrip) : rows;
  // Packing costs as much as a few more rows.
  const Index own =
      tiles.open_blocks(phases, ceil_div(kernel.rows(), rows), (min(kernel.rows(), rows) + 4) * kernel.keys);
  tiles.out.line("const idx first_held = {};", tiles.out.text(own * rows));
  tiles.out.line("const idx held = least({} - first_held, {});", tiles.out.text(kernel.rows()), rows);
}

void RowBlock::open_tiles(const AttentionTiles& tiles, const std::function<void()>& pack) const {
  Writer& out = tiles.out;
  const std::string keys = out.text(tiles.keys());
  out.open("for (idx first_key = 0; first_key < {}; first_key += {})", keys, kKeys);
  out.line("const idx keys = {};",
           tiles.keys() % kKeys == 0 ? std::to_string(kKeys) : fmt::format("least({} - first_key, {})", keys, kKeys));
  out.line("bool are_packed = false;");
  out.open("for (idx strip = 0; strip < held; strip += {})", strip);
  out.line("const idx first_row = first_held + strip, rows = least(held - strip, {});", strip);
  tiles.skip_if_hidden();
  out.open("if (!are_packed)");
  pack();
  out.line("are_packed = true;");
  out.close();
}

void RowBlock::close_tiles(const AttentionTiles& tiles) {
  tiles.out.close();
  tiles.out.close();
}

}  // namespace cpu

void print_attention(Writer& out, AttentionKernel& kernel, const cpu::BlockedAttention& schedule, Phases& phases) {
  const cpu::AttentionTiles tiles{out, kernel, schedule.vector, schedule.classes};
  kernel.backward ? print_backward(tiles, kernel, phases) : print_forward(tiles, phases);
}

}  // namespace cupola
