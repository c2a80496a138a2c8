#pragma once

#include <functional>

namespace cupola {

// The passes recurse as deep as a kernel is large, which is bounded but needs more than some threads have. If the
// caller is one of those, `work` runs on another thread while it waits, so it must use no thread-local state.
void with_deep_stack(const std::function<void()>& work);

}  // namespace cupola
