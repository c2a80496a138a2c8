// Tensor cores take channels in long runs, so the library is slow at a network's first convolution, of three channels.
// Here the pixels of one row of a window become the channels of one pixel, and the filter a single column.
#include "backend/passes/layouts/channels_last.h"
#include "backend/passes/toolkit/rewriter.h"

namespace cupola::passes {
namespace {

constexpr int64_t kChannelsInPixel = 4;
constexpr int64_t kPixelsInRun = 4;
// Below these, gathering the rows takes as long as it saves.
constexpr int64_t kNarrowestWindow = 5;
constexpr int64_t kFewestPixels = 1 << 10;  // For each multiprocessor.
constexpr int64_t kWidestWindow = 16;

bool pays_to_fold(const Convolution& convolution, const Target& target, Sizes hints) {
  if (target.architecture < 80 || !is_half(convolution.input.dtype) || convolution.axes.size() != 2) return false;
  if (convolution.is_transposed || convolution.groups != 1 || convolution.has_disjoint_windows()) return false;
  const Shape& image = convolution.input.sizes;
  const Convolution::Axis& across = convolution.axes[1];
  return image[1].constant().value_or(kChannelsInPixel + 1) <= kChannelsInPixel && across.dilation == 1 &&
         across.stride > 1 && across.width >= kNarrowestWindow && across.width <= kWidestWindow &&
         (image[0] * image[2] * image[3]).evaluate(hints) >= kFewestPixels * target.multiprocessors;
}

class Folder {
 public:
  Folder(Rewriter& r, const TraceCall& call, const Convolution& convolution)
      : r_(r),
        call_(call),
        convolution_(convolution),
        across_(convolution.axes[1]),
        pixels_(ceil_div(across_.width, kPixelsInRun) * kPixelsInRun) {}

  void forward(Tensor output) {
    const std::vector<Argument> arguments = folded_arguments(output.size(3));
    r_.replace(output, r_.emit(call_.call.op, arguments, dense_type(output, output.sizes(), order_)));
  }

  void backward(Tensor of_weight) {
    const Tensor gradient = operand(0);
    std::vector<Argument> arguments = folded_arguments(gradient.size(3));
    if (gradient.strides() != dense_strides(gradient.sizes(), order_))
      arguments[0] = r_.copy(gradient, dense_strides(gradient.sizes(), order_));
    const Shape sizes = {of_weight.size(0), pixels_ * kChannelsInPixel, of_weight.size(2), 1};
    std::vector<std::optional<Type>> types = {{}, dense_type(of_weight, sizes, order_), {}};
    const std::optional<Tensor> of_bias = r_.result(call_, Convolution::kOfBias);
    if (of_bias) types[Convolution::kOfBias] = of_bias->type();
    arguments.back() = {Argument::List{{false}, {true}, {of_bias.has_value()}}};
    const std::vector<std::optional<Tensor>> results = r_.emit_some(call_.call.op, std::move(arguments), types);
    const Tensor folded = results[Convolution::kOfWeight].value();
    r_.replace(of_weight,
               r_.view({folded, of_weight.sizes(), {folded.stride(0), 1, folded.stride(2), kChannelsInPixel}}));
    if (of_bias) r_.replace(*of_bias, results[Convolution::kOfBias].value());
  }

 private:
  Tensor operand(int position) const { return r_.argument(call_, position).value(); }

  // With whole pixels, and so many columns before and after.
  Tensor padded(Tensor x, int64_t before, int64_t after) {
    const Shape sizes = {x.size(0), kChannelsInPixel, x.size(2), x.size(3) + before + after};
    return r_.emit("aten::constant_pad_nd", {x, list_of({before, after, 0, 0, 0, kChannelsInPixel - x.size(1)})},
                   dense_type(x, sizes, order_));
  }

  View rows_of(Tensor x, const Index& windows) const {
    return {x,
            {x.size(0), pixels_ * kChannelsInPixel, x.size(2), windows},
            {x.stride(0), 1, x.stride(2), across_.stride * kChannelsInPixel}};
  }

  // The pixels past a window's end are cleared, since a zero in the filter would not hide an infinity.
  Tensor gathered(Tensor image, const Index& windows) {
    const Tensor whole = padded(image, across_.padding, across_.padding + pixels_ - across_.width);
    const Tensor rows = r_.view(rows_of(whole, windows));
    Type numbers = dense_type(image, {rows.size(1)});
    numbers.dtype = DType::I64;
    const Tensor channel = r_.emit("aten::arange", {{rows.size(1)}}, numbers);
    const Tensor is_past =
        r_.pointwise("aten::ge.Scalar", {channel, {Index(across_.width * kChannelsInPixel)}}, DType::Bool);
    return r_.emit("aten::masked_fill.Scalar", {rows, r_.view({is_past, {rows.size(1), 1, 1}, {1, 1, 1}}), {0.0}},
                   dense_type(image, rows.sizes(), order_));
  }

  std::vector<Argument> folded_arguments(const Index& windows) {
    const Convolution::Axis& down = convolution_.axes[0];
    const Tensor filter = padded(operand(convolution_.weight_position()), 0, pixels_ - across_.width);
    View column = rows_of(filter, 1);
    column.strides = dense_strides(column.sizes, order_);
    std::vector<Argument> arguments = call_.call.arguments;
    arguments[convolution_.input_position()] = gathered(operand(convolution_.input_position()), windows);
    arguments[convolution_.weight_position()] = r_.view(column);
    int position = convolution_.bias_position();
    for (const Shape& setting : {Shape{down.stride, 1}, Shape{down.padding, 0}, Shape{down.dilation, 1}})
      arguments[++position] = list_of(setting);
    return arguments;
  }

  Rewriter& r_;
  const TraceCall& call_;
  const Convolution& convolution_;
  Convolution::Axis across_;
  int64_t pixels_;
  Axes order_ = channels_last(4);
};

}  // namespace

Trace fold_windows(Trace trace, const PassContext& context) {
  if (convolution_choice(context) == KernelChoice::Library) return trace;
  return rewrite(std::move(trace), [&](Rewriter& r, const TraceCall& call) {
    const std::optional<Convolution> convolution = convolution_at(r, call);
    if (!convolution || !pays_to_fold(*convolution, context.target_at(convolution->input.place), r.hints())) return;
    const std::optional<Tensor> first = r.result(call);
    if (!convolution->is_backward) {
      if (first) Folder(r, call, *convolution).forward(*first);
    } else if (const std::optional<Tensor> of_weight = r.result(call, Convolution::kOfWeight); of_weight && !first) {
      Folder(r, call, *convolution).backward(*of_weight);
    }
  });
}

}  // namespace cupola::passes
