#pragma once

#include <functional>
#include <map>

#include "kernels/cuda/function.h"
#include "scheduler/cuda/schedule.h"

namespace cupola::cuda {

Printed print(LoopWriter& out, const Pointwise& schedule);
Printed print(LoopWriter& out, const MultiTensor& schedule);
Printed print(LoopWriter& out, const ScatteredRows& schedule);
Printed print(LoopWriter& out, const Tiled& schedule);
Printed print(LoopWriter& out, const Stencil& schedule);
Printed print(LoopWriter& out, const PersistentRows& schedule);
Printed print(LoopWriter& out, const RowsWithTotals& schedule);
Printed print(LoopWriter& out, const LoopedRows& schedule);
Printed print(LoopWriter& out, const SplitRows& schedule);
Printed print(LoopWriter& out, const Columns& schedule);
Printed print(LoopWriter& out, const Scan& schedule);
Printed print(LoopWriter& out, const Segments& schedule);

// What the families share.

// The points of vector `at` of a row, which the caller has declared, and of which `lanes` threads have one each.
Points vector_of_row(LoopWriter& out, const Index& row, const Index& columns, int lanes);

// Declares `row` and `player` for a block whose threads take `lanes` at a time to a row, and ends the threads
// that are left over. A row of more lanes than threads takes several blocks.
struct RowPlace {
  Index row;
  Index player;
  Index blocks;
};
RowPlace place_in_row(LoopWriter& out, int lanes, int threads);

// Asks the cache for `count` columns, from this point on, of each tensor that the kernel streams in.
void prefetch_columns(LoopWriter& out, const Index& row, const Index& column, const Index& count);

// Values that a thread keeps in arrays with an entry for each step.
class Held {
 public:
  Held(int steps, int lanes) : steps_(steps), lanes_(lanes) {}

  // Only needed where they must outlive the scope of the sweep that fills them.
  void declare(Writer& out, const std::vector<ScalarId>& keep);
  // Calls `each_step`, which prints a loop over `step` around what it is given. There `work` runs with the values
  // held so far bound, and `keep` is added to them.
  using EachStep = std::function<void(const std::function<void(Body&)>&)>;
  void sweep(Writer& out, const EachStep& each_step, const std::vector<ScalarId>& keep,
             const std::function<void(Body&)>& work = {});
  // Takes an array that the caller has declared and filled.
  void adopt(ScalarId id, const std::string& array) { arrays_[id] = {array + "[step]", lanes_}; }
  // For a loop that loads one turn ahead. Gives a copy of what is held, which the next sweep here computes anew.
  Held hand_over(Writer& out);

 private:
  int steps_;
  int lanes_;
  std::map<ScalarId, Body::Variable> declared_;
  std::map<ScalarId, Body::Variable> arrays_;
};

}  // namespace cupola::cuda
