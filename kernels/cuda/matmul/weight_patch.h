#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "kernels/cuda/matmul/bit_fields.h"
#include "kernels/cuda/matmul/families.h"

namespace cupola::cuda {

// A thread's run of a matmul's weight, for some neighbouring features. Its loads are merged into a few wide ones,
// which are fetched ahead and held packed: in the thread's share of a ring in shared memory, or else in registers. The
// weights are then computed from them two at a time.
class WeightPatch {
 public:
  // The patch has `features` rows from `feature` on, and a run of columns from `column` on.
  WeightPatch(Writer& out, const StreamingMatmul& schedule, ScalarId weight, Index feature, int features, Index column);

  // Declares the registers of a turn, which is an array of patches with these `extents`, such as "[2][4]".
  void declare(const std::string& extents);
  // Makes the turn that was fetched the current one.
  void advance();
  // These work on the patch with that subscript.
  void fetch(const std::string& subscript);
  // Sets weights[piece][first + feature], which are vectors of eight. `slots` is as below.
  void compute(const std::string& subscript, const std::string& slots, const std::string& first);

  // The patch's places in the ring are so many, from the C++ pointer `slots` on.
  int slots_in_ring() const { return slots_; }
  // Unless the C++ `for_real` holds, it only asks the cache.
  void fetch_to_ring(const std::string& slots, const std::string& for_real);
  // What the ring does not take, such as scales, if the C++ `condition` holds.
  void fetch_rest_to_cache(const std::string& condition);

 private:
  // One access of neighbouring elements.
  struct Piece {
    int buffer = 0;
    ScalarId guard = kNoScalar;
    int guard_column = 0;  // Where in the run the guard is asked.
    Index address;
    int length = 1;

    int slot = -1;  // In the ring.

    bool operator==(const Piece&) const = default;
  };
  struct Location {
    int piece = -1;  // None where the load's guard is known to be false.
    int lane = 0;
  };
  struct Point {
    std::vector<Index> indices;
    PointFacts facts;
    std::map<ScalarId, Location> loads;
  };
  // Two neighbouring points, and what prints them.
  struct Pair {
    Body& body;
    const Point& low;
    const Point& high;
    const std::string& subscript;
  };

  // A field, and C++ for the word that it lies in.
  struct Source {
    BitField field;
    std::string word;
  };

  Point point_at(int feature, int column) const;
  // These work on one section's share of the run, which starts at its column `first`.
  std::vector<Point*> points_of_share(int first);
  std::optional<ScalarId> guard_of_share(ScalarId load, int first);
  void merge_accesses(ScalarId load, ScalarId guard, int first);

  std::string packed(int piece, const std::string& subscript) const;
  std::string loaded(const Point& point, ScalarId load, const std::string& subscript) const;
  std::map<ScalarId, Body::Variable> print_shared_by_run(int feature, const std::string& subscript) const;
  std::optional<Source> source_of(const Pair& pair, const Point& point, ScalarId id) const;
  std::optional<std::string> as_field(const Pair& pair, ScalarId id, int64_t addend = 0,
                                      ScalarId zero = kNoScalar) const;
  std::optional<std::string> as_halves(const Pair& pair, ScalarId id) const;
  void bind_lookups(const Pair& pair) const;
  void bind_conversions(const Pair& pair) const;

  Writer& out_;
  const KernelBody& kernel_;
  ScalarId weight_;
  Index feature_;
  int features_;
  Index column_;
  std::string tag_;  // Keeps its names apart from those of other patches.
  int threads_;
  int slots_ = 0;
  int run_;
  int share_;
  std::vector<bool> in_weight_;
  std::vector<Interval> ranges_;
  std::vector<Point> points_;  // By feature, then column.
  std::vector<Piece> pieces_;
  std::map<ScalarId, const Atom*> tables_;  // The loads from small tables, each with the index that it takes.
};

}  // namespace cupola::cuda
