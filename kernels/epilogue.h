#pragma once

#include <functional>

#include "kernels/body.h"

namespace cupola {

// Prints what it needs, and gives C++ for a Vec of the product's results at those points, for the current token.
using ReadProduct = std::function<std::string(int product, const Points& points)>;

// Gives `body`, whose points run along the features, each product that these stores of a matmul read.
void bind_products(Writer& out, Body& body, const MatmulKernel& kernel, const std::vector<int>& stores,
                   const ReadProduct& read);

// C++ for the product's results at those points, given C++ for a Vec of its sums there.
std::string results_of_sums(Writer& out, const Product& product, const Points& points, const std::string& sums,
                            const Body* outer = nullptr);

// The loads that these scalars need, and that can be issued before the products or a norm's sums are there. The
// `known` scalars need none.
std::vector<ScalarId> loads_that_need_not_wait(const KernelBody& kernel, std::vector<ScalarId> roots,
                                               const std::vector<ScalarId>& known = {});

}  // namespace cupola
