#pragma once

#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "ir/ops.h"
#include "ir/shape.h"
#include "ir/trace/argument.h"

namespace cupola {

using NodeId = int;
constexpr NodeId kNoNode = -1;

// How a scatter meets what is already there.
enum class Update : uint8_t {
  Distinct,  // Overwrites, and no two elements go to the same place.
  Replace,   // Overwrites. The CPU keeps the last of several, a GPU any.
  Add,       // F32, F64, I32 or I64.
  Max,       // I32 or I64.
};

inline bool is_atomic(Update update) { return update == Update::Add || update == Update::Max; }

// What a call does besides computing its results. Each includes the one before.
enum class Effect : uint8_t {
  None,
  Local,    // It checks its arguments or writes to them, so it runs even if nothing reads its results.
  Ordered,  // It starts or awaits work elsewhere, as a collective does. No kernel or call moves across it.
  Fence,    // It may change or free memory that it is not given. All that precedes it is computed before it.
};

// What limits a matmul. The kernels give right results for any number of tokens.
enum class TokenCount : uint8_t {
  Many,     // Arithmetic.
  Few,      // Reading the weight.
  Handful,  // The same, and each block can afford to read all the tokens twice.
};

// What a node does. Each struct holds only what that operation uses.
namespace node {

// Values that exist in memory, with strides. Only these can be passed to a call or returned.

struct Input {
  int position = 0;
  std::vector<Binding> bindings;
};

struct Constant {
  int position = 0;
};

// A flattened result of the Call operands[0]. It may be a view of operands[1], if present.
struct Result {
  int position = 0;
  std::vector<Binding> bindings;
};

// A new tensor that holds operands[0], or nothing in particular if there is no operand.
struct Materialize {};

// The memory of operands[0], `offset` elements after its first.
struct View {
  Index offset;
  bool operator==(const View&) const = default;
};

// The products of an activation [batches, tokens, depth] and a weight [batches, features, depth], which are the first
// two operands. Each F32 sum is scaled, joined by an addend, and then rounded once. The result is contiguous.
struct Matmul {
  static constexpr int kActivation = 0;
  static constexpr int kWeight = 1;

  // Positions among the operands. The scales and the addend are F32 [batches, tokens, features], or have no axes.
  std::vector<int> scales;
  int addend = -1;
  // Where each run of tokens ends that has a weight of its own, for a single batch. Later tokens give zeros.
  int group_ends = -1;

  bool tokens_innermost = false;
  bool sums_roughly = false;     // 8-bit floats may be added with the tensor cores' own few bits throughout.
  bool batch_invariant = false;  // The order of summation must not follow from the number of tokens.
  TokenCount tokens_are = TokenCount::Many;
  // Computes the same, and is taken unless Cupola's kernel gains something. It refers to operands by position.
  std::shared_ptr<const cupola::Call> library;
};

// A result of the Attention operands[0], which it follows directly, with the other results.
struct AttentionResult {
  enum class Kind : uint8_t {
    // Of the forward pass. All but the first are F32 [batch, heads, queries].
    Output,     // [batch, heads, queries, value width].
    LogSumExp,  // In base 2.
    Peak,       // The greatest score.
    LogTotal,   // The base-2 logarithm of the sum of the exponentials of how far each score lies below the peak.
    // The gradients of the pass's own operand, and of the values. Each line is multiplied by operands[1].
    Gradient,
    ValueGradient,
    // Of the pass by queries: F32 [batch, heads, queries, 1], the slot operands[1] summed over the keys that are not
    // hidden, in a fixed order.
    RowSums,
    // Zeros, to which each score that is not hidden adds the slot operands[1]. Its coordinates are its batch, its head,
    // the I64 slot operands[2], and the line that the pass holds, each modulo the size. The CPU adds in a fixed order.
    // On a GPU they may be I64. Those take four times each amount's whole part, and set bit 0 for infinity, bit 1 for
    // minus infinity, and both for NaN.
    Sums,
  };

  Kind kind = Kind::Output;
  bool has_place_for_each_score = false;  // Such Sums, which only a GPU takes, need no adding and may have 16 bits.
};

// Values that kernels compute.

// F32 [batch, heads, queries, keys]. Only the slots of an Attention can read it.
struct Scores {
  enum class Kind : uint8_t {
    Products,   // Each query times each key.
    Gradients,  // The gradient of each score that the softmax takes.
    Side,       // The Attention's side product of that number.
  };

  Kind kind = Kind::Products;
  int number = 0;
  bool operator==(const Scores&) const = default;
};

// Has no axes.
struct Literal {
  cupola::Literal value;
  bool operator==(const Literal&) const = default;
};

// `index` at each position, as I64.
struct Iota {
  Index index;
  bool operator==(const Iota&) const = default;
};

// Uniform F32 in [0, 1): a function of the I64 seed operands[0], the draw and the logical position.
struct Random {
  int draw = 0;
};

// `op` of the operands, each of which has the node's sizes or no axes.
struct Map {
  Op op = Op::Cast;
  bool operator==(const Map&) const = default;
};

// operands[0], after checking the Bool operands[1].
struct Require {
  Fault fault = Fault::None;
  bool operator==(const Require&) const = default;
};

// operands[0] at `coordinates`. Role::Indirect variable k is the I64 operands[1 + k], of the node's sizes.
struct Reindex {
  std::vector<Index> coordinates;
  bool operator==(const Reindex&) const = default;
};

// The operands, one after another.
struct Concat {
  int axis = 0;
  bool is_halo = false;  // It puts zeros around a stencil's image, and nothing else reads it.
  bool operator==(const Concat&) const = default;
};

// The axes keep size 1, and their elements are taken in the order given.
// On a GPU there may be an I64 operands[1], of the node's sizes. Each result then takes only that many elements of its
// one axis, in order, and the others are never computed.
struct Reduce {
  Fold fold = Fold::Sum;
  Axes axes;
  // Whether the traced operand's innermost axis is reduced. With the extent, it fixes the order of summation.
  bool along_rows = false;
  bool operator==(const Reduce&) const = default;
};

// The inclusive running fold.
struct Scan {
  Fold fold = Fold::Sum;
  int axis = 0;
  bool along_rows = false;
  bool operator==(const Scan&) const = default;
};

// The I32 or I64 operand in ascending order along its last axis.
struct Sort {
  static constexpr int kMostBytes = 32 << 10;  // In a row of the operand.

  int kept = 0;  // How many of each row: at least 2 and fewer than it has, or 0 for all.
  bool operator==(const Sort&) const = default;
};

// operands[0], with each element of operands[1] put at `coordinates` if the Bool operands[2] holds there.
// Role::Indirect variable k is operands[3 + k].
struct Scatter {
  std::vector<Index> coordinates;
  Update update = Update::Distinct;
  bool operator==(const Scatter&) const = default;
};

// The values, weighted by the softmax of the scores, or a part of the gradients of that. It has no value of its own,
// only results.
struct Attention {
  // Each backward pass computes the weights again, so that nothing is summed across threads in an unknown order.
  // The weighted pass has no softmax. Its Gradient is the sum of the keys, each times its slot, and it reads neither
  // values nor dropout.
  enum class Pass : uint8_t { Forward, ByQueries, ByKeys, Weighted };

  // A side product multiplies two further lines for each score. They come from two operands, after all the others,
  // which are [batch, heads, lines, width]. Heads are then not grouped. For query i of Q and key j of K, they are:
  enum class Side : uint8_t {
    Direct,   // Lines i and j.
    ByQuery,  // Lines i and j - i + Q - 1.
    ByKey,    // Lines j and i - j + K - 1.
  };

  static constexpr int kQuery = 0;  // [batch, heads, queries, width].
  static constexpr int kKey = 1;    // [batch, key heads, keys, width]. Neighbouring heads share a key head.
  static constexpr int kValue = 2;  // [batch, key heads, keys, value width].
  // The slots, which are computed from Scores: the score where the mask hides nothing, and the score anywhere.
  static constexpr int kScore = 3;
  static constexpr int kMasked = 4;
  // Bool [batch, heads, blocks of queries, blocks of keys]. Either may be true without need.
  static constexpr int kNeeded = 5;   // A key of the block has some weight.
  static constexpr int kMixed = 6;    // The slots differ in it from their masked forms.
  static constexpr int kDropout = 7;  // The slot that multiplies each weight.
  // The passes by queries and by keys have these too.
  static constexpr int kOutputGradient = 8;
  static constexpr int kSlope = 9;  // The slots that give the gradient of a product, one for each of the two above.
  static constexpr int kMaskedSlope = 10;
  // F32 [batch, heads, queries]. With a scale, a weight is exp2(slot * scale * log2(e) - log total), and the peak is
  // not read. Without one it is exp2((slot - peak) * log2(e) - log total).
  static constexpr int kPeak = 11;
  static constexpr int kLogTotal = 12;
  // The gradient of a score is weight * (dropout * (the output's gradient times the value) - delta).
  static constexpr int kDelta = 13;

  Pass pass = Pass::Forward;
  int block_queries = 1;
  int block_keys = 1;
  // Every line is a multiple of this wide, apart from those of the keys and values, which zeros fill up.
  int piece = 1;
  // The softmax takes the slots times this positive number, in one step with its subtraction. With none it takes them
  // as they are, which suits scores that are too large for that.
  std::optional<double> scale;
  bool blank_rows_are_nan = false;  // Else a row whose scores are all minus infinity gives zeros.
  bool is_batch_invariant = false;
  std::vector<Side> sides;
  // A weighted pass multiplies in the same way as the passes whose scores it finds again. Those have so many queries.
  std::optional<Index> queries_of_scores;
};

// Effects.

// Stores operands[1] in the input (or view of one) operands[0], once nothing needs the old value: at the next
// Effect::Fence, or else at the end.
struct Write {};

// Calls keep their order. The operands are the nodes that the arguments refer to.
struct Call {
  std::shared_ptr<const cupola::Call> call;
  Effect effect = Effect::None;
  std::vector<NodeId> mutated;  // The operands that it writes to.
};

}  // namespace node

struct Node {
  using Operation = std::variant<node::Input, node::Constant, node::Result, node::Materialize, node::View, node::Matmul,
                                 node::Literal, node::Iota, node::Random, node::Map, node::Require, node::Reindex,
                                 node::Concat, node::Reduce, node::Scan, node::Sort, node::Scatter, node::Write,
                                 node::Call, node::Attention, node::AttentionResult, node::Scores>;

  Operation operation;
  Type type;
  std::vector<NodeId> operands;
  int origin = -1;               // The entry of Graph::origins that it was lowered from.
  bool in_quant_region = false;  // It was lowered from the inside of an InvokeQuant.
  bool is_never_stored = false;  // It is part of an Attention's slot, so its readers compute it.

  template <class... Any>
  bool is() const {
    return (std::holds_alternative<Any>(operation) || ...);
  }
  // Null if it does something else.
  template <class T>
  const T* get() const {
    return std::get_if<T>(&operation);
  }
  template <class T>
  const T& as() const {
    return std::get<T>(operation);
  }

  bool in_memory() const {
    return is<node::Input, node::Constant, node::Result, node::Materialize, node::View, node::Matmul,
              node::AttentionResult>();
  }
  bool maps(Op op) const { return is<node::Map>() && as<node::Map>().op == op; }
  // A Reindex that reads no index from a tensor.
  bool rearranges() const { return is<node::Reindex>() && operands.size() == 1; }
  // The node whose memory it lies in, if any.
  NodeId viewed() const {
    return is<node::View>() || (is<node::Result>() && operands.size() > 1) ? operands.back() : kNoNode;
  }
  // The size symbols that are first known from it.
  std::span<const Binding> bindings() const {
    if (const auto* input = get<node::Input>()) return input->bindings;
    return is<node::Result>() ? as<node::Result>().bindings : std::span<const Binding>();
  }
  std::span<const NodeId> mutated() const {
    return is<node::Call>() ? as<node::Call>().mutated : std::span<const NodeId>();
  }
  Effect effect() const {
    return is<node::Call>() ? as<node::Call>().effect : is<node::Write>() ? Effect::Local : Effect::None;
  }
};

}  // namespace cupola
