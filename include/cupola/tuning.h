#pragma once

#include <ATen/core/ivalue.h>

#include <functional>
#include <map>
#include <string>
#include <vector>

namespace cupola {

// One way to compute a custom operator.
struct Candidate {
  // Winners are stored under the candidates' names, so change the name when the speed may have changed.
  std::string name;
  // Takes the arguments in the schema's order, and gives the results.
  std::function<std::vector<c10::IValue>(std::vector<c10::IValue> arguments)> run;
};

// Makes one tensor argument for timing. It is given every argument by name, with a stand-in for each tensor: the same
// sizes, dtype and device, but none of the contents.
using InputGenerator = std::function<at::Tensor(const std::map<std::string, c10::IValue>& arguments)>;

// In programs compiled from now on, the fastest candidate runs in place of `op`, which is such as "library::name" or
// "library::name.overload". In deterministic mode the first does, and with no candidates `op` itself.
// Candidates are timed on the first call's arguments, except those that have a generator under their name.
// Throws std::invalid_argument unless `op` is a functional custom operator and each generator names a tensor argument.
void register_tuning(const std::string& op, std::vector<Candidate> candidates,
                     std::map<std::string, InputGenerator> input_generators = {});

}  // namespace cupola
