#pragma once

#include "kernels/writer.h"

namespace cupola {

// Collects a kernel's functions, each of which is a loop over blocks.
class Phases {
 public:
  explicit Phases(Writer& out) : out_(out) {}

  // Opens the loop, and returns its variable. A block handles up to `points` points.
  Index open(const Index& blocks, const Index& points);
  // For blocks that the caller knows to store to different places.
  Index open_apart(const Index& blocks, const Index& points);
  void close();
  const std::vector<std::pair<Phase, std::string>>& finished() const { return finished_; }

 private:
  Index open(const Index& blocks, const Index& points, bool is_serial);

  Writer& out_;
  Phase current_;
  std::vector<std::pair<Phase, std::string>> finished_;
};

}  // namespace cupola
