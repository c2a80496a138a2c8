// The forward pass of attention: a running softmax over the tiles, whose partial results are then merged.
#include "kernels/cuda/attention/tiles.h"

namespace cupola::cuda {
namespace {

constexpr int kPiece = TiledAttention::vector;
constexpr int kMergingThreads = 64;

class Printer {
 public:
  Printer(Writer& out, const AttentionKernel& kernel, const TiledAttention& schedule)
      : out_(out),
        kernel_(kernel),
        schedule_(schedule),
        tiles_(place_block(out, kernel, schedule)),
        pieces_(kernel.value_width / kPiece),
        partial_(TiledAttention::partial_size(kernel)) {}

  Printed print() && {
    Printed printed{
        .functions = {sweep()}, .resident_blocks = schedule_.resident_blocks, .tensor_maps = tensor_maps_of(tiles_)};
    if (schedule_.splits > 1) {
      printed.functions.push_back(merge_splits());
      printed.workspace_bytes = tiles_.heads() * tiles_.rows() * schedule_.splits * partial_ * size_of(DType::F32);
    }
    return printed;
  }

 private:
  Function sweep() {
    std::string early = out_.take_lines();
    start_sequence(tiles_);
    out_.line("Softmax<{}, {}> softmax;", tiles_.is_scaled(), sums_in_thread(tiles_, kernel_.value_width));
    take_tiles();
    out_.line("wait_for_copies<0>();");
    out_.line("sync_block();");
    out_.line("f32* const partials = scratch<f32>(block_memory());");
    out_.line("softmax.write<{}>(partials + {});", kernel_.value_width,
              out_.text((tiles_.key_warp * schedule_.rows + tiles_.row_warp * TiledAttention::kRowsInWarp) * partial_));
    out_.line("sync_block();");
    merge_warps();
    finish_sequence(tiles_);
    return {.lines = out_.take_lines(),
            .blocks = tiles_.blocks(),
            .threads = schedule_.threads(),
            .early_lines = std::move(early),
            .shared_bytes = schedule_.shared_bytes(kernel_)};
  }

  void take_tiles() {
    const Index first_key = open_tile_loop(tiles_);
    multiply_lines(tiles_, false);
    for_each_score(tiles_, first_key, true, [&](const ScorePlace& place) {
      out_.line("LANES({}) scores[own + lane] = {};", place.body.points().lanes, place.score);
    });
    if (is_half(kernel_.dtype()) && !kernel_.has_dropout()) {
      out_.line("u32 rounded_scores[{}];", tiles_.lines_in_warp() / 4);
      weigh(fmt::format("rounded_scores[word] = {}_pair(a, b);", name_of(kernel_.dtype())));
    } else {
      weigh("scores[2 * word] = a, scores[2 * word + 1] = b;");
      if (kernel_.has_dropout()) drop_weights(tiles_, first_key);
      round_weights(tiles_, "scores");
    }
    add_lines(tiles_, {{"softmax.sums", "scores", true}});
    out_.close();
  }

  void weigh(std::string_view taking) {
    out_.line("softmax.weigh(scores, {}, [&](f32 a, f32 b, int word) {{ {} }});", scale_in_base_2(tiles_), taking);
  }

  // Through shared memory, which also gives each thread a whole piece to store.
  void merge_warps() {
    const int items = schedule_.rows * pieces_;
    out_.line("UNROLL(2)");
    out_.open("for (idx item = thread_index(); item < {}; item += {})", items, schedule_.threads());
    const Index item = out_.variable("item", items);
    const Index row = tiles_.first_row + item / pieces_;
    if (tiles_.has_ragged_rows()) {
      const std::string text = out_.text(row);
      out_.line("if ({} >= {}) break;", text, out_.text(tiles_.rows()));
    }
    const Index piece = out_.define("piece", pieces_, out_.text(item % pieces_));
    merge("partials + " + out_.text(item / pieces_ * partial_), schedule_.rows * partial_, schedule_.key_warps);
    if (schedule_.splits > 1) {
      out_.line("merged.write<{}>({} + split * {}, piece);", kernel_.value_width,
                in_workspace(tiles_.head * tiles_.rows() + row), partial_);
    } else {
      store(row, piece);
    }
    out_.close();
  }

  Function merge_splits() {
    const Index items = tiles_.heads() * tiles_.rows() * pieces_;
    const Index item =
        out_.define("item", items, fmt::format("idx(block_index()) * {} + thread_index()", kMergingThreads));
    out_.line("if (item >= {}) return;", out_.text(items));
    const Index row = out_.define("row", tiles_.heads() * tiles_.rows(), out_.text(item / pieces_));
    const Index piece = out_.define("piece", pieces_, out_.text(item % pieces_));
    place_head(tiles_, row / tiles_.rows());
    merge(in_workspace(row), partial_, schedule_.splits);
    store(row % tiles_.rows(), piece);
    return {out_.take_lines(), ceil_div(items, kMergingThreads), kMergingThreads};
  }

  // The first partial result of a row, counted through all heads.
  std::string in_workspace(const Index& row) {
    const std::string workspace = out_.workspace();
    return fmt::format("scratch<f32>({}) + i64({}) * {}", workspace, out_.text(row), schedule_.splits * partial_);
  }

  void merge(std::string_view first, int stride, int count) {
    out_.line("const PartialRow merged = merge_partials<{}, {}, {}>({}, {}, piece);", tiles_.is_scaled(),
              kernel_.value_width, count, first, stride);
  }

  void store(const Index& row, const Index& piece) {
    const Index query = tiles_.position_of(row);
    std::vector<int> outputs;
    std::vector<int> statistics;
    for (const int number : all_stores(kernel_))
      (kernel_.stores[number].per_column ? outputs : statistics).push_back(number);
    Body pieces(out_, {query, piece * kPiece, Points::Along::Columns, kPiece});
    pieces.bind(kernel_.output, {"merged.output()", kPiece});
    pieces.bind(kernel_.total, {"literal(merged.total)", 1});
    pieces.store(outputs);
    if (statistics.empty()) return;
    out_.open("if (piece == 0)");
    Body rows(out_, {query, 0});
    rows.bind(kernel_.peak, {"literal(merged.peak)", 1});
    rows.bind(kernel_.total, {"literal(merged.total)", 1});
    rows.store(statistics);
    out_.close();
  }

  Writer& out_;
  const AttentionKernel& kernel_;
  const TiledAttention& schedule_;
  AttentionTiles tiles_;
  int pieces_;
  int partial_;
};

}  // namespace

Printed print_forward(Writer& out, const AttentionKernel& kernel, const TiledAttention& schedule) {
  return Printer(out, kernel, schedule).print();
}

}  // namespace cupola::cuda
