// The maximum is subtracted before anything is scaled, so the largest logit gives exactly 1 however large it is.

#include "backend/lowering/assumptions.h"
#include "backend/lowering/reduction.h"
#include "backend/lowering/table.h"

namespace cupola::lowering {
namespace {

// A longer row is read for each pass, so it computes its exponentials twice in order to save one.
constexpr int kMostHeldWeights = 1 << 17;

Value softmax(const Site& s) {
  const Reduction row = Reduction::of(s, 0, 1);
  const Value x = s.operand(0);
  const Value weight = fast_exp(x - row.fold(Fold::Max, x));
  const bool one_pass = row.sums_exponentials_in_one_pass(s, x) && !is_at_most(s, row.extent(), kMostHeldWeights);
  return weight * (1 / (one_pass ? row.fold(Fold::ExpSum, x) : row.sum(weight)));
}

// A row that is wholly masked out gives zeros instead of NaN.
Value safe_softmax(const Site& s) {
  const Reduction row = Reduction::of(s, 0, 1);
  const Value x = s.operand(0);
  const Value peak = row.fold(Fold::Max, x);
  const Value visible = not_equal(peak, -kInfinity);
  const Value weight = fast_exp(x - zero_unless(visible, peak));
  return weight * zero_unless(visible, 1 / row.sum(weight));
}

Value log_softmax(const Site& s) {
  const Reduction row = Reduction::of(s, 0, 1);
  const Value x = s.operand(0);
  const Value shifted = x - row.fold(Fold::Max, x);
  const bool one_pass = row.sums_exponentials_in_one_pass(s, x);
  return shifted - log(one_pass ? row.fold(Fold::ExpSum, x) : row.sum(fast_exp(shifted)));
}

Value softmax_backward(const Site& s) {
  const Value gradient = s.wide(0);
  const Value y = s.wide(1);
  return y * (gradient - Reduction::of(s, 1, 2).sum(gradient * y));
}

Value log_softmax_backward(const Site& s) {
  const Value gradient = s.wide(0);
  return fma(fast_exp(s.wide(1)), -Reduction::of(s, 1, 2).sum(gradient), gradient);
}

}  // namespace

void add_softmax(Table& table) {
  table.add("_softmax", softmax);
  table.add("_safe_softmax", safe_softmax);
  table.add("_log_softmax", log_softmax);
  table.add("_softmax_backward_data", softmax_backward);
  table.add("_log_softmax_backward_data", log_softmax_backward);
}

}  // namespace cupola::lowering
