#pragma once

#include <c10/core/Device.h>

#include <optional>
#include <span>
#include <string>

#include "include/cupola/options.h"
#include "include/cupola/timer.h"
#include "runtime/counters.h"
#include "scheduler/policy.h"

// Finding the fastest of several ways to do one thing, and remembering it.
namespace cupola {

TuningPolicy policy_of(const Options& options);

// Sizes of one class share a winner, so that dynamic shapes do not cause a contest on every call.
int size_class(int64_t size);

// The winner of an earlier contest among `count` contenders, in this process or another.
std::optional<size_t> recall_winner(const std::string& key, size_t count);

struct Contest {
  std::string key;  // The hardware, the contenders and the class of the sizes.
  c10::Device device;
  std::vector<Work> contenders;
  Work prepare;
  double milliseconds_each = 0;
  Counter counter;  // Counts each contender that is timed.
};

// Times the contenders and records the winner. A later one has to be clearly faster than the first.
size_t hold(const Contest& contest);

}  // namespace cupola
