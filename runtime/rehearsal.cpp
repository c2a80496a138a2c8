#include "runtime/rehearsal.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>

#include <algorithm>

#include "scheduler/schedule.h"

namespace cupola {
namespace {

bool loads(const Kernel& kernel, int buffer) {
  return std::ranges::any_of(
      kernel.scalars, [&](const Scalar& scalar) { return scalar.kind == ScalarKind::Load && scalar.buffer == buffer; });
}

}  // namespace

Rehearsal::Rehearsal(const Kernel& kernel, const Slots& slots, std::span<const void* const> buffers)
    : buffers_(buffers.begin(), buffers.end()) {
  for (int i = 0; i < std::ssize(buffers); ++i) {
    if (!kernel.buffers[i].written) continue;
    const at::Tensor& tensor = slots[kernel.buffers[i].slot].toTensor();
    const auto extent = static_cast<int64_t>(at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), 1));
    const auto misalignment = static_cast<int64_t>(reinterpret_cast<uintptr_t>(buffers[i]) % kAlignment);
    const int64_t skipped = misalignment / tensor.element_size();
    const at::Tensor& scratch =
        scratch_.emplace_back(at::empty({skipped + extent}, tensor.options()).narrow(0, skipped, extent));
    buffers_[i] = scratch.mutable_data_ptr();
    if (loads(kernel, i)) copies_.push_back({scratch, tensor.as_strided({extent}, {1})});
  }
}

void Rehearsal::reset() const {
  for (const Copy& copy : copies_) copy.scratch.copy_(copy.original);
}

}  // namespace cupola
