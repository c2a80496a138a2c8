#pragma once

#include <csetjmp>
#include <functional>

namespace cupola::host_cuda {

// A stack of its own that takes turns with its caller. Switching makes no system call.
class Fiber {
 public:
  Fiber();
  ~Fiber();
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  // The next resume() calls `work`. Whatever ran before is abandoned, so it must have no destructors pending.
  void start(const std::function<void()>* work);
  // Runs until the work yields or ends.
  void resume();
  // Called by the work.
  void yield();
  bool finished() const { return work_ == nullptr; }

 private:
  static void enter();

  void* stack_;
  const std::function<void()>* work_ = nullptr;
  bool fresh_ = true;
  std::jmp_buf base_{};
  std::jmp_buf paused_{};
  std::jmp_buf caller_{};
};

}  // namespace cupola::host_cuda
