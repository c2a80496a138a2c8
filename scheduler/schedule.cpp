#include "scheduler/schedule.h"

#include <algorithm>
#include <memory>
#include <numeric>

#include "ir/error.h"
#include "scheduler/packing.h"

namespace cupola {
namespace {

// Leaves room for the threads of the last block, which compute indices past the end.
constexpr int64_t kLargestNarrowIndex = INT32_MAX - (int64_t{1} << 24);

// The largest number that the kernel's threads count to, apart from addresses.
Index points_of(const LoopKernel& kernel) {
  if (kernel.kind == LoopKind::Segments) return max(kernel.rows, kernel.columns);
  return max(kernel.rows, 1) * max(kernel.columns, 1);
}

// Its slices may each leave a copy of the results.
Index points_of(const MatmulKernel& kernel) {
  Index features = 0;
  Index depth = 0;
  for (const Section& section : kernel.sections) features = features + section.features * std::ssize(section.products);
  for (const Product& product : kernel.products) depth = max(depth, product.depth);
  return max(kernel.batches * kernel.tokens * features * cuda::kMostSlices, depth);
}

Index points_of(const AttentionKernel& kernel) {
  const Index lines = kernel.backward ? max(kernel.rows(), kernel.keys) : kernel.rows();
  return max(kernel.batches * kernel.key_heads * lines * std::max(kernel.width, kernel.value_width),
             kernel.diagonals());
}

// Only the sizes that shape addresses count, so a batch size that merely counts rows makes no variants.
std::vector<Index> shaping_sizes(const LoopKernel& kernel) { return {kernel.columns}; }

std::vector<Index> shaping_sizes(const MatmulKernel& kernel) {
  std::vector<Index> sizes;
  sizes.reserve(kernel.sections.size() + kernel.products.size());
  for (const Section& section : kernel.sections) sizes.push_back(section.features);
  for (const Product& product : kernel.products) sizes.push_back(product.depth);
  return sizes;
}

std::vector<Index> shaping_sizes(const AttentionKernel& kernel) { return {kernel.streamed_lines()}; }

// A symbol, a size that a view infers from symbols (such as a quantisation group's), or a stride's max(1, size).
bool is_size(const Atom* atom) {
  if (!atom || !atom->uniform) return false;
  if (atom->kind == AtomKind::Max) return is_size(atom->left.atom()) || is_size(atom->right.atom());
  return atom->kind == AtomKind::Symbol || (atom->kind == AtomKind::Div && !atom->right.constant());
}

std::vector<Multiple> useful_multiples(const std::vector<Index>& indices, int vector, Sizes sizes) {
  std::vector<Multiple> multiples;
  const auto note = [&](const Atom& atom) {
    if (!is_size(&atom)) return;
    const Index size = Index::of(std::make_shared<const Atom>(atom));
    if (std::ranges::count(multiples, size, &Multiple::size) > 0) return;
    // Twice the vector keeps both halves of a chunked tensor whole.
    const int factor = static_cast<int>(std::gcd(size.evaluate(sizes), int64_t{2} * vector));
    if (factor >= vector) multiples.push_back({size, factor});
  };
  for (const Index& index : indices) {
    const bool already_whole = index.is_uniform() && index.known_multiple() % vector == 0;
    if (!already_whole) for_each_atom(index, note);
  }
  return multiples;
}

template <class Kind>
std::vector<Schedule> with_addressing(const Kind& kernel, const Target& target, const Situation& situation) {
  std::vector<Schedule> schedules;
  if (target.is_cuda) {
    for (auto& family : cuda::schedules_for(kernel, target, situation)) schedules.push_back({std::move(family)});
  } else {
    schedules.push_back({cpu::schedule_for(kernel, target, situation.sizes)});
  }
  std::vector<Index> indices = indices_of(kernel);
  const auto too_large = [&](const Index& index) { return magnitude(index, situation.sizes) > kLargestNarrowIndex; };
  const bool wide = !target.is_cuda || too_large(points_of(kernel)) || std::ranges::any_of(indices, too_large);
  std::ranges::copy(shaping_sizes(kernel), std::back_inserter(indices));
  for (Schedule& schedule : schedules) {
    schedule.addressing = {wide, target.is_cuda ? situation.aligned : std::vector<bool>(kernel.buffers.size())};
    const int vector = schedule.visit([](const auto& family) -> int { return family.vector; });
    if (vector > 1) schedule.addressing.multiples = useful_multiples(indices, vector, situation.sizes);
  }
  return schedules;
}

}  // namespace

std::vector<Schedule> schedules_for(const Kernel& kernel, const Target& target, const Situation& situation) {
  // One text serves all the parts of a multi-tensor kernel.
  Situation shared = situation;
  const size_t in_part = buffers_in_part(kernel);
  for (size_t i = in_part; i < shared.aligned.size(); ++i) {
    if (!shared.aligned[i]) shared.aligned[i % in_part] = false;
  }
  return std::visit([&](const auto& each) { return with_addressing(each, target, shared); }, kernel);
}

}  // namespace cupola
