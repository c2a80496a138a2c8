#include "ir/graph/graph.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "ir/error.h"
#include "ir/overloaded.h"

namespace cupola {
namespace {

std::string text_of(const std::vector<Index>& indices) {
  std::string text;
  for (const Index& index : indices) text += (text.empty() ? "" : ", ") + index.text();
  return "[" + text + "]";
}

std::string text_of_operation(const Node& node) {
  return std::visit(
      Overloaded{
          [](const node::Input& input) { return fmt::format("input {}", input.position); },
          [](const node::Constant& constant) { return fmt::format("constant {}", constant.position); },
          [](const node::Result& result) { return fmt::format("result {}", result.position); },
          [](const node::Materialize&) { return std::string("materialize"); },
          [](const node::View& view) { return "view " + view.offset.text(); },
          [](const node::Matmul&) { return std::string("matmul"); },
          [&](const node::Literal& literal) {
            return is_float(node.type.dtype) ? fmt::to_string(literal.value.real)
                                             : fmt::to_string(literal.value.integer);
          },
          [](const node::Iota& iota) { return "iota " + iota.index.text(); },
          [](const node::Random& random) { return fmt::format("random {}", random.draw); },
          [](const node::Map& map) { return std::string(name_of(map.op)); },
          [](const node::Require&) { return std::string("require"); },
          [](const node::Reindex& reindex) { return "reindex " + text_of(reindex.coordinates); },
          [](const node::Concat& concat) { return fmt::format("concat {}", concat.axis); },
          [](const node::Reduce& reduce) { return fmt::format("reduce {} {}", name_of(reduce.fold), reduce.axes); },
          [](const node::Scan& scan) { return fmt::format("scan {} {}", name_of(scan.fold), scan.axis); },
          [](const node::Sort&) { return std::string("sort"); },
          [](const node::Scatter& scatter) { return "scatter " + text_of(scatter.coordinates); },
          [](const node::Attention& each) { return fmt::format("attention {}", static_cast<int>(each.pass)); },
          [](const node::AttentionResult& result) { return fmt::format("result {}", static_cast<int>(result.kind)); },
          [](const node::Scores& each) { return fmt::format("scores {}", static_cast<int>(each.kind) + each.number); },
          [](const node::Write&) { return std::string("write"); },
          [](const node::Call& call) { return "call " + call.call->op; },
      },
      node.operation);
}

std::string text_of(const Graph& graph, NodeId id) {
  const Node& node = graph[id];
  std::string text = fmt::format("%{} = {}", id, text_of_operation(node));
  for (const NodeId operand : node.operands) text += fmt::format(" %{}", operand);
  if (node.type.kind == ValueKind::Opaque) return text;
  text += fmt::format(" : {}{}", name_of(node.type.dtype), text_of(node.type.sizes));
  return node.type.strides.empty() ? text : text + " strides " + text_of(node.type.strides);
}

const std::vector<Index>& coordinates_of(const Node& node) {
  return node.is<node::Reindex>() ? node.as<node::Reindex>().coordinates : node.as<node::Scatter>().coordinates;
}

// The rule that the node breaks, or nothing.
std::string_view broken_rule(const Graph& graph, NodeId id) {
  const Node& node = graph[id];
  if (std::ranges::any_of(node.operands, [&](NodeId operand) { return operand < 0 || operand >= id; })) {
    return "an operand does not come before it";
  }
  const auto operand = [&](size_t i) -> const Node& { return graph[node.operands.at(i)]; };
  if (node.in_memory() && node.type.kind == ValueKind::Tensor && node.type.strides.size() != node.type.sizes.size()) {
    return "it needs a stride for each axis";
  }
  const auto is_in_memory = [&](NodeId used) { return graph[used].in_memory(); };
  if (node.is<node::Call, node::View>() && !std::ranges::all_of(node.operands, is_in_memory)) {
    return "an operand is not in memory";
  }
  if (node.is<node::Write>() && !operand(0).in_memory()) return "its target is not in memory";
  if (node.is<node::Reindex, node::Scatter>() && std::ssize(coordinates_of(node)) != operand(0).type.rank()) {
    return "it needs a coordinate for each axis";
  }
  if (node.is<node::Reduce, node::Scan>() && size_of(operand(0).type.dtype) < 4) {
    return "its operand has not been widened";
  }
  if (node.is<node::Matmul>() && size_of(operand(0).type.dtype) != size_of(operand(1).type.dtype)) {
    return "its operands' dtypes differ";
  }
  if (!node.is<node::Map>()) return "";
  for (const NodeId used : node.operands) {
    if (!is_computable(graph[used].type.dtype)) return "kernels do not know an operand's dtype";
    if (graph[used].type.rank() != 0 && graph[used].type.rank() != node.type.rank()) return "ranks differ";
  }
  return "";
}

}  // namespace

std::vector<NodeId> operands_of_call(const Node& node) {
  if (node.is<node::Call>()) return node.operands;
  std::vector<NodeId> operands = references_in(node.as<node::Matmul>().library->arguments);
  for (NodeId& position : operands) position = node.operands[position];
  return operands;
}

Graph without_dead_nodes(Graph graph) {
  std::vector<bool> live(graph.size());
  for (const NodeId id : references_in(graph.outputs)) live[id] = true;
  for (NodeId id = graph.size() - 1; id >= 0; --id) {
    const Node& node = graph[id];
    // Sizes refer to a symbol without naming the node that binds it.
    if (node.is<node::Input, node::Constant>() || node.effect() != Effect::None || !node.bindings().empty()) {
      live[id] = true;
    }
    if (!live[id]) continue;
    for (const NodeId operand : node.operands) live[operand] = true;
  }

  std::vector<NodeId> renamed(graph.size(), kNoNode);
  const auto rename_all = [&](std::vector<NodeId>& ids) {
    for (NodeId& id : ids) id = renamed[id];
  };
  const auto rename_references = [&](std::vector<Argument>& arguments) {
    for (Argument& argument : arguments) {
      for_each_leaf(argument, [&](Argument& leaf) {
        if (auto* reference = std::get_if<Reference>(&leaf.value)) reference->id = renamed[reference->id];
      });
    }
  };
  std::vector<Node> kept;
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (!live[id]) continue;
    renamed[id] = static_cast<NodeId>(kept.size());
    Node& node = kept.emplace_back(std::move(graph.nodes[id]));
    rename_all(node.operands);
    auto* library = std::get_if<node::Call>(&node.operation);
    if (!library) continue;
    rename_all(library->mutated);
    Call call = *library->call;
    rename_references(call.arguments);
    library->call = std::make_shared<const Call>(std::move(call));
  }
  graph.nodes = std::move(kept);
  rename_all(graph.inputs);
  rename_all(graph.constants);
  rename_references(graph.outputs);
  for (JaggedOffsets& offsets : graph.jagged) offsets.node = renamed[offsets.node];
  std::erase_if(graph.jagged, [](const JaggedOffsets& offsets) { return offsets.node == kNoNode; });
  return graph;
}

void verify(const Graph& graph) {
  for (NodeId id = 0; id < graph.size(); ++id) {
    const std::string_view rule = broken_rule(graph, id);
    if (rule.empty()) continue;
    const int origin = graph[id].origin;
    bug("{}, from {}: {}", text_of(graph, id), origin < 0 ? "no operator" : graph.origins[origin], rule);
  }
}

}  // namespace cupola
