#pragma once

#include <vector>

#include "backend/lowering/variation.h"

// The work behind a mask or a bias that varies with both the query and the key. Storing any of it would take memory
// that grows with the square of the length. A `term` has the scores' sizes.
namespace cupola::lowering {

constexpr AxisSet kQueriesAndKeys = 0b1100;

// As much of it as a kernel's slot can hold, from the term backwards.
std::vector<Value> work_for_each_score(Value term);
// Unless it is too much for a slot, and then the scheduler chooses what to store.
void never_store_work_for(Value term, AxisSet sides = kQueriesAndKeys);
// Whether the graph's own kernels make the term, and do more than change the dtype or the axes of a tensor.
bool is_computed_for_each_score(Value term);

}  // namespace cupola::lowering
