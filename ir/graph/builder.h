#pragma once

#include <concepts>
#include <unordered_map>
#include <vector>

#include "ir/graph/graph.h"

namespace cupola {

class Builder;

// A node of a graph that is being built. Accessors return copies, since the nodes move as the graph grows.
class Value {
 public:
  Value() = default;
  Value(Builder* builder, NodeId id) : builder_(builder), id_(id) {}

  explicit operator bool() const { return builder_ != nullptr; }
  Builder& builder() const { return *builder_; }
  NodeId id() const { return id_; }
  const Node& node() const;
  Value operand(int position) const { return {builder_, node().operands.at(position)}; }
  DType dtype() const { return node().type.dtype; }
  Place place() const { return node().type.place; }
  Shape sizes() const { return node().type.sizes; }
  Index size(int axis) const { return node().type.sizes.at(axis); }
  int rank() const { return node().type.rank(); }

  Value to(DType dtype) const;
  // A constant of this value's dtype and place, with no axes.
  template <class Number>
  Value like(Number number) const;

 private:
  Builder* builder_ = nullptr;
  NodeId id_ = kNoNode;
};

// Makes graphs. Equal computations become one node, and casts or reindexings that undo each other vanish.
// Float arithmetic is never rearranged or folded.
class Builder {
 public:
  explicit Builder(std::vector<int64_t> hints);

  const Graph& graph() const { return graph_; }
  Sizes hints() const { return graph_.hints; }
  // Nodes made from now on come from this operator.
  void set_origin(std::string op);
  void set_in_quant_region(bool inside) { in_quant_region_ = inside; }
  void note(Refusal refusal) { graph_.refusals.push_back(std::move(refusal)); }
  void note(JaggedOffsets offsets) { graph_.jagged.push_back(std::move(offsets)); }
  void note(SizeCondition condition) { graph_.size_conditions.push_back(std::move(condition)); }
  // Adds to Graph::assumptions.
  void assume(const Index& nonnegative);
  // Drops what no output or effect needs.
  Graph finish(std::vector<Argument> outputs) &&;

  Value input(Type type, std::vector<Binding> bindings = {});
  Value constant(Type type);
  // References in `call` are node ids of values in memory.
  Value call(Call call, Effect effect = Effect::None, std::vector<NodeId> mutated = {});
  Value result(Value call, int position, Type type, std::vector<Binding> bindings = {}, Value viewed = {});
  // Always a tensor of its own. `type` has x's dtype and sizes, and strides that do not overlap.
  Value materialize(Value x, Type type);
  Value uninitialized(Type type);
  Value view(Value memory, Shape sizes, Shape strides, Index offset);
  Value matmul(node::Matmul matmul, const std::vector<Value>& operands, Type type);
  Value attention(node::Attention attention, const std::vector<Value>& operands);
  Value attention_result(Value attention, node::AttentionResult result, Type type,
                         const std::vector<Value>& operands = {});
  void write(Value input, Value x);
  // Says in which order x's axes should lie, if it turns out to be stored. The first such hint counts.
  void prefer_layout(Value x, const Axes& order);
  // Has their readers compute the nodes from `first` on, apart from those that need a kernel of their own.
  void never_store_from(NodeId first);
  void never_store(Value x);

  Value literal(double value, DType dtype, Place place);
  Value literal(int64_t value, DType dtype, Place place);
  // `index` may use axis_variables(sizes).
  Value iota(Shape sizes, Index index, Place place);
  // `seed` is an I64 value with no axes.
  Value random(Value seed, int draw, Shape sizes);
  Value scores(node::Scores scores, Shape sizes, Place place);

  // Broadcasts the operands. Their dtypes must already agree as `op` asks.
  Value map(Op op, const std::vector<Value>& operands);
  // Any computable dtype to any other, by way of F32 where one is a narrow float, as eager does.
  Value cast(Value x, DType dtype);
  Value bitcast(Value x, DType dtype);
  Value require(Value x, Value condition, Fault fault);

  // `coordinates` has one entry for each axis of x, over axis_variables(sizes) and the indirect variables.
  // It must stay inside x, so `indices` (integers, broadcast to `sizes`) have been through require().
  Value reindex(Value x, Shape sizes, std::vector<Index> coordinates, std::vector<Value> indices = {});
  Value broadcast(Value x, const Shape& sizes);
  // In logical order.
  Value reshape(Value x, const Shape& sizes);
  Value permute(Value x, const Axes& order);
  Value slice(Value x, int axis, const Index& start, const Index& length, const Index& step = 1);
  // Each part is computed only inside its own range. Many parts become scatters into one buffer.
  Value concat(std::vector<Value> parts, int axis, bool is_halo = false);

  Value reduce(Fold fold, Value x, Axes axes, bool along_rows);
  // Of the first `lengths` elements along the axis.
  Value reduce_segments(Fold fold, Value x, int axis, Value lengths);
  Value scan(Fold fold, Value x, int axis, bool along_rows);
  // As node::Sort.
  Value sort(Value keys, int kept = 0);
  // `coordinates` has one entry for each axis of base, over axis_variables(source.sizes()) and the indirect variables.
  Value scatter(Value base, Value source, std::vector<Index> coordinates, const std::vector<Value>& indices,
                Update update, Value mask = {});

 private:
  Value append(Node node);
  Value intern(Node node);
  Value pointwise(Node node, const std::vector<Value>& operands);
  std::vector<NodeId> index_operands(const std::vector<Value>& indices, const Shape& sizes);

  Graph graph_;
  std::unordered_multimap<uint64_t, NodeId> interned_;
  bool in_quant_region_ = false;
};

inline const Node& Value::node() const { return builder_->graph()[id_]; }
inline Value Value::to(DType dtype) const { return builder_->cast(*this, dtype); }

template <class Number>
Value Value::like(Number number) const {
  if constexpr (std::floating_point<Number>) {
    return builder_->literal(static_cast<double>(number), dtype(), place());
  } else {
    return builder_->literal(static_cast<int64_t>(number), dtype(), place());
  }
}

template <class... Rest>
Value apply(Op op, Value first, Rest... rest) {
  return first.builder().map(op, {first, rest...});
}

inline Value where(Value condition, Value a, Value b) { return apply(Op::Where, condition, a, b); }
inline Value operator-(Value x) { return apply(Op::Neg, x); }
inline Value operator~(Value x) { return apply(Op::Not, x); }

// A C++ number on either side takes the dtype of the other operand.
#define CUPOLA_BINARY(name, op, first, second)                                                       \
  inline Value name(Value a, Value b) { return apply(op, first, second); }                           \
  template <class Number>                                                                            \
  requires std::is_arithmetic_v<Number> Value name(Value a, Number b) { return name(a, a.like(b)); } \
  template <class Number>                                                                            \
  requires std::is_arithmetic_v<Number> Value name(Number a, Value b) { return name(b.like(a), b); }

CUPOLA_BINARY(operator+, Op::Add, a, b)
CUPOLA_BINARY(operator-, Op::Sub, a, b)
CUPOLA_BINARY(operator*, Op::Mul, a, b)
CUPOLA_BINARY(operator/, Op::Div, a, b)
CUPOLA_BINARY(operator&, Op::And, a, b)
CUPOLA_BINARY(operator|, Op::Or, a, b)
CUPOLA_BINARY(operator^, Op::Xor, a, b)
CUPOLA_BINARY(operator<, Op::Lt, a, b)
CUPOLA_BINARY(operator<=, Op::Le, a, b)
CUPOLA_BINARY(operator>, Op::Lt, b, a)
CUPOLA_BINARY(operator>=, Op::Le, b, a)
CUPOLA_BINARY(equal, Op::Eq, a, b)
CUPOLA_BINARY(not_equal, Op::Ne, a, b)
CUPOLA_BINARY(minimum, Op::Min, a, b)
CUPOLA_BINARY(maximum, Op::Max, a, b)
#undef CUPOLA_BINARY

}  // namespace cupola
