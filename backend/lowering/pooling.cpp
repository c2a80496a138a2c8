// Pooling in two dimensions, as one read for each cell of the window. Coordinates are clamped into the image, so no
// read needs a guard.

#include <array>

#include "backend/lowering/reduction.h"
#include "backend/lowering/table.h"

namespace cupola::lowering {
namespace {

// Beyond this the library's loop is better than unrolled reads.
constexpr int64_t kLargestWindow = 64;

using Pair = std::array<Index, 2>;

// The windows along one axis.
struct Sweep {
  int64_t width = 1;
  int64_t stride = 1;
  int64_t padding = 0;
  Index pixels;
  Index windows;

  Index start(const Index& window) const { return window * stride - padding; }
  // The last window that starts at or before a pixel, and how many windows may hold one pixel.
  Index last_window(const Index& pixel) const { return (pixel + padding) / stride; }
  int64_t overlap() const { return (width + stride - 1) / stride; }
};

using Sweeps = std::array<Sweep, 2>;

// The arguments from `first` on are: kernel_size, stride, padding.
Sweeps sweeps_of(const Site& s, int first, const Shape& image, const Shape& pooled) {
  Sweeps sweeps;
  for (size_t k = 0; k < 2; ++k) {
    const auto setting = [&](int i) { return k == 0 ? s.integers(i).front() : s.integers(i).back(); };
    const int stride = s.list(first + 1).count() == 0 ? first : first + 1;
    const size_t axis = image.size() - 2 + k;
    sweeps[k] = {setting(first), setting(stride), setting(first + 2), image[axis], pooled[axis]};
  }
  decline_if(sweeps[0].width * sweeps[1].width > kLargestWindow);
  return sweeps;
}

Index clamped(const Index& coordinate, const Index& size) { return max(min(coordinate, size - 1), 0); }

// The result's two spatial coordinates.
Pair position(const Site& s) {
  const std::vector<Index> at = axis_variables(s.result().sizes);
  return {at[at.size() - 2], at.back()};
}

// For each element of the result, the element of x nearest to `at` in the same image.
Value read(const Site& s, Value x, const Pair& at) {
  std::vector<Index> coordinates = axis_variables(s.result().sizes);
  for (int k = 0; k < 2; ++k) coordinates[x.rank() - 2 + k] = clamped(at[k], x.size(x.rank() - 2 + k));
  return s.builder().reindex(x, s.result().sizes, coordinates);
}

// Narrows `condition` to where 0 <= coordinate < size. An empty condition always holds.
void restrict_to(const Site& s, Value& condition, const Index& coordinate, const Index& size) {
  for (const Index& margin : {coordinate, size - 1 - coordinate}) {
    if (is_nonnegative(margin)) continue;
    const Value holds = s.iota(s.result().sizes, margin) >= 0;
    condition = condition ? condition & holds : holds;
  }
}

void add_if(Value& sum, Value condition, Value term) {
  if (condition) term = zero_unless(condition, term);
  sum = sum ? sum + term : term;
}

// A clamped read repeats a cell of its own window, which changes neither the maximum nor which cell has it first.
Results max_pool(const Site& s) {
  for (const int64_t dilation : s.integers(4)) decline_if(dilation != 1);
  const Value x = widen(s.tensor(0));
  const auto [rows, columns] = sweeps_of(s, 1, x.sizes(), s.result().sizes);
  const Pair corner = {rows.start(position(s)[0]), columns.start(position(s)[1])};
  constexpr int kRowShift = 8;
  Value best = read(s, x, corner);
  Value cell = s.literal(0, DType::I32);
  for (int64_t k = 1; k < rows.width * columns.width; ++k) {
    const int64_t down = k / columns.width;
    const int64_t right = k % columns.width;
    const Value next = read(s, x, {corner[0] + down, corner[1] + right});
    const Value wins = is_float(x.dtype()) ? (next > best) | is_nan(next) : next > best;
    best = maximum(best, next);
    cell = where(wins, cell.like(down << kRowShift | right), cell);
  }
  const auto pixel = [&](const Index& start, Value offset, const Index& size) {
    const Value at = s.iota(s.result().sizes, start).to(DType::I32) + offset;
    return maximum(minimum(at, size_like(at, size - 1)), 0).to(DType::I64);
  };
  const Value row = pixel(corner[0], apply(Op::ShiftRight, cell, cell.like(kRowShift)), rows.pixels);
  const Value column = pixel(corner[1], cell & ((1 << kRowShift) - 1), columns.pixels);
  return {best, row * size_like(row, columns.pixels) + column};
}

// Calls `visit(window, condition)` for each window that may hold the result's pixel.
template <class Visit>
void for_each_window(const Site& s, const Sweeps& sweeps, const Visit& visit) {
  const Pair pixel = position(s);
  for (int64_t up = sweeps[0].overlap(); up-- > 0;) {
    for (int64_t left = sweeps[1].overlap(); left-- > 0;) {
      const Pair window = {sweeps[0].last_window(pixel[0]) - up, sweeps[1].last_window(pixel[1]) - left};
      Value exists;
      for (int k = 0; k < 2; ++k) restrict_to(s, exists, window[k], sweeps[k].windows);
      visit(window, exists);
    }
  }
}

Value max_pool_backward(const Site& s) {
  for (const int64_t dilation : s.integers(5)) decline_if(dilation != 1);
  const Value gradient = s.wide(0);
  const Sweeps sweeps = sweeps_of(s, 2, s.result().sizes, gradient.sizes());
  const Value pixel = s.iota(s.result().sizes, position(s)[0] * sweeps[1].pixels + position(s)[1]);
  Value sum;
  for_each_window(s, sweeps, [&](const Pair& window, Value exists) {
    const Value chosen = equal(read(s, s.tensor(7), window), pixel);
    add_if(sum, exists ? exists & chosen : chosen, read(s, gradient, window));
  });
  return sum;
}

// What a window's sum is divided by. The arguments from `first` on are: count_include_pad, divisor_override.
Value divisor(const Site& s, int first, const Sweeps& sweeps, const Pair& window) {
  if (s.has(first + 1)) return s.wide(first + 1);
  Index cells = 1;
  for (int k = 0; k < 2; ++k) {
    const Sweep& sweep = sweeps[k];
    const int64_t margin = s.flag(first) ? sweep.padding : 0;
    const Index start = sweep.start(window[k]);
    cells = cells * (sweep.width - max(start + sweep.width - sweep.pixels - margin, 0) - max(-margin - start, 0));
  }
  return s.iota(cells.is_uniform() ? Shape() : s.result().sizes, cells).to(widened(s.dtype()));
}

Value average_pool(const Site& s) {
  decline_if(!is_float(s.dtype()));
  const Value x = s.wide(0);
  const Sweeps sweeps = sweeps_of(s, 1, x.sizes(), s.result().sizes);
  const Pair window = position(s);
  Value sum;
  for (int64_t down = 0; down < sweeps[0].width; ++down) {
    for (int64_t right = 0; right < sweeps[1].width; ++right) {
      const Pair pixel = {sweeps[0].start(window[0]) + down, sweeps[1].start(window[1]) + right};
      Value inside;
      for (int k = 0; k < 2; ++k) restrict_to(s, inside, pixel[k], sweeps[k].pixels);
      add_if(sum, inside, read(s, x, pixel));
    }
  }
  return sum / divisor(s, 5, sweeps, window);
}

Value average_pool_backward(const Site& s) {
  decline_if(!is_float(s.dtype()));
  const Value gradient = s.wide(0);
  const Sweeps sweeps = sweeps_of(s, 2, s.result().sizes, gradient.sizes());
  Value sum;
  for_each_window(s, sweeps, [&](const Pair& window, Value holds) {
    for (int k = 0; k < 2; ++k) {
      const Sweep& sweep = sweeps[k];
      if (sweep.width % sweep.stride != 0) restrict_to(s, holds, position(s)[k] - sweep.start(window[k]), sweep.width);
    }
    add_if(sum, holds, read(s, gradient, window) / divisor(s, 6, sweeps, window));
  });
  return sum;
}

// The image with each of its two axes split into windows and their cells. Uneven windows are left to the library.
Shape tiled(const Shape& image, const Shape& pooled) {
  Shape sizes(image.begin(), image.end() - 2);
  for (size_t axis = image.size() - 2; axis < image.size(); ++axis) {
    decline_if(pooled[axis] == 0 || image[axis] % pooled[axis] != 0);
    sizes.insert(sizes.end(), {pooled[axis], image[axis] / pooled[axis]});
  }
  return sizes;
}

Value adaptive_average_pool(const Site& s) {
  decline_if(!is_float(s.dtype()));
  Type layout = s.traced(0);
  const int rows = layout.rank() - 2;
  const Index down = layout.strides[rows];
  const Index right = layout.strides[rows + 1];
  layout.sizes = tiled(layout.sizes, s.result().sizes);
  layout.strides.resize(rows);
  layout.strides.insert(layout.strides.end(),
                        {down * layout.sizes[rows + 1], down, right * layout.sizes[rows + 3], right});
  return Reduction(layout, {rows + 1, rows + 3}, s.hints()).mean(reshape(s.wide(0), layout.sizes));
}

Value adaptive_average_pool_backward(const Site& s) {
  const Value gradient = s.wide(0);
  const Shape sizes = tiled(s.result().sizes, gradient.sizes());
  const Index& height = sizes[sizes.size() - 3];
  const Index& width = sizes.back();
  return read(s, gradient / size_like(gradient, height * width), {position(s)[0] / height, position(s)[1] / width});
}

}  // namespace

void add_pooling(Table& table) {
  table.add("max_pool2d_with_indices", max_pool);
  table.add("max_pool2d_with_indices_backward", max_pool_backward);
  table.add("_adaptive_avg_pool2d", adaptive_average_pool);
  table.add("_adaptive_avg_pool2d_backward", adaptive_average_pool_backward);
  table.add("avg_pool2d", average_pool);
  table.add("avg_pool2d_backward", average_pool_backward);
}

}  // namespace cupola::lowering
