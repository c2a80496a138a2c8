#include "scheduler/cuda/register_budget.h"

#include <algorithm>

#include "scheduler/target.h"

namespace cupola {
namespace {

struct Life {
  int born = -1;  // The pass that computes the scalar.
  int last_used = -1;
  bool early = false;
};

// LiveValues the narrow form halves the registers, and indices come from nothing.
bool is_better_recomputed(const LoopKernel& kernel, const Scalar& scalar) {
  if (scalar.kind == ScalarKind::IndexValue || scalar.kind == ScalarKind::Nonnegative) return true;
  return scalar.kind == ScalarKind::Map && scalar.op == Op::Cast &&
         size_of(kernel.scalars[scalar.operands[0]].dtype) < size_of(scalar.dtype);
}

// A value that all rows share stays in the cache, so its latency is short.
bool comes_from_far(const LoopKernel& kernel, const Scalar& scalar) {
  if (scalar.kind != ScalarKind::Load) return false;
  return kernel.rows == 1 || uses(scalar.index, Role::Loop, kRow) || !inputs_of(scalar).empty();
}

// Such as a weight for each channel of an image: one register serves a whole vector.
bool is_same_in_vector(const LoopKernel& kernel, const Scalar& scalar) {
  if (kernel.kind != LoopKind::Row || !is_direct_load(scalar)) return false;
  constexpr int kLane = kColumn + 1;
  const Index column = kRowVector * Index::variable(Role::Loop, kColumn, ceil_div(kernel.columns, kRowVector)) +
                       Index::variable(Role::Loop, kLane, kRowVector);
  const Index address = substitute(scalar.index, [&](const Atom& atom) {
    return atom.is_variable(Role::Loop) && atom.id == kColumn ? std::optional(column) : std::nullopt;
  });
  return !uses(address, Role::Loop, kLane);
}

std::vector<Life> lives_in(const LoopKernel& kernel, const Stages& stages) {
  std::vector<Life> lives(kernel.scalars.size());
  for (int pass = 0; pass < static_cast<int>(stages.passes.size()); ++pass) {
    std::vector<bool> needed(kernel.scalars.size());
    for (const ScalarId id : work_of(kernel, stages.passes[pass])) needed[id] = true;
    for (auto id = static_cast<ScalarId>(needed.size()) - 1; id >= 0; --id) {
      if (!needed[id] || !stages.per_column[id]) continue;
      const Scalar& scalar = kernel.scalars[id];
      if (scalar.kind == ScalarKind::Sort) continue;  // Its own pass leaves it in registers.
      Life& life = lives[id];
      if (!is_better_recomputed(kernel, scalar)) {
        life.last_used = pass;
        if (life.born >= 0) continue;
        life.born = pass;
        life.early = comes_from_far(kernel, scalar);
      }
      for (const ScalarId input : inputs_of(scalar)) needed[input] = true;
    }
  }
  return lives;
}

}  // namespace

std::vector<LiveValues> live_values_of(const LoopKernel& kernel, const Stages& stages) {
  std::vector<LiveValues> live(stages.passes.size());
  const std::vector<Life> lives = lives_in(kernel, stages);
  for (ScalarId id = 0; id < static_cast<ScalarId>(lives.size()); ++id) {
    const Life& life = lives[id];
    if (life.early) {
      live[life.born].early.push_back(id);
    } else if (life.last_used > life.born) {
      live[life.born].kept.push_back(id);
    }
  }
  return live;
}

std::vector<ScalarId> shared_loads(const LoopKernel& kernel, const Stages& stages) {
  std::vector<ScalarId> loads;
  for (ScalarId id = 0; id < std::ssize(kernel.scalars); ++id) {
    const Scalar& load = kernel.scalars[id];
    if (is_direct_load(load) && stages.per_column[id] && !uses(load.index, Role::Loop, kRow)) loads.push_back(id);
  }
  return loads;
}

std::vector<ScalarId> loads_for_whole_vectors(const LoopKernel& kernel, const Stages& stages) {
  std::vector<ScalarId> loads;
  for (ScalarId id = 0; id < std::ssize(kernel.scalars); ++id) {
    if (stages.per_column[id] && is_same_in_vector(kernel, kernel.scalars[id])) loads.push_back(id);
  }
  return loads;
}

int bytes_held(const LoopKernel& kernel, const Stages& stages) {
  const std::vector<Life> lives = lives_in(kernel, stages);
  int most = 0;
  for (int pass = 0; pass < static_cast<int>(stages.passes.size()); ++pass) {
    int bytes = 0;
    for (size_t id = 0; id < lives.size(); ++id) {
      const Life& life = lives[id];
      const bool waiting = life.born == pass ? life.early : life.born < pass && pass <= life.last_used;
      const DType dtype = kernel.scalars[id].dtype;
      // Only narrow floats share a register.
      if (waiting && !is_same_in_vector(kernel, kernel.scalars[id]))
        bytes += is_float(dtype) ? size_of(dtype) : std::max(size_of(dtype), 4);
    }
    most = std::max(most, bytes);
  }
  return most;
}

int bytes_streamed(const LoopKernel& kernel) {
  int bytes = 0;
  for (const Scalar& scalar : kernel.scalars) {
    if (comes_from_far(kernel, scalar) && !is_same_in_vector(kernel, scalar)) bytes += size_of(scalar.dtype);
  }
  return bytes;
}

int accumulator_bytes(const KernelBody& kernel, ScalarId fold) {
  const Scalar& scalar = kernel.scalars[fold];
  if (scalar.fold == Fold::ArgMax || scalar.fold == Fold::ArgMin) return 16;
  return size_of(scalar.dtype) * (scalar.fold == Fold::Deviation ? 3 : scalar.fold == Fold::ExpSum ? 2 : 1);
}

}  // namespace cupola
