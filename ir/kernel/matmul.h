#pragma once

#include "ir/kernel/body.h"

namespace cupola {

// A matmul kernel's Role::Loop variables.
constexpr int kFeature = kRow;
constexpr int kDepth = kColumn;

// One sum of an activation times a weight. Its slots are scalars of the kernel's body.
struct Product {
  Index depth;
  ScalarId activation = kNoScalar;  // The same for all features. It may need reductions over the depth, as a norm does.
  ScalarId weight = kNoScalar;      // The same for all tokens.
  ScalarId sum = kNoScalar;
  ScalarId result = kNoScalar;  // The sum, scaled and rounded. The epilogue reads it as a ScalarKind::Product.
  bool sums_roughly = false;    // As in node::Matmul.
};

// Products of one width, and the epilogue that reads them. Siblings that share only their launch are several sections.
struct Section {
  static constexpr int kLargestGroup = 128;

  Index features;
  std::vector<int> products;  // Positions in MatmulKernel::products.
  std::vector<int> stores;    // Positions in KernelBody::stores.
  // The epilogue may read a product at another feature of the same aligned group of this many, as a rotation does.
  int group = 1;

  Index feature() const { return Index::variable(Role::Loop, kFeature, features); }
};

// Runs of tokens that each have a weight of their own, for which Outer::Batch counts the runs.
struct TokenGroups {
  Index count;
  ScalarId end = kNoScalar;
};

// Products of the same tokens, with all that is computed on their way in and out.
struct MatmulKernel : KernelBody {
  Index batches = 1;
  Index tokens = 1;
  TokenCount tokens_are = TokenCount::Many;
  bool batch_invariant = false;   // As in node::Matmul.
  bool has_library_form = false;  // The library can do its products, if the rest is not worth fusing.
  std::optional<TokenGroups> groups;
  std::vector<Product> products;
  std::vector<Section> sections;
  // Stores of what the activation is computed from, for each token or each token and depth. One block does them.
  std::vector<int> prologue_stores;

  Index batch() const { return outer_variable(Outer::Batch, batches); }
  Index token() const { return outer_variable(Outer::Token, tokens); }
  // The reads of products that these stores need.
  std::vector<ScalarId> products_read_by(const std::vector<int>& positions) const;
};

// Marks the scalars of the epilogue that have to be computed for each token.
std::vector<bool> varies_with_token(const MatmulKernel& kernel);

}  // namespace cupola
