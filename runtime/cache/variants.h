#pragma once

#include <list>
#include <memory>
#include <span>
#include <vector>

#include "ir/graph/graph.h"
#include "runtime/devices/device.h"
#include "runtime/support/fork_safe_mutex.h"

namespace cupola {

// A kernel, compiled for one schedule.
struct Variant {
  Schedule schedule;
  std::vector<Parameter> parameters;
  std::vector<Phase> phases;
  std::shared_ptr<const Module> module;
  Index workspace_bytes;
  uint64_t text_checksum = 0;
  std::vector<TensorMapSource> tensor_maps;
};

// The variants of one kernel that have been needed so far. They are never moved or dropped.
class Variants {
 public:
  // `graph` and `kernel` must outlive it.
  Variants(const Graph& graph, const Kernel& kernel, std::shared_ptr<const Device> device)
      : graph_(graph), kernel_(kernel), body_(body_of(kernel)), device_(std::move(device)) {}

  const Graph& graph() const { return graph_; }
  const Kernel& kernel() const { return kernel_; }
  const KernelBody& body() const { return body_; }
  const std::shared_ptr<const Device>& device() const { return device_; }

  const Variant* find(const Schedule& schedule) const;
  const Variant* add(Variant variant);

 private:
  const Graph& graph_;
  const Kernel& kernel_;
  const KernelBody& body_;
  std::shared_ptr<const Device> device_;
  mutable ForkSafeMutex mutex_;
  std::list<Variant> variants_;
};

// A variant that is there already, or else its text.
struct VariantRequest {
  VariantRequest(Variants& variants, Schedule schedule);

  Variants* variants;
  Schedule schedule;
  const Variant* built;
  KernelSource source;
  uint64_t text_checksum;
};

// Gives the variant for each request. Those that are new are compiled together.
std::vector<const Variant*> build_variants(std::vector<VariantRequest> requests);

}  // namespace cupola
