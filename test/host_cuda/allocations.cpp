#include "test/host_cuda/allocations.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>

namespace cupola::host_cuda {
namespace {

constexpr size_t kMargin = 4096;

class WatchedAllocator final : public c10::Allocator {
 public:
  // Never destroyed, since tensors may outlive static objects.
  static WatchedAllocator& instance() {
    static auto* const allocator = new WatchedAllocator;
    return *allocator;
  }

  void watch(bool on) { is_watching_ = on; }

  c10::DataPtr allocate(size_t bytes) override {
    if (!is_watching_) return c10::GetDefaultCPUAllocator()->allocate(bytes);
    if (bytes == 0) return {nullptr, nullptr, release, c10::kCPU};
    char* const data = static_cast<char*>(c10::alloc_cpu(bytes + 2 * kMargin)) + kMargin;
    std::memset(data - kMargin, kPoison, bytes + 2 * kMargin);
    const std::lock_guard lock(mutex_);
    sizes_[reinterpret_cast<uintptr_t>(data)] = bytes;
    return {data, data, release, c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

  std::optional<Extent> near(uintptr_t address) {
    const std::lock_guard lock(mutex_);
    auto after = sizes_.upper_bound(address + kMargin);
    if (after == sizes_.begin()) return std::nullopt;
    const auto [begin, bytes] = *--after;
    return address < begin + bytes + kMargin ? std::optional(Extent{begin, bytes}) : std::nullopt;
  }

 private:
  static void release(void* data) {
    if (data == nullptr) return;
    const std::lock_guard lock(instance().mutex_);
    if (instance().sizes_.erase(reinterpret_cast<uintptr_t>(data)) > 0) {
      c10::free_cpu(static_cast<char*>(data) - kMargin);
    } else {
      c10::GetDefaultCPUAllocator()->raw_deallocate(data);
    }
  }

  std::atomic<bool> is_watching_ = false;
  std::mutex mutex_;
  std::map<uintptr_t, size_t> sizes_;
};

}  // namespace

// It stays installed, since oneDNN frees its tensors through whichever allocator is current by then.
void watch_allocations(bool on) {
  WatchedAllocator::instance().watch(on);
  c10::SetCPUAllocator(&WatchedAllocator::instance());
}

std::optional<Extent> allocation_near(uintptr_t address) { return WatchedAllocator::instance().near(address); }

}  // namespace cupola::host_cuda
