#include "runtime/selection.h"

#include <fmt/format.h>

#include "runtime/contest.h"
#include "runtime/traffic.h"

namespace cupola {
namespace {

std::vector<Schedule> contending_schedules(const Demand& demand, const TuningPolicy& policy) {
  const Kernel& kernel = demand.variants->kernel();
  const Target target = demand.variants->device()->target();
  std::vector<Schedule> schedules = demand.variants->device()->schedules(kernel, demand.situation);
  if (schedules.size() == 1) return schedules;
  const int64_t bytes = bytes_moved(demand.variants->graph(), kernel, demand.situation.sizes);
  schedules.resize(std::min(schedules.size(), policy.contenders(kernel, bytes, target)));
  return schedules;
}

// The first variant's text stands for the kernel, so a model's repeated layers share one contest.
std::string contest_key(const Demand& demand, const Variant& first, const std::vector<Schedule>& schedules) {
  const Kernel& kernel = demand.variants->kernel();
  const Sizes symbols = demand.situation.sizes;
  std::string key =
      fmt::format("{}\n{:x} {} {}", demand.variants->device()->fingerprint(), first.text_checksum,
                  size_class(kernel.rows.evaluate(symbols)), size_class(kernel.columns.evaluate(symbols)));
  for (const Schedule& schedule : schedules) {
    key += fmt::format("\n{} {} {} {} {} {} {} {}", name_of(schedule.family), schedule.vector, schedule.steps,
                       schedule.threads, schedule.lanes, schedule.cluster, schedule.ahead, schedule.resident);
  }
  return key;
}

}  // namespace

std::vector<Selection> select_variants(std::span<const Demand> demands, const TuningPolicy& policy) {
  std::vector<std::vector<Schedule>> schedules;
  std::vector<VariantRequest> requests;
  for (const Demand& demand : demands) {
    requests.push_back({demand.variants, schedules.emplace_back(contending_schedules(demand, policy)).front()});
  }
  const std::vector<const Variant*> firsts = build_variants(requests);

  std::vector<Selection> selections(demands.size());
  std::vector<Selection*> askers;
  requests.clear();
  for (size_t i = 0; i < demands.size(); ++i) {
    Selection& selection = selections[i];
    if (schedules[i].size() == 1) {
      selection.contenders = {firsts[i]};
      continue;
    }
    selection.contest_key = contest_key(demands[i], *firsts[i], schedules[i]);
    const std::optional<size_t> winner = recall_winner(selection.contest_key, schedules[i].size());
    for (size_t k = 0; k < schedules[i].size(); ++k) {
      if (winner && k != winner) continue;
      requests.push_back({demands[i].variants, schedules[i][k]});
      askers.push_back(&selection);
    }
  }
  const std::vector<const Variant*> contenders = build_variants(requests);
  for (size_t i = 0; i < contenders.size(); ++i) askers[i]->contenders.push_back(contenders[i]);
  return selections;
}

}  // namespace cupola
