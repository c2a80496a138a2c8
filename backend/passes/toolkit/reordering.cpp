#include "backend/passes/toolkit/reordering.h"

#include <algorithm>

namespace cupola::passes {

std::optional<CallSet> with_dependents(const Uses& uses, CallSet calls, const TraceCall& last) {
  std::set<int> values;
  const auto is_theirs = [&](int id) { return values.contains(id); };
  for (const TraceCall* call = *calls.begin(); call <= &last; ++call) {
    if (!calls.contains(call) && std::ranges::none_of(references_in(call->call.arguments), is_theirs)) continue;
    for (const int id : call->results) {
      if (id >= 0 && !uses.tensor(id).value->bindings.empty()) return std::nullopt;
      values.insert(id);
    }
    calls.insert(call);
  }
  return calls;
}

int move_behind(Trace& trace, const CallSet& calls, const TraceCall& last) {
  const auto end = trace.calls.begin() + (&last + 1 - trace.calls.data());
  auto next = trace.calls.begin() + (*calls.begin() - trace.calls.data());
  std::vector<TraceCall> moved;
  for (auto call = next; call != end; ++call) {
    if (calls.contains(&*call)) {
      moved.push_back(std::move(*call));
    } else {
      *next++ = std::move(*call);
    }
  }
  std::ranges::move(moved, next);
  return static_cast<int>(next - trace.calls.begin());
}

}  // namespace cupola::passes
