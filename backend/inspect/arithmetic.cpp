#include "backend/inspect/arithmetic.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <vector>

#include "ir/shape.h"

namespace cupola {
namespace {

constexpr std::array<std::string_view, 8> kMatmuls = {"aten::mm",          "aten::bmm",     "aten::mv",
                                                      "aten::dot",         "aten::_int_mm", "aten::_scaled_mm",
                                                      "aten::_grouped_mm", "aten::linear"};
// Their first operand is the term that is added.
constexpr std::array<std::string_view, 3> kBiasedMatmuls = {"aten::addmm", "aten::baddbmm", "aten::addmv"};
// These write to that term.
constexpr std::array<std::string_view, 4> kAccumulatingMatmuls = {"aten::addmm_", "aten::addmm.dtype_out",
                                                                  "aten::baddbmm_", "aten::baddbmm.dtype_out"};

class LibraryCall {
 public:
  LibraryCall(const Graph& graph, const Step& step)
      : graph_(graph), results_(step.results), call_(*graph[step.slot].as<node::Call>().call) {
    for (const NodeId id : graph[step.slot].operands) {
      if (graph[id].type.kind == ValueKind::Tensor) operands_.push_back(id);
    }
  }

  Arithmetic arithmetic() const {
    const std::string_view name = std::string_view(call_.op).substr(0, call_.op.find('.'));
    if (std::ranges::count(kAccumulatingMatmuls, call_.op) > 0) return matmul(1, operands_[0]);
    if (results_.empty()) return {};
    if (std::ranges::count(kMatmuls, name) > 0) return matmul(0, results_[0]);
    if (std::ranges::count(kBiasedMatmuls, name) > 0) return matmul(1, results_[0]);
    if (name == "aten::convolution") return convolution(is_set(6) ? operands_[0] : results_[0], operands_[1], 1);
    if (name == "aten::convolution_backward") {
      const auto is_product = [&](NodeId id) { return graph_[id].type.rank() > 1; };
      return convolution(operands_[is_set(7) ? 1 : 0], operands_[2], std::ranges::count_if(results_, is_product));
    }
    if (name.starts_with("aten::_scaled_dot_product_")) return attention(name.ends_with("_backward"));
    return {};
  }

 private:
  std::vector<int64_t> sizes(NodeId id) const { return evaluated(graph_[id].type.sizes, graph_.hints); }
  int64_t elements(NodeId id) const { return elements_in(graph_[id].type, graph_.hints); }

  bool is_set(size_t argument) const {
    const bool* flag = call_.arguments[argument].get<bool>();
    return flag != nullptr && *flag;
  }

  Arithmetic matmul(size_t first, NodeId result) const {
    const NodeId left = operands_[first];
    // Where groups cut the depth, each has a result of its own and a part of the sum.
    const bool cuts_depth = graph_[left].type.rank() == 2 && graph_[result].type.rank() == 3;
    const int64_t groups = cuts_depth ? std::max<int64_t>(sizes(result)[0], 1) : 1;
    return {2 * elements(result) / groups * sizes(left).back(), graph_[left].type.dtype};
  }

  // Each element of `image` meets one filter, which is a slice along the weight's first axis.
  Arithmetic convolution(NodeId image, NodeId weight, int64_t products) const {
    const int64_t filter = elements(weight) / std::max<int64_t>(sizes(weight)[0], 1);
    return {2 * products * elements(image) * filter, graph_[weight].type.dtype};
  }

  // The backward pass computes the scores again, and then four gradients.
  Arithmetic attention(bool is_backward) const {
    const NodeId query = operands_[is_backward ? 1 : 0];
    const std::vector<int64_t> values = sizes(operands_[is_backward ? 3 : 2]);
    const int64_t width = sizes(query).back();
    const int64_t scores = elements(query) / std::max<int64_t>(width, 1) * values[values.size() - 2];
    const int64_t depth = is_backward ? 3 * width + 2 * values.back() : width + values.back();
    return {2 * scores * depth, graph_[query].type.dtype};
  }

  const Graph& graph_;
  const std::vector<NodeId>& results_;
  const Call& call_;
  std::vector<NodeId> operands_;
};

Arithmetic of_matmul(const MatmulKernel& kernel, Sizes symbols) {
  Arithmetic arithmetic;
  // With groups, each token belongs to one of the batches.
  const int64_t tokens = kernel.tokens.evaluate(symbols) * (kernel.groups ? 1 : kernel.batches.evaluate(symbols));
  for (const Section& section : kernel.sections) {
    for (const int position : section.products) {
      const Product& product = kernel.products[position];
      arithmetic.operations += 2 * tokens * section.features.evaluate(symbols) * product.depth.evaluate(symbols);
      arithmetic.dtype = kernel.scalars[product.activation].dtype;
    }
  }
  return arithmetic;
}

// Each backward pass computes the scores and their gradients again.
Arithmetic of_attention(const AttentionKernel& kernel, Sizes symbols) {
  const int64_t scores = (kernel.batches * kernel.key_heads * kernel.rows() * kernel.keys).evaluate(symbols);
  int depth = kernel.width * (kernel.backward ? 2 : 1) + kernel.value_width * (kernel.is_by_keys() ? 2 : 1);
  for (const AttentionKernel::Side& side : kernel.sides) depth += side.width;
  return {2 * scores * depth, kernel.dtype()};
}

}  // namespace

Arithmetic arithmetic_of(const Kernel& kernel, Sizes symbols) {
  if (const auto* matmul = std::get_if<MatmulKernel>(&kernel)) return of_matmul(*matmul, symbols);
  if (const auto* attention = std::get_if<AttentionKernel>(&kernel)) return of_attention(*attention, symbols);
  return {};
}

Arithmetic arithmetic_of(const Graph& graph, const Step& call) { return LibraryCall(graph, call).arithmetic(); }

}  // namespace cupola
