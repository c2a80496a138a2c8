#include "scheduler/fusion/prologue.h"

#include <algorithm>
#include <climits>
#include <map>

namespace cupola {
namespace {

constexpr int kMostNodes = 200;
// Room for scales and zero points beside a weight that is as wide as the operand.
constexpr double kMostBytesRead = 1.1;
constexpr double kMostBytesOfPackedWeight = 0.8;
constexpr double kMostBytesOfNibbles = 0.35;

double elements_in(const Node& node, Sizes hints) {
  double count = 1;
  for (int axis = 0; axis < node.type.rank(); ++axis) {
    const bool repeats = node.in_memory() && node.type.strides[axis] == 0;
    if (!repeats) count *= static_cast<double>(node.type.sizes[axis].evaluate(hints));
  }
  return std::max(count, 1.0);
}

bool is_pointwise(const Node& node) {
  return node.is<node::Literal, node::Iota, node::Map, node::Require, node::Reindex, node::Concat>();
}

// The share of a node's elements that are not its padding.
double unpadded_share(const Graph& graph, const Node& node) {
  if (!node.is<node::Concat>()) return 1;
  double elements = 0;
  for (const NodeId id : node.operands) {
    const Node& part = graph[id];
    if (!graph[part.rearranges() ? part.operands[0] : id].is<node::Literal>())
      elements += elements_in(part, graph.hints);
  }
  return std::max(elements, 1.0) / elements_in(node, graph.hints);
}

}  // namespace

bool Prologue::expands() const { return bytes_read <= kMostBytesOfPackedWeight; }

Prologue prologue_of(const Graph& graph, NodeId operand) {
  Prologue prologue{.dtype = graph[operand].type.dtype};
  const Node& top = graph[operand];
  const bool is_view = top.rearranges();
  const double shown = elements_in(top, graph.hints);
  const double elements = is_view ? std::min(shown, elements_in(graph[top.operands[0]], graph.hints)) : shown;
  prologue.repeats = shown / elements;
  // How many of each node's elements are asked for. Users come after their operands, so the last one is complete.
  std::map<NodeId, double> wanted = {{operand, elements}};
  double unpadded = 1;
  while (!wanted.empty() && prologue.nodes <= kMostNodes) {
    const auto last = wanted.extract(std::prev(wanted.end()));
    const Node& node = graph[last.key()];
    const double count = std::min(last.mapped(), elements_in(node, graph.hints));
    if (!is_pointwise(node)) {
      prologue.is_pointwise &= node.in_memory();
      if (is_integer(node.type.dtype) || (is_float(node.type.dtype) && size_of(node.type.dtype) == 1))
        prologue.codes = std::max(prologue.codes, elements_in(node, graph.hints) * size_of(node.type.dtype) * CHAR_BIT);
      prologue.bytes_read += count / elements * size_of(node.type.dtype) / size_of(prologue.dtype);
      continue;
    }
    for (const NodeId used : node.operands) wanted[used] = std::max(wanted[used], count);
    if (node.is<node::Literal>() || node.rearranges()) continue;
    ++prologue.nodes;
    unpadded = std::min(unpadded, unpadded_share(graph, node));
    prologue.last_origin = std::max(prologue.last_origin, node.origin);
    prologue.has_arithmetic |= !node.is<node::Concat>();
    prologue.in_quant_region &= node.in_quant_region;
  }
  prologue.bytes_read /= unpadded;
  return prologue;
}

std::string_view illegality_of(const Prologue& prologue, const Target& target) {
  if (!prologue.is_pointwise) return "the prologue is not pointwise";
  if (prologue.nodes > kMostNodes) return "the prologue is too large";
  if (!target.is_cuda) return widened(prologue.dtype) == DType::F32 ? "" : "Cupola's matmul sums only in fp32";
  if (!is_half(prologue.dtype)) return "Cupola's matmul takes only fp16 and bf16 on a GPU";
  return target.architecture >= 80 ? "" : "Cupola's matmul needs sm_80 or later";
}

std::string_view waste_of(const Prologue& prologue) {
  if (prologue.in_quant_region) return "";
  if (!prologue.has_arithmetic) return "the prologue only pads or concatenates";
  return prologue.bytes_read > kMostBytesRead ? "the prologue reads more than it saves" : "";
}

int64_t crossover(const Prologue& prologue, const Target& target) {
  // Nothing but a copy is saved then, and the library's kernels are the better ones as soon as arithmetic counts.
  if (!prologue.expands() && !prologue.in_quant_region) return 16;
  return target.is_cuda && prologue.bytes_read <= kMostBytesOfNibbles ? 128 : 64;
}

}  // namespace cupola
