#pragma once

#include <functional>

#include "kernels/cuda/matmul/families.h"

namespace cupola::cuda {

// What the kernels that work in Tiles have in common, and the roles of their warps.
struct Tiling {
  Writer& out;
  const MatmulKernel& kernel;
  const Tiles& schedule;
  // A cluster's blocks have neighbouring tokens and share the weight, or have one tile and each its `slice`.
  int sharers = 1;
  int slices = 1;
  bool has_few_tiles = false;  // So one may have all the tokens, and be its weights' only reader.

  // Of each of the section's products, in a tile.
  int width_of(const Section& section) const { return schedule.width / static_cast<int>(section.products.size()); }
  Index features_of(const Section& section) const { return out.with_multiples(section.features); }
  int ring_bytes() const;
  // What whole clusters take in turn.
  Index count_tiles() const;

  // Declares `ring` and `barriers`, which lie so many bytes into shared memory. `more` initialises further ones.
  void declare_ring(int barriers_at, size_t maps, const std::function<void()>& more = {}) const;
  // Prints a loop over the block's tiles, in which `batch`, `first_token`, `tokens` and `first_feature` are declared.
  void each_tile(const std::function<void(const Section&)>& work) const;
  // Declares `first_turn` and `turns`: which stages of the product's depth the block has.
  void declare_turns(const Product& product) const;

 private:
  Index feature_tiles() const;
};

// The tile's stages for all passes of the section. The loaders wait for the kernel before if `is_first` holds, which is
// C++. The tensor maps that they use are added to `maps`.
void print_loads(const Tiling& tiling, const Section& section, std::string_view is_first,
                 std::vector<TensorMapSource>& maps);

// Whether print_products() adds to `sums`, where it would otherwise set them.
bool adds_to_sums(const Tiling& tiling);
// Multiplies the stages of one pass into `sums`, from `first_sum` on.
void print_products(const Tiling& tiling, const Section& section, const std::vector<int>& pass, int first_sum = 0);

}  // namespace cupola::cuda
