// The operators cupola::seed and cupola::uniform of ir/trace/builtins.h, for calls that no kernel takes.
#include <ATen/core/Tensor.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros_like.h>
#include <c10/util/accumulate.h>
#include <torch/library.h>

namespace cupola {
namespace {

at::Tensor new_seed(at::Device device) {
  return at::randint(0, std::numeric_limits<int64_t>::max(), {1}, at::device(device).dtype(at::kLong));
}

at::Tensor low_word(const at::Tensor& x) { return x.bitwise_and(int64_t{0xffffffff}); }
at::Tensor high_word(const at::Tensor& x) { return low_word(x.bitwise_right_shift(32)); }

// The numbers of random_one() in kernels/scalars.h, since the other pass may draw them in a kernel.
at::Tensor uniform(const at::Tensor& seed, int64_t draw, at::IntArrayRef sizes) {
  const int64_t count = c10::multiply_integers(sizes);
  const at::Tensor counter = at::arange((count + 3) / 4, seed.options());
  at::Tensor a = low_word(counter);
  at::Tensor b = high_word(counter);
  at::Tensor c = at::full_like(counter, draw);
  at::Tensor d = at::zeros_like(counter);
  for (int64_t round = 0; round < 10; ++round) {
    const at::Tensor first = a.mul(int64_t{0xD2511F53});
    const at::Tensor second = c.mul(int64_t{0xCD9E8D57});
    a = high_word(second).bitwise_xor(b).bitwise_xor(low_word(low_word(seed).add(round * 0x9E3779B9)));
    c = high_word(first).bitwise_xor(d).bitwise_xor(low_word(high_word(seed).add(round * 0xBB67AE85)));
    b = low_word(second);
    d = low_word(first);
  }
  const at::Tensor words = at::stack({a, b, c, d}, 1).flatten().narrow(0, 0, count);
  return words.bitwise_right_shift(8).to(at::kFloat).mul(0x1p-24).view(sizes);
}

}  // namespace

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
TORCH_LIBRARY_FRAGMENT(cupola, library) {
  library.def("seed(Device device) -> Tensor", {at::Tag::nondeterministic_seeded});
  library.impl("seed", torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, new_seed));
  library.def("uniform(Tensor seed, int draw, SymInt[] sizes) -> Tensor");
  library.impl("uniform", torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, uniform));
}

}  // namespace cupola
