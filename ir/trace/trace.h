#pragma once

#include <string>
#include <vector>

#include "ir/shape.h"
#include "ir/trace/argument.h"

namespace cupola {

struct TraceValue {
  Type type;
  Index storage_offset;
  std::vector<Binding> bindings;  // Symbols that are first known from this value.
};

struct TraceCall {
  Call call;
  // Every result, with tuples and lists flattened in order. -1 stands for None or an undefined tensor.
  std::vector<int> results;
  // It runs even if nothing reads its results: an assertion, a write, a collective.
  bool has_effects = false;
  bool in_quant_region = false;  // It is from the body of an InvokeQuant.
  // The position, in the front end's trace, of the call that it stems from. The passes set this, and it is not saved.
  int origin = -1;
};

// What every front end produces: functional ATen calls, and each result's dtype and layout as eager gives them.
// Inputs are updated by aten::copy_ calls near the end, or by library calls that write to an argument. Integer
// arithmetic on sizes is folded into Index.
struct Trace {
  std::vector<TraceValue> values;
  std::vector<int> inputs;
  std::vector<int> constants;  // The tensors themselves travel beside the Trace, in this order.
  std::vector<TraceCall> calls;
  std::vector<Argument> outputs;
  // A typical value of each symbol. Hints steer choices that change speed, never results.
  std::vector<int64_t> hints;
  std::string name;  // Of a subgraph. It differs from those of the others that the same trace runs.
  // How many of the last outputs a backward graph keeps. They must not change when the caller updates an input.
  int saved_for_backward = 0;
  // Each random call takes a seed of its own, and so draws the same numbers whichever trace it stands in.
  bool seeds_each_call = false;
};

}  // namespace cupola
