// Side products. One that follows the distance multiplies the tile's own lines by those of all its diagonals.
#include "kernels/cpu/attention/tiles.h"

namespace cupola::cpu {
namespace {

using Packed = AttentionTiles::Packed;
using Side = node::Attention::Side;

constexpr int kKeys = AttentionTiles::kKeys;

struct SidePrinter {
  const AttentionTiles& tiles;
  const AttentionKernel::Side& side;
  std::string name;
  Writer& out = tiles.out;
  const AttentionKernel& kernel = tiles.kernel;

  void multiply(std::string_view into, std::string_view count) const {
    out.line("multiply_packed<kFactors, {}>({}, side_rows, {}, side_panel, {}, false);", tiles.pitch(side.width), into,
             count, side.width);
  }

  void pack_queries() const {
    tiles.pack_lines("side_rows", Packed::Rows, side.first, side.width, "first_row", "rows", kernel.queries);
  }

  void direct() const {
    pack_queries();
    tiles.pack_keys("side_panel", Packed::Panel, side.second, side.width);
    multiply(name, "rows");
  }

  void by_query() const {
    pack_queries();
    out.line("{} band[2][{}][{}];", tiles.vector(), kKeys, kKeys / tiles.lanes);
    out.open("for (idx panel = 0; panel < 2; ++panel)");
    out.line("const idx first = first_key - first_row - rows + {} + panel * {};", out.text(kernel.queries), kKeys);
    tiles.pack_lines("side_panel", Packed::Panel, side.second, side.width, "first", std::to_string(kKeys),
                     kernel.diagonals());
    multiply("band[panel]", "rows");
    out.close();
    out.line("shift_rows({}, band[0], band[1], rows);", name);
  }

  void by_key() const {
    tiles.pack_keys("side_panel", Packed::Panel, side.first, side.width);
    out.line("{} band[{}][{}];", tiles.vector(), 2 * kKeys, kKeys / tiles.lanes);
    out.line("const idx first = first_row - first_key + {}, crossed = rows + {};", out.text(kernel.keys - kKeys),
             kKeys - 1);
    tiles.pack_lines("side_rows", Packed::Rows, side.second, side.width, "first", "crossed", kernel.diagonals());
    multiply("band", "crossed");
    out.line("shift_columns({}, band, rows);", name);
  }

  void print() const {
    out.line("{} {}[{}][{}];", tiles.vector(), name, kKeys, kKeys / tiles.lanes);
    out.open("");
    tiles.declare_packed("side_rows", side.kind == Side::ByKey ? 2 * kKeys : kKeys, side.width);
    tiles.declare_packed("side_panel", kKeys, side.width);
    side.kind == Side::Direct ? direct() : side.kind == Side::ByQuery ? by_query() : by_key();
    out.close();
  }
};

}  // namespace

void AttentionTiles::multiply_sides() const {
  for (int number = 0; const AttentionKernel::Side& side : kernel.sides)
    SidePrinter{*this, side, fmt::format("side{}", number++)}.print();
}

void AttentionTiles::bind_sides(Body& body, std::string_view offset) const {
  const int count = body.points().lanes;
  for (int number = 0; const AttentionKernel::Side& side : kernel.sides) {
    out.line("const auto of_side{0} = load<{1}, 4>((const f32*)side{0} + {2});", number, count, offset);
    body.bind(side.product, {fmt::format("of_side{}", number++), count});
  }
}

}  // namespace cupola::cpu
