// Which blocks of a backward pass may run at once, since they add to different places.
#include <algorithm>

#include "scheduler/cpu/schedule.h"

namespace cupola::cpu {
namespace {

constexpr int kMostClasses = 16;

// Whether the address tells the variable's remainder by `classes`.
bool separates(const Index& address, const Index& variable, int64_t classes) {
  const auto at = [&](int value) {
    return substitute(address, [&](const Atom& atom) {
      const bool is_it = atom.is_variable(variable.atom()->role) && atom.id == variable.atom()->id;
      return is_it ? std::optional<Index>(value) : std::nullopt;
    });
  };
  const int64_t stride = (at(1) - at(0)).constant().value_or(0);
  if (stride <= 0) return false;
  const Index others = address - stride * (variable % classes);
  Index within = others.offset();
  for (const Term& term : others.terms()) {
    if (term.coefficient % (stride * classes) != 0) within = within + Index::of(term);
  }
  return within.range().low >= 0 && within.range().high < stride;
}

int classes_of(const AttentionKernel& kernel, Role role, int id, const Index& extent, Sizes sizes) {
  const int64_t count = extent.evaluate(sizes);
  const auto at_sizes = [&](const Atom& atom) {
    return atom.uniform ? std::optional<Index>(Index::of(std::make_shared<const Atom>(atom)).evaluate(sizes))
                        : std::nullopt;
  };
  const auto serves = [&](int64_t classes) {
    return std::ranges::all_of(kernel.backward->sum_stores, [&](int number) {
      const Store& store = kernel.stores[number];
      const Index address = substitute(store.address, at_sizes) + kernel.buffers[store.buffer].offset;
      return separates(address, Index::variable(role, id, count), classes);
    });
  };
  if (count <= 1 || serves(count)) return BlockedAttention::kEach;
  int classes = kMostClasses;
  while (classes > 1 && !serves(classes)) classes /= 2;
  return classes;
}

}  // namespace

std::array<int, 3> classes_of_blocks(const AttentionKernel& kernel, Sizes sizes) {
  constexpr int kEach = BlockedAttention::kEach;
  if (!kernel.has_sums()) return {kEach, kEach, kEach};
  const bool owns_keys = kernel.is_by_keys() && classes_of(kernel, Role::Loop, kColumn, kernel.keys, sizes) == kEach;
  return {classes_of(kernel, Role::Outer, static_cast<int>(Outer::Batch), kernel.batches, sizes),
          classes_of(kernel, Role::Outer, static_cast<int>(Outer::KeyHead), kernel.key_heads, sizes),
          owns_keys ? kEach : 1};
}

}  // namespace cupola::cpu
