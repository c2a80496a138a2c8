// The fortified longjmp refuses to change stacks.
#undef _FORTIFY_SOURCE

#include "test/host_cuda/fiber.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <new>

namespace cupola::host_cuda {
namespace {

// Only the pages that are touched cost anything.
constexpr size_t kStackBytes = 1 << 18;
constexpr size_t kGuardBytes = 1 << 14;

thread_local Fiber* entering = nullptr;

}  // namespace

Fiber::Fiber()
    : stack_(mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) {
  if (stack_ == MAP_FAILED) throw std::bad_alloc();
  mprotect(stack_, kGuardBytes, PROT_NONE);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = stack_, .ss_size = kStackBytes};
  makecontext(&context, enter, 0);
  entering = this;
  if (_setjmp(caller_) == 0) setcontext(&context);
}

Fiber::~Fiber() { munmap(stack_, kStackBytes); }

void Fiber::enter() {
  Fiber* volatile self = entering;
  if (_setjmp(self->base_) != 0) {
    (*self->work_)();
    self->work_ = nullptr;
  }
  _longjmp(self->caller_, 1);
}

void Fiber::start(const std::function<void()>* work) {
  work_ = work;
  fresh_ = true;
}

void Fiber::resume() {
  if (_setjmp(caller_) != 0) return;
  if (!fresh_) _longjmp(paused_, 1);
  fresh_ = false;
  _longjmp(base_, 1);
}

void Fiber::yield() {
  if (_setjmp(paused_) == 0) _longjmp(caller_, 1);
}

}  // namespace cupola::host_cuda
