// The warps that multiply a TiledMatmul's stages, and leave the rounded results in shared memory.

#include "kernels/cuda/matmul/tiled.h"
#include "scheduler/cuda/matmuls.h"

namespace cupola::cuda {
namespace {

class Multipliers {
 public:
  Multipliers(const Tiling& tiling, const TiledMatmul& schedule)
      : tiling_(tiling),
        out_(tiling.out),
        kernel_(tiling.kernel),
        schedule_(schedule),
        fragments_(out_.target().has_warp_groups ? 1 : 2) {}

  void print() {
    out_.line("const int own_token = thread_index() / {} * {};", kWarp * fragments_, 16 * fragments_);
    out_.line("const int round = own_token / {};", schedule_.staged_tokens());
    out_.line("u32 side = 0, staged_parity = round == 0;");
    // The compiler takes sums that nothing has set to be alive from the start, so all sections share one array.
    if (!adds_to_sums(tiling_)) out_.line("f32 sums[1][{}];", widest_pass(kernel_, schedule_) / 2);
    tiling_.each_tile([&](const Section& section) {
      out_.line("const int own_feature = thread_index() / {} % {} * {};", kWarp, fragments_, own_width(section));
      declare_side(out_, schedule_);
      bool is_first = true;
      for (const std::vector<int>& pass : passes_of(kernel_, section, schedule_)) {
        out_.open("");
        if (adds_to_sums(tiling_))
          out_.line("f32 sums[{}][{}] = {{}};", fragments_, own_width(section) * pass.size() / 2);
        for (const int product : pass) load_for_results(section, product);
        print_products(tiling_, section, pass);
        if (std::exchange(is_first, false)) out_.line("barrier_wait(staged_empty + round + side, staged_parity);");
        for (size_t i = 0; i < pass.size(); ++i)
          stage_results(section, pass[i], static_cast<int>(i) * own_width(section) / 2);
        out_.close();
      }
      out_.line("sync_warp();");
      out_.line("release_stage(staged_full + side);");
      turn_side(out_, schedule_);
    });
  }

 private:
  int own_width(const Section& section) const { return tiling_.width_of(section) / fragments_; }

  // The loads that the product's result needs for each token alone, or for each feature alone.
  std::vector<ScalarId> loads_by(const Product& product, bool features) const {
    const std::vector<bool> needed = reachable_from(kernel_, {product.result});
    std::vector<ScalarId> loads;
    for (ScalarId id = 0; id <= product.result; ++id) {
      const Scalar& load = kernel_.scalars[id];
      if (!needed[id] || !is_direct_load(load) || uses(load.index, Role::Loop, kFeature) != features) continue;
      const bool per_token = uses(load.index, Role::Outer, static_cast<int>(Outer::Token));
      if (!features || (!per_token && is_float(load.dtype) && size_of(load.dtype) > 1)) loads.push_back(id);
    }
    return loads;
  }

  // For the two features that start so many pairs into the warp's own. Those past the end take the last ones again.
  Points pair_at(const Section& section, const std::string& pair) {
    const Index features = tiling_.features_of(section);
    const Index pairs = ceil_div(features, 2);
    const Index first =
        2 * out_.define("pair", pairs,
                        fmt::format("least((first_feature + own_feature) / 2 + {}, {})", pair, out_.text(pairs - 1)));
    return {first, 0, Points::Along::Rows, 2, count_within(out_, features, first, 2)};
  }

  void open_tokens() {
    out_.open("STEPS({})", 2 * fragments_);
    out_.line("const int row = own_token + step * 8 + thread_index() % {} / 4, half = step;", kWarp);
    out_.line("const idx token = least(first_token + row, {});", out_.text(kernel_.tokens - 1));
  }

  // A bias or a scale arrives while the products run. The warp holds one copy of what goes by the features.
  void load_for_results(const Section& section, int product) {
    for (const ScalarId id : loads_by(kernel_.products[product], /*features=*/true)) {
      const int64_t count = ceil_div(own_width(section), 2 * kWarp);
      out_.line("{} held{}_{}[{}];", vector_type(kernel_.scalars[id].dtype, 2), product, id, count);
      out_.open("STEPS({})", count);
      const std::string value =
          Body(out_, pair_at(section, fmt::format("step * {0} + idx(thread_index() % {0})", kWarp))).vector(id);
      out_.line("held{}_{}[step] = {};", product, id, value);
      out_.close();
    }
    for (const ScalarId id : loads_by(kernel_.products[product], /*features=*/false)) {
      out_.line("{} held{}_{}[{}];", vector_type(kernel_.scalars[id].dtype, 1), product, id, 2 * fragments_);
      open_tokens();
      const std::string value = Body(out_, {}).vector(id);
      out_.line("held{}_{}[step] = {};", product, id, value);
      out_.close();
    }
  }

  void stage_results(const Section& section, int number, int first_sum) {
    const Product& product = kernel_.products[number];
    const auto plane = std::ranges::find(section.products, number) - section.products.begin();
    out_.open("STEPS({})", own_width(section) / 8);
    out_.line("const int eighth = step, own_pair = 4 * step + thread_index() % 4;");
    Body body(out_, pair_at(section, "own_pair"));
    for (const ScalarId id : loads_by(product, /*features=*/true)) {
      out_.line("const auto value{1}_ = value_of_lane(held{0}_{1}[step / 8], own_pair);", number, id);
      body.bind(id, {fmt::format("value{}_", id), 2});
    }
    open_tokens();
    for (const ScalarId id : loads_by(product, /*features=*/false))
      body.bind(id, {fmt::format("held{}_{}[half]", number, id), 1});
    out_.line("const f32* const two = sums[half / 2] + {} + eighth * 4 + half % 2 * 2;", first_sum);
    body.bind(product.sum, {"Vec<f32, 2>{{two[0], two[1]}}", 2});
    const std::string result = body.vector(product.result);
    out_.line("store<4>(staged + ((row - round * {}) * {} + {} + own_feature + 2 * own_pair), {});",
              schedule_.staged_tokens(), schedule_.staging_pitch() / 2, plane * tiling_.width_of(section), result);
    out_.close();
    out_.close();
  }

  const Tiling& tiling_;
  Writer& out_;
  const MatmulKernel& kernel_;
  const TiledMatmul& schedule_;
  int fragments_;  // Of 16 tokens, for each warp.
};

}  // namespace

void print_multipliers(const Tiling& tiling, const TiledMatmul& schedule) { Multipliers(tiling, schedule).print(); }

}  // namespace cupola::cuda
