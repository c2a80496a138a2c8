// Runs a module that cupola.lower_torchscript made. It names nothing of Cupola's: linking the library is enough.
#include <ATen/ops/ones.h>
#include <torch/csrc/jit/serialization/import.h>

#include <iostream>

int main(int count, char** words) try {
  if (count != 2) throw std::runtime_error("usage: run_torchscript MODULE.pt");
  torch::jit::Module module = torch::jit::load(words[1]);
  std::cout << "TorchScript on ones: " << module.forward({at::ones({3, 256})}).toTensor()[0][0].item<float>() << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
