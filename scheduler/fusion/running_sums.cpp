#include "scheduler/fusion/running_sums.h"

#include "ir/index/size.h"

namespace cupola {
namespace {

// Up to here, a sum is better off in its reader's kernel. A layer's input gets three or four gradients.
constexpr int64_t kMostAddends = 4;
// Less is not worth a launch.
constexpr int64_t kFewestBytes = 8 << 20;

int64_t bytes_of(const Graph& graph, NodeId id) {
  return product(graph[id].type.sizes).evaluate(graph.hints) * size_of(graph[id].type.dtype);
}

bool is_added_to(const Graph& graph, const Users& users, NodeId id) {
  if (users[id].size() != 1) return false;
  const NodeId user = users[id].front();
  return graph[user].maps(Op::Add) || (graph[user].maps(Op::Cast) && is_added_to(graph, users, user));
}

}  // namespace

std::vector<bool> running_sums_in(const Graph& graph, const Users& users) {
  const std::vector<int> calls_before = calls_before_each(graph);
  std::vector<bool> marked(graph.size());
  std::vector<int64_t> held(graph.size());  // The memory that stays alive only until the value is computed.
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (node.is<node::Result, node::Matmul, node::AttentionResult>()) held[id] = bytes_of(graph, id);
    if (!node.is<node::Map, node::View>() && !node.rearranges()) continue;
    for (const NodeId operand : node.operands) held[id] += users[operand].size() == 1 ? held[operand] : 0;
    if (!node.is<node::Map>() || node.is_never_stored || held[id] < kFewestBytes) continue;
    marked[id] = held[id] >= kMostAddends * bytes_of(graph, id) && is_added_to(graph, users, id) &&
                 calls_before[users[id].front()] > calls_before[id];
    if (marked[id]) held[id] = bytes_of(graph, id);
  }
  return marked;
}

}  // namespace cupola
