#pragma once

#include <optional>
#include <vector>

#include "backend/passes/toolkit/tensor.h"

namespace cupola::passes {

// Whether the inputs alone decide it.
bool is_known_at_entry(const Trace& trace, const Index& size);

// Who makes and who reads each tensor of a trace. Each front end writes views in its own way, so these look through
// them: a view counts as its base, the tensor that owns its memory.
class Uses {
 public:
  explicit Uses(const Trace& trace);

  const Trace& trace() const { return trace_; }
  Tensor tensor(int id) const { return {id, &trace_.values.at(id)}; }
  // Empty unless there is such an argument or result, and it is a strided tensor.
  std::optional<Tensor> argument(const TraceCall& call, int position) const;
  std::optional<Tensor> result(const TraceCall& call, int position = 0) const;
  // In the order of references_in().
  std::vector<Tensor> operands(const TraceCall& call) const;

  Tensor base(Tensor x) const { return tensor(bases_.at(x.id)); }
  // The call that makes the base. Null for an input or a constant.
  const TraceCall* producer(Tensor x) const { return producers_[base(x).id]; }
  // In order, the calls that take the base or any view of it, once for each such argument. Views are not among them.
  const std::vector<const TraceCall*>& readers(Tensor x) const { return readers_[base(x).id]; }
  bool is_output(Tensor x) const { return is_output_[base(x).id]; }
  // Whether it is no output, and only one argument of this call reads it.
  bool is_read_only_by(Tensor x, const TraceCall& call) const;
  // Whether nothing uses the call's results after the first.
  bool has_one_live_result(const TraceCall& call) const;

  // Whether any call after `first` and before `last` has effects. If so, what `first` reads may differ at `last`.
  bool has_effects_between(const TraceCall& first, const TraceCall& last) const;
  int position(const TraceCall& call) const { return static_cast<int>(&call - trace_.calls.data()); }

 private:
  std::optional<Tensor> if_strided(int id) const;

  const Trace& trace_;
  std::vector<int> bases_;
  std::vector<const TraceCall*> producers_;
  std::vector<std::vector<const TraceCall*>> readers_;
  std::vector<bool> is_output_;
  std::vector<int> effects_before_;  // For each position, a count.
};

}  // namespace cupola::passes
