#pragma once

#include <optional>
#include <vector>

#include "ir/kernel/body.h"

namespace cupola {

// A node::Attention, with all that is not stored inlined into its slots. A head is an Outer::Member of the group of its
// Outer::KeyHead. What kRow and kColumn stand for differs among the scalars, and each says so.
struct AttentionKernel : KernelBody {
  Index batches = 1;
  Index key_heads = 1;
  Index queries = 1;
  Index keys = 1;
  int group = 1;
  int width = 1;
  int value_width = 1;
  // How much of those two the keys and the values have. The rest is zeros.
  int key_elements = 1;
  int value_elements = 1;
  node::Attention settings;

  // By position and element.
  ScalarId query = kNoScalar;
  ScalarId key = kNoScalar;
  ScalarId value = kNoScalar;

  // By query and key. The slots are computed from `product`.
  ScalarId product = kNoScalar;
  ScalarId score = kNoScalar;
  ScalarId masked = kNoScalar;
  ScalarId dropout = kNoScalar;

  struct Side {
    node::Attention::Side kind;
    int width = 1;
    ScalarId first = kNoScalar;  // These two are by line and element.
    ScalarId second = kNoScalar;
    ScalarId product = kNoScalar;  // By query and key. The printer binds it.
  };
  std::vector<Side> sides;

  // By block of queries and block of keys.
  ScalarId needed = kNoScalar;
  ScalarId mixed = kNoScalar;

  // The printer binds these, for the stores. The first is by line and element: the output, or the gradient of the
  // pass's own operand. The stores that are not `per_column` are made once for each query.
  ScalarId output = kNoScalar;
  ScalarId peak = kNoScalar;   // Forward: a row's greatest slot. With a scale, times that and log2(e).
  ScalarId total = kNoScalar;  // Forward: a row's sum of exponentials, which any store may read.

  // What the backward passes have too, as in node::Attention. The weighted one has only `own_stores`.
  struct Backward {
    ScalarId output_gradient = kNoScalar;  // By query and element.
    ScalarId peak = kNoScalar;             // These three are by query.
    ScalarId log_total = kNoScalar;
    ScalarId delta = kNoScalar;
    // By query and key. The printer binds the first. Where `masked` is minus infinity, the slope counts as zero.
    ScalarId score_gradient = kNoScalar;
    ScalarId slope = kNoScalar;
    ScalarId masked_slope = kNoScalar;
    ScalarId value_gradient = kNoScalar;  // By key and element. The printer binds it.

    // Positions among the stores, each list of which may be empty.
    std::vector<int> own_stores;    // Of `output`.
    std::vector<int> value_stores;  // Of `value_gradient`.
    // The values of these two are F32 by query and key, and count only for scores that are not minus infinity.
    std::vector<int> row_stores;  // Of each query's sum.
    std::vector<int> sum_stores;  // With Update::Add, as node::AttentionResult describes it.
  };
  std::optional<Backward> backward;

  bool is_by_keys() const { return settings.pass == node::Attention::Pass::ByKeys; }
  bool is_weighted() const { return settings.pass == node::Attention::Pass::Weighted; }
  bool needs_score_gradients() const {
    return backward && !is_weighted() &&
           !(backward->own_stores.empty() && backward->row_stores.empty() && backward->sum_stores.empty());
  }
  bool has_sums() const { return backward && !backward->sum_stores.empty(); }
  bool has_dropout() const {
    return scalars[dropout].kind != ScalarKind::Literal || scalars[dropout].literal.real != 1;
  }
  DType dtype() const { return scalars[query].dtype; }
  // Of one key head: each query of each member.
  Index rows() const { return queries * group; }
  // The lines that a GPU's blocks share out, and those that go by each.
  Index held_lines() const { return is_by_keys() ? keys : rows(); }
  Index streamed_lines() const { return is_by_keys() ? queries : keys; }
  Index diagonals() const { return queries + keys - 1; }
  Index query_blocks() const { return ceil_div(queries, settings.block_queries); }
  Index key_blocks() const { return ceil_div(keys, settings.block_keys); }
  // Whether the Bool scalar is that literal.
  bool is_always(ScalarId condition, bool truth) const {
    return scalars[condition].kind == ScalarKind::Literal && (scalars[condition].literal.integer != 0) == truth;
  }
};

}  // namespace cupola
