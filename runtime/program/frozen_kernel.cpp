#include "runtime/program/frozen_kernel.h"

#include <cstring>

namespace cupola {

FrozenKernel::FrozenKernel(const Variants& variants, const Variant& variant, Sizes symbols,
                           const Neighbours& neighbours)
    : device_(variants.device().get()), words_(variant.parameters.size()) {
  for (int word = 0; word < std::ssize(words_); ++word) {
    const Parameter& parameter = variant.parameters[word];
    switch (parameter.kind) {
      case Parameter::Kind::Pointer: {
        const Buffer& buffer = variants.body().buffers[parameter.buffer];
        pointers_.push_back({word, parameter.buffer, buffer.offset * size_of(buffer.dtype)});
        break;
      }
      case Parameter::Kind::Overlap: overlap_word_ = word; break;
      case Parameter::Kind::Value: {
        const int bytes = size_of(variants.body().buffers[parameter.buffer].dtype);
        values_.push_back({word, parameter.buffer, bytes, bytes * parameter.index.evaluate(symbols)});
        break;
      }
      case Parameter::Kind::Size: words_[word] = parameter.index.evaluate(symbols); break;
      case Parameter::Kind::Divisor: words_[word] = divisor_word(parameter.index.evaluate(symbols)); break;
      case Parameter::Kind::Workspace:
        workspace_word_ = word;
        workspace_bytes_ = variant.workspace_bytes.evaluate(symbols);
        break;
    }
  }
  for (const TensorMapSource& map : variant.tensor_maps) {
    TensorMapOf<int64_t>& frozen = tensor_maps_.emplace_back(
        TensorMapOf<int64_t>{.buffer = map.buffer, .element_bytes = map.element_bytes, .box = map.box});
    const auto evaluate = [&](const Index& index) { return index.evaluate(symbols); };
    frozen.offset = evaluate(map.offset) + variants.body().buffers[map.buffer].offset;
    std::ranges::transform(map.extents, std::back_inserter(frozen.extents), evaluate);
    std::ranges::transform(map.strides, std::back_inserter(frozen.strides), evaluate);
  }
  for (size_t i = 0; i < variant.phases.size(); ++i) {
    const Phase& phase = variant.phases[i];
    const int64_t blocks = phase.blocks.evaluate(symbols);
    if (blocks <= 0) continue;
    launches_.emplace_back(Launch{variant.module->functions[i], blocks, phase.threads, phase.cluster,
                                  phase.grain.evaluate(symbols), phase.shared_bytes},
                           0);
  }
  for (size_t i = 0; i < launches_.size(); ++i) {
    launches_[i].second = neighbours.overlap_of(i, launches_.size(), launches_[i].first.blocks);
  }
}

void FrozenKernel::run(std::span<const void* const> buffers, c10::Allocator* allocator) const {
  Words words = words_;
  for (const Pointer& pointer : pointers_)
    words[pointer.word] = reinterpret_cast<uintptr_t>(buffers[pointer.buffer]) + pointer.byte_offset;
  for (const Value& value : values_) {
    const auto* first = static_cast<const char*>(buffers[value.buffer]);
    if (first) std::memcpy(&words[value.word], first + value.byte_offset, value.bytes);
  }
  // It may be freed as soon as the launches are queued: the allocator reuses it only later on the same stream.
  c10::DataPtr workspace;
  if (workspace_bytes_ > 0) {
    workspace = allocator->allocate(workspace_bytes_);
    words[workspace_word_] = reinterpret_cast<uintptr_t>(workspace.get());
  }
  c10::SmallVector<TensorMap, 8> maps;
  for (const TensorMapOf<int64_t>& map : tensor_maps_) {
    maps.push_back({static_cast<const char*>(buffers[map.buffer]) + map.offset * map.element_bytes, &map});
  }
  for (auto [launch, overlap] : launches_) {
    launch.tensor_maps = {maps.data(), maps.size()};
    if (overlap_word_ >= 0) words[overlap_word_] = overlap;
    device_->launch(launch, {words.data(), words.size()});
  }
}

}  // namespace cupola
