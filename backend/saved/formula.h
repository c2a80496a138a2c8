#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "backend/saved/json.h"

namespace cupola::saved {

using Number = std::variant<bool, int64_t, double>;

// Python's arithmetic on a few arguments, for the numbers that an exported program computes on the host.
class Formula {
 public:
  // Throws Error for an unknown operation, or an argument beyond `argument_count`.
  Formula(const Json& json, size_t argument_count);

  // Throws Error where Python would raise, or would need an integer of more than 64 bits.
  Number evaluate(std::span<const Number> arguments) const;
  // The argument's position, if the formula is nothing else.
  std::optional<int> argument() const { return argument_; }

  struct Operation;

 private:
  Number constant_;
  std::optional<int> argument_;
  const Operation* operation_ = nullptr;
  std::vector<Formula> operands_;
};

bool is_true(Number number);
// A float is written as a string, which keeps infinities and NaN.
double read_float(const Json& text);

}  // namespace cupola::saved
