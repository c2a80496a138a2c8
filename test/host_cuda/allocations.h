#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

namespace cupola::host_cuda {

// Fresh memory is filled with this. As floats it is NaN, so a value that was never written spoils the result.
constexpr uint8_t kPoison = 0xff;

struct Extent {
  uintptr_t begin = 0;
  size_t bytes = 0;

  bool holds(uintptr_t address, size_t size) const { return address >= begin && address + size <= begin + bytes; }
};

// While it is on, torch's CPU tensors are recorded, poisoned, and kept apart by margins.
void watch_allocations(bool on);

// The recorded allocation that the address lies in, or in whose margins it lies.
std::optional<Extent> allocation_near(uintptr_t address);

}  // namespace cupola::host_cuda
