#pragma once

#include "kernels/cuda/function.h"
#include "kernels/cuda/loops/families.h"
#include "kernels/epilogue.h"

namespace cupola::cuda {

// Where the blocks of a cluster deposit their shares of one tile's sums: in shared memory from `table` on, a row for
// each token, with a section's products one after another.
struct TableLayout {
  static constexpr int kVector = 4;  // The sums in 128 bits.

  int tokens;
  int width;  // In all products.
  int threads;
  int cluster;
  int tables = 1;  // In each block.
  int padding = kVector;
  bool has_spare_registers = false;

  int pitch() const { return width + padding; }
  int size() const { return tokens * pitch(); }
  int bytes() const { return tables * size() * size_of(DType::F32); }
};

// Has all the cluster's threads add the tables in order, and run a section's epilogue. The kernel declares `table`,
// `slice`, `tokens`, `first_token` and `first_feature`.
class SumTable {
 public:
  // If a thread has few results, what their epilogue loads can be fetched while the products run.
  SumTable(Writer& out, const MatmulKernel& kernel, const Section& section, const TableLayout& layout,
           bool runs_epilogue = true);

  void load_early();
  // Once the sums are deposited. `work` takes the epilogue's place.
  void finish(const std::function<void(Body&)>& work);
  void finish();
  // C++ for the product's sums at those points of the tile.
  std::string sums_at(int product, const Points& points);

 private:
  int width() const { return layout_.width / static_cast<int>(section_.products.size()); }
  int finishers() const { return layout_.cluster * layout_.threads; }
  int steps() const;
  std::vector<ScalarId> loads_of_epilogue() const;
  void each_result(const std::function<void(Body&)>& work);

  Writer& out_;
  const MatmulKernel& kernel_;
  const Section& section_;
  TableLayout layout_;
  std::vector<ScalarId> early_loads_;
  Held held_;
};

// At the body's points. `sums` gives a product's sums, which are not rounded yet.
void print_epilogue(Writer& out, const MatmulKernel& kernel, const Section& section, Body& body,
                    const ReadProduct& sums);

}  // namespace cupola::cuda
