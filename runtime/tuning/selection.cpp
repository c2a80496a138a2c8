#include "runtime/tuning/selection.h"

#include <fmt/format.h>

#include "runtime/tuning/autotune.h"
#include "scheduler/description.h"
#include "scheduler/tuning/traffic.h"

namespace cupola {
namespace {

std::vector<Schedule> candidate_schedules(const Demand& demand, const TuningPolicy& policy) {
  const Kernel& kernel = demand.variants->kernel();
  const Target target = demand.variants->device()->target();
  std::vector<Schedule> schedules = demand.variants->device()->schedules(kernel, demand.situation);
  if (schedules.size() == 1) return schedules;
  const int64_t bytes = bytes_moved(demand.variants->graph(), kernel, demand.situation.sizes);
  schedules.resize(std::min(schedules.size(), policy.variants_to_time(kernel, bytes, target)));
  return schedules;
}

// The first variant's text stands for the kernel, so a model's repeated layers share one job.
std::string autotune_key(const Demand& demand, uint64_t first_text, const std::vector<Schedule>& schedules) {
  const Kernel& kernel = demand.variants->kernel();
  const Sizes symbols = demand.situation.sizes;
  const Device& device = *demand.variants->device();
  std::string key = fmt::format("{}\n{:x}", device.fingerprint(), first_text);
  for (const Index& extent : extents_of(kernel)) key += fmt::format(" {}", size_class(extent.evaluate(symbols)));
  for (const Schedule& schedule : schedules) {
    const ScheduleDescription description = describe(kernel, schedule, device.target(), symbols);
    key += fmt::format("\n{}: {}", description.family, description.layout);
  }
  return key;
}

}  // namespace

std::vector<Selection> select_variants(std::span<const Demand> demands, const TuningPolicy& policy) {
  std::vector<Selection> selections(demands.size());
  std::vector<VariantRequest> requests;
  std::vector<Selection*> askers;
  for (size_t i = 0; i < demands.size(); ++i) {
    Variants& variants = *demands[i].variants;
    const std::vector<Schedule> schedules = candidate_schedules(demands[i], policy);
    VariantRequest first(variants, schedules.front());
    std::optional<size_t> winner = 0;
    if (schedules.size() > 1) {
      selections[i].autotune_key = autotune_key(demands[i], first.text_checksum, schedules);
      winner = cached_autotune_result(selections[i].autotune_key, schedules.size());
    }
    // The first is built even if it has lost, or each new size would print its text again for the key.
    requests.push_back(std::move(first));
    askers.push_back(winner.value_or(0) == 0 ? &selections[i] : nullptr);
    for (size_t k = 1; k < schedules.size(); ++k) {
      if (winner.value_or(k) == k) requests.emplace_back(variants, schedules[k]);
    }
    askers.resize(requests.size(), &selections[i]);
  }
  const std::vector<const Variant*> candidates = build_variants(std::move(requests));
  for (size_t i = 0; i < candidates.size(); ++i) {
    if (askers[i]) askers[i]->candidates.push_back(candidates[i]);
  }
  return selections;
}

}  // namespace cupola
