#include "backend/lowering/attention/mask_work.h"

#include <ranges>

#include "backend/fallback/attention.h"
#include "backend/lowering/attention/attention.h"
#include "ir/trace/builtins.h"

namespace cupola::lowering {
namespace {

std::vector<int> positions_of_masks(const std::string& op) {
  namespace whole = whole_attention;
  if (op == builtins::kAttention || op == builtins::kSideGradient) return {whole::kMask, whole::kFilled, whole::kGains};
  if (op == builtins::kAttentionBackward)
    return {whole::kMask, whole::kFilled, whole::kGains, whole::kPlaces, whole::kFactors};
  return is_library_attention(op) && position_of_library_mask(op) >= 0 ? std::vector{position_of_library_mask(op)}
                                                                       : std::vector<int>();
}

}  // namespace

std::vector<bool> mask_work_in(const Trace& trace) {
  // The fewest pairs of a query and a key in any attention that the value goes into, or 0.
  std::vector<int64_t> pairs(trace.values.size());
  const auto mark = [&](std::span<const Argument> arguments, int64_t count) {
    for (const int id : references_in(arguments)) {
      if (2 * product(trace.values[id].type.sizes).evaluate(trace.hints) > count &&
          (pairs[id] == 0 || count < pairs[id]))
        pairs[id] = count;
    }
  };
  for (const TraceCall& traced : trace.calls | std::views::reverse) {
    const std::span<const Argument> arguments = traced.call.arguments;
    const auto size_at = [&](int position, int axis) -> int64_t {
      const auto* reference = arguments[position].get<Reference>();
      const Shape sizes = reference ? trace.values[reference->id].type.sizes : Shape();
      if (axis < 0) axis += static_cast<int>(sizes.size());
      return axis >= 0 && axis < std::ssize(sizes) ? sizes[axis].evaluate(trace.hints) : 0;
    };
    for (const int position : positions_of_masks(traced.call.op)) {
      if (position < std::ssize(arguments)) mark(arguments.subspan(position, 1), size_at(0, -2) * size_at(1, -2));
    }
    if (traced.call.op == builtins::kStrip && arguments.size() > 4 && arguments[1].get<Index>() &&
        arguments[4].get<Index>()) {
      const auto along = [&](int position) {
        return size_at(0, static_cast<int>(arguments[position].get<Index>()->offset()));
      };
      mark(arguments.first(1), along(1) * along(4));
    }
    for (const int id : traced.results) {
      if (id >= 0 && pairs[id] > 0 && !is_attention(traced.call) && !traced.call.op.ends_with("mm"))
        mark(arguments, pairs[id]);
    }
  }
  return {pairs.begin(), pairs.end()};
}

}  // namespace cupola::lowering
