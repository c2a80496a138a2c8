// The backward passes of attention. They find a tile's weights again, and from them the gradients of its scores. The
// weighted pass leaves both to its slots.
#include "kernels/cuda/attention/tiles.h"

namespace cupola::cuda {
namespace {

enum Statistic : uint8_t { kPeak, kLogTotal, kDelta };

class Printer {
 public:
  Printer(Writer& out, const AttentionKernel& kernel, const TiledAttention& schedule)
      : out_(out), kernel_(kernel), backward_(*kernel.backward), tiles_(place_block(out, kernel, schedule)) {}

  Printed print() && {
    std::string early = out_.take_lines();
    start_sequence(tiles_);
    if (!kernel_.is_by_keys() && !kernel_.is_weighted()) load_own_statistics();
    std::vector<WeightedSum> sums;
    if (!backward_.own_stores.empty()) {
      out_.line("f32 gradients[{}] = {{}};", sums_in_thread(tiles_, kernel_.width));
      sums.push_back({"gradients", kernel_.is_weighted() ? "scores" : "pulls", false});
    }
    if (!backward_.value_stores.empty()) {
      out_.line("f32 value_gradients[{}] = {{}};", sums_in_thread(tiles_, kernel_.value_width));
      sums.push_back({"value_gradients", "scores", true});
    }
    declare_sums(tiles_);

    const Index first_line = open_tile_loop(tiles_);
    multiply_lines(tiles_, kernel_.needs_score_gradients());
    if (kernel_.is_by_keys()) out_.line("const f32* const statistics = {};", statistics_at(tiles_, "stage"));
    start_sums_of_tile(tiles_);
    for_each_score(tiles_, first_line, false, [&](const ScorePlace& place) { differentiate(place); });
    for (const WeightedSum& sum : sums) round_weights(tiles_, sum.weights);
    finish_sums_of_tile(tiles_, first_line);
    add_lines(tiles_, sums);
    out_.close();

    out_.line("wait_for_copies<0>();");
    store_rows();
    finish_sequence(tiles_);
    const TiledAttention& schedule = tiles_.schedule;
    return {.functions = {{.lines = out_.take_lines(),
                           .blocks = tiles_.blocks(),
                           .threads = schedule.threads(),
                           .early_lines = std::move(early),
                           .shared_bytes = schedule.shared_bytes(kernel_)}},
            .resident_blocks = schedule.resident_blocks,
            .tensor_maps = tensor_maps_of(tiles_)};
  }

 private:
  Index open_halves() {
    out_.line("UNROLL(2)");
    out_.open("for (idx half = 0; half < 2; ++half)");
    return tiles_.own_row(out_.variable("half", 2));
  }

  std::string exists(const Index& row) {
    if (!tiles_.has_ragged_rows()) return "true";
    const std::string text = out_.text(row);
    return text + " < " + out_.text(tiles_.rows());
  }

  void load_own_statistics() {
    out_.line("f32 statistics[{}][2];", TiledAttention::kStatistics);
    Body body(out_, {tiles_.position_of(open_halves()), 0});
    for (int kind = 0; const ScalarId statistic : {backward_.peak, backward_.log_total, backward_.delta})
      out_.line("statistics[{}][half] = get({}, 0);", kind++, body.value(statistic).name);
    out_.close();
  }

  std::string statistic(Statistic kind, const ScorePlace& place) {
    if (!kernel_.is_by_keys()) return fmt::format("statistics[{}][half]", static_cast<int>(kind));
    return fmt::format("statistics[{} + lane]", out_.text(place.line + int64_t{kind} * tiles_.schedule.streamed));
  }

  // Leaves the weights in `scores`, and the gradients of the products in `pulls`.
  void differentiate(const ScorePlace& place) {
    Body& body = place.body;
    const int lanes = body.points().lanes;
    if (kernel_.is_weighted()) return out_.line("LANES({}) scores[own + lane] = {};", lanes, place.score);
    const std::string dropout =
        kernel_.has_dropout() ? fmt::format(" * get({}, lane)", body.vector(kernel_.dropout)) : "";
    out_.line("Vec<f32, {}> score, gradient;", lanes);
    out_.open("LANES({})", lanes);
    out_.line("set(score, lane, {});", place.score);
    const std::string scale = scale_in_base_2(tiles_);
    const std::string log_total = statistic(kLogTotal, place);
    if (tiles_.is_scaled()) {
      out_.line("const f32 weight = weight_again<{}>(get(score, lane), {}, {});", !is_half(kernel_.dtype()), scale,
                log_total);
    } else {
      out_.line("const f32 weight = rough_exp2(fmaf(get(score, lane) - {}, {}, -{}));", statistic(kPeak, place), scale,
                log_total);
    }
    out_.line("scores[own + lane] = weight{};", dropout);
    if (kernel_.needs_score_gradients())
      out_.line("set(gradient, lane, weight * (pulls[own + lane]{} - {}));", dropout, statistic(kDelta, place));
    out_.close();
    if (!kernel_.needs_score_gradients()) return;

    body.bind(backward_.score_gradient, {"gradient", lanes});
    // A slot's derivative may be infinite or NaN where it is hidden.
    if (!backward_.own_stores.empty()) {
      const ScalarId slope = place.is_mixed ? backward_.masked_slope : backward_.slope;
      out_.line(
          "LANES({}) pulls[own + lane] = {}get({}, lane);", lanes,
          slope == backward_.score_gradient ? "" : "get(score, lane) == minus_infinity() ? 0 : ", body.vector(slope));
    }
    if (backward_.row_stores.empty() && backward_.sum_stores.empty()) return;
    take_amounts(tiles_, body,
                 "get(score, lane) != minus_infinity() && " + exists(tiles_.own_row(out_.variable("half", 2))));
  }

  void store_rows() {
    const Index row = open_halves();
    finish_sums_of_row(tiles_);
    out_.line("if (!({})) continue;", exists(row));
    const Index position = tiles_.position_of(row);
    store_sums("gradients", kernel_.output, backward_.own_stores, position, kernel_.width);
    store_sums("value_gradients", backward_.value_gradient, backward_.value_stores, position, kernel_.value_width);
    store_row_sums(tiles_, position);
    out_.close();
  }

  void store_sums(std::string_view name, ScalarId bound, const std::vector<int>& stores, const Index& position,
                  int width) {
    if (stores.empty()) return;
    out_.open("STEPS({})", width / 8);
    out_.line("const Vec<f32, 2> sums = {{{{{0}[4 * step + 2 * half], {0}[4 * step + 2 * half + 1]}}}};", name);
    const Index column = out_.define("run", width / 8, "step") * 8 + out_.variable("pair", 4) * 2;
    Body body(out_, {position, column, Points::Along::Columns, 2});
    body.bind(bound, {"sums", 2});
    body.store(stores);
    out_.close();
  }

  Writer& out_;
  const AttentionKernel& kernel_;
  const AttentionKernel::Backward& backward_;
  AttentionTiles tiles_;
};

}  // namespace

Printed print_backward(Writer& out, const AttentionKernel& kernel, const TiledAttention& schedule) {
  return Printer(out, kernel, schedule).print();
}

}  // namespace cupola::cuda
