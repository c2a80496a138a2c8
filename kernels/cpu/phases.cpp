#include "kernels/cpu/phases.h"

#include <algorithm>

namespace cupola {
namespace {

// Waking a thread takes a few microseconds: about as long as this many operations on single elements, in vectors.
constexpr int64_t kWorkForThread = 1 << 17;

int64_t cost_of_point(const KernelBody& kernel) {
  int64_t cost = 2 * std::ssize(kernel.stores);
  for (const Scalar& scalar : kernel.scalars) {
    if (scalar.kind == ScalarKind::Map) cost += cost_of(scalar.op);
    if (scalar.kind == ScalarKind::Load || scalar.kind == ScalarKind::Reduce) cost += 2;
    if (scalar.kind == ScalarKind::Sum) cost += 5;  // Widening, a product and a sum.
    if (scalar.kind == ScalarKind::Random || scalar.kind == ScalarKind::Scan) cost += 32;
    if (scalar.kind == ScalarKind::Sort) cost += scalar.number > 0 ? 16 : 64;
  }
  return std::max<int64_t>(cost, 1);
}

bool stores_collide(const KernelBody& kernel) {
  return std::ranges::any_of(kernel.stores, [](const Store& store) { return store.update != Update::Distinct; });
}

}  // namespace

Index Phases::open(const Index& blocks, const Index& points) {
  return open(blocks, points, stores_collide(out_.kernel()));
}

Index Phases::open_apart(const Index& blocks, const Index& points) { return open(blocks, points, false); }

Index Phases::open(const Index& blocks, const Index& points, bool is_serial) {
  const KernelBody& kernel = out_.kernel();
  current_.function = fmt::format("{}_phase{}", kernel.name, finished_.size());
  current_.grain = kWorkForThread / cost_of_point(kernel) / max(points, 1) + 1;
  if (is_serial) {
    current_.blocks = min(blocks, 1);
    out_.open("for (idx block = 0; block < {}; ++block)", out_.text(blocks));
  } else {
    current_.blocks = blocks;
    out_.open("for (idx block = begin; block < end; ++block)");
  }
  return blocks == 1 ? 0 : out_.variable("block", max(blocks, 1));
}

void Phases::close() {
  out_.close();
  finished_.emplace_back(current_, out_.take_lines());
}

}  // namespace cupola
