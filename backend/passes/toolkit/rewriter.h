#pragma once

#include <deque>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "backend/passes/toolkit/views.h"

namespace cupola::passes {

class Rewriter;

// Shows `rule` each call in turn. What the rule emits goes before that call. A call stays until nothing uses its
// results, so a rule only has to emit the new way to a value, and replace() the old one.
using Rule = std::function<void(Rewriter&, const TraceCall&)>;
Trace rewrite(Trace trace, const Rule& rule);

// As a Uses, it describes the trace as it was before the rewrite, and knows no tensor that was emitted.
class Rewriter : public Uses {
 public:
  Sizes hints() const { return trace().hints; }

  // Adds a call of a dispatcher operator, and gives its first result. Arguments that are left out take their defaults.
  // Where a kernel computes the result, its strides are the caller's to choose.
  Tensor emit(std::string op, std::vector<Argument> arguments, Type result);
  // The same for an operator with several results.
  std::vector<Tensor> emit_all(std::string op, std::vector<Argument> arguments, const std::vector<Type>& results);
  // The same where some results are undefined.
  std::vector<std::optional<Tensor>> emit_some(std::string op, std::vector<Argument> arguments,
                                               const std::vector<std::optional<Type>>& results);
  // The result has the arguments' sizes, broadcast, and the order of axes of the first that has those sizes.
  Tensor pointwise(std::string op, std::vector<Argument> arguments, DType dtype);
  Tensor view(const View& view, const Index& skipped = 0);
  Tensor slice(Tensor x, int axis, const Index& start, const Index& count);
  Tensor empty(const Type& type);
  Tensor copy(Tensor x, const Shape& strides);
  Tensor cast(Tensor x, DType dtype);
  // A view if there is one, or else a view of a contiguous copy.
  Tensor reshape(Tensor x, const Shape& sizes);
  // Adds a call that writes to a tensor that was emitted.
  void write(std::string op, std::vector<Argument> arguments);

  // All that used `old` uses `by` instead, which has the same dtype and sizes. If its layout differs, it is copied.
  void replace(Tensor old, Tensor by);
  // Drops the current call, though it has effects.
  void erase();
  // Emitted calls take their origin and their quantised region from the current call, or after this from that one.
  void attribute_to(const TraceCall& call) { model_ = &call; }

 private:
  friend Trace rewrite(Trace trace, const Rule& rule);
  using Uses::Uses;

  Tensor add_call(std::string op, std::vector<Argument> arguments, TraceValue result);
  Tensor old_or_new(int id) const;
  // Leaves this unusable, since `trace` is the one that it describes.
  void apply_to(Trace& trace);

  int current_ = 0;
  const TraceCall* model_ = nullptr;
  std::deque<TraceValue> values_;
  std::vector<std::pair<int, TraceCall>> emitted_;  // Each with the position that it goes before.
  std::vector<int> erased_;
  std::map<int, int> replacements_;
};

}  // namespace cupola::passes
