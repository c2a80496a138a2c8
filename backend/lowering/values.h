#pragma once

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "backend/lowering/dependents.h"
#include "ir/graph/builder.h"
#include "ir/trace/trace.h"

namespace cupola::lowering {

// The calls that python/cupola/_compile/draws.py can rewrite are counted apart from the others, so that it can give
// each the draw that it would have had.
struct Seed {
  Value tensor;  // I64, of size 1.
  int rewritable_draws = 0;
  int other_draws = 0;
};

// What stands in the graph for each value of the trace. Kernels read a value's computation, so that it can fuse;
// calls and outputs get a tensor, which is made when first asked for.
class ValueMap {
 public:
  ValueMap(const Trace& trace, Builder& builder);

  Builder& builder() const { return builder_; }
  const TraceValue& traced(int id) const { return trace_.values.at(id); }

  Value read(int id);
  Value tensor(int id);
  // `argument`, referring to the nodes of tensors instead of the trace's values.
  Argument with_tensors(Argument argument);
  // Of the random numbers on a device, until the seeds are forgotten.
  Seed& seed(Place place);
  void forget_seeds() { seeds_.clear(); }
  // A contiguous copy, which all who ask for that value share.
  Value stored(Value x);
  // The library's stable sort of a list, and the positions that it took, shared likewise.
  std::pair<Value, Value> sorted(Value list);

  void set_in_memory(int id, Value memory);
  // `make_tensor` replaces the usual way to a tensor, which is to store the value with its traced strides.
  void set_computed(int id, Value value, std::function<Value()> make_tensor = {});
  // `id` shares the memory of `viewed`, as their traced layouts say.
  void set_view(int id, int viewed);
  // A call is about to write to `tensor`. Values in its memory are read from there afterwards, and values that were
  // computed from it are stored first, since a kernel that runs later could not compute them again.
  void before_overwriting(NodeId tensor);

  // The same for a call that may change any memory.
  void store_all();
  // Whether the value is an input or a view of one.
  bool is_in_input(int id) const;
  // Whether the layout of `id` reaches only the memory that `viewed` is a view of, judged at the hints.
  bool lies_within_base(int id, int viewed) const;
  bool has_one_reader(int id) const { return readers_.at(id) == 1; }
  bool is_read(int id) const { return readers_.at(id) > 0; }
  // As backend/lowering/attention/mask_work.h has it.
  bool is_mask_work(int id) const { return id >= 0 && mask_work_.at(id); }
  // A negated view keeps its sign outside its memory, where kernels do not see it.
  void mark_negated(int id) { entries_.at(id).negated = true; }
  bool is_negated(int id) const { return entries_.at(id).negated; }
  void mark_uninitialized(int id) { entries_.at(id).uninitialized = true; }
  // Whether its contents mean nothing, and its one reader may have its memory.
  bool is_blank(int id) const { return entries_.at(id).uninitialized && has_one_reader(id); }

 private:
  struct Entry {
    int base = -1;           // The value that owns the memory. It may be this one.
    bool in_memory = false;  // It was never computed by a kernel.
    bool negated = false;
    bool uninitialized = false;
    Value value;
    Value tensor;
    std::function<Value()> make_tensor;
    std::vector<int> views;
  };

  Entry& entry(int id);
  void store(int id);
  // A view of a computed value as a reindexing of it, if addresses can be turned back into coordinates.
  std::optional<Value> reindexed(int id, int base);

  const Trace& trace_;
  Builder& builder_;
  std::vector<Entry> entries_;
  std::vector<int> readers_;
  std::vector<bool> mask_work_;
  std::vector<int> computed_;  // Since the last store_all().
  std::vector<Seed> seeds_;
  std::map<NodeId, Value> copies_;
  std::map<NodeId, std::pair<Value, Value>> sorts_;
  Dependents dependents_;
};

// Whether a layout reaches only addresses in [0, count), judged at `hints`.
bool stays_within(const Shape& sizes, const Shape& strides, const Index& offset, const Index& count, Sizes hints);

}  // namespace cupola::lowering
