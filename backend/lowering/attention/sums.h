#pragma once

#include "backend/lowering/attention/fixed_point.h"

namespace cupola::lowering {

// The gradient of a tensor that a bias or a score function reads: an F32 vector of zeros, to which each score adds its
// amount at its place. The values broadcast to the scores' sizes.
struct ScoreSum {
  Value amount;
  Value place;  // I64.
  Index size;
  Value factor;                  // Multiplies the amount, and stops even a NaN where it is zero. It may be missing.
  DType precision = DType::F32;  // Eager rounds each score's gradient to that.
};

// Finds such a sum in two steps. A backward pass collects the amounts, in a form that it can fill quickly and that has
// no number for each score unless the vector has. Other kernels then take those to their places.
// The steps are called in the order below. Those that are given a pass make no nodes but its results.
class Collector {
 public:
  Collector(const Site& s, const Shape& scores, int64_t width, const ScoreSum& sum);

  void join_pass_by_queries(Value pass);
  void choose_unit();
  void join_pass_by_keys(Value pass);
  // A second pass by queries, since the first has yet to find the unit.
  bool needs_further_pass() const { return form_ == Form::Places && is_fixed_; }
  void join_further_pass(Value pass);
  Value total() const;

 private:
  // What has one number in the collection.
  enum class Form : uint8_t { Queries, Keys, Diagonals, Pairs, Places };

  bool has_place_for_each_score() const { return form_ == Form::Pairs && sizes_ == scores_; }
  Form choose_form(int64_t width) const;
  void lay_out();
  void put_heads_outermost();
  Value sums_of(Value pass) const;
  Value row_sums_of(Value pass, Value amount) const;
  Value at_places(Value collected, Value places) const;

  const Site& s_;
  Shape scores_;
  ScoreSum sum_;      // It keeps a factor only if that is left for the second step.
  bool is_in_order_;  // The places count through the vector, apart from their repeats.
  Form form_;
  Shape sizes_;  // These two are as in node::AttentionResult.
  Value slot_;
  int64_t columns_ = 1;  // Form::Places takes the vector for a table of so many, and collects its transpose.
  bool is_fixed_ = false;
  Value magnitude_;
  std::optional<FixedPoint> fixed_;
  Value collected_;
};

}  // namespace cupola::lowering
