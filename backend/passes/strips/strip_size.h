#pragma once

#include <cstdint>

namespace cupola {

// A deeper product with one matrix on the right is taken for a linear layer, as before a loss.
constexpr int64_t kWidestLinearHead = 256;

// Scores that take no more than this are never cut into strips.
int64_t most_bytes_in_one_strip(bool on_gpu);

// Into how many strips of queries attention is cut that no kernel takes. `bytes` are those of all its scores.
// `accumulates` says that each strip adds to the gradients of the keys or the values.
int64_t count_of_strips(int64_t queries, int64_t width, int64_t bytes, bool on_gpu, bool accumulates);

// The same for strips that each take some of so many matrices, which have that many queries.
int64_t count_of_strips_of_matrices(int64_t matrices, int64_t queries, int64_t width, int64_t bytes, bool on_gpu,
                                    bool is_fused);

}  // namespace cupola
