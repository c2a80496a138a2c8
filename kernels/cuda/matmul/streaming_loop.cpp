#include "kernels/cuda/matmul/streaming_loop.h"

#include "kernels/cuda/print.h"

namespace cupola::cuda {
namespace {

constexpr int kRunsInStep = StreamingMatmul::kRunsInStep;
constexpr int kGroups = kWarp / kRunsInStep;
constexpr int kPiece = StreamingMatmul::kPiece;

}  // namespace

StreamingLoop::StreamingLoop(Writer& out, const MatmulKernel& kernel, const StreamingMatmul& schedule,
                             const Section& section, NormPrologue& norm, Work after_wait)
    : out_(out),
      kernel_(kernel),
      schedule_(schedule),
      section_(section),
      norm_(norm),
      after_wait_(std::move(after_wait)),
      features_(out.with_multiples(section.features)),
      half_(name_of(kernel.scalars[kernel.products.front().weight].dtype)),
      own_features_(schedule.features / static_cast<int>(section.products.size())),
      together_(schedule.across ? own_features_ : 1),
      unit_(features_.known_multiple() % together_ == 0 ? together_ : 1),
      step_columns_(kRunsInStep * schedule.vector),
      turn_steps_(schedule.steps * schedule.warps_deep),
      ring_start_(schedule.sides * schedule.tokens * schedule.pitch()) {}

int StreamingLoop::print() {
  out_.line("const int group = thread_index() % {} / {}, player = thread_index() % {};", kWarp, kRunsInStep,
            kRunsInStep);
  out_.line("const int deep = thread_index() / {} % {};", kWarp, schedule_.warps_deep);
  out_.line("const int own = thread_index() / {} * {} + group * {};", kWarp * schedule_.warps_deep,
            kGroups * own_features_, together_);
  // A thread whose features pass the end takes the last ones again.
  out_.line("const int skipped = {};", schedule_.across ? fmt::format("greatest(first_feature + own + {} - {}, 0)",
                                                                      own_features_, out_.text(features_))
                                                        : "0");
  // The tokens after the last group have no weight.
  out_.line("const bool has_weight = {};", kernel_.groups ? "batch < " + out_.text(kernel_.groups->count) : "true");
  std::vector<Products> sharing;
  for (const int number : section_.products) {
    out_.line("f32 sums{}[{}][{}] = {{}};", number, own_features_, std::max(schedule_.tokens, kGroups) / 4);
    const Product& product = kernel_.products[number];
    const Product* last = sharing.empty() ? nullptr : &kernel_.products[sharing.back().front()];
    if (!last || last->activation != product.activation || !(last->depth == product.depth)) sharing.emplace_back();
    sharing.back().push_back(number);
  }
  for (const Products& products : sharing) {
    const Index depth = out_.with_multiples(kernel_.products[products.front()].depth);
    const bool is_first = &products == sharing.data();
    if (!(depth / step_columns_ == 0)) {
      print_whole_steps(products, is_first);
    } else if (is_first) {
      print_start(false);
      norm_.print();
    }
    if (!(depth % step_columns_ == 0)) print_last_columns(products);
  }
  return ring_start_ + ring_bytes_;
}

// Weights that something may still be writing are only brought into the cache before the wait.
void StreamingLoop::print_start(bool fills_ring) {
  const bool waits = waits_for_predecessor(out_.target()) && !kernel_.groups;
  if (fills_ring && waits) {
    out_.line("UNROLL(1)");
    out_.open("for (int attempt = 0; attempt < 2; ++attempt)");
    out_.line("const bool for_real = attempt > 0 || ({} & {}) != 0;", out_.overlap(), int{kWeightsReady});
  }
  if (fills_ring) {
    out_.line("UNROLL(1)");
    out_.open("for (int stage = 0; stage < {}; ++stage)", schedule_.stages);
    fetch_to_ring(fmt::format("start + stage * {}", turn_steps_), waits ? "for_real" : "true", waits);
    out_.line("commit_copies();");
    out_.close();
  }
  if (waits) out_.line("{}wait_for_predecessor({});", fills_ring ? "if (attempt == 0) " : "", out_.overlap());
  if (fills_ring && waits) {
    out_.line("if (for_real) break;");
    out_.close();
  }
  after_wait_();
}

// C++ for the thread's feature number `lane`.
std::string StreamingLoop::own_feature() {
  if (schedule_.across) return "first_feature + own - skipped + lane";
  return fmt::format("least(first_feature + own + {} * lane, {})", kGroups, out_.text(features_ - 1));
}

void StreamingLoop::each_step(const std::string& turn, const Work& work) {
  out_.open("STEPS({})", schedule_.steps);
  out_.line("const int place = (step / {0} * {1} + deep) * {0} + step % {0};", schedule_.steps_at_once(),
            schedule_.warps_deep);
  out_.line("if ({}) continue;", is_past_slice(schedule_, turn + " + place"));
  out_.line("const idx run = {} * {} + player;", step_along_depth(schedule_, turn + " + place"), kRunsInStep);
  work();
  out_.close();
}

void StreamingLoop::each_patch(const Work& work) {
  // The statements inside have a `lane` of their own.
  out_.open("LANES({})", own_features_ / together_);
  out_.line("const idx number = lane, patch = quotient({}, {});", own_feature(), unit_);
  work();
  out_.close();
}

// C++ for where patch `number` of `step` lies in the ring's `stage`, for one of the products at hand.
std::string StreamingLoop::slots_of(size_t patch) const {
  int before = 0;
  int all = 0;
  for (size_t i = 0; i < patches_.size(); ++i) {
    if (i < patch) before += patches_[i].slots_in_ring();
    all += patches_[i].slots_in_ring();
  }
  return fmt::format("memory + {} + (((stage * {} + step) * {} + number) * {} + {}) * {} + thread_index() * {}",
                     ring_start_, schedule_.steps, own_features_ / together_, all, before,
                     schedule_.threads() * kAlignment, kAlignment);
}

void StreamingLoop::fetch_to_ring(const std::string& turn, const std::string& for_real, bool is_early) {
  each_step(turn, [&] {
    each_patch([&] {
      for (size_t i = 0; i < patches_.size(); ++i) {
        patches_[i].fetch_to_ring(slots_of(i), for_real);
        // A slice's scales mostly share a line.
        if (is_early) patches_[i].fetch_rest_to_cache("stage + step + player == 0");
      }
    });
  });
}

void StreamingLoop::declare_slice(const Index& steps) {
  const std::string all = out_.text(steps);
  if (schedule_.steps_in_warp > 0) {
    out_.line("const idx start = slice * {0}, stop = start + {0}, all_steps = {1};",
              schedule_.steps_in_warp * schedule_.warps_deep, all);
    return;
  }
  // An empty slice still takes the first turn, which may hold the norm.
  out_.line("const idx start = least(slice * {0}, {1}), stop = has_weight ? least(start + {0}, {1}) : start;",
            out_.text(ceil_div(steps, schedule_.slices)), all);
}

// Each turn multiplies what the last one fetched, so the first only fetches.
void StreamingLoop::print_whole_steps(const Products& products, bool is_first) {
  const Product& first = kernel_.products[products.front()];
  const Index depth = out_.with_multiples(first.depth);
  const Index feature = unit_ * out_.variable("patch", (features_ - together_) / unit_ + 1);
  const Index column = schedule_.vector * out_.variable("run", depth / schedule_.vector);
  patches_.clear();
  int slots = 0;
  for (const int product : products) {
    slots += patches_.emplace_back(out_, schedule_, kernel_.products[product].weight, feature, together_, column)
                 .slots_in_ring();
  }
  const int patches = own_features_ / together_;
  ring_bytes_ =
      std::max(ring_bytes_, schedule_.stages * schedule_.steps * patches * slots * schedule_.threads() * kAlignment);

  out_.open("");
  declare_slice(depth / step_columns_);
  if (is_first) {
    print_start(slots > 0);
  } else if (slots > 0) {
    out_.open("for (int stage = 0; stage < {}; ++stage)", schedule_.stages);
    fetch_to_ring(fmt::format("start + stage * {}", turn_steps_), "true");
    out_.line("commit_copies();");
    out_.close();
  }
  StagedActivation activation(out_, schedule_, first, norm_, /*prints_norm=*/is_first);
  activation.start();
  for (WeightPatch& patch : patches_) patch.declare(fmt::format("[{}][{}]", schedule_.steps, patches));
  out_.line("int stage = 0, side = 0;");
  out_.line("UNROLL(1)");
  out_.open("for (idx turn = start - {0}; turn < stop; turn += {0})", turn_steps_);
  for (WeightPatch& patch : patches_) patch.advance();
  activation.begin_turn();
  each_step(fmt::format("turn + {}", turn_steps_), [&] {
    each_patch([&] {
      for (WeightPatch& patch : patches_) patch.fetch("[step][number]");
    });
  });
  out_.open("if (turn < start)");
  activation.instead_of_products();
  out_.otherwise();
  print_turn(products, slots > 0);
  out_.close();
  activation.end_turn();
  out_.close();
  // The memory is used again.
  if (schedule_.stages_whole) out_.line("sync_block();");
  out_.close();
}

void StreamingLoop::print_turn(const Products& products, bool has_ring) {
  if (has_ring) out_.line("wait_for_copies<{}>();", schedule_.stages - 1);
  each_step("turn", [&] {
    for (size_t i = 0; i < products.size(); ++i) {
      out_.open("");
      out_.line("Vec<{}, {}> weights[{}][{}];", half_, kPiece, schedule_.vector / kPiece, own_features_);
      each_patch([&] { patches_[i].compute("[step][number]", slots_of(i), "number"); });
      const std::string side = fmt::format("memory + side * {}", schedule_.tokens * schedule_.pitch());
      if (schedule_.in_groups) {
        out_.line("multiply_in_group(sums{}, weights, {}, step);", products[i], side);
      } else {
        out_.line("multiply_staged<{}, {}>(sums{}, weights, {} + place * {});", schedule_.pitch(), schedule_.tokens,
                  products[i], side, 2 * step_columns_);
      }
      out_.close();
    }
  });
  if (has_ring) {
    fetch_to_ring(fmt::format("turn + {}", schedule_.stages * turn_steps_), "true");
    out_.line("stage = stage == {} ? 0 : stage + 1;", schedule_.stages - 1);
    out_.line("commit_copies();");
  }
  out_.line("side = side == {} ? 0 : side + 1;", schedule_.sides - 1);
}

// Less than one step, straight from memory.
void StreamingLoop::print_last_columns(const Products& products) {
  const Product& first = kernel_.products[products.front()];
  const Index depth = out_.with_multiples(first.depth);
  const std::string columns = out_.text(depth);
  out_.line("UNROLL(1)");
  out_.open("for (idx piece = {}; has_weight && slice == {} && deep == {} && piece * {} < {}; piece += {})",
            out_.text(depth / step_columns_ * (step_columns_ / kPiece)), schedule_.slices - 1,
            schedule_.steps_in_warp > 0 ? schedule_.warps_deep - 1 : 0, kPiece, columns, kRunsInStep);
  const Index column = kPiece * out_.define("at", ceil_div(depth, kPiece), "piece + player");
  out_.line("const int count = least({} - at * {}, {});", columns, kPiece, kPiece);
  const auto assign = [&](const std::string& target, const Index& feature, ScalarId id) {
    Body body(out_, {feature, column, Points::Along::Columns, kPiece, "count"});
    norm_.bind(body);
    const std::string value = body.vector(id);
    out_.line("{} = leading({}, count);", target, value);
  };
  for (const int product : products) {
    out_.line("Vec<{}, {}> weights{}[{}] = {{}};", half_, kPiece, product, own_features_);
    out_.open("LANES({}) if (count > 0)", own_features_);
    assign(fmt::format("weights{}[lane]", product), out_.define("feature", features_, own_feature()),
           kernel_.products[product].weight);
    out_.close();
  }
  out_.open("STEPS({})", ceil_div(schedule_.tokens, kGroups));
  out_.line("Vec<{}, {}> activation = {{}};", half_, kPiece);
  out_.open("if (count > 0 && step * {} + group < tokens)", kGroups);
  out_.line("const idx token = first_token + step * {} + group;", kGroups);
  assign("activation", 0, first.activation);
  out_.close();
  for (const int product : products) out_.line("multiply(sums{0}, weights{0}, step, activation);", product);
  out_.close();
  out_.close();
}

}  // namespace cupola::cuda
