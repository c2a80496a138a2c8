#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cupola/options.h"

namespace cupola {

struct LoadOptions {
  // The CPU or a CUDA device. The default is the one that the model was saved from.
  std::optional<c10::Device> device;
  Options options;
  // Whether to run the compiled kernels in the file, which are machine code. Otherwise they are compiled again.
  bool trust_kernels = false;
};

class Model;

// Opens a file that Python's cupola.save wrote. Throws std::runtime_error, with the reason, if it cannot.
Model load(const std::filesystem::path& path, const LoadOptions& options = {});

// A loaded model, for inference. Copies share its weights and programs, and any number of threads may call it.
class Model {
 public:
  // Takes a value for each of argument_names(), and gives what the exported module returns: a tensor, or tuples, lists
  // and dictionaries of those. Throws std::invalid_argument, which names the argument, for one that does not fit.
  c10::IValue operator()(std::vector<c10::IValue> inputs) const;

  // Compiles and tunes all that a call with these inputs needs. It changes no input, buffer or random state.
  void warmup(std::vector<c10::IValue> inputs) const;

  c10::Device device() const;
  // The positional arguments of the export, and then its keyword arguments.
  const std::vector<std::string>& argument_names() const;

 private:
  class State;

  explicit Model(std::shared_ptr<State> state) : state_(std::move(state)) {}
  friend Model load(const std::filesystem::path& path, const LoadOptions& options);

  std::shared_ptr<State> state_;
};

}  // namespace cupola
