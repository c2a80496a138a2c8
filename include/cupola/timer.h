#pragma once

#include <ATen/core/ivalue.h>
#include <c10/core/Device.h>

#include <functional>
#include <vector>

namespace cupola {

using Work = std::function<void()>;

struct Timing {
  double warmup_ms = 25;
  double repeat_ms = 100;
  // Runs before each call, and is not timed.
  Work prepare;
  // Takes off what the clock reads for no work at all: on a GPU, a few microseconds between two events.
  bool subtract_overhead = false;
};

// Calls `work` for about `warmup_ms`, then for about `repeat_ms`, and gives the milliseconds that each of the later
// calls took; there is at least one. On CUDA these are times on the current stream, each from a cold L2 cache.
// Throws std::invalid_argument if the device's type has no timer.
std::vector<double> time_calls(const Work& work, c10::Device device, const Timing& timing = {});

// The current accelerator if there is one, else the CPU.
c10::Device default_timing_device();

// The device of the tensors in `arguments`, however they are nested. 0-d CPU tensors do not count beside others.
// Throws std::invalid_argument, naming the devices, unless there is exactly one.
c10::Device timing_device(c10::ArrayRef<c10::IValue> arguments);

// Calls `prepare` and then `work`, `count` times, and gives the milliseconds of each `work` once all have finished.
using Timer = std::function<std::vector<double>(const Work& work, const Work& prepare, c10::Device device, int count)>;

// Sets the timer for a type of device. An empty one restores the built-in timer, which the CPU and CUDA have.
void register_timer(c10::DeviceType type, Timer timer);

}  // namespace cupola
