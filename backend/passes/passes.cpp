#include "backend/passes/passes.h"

#include <array>

#include "ir/trace/subgraphs.h"
#include "ir/trace/text.h"
#include "runtime/support/log.h"

namespace cupola {
namespace {

struct NamedPass {
  std::string_view name;
  Trace (*run)(Trace, const PassContext&);
  bool (*is_wanted)(const Options&) = [](const Options&) { return true; };
};

bool tunes_fully(const Options& options) {
  return options.mode == Mode::MaxAutotune || options.mode == Mode::MaxAutotuneNoCudaGraphs;
}

constexpr std::array<NamedPass, 12> kPasses = {{
    {"fuse_attention", passes::fuse_attention, [](const Options& o) { return o.fuse_attention.value_or(true); }},
    {"share_heads", passes::share_heads},
    {"strip_attention", passes::strip_attention},
    // Where a bias is rounded would depend on who else reads the sum, as a backward pass does.
    {"move_biases", passes::move_biases,
     [](const Options& o) { return o.move_bias.value_or(tunes_fully(o)) && !o.batch_invariant; }},
    {"narrow_sorts", passes::narrow_sorts},
    {"choose_layouts", passes::choose_layouts},
    {"fold_windows", passes::fold_windows},
    {"split_convolutions", passes::split_convolutions},
    // Padding depends on the number of rows, and a matmul's order of summation on its sizes.
    {"pad_matmuls", passes::pad_matmuls, [](const Options& o) { return !o.batch_invariant; }},
    {"chunk_logits", passes::chunk_logits},
    // These come last, so that the others see values that never change.
    {"write_in_place", passes::write_in_place},
    {"restore_update_order", passes::restore_update_order},
}};

void number_calls(Trace& trace) {
  for (int position = 0; TraceCall & call : trace.calls) {
    if (call.origin < 0) call.origin = position;
    ++position;
  }
}

void log_if_changed(const Trace& trace, std::string_view moment, std::string& logged) {
  std::string text = text_of(trace);
  if (text != logged) log_message(LogLevel::Debug, "the trace after {}:\n{}", moment, text);
  logged = std::move(text);
}

}  // namespace

Trace run_passes(Trace trace, const PassContext& context) {
  number_calls(trace);
  rewrite_subgraphs(trace, [&](const Trace& subgraph) {
    return run_passes(subgraph,
                      {.options = context.options, .target_at = context.target_at, .lowering = context.lowering});
  });
  const bool logs = wanted_log_level() == LogLevel::Debug;
  std::string logged;
  if (logs) log_if_changed(trace, "tracing", logged);
  for (const NamedPass& pass : kPasses) {
    if (!pass.is_wanted(context.options)) continue;
    trace = pass.run(std::move(trace), context);
    if (logs) log_if_changed(trace, pass.name, logged);
  }
  return trace;
}

}  // namespace cupola
