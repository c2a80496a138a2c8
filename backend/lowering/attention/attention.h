#pragma once

#include "backend/lowering/attention/choice.h"
#include "backend/lowering/attention/masks.h"
#include "backend/lowering/attention/sums.h"
#include "backend/lowering/site.h"

namespace cupola::lowering {

// Any form of attention, or of its backward pass, that a kernel may take.
bool is_attention(const Call& call);
// Gives the call's results that are read, or declines.
std::vector<Value> lower_attention(const Call& call, const Site& s);

// The forms. Each is in a file of its own.
bool is_library_attention(const std::string& op);
int position_of_library_mask(const std::string& op);  // -1 if it takes none.
std::vector<Value> lower_library_attention(const std::string& op, const Site& s);
std::vector<Value> lower_whole_attention(const Site& s);
std::vector<Value> lower_whole_attention_backward(const Site& s);
std::vector<Value> lower_side_gradient(const Site& s);
std::vector<Value> lower_flex_attention(const Site& s);
std::vector<Value> lower_flex_attention_backward(const Site& s);

// These are as in node::Attention and its results. The kernels store only what is used.
struct SideLines {
  node::Attention::Side kind;
  Value first;
  Value second;
};

struct Slots {
  Value score;
  Value masked;
  std::optional<double> scale;
  BlockTable table;
  Value dropout;  // None if it is missing.
  bool blank_rows_are_nan = false;
  std::vector<SideLines> sides;
  std::optional<Index> queries_of_scores;
};

struct Attended {
  Value output;
  Value log_sum_exp;
  Value peak;
  Value log_total;
};

struct Pullback {
  Value output_gradient;
  Value peak;
  Value log_total;
  Value delta;
  Value slope;
  Value masked_slope;
  // By query, and the other two by batch and key head. They may also have no axes.
  Value query_factor;
  Value key_factor;
  Value value_factor;
  std::vector<ScoreSum> sums;
};

// What they share: collects the nodes of an attention, of the call's first three arguments.
class AttentionBuilder {
 public:
  // Declines unless a kernel can take those.
  explicit AttentionBuilder(const Site& s);

  // [batch, heads, queries, keys], and the first three of those.
  const Shape& sizes() const { return sizes_; }
  Shape rows() const { return {sizes_[0], sizes_[1], sizes_[2]}; }
  const AttentionHeads& heads() const { return heads_; }
  int64_t group() const { return group_; }
  // Whether the queries of a key head are so few that reading the keys and values is all the cost.
  bool has_few_queries() const;
  Value products() const { return s_.builder().scores({node::Scores::Kind::Products}, sizes_, s_.place()); }
  Value score_gradients() const { return s_.builder().scores({node::Scores::Kind::Gradients}, sizes_, s_.place()); }
  Value side_products(int number) const {
    return s_.builder().scores({node::Scores::Kind::Side, number}, sizes_, s_.place());
  }
  // A tensor of lines, in memory and for every head, as a side product takes it.
  Value lines(Value tensor) const;
  // Whether the softmax can apply the scale by itself, to products that are at most moderately masked.
  bool folds(std::optional<double> scale) const;
  BlockTable every_block() const;
  // Arguments that are like the output, and that have an F32 number for each row.
  Value like_output(int position) const;
  Value by_row(int position) const;

  // The slots, and all else that was made since the builder, are never stored.
  Attended forward(const Slots& slots) const;
  // Gives the call's first three results, which are the gradients of its first three arguments, and then the sums.
  std::vector<Value> backward(const Slots& slots, const Pullback& pullback) const;
  // Both of the above do this with their slots.
  void never_store(const Slots& slots) const;

 private:
  // A GPU's kernels take lines in whole pieces. These fill them up with zeros.
  Value padded(Value lines) const;
  Type padded(Type lines) const;
  const Type& result_like(int position) const;
  std::vector<Value> gradients_by_keys(const Slots& slots, std::vector<Value> operands, const Pullback& pullback,
                                       std::vector<Collector>& collectors) const;

  const Site& s_;
  Shape sizes_;
  AttentionHeads heads_;
  int64_t group_ = 1;
  std::vector<Value> operands_;
  NodeId first_ = 0;
};

// The operands up to node::Attention::kDropout, of which these are the first three.
std::vector<Value> operands_with(std::vector<Value> operands, const Slots& slots);
// Adds the sides' operands.
Value add_pass(const Site& s, node::Attention::Pass pass, const Slots& slots, std::vector<Value> operands);
// Adds up the batches and the heads that share a line.
Value summed_to(Value x, const Shape& sizes);

// The sum of the products along each row, in F32.
Value row_products(Value a, Value b);

}  // namespace cupola::lowering
