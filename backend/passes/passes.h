#pragma once

#include <functional>

#include "backend/lowering/lower.h"
#include "include/cupola/options.h"
#include "ir/trace/trace.h"
#include "scheduler/schedule.h"

namespace cupola {

struct LoweringOptions;

// All that a pass may depend on, apart from its trace.
struct PassContext {
  Options options;
  std::function<Target(Place)> target_at;
  // A pass may rely on the sizes that are planned for, which are the trace's hints if these are empty. It then gives
  // `assume` what must not be negative, and other sizes get another plan. Without `assume`, no pass relies on them.
  std::vector<int64_t> sizes;
  std::function<void(const Index&)> assume;
  const LoweringOptions* lowering = nullptr;  // Without them, no pass relies on a kernel of Cupola's.
  bool filters_are_fixed = false;             // Then a copy of one is made once, and not in each call.
};

// Runs the list in passes.cpp on the trace and on its subgraphs. It first gives each call its origin.
Trace run_passes(Trace trace, const PassContext& context);

// Each pass is in the file of its name. None changes on which side of a call with effects the program does something.
namespace passes {

Trace fuse_attention(Trace trace, const PassContext& context);
Trace share_heads(Trace trace, const PassContext& context);
Trace strip_attention(Trace trace, const PassContext& context);
Trace move_biases(Trace trace, const PassContext& context);
Trace narrow_sorts(Trace trace, const PassContext& context);
Trace choose_layouts(Trace trace, const PassContext& context);
Trace fold_windows(Trace trace, const PassContext& context);
Trace split_convolutions(Trace trace, const PassContext& context);
Trace pad_matmuls(Trace trace, const PassContext& context);
Trace chunk_logits(Trace trace, const PassContext& context);
Trace restore_update_order(Trace trace, const PassContext& context);
Trace write_in_place(Trace trace, const PassContext& context);

// For each output of a forward graph that its backward graph keeps: the order of axes in which choose_layouts() has
// it, if that is not eager's.
std::vector<std::optional<Axes>> layouts_to_save(const Trace& trace, const PassContext& context);

}  // namespace passes
}  // namespace cupola
