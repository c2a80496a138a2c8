#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "backend/passes/toolkit/views.h"

namespace cupola::passes {

// One thing that happens to the scores, between the first product and the softmax.
struct ScoreStep {
  enum class Kind : uint8_t {
    Scale,      // Multiplies or divides, as the call's operator says, by a number or a tensor with no axes.
    ScaleRows,  // The same by a tensor that has one number for all keys, such as a temperature for each head.
    Gain,       // Multiplies by any other tensor.
    Tanh,       // Between two scales, it is a soft cap.
    Add,        // A tensor times `weight`: a bias, or a mask.
    Fill,       // Puts a number or a tensor where the tensor of bools at `condition` is `fills_at`.
  };

  Kind kind;
  const TraceCall* call;
  // A position among the call's arguments. A tensor there broadcasts to the call's result. That ends in the queries
  // and the keys, unless a mask is applied to another reshape of the scores.
  int operand;
  double weight = 1;
  int condition = -1;
  bool fills_at = true;
  bool is_reshaped = false;

  bool divides() const { return call->call.op.starts_with("aten::div"); }
  bool masks() const { return kind == Kind::Add || kind == Kind::Fill; }
  bool scales() const { return kind == Kind::Scale || kind == Kind::ScaleRows; }
};

// softmax(steps(query @ key.mT)) @ value, where nothing else reads the scores or the weights. Casts between floats may
// lie anywhere among the steps, and on either side of the softmax, which may follow the subtraction of each row's
// maximum. No call with effects lies between the products.
struct WrittenOutAttention {
  // Each is [batch, heads, length, width], from before the copy that a matmul makes to merge the first two axes.
  // find_repeated_heads() tells whether the key and the value are copies for another reason.
  View query;
  View key;
  View value;
  std::vector<ScoreStep> steps;  // In the order that they run.
  std::optional<Tensor> sinks;   // A further score in each row, which has no value.
  const TraceCall* normaliser;   // Takes each row's log-sum-exp, or is null. It is the scores' only other reader.
  double dropout = 0;
  Tensor result;  // [batch * heads, queries, width]
};

// The attention whose second product is this call, if there is one.
std::optional<WrittenOutAttention> find_written_out_attention(const Uses& uses, const TraceCall& last);

}  // namespace cupola::passes
