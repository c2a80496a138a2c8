#pragma once

#include "kernels/cuda/loops/families.h"
#include "scheduler/cuda/staged_rows.h"

namespace cupola::cuda {

// Prints the way of a PersistentRows' spans through shared memory, once `row` and `player` are declared.
class StagedRows {
 public:
  StagedRows(LoopWriter& out, const PersistentRows& schedule, const Index& row);

  void copy_in();
  void bind_loads(Body& body) const;
  // Prints those of the stores that are staged, and gives the others.
  std::vector<int> store(Body& body, std::vector<int> stores) const;
  void copy_out();

 private:
  // Declares `name` for the thread's row in shared memory, and `name`_rows for the span in the tensor.
  void declare(const std::string& name, int buffer, const Index& address);
  int turns(int buffer) const;
  void meet();

  LoopWriter& out_;
  const PersistentRows& schedule_;
  Spans spans_;
  Index first_row_;
};

}  // namespace cupola::cuda
