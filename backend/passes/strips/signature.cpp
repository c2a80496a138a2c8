#include "backend/passes/strips/signature.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "backend/passes/strips/fused_attention.h"
#include "runtime/program/operators.h"

namespace cupola::passes {
namespace {

using Labels = Signature::Labels;
using Names = std::set<std::string_view>;
// With the position of the argument that names the axes.
using NamesWithAxes = std::map<std::string_view, int>;

constexpr int kWhole = Signature::kWhole;

std::string_view short_name(const TraceCall& call) {
  constexpr std::string_view kNamespace = "aten::";
  return call.call.op.starts_with(kNamespace) ? std::string_view(call.call.op).substr(kNamespace.size()) : "";
}

bool goes_by_element(const TraceCall& call) {
  static const Names untagged = {"_to_copy",
                                 "copy",
                                 "floor_divide",
                                 "floor_divide.Scalar",
                                 "rsub.Tensor",
                                 "elu_backward",
                                 "leaky_relu",
                                 "leaky_relu_backward",
                                 "hardtanh_backward",
                                 "native_dropout",
                                 "masked_fill.Tensor",
                                 "softplus_backward",
                                 "tril",
                                 "triu",
                                 "fill.Scalar",
                                 "fill.Tensor"};
  const auto op = find_operator(call.call.op);
  return untagged.contains(short_name(call)) || call.call.op == "prims::convert_element_type" ||
         (op && op->hasTag(at::Tag::pointwise) && !op->hasTag(at::Tag::nondeterministic_seeded));
}

Labels without(Labels labels, const Axes& axes) {
  for (const int axis : axes) labels.at(axis) = kWhole;
  return labels;
}

// To name none is to name all.
std::optional<Axes> axes_named(const Argument& argument, int rank) {
  Axes axes;
  bool are_known = rank > 0;
  for_each_leaf(argument, [&](const Argument& leaf) {
    const std::optional<double> axis = constant_of(leaf);
    are_known &= axis || leaf.is_none();
    if (axis && are_known) axes.push_back((static_cast<int>(*axis) + rank) % rank);
  });
  return are_known ? std::optional(axes.empty() ? all_axes(rank) : axes) : std::nullopt;
}

class Labeller {
 public:
  Labeller(const Uses& uses, const TraceCall& call, Tensor result)
      : call_(call), result_(result), operands_(uses.operands(call)) {}

  std::optional<Signature> signature() const {
    static const NamesWithAxes along = {{"_softmax", 1},
                                        {"_safe_softmax", 1},
                                        {"_softmax_backward_data", 2},
                                        {"_log_softmax", 1},
                                        {"_log_softmax_backward_data", 2},
                                        {"cumsum", 1},
                                        {"cumprod", 1},
                                        {"cummax", 1},
                                        {"cummin", 1},
                                        {"logcumsumexp", 1},
                                        {"roll", 2},
                                        {"sort", 1},
                                        {"sort.stable", 2},
                                        {"topk", 2},
                                        {"cat", 1},
                                        {"flip", 1},
                                        {"gather", 1},
                                        {"slice_scatter", 2},
                                        {"slice_backward", 2}};
    static const NamesWithAxes reductions = {{"sum.dim_IntList", 1},
                                             {"mean.dim", 1},
                                             {"amax", 1},
                                             {"amin", 1},
                                             {"max.dim", 1},
                                             {"min.dim", 1},
                                             {"argmax", 1},
                                             {"logsumexp", 1},
                                             {"any.dim", 1},
                                             {"all.dim", 1},
                                             {"var.correction", 1},
                                             {"std.correction", 1},
                                             {"linalg_vector_norm", 2},
                                             {"argmin", 1},
                                             {"prod.dim_int", 1},
                                             {"median.dim", 1},
                                             {"kthvalue", 2},
                                             {"var_mean.correction", 1},
                                             {"std_mean.correction", 1}};
    static const Names pools = {"avg_pool2d",
                                "avg_pool2d_backward",
                                "_adaptive_avg_pool2d",
                                "_adaptive_avg_pool2d_backward",
                                "max_pool2d_with_indices",
                                "max_pool2d_with_indices_backward"};
    const std::string_view name = short_name(call_);
    if (operands_.empty() || (name == "native_dropout" && !constant_of(argument(1)))) return std::nullopt;
    if (is_product(call_)) return of_product();
    if (name == "constant_pad_nd") return of_padding();
    if (name == "index_put" && operands_.size() == 3 && operands_[1].dtype() == DType::Bool) return of_filling();
    if (name == "index.Tensor" || name == "index_put") return of_indexing(name == "index_put");
    if (name == "embedding_dense_backward") return of_table_gradient();
    if (name == "scatter.src" || name == "scatter.value" || name == "scatter_add")
      return of_scatter(name == "scatter_add");
    if (name == "select_scatter" || name == "select_backward") return of_placing();
    if (name == "native_layer_norm" || name == "native_layer_norm_backward") return of_layer_norm();
    if (name == "convolution" || name == "convolution_backward") return of_convolution();
    if (name == "index_select" || name == "index_add") return of_selection();
    if (pools.contains(name)) return of_pooling();
    if ((name == "slice_backward" || name == "slice_scatter") && operands_.back().sizes() == result_.sizes())
      return broadcasting(all_axes(result_.rank()));
    if (name == "repeat") return of_repetition();
    if (name == "stack") return of_stack();
    if (name == "sum" || name == "max" || name == "min") return of_reduction(all_axes(operands_[0].rank()), true);
    if (const auto found = along.find(name); found != along.end()) {
      const std::optional<Axes> axes = axes_named(argument(found->second), result_.rank());
      return axes ? std::optional(broadcasting(without(all_axes(result_.rank()), *axes))) : std::nullopt;
    }
    if (const auto found = reductions.find(name); found != reductions.end()) {
      const std::optional<Axes> axes = axes_named(argument(found->second), operands_[0].rank());
      return axes ? of_reduction(*axes, name == "sum.dim_IntList" || name == "amax" || name == "amin") : std::nullopt;
    }
    return goes_by_element(call_) ? std::optional(broadcasting(all_axes(result_.rank()))) : std::nullopt;
  }

 private:
  const Argument& argument(int position) const { return call_.call.arguments.at(position); }

  static Labels last_of(const Labels& labels, Tensor x) {
    Labels own(x.rank(), kWhole);
    std::copy_n(labels.rbegin(), std::min(own.size(), labels.size()), own.rbegin());
    return own;
  }

  Signature broadcasting(const Labels& labels) const {
    Signature signature{.results = labels};
    for (const Tensor x : operands_) signature.operands.push_back(last_of(labels, x));
    return signature;
  }

  std::optional<Signature> of_product() const {
    if (operands_.size() < 2) return std::nullopt;
    Signature signature = broadcasting(all_axes(result_.rank()));
    // An addend would be added once for each range.
    const int depth = operands_.size() == 2 ? result_.rank() : kWhole;
    signature.operands.end()[-2].end()[-1] = signature.operands.end()[-1].end()[-2] = depth;
    return signature;
  }

  std::optional<Signature> of_padding() const {
    Labels labels = all_axes(result_.rank());
    for (int side = 0; const Argument& width : *argument(1).get<Argument::List>()) {
      if (constant_of(width) != 0) labels.end()[-1 - side / 2] = kWhole;
      ++side;
    }
    return broadcasting(labels);
  }

  bool is_backward() const { return call_.call.op.ends_with("_backward"); }

  std::optional<Signature> of_layer_norm() const {
    Labels labels = all_axes(result_.rank());
    std::fill_n(labels.rbegin(), argument(is_backward() ? 2 : 1).get<Argument::List>()->size(), kWhole);
    Signature signature = broadcasting(labels);
    if (is_backward()) signature.first_sum = 1;
    return signature;
  }

  // Along the batch, and an axis where its window has one element, as when it mixes the heads.
  std::optional<Signature> of_convolution() const {
    const int weight = is_backward() ? 2 : 1;
    const Shape& window = operands_.at(weight).sizes();
    const auto is_plain = [&](int position, size_t axis, double plain) {
      const Argument::List& given = *argument(is_backward() ? position + 1 : position).get<Argument::List>();
      return constant_of(given.at(given.size() > 1 ? axis - 2 : 0)) == plain;
    };
    Labels labels(result_.rank(), kWhole);
    if (labels.size() == window.size()) labels[0] = 0;
    for (size_t axis = 2; axis < labels.size() && labels.size() == window.size(); ++axis) {
      const bool has_steps_of_one = is_plain(3, axis, 1) && is_plain(4, axis, 0) && is_plain(7, axis, 0);
      if (window[axis] == 1 && has_steps_of_one) labels[axis] = static_cast<int>(axis);
    }
    Signature signature = broadcasting(labels);
    for (Labels& whole : std::span(signature.operands).subspan(weight)) std::ranges::fill(whole, kWhole);
    if (is_backward()) signature.first_sum = 1;
    return signature;
  }

  std::optional<Signature> of_selection() const {
    const std::optional<Axes> along = axes_named(argument(1), result_.rank());
    if (!along) return std::nullopt;
    Signature signature = broadcasting(without(all_axes(result_.rank()), *along));
    std::ranges::fill(signature.operands.at(1), kWhole);
    return signature;
  }

  // Of `x[indices]`, and of an assignment to that. The indices must be neighbours, and no masks.
  std::optional<Signature> of_indexing(bool assigns) const {
    const Argument::List& given = *argument(1).get<Argument::List>();
    const auto indices = std::span(operands_).subspan(1, operands_.size() - (assigns ? 2 : 1));
    const auto is_mask = [](Tensor x) { return size_of(x.dtype()) == 1; };
    const auto skipped = static_cast<int>(std::ranges::find_if_not(given, &Argument::is_none) - given.begin());
    const bool are_neighbours =
        std::ranges::none_of(std::span(given).subspan(skipped, indices.size()), &Argument::is_none);
    if (indices.empty() || std::ranges::any_of(indices, is_mask) || !are_neighbours) return std::nullopt;
    Labels of_base = all_axes(skipped);
    of_base.resize(operands_[0].rank(), kWhole);
    Labels of_part = all_axes(skipped + std::ranges::max(indices, {}, &Tensor::rank).rank());
    if (!assigns || constant_of(argument(3)) != 1 || !is_float(result_.dtype()))
      std::fill(of_part.begin() + skipped, of_part.end(), kWhole);
    Signature signature{{of_base}};
    for (const Tensor index : indices) signature.operands.push_back(last_of(of_part, index));
    of_part.insert(of_part.end(), operands_[0].rank() - skipped - indices.size(), kWhole);
    if (assigns) signature.operands.push_back(last_of(of_part, operands_.back()));
    signature.results = assigns ? of_base : of_part;
    return signature;
  }

  std::optional<Signature> of_pooling() const {
    return broadcasting(without(all_axes(result_.rank()), {result_.rank() - 2, result_.rank() - 1}));
  }

  std::optional<Signature> of_repetition() const {
    Labels labels;
    for (const Argument& times : *argument(1).get<Argument::List>())
      labels.push_back(constant_of(times) == 1 ? static_cast<int>(labels.size()) : kWhole);
    return broadcasting(labels);
  }

  std::optional<Signature> of_stack() const {
    const std::optional<Axes> along = axes_named(argument(1), result_.rank());
    if (!along) return std::nullopt;
    Signature signature = broadcasting(without(all_axes(result_.rank()), *along));
    Labels of_parts = signature.results;
    std::erase(of_parts, kWhole);
    std::ranges::fill(signature.operands, of_parts);
    return signature;
  }

  // An assignment of one number through a mask.
  std::optional<Signature> of_filling() const {
    const Argument::List& given = *argument(1).get<Argument::List>();
    Signature signature = broadcasting(all_axes(result_.rank()));
    std::iota(signature.operands[1].begin(), signature.operands[1].end(),
              std::ranges::find_if_not(given, &Argument::is_none) - given.begin());
    return operands_[2].rank() == 0 ? std::optional(signature) : std::nullopt;
  }

  // Its index does not broadcast, but may cover a part of each axis.
  std::optional<Signature> of_scatter(bool adds) const {
    const std::optional<Axes> along = axes_named(argument(1), result_.rank());
    if (!along || operands_.at(1).rank() != result_.rank()) return std::nullopt;
    Labels labels = all_axes(result_.rank());
    for (int axis = 0; axis < result_.rank(); ++axis) {
      if (operands_[1].size(axis) != result_.size(axis)) labels[axis] = kWhole;
    }
    Signature signature = broadcasting(without(labels, *along));
    const int axis = along->front();
    if (adds && is_float(result_.dtype()) && operands_.at(2).sizes() == operands_[1].sizes())
      signature.operands[1][axis] = signature.operands[2][axis] = axis;
    return signature;
  }

  // The last operand is put at one position of an axis that it lacks.
  std::optional<Signature> of_placing() const {
    const std::optional<Axes> along = axes_named(argument(2), result_.rank());
    if (!along) return std::nullopt;
    Signature signature = broadcasting(without(all_axes(result_.rank()), *along));
    signature.operands.back() = signature.results;
    std::erase(signature.operands.back(), kWhole);
    return signature;
  }

  std::optional<Signature> of_reduction(const Axes& axes, bool accumulates) const {
    if (operands_.size() != 1) return std::nullopt;
    const Labels all = all_axes(operands_[0].rank());
    Signature signature{{accumulates && result_.dtype() != DType::Bool ? all : without(all, axes)}, without(all, axes)};
    if (result_.rank() < operands_[0].rank()) std::erase(signature.results, kWhole);
    return signature;
  }

  // It adds the lines of a gradient to those of a table that their indices name.
  std::optional<Signature> of_table_gradient() const {
    if (constant_of(argument(4)) != 0) return std::nullopt;
    Signature signature{{all_axes(operands_[1].rank()), all_axes(operands_[1].rank())}, Labels(result_.rank(), kWhole)};
    signature.operands[0].push_back(kWhole);
    return signature;
  }

  const TraceCall& call_;
  Tensor result_;
  std::vector<Tensor> operands_;
};

}  // namespace

std::optional<Signature> signature_of(const Uses& uses, const TraceCall& call) {
  if (call.call.on_host || call.has_effects || !uses.result(call)) return std::nullopt;
  std::optional<Signature> signature = mask_of_attention(uses, call)
                                           ? signature_of_attention(uses, call)
                                           : Labeller(uses, call, *uses.result(call)).signature();
  for (int position = 0; signature && position < std::ssize(call.results); ++position) {
    const std::optional<Tensor> result = uses.result(call, position);
    if (result ? !result->value->bindings.empty() : position < signature->first_sum) return std::nullopt;
  }
  return signature;
}

std::string accumulator_of(const TraceCall& call) {
  const std::string_view name = short_name(call);
  if (name == "max" || name == "amax") return "aten::clamp_min_.Tensor";
  return name == "min" || name == "amin" ? "aten::clamp_max_.Tensor" : "aten::add_.Tensor";
}

bool needs_a_query(const TraceCall& call, bool accumulates) {
  static const Names extremes = {"max", "amax", "min", "amin"};
  return short_name(call).starts_with("convolution") || (accumulates && extremes.contains(short_name(call)));
}

bool is_product(const TraceCall& call) {
  static const Names names = {"mm", "mm.dtype", "addmm", "bmm", "bmm.dtype", "baddbmm"};
  return names.contains(short_name(call));
}

bool reads_only_type(const TraceCall& call) {
  static const Names names = {"new_empty",  "new_zeros", "new_ones",  "new_full",  "empty_like", "new_empty_strided",
                              "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "bernoulli.p"};
  return names.contains(short_name(call));
}

}  // namespace cupola::passes
