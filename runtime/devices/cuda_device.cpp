#include "runtime/devices/cuda_device.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/SmallVector.h>

#include <array>
#include <limits>

#include "ir/error.h"
#include "kernels/cuda/print.h"
#include "runtime/devices/cuda_driver.h"
#include "runtime/devices/cuda_modules.h"
#include "runtime/devices/nvrtc.h"
#include "runtime/support/files.h"
#include "runtime/support/option_parsing.h"

namespace cupola {
namespace {

constexpr size_t kMostTensorMaps = 16;  // Two for each product of the largest matmul kernel.
constexpr int kLargestPortableCluster = 8;
constexpr int kFirstDriverThatCapturesEarlyLaunches = 12030;

// Makes `context` current. A thread that had none, as autograd's may not, keeps it, as it would after a runtime call.
class ContextScope {
 public:
  ContextScope(const CudaDriver& driver, void* context) : driver_(driver) {
    void* current = nullptr;
    driver.check(driver.get_context(&current), "find its context");
    if (current == context) return;
    driver.check(driver.set_context(context), "enter its context");
    previous_ = current;
  }
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope() {
    if (previous_) driver_.set_context(previous_);
  }

 private:
  const CudaDriver& driver_;
  void* previous_ = nullptr;
};

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(int index)
      : driver_(cuda_driver()),
        device_(c10::kCUDA, static_cast<c10::DeviceIndex>(index)),
        streams_(c10::impl::getDeviceGuardImpl(c10::kCUDA)) {
    int handle = 0;
    driver_.check(driver_.get_device(&handle, index), fmt::format("find GPU {}", index));
    driver_.check(driver_.retain_primary_context(&context_, handle), "make a context");
    const auto attribute = [&](int which) {
      int value = 0;
      driver_.check(driver_.get_device_attribute(&value, which, handle), "describe the GPU");
      return value;
    };
    target_ = Target::cuda(
        10 * attribute(CudaDriver::kComputeCapabilityMajor) + attribute(CudaDriver::kComputeCapabilityMinor),
        attribute(CudaDriver::kMultiprocessorCount));
    target_.has_warp_groups &= flag_from(environment("CUPOLA_WGMMA")) != false;
    int version = 0;
    driver_.check(driver_.get_version(&version), "tell its version");
    launches_early_ = waits_for_predecessor(target_) && version >= kFirstDriverThatCapturesEarlyLaunches;
    std::array<char, 256> name = {};
    driver_.check(driver_.get_device_name(name.data(), name.size() - 1, handle), "name the GPU");
    require_supported_gpu(name.data(), target_);
    fingerprint_ = fmt::format("{}\n{}", name.data(), nvrtc_fingerprint(target_, exact_reads_));
  }

  Target target() const override { return target_; }
  std::string fingerprint() const override { return fingerprint_; }
  std::string compile(const KernelSource& source) const override {
    return compile_cuda(source.text(), target_, exact_reads_).binary;
  }

  std::shared_ptr<const Module> load(const std::string& binary, const KernelSource& source) const override {
    const ContextScope scope(driver_, context_);
    const RelaxedCapture relaxed(driver_);
    std::vector<std::string> names;
    names.reserve(source.phases.size());
    for (const Phase& phase : source.phases) names.push_back(phase.function);
    std::shared_ptr<const Module> module = modules_.load(binary, names);
    for (size_t i = 0; i < names.size(); ++i) {
      void* function = static_cast<const CudaFunction*>(module->functions[i])->handle;
      if (const int bytes = source.phases[i].shared_bytes; bytes > 0) {
        driver_.check(driver_.set_function_attribute(function, CudaDriver::kMostDynamicSharedBytes, bytes),
                      "give a kernel its shared memory");
      }
      if (source.phases[i].cluster > kLargestPortableCluster) {
        driver_.check(driver_.set_function_attribute(function, CudaDriver::kNonPortableClusterSizeAllowed, 1),
                      "allow a large cluster");
      }
    }
    return module;
  }

  void launch(const Launch& launch, std::span<const uint64_t> words) const override {
    if (launch.blocks > std::numeric_limits<int32_t>::max()) fail("{} blocks are too many for a grid", launch.blocks);
    // For a kernel that takes a table, the driver copies all the words from the first of these.
    c10::SmallVector<void*, 64> parameters;
    for (const uint64_t& word : words) parameters.push_back(const_cast<uint64_t*>(&word));
    const ContextScope scope(driver_, context_);
    std::array<CudaDriver::EncodedMap, kMostTensorMaps> maps;
    for (size_t i = 0; i < launch.tensor_maps.size(); ++i) {
      encode(launch.tensor_maps[i], maps.at(i));
      parameters.push_back(&maps[i]);
    }
    static constexpr CudaDriver::LaunchAttribute kEarly = {CudaDriver::kProgrammaticStreamSerialization, {1}};
    const CudaDriver::LaunchConfig config = {.grid = {static_cast<unsigned>(launch.blocks), 1, 1},
                                             .block = {static_cast<unsigned>(launch.threads), 1, 1},
                                             .shared_bytes = static_cast<unsigned>(launch.shared_bytes),
                                             .stream = current_stream(),
                                             .attributes = &kEarly,
                                             .attribute_count = launches_early_ ? 1U : 0U};
    const auto& function = *static_cast<const CudaFunction*>(launch.function);
    modules_.note_launch(function, config.stream);
    driver_.check(driver_.launch_kernel(&config, function.handle, parameters.data(), nullptr), "launch a kernel");
  }

  bool is_capturing() const override {
    void* stream = current_stream();
    const ContextScope scope(driver_, context_);
    int status = CudaDriver::kCaptureStatusNone;
    // The question fails on the legacy stream while a stream that waits for it is capturing.
    return driver_.get_capture_status(stream, &status) != 0 || status != CudaDriver::kCaptureStatusNone;
  }

 private:
  void encode(const TensorMap& map, CudaDriver::EncodedMap& encoded) const {
    const TensorMapOf<int64_t>& layout = *map.layout;
    constexpr std::array<unsigned, 5> kSteps = {1, 1, 1, 1, 1};
    std::array<uint64_t, kSteps.size()> extents = {};
    std::array<uint64_t, kSteps.size()> strides = {};
    std::ranges::copy(layout.extents, extents.begin());
    std::ranges::transform(layout.strides, strides.begin(),
                           [&](int64_t stride) { return stride * layout.element_bytes; });
    auto box = kSteps;
    std::ranges::copy(layout.box, box.begin());
    const int type = layout.element_bytes == 1 ? CudaDriver::kTensorMapOfBytes : CudaDriver::kTensorMapOfShorts;
    driver_.check(driver_.encode_tensor_map(&encoded, type, layout.extents.size(), map.first, extents.data(),
                                            strides.data(), box.data(), kSteps.data(), 0, CudaDriver::kSwizzle128Bytes,
                                            CudaDriver::kPromote256Bytes, 0),
                  "describe a kernel's operand");
  }

  void* current_stream() const { return streams_->getStream(device_).native_handle(); }

  const CudaDriver& driver_;
  mutable CudaModules modules_{driver_};
  c10::Device device_;
  const c10::impl::DeviceGuardImplInterface* streams_;
  void* context_ = nullptr;
  Target target_;
  std::string fingerprint_;
  bool launches_early_ = false;
  bool exact_reads_ = allocations_are_exact();
};

}  // namespace

std::shared_ptr<const Device> make_cuda_device(int index) { return std::make_shared<CudaDevice>(index); }

}  // namespace cupola
