#include "ir/deep_stack.h"

#include <pthread.h>

#include <cstdint>
#include <exception>
#include <system_error>

#include "ir/error.h"

namespace cupola {
namespace {

// About four times what the largest kernels take.
constexpr uintptr_t kEnoughBytes = 3 << 20;
constexpr size_t kOwnStackBytes = 16 << 20;

struct Stack {
  uintptr_t lowest = 0;
  size_t bytes = 0;
};

Stack stack_of_this_thread() {
  pthread_attr_t attributes;
  if (pthread_getattr_np(pthread_self(), &attributes) != 0) return {};
  void* lowest = nullptr;
  size_t bytes = 0;
  pthread_attr_getstack(&attributes, &lowest, &bytes);
  pthread_attr_destroy(&attributes);
  return {reinterpret_cast<uintptr_t>(lowest), bytes};
}

// A fiber's frames lie outside its thread's stack, and nothing tells how much room it has.
bool has_room() {
  thread_local const Stack stack = stack_of_this_thread();
  const uintptr_t left = reinterpret_cast<uintptr_t>(__builtin_frame_address(0)) - stack.lowest;
  return left >= kEnoughBytes && left <= stack.bytes;
}

struct Errand {
  const std::function<void()>& work;
  std::exception_ptr error;

  static void* run(void* context) {
    Errand& errand = *static_cast<Errand*>(context);
    try {
      errand.work();
    } catch (...) {
      errand.error = std::current_exception();
    }
    return nullptr;
  }
};

}  // namespace

void with_deep_stack(const std::function<void()>& work) {
  if (has_room()) return work();
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kOwnStackBytes);
  Errand errand{work};
  pthread_t thread = {};
  const int refusal = pthread_create(&thread, &attributes, Errand::run, &errand);
  pthread_attr_destroy(&attributes);
  if (refusal != 0) fail("cannot start a thread with a larger stack: {}", std::generic_category().message(refusal));
  pthread_join(thread, nullptr);
  if (errand.error) std::rethrow_exception(errand.error);
}

}  // namespace cupola
