// Matmuls that Cupola's kernels take, or may take once fusion has shown what they gain.

#include "backend/lowering/ops/matmul_rules.h"
#include "backend/lowering/table.h"
#include "ir/strides.h"

namespace cupola::lowering {
namespace {

// As [batch, free axis, summed axis].
Value batched(Value x, bool transposed) {
  if (x.rank() == 1) x = reshape(x, {x.size(0), 1});
  if (x.rank() == 2) x = x.builder().broadcast(x, {1, x.size(0), x.size(1)});
  return transposed ? x.builder().permute(x, {0, 2, 1}) : x;
}

bool is_same_in_all_batches(Value x) {
  return x.node().rearranges() && std::ranges::none_of(x.node().as<node::Reindex>().coordinates,
                                                       [](const Index& at) { return uses(at, Role::Axis, 0); });
}

// Both as [batches, free axis, summed axis].
struct Factors {
  Factors(Value left, Value right) : first(batched(left, false)), second(batched(right, true)) {
    second = expand(second, {first.size(0), second.size(1), first.size(2)});
    if (!is_same_in_all_batches(second)) return;
    second = second.builder().slice(second, 0, 0, 1);
    first = reshape(first, {1, first.size(0) * first.size(1), first.size(2)});
  }

  Value first;
  Value second;
};

// Collects a node::Matmul and its operands.
class Product {
 public:
  Product(const Site& s, const Factors& factors, TokenCount tokens_are, bool weight_is_first = false)
      : s_(s),
        sizes_{factors.first.size(0), factors.first.size(1), factors.second.size(1)},
        matmul_{.tokens_innermost = weight_is_first,
                .batch_invariant = s.options().batch_invariant,
                .tokens_are = tokens_are},
        operands_{factors.first, factors.second} {
    if (weight_is_first) std::swap(operands_[0], operands_[1]);
    matmul_.sums_roughly = factors.first.dtype() == DType::F32 && s.options().allows_tf32 &&
                           s.options().target_at(s.place()).architecture >= 80;
  }

  // These take what broadcasts to the result.
  void scale_by(Value scale) { matmul_.scales.push_back(add_operand(fitted(scale))); }
  void add(Value addend) { matmul_.addend = add_operand(fitted(addend)); }
  void group_by(Value ends) { matmul_.group_ends = add_operand(ends); }
  void sum_roughly(bool roughly) { matmul_.sums_roughly = roughly; }

  // Offers the call itself, for the case that the kernel finds nothing to fuse.
  void offer_library(std::string op) {
    Call call{std::move(op)};
    for (int i = 0; i < s_.count(); ++i) {
      const bool refers = s_.argument(i).get<Reference>() != nullptr;
      call.arguments.push_back(refers ? Argument{Reference{add_operand(s_.values().tensor(s_.id(i)))}}
                                      : s_.argument(i));
    }
    matmul_.library = std::make_shared<const Call>(std::move(call));
    s_.note_library("No neighbour was fused into it, and the library is as quick at a plain product in tiles.");
  }

  Value finish() && {
    Type type = s_.result();
    // An axis of one element may have any stride.
    const Shape strides = contiguous_strides(type.sizes);
    for (int axis = 0; axis < type.rank(); ++axis) {
      if (!(type.sizes[axis] == 1) && !(stride_unless_empty(type.strides[axis], type.sizes) == strides[axis]))
        type.strides = strides;
    }
    return s_.builder().matmul(std::move(matmul_), operands_, std::move(type));
  }

 private:
  int add_operand(Value operand) {
    operands_.push_back(operand);
    return static_cast<int>(operands_.size()) - 1;
  }

  Value fitted(Value x) const {
    if (x.rank() == 0) return x;
    x = reshape(expand(x, s_.result().sizes), sizes_);
    return matmul_.tokens_innermost ? s_.builder().permute(x, {0, 2, 1}) : x;
  }

  const Site& s_;
  Shape sizes_;
  node::Matmul matmul_;
  std::vector<Value> operands_;
};

// Of arguments `i` and `i + 1`, which need no computing. A few tokens may be computed on the way in.
Product dense_product(const Site& s, int i, const std::string& op) {
  const Factors traced(s.tensor(i), s.tensor(i + 1));
  const DenseChoice choice = choose_dense(s, traced.first.sizes(), traced.second.size(1));
  const auto operand = [&](int which) {
    const bool is_activation = (which == 1) == choice.weight_is_first;
    return is_activation && choice.computes_tokens ? s.tensor(i + which) : s.in_memory(i + which);
  };
  const Value first = operand(0);
  Product product(s, {first, operand(1)}, choice.tokens_are, choice.weight_is_first);
  if (choice.sums_exactly) product.sum_roughly(false);
  if (choice.offers_library) product.offer_library(op);
  return product;
}

Product product_of(const Site& s, int i, const std::string& op) {
  decline_if(!is_float(s.dtype()) || size_of(s.dtype()) == 1, "Its result is not a float of 16 bits or more.");
  decline_if(product(s.result().sizes) == 0, "Its result is empty.");
  decline_if(s.count() < i + 2 || s.traced(i).rank() < 2 || s.traced(i + 1).rank() < 1);
  const Factors factors(s.tensor(i), s.tensor(i + 1));
  decline_if(factors.first.size(2) == 0 || factors.first.dtype() != s.dtype() || factors.second.dtype() != s.dtype());
  const std::optional<int> weight = computed_weight(s, factors.first, factors.second);
  if (!weight) return dense_product(s, i, op);
  const Index tokens = (weight == 0 ? factors.second : factors.first).size(1);
  return {s, factors, count_of_few(s, tokens), weight == 0};
}

// With nothing to sum, as in a rotary embedding's angles, it is pointwise work.
Value multiply(const Site& s, const std::string& op) {
  const auto has_one_term = [&](int i, int from_end) {
    if (i >= s.count() || s.traced(i).rank() < 2 || s.traced(i).dtype != s.dtype()) return false;
    return s.traced(i).sizes[s.traced(i).rank() - from_end] == 1;
  };
  const bool is_outer = is_float(s.dtype()) && size_of(s.dtype()) > 1 && has_one_term(0, 1) && has_one_term(1, 2);
  if (!is_outer) return product_of(s, 0, op).finish();
  // A sum starts from zero, which takes the sign from a negative one.
  return expand(s.wide(0), s.result().sizes) * expand(s.wide(1), s.result().sizes) + 0;
}

// As in the libraries, the bias joins the sum before that is rounded.
Value multiply_and_add(const Site& s, const std::string& op) {
  decline_if(s.count() < 5);
  const double beta = s.real(3);
  const double alpha = s.real(4);
  Product product = product_of(s, 1, op);
  // F.linear adds its bias to the rounded product unless its input is contiguous, which may depend on the batch.
  if (s.options().batch_invariant && is_half(s.dtype()) && s.traced(0).rank() == 1 && alpha == 1 && beta == 1) {
    const Value bias = expand(s.as(0, DType::F32), s.result().sizes);
    return widen(std::move(product).finish()) + bias;
  }
  if (alpha != 1) product.scale_by(s.literal(alpha, DType::F32));
  if (beta != 0) product.add(beta == 1 ? s.as(0, DType::F32) : s.as(0, DType::F32) * beta);
  return std::move(product).finish();
}

// Rows of a tensor in memory, picked by indices.
bool gathers_rows(Value x) {
  const auto* reindex = x.node().get<node::Reindex>();
  return reindex && !x.node().rearranges() && x.operand(0).node().in_memory() &&
         x.operand(0).node().type.strides.back() == 1 &&
         reindex->coordinates.back() == axis_variables(x.sizes()).back();
}

// Of the arguments: tokens, weights, the groups' ends, a bias, a dtype.
Value multiply_groups(const Site& s) {
  decline_if(s.traced(0).rank() != 2 || s.traced(1).rank() != 3 || !s.has(2) || s.has(3),
             "Cupola takes only groups of rows that each have a weight, with no bias.");
  decline_if(s.traced(0).dtype != s.dtype() || s.traced(1).dtype != s.dtype() || product(s.result().sizes) == 0);
  const TokenCount tokens_are = choose_grouped(s, s.traced(0).sizes, s.traced(1).sizes[0]);
  const bool computes = tokens_are != TokenCount::Many || gathers_rows(s.tensor(0));
  const Value tokens = computes ? s.tensor(0) : s.in_memory(0);
  Factors factors(tokens, s.builder().slice(s.in_memory(1), 0, 0, 1));
  factors.second = batched(s.in_memory(1), true);
  Product product(s, factors, tokens_are);
  product.group_by(s.in_memory(2));
  return std::move(product).finish();
}

// Of the arguments: two matrices of 8-bit floats, a scale for each, a bias, a scale for the result, a dtype, and
// whether rough sums will do.
Value multiply_scaled(const Site& s) {
  decline_if(s.has(5) || product(s.result().sizes) == 0);
  const Shape& sizes = s.result().sizes;
  for (const int which : {0, 1}) {
    const Type& scale = s.traced(2 + which);
    const Shape for_each_line = which == 0 ? Shape{sizes[0], 1} : Shape{1, sizes[1]};
    decline_if(!is_float(s.traced(which).dtype) || size_of(s.traced(which).dtype) != 1 || scale.dtype != DType::F32);
    decline_if(!(product(scale.sizes) == 1) && scale.sizes != for_each_line,
               "Cupola takes one scale for a matrix or one for each line, but none for blocks.");
  }
  const DenseChoice choice = choose_dense(s, {1, sizes[0], s.traced(0).sizes[1]}, sizes[1]);
  const bool is_many = choice.tokens_are == TokenCount::Many;
  if (s.runs_gpu_kernels()) {
    decline_if(!is_half(s.dtype()), "Cupola's product of fp8 gives only bfloat16 and float16.");
    decline_if(is_many && !s.options().target_at(s.place()).has_warp_groups, "Tiles of fp8 need wgmma.");
  }
  decline_if(size_of(s.dtype()) == 1, "Its result is not a float of 16 bits or more.");
  // Few tokens are multiplied as 16-bit floats, which hold every 8-bit one.
  const auto operand = [&](int which) { return is_many ? s.in_memory(which) : s.in_memory(which).to(DType::F16); };
  const Value first = operand(0);
  Product product(s, {first, operand(1)}, choice.tokens_are, choice.weight_is_first);
  for (const int scale : {2, 3}) {
    product.scale_by(cupola::product(s.traced(scale).sizes) == 1 ? reshape(s.tensor(scale), {}) : s.tensor(scale));
  }
  if (s.has(4)) product.add(reshape(s.as(4, DType::F32), {sizes[1]}));
  if (s.flag(7)) product.sum_roughly(true);
  if (choice.offers_library) product.offer_library("aten::_scaled_mm");
  return std::move(product).finish();
}

}  // namespace

void add_matmuls(Table& table) {
  for (const std::string name : {"mm", "bmm", "mv"}) {
    table.add(name, [op = "aten::" + name](const Site& s) { return multiply(s, op); });
  }
  for (const std::string name : {"addmm", "baddbmm", "addmv"}) {
    table.add(name, [op = "aten::" + name](const Site& s) { return multiply_and_add(s, op); });
  }
  table.add("_grouped_mm", multiply_groups);
  table.add("_scaled_mm", multiply_scaled);
}

}  // namespace cupola::lowering
