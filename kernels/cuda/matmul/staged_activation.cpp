#include "kernels/cuda/matmul/staged_activation.h"

#include "kernels/epilogue.h"

namespace cupola::cuda {
namespace {

constexpr int kPiece = StreamingMatmul::kPiece;

}  // namespace

std::string step_along_depth(const StreamingMatmul& schedule, const std::string& taken) {
  if (schedule.steps_in_warp == 0) return "(" + taken + ")";
  return fmt::format("(start + modulo({0} - start, {1}) * {2} + quotient({0} - start, {1}))", taken,
                     schedule.warps_deep, schedule.steps_in_warp);
}

std::string is_past_slice(const StreamingMatmul& schedule, const std::string& taken) {
  if (schedule.steps_in_warp == 0) return taken + " >= stop";
  return fmt::format("{} >= stop || {} >= all_steps", taken, step_along_depth(schedule, taken));
}

StagedActivation::StagedActivation(Writer& out, const StreamingMatmul& schedule, const Product& product,
                                   NormPrologue& norm, bool prints_norm)
    : out_(out),
      schedule_(schedule),
      product_(product),
      norm_(norm),
      prints_norm_(prints_norm),
      turn_steps_(schedule.steps * schedule.warps_deep),
      side_bytes_(schedule.tokens * schedule.pitch()) {}

int64_t StagedActivation::pieces_in_thread(int turns) const {
  return ceil_div(turns * schedule_.tokens * schedule_.turn_columns() / kPiece, schedule_.threads());
}

// A loop over the thread's share of so many turns. It declares each piece's `row` and `place`.
void StagedActivation::each_piece(const std::string& turn, int turns, const std::function<void(Body&)>& work) {
  const int in_turn = schedule_.turn_columns() / kPiece;
  const int in_step = in_turn / turn_steps_;
  const int in_token = turns * in_turn;
  out_.open("STEPS({})", pieces_in_thread(turns));
  out_.line("const int spot = step * {} + thread_index(), row = spot / {}, place = spot % {};", schedule_.threads(),
            in_token, in_token);
  const std::string taken = fmt::format("{} + place / {}", turn, in_step);
  out_.line("if (row >= tokens || {}) continue;", is_past_slice(schedule_, taken));
  out_.line("const idx token = first_token + row;");
  const std::string step = step_along_depth(schedule_, taken);
  const Index at = out_.define("at", out_.with_multiples(product_.depth) / kPiece,
                               fmt::format("{0} * {1} + place % {2} * {3} + place % {1} / {2}", step, in_step,
                                           StreamingMatmul::kRunsInStep, schedule_.vector / kPiece));
  Body body(out_, {0, kPiece * at, Points::Along::Columns, kPiece});
  norm_.bind(body);
  work(body);
  out_.close();
}

// Into the turn's side, counted from the one that `first_side` points to.
void StagedActivation::put(std::string_view first_side, std::string_view value) {
  const int in_turn = schedule_.turn_columns() / kPiece;
  const std::string side = fmt::format("{} + place / {} * {}", first_side, in_turn, side_bytes_);
  if (schedule_.in_groups) {
    out_.line("put_swizzled<{}>({}, row, place % {}, {});", schedule_.tokens, side, in_turn, value);
  } else {
    out_.line("put_piece({}, row * {} + place % {} * {}, {});", side, schedule_.pitch(), in_turn, kAlignment, value);
  }
}

void StagedActivation::publish() {
  if (schedule_.in_groups) out_.line("show_to_tensor_cores();");
  out_.line("sync_block();");
}

void StagedActivation::start() {
  if (prints_norm_ && !schedule_.stages_whole) norm_.print();
}

void StagedActivation::begin_turn() {
  if (schedule_.stages_whole) return;
  out_.line("{} next[{}];", vector_type(out_.kernel().scalars[product_.activation].dtype, kPiece), pieces_in_thread(1));
  each_piece(fmt::format("turn + {}", turn_steps_), 1, [&](Body& body) {
    const std::string value = body.vector(product_.activation);
    out_.line("next[step] = {};", value);
  });
}

// The loads are under way while the norm makes its own.
void StagedActivation::instead_of_products() {
  if (!schedule_.stages_whole) return;
  const auto each = [&](const std::function<void(Body&)>& work) { each_piece("start", schedule_.sides, work); };
  Held held(static_cast<int>(pieces_in_thread(schedule_.sides)), kPiece);
  held.sweep(out_, each, loads_that_need_not_wait(out_.kernel(), {product_.activation}));
  if (prints_norm_) norm_.print();
  held.sweep(out_, each, {}, [&](Body& body) { put("memory", body.vector(product_.activation)); });
  publish();
}

void StagedActivation::end_turn() {
  if (schedule_.stages_whole) return;
  each_piece(fmt::format("turn + {}", turn_steps_), 1,
             [&](Body&) { put(fmt::format("memory + side * {}", side_bytes_), "next[step]"); });
  publish();
}

}  // namespace cupola::cuda
