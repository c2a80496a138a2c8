#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "ir/error.h"
#include "kernels/source.h"
#include "scheduler/addressing.h"

namespace cupola {

// The text of a kernel's functions as it grows, with the parameters and variables that it uses.
class Writer {
 public:
  // `kernel` must outlive the writer.
  Writer(const KernelBody& kernel, const Addressing& addressing, const Target& target);

  const KernelBody& kernel() const { return kernel_; }
  const Addressing& addressing() const { return addressing_; }
  const Target& target() const { return target_; }
  // The expression with the addressing's multiples showing.
  Index with_multiples(const Index& index) const { return addressing_.with_multiples(index); }

  template <class... Args>
  void line(fmt::format_string<Args...> format, Args&&... args) {
    append(fmt::format(format, std::forward<Args>(args)...));
  }
  // Prints "head {" and indents until close().
  template <class... Args>
  void open(fmt::format_string<Args...> format, Args&&... args) {
    const std::string head = fmt::format(format, std::forward<Args>(args)...);
    append(head.empty() ? "{" : head + " {");
    ++depth_;
  }
  void close(std::string_view after = "");
  // Prints "} else {".
  void otherwise();
  // The lines since the last call, indented as a function's body.
  std::string take_lines();

  // A name that nothing else has.
  std::string fresh(std::string_view stem);
  // An index variable that prints as `name`, which the caller declares. Its type is `idx`.
  Index variable(std::string name, const Index& extent);
  // Prints "const idx name = value;" and returns the variable.
  Index define(std::string_view name, const Index& extent, std::string_view value);
  // C++ for the expression. Symbols become parameters.
  std::string text(const Index& index);

  // These return the parameter's name, and add it if it is new.
  std::string pointer(int buffer);
  std::string value(int buffer, const Index& address);
  std::string number(int64_t value);  // For a constant in which a model's layers would otherwise differ.
  std::string workspace();
  std::string overlap();

  // CUDA: raising a fault is a call, and in a kernel with any call the assembler makes each wgmma wait for the last.
  // After this a failed check only notes its fault and gives zero, and a further launch raises it.
  void defer_faults() { defers_faults_ = true; }
  bool defers_faults() const { return defers_faults_ || held_faults_.has_value(); }
  // CUDA: no load moves above a statement that raises or notes a fault. Between these two, a failed check only sets a
  // register and gives zero, so the loads of an unrolled loop can all be under way at once.
  void hold_faults();
  void release_faults();
  // Prints the statement that raises the fault, or notes it, if `fails`.
  void fail_if(std::string_view fails, Fault fault);
  // Prints the body of that launch, if any fault can have been noted.
  bool raise_noted_faults();

  const std::vector<Parameter>& parameters() const { return parameters_; }
  std::string name_of(const Parameter& parameter) const;
  // "const f32* __restrict__", "i64" or "u64".
  std::string type_of(const Parameter& parameter) const;

 private:
  void append(std::string_view text);
  std::string parameter(const Parameter& parameter);
  std::string text(const Atom& atom);
  std::string quotient_or_remainder(const Atom& atom);

  const KernelBody& kernel_;
  Addressing addressing_;
  Target target_;
  std::string lines_;
  int depth_ = 1;
  int names_ = 0;
  std::vector<std::string> variables_;
  std::vector<Parameter> parameters_;
  bool defers_faults_ = false;
  std::set<Fault> noted_faults_;
  std::optional<std::set<Fault>> held_faults_;
};

class LoopWriter : public Writer {
 public:
  LoopWriter(const LoopKernel& kernel, const Addressing& addressing, const Target& target)
      : Writer(kernel, addressing, target), loop_(kernel) {}

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): it is the same kernel, with its whole type.
  const LoopKernel& kernel() const { return loop_; }
  Index rows() const { return with_multiples(loop_.rows); }
  Index columns() const { return with_multiples(loop_.columns); }

 private:
  const LoopKernel& loop_;
};

}  // namespace cupola
