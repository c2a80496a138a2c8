// The warps that run a TiledMatmul's epilogue on one tile, while the next is being multiplied. They work as a pointwise
// kernel does, except that the products come from shared memory.

#include <numeric>
#include <set>

#include "kernels/cuda/loops/partials.h"
#include "kernels/cuda/matmul/tiled.h"
#include "kernels/epilogue.h"

namespace cupola::cuda {
namespace {

constexpr int kVector = TiledMatmul::vector;
constexpr int kLineBytes = 128;
constexpr int kMostBytesUnderWay = 64;  // For each thread, which holds as many for the current turn.
constexpr int kMostBytesOfFeatures = 96;
constexpr int kMostScalarsInFourSteps = 40;  // Each step is another copy of the text to compile.
constexpr int kVectorsInStrip = kWarp / TiledMatmul::kRunsInChunk;

std::vector<ScalarId> totals_of(const MatmulKernel& kernel) {
  std::vector<ScalarId> totals;
  for (ScalarId id = 0; id < std::ssize(kernel.scalars); ++id) {
    if (kernel.scalars[id].kind == ScalarKind::Total) totals.push_back(id);
  }
  return totals;
}

// Those of the totals, or else the others.
std::vector<int> stores_of(const MatmulKernel& kernel, const Section& section, bool of_totals) {
  const std::vector<bool> late = after_totals(kernel);
  std::vector<int> stores = section.stores;
  std::erase_if(stores, [&](int store) { return late[kernel.stores[store].value] != of_totals; });
  return stores;
}

// Such as a batch norm's scale and shift: what the roots need that is the same for all tokens, as far as registers go.
std::vector<ScalarId> values_of_features(const MatmulKernel& kernel, const std::vector<ScalarId>& roots) {
  const std::vector<bool> needed = reachable_from(kernel, roots);
  const std::vector<bool> varies = varies_with_token(kernel);
  std::set<ScalarId> found;
  for (ScalarId id = 0; id < std::ssize(needed); ++id) {
    const Scalar& scalar = kernel.scalars[id];
    if (!needed[id] || !varies[id] || scalar.kind == ScalarKind::Product) continue;
    for (const ScalarId input : inputs_of(scalar)) {
      if (!varies[input] && depends_on(kernel, input, Role::Loop, kFeature)) found.insert(input);
    }
  }
  std::vector<ScalarId> values;
  int bytes = 0;
  for (const ScalarId id : found) {
    const DType dtype = kernel.scalars[id].dtype;
    bytes += kVector * (is_float(dtype) ? size_of(dtype) : std::max(size_of(dtype), 4));
    if (bytes <= kMostBytesOfFeatures) values.push_back(id);
  }
  return values;
}

int64_t chunk_of(const TiledMatmul& schedule) { return schedule.runs.length * TiledMatmul::kRunsInChunk; }

Partials partials_of(const Tiling& tiling, const TiledMatmul& schedule) {
  return {tiling.out, totals_of(tiling.kernel), schedule.runs.partials,
          ceil_div(tiling.kernel.tokens, chunk_of(schedule)), tiling.kernel.sections.front().features};
}

class Epilogue {
 public:
  Epilogue(const Tiling& tiling, const TiledMatmul& schedule, const Section& section)
      : tiling_(tiling),
        out_(tiling.out),
        kernel_(tiling.kernel),
        schedule_(schedule),
        section_(section),
        features_(tiling.features_of(section)),
        vectors_(tiling.width_of(section) / kVector),
        totals_(totals_of(kernel_)),
        stores_(stores_of(kernel_, section, false)) {
    std::vector<ScalarId> roots = totals_;
    for (const int store : stores_) std::ranges::copy(inputs_of(kernel_.stores[store]), std::back_inserter(roots));
    const std::vector<bool> needed = reachable_from(kernel_, roots);
    if (totals_.empty()) of_features_ = values_of_features(kernel_, roots);
    loads_ = loads_that_need_not_wait(kernel_, std::move(roots), of_features_);
    int bytes = 1;
    for (const ScalarId load : loads_) bytes += size_of(kernel_.scalars[load].dtype) * kVector;
    const bool is_light = std::ranges::count(needed, true) <= kMostScalarsInFourSteps;
    steps_ = is_light && 4 * bytes <= kMostBytesUnderWay + 4 ? 4 : 2 * bytes <= kMostBytesUnderWay + 2 ? 2 : 1;
    loads_ahead_ = bytes <= kMostBytesUnderWay + 1;
  }

  void print() {
    prefetch();
    if (totals_.empty()) take_features();
    const int rows = schedule_.staged_tokens();
    out_.line("const idx tile_start = first_token, tile_tokens = tokens;");
    out_.line("UNROLL(1)");
    out_.open("for (int round = 0; round < {}; ++round)", schedule_.rounds);
    declare_side(out_, schedule_);
    out_.line("const idx first_token = tile_start + round * {};", rows);
    out_.line("const int tokens = least(tile_tokens - round * {0}, {0});", rows);
    totals_.empty() ? print_rows() : print_runs();
    out_.line("sync_warp();");
    out_.line("release_stage(staged_empty + (round + 1) % {} + side);", schedule_.rounds);
    turn_side(out_, schedule_);
    out_.close();
  }

 private:
  // Declares `token`, and leaves the loop's turn if the vector lies outside.
  Points vector_at(const std::string& row, const std::string& vector) {
    out_.line("const idx token = first_token + {};", row);
    const Index first = kVector * out_.define("at", ceil_div(features_, kVector),
                                              fmt::format("first_feature / {} + {}", kVector, vector));
    out_.line("if (token - first_token >= tokens || at * {} >= {}) continue;", kVector, out_.text(features_));
    return {first, 0, Points::Along::Rows, kVector, count_within(out_, features_, first, kVector)};
  }

  int rows_at_once() const { return schedule_.finishers() / vectors_; }

  // A thread keeps its features throughout the tile. Those past the end take the last ones again, and do no row.
  void take_features() {
    const Index vectors = ceil_div(features_, kVector);
    out_.line("const idx wanted = first_feature / {} + finisher % {};", kVector, vectors_);
    out_.line("const int own_row = wanted < {} && finisher < {} ? finisher / {} : {};", out_.text(vectors),
              rows_at_once() * vectors_, vectors_, schedule_.tokens);
    const Index first = kVector * out_.define("at", vectors, fmt::format("least(wanted, {})", out_.text(vectors - 1)));
    per_feature_.emplace(out_,
                         Points{first, 0, Points::Along::Rows, kVector, count_within(out_, features_, first, kVector)});
    per_feature_->values(of_features_);
  }

  // These warps have nothing else to do yet, and too few loads under way later to cover the way to memory.
  void prefetch() {
    for (const ScalarId id : loads_) {
      const Scalar& load = kernel_.scalars[id];
      if (!is_direct_load(load) || !uses(load.index, Role::Loop, kFeature) ||
          !uses(load.index, Role::Outer, static_cast<int>(Outer::Token)))
        continue;
      const int apart = kLineBytes / (kVector * size_of(load.dtype));
      const int64_t lines = ceil_div(vectors_, apart);
      out_.line("UNROLL(1)");
      out_.open("for (int spot = finisher; spot < tokens * {}; spot += {})", lines, schedule_.finishers());
      const Points points = vector_at(fmt::format("spot / {}", lines), fmt::format("spot % {} * {}", lines, apart));
      const std::string pointer = Body(out_, {points.row, 0}).pointer_to(id);
      out_.line("fetch_line({});", pointer);
      out_.close();
    }
  }

  // A loop over `turn`, whose loads are issued one turn ahead. `place` declares the vector of `own_turn` and `step`.
  void print_turns(std::string_view first, const std::string& end, int stride, const std::function<Points()>& place) {
    const auto each_step = [&](const std::string& turn) {
      return [this, turn, &end, &place](const std::function<void(Body&)>& work) {
        out_.open("STEPS({})", steps_);
        out_.line("const int own_turn = {};", turn);
        out_.line("if (own_turn >= {}) continue;", end);
        Body body(out_, place(), per_feature_ ? &*per_feature_ : nullptr);
        work(body);
        out_.close();
      };
    };
    Held next(steps_, kVector);
    if (loads_ahead_) next.sweep(out_, each_step(std::string(first)), loads_);
    if (totals_.empty()) out_.line("barrier_wait(staged_full + side, staged_parity);");
    out_.line("UNROLL(1)");
    out_.open("for (int turn = {}; turn < {}; turn += {})", first, end, stride);
    Held held = next.hand_over(out_);
    if (loads_ahead_) next.sweep(out_, each_step(fmt::format("turn + {}", stride)), loads_);
    held.sweep(out_, each_step("turn"), {}, [&](Body& body) {
      bind_products(out_, body, kernel_, section_.stores, [&](int product, const Points& points) {
        const auto plane = std::ranges::find(section_.products, product) - section_.products.begin();
        const int64_t multiple = std::gcd<int64_t>(points.row.known_multiple(), points.lanes);
        return fmt::format("load<{}, {}>(staged + ((token - first_token) * {} + {} - first_feature))", points.lanes,
                           2 * multiple, schedule_.staging_pitch() / 2,
                           out_.text(points.row + plane * tiling_.width_of(section_)));
      });
      for (const ScalarId total : totals_) {
        const std::string term = body.vector(kernel_.scalars[total].operands[0]);
        out_.line("fold{}.add({}, {{}});", total, term);
      }
      body.store(stores_);
    });
    out_.close();
  }

  void print_rows() {
    print_turns("own_row", "tokens", steps_ * rows_at_once(), [&] {
      out_.line("const idx token = first_token + own_turn + step * {};", rows_at_once());
      out_.line("if (token - first_token >= tokens) continue;");
      return per_feature_->points();
    });
  }

  // A thread adds a run of tokens in order, and a warp merges neighbouring runs, just as a column kernel would.
  void print_runs() {
    const int strips = vectors_ / kVectorsInStrip;
    const int64_t run = schedule_.runs.length;
    const int64_t chunk = chunk_of(schedule_);
    out_.line("barrier_wait(staged_full + side, staged_parity);");
    out_.line("UNROLL(1)");
    out_.open("for (int unit = finisher / {}; unit / {} * {} < tokens; unit += {})", kWarp, strips, chunk,
              schedule_.finishers() / kWarp);
    out_.line("const int first_row = unit / {} * {} + finisher % {} / {} * {};", strips, chunk, kWarp, kVectorsInStrip,
              run);
    out_.line("const int vector = unit % {0} * {1} + finisher % {1};", strips, kVectorsInStrip);
    for (const ScalarId total : totals_)
      out_.line("auto fold{} = {}::start();", total, accumulator_type(kernel_, total, kVector));
    print_turns("0", std::to_string(run), steps_, [&] { return vector_at("first_row + own_turn + step", "vector"); });
    const Index first = out_.define("first", features_, fmt::format("first_feature + vector * {}", kVector));
    const Index own =
        out_.define("chunk", ceil_div(kernel_.tokens, chunk), fmt::format("(first_token + first_row) / {}", chunk));
    for (const ScalarId total : totals_) {
      out_.line("fold{0} = fold_warp<{1}, {2}>(fold{0});", total, kWarp, kVectorsInStrip);
      const std::string partial = partials_of(tiling_, schedule_).pointer(total, own, first);
      out_.line("LANES({}) if (finisher % {} < {} && first + lane < {}) ({})[lane] = fold{}.lane(lane);", kVector,
                kWarp, kVectorsInStrip, out_.text(features_), partial, total);
    }
    out_.close();
  }

  const Tiling& tiling_;
  Writer& out_;
  const MatmulKernel& kernel_;
  const TiledMatmul& schedule_;
  const Section& section_;
  Index features_;
  int vectors_;  // In a row of the tile.
  std::vector<ScalarId> totals_;
  std::vector<int> stores_;
  std::vector<ScalarId> of_features_;
  std::optional<Body> per_feature_;
  std::vector<ScalarId> loads_;  // They need no product.
  int steps_ = 1;
  bool loads_ahead_ = false;
};

}  // namespace

void print_finishers(const Tiling& tiling, const TiledMatmul& schedule) {
  tiling.out.line("const int finisher = thread_index() - {};", schedule.threads - schedule.finishers());
  tiling.out.line("u32 side = 0, staged_parity = 0;");
  tiling.each_tile([&](const Section& section) { Epilogue(tiling, schedule, section).print(); });
}

Printed with_totals(const Tiling& tiling, const TiledMatmul& schedule, Function first) {
  if (!has(tiling.kernel, ScalarKind::Total)) return {{std::move(first)}};
  return partials_of(tiling, schedule)
      .finish(std::move(first), stores_of(tiling.kernel, tiling.kernel.sections.front(), true), Points::Along::Rows);
}

}  // namespace cupola::cuda
