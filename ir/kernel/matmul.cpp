#include "ir/kernel/matmul.h"

namespace cupola {

std::vector<ScalarId> MatmulKernel::products_read_by(const std::vector<int>& positions) const {
  std::vector<ScalarId> roots;
  for (const int store : positions) std::ranges::copy(inputs_of(stores[store]), std::back_inserter(roots));
  const std::vector<bool> needed = reachable_from(*this, std::move(roots));
  std::vector<ScalarId> reads;
  for (ScalarId id = 0; id < std::ssize(scalars); ++id) {
    if (needed[id] && scalars[id].kind == ScalarKind::Product) reads.push_back(id);
  }
  return reads;
}

std::vector<bool> varies_with_token(const MatmulKernel& kernel) {
  std::vector<bool> varies(kernel.scalars.size());
  for (size_t id = 0; id < varies.size(); ++id) {
    const Scalar& scalar = kernel.scalars[id];
    // A check holds only where there is a token, and a tile after the last group has no batch.
    varies[id] = scalar.kind == ScalarKind::Product || scalar.kind == ScalarKind::Require ||
                 uses(scalar.index, Role::Outer, static_cast<int>(Outer::Token)) ||
                 (kernel.groups && uses(scalar.index, Role::Outer, static_cast<int>(Outer::Batch))) ||
                 std::ranges::any_of(inputs_of(scalar), [&](ScalarId input) -> bool { return varies[input]; });
  }
  return varies;
}

}  // namespace cupola
