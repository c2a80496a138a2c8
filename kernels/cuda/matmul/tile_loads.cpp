// The warps that fill the stages: the tokens' tile, and after it the weights' of one pass.

#include "kernels/cuda/matmul/tiling.h"
#include "kernels/cuda/print.h"
#include "scheduler/cuda/matmuls.h"
#include "scheduler/cuda/operands.h"

namespace cupola::cuda {
namespace {

using Loader = Route::Loader;

constexpr int kRowBytes = Tiles::kRowBytes;
constexpr int kPiecesInRow = kRowBytes / kAlignment;
constexpr int kRowsAcross = 64;

// One operand's tile in a stage.
struct Operand {
  ScalarId scalar;
  Route route;
  bool is_weight;
  int rows;
  int offset;  // In the stage, in bytes.
  Index extent;
  Index depth;

  const char* first() const { return is_weight ? "first_feature" : "first_token"; }
};

class Loaders {
 public:
  Loaders(const Tiling& tiling, std::vector<TensorMapSource>& maps)
      : tiling_(tiling), out_(tiling.out), kernel_(tiling.kernel), schedule_(tiling.schedule), maps_(maps) {}

  void print(const Section& section, std::string_view is_first) {
    // The tokens after the last group have no weight.
    out_.open("{}", kernel_.groups ? fmt::format("if (batch < {})", out_.text(kernel_.groups->count)) : "");
    out_.line("const int loader = thread_index() - {};", schedule_.multipliers());
    // With groups, finding the tile has needed the wait already.
    if (kernel_.groups || !waits_for_predecessor(out_.target())) is_first = "";
    for (const std::vector<int>& pass : passes_of(kernel_, section, schedule_))
      print_pass(section, pass, std::exchange(is_first, ""));
    out_.close();
  }

 private:
  int bytes_of(const Operand& operand) const { return size_of(kernel_.scalars[operand.scalar].dtype); }
  int size_in_stage(const Operand& operand) const { return operand.rows * kRowBytes * schedule_.panels; }
  int steps_of(const Operand& operand) const { return operand.rows * kPiecesInRow / schedule_.loaders(); }

  void leave_others_turns() {
    if (schedule_.issuers > 1) out_.line("if (turn % {} != loader / {}) continue;", schedule_.issuers, kWarp);
  }

  void print_pass(const Section& section, const std::vector<int>& pass, std::string_view waits_if) {
    const Product& first = kernel_.products[pass.front()];
    const Index depth = out_.with_multiples(first.depth);
    std::vector<Operand> operands = {
        {first.activation, schedule_.activations[pass.front()], false, schedule_.tokens, 0, kernel_.tokens, depth}};
    for (const int product : pass) {
      operands.push_back({kernel_.products[product].weight, schedule_.weights[product], true, tiling_.width_of(section),
                          operands.back().offset + size_in_stage(operands.back()), tiling_.features_of(section),
                          depth});
    }
    const auto each = [&](Loader loader, void (Loaders::*work)(const Operand&)) {
      int bytes = 0;
      for (const Operand& operand : operands) {
        if (operand.route.loader != loader) continue;
        if (work) (this->*work)(operand);
        bytes += size_in_stage(operand);
      }
      return bytes;
    };

    const int columns = schedule_.panels * kRowBytes / bytes_of(operands[0]);
    const auto start_boxes = [&](bool of_weights) {
      if (of_weights) out_.line("barrier_expect(ring.full(), {});", each(Loader::TensorMap, nullptr));
      boxes_ = 0;
      for (const Operand& operand : operands) {
        if (operand.route.loader == Loader::TensorMap && operand.is_weight == of_weights) load_boxes(operand);
      }
    };

    out_.open("");
    tiling_.declare_turns(first);
    out_.line("idx early = 0;");
    if (!waits_if.empty()) {
      out_.open("if ({})", waits_if);
      if (out_.target().has_warp_groups) {
        // The weights of the first stages are on their way before the kernel before this one has ended.
        out_.line("if (({} & {}) != 0) early = least(turns, {});", out_.overlap(), int{kWeightsReady},
                  schedule_.stages);
        out_.line("auto ahead = ring;");
        out_.line("UNROLL(1)");
        out_.open("for (idx turn = 0; loader % {} == 0 && turn < early; ++turn, ahead.advance())",
                  schedule_.loaders() / schedule_.issuers);
        leave_others_turns();
        out_.line("const auto& ring = ahead;");
        out_.line("const idx start = (first_turn + turn) * {};", columns);
        start_boxes(/*of_weights=*/true);
        out_.close();
      }
      out_.line("wait_for_predecessor({});", out_.overlap());
      out_.close();
    }
    each(Loader::Copies, &Loaders::find_rows);
    out_.line("UNROLL(1)");
    out_.open("for (idx turn = 0; turn < turns; ++turn, ring.advance())");
    out_.line("const idx start = (first_turn + turn) * {};", columns);
    leave_others_turns();
    out_.line("ring.wait_until_empty();");
    if (out_.target().has_warp_groups) {
      out_.open("if (loader % {} == 0)", schedule_.loaders() / schedule_.issuers);
      if (schedule_.keeps_weights) {
        out_.open("if (tile >= {} * idx(grid_size()))", schedule_.stages / ceil_div(depth.constant().value(), columns));
        out_.line("barrier_expect(ring.full(), {});", schedule_.tokens * kRowBytes);
        out_.otherwise();
      }
      out_.open("if (turn >= early)");
      start_boxes(/*of_weights=*/true);
      out_.close();
      if (schedule_.keeps_weights) out_.close();
      start_boxes(/*of_weights=*/false);
      out_.close();
    }
    each(Loader::Copies, &Loaders::copy_pieces);
    if (each(Loader::Computed, &Loaders::compute_pieces) > 0) {
      out_.line("commit_copies();");
      out_.line("wait_for_copies<0>();");
      out_.line("barrier_arrive(ring.full());");
    } else if (!schedule_.loads_by_maps_alone()) {
      out_.line("barrier_arrive_after_copies(ring.full());");
    }
    out_.close();
    out_.close();
  }

  // The blocks of a cluster take turns with the boxes of the weights.
  void load_boxes(const Operand& operand) {
    const StridedOperand strided = strided_operand(kernel_, operand.scalar).value();
    const bool across = operand.route.across;
    const int cluster = operand.is_weight ? tiling_.sharers : 1;
    const int rows = across ? kRowsAcross : operand.rows / cluster;
    // A single row has no stride of its own.
    const Index row_stride = strided.row_stride == 0 ? operand.depth * kAlignment : strided.row_stride;
    const Index pitch = across ? strided.depth_stride : row_stride;
    const bool batched = !(strided.batch_stride == 0);
    const Index batches = !batched ? 1 : kernel_.groups ? kernel_.groups->count : kernel_.batches;
    TensorMapSource map{strided.buffer,
                        bytes_of(operand),
                        strided.offset,
                        {operand.depth, operand.extent, batches},
                        {pitch, batched ? strided.batch_stride : pitch},
                        {kRowBytes / bytes_of(operand), rows, 1}};
    if (across) std::swap(map.extents[0], map.extents[1]);
    if (schedule_.panels > 1) return load_panels(operand, std::move(map), batched);
    const size_t number = number_of(std::move(map));
    for (int row = 0; row < operand.rows; row += rows) {
      const std::string along = fmt::format("{} + {}", operand.first(), row);
      const std::string turn =
          cluster > 1 ? fmt::format("if (block_index() % {} == {}) ", cluster, boxes_++ % cluster) : "";
      const std::string box =
          fmt::format("ring.tiles() + {}, map{}, {}, {}, {}, ring.full()", operand.offset + row * kRowBytes, number,
                      across ? along : "start", across ? "start" : along, batched ? "batch" : "0");
      if (operand.is_weight && tiling_.has_few_tiles && (batched || kernel_.batches == 1)) {
        out_.line("load_weight_box({}, {} <= {});", box, out_.text(kernel_.tokens), schedule_.tokens);
      } else {
        out_.line("{}load_box<{}>({});", turn, cluster, box);
      }
    }
  }

  // In one box, for which the depth is cut into two axes.
  void load_panels(const Operand& operand, TensorMapSource map, bool batched) {
    const int panel = map.box[0];
    map.extents = {panel, operand.extent, operand.depth / panel, map.extents[2], 1};
    map.strides = {map.strides[0], panel, map.strides[1], panel};
    map.box[2] = schedule_.panels;
    out_.line("load_box_5d(ring.tiles() + {}, map{}, 0, {}, start / {}, {}, 0, ring.full());", operand.offset,
              number_of(std::move(map)), operand.first(), panel, batched ? "batch" : "0");
  }

  size_t number_of(TensorMapSource map) {
    const size_t number = std::ranges::find(maps_, map) - maps_.begin();
    if (number == maps_.size()) maps_.push_back(std::move(map));
    return number;
  }

  // Opens a loop over the thread's pieces, each of which starts at `row` and `byte` of the tile.
  void open_pieces(const Operand& operand, bool unrolled = true) {
    if (unrolled) {
      out_.open("STEPS({})", steps_of(operand));
    } else {
      out_.line("UNROLL(2)");
      out_.open("for (int step = 0; step < {}; ++step)", steps_of(operand));
    }
    out_.line("const int line = step * {} + loader / {}, piece = loader % {};", schedule_.loaders() / kPiecesInRow,
              kPiecesInRow, kPiecesInRow);
    if (operand.route.across) {
      out_.line("const int row = line / {0} * {0} + piece * {1}, byte = line % {0} * 2;", kRowsAcross, kAlignment / 2);
    } else {
      out_.line("const int row = line, byte = piece * {};", kAlignment);
    }
  }

  std::string piece_in_stage(const Operand& operand) const {
    return fmt::format("ring.tiles() + {} + piece_in_tile<{}>(row, byte)", operand.offset, operand.route.across);
  }

  // Rows past the end give results that nobody stores, so any row will do for them.
  Index own_row(const Operand& operand) {
    const std::string row = fmt::format("least({} + row, {})", operand.first(), out_.text(operand.extent - 1));
    if (operand.is_weight) return out_.define("feature", operand.extent, row);
    out_.line("const idx token = {};", row);
    return 0;
  }

  // Done once for a tile, since a gather has to load and check an index for each.
  void find_rows(const Operand& operand) {
    if (operand.route.across) return;
    out_.line("const {}* rows{}[{}];", name_of(kernel_.scalars[operand.scalar].dtype), operand.offset,
              steps_of(operand));
    open_pieces(operand);
    Body body(out_, {own_row(operand), 0});
    const std::string pointer = body.pointer_to(operand.scalar);
    out_.line("rows{}[step] = {};", operand.offset, pointer);
    out_.close();
  }

  void copy_pieces(const Operand& operand) {
    open_pieces(operand);
    out_.line("const idx at = start + byte / {};", bytes_of(operand));
    const std::string depth = out_.text(operand.depth);
    if (operand.route.across) {
      const StridedOperand strided = strided_operand(kernel_, operand.scalar).value();
      const Index batch = outer_variable(Outer::Batch, Interval::kLimit);
      const Index start =
          strided.offset + batch * strided.batch_stride + out_.variable("at", operand.depth) * strided.depth_stride;
      const std::string pointer = out_.pointer(strided.buffer);
      const std::string address = out_.text(start);
      out_.line("copy_piece({0}, {1} + ({2} + {3} + row), at < {4} ? {5} - {3} - row : 0);", piece_in_stage(operand),
                pointer, address, operand.first(), depth, out_.text(operand.extent));
    } else {
      out_.line("copy_piece({}, rows{}[step] + at, {} - at);", piece_in_stage(operand), operand.offset, depth);
    }
    out_.close();
  }

  void compute_pieces(const Operand& operand) {
    const int lanes = kAlignment / bytes_of(operand);
    open_pieces(operand, /*unrolled=*/false);
    out_.line("const idx at = start + byte / {};", bytes_of(operand));
    const std::string depth = out_.text(operand.depth);
    Points points{.lanes = lanes, .count = "count"};
    if (operand.route.across) {
      out_.line("const int count = at < {} ? least({} - first_feature - row, {}) : 0;", depth,
                out_.text(operand.extent), lanes);
      points.row = lanes * out_.define("vector", ceil_div(operand.extent, lanes),
                                       fmt::format("(first_feature + row) / {}", lanes));
      points.column = out_.variable("at", operand.depth);
    } else {
      out_.line("const int count = least({} - at, {});", depth, lanes);
      points.row = own_row(operand);
      points.column = lanes * out_.define("vector", ceil_div(operand.depth, lanes), fmt::format("at / {}", lanes));
      points.along = Points::Along::Columns;
    }
    out_.line("{} value = {{}};", vector_type(kernel_.scalars[operand.scalar].dtype, lanes));
    out_.open("if (count > 0)");
    const std::string value = Body(out_, points).vector(operand.scalar);
    out_.line("value = {};", value);
    out_.close();
    out_.line("write_piece({}, value, count);", piece_in_stage(operand));
    out_.close();
  }

  const Tiling& tiling_;
  Writer& out_;
  const MatmulKernel& kernel_;
  const Tiles& schedule_;
  std::vector<TensorMapSource>& maps_;
  int boxes_ = 0;  // Of weights, in this stage so far.
};

}  // namespace

void print_loads(const Tiling& tiling, const Section& section, std::string_view is_first,
                 std::vector<TensorMapSource>& maps) {
  Loaders(tiling, maps).print(section, is_first);
}

}  // namespace cupola::cuda
