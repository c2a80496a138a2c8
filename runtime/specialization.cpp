#include "runtime/specialization.h"

#include <c10/core/GradMode.h>
#include <fmt/ranges.h>

#include "ir/error.h"
#include "runtime/counters.h"
#include "runtime/log.h"
#include "runtime/selection.h"

namespace cupola {
namespace {

// Foresees where each slot's tensor will start, relative to an aligned address, so that a segment's kernels can all be
// compiled at once. A wrong guess costs another compile, never a wrong result.
class Offsets {
 public:
  Offsets(const SlotMap& map, const Slots& slots) : map_(map), slots_(slots), of_views_(map.size()) {}

  void add_view(NodeId view, NodeId base, int64_t bytes) { of_views_[map_.position(view)] = of(base) + bytes; }

  std::vector<bool> aligned(const Kernel& kernel) const {
    std::vector<bool> result;
    result.reserve(kernel.buffers.size());
    for (const Buffer& buffer : kernel.buffers) result.push_back(buffer.by_value || is_aligned(of(buffer.slot)));
    return result;
  }

 private:
  int64_t of(NodeId slot) const {
    const c10::IValue& value = slots_[slot];
    if (!value.isTensor() || !value.toTensor().has_storage()) return of_views_[map_.position(slot)];
    return value.toTensor().storage_offset() * value.toTensor().element_size();
  }

  const SlotMap& map_;
  const Slots& slots_;
  std::vector<int64_t> of_views_;
};

class Allocators {
 public:
  c10::Allocator* at(Place place) {
    const auto [entry, is_new] = known_.try_emplace(device_of(place));
    if (is_new) entry->second = allocator_at(entry->first);
    return entry->second;
  }

 private:
  std::unordered_map<c10::Device, c10::Allocator*> known_;
};

}  // namespace

Specialization::Specialization(LinkedPlan& linked, const Segment& segment, std::vector<int64_t> symbols,
                               const Slots& slots)
    : plan_(linked.plan),
      graph_(linked.plan.graph),
      symbols_(std::move(symbols)),
      arrivals_(arrivals_of(segment.arrivals, linked.slot_map)) {
  Offsets offsets(linked.slot_map, slots);
  Allocators allocators;
  std::vector<Demand> demands;
  std::vector<KernelStep*> demanding;
  actions_.reserve(segment.steps.size());
  for (const Step& step : segment.steps) {
    switch (step.kind) {
      case Step::Kind::Allocate:
        actions_.emplace_back(Allocate{step.slot, step.reuse, {step.type, symbols_}, allocators.at(step.type.place)});
        break;
      case Step::Kind::View: {
        const Node& node = graph_[step.slot];
        View view{step.slot, node.operands[0], {node.type, symbols_}, node.index.evaluate(symbols_)};
        offsets.add_view(view.slot, view.base, view.offset * view.layout.element_bytes());
        actions_.emplace_back(std::move(view));
        break;
      }
      case Step::Kind::Call: actions_.emplace_back(freeze(linked.calls.at(step.slot), linked.slot_map)); break;
      case Step::Kind::Free: actions_.emplace_back(Free{step.slot}); break;
      case Step::Kind::Launch: {
        Variants& variants = linked.variants[step.kernel];
        const Kernel& kernel = variants.kernel();
        if (!has_work(kernel, symbols_)) break;
        auto launch = std::make_unique<KernelStep>(variants, symbols_, linked.policy, allocators.at(kernel.place));
        demands.push_back({&variants, {symbols_, offsets.aligned(kernel)}});
        demanding.push_back(launch.get());
        actions_.emplace_back(std::move(launch));
        break;
      }
    }
    steps_.resize(actions_.size(), &step);
  }
  if (!symbols_.empty()) log_message(LogLevel::Debug, "first call with the sizes {}", fmt::join(symbols_, ", "));
  std::vector<Selection> chosen = select_variants(demands, linked.policy);
  for (size_t i = 0; i < demands.size(); ++i) demanding[i]->expect(demands[i].situation.aligned, std::move(chosen[i]));
  count(Counter::Specializations);
}

Specialization::Invoke Specialization::freeze(const LinkedCall& call, const SlotMap& slot_map) const {
  Invoke invoke{&call, call.call.freeze(symbols_)};
  if (!call.ends_segment) invoke.results = arrivals_of(call.results, slot_map);
  return invoke;
}

std::vector<Arrival> Specialization::arrivals_of(const std::vector<NodeId>& nodes, const SlotMap& slot_map) const {
  std::vector<Arrival> arrivals;
  arrivals.reserve(nodes.size());
  for (const NodeId id : nodes) arrivals.emplace_back(graph_, id, slot_map.use(id), symbols_);
  return arrivals;
}

void Specialization::run(Frame& frame) const {
  for (const Arrival& arrival : arrivals_) arrival.admit(frame.slots);
  for (const Action& action : actions_) std::visit([&](const auto& which) { perform(which, frame); }, action);
}

void Specialization::run(Frame& frame, const StepObserver& observer) const {
  for (const Arrival& arrival : arrivals_) arrival.admit(frame.slots);
  for (size_t i = 0; i < actions_.size(); ++i) {
    const auto perform_it = [&] { std::visit([&](const auto& which) { perform(which, frame); }, actions_[i]); };
    const Step& step = *steps_[i];
    if (step.kind == Step::Kind::Launch || step.kind == Step::Kind::Call) {
      observer(plan_, step, frame.slots, perform_it);
    } else {
      perform_it();
    }
  }
}

void Specialization::perform(const Allocate& action, Frame& frame) {
  const c10::IValue* donor = action.reuse == kNoNode ? nullptr : &frame.slots[action.reuse];
  if (donor && donor->isTensor() && action.layout.can_take_over(donor->toTensor(), action.allocator)) {
    frame.slots[action.slot] = action.layout.take_over(donor->toTensor());
    return;
  }
  frame.enter(action.layout.device());
  frame.slots[action.slot] = action.layout.allocate(action.allocator);
}

void Specialization::perform(const View& action, Frame& frame) {
  frame.slots[action.slot] = action.layout.view(frame.slots[action.base].toTensor(), action.offset);
}

void Specialization::perform(const Invoke& action, Frame& frame) const {
  const LibraryCall& call = action.linked->call;
  if (call.runs_user_code()) {
    // Host functions and candidates may use autograd within itself.
    const c10::impl::ForceDispatchKeyGuard keys(frame.host_keys);
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const c10::NoGradGuard no_grad;
    call.run(action.arguments, symbols_, frame.slots, frame.stack);
  } else {
    call.run(action.arguments, symbols_, frame.slots, frame.stack);
  }
  for (const NodeId id : action.linked->results) {
    const Node& result = graph_[id];
    if (result.number >= std::ssize(frame.stack)) {
      fail("{} gave {} results, fewer than were traced", graph_[result.operands[0]].call->op, frame.stack.size());
    }
    frame.slots[id] = frame.stack[result.number];
  }
  frame.stack.clear();
  for (const Arrival& arrival : action.results) arrival.admit(frame.slots);
}

void Specialization::perform(const Free& action, Frame& frame) { frame.slots[action.slot] = c10::IValue(); }

void Specialization::perform(const std::unique_ptr<KernelStep>& action, Frame& frame) {
  frame.enter(device_of(action->place()));
  action->run(frame.slots);
}

}  // namespace cupola
