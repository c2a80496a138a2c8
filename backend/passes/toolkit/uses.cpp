#include "backend/passes/toolkit/uses.h"

#include <algorithm>
#include <numeric>

#include "backend/lowering/lower.h"

namespace cupola::passes {

bool is_known_at_entry(const Trace& trace, const Index& size) {
  bool known = true;
  for_each_atom(size, [&](const Atom& atom) {
    if (atom.kind != AtomKind::Symbol) return;
    known &= std::ranges::any_of(trace.inputs, [&](int input) {
      return std::ranges::count(trace.values[input].bindings, atom.id, &Binding::symbol) > 0;
    });
  });
  return known;
}

Uses::Uses(const Trace& trace)
    : trace_(trace),
      bases_(trace.values.size()),
      producers_(trace.values.size()),
      readers_(trace.values.size()),
      is_output_(trace.values.size()),
      effects_before_(1) {
  std::iota(bases_.begin(), bases_.end(), 0);
  for (const TraceCall& call : trace.calls) {
    effects_before_.push_back(effects_before_.back() + (call.has_effects ? 1 : 0));
    const std::optional<Tensor> viewed = is_layout_view(call.call.op) ? argument(call, 0) : std::nullopt;
    for (const int id : call.results) {
      if (id < 0) continue;
      producers_.at(id) = &call;
      if (viewed) bases_[id] = bases_[viewed->id];
    }
    if (viewed) continue;
    for (const int id : references_in(call.call.arguments)) readers_[bases_.at(id)].push_back(&call);
  }
  for (const int id : references_in(trace.outputs)) is_output_[bases_.at(id)] = true;
}

std::optional<Tensor> Uses::if_strided(int id) const {
  return id >= 0 && tensor(id).type().kind == ValueKind::Tensor ? std::optional(tensor(id)) : std::nullopt;
}

std::optional<Tensor> Uses::argument(const TraceCall& call, int position) const {
  const std::vector<Argument>& arguments = call.call.arguments;
  const Reference* reference =
      position >= 0 && position < std::ssize(arguments) ? arguments[position].get<Reference>() : nullptr;
  return reference ? if_strided(reference->id) : std::nullopt;
}

std::optional<Tensor> Uses::result(const TraceCall& call, int position) const {
  return position < std::ssize(call.results) ? if_strided(call.results[position]) : std::nullopt;
}

std::vector<Tensor> Uses::operands(const TraceCall& call) const {
  std::vector<Tensor> tensors;
  for (const int id : references_in(call.call.arguments)) tensors.push_back(tensor(id));
  return tensors;
}

bool Uses::is_read_only_by(Tensor x, const TraceCall& call) const {
  return !is_output(x) && readers(x).size() == 1 && readers(x)[0] == &call;
}

bool Uses::has_one_live_result(const TraceCall& call) const {
  const auto is_dead = [&](int id) {
    return id < 0 || (readers_[id].empty() && !is_output_[id] && trace_.values[id].bindings.empty());
  };
  return !call.results.empty() && std::all_of(call.results.begin() + 1, call.results.end(), is_dead);
}

bool Uses::has_effects_between(const TraceCall& first, const TraceCall& last) const {
  return effects_before_[position(last)] > effects_before_[position(first) + 1];
}

}  // namespace cupola::passes
