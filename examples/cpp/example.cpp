// Compiles a function and a module, loads a saved model, and times each.
#include <ATen/ops/gelu.h>
#include <ATen/ops/randn.h>
#include <cupola/compile.h>
#include <cupola/model.h>
#include <cupola/timer.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

#include <algorithm>
#include <iostream>

namespace {

at::Tensor gated(const at::Tensor& x, const at::Tensor& gate) { return x * gate.sigmoid() + 1; }

struct Block : torch::nn::Module {
  torch::nn::Linear linear = register_module("linear", torch::nn::Linear(256, 256));
  torch::nn::LayerNorm norm = register_module("norm", torch::nn::LayerNorm(std::vector<int64_t>{256}));

  at::Tensor forward(const at::Tensor& x) { return norm(x + at::gelu(linear(x))); }
};

void report(const std::string& name, c10::Device device, const cupola::Work& work) {
  std::cout << name << ": " << std::ranges::min(cupola::time_calls(work, device)) << " ms\n";
}

void expect_close(const at::Tensor& result, const at::Tensor& expected) {
  if (!result.allclose(expected, 1e-4, 1e-4)) throw std::runtime_error("a result differs from eager's");
}

}  // namespace

int main(int count, char** words) try {
  if (count != 2) throw std::runtime_error("usage: example MODEL.cupola");
  const c10::NoGradGuard no_grad;
  const c10::Device device = cupola::default_timing_device();
  const at::Tensor x = at::randn({512, 256}, device);

  const auto fused = cupola::compile(gated);
  expect_close(fused(x, -x), gated(x, -x));
  report("function, eager", device, [&] { gated(x, x); });
  report("function, compiled", device, [&] { fused(x, x); });

  const auto block = std::make_shared<Block>();
  block->to(device);
  block->eval();
  const auto compiled = cupola::compile(block);
  expect_close(compiled(x), block->forward(x));
  report("module, eager", device, [&] { block->forward(x); });
  report("module, compiled", device, [&] { compiled(x); });

  const cupola::Model model = cupola::load(words[1], {.device = device});
  model.warmup({x});
  std::cout << "saved model on ones: " << model({x.new_ones({3, 256})}).toTensor()[0][0].item<float>() << '\n';
  report("saved model", device, [&] { model({x}); });
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
