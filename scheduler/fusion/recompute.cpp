#include "scheduler/fusion/recompute.h"

#include <algorithm>
#include <array>
#include <set>

#include "ir/index/size.h"

namespace cupola {
namespace {

// These two bound the size of a kernel before fusion, and so the depth of the recursion that builds it.
constexpr int kLargestTree = 200;
constexpr double kLargestExpression = 400;
// An operand with no more scalars than this is never stored just to keep its user's expression small.
constexpr double kSmallOperand = 32;
// Instructions that an element can spend twice and still wait for memory.
constexpr double kCheap = 14;
// And those that take no longer than writing it and reading it back.
constexpr double kCheaperThanStoring = 56;
// Reading again may cost this much more than reading a stored copy, which also has to be written.
constexpr double kRereadAllowance = 1.25;
// Every block of a matmul computes its activation again: this many instructions for a column hide behind the weight's.
constexpr double kCheapForAllTokens = 256;
// Fewer are not worth a launch.
constexpr double kFewestGatheredAhead = 2048;

bool is_elementwise(const Node& node) { return node.is<node::Map, node::Require>(); }

bool widens(const Graph& graph, const Node& node) {
  return node.maps(Op::Cast) && size_of(node.type.dtype) > size_of(graph[node.operands[0]].type.dtype);
}

bool attends_to(const Node& node, NodeId operand) {
  using Attention = node::Attention;
  const auto is_at = [&](int position) {
    return position < std::ssize(node.operands) && node.operands[position] == operand;
  };
  return node.is<Attention>() &&
         std::ranges::any_of(
             std::array{Attention::kQuery, Attention::kKey, Attention::kValue, Attention::kOutputGradient}, is_at);
}

// What it takes to compute a value from stored ones.
struct Expense {
  double instructions = 0;  // For one element.
  double scalars = 0;
  double bytes = 0;  // For all elements.
  bool reads_reduction = false;
  bool follows_reduction = false;  // It reads a reduction, or a value that is stored in a reduction's kernel.
};

// The most involved coordinates at which a value reads a stored one, in terms of its own axes.
struct Reach {
  std::vector<Index> coordinates;
  int size = 0;  // Zero where it reads the same element.
};

// How often a value would be computed if it were never stored.
struct Demand {
  double paths = 0;
  double elements = 0;
  bool needs_memory = false;
  bool from_another_device = false;
  bool only_in_weights = true;  // Every path ends in the weight of a matmul.
  double tokens = 0;            // Of the matmuls whose activation it is.
  bool meets_product = false;   // It is combined with the results of a matmul.
  bool is_attended = false;     // Attention reads it in tiles, as its queries, keys or values.
};

class Analysis {
 public:
  Analysis(const Graph& graph, const Users& users, const std::vector<bool>& running_sums)
      : graph_(graph),
        users_(users),
        running_sums_(running_sums),
        calls_before_(calls_before_each(graph)),
        head_(graph.size()),
        demand_(graph.size()),
        expense_(graph.size()),
        reach_(graph.size()),
        stored_(graph.size()) {
    for (const Node& node : graph.nodes) {
      double count = 1;
      for (const Index& size : node.type.sizes) count *= static_cast<double>(size.evaluate(graph.hints));
      elements_.push_back(std::max(count, 1.0));
      const auto follows = [&](NodeId operand) -> bool { return follows_product_[operand]; };
      const bool passes_on = is_elementwise(node) || node.rearranges() || node.is<node::View>();
      follows_product_.push_back(node.is<node::Matmul>() || (passes_on && std::ranges::any_of(node.operands, follows)));
    }
    std::vector<int> tree_size(graph.size());
    for (NodeId id = graph.size() - 1; id >= 0; --id) {
      head_[id] = shared_head(id);
      if (++tree_size[head_[id]] > kLargestTree) head_[id] = id;
      demand_[id] = demand_for(id);
    }
  }

  std::vector<bool> decide() {
    std::set<std::pair<NodeId, NodeId>> counted;
    for (NodeId id = 0; id < graph_.size(); ++id) {
      const Node& node = graph_[id];
      if (node.is<node::Call, node::Write, node::Attention>()) continue;
      if (!node.in_memory()) {
        add_own_expense(node, expense_[head_[id]]);
        for (const NodeId operand : node.operands) {
          if (head_[operand] == head_[id] || !counted.emplace(head_[id], operand).second) continue;
          if (!graph_[operand].is_never_stored && (overflows(head_[id], operand) || tangles(node, operand))) {
            stored_[operand] = true;
            expense_[operand] = {0, 1, bytes_of(operand)};
            reach_[operand] = {};
          }
          add_operand(id, operand);
        }
        Reach reach = reach_of(node);
        stored_[id] =
            head_[id] == id && !node.is_never_stored && (reach.size > kLargestCoordinates || should_store(id));
        if (!stored_[id]) reach_[id] = std::move(reach);
      }
      // Work on these results can join the kernel that makes them.
      const bool reduces =
          node.is<node::Reduce, node::Sort>() || (node.is<node::Matmul>() && !node.as<node::Matmul>().library);
      const bool follows = node.is<node::View>() ? follows_product_[id] && expense_[node.operands[0]].follows_reduction
                                                 : reduces || (!node.in_memory() && expense_[id].reads_reduction);
      if (node.in_memory() || stored_[id]) expense_[id] = {0, 1, bytes_of(id), reduces, follows};
    }
    return stored_;
  }

 private:
  double bytes_of(NodeId id) const { return elements_[id] * size_of(graph_[id].type.dtype); }

  // An elementwise node whose users all flow into one elementwise result is computed once with it, however many
  // they are. That result is the head of its tree.
  NodeId shared_head(NodeId id) const {
    if (!is_elementwise(graph_[id]) || users_[id].empty() || running_sums_[id]) return id;
    const NodeId head = head_[users_[id].front()];
    const bool shared = std::ranges::all_of(users_[id], [&](NodeId user) {
      return is_elementwise(graph_[user]) && head_[user] == head && graph_[user].type.rank() == graph_[id].type.rank();
    });
    // If anything is stored it is the narrow value, so that one has to head a tree of its own.
    return shared && !widens(graph_, graph_[head]) ? head : id;
  }

  Demand demand_for(NodeId id) const {
    Demand demand;
    std::set<NodeId> heads;
    for (const NodeId user : users_[id]) {
      const Node& node = graph_[user];
      demand.needs_memory |= node.is<node::Materialize, node::Write>();
      demand.from_another_device |=
          !(node.type.place == graph_[id].type.place) || (is_elementwise(node) && demand_[user].from_another_device);
      add_matmul_demand(id, user, demand);
      demand.is_attended |= node.rearranges() ? demand_[user].is_attended : attends_to(node, id);
      if (!heads.insert(head_[user]).second) continue;
      const bool passes_through = node.is<node::Reindex>() || (head_[user] == user && widens(graph_, node));
      demand.meets_product |= follows_product_[head_[user]] || (passes_through && demand_[user].meets_product);
      // Each point of a concatenation computes every part. For two parts that costs less than storing them.
      const bool joins_two = node.is<node::Concat>() && node.operands.size() == 2;
      const bool reads_once =
          node.is<node::Reduce, node::Sort, node::Scatter, node::Matmul, node::Attention>() || joins_two;
      demand.paths += passes_through ? demand_[user].paths : 1;
      demand.elements += passes_through ? demand_[user].elements : elements_[reads_once ? id : user];
    }
    return demand;
  }

  void add_matmul_demand(NodeId id, NodeId user, Demand& demand) const {
    const Node& node = graph_[user];
    if (!node.is<node::Matmul>()) {
      demand.only_in_weights &= demand_[user].only_in_weights && !users_[user].empty() && !node.in_memory();
      if (node.rearranges()) demand.tokens += demand_[user].tokens;
    } else if (node.operands[node::Matmul::kWeight] != id) {
      demand.only_in_weights = false;
      // With many tokens, lowering has stored whatever the kernel should not compute.
      if (node.operands[node::Matmul::kActivation] != id || node.as<node::Matmul>().tokens_are == TokenCount::Many)
        return;
      const bool has_groups = node.as<node::Matmul>().group_ends >= 0;
      const Index groups = has_groups ? graph_[node.operands[node::Matmul::kWeight]].type.sizes[0] : 1;
      demand.tokens += static_cast<double>(ceil_div(graph_[id].type.sizes[1], max(groups, 1)).evaluate(graph_.hints));
    }
  }

  Reach reach_of(const Node& node) const {
    Reach largest;
    for (size_t i = 0; i < node.operands.size(); ++i) {
      Reach reach = reach_[node.operands[i]];
      if (node.is<node::Reindex>() && i == 0) {
        for (Index& coordinate : reach.coordinates)
          coordinate = substitute(coordinate, Role::Axis, node.as<node::Reindex>().coordinates);
        if (reach.size == 0) reach.coordinates = node.as<node::Reindex>().coordinates;
        reach.size = size_of_coordinates(reach.coordinates);
      }
      if (reach.size > largest.size) largest = std::move(reach);
    }
    return largest;
  }

  static void add_own_expense(const Node& node, Expense& expense) {
    constexpr double kRandomCost = 16;
    if (node.is<node::Literal>()) return;
    expense.scalars += 1;
    if (node.is<node::Map>()) {
      // Widening and rounding mostly cancel or fold into packed arithmetic.
      expense.instructions += node.maps(Op::Cast) ? 0.5 : cost_of(node.as<node::Map>().op);
    } else if (node.is<node::Random>()) {
      expense.instructions += kRandomCost;
    } else if (!node.rearranges()) {
      expense.instructions += static_cast<double>(node.operands.size());
    }
  }

  // Storing a large tree does not shrink its own kernel, into which every operand is inlined.
  bool overflows(NodeId head, NodeId operand) const {
    const double scalars = expense_[operand].scalars;
    return scalars > kSmallOperand && expense_[head].scalars + scalars > 2 * kLargestExpression &&
           !demand_[operand].only_in_weights;
  }

  // Whether reading through both would make the coordinates too involved. Storing the reader would still print them.
  bool tangles(const Node& node, NodeId operand) const {
    return node.is<node::Reindex>() && operand == node.operands[0] && reach_[operand].size > 0 &&
           reach_of(node).size > kLargestCoordinates;
  }

  void add_operand(NodeId id, NodeId operand) {
    Expense& total = expense_[head_[id]];
    const Expense& part = expense_[operand];
    total.instructions += part.instructions;
    total.scalars += part.scalars;
    total.bytes += part.bytes * std::min(1.0, elements_[id] / elements_[operand]);
    total.reads_reduction |= part.reads_reduction;
    total.follows_reduction |= part.follows_reduction;
  }

  // Whether its last reader follows a call, and reads all that it is made from in any case. So it is with an activation
  // that a checkpoint recomputes, and its derivative.
  bool is_at_hand_later(NodeId id) const {
    const NodeId later = head_[users_[id].back()];
    if (calls_before_[users_[id].front()] == calls_before_[users_[id].back()]) return false;
    std::set<NodeId> pending = {id};
    while (!pending.empty()) {
      const NodeId each = pending.extract(std::prev(pending.end())).value();
      const auto is_later = [&](NodeId user) { return head_[user] == later; };
      if (graph_[each].is<node::Literal>() || (each != id && std::ranges::any_of(users_[each], is_later))) continue;
      if (!is_elementwise(graph_[each]) || stored_[each]) return false;
      pending.insert(graph_[each].operands.begin(), graph_[each].operands.end());
    }
    return true;
  }

  bool should_store(NodeId id) const {
    const Node& node = graph_[id];
    const Demand& demand = demand_[id];
    const Expense& expense = expense_[id];
    if (node.is<node::Reduce, node::Scan, node::Sort, node::Scatter>() || running_sums_[id]) return true;
    if (node.is<node::Literal, node::Iota>()) return false;
    if (demand.is_attended && !node.rearranges()) return true;
    // A GPU kernel takes a CPU value as an argument, which it cannot index.
    if (demand.from_another_device && !is_elementwise(node) && expense.bytes > 0) return true;
    if (expense.scalars > kLargestExpression) return true;
    if (node.rearranges() || widens(graph_, node) || demand.only_in_weights) return false;
    if (demand.tokens > 0 && (expense.follows_reduction || expense.instructions * demand.tokens > kCheapForAllTokens)) {
      return true;
    }

    // In the reduction's kernel, a gather such as a loss's has a thread for each element and hides behind other work.
    const bool picks = node.is<node::Reindex>() && elements_[id] < elements_[node.operands[0]];
    if (picks && expense.reads_reduction) return true;

    const bool cheap = expense.instructions <= kCheap;
    if (demand.needs_memory) return !cheap || expense.bytes >= bytes_of(id);
    const double repeats = demand.elements / elements_[id];
    if (repeats <= 1) return demand.paths > 1 && expense.scalars * demand.paths > kLargestTree;
    if (repeats <= 2 && expense.instructions <= kCheaperThanStoring && is_at_hand_later(id)) return false;
    // An epilogue would wait for the index and then for the row, again for each head, as in a rotary table's look-up.
    const bool gathers_many = node.is<node::Reindex>() && elements_[id] >= kFewestGatheredAhead;
    if (gathers_many && demand.meets_product && repeats >= 8) return true;
    // Work on a reduction's result joins the reduction's kernel for nothing.
    const bool broadcast = repeats > 4 * demand.paths;
    if (!cheap || (broadcast && expense.reads_reduction)) return true;
    return !broadcast && demand.paths > 1 && expense.bytes > kRereadAllowance * bytes_of(id);
  }

  const Graph& graph_;
  const Users& users_;
  const std::vector<bool>& running_sums_;
  std::vector<int> calls_before_;
  std::vector<double> elements_;
  std::vector<bool> follows_product_;
  std::vector<NodeId> head_;
  std::vector<Demand> demand_;
  std::vector<Expense> expense_;
  std::vector<Reach> reach_;
  std::vector<bool> stored_;
};

}  // namespace

Users users_in(const Graph& graph) {
  Users users(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    for (const NodeId operand : graph[id].operands) users[operand].push_back(id);
  }
  return users;
}

std::vector<int> calls_before_each(const Graph& graph) {
  std::vector<int> calls(graph.size());
  for (NodeId id = 1; id < graph.size(); ++id)
    calls[id] = calls[id - 1] + (graph[id - 1].is<node::Call, node::Matmul, node::Attention>() ? 1 : 0);
  return calls;
}

std::vector<bool> worth_storing(const Graph& graph, const Users& users, const std::vector<bool>& running_sums) {
  return Analysis(graph, users, running_sums).decide();
}

}  // namespace cupola
