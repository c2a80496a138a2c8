// Works through a large head a chunk of tokens at a time, so that its logits never exist all at once. In training,
// python/cupola/_compile/heads.py has first brought the logits and their gradient into one graph.
#include <algorithm>

#include "backend/passes/heads/chunk_size.h"
#include "backend/passes/heads/chunks.h"
#include "backend/passes/passes.h"

namespace cupola::passes {
namespace {

constexpr int64_t kMostChunks = 32;
// The activation's gradient has few tiles, so a chunk that is cut finer leaves a tenth of the GPU idle there.
constexpr int64_t kTokensInStep = 512;

// Where each chunk starts, and then where the last one ends. Only that one's size may be symbolic, so the others share
// their kernels, also with the plans for other numbers of chunks.
Shape bounds_of_chunks(const Index& tokens, int64_t most, Sizes sizes, const PassContext& context) {
  const int64_t now = tokens.evaluate(sizes);
  if (most > kTokensInStep) most -= most % kTokensInStep;
  while (now > most * kMostChunks) most *= 2;
  const int64_t count = ceil_div(now, most);
  if (tokens.constant()) most = std::min(most, ceil_div(ceil_div(now, count), kTokensInStep) * kTokensInStep);
  Shape bounds;
  for (int64_t first = 0; first < now; first += most) bounds.emplace_back(first);
  context.assume(tokens - bounds.back() - 1);
  context.assume(bounds.back() + most - tokens);
  bounds.push_back(tokens);
  return bounds;
}

// Moves the calls that wait for all chunks behind the others of the head.
void gather_members(Trace& trace, const Uses& uses, const Head& head) {
  std::vector<TraceCall> calls;
  std::vector<TraceCall> followers;
  for (const TraceCall& call : trace.calls) {
    (head.followers.contains(&call) && &call <= head.members.back().call ? followers : calls).push_back(call);
  }
  const auto end = calls.begin() + uses.position(*head.members.back().call) + 1 - std::ssize(followers);
  calls.insert(end, followers.begin(), followers.end());
  trace.calls = std::move(calls);
}

Trace split(Trace trace, int logits, const Shape& bounds) {
  std::optional<Head> head;
  bool is_done = false;
  return rewrite(std::move(trace), [&](Rewriter& r, const TraceCall& call) {
    if (&call == r.producer(r.tensor(logits))) head = find_head(r, call).value();
    if (!head || is_done || (&call != head->members.back().call && !head->followers.contains(&call))) return;
    emit_in_chunks(r, *head, bounds);
    is_done = true;
  });
}

}  // namespace

Trace chunk_logits(Trace trace, const PassContext& context) {
  if (!context.assume) return trace;
  const std::vector<int64_t> sizes = context.sizes.empty() ? trace.hints : context.sizes;
  std::optional<Uses> uses(trace);
  std::vector<int> products;
  for (const TraceCall& call : trace.calls) {
    if (linear_of(*uses, call)) products.push_back(call.results[0]);
  }
  for (const int id : products) {
    const Tensor logits = uses->tensor(id);
    const TraceCall* matmul = uses->producer(logits);
    if (!matmul || !is_known_at_entry(trace, product(logits.sizes()))) continue;
    const Index tokens = product(Rows{logits.rank() - 1}.without_classes(logits.sizes()));
    const auto most = [&, depth = linear_of(*uses, *matmul)->left.size(-1).evaluate(sizes)](bool accumulates) {
      return most_tokens_in_chunk(depth, logits.size(-1).evaluate(sizes), size_of(logits.dtype()), accumulates);
    };
    if (tokens.range().high <= most(false)) continue;
    const std::optional<Head> head = find_head(*uses, *matmul);
    if (!head) continue;
    const int64_t limit = most(head->has(Work::TokenProduct));
    if (tokens.evaluate(sizes) <= limit) {
      context.assume(limit - tokens);
      continue;
    }
    const Shape bounds = bounds_of_chunks(tokens, limit, sizes, context);
    gather_members(trace, *uses, *head);
    trace.hints = sizes;  // At the old ones, the last chunks may not exist.
    trace = split(std::move(trace), id, bounds);
    uses.emplace(trace);
  }
  return trace;
}

}  // namespace cupola::passes
