#pragma once

#include "backend/lowering/site.h"

namespace cupola::lowering {

// The axes of a reduction, and the order of summation that the traced operand's layout gives it.
// Results keep the reduced axes, with size 1.
class Reduction {
 public:
  Reduction(const Type& operand, const Axes& axes, Sizes hints);
  // Of argument `operand`, along the dimension or list of them in argument `dims`; along all if that names none.
  static Reduction of(const Site& site, int operand, int dims);

  bool along_rows() const { return along_rows_; }
  // The number of elements in each result.
  Index extent() const;
  // The same in like's dtype.
  Value count(Value like) const;

  Value fold(Fold fold, Value x) const;
  Value sum(Value x) const { return fold(Fold::Sum, x); }
  Value mean(Value x) const { return sum(x) / count(x); }
  // Whether Fold::ExpSum can save a pass. The CPU has the row in its cache, and more exponentials would cost more.
  bool sums_exponentials_in_one_pass(const Site& site, Value x) const {
    return !axes_.empty() && x.dtype() == DType::F32 && site.runs_gpu_kernels();
  }

 private:
  Shape sizes_;
  Axes axes_;  // From the outermost to the innermost.
  bool is_mask_work_ = false;
  bool along_rows_ = true;
};

// The axes from `first` up to `end`.
Axes axes_between(int first, int end);

}  // namespace cupola::lowering
