// A block multiplies a tile of tokens by a tile of features, over one slice of the depth. Its warps share the
// activation through shared memory, and each computes its own weights in registers. The slices are added in order:
// within a cluster, or where there is none, by a second launch.

#include "kernels/cuda/matmul/families.h"
#include "kernels/cuda/matmul/norm_prologue.h"
#include "kernels/cuda/matmul/streaming_loop.h"
#include "kernels/cuda/matmul/sum_table.h"
#include "kernels/cuda/print.h"

namespace cupola::cuda {
namespace {

constexpr int kFinishThreads = 128;

// A sum may take its terms in any order. In this one, a run uses all the bits of the elements that it loads.
void deal_depth_from_parts(const Writer& out, MatmulKernel& kernel, const StreamingMatmul& schedule) {
  const int share = schedule.vector / schedule.row_parts;
  const Index depth = kernel.products.front().depth;
  const Index place = Index::variable(Role::Loop, kDepth, depth);
  replace_variable(kernel, kDepth,
                   place / share % schedule.row_parts * (out.with_multiples(depth) / schedule.row_parts) +
                       place / schedule.vector * share + place % share);
}

class Streaming {
 public:
  Streaming(Writer& out, const MatmulKernel& kernel, const StreamingMatmul& schedule)
      : out_(out),
        kernel_(kernel),
        schedule_(schedule),
        norm_(out, kernel, schedule),
        layout_{schedule.tokens, schedule.block_features(), schedule.threads(), schedule.cluster, schedule.warps_deep},
        shared_bytes_(layout_.bytes()) {}

  Printed print() {
    Index feature_tiles = 0;
    for (const Section& section : kernel_.sections) feature_tiles = feature_tiles + tiles_of(section);
    // Blocks that read the same weights are neighbours, so that all but the first find them in the cache.
    const Shape grid = {feature_tiles, token_tiles(kernel_, schedule_.tokens), schedule_.slices};
    const Axes order = kernel_.batches == 1 && !kernel_.groups ? Axes{0, 1, 2} : Axes{1, 0, 2};
    const std::vector<Index> block = unflatten(out_.define("block", product(grid), "block_index()"), grid, order);
    if (has_predecessor()) {
      out_.line("{}({});", kernel_.groups ? "wait_for_predecessor" : "release_early", out_.overlap());
      norm_.prefetch_weights();
    }
    place_token_tile(out_, kernel_, schedule_.tokens, block[1]);
    if (kernel_.groups) out_.line("if (tokens == 0) return;");
    const std::string tile = out_.text(block[0]);
    out_.line("const idx token = 0, tile = {}, slice = {};", tile, out_.text(block[2]));
    out_.line("u8* const memory = block_memory();");
    out_.line("f32* const table = scratch<f32>(memory);");
    norm_.declare();
    Index first_tile = 0;
    for (const Section& section : kernel_.sections) {
      out_.open("if (tile < {})", out_.text(first_tile + tiles_of(section)));
      out_.line("const idx first_feature = (tile - {}) * {};", out_.text(first_tile), width_of(section));
      print_section(section);
      out_.line("return;");
      out_.close();
      first_tile = first_tile + tiles_of(section);
    }
    Printed printed{.resident_blocks = schedule_.resident_blocks};
    printed.functions.push_back({out_.take_lines(), product(grid), schedule_.threads(), schedule_.cluster, "",
                                 shared_bytes_, /*waits_itself=*/true});
    if (!needs_second_launch()) return printed;
    for (const Section& section : kernel_.sections) printed.functions.push_back(print_second_launch(section));
    printed.workspace_bytes = first_partial_of(static_cast<int>(kernel_.products.size())) * size_of(DType::F32);
    return printed;
  }

 private:
  bool has_predecessor() const { return waits_for_predecessor(out_.target()); }
  bool needs_second_launch() const { return schedule_.slices > schedule_.cluster; }
  Index features_of(const Section& section) const { return out_.with_multiples(section.features); }
  int width_of(const Section& section) const {
    return schedule_.block_features() / static_cast<int>(section.products.size());
  }
  Index tiles_of(const Section& section) const { return ceil_div(features_of(section), width_of(section)); }
  Index results_of(const Section& section) const { return kernel_.batches * kernel_.tokens * features_of(section); }

  Index first_partial_of(int product) const {
    Index first = 0;
    for (const Section& section : kernel_.sections) {
      const Index size = ceil_div(results_of(section) * schedule_.slices, TableLayout::kVector) * TableLayout::kVector;
      first = first + size * std::ranges::count_if(section.products, [&](int each) { return each < product; });
    }
    return first;
  }

  std::string partial(const Section& section, int product, const std::string& slice, const Index& feature) {
    const Index row = kernel_.batch() * kernel_.tokens + kernel_.token();
    const std::string at = out_.text(first_partial_of(product) + row * features_of(section) + feature);
    const std::string workspace = out_.workspace();
    return fmt::format("scratch<f32>({}) + ({} * {} + {})", workspace, slice, out_.text(results_of(section)), at);
  }

  void print_section(const Section& section) {
    const int features = schedule_.features / static_cast<int>(section.products.size());
    SumTable table(out_, kernel_, section, layout_, /*runs_epilogue=*/!needs_second_launch());
    StreamingLoop loop(out_, kernel_, schedule_, section, norm_, [&] { table.load_early(); });
    shared_bytes_ = std::max(shared_bytes_, loop.print());
    for (size_t i = 0; i < section.products.size(); ++i) {
      out_.line("deposit<{}, {}>(table + deep * {} + {}, sums{}, own - skipped, skipped, tokens);", layout_.pitch(),
                schedule_.across ? 1 : kWarp / StreamingMatmul::kRunsInStep, layout_.size(),
                i * schedule_.block_features() / schedule_.features * features, section.products[i]);
    }
    if (!needs_second_launch()) return table.finish();
    table.finish([&](Body& body) {
      const Points& points = body.points();
      for (const int product : section.products) {
        const std::string sums = table.sums_at(product, points);
        out_.line("store<{}>({}, {}{});", points.count.empty() ? kAlignment : 4,
                  partial(section, product, "slice", points.row), sums, points.count.empty() ? "" : ", count");
      }
    });
  }

  Function print_second_launch(const Section& section) {
    const Shape all = {kernel_.batches, kernel_.tokens, features_of(section)};
    const Index result =
        out_.define("result", product(all), fmt::format("idx(block_index()) * {} + thread_index()", kFinishThreads));
    out_.line("if (result >= {}) return;", out_.text(product(all)));
    const std::vector<Index> at = unflatten(result, all, all_axes(3));
    const std::string batch = out_.text(at[0]);
    out_.line("const idx batch = {}, token = {};", batch, out_.text(at[1]));
    const Index feature = out_.define("feature", all[2], out_.text(at[2]));
    Body body(out_, {feature, 0});
    print_epilogue(out_, kernel_, section, body, [&](int product, const Points& points) {
      const std::string total = out_.fresh("total");
      out_.line("f32 {} = *({});", total, partial(section, product, "0", points.row));
      out_.line("STEPS({}) {} += *({});", schedule_.slices - 1, total,
                partial(section, product, "(step + 1)", points.row));
      return fmt::format("literal({})", total);
    });
    return {out_.take_lines(), ceil_div(product(all), kFinishThreads), kFinishThreads};
  }

  Writer& out_;
  const MatmulKernel& kernel_;
  const StreamingMatmul& schedule_;
  NormPrologue norm_;
  TableLayout layout_;
  int shared_bytes_;
};

}  // namespace

Printed print(Writer& out, MatmulKernel& kernel, const StreamingMatmul& schedule) {
  if (schedule.in_groups) out.defer_faults();
  if (schedule.row_parts > 1) deal_depth_from_parts(out, kernel, schedule);
  return Streaming(out, kernel, schedule).print();
}

}  // namespace cupola::cuda
