#include "backend/passes/strips/strip_size.h"

#include <algorithm>
#include <bit>

#include "ir/error.h"
#include "runtime/support/files.h"
#include "runtime/support/option_parsing.h"

namespace cupola {
namespace {

// Each is planned as calls of its own.
constexpr int64_t kMostStrips = 32;
// A smaller strip takes less time than its launches.
constexpr int64_t kBytesOnGpu = 64 << 20;
constexpr int64_t kBytesOnCpu = 4 << 20;
// Each strip reads all the keys and values, and adds to their gradients. A GPU needs more work to hide that.
constexpr int64_t kFewestQueries = 128;
constexpr int64_t kQueriesForWidth = 4;
constexpr int64_t kQueriesOfWideHeads = 512;
// Of all its heads, to occupy a GPU.
constexpr int64_t kQueriesOfFusedAttention = 20'000;

std::optional<int64_t> chosen_bytes() {
  const std::string chosen = environment("CUPOLA_STRIP_SIZE");
  if (chosen.empty()) return std::nullopt;
  const auto bytes = bytes_from(chosen);
  if (!bytes) fail("CUPOLA_STRIP_SIZE must be a size such as 64M or 2G, but is '{}'", printable(chosen));
  return std::max<int64_t>(*bytes, 1);
}

}  // namespace

int64_t most_bytes_in_one_strip(bool on_gpu) {
  return chosen_bytes().value_or(2 * (on_gpu ? kBytesOnGpu : kBytesOnCpu));
}

int64_t count_of_strips(int64_t queries, int64_t width, int64_t bytes, bool on_gpu, bool accumulates) {
  const int64_t most = most_bytes_in_one_strip(on_gpu);
  if (bytes <= most) return 1;
  if (chosen_bytes()) return std::min({(bytes - 1) / most + 1, queries, kMostStrips});
  const int64_t on_a_gpu = std::clamp(kQueriesForWidth * width, kFewestQueries, kQueriesOfWideHeads);
  const int64_t fewest = on_gpu ? on_a_gpu * (accumulates ? 2 : 1) : kFewestQueries;
  if (queries <= 2 * fewest) return 1;
  // A power of two divides most lengths, and then the strips share their kernels.
  return static_cast<int64_t>(std::bit_floor<uint64_t>(std::min({2 * bytes / most, queries / fewest, kMostStrips})));
}

int64_t count_of_strips_of_matrices(int64_t matrices, int64_t queries, int64_t width, int64_t bytes, bool on_gpu,
                                    bool is_fused) {
  if (count_of_strips(queries, width, bytes, on_gpu, false) == 1) return 1;
  const int64_t count = count_of_strips(matrices * queries, width, bytes, on_gpu, false);
  if (!on_gpu || !is_fused || chosen_bytes()) return count;
  return std::min(count, static_cast<int64_t>(std::bit_floor<uint64_t>(matrices * queries / kQueriesOfFusedAttention)));
}

}  // namespace cupola
