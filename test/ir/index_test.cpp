#include "ir/index/index.h"

#include <gtest/gtest.h>

#include <array>
#include <random>

#include "ir/shape.h"

namespace cupola {
namespace {

Index loop(int id, const Index& extent) { return Index::variable(Role::Loop, id, extent); }

TEST(Index, RemovesDivisionsThatTheRangesDecide) {
  const Index n = Index::symbol(0);
  for (const Index& width : {Index(768), n, n + 1, 64 * n}) {
    const Index i = loop(0, 100);
    const Index j = loop(1, width);
    EXPECT_EQ((i * width + j) / width, i) << width.text();
    EXPECT_EQ((i * width + j) % width, j) << width.text();
  }
}

TEST(Index, FollowsRowsThatAreReadWithAnotherLength) {
  for (const Index& length : {Index(100), Index::symbol(0)}) {
    const Index i = loop(0, length);
    const Index j = loop(1, length);
    const Index position = length + i * (2 * length - 1) + j;
    EXPECT_EQ(position / (2 * length), i) << length.text();
    EXPECT_EQ(position % (2 * length), length - i + j) << length.text();
  }
}

TEST(Index, JoinsDigitsAgain) {
  const Shape sizes = {Index::symbol(0), 12, Index::symbol(1), 64};
  const Index position = loop(0, product(sizes));
  EXPECT_EQ(address_of(unflatten(position, sizes, all_axes(4)), contiguous_strides(sizes)), position);
}

TEST(Index, JoinsDigitsWhoseSizesAreDifferences) {
  const Index height = Index::symbol(1);
  const Index width = Index::symbol(2);
  for (const Shape& sizes :
       {Shape{Index::symbol(0), height - 2, width - 2, 32}, Shape{4, 32, height - 1, width - 1},
        Shape{Index::symbol(0), (height - 3) / 2 + 1, (width - 5) / 2, 3}, Shape{height - 1, height - 1, height - 1}}) {
    const Index position = loop(0, product(sizes));
    const Axes order = all_axes(static_cast<int>(sizes.size()));
    const Index address = address_of(unflatten(position, sizes, order), contiguous_strides(sizes));
    EXPECT_EQ(address, position) << address.text();
  }
}

TEST(Index, KeepsTheLaneOutOfAlignedDivisions) {
  const Index vector = loop(0, 9600);
  const Index lane = loop(1, 8);
  EXPECT_EQ((8 * vector + lane) % 768, 8 * (vector % 96) + lane);
  EXPECT_EQ((8 * vector + lane) / 768, vector / 96);
  EXPECT_TRUE(uses((8 * vector + lane) / 769, Role::Loop, 1));
}

TEST(Index, MagnitudeCoversParts) {
  const Index large = loop(0, Index::symbol(0)) * 1'000'000;
  EXPECT_GT(magnitude(large % 7, std::array<int64_t, 1>{10'000}), INT32_MAX);
}

TEST(Index, AChainOfRemaindersDoesNotOverflow) {
  const std::array<int64_t, 2> sizes = {60'000, 35'000};
  for (const Shape& shape : {Shape{sizes[0], sizes[1]}, Shape{Index::symbol(0), Index::symbol(1)}}) {
    Index position = loop(0, product(shape));
    int64_t expected = 2'000'000'011;
    for (int step = 0; step < 3; ++step) {
      position = position / shape[0] + position % shape[0] * shape[1] + 1;
      position = (position % shape[1] * shape[0] + position / 7) % product(shape);
      expected = expected / sizes[0] + expected % sizes[0] * sizes[1] + 1;
      expected = (expected % sizes[1] * sizes[0] + expected / 7) % (sizes[0] * sizes[1]);
    }
    EXPECT_EQ(evaluate(position, sizes, [](const Atom&) { return 2'000'000'011; }), expected);
    EXPECT_LT(magnitude(position, sizes), int64_t{1} << 36);
  }
}

// An expression, beside a function that computes it with no simplification.
using Point = std::array<int64_t, 5>;  // Two symbols, then three variables.
struct Sample {
  Index index;
  std::function<int64_t(const Point&)> value;
};

class Generator {
 public:
  int64_t between(int64_t low, int64_t high) { return std::uniform_int_distribution(low, high)(random_); }

  Sample size() {
    const int64_t scale = std::array{1, 1, 2, 3, 4, 6, 8, 12}[between(0, 7)];
    const int which = static_cast<int>(between(-3, 1));
    const int64_t extra = between(0, 3) / 3;
    if (which < 0) return {scale, [=](const Point&) { return scale; }};
    if (between(0, 2) == 0) {
      const Index odd = (2 * Index::symbol(which) - 1).as_size();
      return {scale * odd, [=](const Point& p) { return scale * (2 * p[which] - 1); }};
    }
    return {scale * (Index::symbol(which) + extra), [=](const Point& p) { return scale * (p[which] + extra); }};
  }

  Sample expression(const std::vector<Sample>& extents, int depth) {
    if (depth == 0) {
      const int id = static_cast<int>(between(0, 2));
      return {loop(id, extents[id].index), [=](const Point& p) { return p[2 + id]; }};
    }
    const Sample a = expression(extents, depth - 1);
    const Sample b = expression(extents, static_cast<int>(between(0, depth - 1)));
    const Sample n = between(0, 1) == 0 ? size() : extents[between(0, 2)];
    const int64_t k = between(-9, 9);
    switch (between(0, 8)) {
      case 0: return {a.index + k, [=](const Point& p) { return a.value(p) + k; }};
      case 1: return {b.index - a.index, [=](const Point& p) { return b.value(p) - a.value(p); }};
      case 2: return {a.index / n.index, [=](const Point& p) { return floor_div(a.value(p), n.value(p)); }};
      case 3: return {a.index % n.index, [=](const Point& p) { return floor_mod(a.value(p), n.value(p)); }};
      case 4: return {min(a.index, n.index), [=](const Point& p) { return std::min(a.value(p), n.value(p)); }};
      case 5: return {max(a.index, b.index), [=](const Point& p) { return std::max(a.value(p), b.value(p)); }};
      case 6: return {recombine(a.index / n.index * n.index + a.index % n.index), a.value};
      default:
        return {a.index * n.index + b.index, [=](const Point& p) { return a.value(p) * n.value(p) + b.value(p); }};
    }
  }

 private:
  std::mt19937_64 random_{7};
};

TEST(Index, AgreesWithPlainArithmetic) {
  Generator generator;
  for (int trial = 0; trial < 20'000; ++trial) {
    const std::vector<Sample> extents = {generator.size(), generator.size(), generator.size()};
    const Sample sample = generator.expression(extents, 1 + trial % 5);
    const bool nonnegative = is_nonnegative(sample.index);
    for (int attempt = 0; attempt < 20; ++attempt) {
      Point point = {generator.between(1, 5), generator.between(1, 5)};
      for (int id = 0; id < 3; ++id) point[2 + id] = generator.between(0, extents[id].value(point) - 1);
      const int64_t value = evaluate(sample.index, point, [&](const Atom& atom) { return point[2 + atom.id]; });
      ASSERT_EQ(value, sample.value(point)) << sample.index.text();
      ASSERT_GE(value, nonnegative ? 0 : sample.index.range().low) << sample.index.text();
      ASSERT_LE(value, sample.index.range().high) << sample.index.text();
      ASSERT_LE(std::abs(value), magnitude(sample.index, point)) << sample.index.text();
    }
  }
}

}  // namespace
}  // namespace cupola
