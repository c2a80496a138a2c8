#include "runtime/cache/variants.h"

#include <algorithm>

#include "runtime/cache/kernel_cache.h"
#include "runtime/cache/kernel_failure.h"
#include "runtime/support/files.h"

namespace cupola {
namespace {

[[noreturn]] void rethrow_as_kernel_failure() try { throw; } catch (const Error& error) {
  throw KernelFailure(error.what());
} catch (const std::logic_error& bug) {
  throw KernelFailure(bug.what());
}

}  // namespace

const Variant* Variants::find(const Schedule& schedule) const {
  const std::lock_guard lock(mutex_);
  const auto found = std::ranges::find(variants_, schedule, &Variant::schedule);
  return found == variants_.end() ? nullptr : &*found;
}

const Variant* Variants::add(Variant variant) {
  const std::lock_guard lock(mutex_);
  return &variants_.emplace_back(std::move(variant));
}

VariantRequest::VariantRequest(Variants& variants, Schedule schedule) try
    : variants(&variants),
      schedule(std::move(schedule)),
      built(variants.find(this->schedule)),
      source(built ? KernelSource() : print_kernel(variants.kernel(), this->schedule, variants.device()->target())),
      text_checksum(built ? built->text_checksum : checksum(source.text())) {
} catch (...) {
  rethrow_as_kernel_failure();
}

std::vector<const Variant*> build_variants(std::vector<VariantRequest> requests) try {
  std::vector<KernelRequest> missing;
  for (VariantRequest& request : requests) {
    if (!request.built) missing.push_back({request.variants->device(), std::move(request.source)});
  }
  load_kernels(missing);

  std::vector<const Variant*> answers;
  for (auto next = missing.begin(); VariantRequest & request : requests) {
    if (answers.emplace_back(request.built)) continue;
    auto& [device, source, module] = *next++;
    answers.back() = request.variants->add({std::move(request.schedule), std::move(source.parameters),
                                            std::move(source.phases), std::move(module), source.workspace_bytes,
                                            request.text_checksum, std::move(source.tensor_maps)});
  }
  return answers;
} catch (...) {
  rethrow_as_kernel_failure();
}

}  // namespace cupola
