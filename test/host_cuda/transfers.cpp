#include "test/host_cuda/transfers.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "test/host_cuda/allocations.h"

namespace cupola::host_cuda {

Transfer::Transfer(void* place, std::vector<uint8_t> contents) : to(place), bytes(std::move(contents)) {
  std::memset(to, kPoison, bytes.size());
}

void Transfer::land() const { std::memcpy(to, bytes.data(), bytes.size()); }

const char* flaw_of(const TensorMap& map) {
  const TensorMapOf<int64_t>& layout = *map.layout;
  const auto is_stride = [&](int64_t stride) { return stride > 0 && stride * layout.element_bytes % 16 == 0; };
  if (reinterpret_cast<uintptr_t>(map.first) % 16 != 0) return "a tensor map of a misaligned tensor";
  if (!std::ranges::all_of(layout.strides, is_stride))
    return "a tensor map with a stride that is no multiple of 16 bytes";
  if (std::ranges::min(layout.extents) < 1) return "a tensor map of an empty tensor";
  if (layout.box[0] * layout.element_bytes != 128 || layout.box[1] > 256)
    return "a tensor map with a box of the wrong size";
  int64_t span = layout.extents[0];
  for (size_t axis = 1; axis < layout.extents.size(); ++axis)
    span += (layout.extents[axis] - 1) * layout.strides[axis - 1];
  const auto first = reinterpret_cast<uintptr_t>(map.first);
  const std::optional<Extent> tensor = allocation_near(first);
  return tensor && !tensor->holds(first, span * layout.element_bytes) ? "a tensor map that reaches outside its tensor"
                                                                      : nullptr;
}

std::vector<uint8_t> box_at(const TensorMap& map, const int* coordinates) {
  const TensorMapOf<int64_t>& layout = *map.layout;
  std::vector<uint8_t> box(size_t{128} * layout.box[1] * layout.box[2]);
  const auto is_inside = [&](int axis, int64_t at) { return at >= 0 && at < layout.extents[axis]; };
  int64_t plane = 0;
  for (int axis = 3; axis < std::ssize(layout.extents); ++axis) {
    if (!is_inside(axis, coordinates[axis])) return box;
    plane += coordinates[axis] * layout.strides[axis - 1];
  }
  for (int row = 0; row < layout.box[1] * layout.box[2]; ++row) {
    for (int column = 0; column < layout.box[0]; ++column) {
      const int64_t x = coordinates[0] + column;
      const int64_t y = coordinates[1] + row % layout.box[1];
      const int64_t z = coordinates[2] + row / layout.box[1];
      if (!is_inside(0, x) || !is_inside(1, y) || !is_inside(2, z)) continue;
      const int64_t element = x + y * layout.strides[0] + z * layout.strides[1] + plane;
      std::memcpy(&box[swizzled(128 * row + column * layout.element_bytes)],
                  static_cast<const uint8_t*>(map.first) + element * layout.element_bytes, layout.element_bytes);
    }
  }
  return box;
}

bool MemoryBarrier::arrive(int64_t expected_bytes) {
  if (pending_ == 0) return false;
  bytes_ += expected_bytes;
  --pending_;
  end_phase_if_due();
  return true;
}

bool MemoryBarrier::has_passed(unsigned parity) {
  if (phase_ % 2 != parity) return true;
  for (const Transfer& box : std::exchange(boxes_, {})) {
    box.land();
    bytes_ -= std::ssize(box.bytes);
    end_phase_if_due();
  }
  for (const std::vector<Transfer>& copies : std::exchange(copies_, {})) {
    std::ranges::for_each(copies, &Transfer::land);
    arrive(0);
  }
  return phase_ % 2 != parity;
}

void MemoryBarrier::end_phase_if_due() {
  if (pending_ > 0 || bytes_ != 0) return;
  pending_ = arrivals_;
  ++phase_;
}

}  // namespace cupola::host_cuda
