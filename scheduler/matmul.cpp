#include "scheduler/matmul.h"

#include <algorithm>
#include <map>
#include <set>

namespace cupola {
namespace {

constexpr int kLongestReach = 1024;

// How far an address stays the same along a variable, in powers of two, and by how much it then moves.
struct Reach {
  int length = 1;
  int64_t step = 0;
};

// With all other variables at zero.
int64_t address_at(const Index& address, int variable, int64_t value, Sizes sizes) {
  return evaluate(address, sizes,
                  [&](const Atom& atom) { return atom.role == Role::Loop && atom.id == variable ? value : 0; });
}

Reach reach_along(int variable, const Index& address, Sizes sizes) {
  const auto at = [&](int64_t value) { return address_at(address, variable, value, sizes); };
  Reach reach;
  while (reach.length < kLongestReach && at(reach.length) == at(0)) reach.length *= 2;
  reach.step = at(reach.length) - at(0);
  return reach;
}

}  // namespace

MatmulParts parts_of_matmul(const Kernel& kernel) {
  const auto sum = std::ranges::find(kernel.scalars, ScalarKind::Reduce, &Scalar::kind);
  const std::vector<ScalarId>& factors = kernel.scalars[sum->operands[0]].operands;
  const auto narrow = [&](ScalarId id) {
    const Scalar& factor = kernel.scalars[id];
    const bool widens = factor.kind == ScalarKind::Map && factor.op == Op::Cast;
    return widens && is_half(kernel.scalars[factor.operands[0]].dtype) ? factor.operands[0] : id;
  };
  return {narrow(factors[0]), narrow(factors[1]), static_cast<ScalarId>(sum - kernel.scalars.begin())};
}

Kernel for_token(Kernel kernel, const Index& batch, const Index& token) {
  const MatmulAxes& axes = kernel.matmul;
  kernel.rows = axes.features;
  const Index row = axes.tokens_innermost ? (batch * axes.features + kernel.row()) * axes.tokens + token
                                          : (batch * axes.tokens + token) * axes.features + kernel.row();
  return at_row(std::move(kernel), row);
}

Packing packing_of(const Kernel& kernel, Sizes sizes) {
  const Kernel one = for_token(kernel, 0, 0);
  const std::vector<bool> in_weight = reachable_from(one, {parts_of_matmul(one).weight});
  std::optional<Packing> largest;
  std::vector<Index> addresses;
  for (size_t id = 0; id < one.scalars.size(); ++id) {
    const Scalar& load = one.scalars[id];
    if (!in_weight[id] || load.kind != ScalarKind::Load) continue;
    const Reach columns = reach_along(kColumn, load.index, sizes);
    const Reach features = reach_along(kRow, load.index, sizes);
    const Packing packing{features.step == 1 && columns.step != 1, columns.length, features.length,
                          size_of(load.dtype)};
    const bool spans_both = columns.step != 0 && features.step != 0;
    if (!spans_both || (largest && packing.bytes_per_weight() < largest->bytes_per_weight())) continue;
    if (!largest || packing.bytes_per_weight() > largest->bytes_per_weight()) addresses.clear();
    if (std::ranges::count(addresses, load.index) == 0) addresses.push_back(load.index);
    largest = packing;
    largest->addresses = static_cast<int>(addresses.size());
  }
  return largest.value_or(Packing());
}

bool repeats_in_sections(const Kernel& kernel, int sections, Sizes sizes) {
  const Kernel one = for_token(kernel, 0, 0);
  const std::vector<bool> in_weight = reachable_from(one, {parts_of_matmul(one).weight});
  const int64_t length = kernel.columns.evaluate(sizes) / sections;
  // For a buffer and an address in it, the sections that read `length` neighbours from there on.
  std::map<std::pair<int, int64_t>, std::set<int>> readers;
  for (size_t id = 0; id < one.scalars.size(); ++id) {
    const Scalar& load = one.scalars[id];
    if (!in_weight[id] || load.kind != ScalarKind::Load || !uses(load.index, Role::Loop, kRow)) continue;
    for (int section = 0; section < sections; ++section) {
      const auto at = [&](int64_t column) { return address_at(load.index, kColumn, section * length + column, sizes); };
      if (at(length - 1) - at(0) == length - 1) readers[{load.buffer, at(0)}].insert(section);
    }
  }
  return std::ranges::any_of(readers, [&](const auto& entry) { return std::ssize(entry.second) == sections; });
}

}  // namespace cupola
