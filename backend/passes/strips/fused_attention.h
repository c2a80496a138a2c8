#pragma once

#include "backend/passes/strips/queries.h"
#include "backend/passes/strips/signature.h"
#include "backend/passes/toolkit/rewriter.h"

// A fused attention stores no scores, but a product that makes its bias is as large, as with Transformer-XL's relative
// positions. The two then run for some of the sequences or heads at a time.
namespace cupola::passes {

// Of Cupola's operator in either pass, or of the library's forward pass. Empty unless the call is one, and has a mask.
std::optional<Tensor> mask_of_attention(const Uses& uses, const TraceCall& call);
// The batch, the heads, the queries and the keys.
Shape scores_of_attention(const Uses& uses, const TraceCall& call);
Signature signature_of_attention(const Uses& uses, const TraceCall& call);
// Whether such strips can drop the weights that the whole call would. The other pass may be cut in another way.
bool keeps_its_draws(const Uses& uses, const TraceCall& call, const Queries& queries, const QueryAxis& at);

// Where a call's result has the strips, if it is the gradient of a bias, laid out flat. `at` is the call's own axis.
std::optional<QueryAxis> axis_of_bias_gradient(const Uses& uses, const TraceCall& call, int result,
                                               const QueryAxis& at);

// A range of the sequences or the heads.
struct MatrixRange {
  QueryAxis at;
  const Queries& queries;
  Tensor first;  // An I64 with no axes.
  Index length;
};

// Rewrites those arguments of such a call that count through all its scores: the seed, and the places of gradients.
void count_from_strip(Rewriter& r, const TraceCall& call, const MatrixRange& strip, std::vector<Argument>& arguments);

}  // namespace cupola::passes
