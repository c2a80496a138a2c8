#include "backend/passes/layouts/channels_last.h"

#include <ATen/Context.h>

#include <algorithm>

namespace cupola::passes {
namespace {

// What cuDNN gains and loses with the channels last, as shares of its time. Inductor's source gives these averages.
constexpr double kGainOfDense = 0.2;
constexpr double kLossOfGrouped = 0.36;
// On the CPU, a filter that leaves the cache costs twice as much to copy as an image of its size does to convert.
constexpr int64_t kCachedFilterBytes = 1 << 20;
constexpr double kCostOfFilterCopy = 2;
constexpr int64_t kFewestChannelsInTf32 = 16;

// For one image, so that the choice is the same in any batch.
double multiplications(const Convolution& convolution, Tensor output, Sizes hints) {
  const Shape& sizes = convolution.is_transposed ? convolution.input.sizes : output.sizes();
  const Index pixels = product({sizes.begin() + Convolution::kFirstAxis, sizes.end()});
  return static_cast<double>(pixels.evaluate(hints)) *
         static_cast<double>(product(convolution.weight.sizes).evaluate(hints));
}

// The elements of images that oneDNN no longer converts, less the cost of copying the filter in each call.
double conversions_saved(const Convolution& convolution, Tensor output, Sizes hints, const PassContext& context) {
  const auto elements = [&](const Shape& sizes) {
    return product({sizes.begin() + (context.options.batch_invariant ? 1 : 0), sizes.end()}).evaluate(hints);
  };
  const auto images = static_cast<double>(elements(convolution.input.sizes) + elements(output.sizes()));
  const Type& filter = convolution.weight;
  const int64_t weights = product(filter.sizes).evaluate(hints);
  const bool lies_last = filter.strides[Convolution::kChannels] == 1 || filter.sizes[Convolution::kChannels] == 1;
  if (context.filters_are_fixed || lies_last || weights * size_of(filter.dtype) <= kCachedFilterBytes) return images;
  return images - kCostOfFilterCopy * static_cast<double>(weights);
}

}  // namespace

std::optional<Convolution> convolution_at(const Uses& uses, const TraceCall& call) {
  if (!is_convolution(call.call.op)) return std::nullopt;
  return convolution_of(call.call.arguments, [&](int id) -> const Type& { return uses.tensor(id).type(); });
}

Axes channels_last(int rank) {
  Axes order = all_axes(rank);
  std::rotate(order.begin() + Convolution::kChannels, order.begin() + Convolution::kFirstAxis, order.end());
  return order;
}

bool suits_channels_last(const Convolution& convolution, const Target& target) {
  const DType dtype = convolution.input.dtype;
  const int rank = convolution.input.rank();
  if (dtype == DType::F64 || rank < 4 || rank > 5) return false;
  if (!target.is_cuda) return rank == 4 && at::hasMKLDNN() && at::globalContext().userEnabledMkldnn();
  // Tensor cores read this layout, and cuDNN transposes any other to it and back.
  if (!at::globalContext().userEnabledCuDNN()) return false;
  if (dtype == DType::F16) return target.architecture >= 70;
  // In eager's layout so few channels get no tensor cores, so moving them would only lose digits to TF32.
  const Shape& filter = convolution.weight.sizes;
  const bool is_narrow = is_nonnegative(kFewestChannelsInTf32 - 1 - max(filter[0], filter[1]));
  if (dtype == DType::F32 && is_narrow) return false;
  return target.architecture >= 80 && (dtype == DType::BF16 || at::globalContext().allowTF32CuDNN(at::Float32Op::CONV));
}

bool channels_last_pays(const Uses& uses, const PassContext& context) {
  double gain = 0;
  for (const TraceCall& call : uses.trace().calls) {
    const std::optional<Convolution> convolution = convolution_at(uses, call);
    if (!convolution || convolution->is_depthwise()) continue;
    // With no kernels, each copy between the layouts would be made.
    if (convolution->input.place.is_cpu() && !context.lowering->cpu_kernels) return false;
    const Target target = context.target_at(convolution->input.place);
    const auto output = convolution->is_backward ? uses.argument(call, 0) : uses.result(call);
    if (!output || !suits_channels_last(*convolution, target)) continue;
    if (!target.is_cuda) {
      gain += conversions_saved(*convolution, *output, uses.trace().hints, context);
      continue;
    }
    const bool loses = convolution->groups != 1;
    // In fp32, cuDNN has been seen to take thirty times as long over one of these.
    if (loses && convolution->input.dtype == DType::F32) return false;
    gain += (loses ? -kLossOfGrouped : kGainOfDense) * multiplications(*convolution, *output, uses.trace().hints);
  }
  return gain > 0;
}

}  // namespace cupola::passes
