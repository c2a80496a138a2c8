// Depthwise convolutions, as one guarded load for each tap. The schedule lets neighbouring points share those loads.

#include <algorithm>

#include "backend/lowering/convolution.h"
#include "backend/lowering/ops/windows.h"
#include "backend/lowering/reduction.h"
#include "backend/lowering/table.h"

namespace cupola::lowering {
namespace {

constexpr int kChannels = Convolution::kChannels;
constexpr int kFirstAxis = Convolution::kFirstAxis;

using Tap = std::vector<int64_t>;
using Rule = std::string_view (*)(const Convolution&, const Target&, KernelChoice);

Convolution taken_by(const Site& s, Rule why_not) {
  std::vector<Argument> arguments(s.count());
  for (int i = 0; i < s.count(); ++i) arguments[i] = s.argument(i);
  const auto found = convolution_of(arguments, [&](int id) -> const Type& { return s.values().traced(id).type; });
  if (!found) throw Declined{};
  const std::string_view reason = why_not(*found, s.options().target_at(s.place()), s.options().convolutions);
  decline_if(!reason.empty(), reason);
  return *found;
}

// The zeros on both sides of an axis.
struct Margins {
  Index before;
  Index after;
};

Value padded(const Site& s, Value image, const std::vector<Margins>& margins) {
  for (int axis = kFirstAxis; axis < image.rank(); ++axis) {
    const auto zeros = [&](const Index& count) {
      Shape sizes = image.sizes();
      sizes[axis] = count;
      return s.filled(sizes, 0, image.dtype());
    };
    const auto& [before, after] = margins[axis - kFirstAxis];
    image = s.builder().concat({zeros(before), image, zeros(after)}, axis, /*is_halo=*/true);
  }
  return image;
}

bool is_zero(Value x) { return literal_of(x.node().rearranges() ? x.operand(0) : x) == 0; }

// An image in memory, and the zeros around it.
struct Image {
  Value pixels;
  std::vector<Margins> margins;
};

// Padding that the program adds by itself, as it must where the two sides differ, need not be stored.
Image image_of(const Site& s, const Convolution& c) {
  Image image{s.tensor(c.input_position()), {}};
  for (const Convolution::Axis& axis : c.axes) image.margins.push_back({axis.padding, axis.padding});
  const NodeId whole = image.pixels.id();
  while (const auto* concat = image.pixels.node().get<node::Concat>()) {
    const int axis = concat->axis;
    const int parts = static_cast<int>(image.pixels.node().operands.size());
    const int inner = is_zero(image.pixels.operand(0)) ? 1 : 0;
    const bool has_tail = inner + 2 == parts && is_zero(image.pixels.operand(parts - 1));
    if (axis < kFirstAxis || (inner + 1 != parts && !has_tail)) break;
    Margins& margins = image.margins[axis - kFirstAxis];
    if (inner == 1) margins.before = margins.before + image.pixels.operand(0).size(axis);
    if (has_tail) margins.after = margins.after + image.pixels.operand(parts - 1).size(axis);
    image.pixels = image.pixels.operand(inner);
  }
  if (image.pixels.id() == whole) return {s.in_memory(c.input_position()), std::move(image.margins)};
  const Type& found = image.pixels.node().type;
  const bool lies_alike = image.pixels.node().in_memory() &&
                          has_channels_innermost(found, s.hints()) == has_channels_innermost(c.input, s.hints());
  if (lies_alike) return image;
  Type type = c.input;
  type.sizes = found.sizes;
  type.strides = dense_strides(type.sizes, stride_order(c.input.strides, s.hints()));
  return {s.builder().materialize(image.pixels, std::move(type)), std::move(image.margins)};
}

// A thread's points are neighbours along the first axis. With the channels innermost, going along that one first
// keeps the fewest values waiting in its registers. Otherwise a line's taps read the same vectors.
std::vector<Tap> in_order_of_sum(const Site& s, const std::vector<int64_t>& counts) {
  if (!has_channels_innermost(s.result(), s.hints())) return grid(counts);
  std::vector<Tap> taps = grid({counts.rbegin(), counts.rend()});
  for (Tap& tap : taps) std::ranges::reverse(tap);
  return taps;
}

// The windows of the forward pass over its input.
class Windows {
 public:
  Windows(const Site& s, const Convolution& c, const Image& image, Shape sizes)
      : c_(c), sizes_(std::move(sizes)), image_(padded(s, image.pixels, image.margins)) {
    for (const Convolution::Axis& axis : c.axes) widths_.push_back(axis.width);
  }

  const std::vector<int64_t>& widths() const { return widths_; }

  Value under(const Tap& tap) const {
    std::vector<Index> at = axis_variables(sizes_);
    for (size_t k = 0; k < tap.size(); ++k)
      at[kFirstAxis + k] = at[kFirstAxis + k] * c_.axes[k].stride + tap[k] * c_.axes[k].dilation;
    return widen(image_.builder().reindex(image_, sizes_, std::move(at)));
  }

 private:
  const Convolution& c_;
  Shape sizes_;
  std::vector<int64_t> widths_;
  Value image_;
};

// For each element of the result, that tap of its channel's filter.
Value weight_at(const Site& s, Value weight, const Shape& tap) {
  std::vector<Index> at = {axis_variables(s.result().sizes)[kChannels], 0};
  at.insert(at.end(), tap.begin(), tap.end());
  return widen(s.builder().reindex(weight, s.result().sizes, std::move(at)));
}

// The nodes from `first` on are the stencil. It is stored, so that its kernel walks in the order of its loads.
Value stored(const Site& s, NodeId first, Value sum) {
  s.builder().never_store_from(first);
  return s.builder().materialize(sum.to(s.dtype()), s.result());
}

Value convolve(const Site& s) {
  const Convolution c = taken_by(s, why_no_stencil);
  const Shape& sizes = s.result().sizes;
  const Image image = image_of(s, c);
  const Value weight = s.in_memory(1);
  Shape per_channel(sizes.size(), 1);
  per_channel[kChannels] = sizes[kChannels];
  Value sum = s.has(2) ? reshape(s.wide(2), per_channel) : s.literal(0, widened(s.dtype()));

  const NodeId first = s.builder().graph().size();
  const Windows windows(s, c, image, sizes);
  std::vector<std::pair<Value, Value>> factors;
  for (const Tap& tap : in_order_of_sum(s, windows.widths()))
    factors.emplace_back(windows.under(tap), weight_at(s, weight, {tap.begin(), tap.end()}));
  // A causal convolution's surplus is sliced off, and only a reader that computes the sum itself can skip that part.
  const bool is_causal = c.axes.size() == 1 && is_nonnegative(sizes.back() - c.input.sizes.back() - 1);
  if (is_causal) s.builder().never_store_from(first);
  for (const auto& [pixel, tap] : factors) sum = fma(pixel, tap, sum);
  return is_causal ? sum : stored(s, first, sum);
}

// Each pixel gathers from the windows that hold it. With a stride, its remainder decides which taps those are.
Value gradient_of_input(const Site& s) {
  const Convolution c = taken_by(s, why_no_stencil);
  const Shape& sizes = s.result().sizes;
  const Value unpadded = s.in_memory(0);
  const Value weight = s.in_memory(2);
  std::vector<int64_t> counts;
  std::vector<Margins> margins;
  for (const Convolution::Axis& axis : c.axes) {
    counts.push_back(ceil_div(axis.width, axis.stride));
    margins.push_back({axis.width * axis.dilation, axis.width * axis.dilation});
  }

  const NodeId first = s.builder().graph().size();
  const Value gradient = padded(s, unpadded, margins);
  Value sum = s.literal(0, widened(s.dtype()));
  for (const Tap& turn : in_order_of_sum(s, counts)) {
    std::vector<Index> window = axis_variables(sizes);
    Shape tap;
    Value exists;
    for (size_t k = 0; k < turn.size(); ++k) {
      const Convolution::Axis& axis = c.axes[k];
      const int64_t back = counts[k] - 1 - turn[k];
      const Index pixel = window[kFirstAxis + k] + axis.padding;
      const Index cell = pixel % axis.stride + back * axis.stride;
      window[kFirstAxis + k] = pixel / axis.stride - back * axis.dilation + margins[k].before;
      tap.push_back(min(cell, axis.width - 1));
      if (tap.back() == cell) continue;
      const Value inside = s.iota(sizes, cell) < axis.width;
      exists = exists ? exists & inside : inside;
    }
    const Value pixel = widen(s.builder().reindex(gradient, sizes, std::move(window)));
    const Value next = fma(pixel, weight_at(s, weight, tap), sum);
    sum = exists ? where(exists, next, sum) : next;
  }
  return stored(s, first, sum);
}

// A sum for each tap. They read the same data, so one kernel takes them all.
Value gradient_of_weight(const Site& s) {
  const Convolution c = taken_by(s, why_no_tap_sums);
  const Value gradient = s.in_memory(0);
  const Image image = image_of(s, c);
  Axes pixels = axes_between(kFirstAxis, gradient.rank());
  pixels.push_back(0);
  const Reduction batch(s.traced(0), pixels, s.hints());

  const NodeId first = s.builder().graph().size();
  const Windows windows(s, c, image, gradient.sizes());
  std::vector<Value> parts;
  for (const Tap& tap : grid(windows.widths())) parts.push_back(batch.sum(widen(gradient) * windows.under(tap)));
  s.builder().never_store_from(first);
  for (int axis = gradient.rank() - 1; axis >= kFirstAxis; --axis) {
    const int64_t width = c.axes[axis - kFirstAxis].width;
    std::vector<Value> lines;
    for (auto line = parts.begin(); line != parts.end(); line += width)
      lines.push_back(s.builder().concat({line, line + width}, axis));
    parts = std::move(lines);
  }
  return reshape(parts.at(0), c.weight.sizes);
}

// split_convolutions has made a call for each gradient.
Results convolve_backward(const Site& s) {
  const std::vector<int>& results = s.results();
  const auto is_wanted = [](int id) { return id >= 0; };
  if (std::ranges::count_if(results, is_wanted) != 1 || is_wanted(results.at(Convolution::kOfBias))) {
    taken_by(s, why_no_stencil);
    throw Declined{};
  }
  if (is_wanted(results[Convolution::kOfInput])) return gradient_of_input(s);
  return {Value(), gradient_of_weight(s)};
}

}  // namespace

void add_convolutions(Table& table) {
  table.add("convolution _convolution", convolve);
  table.add("convolution_backward", convolve_backward);
}

}  // namespace cupola::lowering
