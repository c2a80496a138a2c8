// The backward passes. They find a tile's weights again, and from them the gradients of its scores. The pass by
// keys holds one tile of them, and sums their gradients transposed, since its scores too have the keys in the lanes.
#include <algorithm>

#include "kernels/cpu/attention/tiles.h"

namespace cupola::cpu {
namespace {

using Packed = AttentionTiles::Packed;

constexpr int kKeys = AttentionTiles::kKeys;
constexpr int kRowsAtOnce = kKeys;  // In the pass by keys.

class Printer {
 public:
  Printer(const AttentionTiles& tiles, AttentionKernel& kernel)
      : tiles_(tiles), out_(tiles.out), kernel_(kernel), backward_(*kernel.backward) {
    for (const int number : backward_.sum_stores) {
      Store& store = kernel.stores[number];
      if (inputs_of(store).size() == 1) continue;
      // The place of a hidden score may lie anywhere.
      store.guard = static_cast<ScalarId>(kernel.scalars.size());
      kernel.scalars.push_back({.kind = ScalarKind::Sum, .dtype = DType::Bool});
    }
  }

  void print_by_queries(Phases& phases) {
    const RowBlock block(tiles_, phases);
    const int vectors = tiles_.vectors_in(kernel_.width);
    declare_operands(block.rows, block.strip);
    tiles_.declare_packed("keys_across", kKeys, kernel_.width);
    out_.line("{} sums[{}][{}];", tiles_.vector(), block.rows, vectors);
    out_.line("for (idx row = 0; row < held; ++row) LANES({}) sums[row][lane] = {}{{}};", vectors, tiles_.vector());
    for (const int number : backward_.row_stores)
      out_.line("{} amounts{}[{}] = {{}};", tiles_.vector(), number, block.rows);
    pack_rows("first_held", "held");

    block.open_tiles(tiles_, [&] {
      pack_keys();
      tiles_.pack_keys("keys_across", Packed::PanelAcross, kernel_.key, kernel_.width);
    });
    differentiate("strip");
    if (!backward_.own_stores.empty())
      out_.line(
          "multiply_packed<kFactors, {}>(sums + strip, as_rows<kFactors>(pulls, rows), rows, keys_across, keys, true);",
          kKeys);
    RowBlock::close_tiles(tiles_);

    out_.open("for (idx row = 0; row < held; ++row)");
    const Index query = tiles_.place_row("first_held + row");
    tiles_.store_line(query, kernel_.width, backward_.own_stores, [&](Body& body) {
      body.bind(kernel_.output, {"sums[row][vector]", tiles_.lanes});
    });
    for (const int number : backward_.row_stores) {
      Body body(out_, {query, 0});
      body.bind(kernel_.stores[number].value, {fmt::format("sum_of_lanes(amounts{}[row])", number), 1});
      body.store({number});
    }
    out_.close();
    tiles_.close_blocks(phases);
  }

  void print_by_keys(Phases& phases) {
    const Index own = tiles_.open_blocks(phases, ceil_div(tiles_.keys(), kKeys), kernel_.rows() * kKeys);
    out_.line("const idx first_key = {};", out_.text(own * kKeys));
    out_.line("const idx keys = least({} - first_key, {});", out_.text(tiles_.keys()), kKeys);
    std::vector<Gradient> gradients = {
        {"key_sums", "pulls", kernel_.query, kernel_.output, kernel_.width, backward_.own_stores},
        {"value_sums", "scores", backward_.output_gradient, backward_.value_gradient, kernel_.value_width,
         backward_.value_stores}};
    std::erase_if(gradients, [](const Gradient& gradient) { return gradient.stores.empty(); });
    declare_operands(kRowsAtOnce, kRowsAtOnce);
    tiles_.declare_packed("rows_across", kRowsAtOnce, std::max(kernel_.width, kernel_.value_width));
    for (const Gradient& gradient : gradients)
      out_.line("{} {}[{}][{}] = {{}};", tiles_.vector(), gradient.sums, gradient.width, kKeys / tiles_.lanes);
    pack_keys();

    const std::string rows = out_.text(kernel_.rows());
    out_.open("for (idx first_row = 0; first_row < {}; first_row += {})", rows, kRowsAtOnce);
    out_.line("const idx rows = least({} - first_row, {});", rows, kRowsAtOnce);
    tiles_.skip_if_hidden();
    pack_rows("first_row", "rows");
    differentiate("0");
    for (const Gradient& gradient : gradients) {
      tiles_.pack_rows("rows_across", Packed::RowsAcross, gradient.operand, gradient.width);
      out_.line(
          "multiply_packed<kFactors, {} / kFactors>({}, rows_across, {}, as_panel<kFactors>({}, rows), rows, true);",
          kRowsAtOnce, gradient.sums, gradient.width, gradient.factors);
    }
    out_.close();
    for (const Gradient& gradient : gradients) store_transposed(gradient);
    tiles_.close_blocks(phases);
  }

 private:
  // Of the keys or the values: the sum over the rows of the tile's `factors` times `operand`.
  struct Gradient {
    std::string_view sums;
    std::string_view factors;
    ScalarId operand;
    ScalarId bound;
    int width;
    std::vector<int> stores;
  };

  void declare_operands(int rows, int rows_in_tile) {
    tiles_.declare_packed("queries", rows, kernel_.width);
    tiles_.declare_packed("key_panel", kKeys, kernel_.width);
    if (kernel_.needs_score_gradients()) {
      tiles_.declare_packed("output_gradients", rows, kernel_.value_width);
      tiles_.declare_packed("value_panel", kKeys, kernel_.value_width);
    }
    out_.line("{0} scores[{1}][{2}], pulls[{1}][{2}];", tiles_.vector(), rows_in_tile, kKeys / tiles_.lanes);
  }

  void pack_rows(std::string_view first, std::string_view count) {
    tiles_.pack_rows("queries", Packed::Rows, kernel_.query, kernel_.width, first, count);
    if (kernel_.needs_score_gradients())
      tiles_.pack_rows("output_gradients", Packed::Rows, backward_.output_gradient, kernel_.value_width, first, count);
  }

  void pack_keys() {
    tiles_.pack_keys("key_panel", Packed::Panel, kernel_.key, kernel_.width);
    if (kernel_.needs_score_gradients())
      tiles_.pack_keys("value_panel", Packed::Panel, kernel_.value, kernel_.value_width);
  }

  // Leaves the weights in `scores`, and the gradients of the products in `pulls`.
  void differentiate(std::string_view first_packed) {
    const auto multiply = [&](std::string_view into, std::string_view rows, std::string_view panel, int width) {
      out_.line("multiply_packed<kFactors, {0}>({1}, {2} + {3} * ({0}), rows, {4}, {5}, false);", tiles_.pitch(width),
                into, rows, first_packed, panel, width);
    };
    multiply("scores", "queries", "key_panel", kernel_.width);
    if (kernel_.needs_score_gradients()) multiply("pulls", "output_gradients", "value_panel", kernel_.value_width);
    tiles_.multiply_sides();
    tiles_.for_each_run(true, [&](const ScoreRun& run) { differentiate(run); });
  }

  void differentiate(const ScoreRun& run) {
    Body& body = run.body;
    const int lanes = body.points().lanes;
    const auto of_row = [&](ScalarId id) { return fmt::format("get({}, 0)", body.value(id).name); };
    out_.line("const auto score = {};", tiles_.slot_of(run));
    if (kernel_.is_weighted()) return out_.line("store<4>((f32*)pulls + {}, score);", run.offset);
    const std::string peak = kernel_.settings.scale ? "0" : of_row(backward_.peak);
    const std::string log_total = of_row(backward_.log_total);
    out_.line("const auto weights = weights_again(score, {}, {}, {});", peak, tiles_.scale(), log_total);
    const std::string dropout = kernel_.has_dropout() ? body.vector(kernel_.dropout) : "";
    const auto dropped = [&](const std::string& x) {
      return dropout.empty() ? x : fmt::format("mul({}, {})", x, dropout);
    };
    if (!backward_.value_stores.empty()) out_.line("store<4>((f32*)scores + {}, {});", run.offset, dropped("weights"));
    if (!kernel_.needs_score_gradients()) return;

    const std::string delta = body.vector(backward_.delta);
    out_.line("const auto gradient = mul(weights, sub({}, {}));",
              dropped(fmt::format("load<{}, 4>((const f32*)pulls + {})", lanes, run.offset)), delta);
    body.bind(backward_.score_gradient, {"gradient", lanes});
    out_.line("const auto is_seen = ne(score, splat<{}>(literal(kMinusInfinity)));", lanes);
    // A slot's derivative may be infinite or NaN where it is hidden.
    const auto unless_hidden = [&](ScalarId id) {
      return fmt::format("where(is_seen, {}, {}{{}})", body.vector(id), vector_type(DType::F32, lanes));
    };
    if (!backward_.own_stores.empty()) {
      const std::string slope = unless_hidden(run.is_mixed ? backward_.masked_slope : backward_.slope);
      out_.line("store<4>((f32*)pulls + {}, {});", run.offset, slope);
    }
    for (const int number : backward_.row_stores) {
      const std::string amount = unless_hidden(kernel_.stores[number].value);
      out_.line("store<4>((f32*)&amounts{0}[strip + row], add(load<{1}, 4>((f32*)&amounts{0}[strip + row]), {2}));",
                number, lanes, amount);
    }
    for (const int number : backward_.sum_stores) {
      const Store& store = kernel_.stores[number];
      const std::string amount = out_.fresh("amount");
      out_.line("const auto {} = {};", amount, unless_hidden(store.value));
      Body own(out_, body.points(), &body);
      own.bind(store.value, {amount, lanes});
      if (store.guard != kNoScalar) own.bind(store.guard, {"is_seen", lanes});
      own.store({number});
    }
  }

  void store_transposed(const Gradient& gradient) {
    const int pitch = tiles_.vectors_in(gradient.width) * tiles_.lanes;
    out_.open("");
    out_.line("alignas(64) u32 lines[{} * {}];", kKeys, pitch);
    out_.line("const auto source = [&](idx outer, idx inner) {{ return (const f32*){}[outer] + inner; }};",
              gradient.sums);
    out_.line("pack<1, {}, true, false, {}>(lines, source, keys, {});", tiles_.lanes, pitch, gradient.width);
    out_.open("for (idx line = 0; line < keys; ++line)");
    const Index key = out_.define("key", tiles_.keys(), "first_key + line");
    tiles_.store_line(key, gradient.width, gradient.stores, [&](Body& body) {
      out_.line("const auto sums = load<{0}, 4>((const f32*)lines + line * {1} + vector * {0});", tiles_.lanes, pitch);
      body.bind(gradient.bound, {"sums", tiles_.lanes});
    });
    out_.close();
    out_.close();
  }

  const AttentionTiles& tiles_;
  Writer& out_;
  const AttentionKernel& kernel_;
  const AttentionKernel::Backward& backward_;
};

}  // namespace

void print_backward(const AttentionTiles& tiles, AttentionKernel& kernel, Phases& phases) {
  Printer printer(tiles, kernel);
  kernel.is_by_keys() ? printer.print_by_keys(phases) : printer.print_by_queries(phases);
}

}  // namespace cupola::cpu
