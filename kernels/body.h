#pragma once

#include <optional>
#include <string>
#include <unordered_map>

#include "kernels/writer.h"

namespace cupola {

// Which points of the iteration space one piece of straight-line code computes.
struct Points {
  enum class Along : uint8_t { Rows, Columns };

  Index row;  // The first point.
  Index column;
  Along along = Along::Rows;
  int lanes = 1;  // That many neighbours, at once.
  // C++ for how many lanes exist, from 1 to `lanes`. Empty if all do.
  std::string count;
  Index spacing = 1;  // From one lane to the next.
  // CUDA: how many threads of a warp have neighbouring vectors of one row, and C++ for whether all of those are full.
  int threads = 1;
  std::string all_full;
  std::string run;  // CUDA: the AtomicRun that takes the vector atomics, if there is one.
};

// Prints a kernel's scalars and stores at some points, for any device. Every value is a Vec<T, lanes>, or a Vec<T, 1>
// if it is the same in all lanes. The text calls only the functions that kernels/README.md lists.
class Body {
 public:
  struct Variable {
    std::string name;
    int lanes = 1;
  };

  // What `outer` has printed or bound is not printed again, so it must be in scope.
  Body(Writer& writer, Points points, const Body* outer = nullptr);

  // Prints the scalar and all it needs, once. Reductions and scans must have been bound.
  Variable value(ScalarId id);
  // Prints them all. On a GPU no load moves above a check, so the indices are all loaded before the first is checked.
  void values(const std::vector<ScalarId>& ids);
  // value(), as an expression with all the lanes.
  std::string vector(ScalarId id);
  // How many lanes value() would give it, without printing anything.
  int lanes_of(ScalarId id) const;
  void bind(ScalarId id, Variable variable);
  // Computes all the values before the first store, since a store may overwrite what another one reads.
  void store(const std::vector<int>& stores);
  // The index at these points, and the variable that LANES() declares.
  Index at_points(const Index& index) const;
  const Index& lane() const { return lane_; }
  bool varies(const Index& index) const;
  const Points& points() const { return points_; }

  // The column of each lane, as a Vec<i64, lanes>.
  std::string columns();
  // C++ for a pointer to what the load reads in the first lane.
  std::string pointer_to(ScalarId load);
  // C++ for the element that the store writes, in the lane that LANES() declares.
  std::string address_of(const Store& store);
  // The bytes that are known to divide the element's address.
  int alignment(int buffer, const Index& address) const;

 private:
  // A CPU's lanes share one register, so taking them one by one is slow. A GPU has a register for each.
  bool lanes_share_register() const { return !out_.target().is_cuda; }
  const Variable* find(ScalarId id) const;
  std::vector<ScalarId> checks_needed_by(std::vector<ScalarId> pending) const;
  Index resolve(const Index& index);
  Index condition_at_points(const Index& index) const;
  Index without_seams(const Index& address, std::vector<std::string>& conditions);
  std::optional<std::string> whole_load(const Scalar& load, const Index& address, int lanes);
  std::string in_lane(ScalarId id);
  std::string active(ScalarId guard, int lanes);

  Variable print(ScalarId id);
  Variable declare(ScalarId id, int lanes, const std::string& expression);
  Variable print_index(ScalarId id);
  Variable print_load(ScalarId id);
  void print_lanes(const Scalar& load, const std::string& name, const Index& address);
  Variable print_random(ScalarId id);
  std::optional<Variable> print_ramp_comparison(ScalarId id);
  Variable print_map(ScalarId id);
  Variable print_require(ScalarId id);
  void print_store(const Store& store);
  void print_whole_store(const Store& store, const Index& first);
  void print_atomics(const Store& store, const Index& address);
  void print_store_lanes(const Store& store, const Index& address);

  Writer& out_;
  const KernelBody& kernel_;
  Points points_;
  const Body* outer_;
  Index lane_;
  std::unordered_map<ScalarId, Variable> variables_;
  std::unordered_map<ScalarId, Index> indirect_;
  std::vector<int> lane_variables_;  // The writer's variables that differ among the lanes.
  mutable std::unordered_map<ScalarId, int> lanes_;
};

// "Vec<f32, 8>".
std::string vector_type(DType dtype, int lanes);
// "Sum<f32, 8>", for a reduction or a scan.
std::string accumulator_type(const KernelBody& kernel, ScalarId fold, int lanes);

}  // namespace cupola
