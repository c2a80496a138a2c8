#pragma once

#include <unordered_map>

#include "ir/kernel/loop.h"

namespace cupola {

// Adds scalars to a kernel, each only once, and simplifies them in ways that change no bit.
class KernelBuilder {
 public:
  static constexpr int kDeepestIndex = 10;

  explicit KernelBuilder(Place place) : kernel_{.place = place} {}

  KernelBody& kernel() { return kernel_; }
  const Scalar& operator[](ScalarId id) const { return kernel_.scalars[id]; }

  int buffer(const Buffer& buffer);
  ScalarId add(Scalar scalar);
  void add(Store store);

  ScalarId literal(DType dtype, Literal value);
  ScalarId map(Op op, DType dtype, std::vector<ScalarId> operands);
  ScalarId nonnegative(const Index& index);
  // The conjunction of two guards, either of which may be kNoScalar.
  ScalarId both(ScalarId a, ScalarId b);
  // The scalar's value, if it is made of indices by a few sums that cannot wrap.
  std::optional<Index> as_index(ScalarId id, int depth = kDeepestIndex) const;
  // A comparison's, if the ranges of such values settle it.
  std::optional<bool> by_indices(ScalarId condition, int depth = kDeepestIndex) const;
  bool is_always(ScalarId condition, bool value) const;

 private:
  ScalarId simplified(const Scalar& scalar);
  ScalarId simplified_map(const Scalar& scalar);
  ScalarId narrow_form(ScalarId id, DType narrow);
  ScalarId packed(ScalarId wide, DType narrow);

  KernelBody kernel_;
  std::unordered_multimap<uint64_t, ScalarId> interned_;
};

// Copies a kernel's scalars and stores into a builder, at other points of its iteration space.
class Transplant {
 public:
  // `point` gives the source's row and column in terms of the builder's. Those that it lacks stay the same.
  Transplant(const KernelBody& source, KernelBuilder& builder, std::vector<Index> point = {});

  // These rename what the argument refers to, which must have been placed.
  Scalar renamed(Scalar scalar);
  Store renamed(Store store);
  void place(ScalarId id, ScalarId copy) { copies_[id] = copy; }
  ScalarId copy_of(ScalarId id) const { return copies_[id]; }

 private:
  Index renamed(const Index& index) const;
  ScalarId renamed_guard(ScalarId guard) const { return guard == kNoScalar ? guard : copies_[guard]; }

  const KernelBody& source_;
  KernelBuilder& builder_;
  std::vector<Index> point_;
  std::vector<ScalarId> copies_;
};

// The kernel with only the scalars and buffers that its stores need.
LoopKernel pruned(const LoopKernel& kernel);

}  // namespace cupola
