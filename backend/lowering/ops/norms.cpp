// Layer, RMS, group and batch norm. What is the same along a row or for a channel is computed before it is broadcast.

#include "backend/lowering/assumptions.h"
#include "backend/lowering/moments.h"
#include "backend/lowering/table.h"

namespace cupola::lowering {
namespace {

constexpr int kMostHeldInChannel = 65536;

// The first result may be a small one, or absent, so the input decides the precision.
Value wide_like(const Site& s, int i, Value x) { return s.as(i, x.dtype()); }

// An optional argument, such as a weight, in the shape that it is broadcast from.
Value parameter(const Site& s, int i, Value x, const Shape& sizes) {
  return s.has(i) ? reshape(wide_like(s, i, x), sizes) : Value();
}

Value scaled(Value x, Value weight) { return weight ? x * weight : x; }

Value affine(Value x, Value weight, Value bias) {
  if (!bias) return scaled(x, weight);
  return weight ? fma(x, weight, bias) : x + bias;
}

Value normalize_channels(Value x, Value mean, Value rstd, Value weight, Value bias) {
  return affine(x - mean, scaled(rstd, weight), bias);
}

// The same in one operation for each element, at the price of rounding mean * rstd * weight.
Value scale_and_shift_channels(Value x, Value mean, Value rstd, Value weight, Value bias) {
  const Value scale = scaled(rstd, weight);
  return fma(x, scale, affine(-mean, scale, bias));
}

// With x's own statistics. Among 16-bit values that rounding shows only where all are equal, and the result is the
// bias.
Value standardize_channels(const Site& s, Value x, const Moments& own, Value rstd, Value weight, Value bias) {
  if (!is_half(s.traced(0).dtype) || !bias) return normalize_channels(x, own.mean, rstd, weight, bias);
  const Value may_differ = not_equal(own.deviation, 0) | (abs(own.mean) < 0x1p-40);  // Tiny squares vanish.
  return scale_and_shift_channels(x, own.mean, zero_unless(may_differ, rstd), weight, bias);
}

// The gradient of those for x. `sum` and `dot` add up gradient * weight, and the same times x - mean.
Value channels_backward(Value gradient, Value x, Value mean, Value rstd, Value weight, Value sum, Value dot,
                        Value count) {
  const Value share = rstd / count;
  const Value slope = -(dot * rstd * rstd * share);
  return fma(gradient, scaled(rstd, weight), fma(x, slope, -fma(slope, mean, sum * share)));
}

// The trailing axes that a layer or RMS norm covers, and those before them.
struct Layers {
  Layers(const Site& s, int input, int normalized_shape)
      : first(s.traced(input).rank() - s.list(normalized_shape).count()),
        row(s.traced(input), axes_between(first, s.traced(input).rank()), s.hints()),
        batch(s.traced(input), axes_between(0, first), s.hints()),
        row_sizes(s.traced(input).sizes.begin() + first, s.traced(input).sizes.end()),
        statistic_sizes(s.traced(input).sizes.begin(), s.traced(input).sizes.begin() + first) {
    decline_if(product(row_sizes) == 0);
    statistic_sizes.resize(s.traced(input).rank(), 1);
  }

  int first;
  Reduction row;
  Reduction batch;
  Shape row_sizes;
  Shape statistic_sizes;
};

Results layer_norm(const Site& s) {
  const Layers layers(s, 0, 1);
  const Value x = widen(s.tensor(0));
  const auto [mean, deviation] = moments_for_norm(s, layers.row, s.tensor(0), x.dtype());
  const Value rstd = rsqrt(fma(deviation, 1 / layers.row.count(x), wide_like(s, 4, x)));
  const Value y = affine((x - mean) * rstd, parameter(s, 2, x, layers.row_sizes), parameter(s, 3, x, layers.row_sizes));
  return {y, mean, rstd};
}

Results layer_norm_backward(const Site& s) {
  const Layers layers(s, 1, 2);
  const Value x = widen(s.tensor(1));
  const Value gradient = expand(wide_like(s, 0, x), x.sizes());
  const Value rstd = parameter(s, 4, x, layers.statistic_sizes);
  const Value normal = (x - parameter(s, 3, x, layers.statistic_sizes)) * rstd;
  const Value weighted = scaled(gradient, parameter(s, 5, x, layers.row_sizes));
  const Value share = 1 / layers.row.count(x);
  const Value centred = weighted - layers.row.sum(weighted) * share;
  const Value across = fma(normal, layers.row.sum(weighted * normal) * -share, centred);
  return {across * rstd, layers.batch.sum(gradient * normal), layers.batch.sum(gradient)};
}

Results rms_norm(const Site& s) {
  const Layers layers(s, 0, 1);
  const Value x = widen(s.tensor(0));
  const Value epsilon = s.has(3) ? wide_like(s, 3, x) : x.like(x.dtype() == DType::F64 ? 0x1p-52 : 0x1p-23);
  const Value rstd = rsqrt(fma(layers.row.sum(x * x), 1 / layers.row.count(x), epsilon));
  return {scaled(x * rstd, parameter(s, 2, x, layers.row_sizes)), rstd};
}

Results rms_norm_backward(const Site& s) {
  const Layers layers(s, 1, 2);
  const Value x = widen(s.tensor(1));
  const Value gradient = expand(wide_like(s, 0, x), x.sizes());
  const Value rstd = parameter(s, 3, x, layers.statistic_sizes);
  const Value normal = x * rstd;
  const Value weighted = scaled(gradient, parameter(s, 4, x, layers.row_sizes));
  const Value share = -rstd * (1 / layers.row.count(x));
  return {fma(weighted, rstd, normal * (layers.row.sum(weighted * normal) * share)),
          layers.batch.sum(gradient * normal)};
}

// The input's layout as [batch, groups, channels of a group, spatial axes...].
Type grouped(const Type& input, const Index& groups) {
  Type type = input;
  type.sizes[1] = input.sizes[1] / groups;
  type.sizes.insert(type.sizes.begin() + 1, groups);
  type.strides.insert(type.strides.begin() + 1, input.strides[1] * type.sizes[2]);
  return type;
}

// `sizes`, with 1 for every axis outside [first, end).
Shape only_axes(const Shape& sizes, int first, int end) {
  Shape kept(sizes.size(), 1);
  for (int axis = first; axis < end; ++axis) kept[axis] = sizes[axis];
  return kept;
}

// With the channels innermost, a group's elements lie in short pieces. So each channel is reduced down its column of
// memory, and the channels of a group are joined afterwards.
Moments moments_of_groups(const Site& s, const Type& layout, Value x, DType wide) {
  const Reduction image(layout, axes_between(3, layout.rank()), s.hints());
  if (image.along_rows() || image.extent() == 1 || layout.sizes[2] == 1 || product(layout.sizes) == 0)
    return moments_for_norm(s, {layout, axes_between(2, layout.rank()), s.hints()}, x, wide);
  const Moments channels = moments_for_norm(s, image, x, wide);
  const Type each{.sizes = channels.mean.sizes(), .strides = contiguous_strides(channels.mean.sizes())};
  const Reduction group(each, {2}, s.hints());
  const Moments means = moments(s, group, channels.mean, wide);
  return {means.mean, fma(means.deviation, image.count(means.mean), group.sum(channels.deviation))};
}

Results group_norm(const Site& s) {
  const Type layout = grouped(s.traced(0), s.index(6));
  const Shape channels = only_axes(layout.sizes, 1, 3);
  const Reduction group(layout, axes_between(2, layout.rank()), s.hints());
  const Value given = reshape(s.tensor(0), layout.sizes);
  const Value x = widen(given);
  const Moments own = moments_of_groups(s, layout, given, x.dtype());
  const Value rstd = rsqrt(fma(own.deviation, 1 / group.count(x), wide_like(s, 7, x)));
  const Value y = standardize_channels(s, x, own, rstd, parameter(s, 1, x, channels), parameter(s, 2, x, channels));
  return {reshape(y, s.traced(0).sizes), own.mean, rstd};
}

Results group_norm_backward(const Site& s) {
  const Type layout = grouped(s.traced(1), s.index(8));
  const Value x = reshape(widen(s.tensor(1)), layout.sizes);
  const Value gradient = reshape(expand(wide_like(s, 0, x), s.traced(1).sizes), layout.sizes);
  const Value mean = parameter(s, 2, x, only_axes(layout.sizes, 0, 2));
  const Value rstd = parameter(s, 3, x, only_axes(layout.sizes, 0, 2));
  const Value weight = parameter(s, 4, x, only_axes(layout.sizes, 1, 3));

  // One pass over the image gives two sums for each channel, and all else follows from those.
  const Reduction image(layout, axes_between(3, layout.rank()), s.hints());
  const Value sum = image.sum(gradient);
  const Value dot = image.sum(gradient * (x - mean));
  const Type sums{.sizes = sum.sizes(), .strides = contiguous_strides(sum.sizes())};
  const Reduction group(sums, {2}, s.hints());
  const Reduction batch(sums, {0}, s.hints());
  const Value for_x = channels_backward(gradient, x, mean, rstd, weight, group.sum(scaled(sum, weight)),
                                        group.sum(scaled(dot, weight)), group.count(x) * image.count(x));
  return {reshape(for_x, s.traced(1).sizes), batch.sum(dot * rstd), batch.sum(sum)};
}

Reduction all_but_channels(const Site& s, int input) {
  Axes axes = axes_between(2, s.traced(input).rank());
  axes.push_back(0);
  return {s.traced(input), axes, s.hints()};
}

// Of the arguments: input, weight, bias, running_mean, running_var, training, momentum, eps.
// The fourth and fifth results are the new running statistics.
Results batch_norm(const Site& s) {
  const Value x = widen(s.tensor(0));
  const auto per_channel = [&](int i) { return parameter(s, i, x, only_axes(x.sizes(), 1, 2)); };
  if (!s.flag(5)) {
    decline_if(!s.has(3) || !s.has(4));
    const Value mean = per_channel(3);
    const Value rstd = rsqrt(per_channel(4) + wide_like(s, 7, x));
    // Eager's CPU kernel scales and shifts.
    const bool is_exact = s.runs_gpu_kernels() && !is_half(s.traced(0).dtype);
    const auto normalize = is_exact ? normalize_channels : scale_and_shift_channels;
    return {normalize(x, mean, rstd, per_channel(1), per_channel(2)), mean, rstd, mean, per_channel(4)};
  }
  decline_if(product(x.sizes()) == 0);
  const Reduction batch = all_but_channels(s, 0);
  // A second pass costs less than running means if a GPU holds the channel in registers, or a CPU would need F64.
  const bool is_held = s.runs_gpu_kernels() ? batch.along_rows() && is_at_most(s, batch.extent(), kMostHeldInChannel)
                                            : !is_half(s.traced(0).dtype);
  const auto moments_of = is_held ? moments_for_norm : moments_in_one_pass;
  const Moments own = moments_of(s, batch, s.tensor(0), x.dtype());
  const Value rstd = rsqrt(own.deviation / batch.count(x) + wide_like(s, 7, x));
  const Value momentum = wide_like(s, 6, x);
  const auto blended = [&](int i, Value fresh) {
    return s.has(i) ? fma(momentum, fresh, (1 - momentum) * per_channel(i)) : Value();
  };
  return {standardize_channels(s, x, own, rstd, per_channel(1), per_channel(2)), own.mean, rstd, blended(3, own.mean),
          blended(4, own.deviation / (batch.count(x) - 1))};
}

// These forms update the running statistics in place, which their schemas do not say.
Results batch_norm_unless_updating(const Site& s) {
  decline_if(s.flag(5) && (s.has(3) || s.has(4)));
  return batch_norm(s);
}

// cuDNN's reserve comes before the running statistics. If it is not empty, the library must fill it.
Results batch_norm_with_reserve(const Site& s) {
  Results results = batch_norm(s);
  results.values.insert(results.values.begin() + 3, Value());
  return results;
}

// Of the arguments: gradient, input, weight, running_mean, running_var, mean, rstd, training, eps.
Results batch_norm_backward(const Site& s) {
  const Value x = widen(s.tensor(1));
  const auto per_channel = [&](int i) { return parameter(s, i, x, only_axes(x.sizes(), 1, 2)); };
  const bool training = s.flag(7);
  decline_if(training ? !s.has(5) || !s.has(6) : !s.has(3) || !s.has(4));
  const Value gradient = expand(wide_like(s, 0, x), x.sizes());
  const Value mean = per_channel(training ? 5 : 3);
  const Value rstd = training ? per_channel(6) : rsqrt(per_channel(4) + wide_like(s, 8, x));
  const Reduction batch = all_but_channels(s, 1);
  const Value sum = batch.sum(gradient);
  const Value dot = batch.sum(gradient * (x - mean));
  const Value weight = per_channel(2);
  if (!training) return {gradient * scaled(rstd, weight), dot * rstd, sum};
  const Value for_x =
      channels_backward(gradient, x, mean, rstd, weight, scaled(sum, weight), scaled(dot, weight), batch.count(x));
  return {for_x, dot * rstd, sum};
}

// The same op with other arguments: each is a position among the call's own, or one of these.
enum : int8_t { kAbsent = -1, kTrue = -2, kFalse = -3 };

Lowering with_arguments(Results (*lowering)(const Site&), const std::vector<int>& sources) {
  return [=](const Site& s) {
    std::vector<Argument> arguments;
    for (const int source : sources) {
      Argument& argument = arguments.emplace_back();
      if (source >= 0) argument = s.argument(source);
      if (source == kTrue || source == kFalse) argument.value = source == kTrue;
    }
    return lowering(s.part(arguments, s.results()));
  };
}

}  // namespace

void add_norms(Table& table) {
  table.add("native_layer_norm", layer_norm);
  table.add("native_layer_norm_backward", layer_norm_backward);
  table.add("_fused_rms_norm", rms_norm);
  table.add("_fused_rms_norm_backward", rms_norm_backward);
  table.add("native_group_norm", group_norm);
  table.add("native_group_norm_backward", group_norm_backward);

  table.add("_native_batch_norm_legit_functional", batch_norm);
  table.add("native_batch_norm cudnn_batch_norm", batch_norm_unless_updating);
  table.add("_native_batch_norm_legit_no_training", with_arguments(batch_norm, {0, 1, 2, 3, 4, kFalse, 5, 6}));
  table.add("_native_batch_norm_legit.no_stats", with_arguments(batch_norm, {0, 1, 2, kAbsent, kAbsent, 3, 4, 5}));
  table.add("_batch_norm_with_update_functional",
            with_arguments(batch_norm_with_reserve, {0, 1, 2, 3, 4, kTrue, 5, 6}));
  table.add("native_batch_norm_backward batch_norm_backward", batch_norm_backward);
  table.add("cudnn_batch_norm_backward", with_arguments(batch_norm_backward, {1, 0, 2, 3, 4, 5, 6, kTrue, 7}));
}

}  // namespace cupola::lowering
