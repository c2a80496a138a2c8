// The operator cupola::strip of ir/trace/builtins.h, for a call that no kernel takes.
#include <ATen/core/Tensor.h>
#include <ATen/ops/arange.h>
#include <torch/library.h>

namespace cupola {
namespace {

at::Tensor strip_of(const at::Tensor& x, int64_t axis, const at::Tensor& first, int64_t length,
                    std::optional<int64_t> /*key_axis*/) {
  return x.index_select(axis, at::arange(length, first.options()).add(first.clamp(0, x.size(axis) - length)));
}

}  // namespace

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
TORCH_LIBRARY_FRAGMENT(cupola, library) {
  library.def("strip(Tensor x, int axis, Tensor first, SymInt length, int? key_axis) -> Tensor");
  library.impl("strip", torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, strip_of));
}

}  // namespace cupola
