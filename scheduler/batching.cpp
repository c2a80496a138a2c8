#include "scheduler/batching.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <span>
#include <unordered_map>
#include <utility>

namespace cupola {
namespace {

constexpr int kFewestParts = 4;
// A launch has room for 512 words. A part needs one for each buffer, its size and its first block.
constexpr size_t kMostWords = 500;
// A temporary of more elements is not worth keeping alive beside those of all the other parts.
constexpr int64_t kLargestTemporary = 1 << 14;

// What two kernels must have in common to be parts of one. Empty unless each tensor is a number or read in order.
std::string form_of(const Kernel& kernel) {
  const auto is_plain = [&](const Index& index) { return index == 0 || index == kernel.row(); };
  const auto is_random = [](const Scalar& scalar) { return scalar.kind == ScalarKind::Random; };
  const auto is_distinct = [](const Store& store) { return store.update == Update::Distinct; };
  if (kernel.kind != KernelKind::Pointwise || !std::ranges::all_of(indices_of(kernel), is_plain) ||
      std::ranges::any_of(kernel.scalars, is_random) || !std::ranges::all_of(kernel.stores, is_distinct)) {
    return "";
  }
  Kernel sizeless = at_row(kernel, Index::variable(Role::Loop, kRow, 2));
  sizeless.rows = 2;
  std::string form = fmt::format("{} {}", static_cast<int>(kernel.place.index), text_of(sizeless));
  for (const Scalar& scalar : kernel.scalars) form += message_of(scalar.fault);
  for (const Buffer& buffer : kernel.buffers) form += fmt::format("{} {} ", name_of(buffer.dtype), buffer.by_value);
  return form;
}

Kernel joined(std::span<Task> tasks) {
  Index rows = 0;
  for (const Task& task : tasks) rows = rows + task.kernel->rows;
  Kernel all = at_row(*tasks.front().kernel, Index::variable(Role::Loop, kRow, rows));
  all.parts = {std::exchange(all.rows, rows)};
  for (const Task& task : tasks.subspan(1)) {
    all.parts.push_back(task.kernel->rows);
    std::ranges::copy(task.kernel->buffers, std::back_inserter(all.buffers));
    std::ranges::copy(task.kernel->origins, std::back_inserter(all.origins));
  }
  return all;
}

// Holds kernels back, in rounds that must follow each other, until something needs one of them to have run.
class Batcher {
 public:
  Batcher(const Graph& graph, const Storage& storage) : graph_(graph), storage_(storage), lasting_(graph.size()) {
    for (const NodeId id : graph.inputs) lasting_[id] = true;
    for (const NodeId id : graph.constants) lasting_[id] = true;
    for (const NodeId id : references_in(graph.outputs)) lasting_[storage.owner[storage.slot_of[id]]] = true;
  }

  bool may_wait(const Kernel& kernel) const {
    const bool small = kernel.rows.evaluate(graph_.hints) <= kLargestTemporary;
    return small || std::ranges::all_of(kernel.buffers, [&](const Buffer& buffer) {
             return lasting_[storage_.owner[buffer.slot]] || graph_[buffer.slot].type.rank() == 0;
           });
  }

  // `form` is negative for a task that is not to be batched.
  void add(Task task, int form) {
    const int round = task.kernel ? first_free_round(*task.kernel) : 1;
    if (form < 0) {
      if (round > 0) flush();
      done_.push_back(std::move(task));
      return;
    }
    for (const Buffer& buffer : task.kernel->buffers) {
      Use& use = uses_[storage_.owner[buffer.slot]];
      use.free_to_write = std::max(use.free_to_write, round + 1);
      if (buffer.written) use.free_to_read = round + 1;
    }
    waiting_[{round, form}].push_back(std::move(task));
  }

  std::vector<Task> finish() {
    flush();
    return std::move(done_);
  }

 private:
  struct Use {
    int free_to_read = 0;
    int free_to_write = 0;
  };

  int first_free_round(const Kernel& kernel) const {
    int round = 0;
    for (const Buffer& buffer : kernel.buffers) {
      const auto found = uses_.find(storage_.owner[buffer.slot]);
      if (found == uses_.end()) continue;
      round = std::max(round, buffer.written ? found->second.free_to_write : found->second.free_to_read);
    }
    return round;
  }

  void flush() {
    for (auto& [key, tasks] : waiting_) {
      const size_t most = kMostWords / (tasks.front().kernel->buffers.size() + 2);
      for (std::span rest(tasks); !rest.empty();) {
        const size_t count = rest.size() < kFewestParts ? 1 : std::min(rest.size(), std::max<size_t>(most, 1));
        done_.push_back(count == 1 ? std::move(rest.front()) : Task{joined(rest.first(count))});
        rest = rest.subspan(count);
      }
    }
    waiting_.clear();
    uses_ = {};
  }

  const Graph& graph_;
  const Storage& storage_;
  std::vector<bool> lasting_;
  std::map<std::pair<int, int>, std::vector<Task>> waiting_;  // By round and form.
  std::unordered_map<NodeId, Use> uses_;
  std::vector<Task> done_;
};

}  // namespace

std::vector<Task> batch_alike(std::vector<Task> tasks, const Graph& graph, const Storage& storage, const IsGpu& is_gpu) {
  Batcher batcher(graph, storage);
  // Nothing waits past a call, so a form is numbered anew after each.
  std::map<std::pair<int, std::string>, int> numbers;
  std::vector<int> forms;
  std::vector<int> counts(tasks.size());
  int calls = 0;
  for (const Task& task : tasks) {
    calls += task.kernel ? 0 : 1;
    const bool waits = task.kernel && !task.scatters && batcher.may_wait(*task.kernel) && is_gpu(task.kernel->place);
    std::string form = waits ? form_of(*task.kernel) : "";
    forms.push_back(form.empty() ? -1 : numbers.try_emplace({calls, std::move(form)}, numbers.size()).first->second);
    if (forms.back() >= 0) ++counts[forms.back()];
  }
  for (size_t i = 0; i < tasks.size(); ++i) {
    batcher.add(std::move(tasks[i]), forms[i] >= 0 && counts[forms[i]] >= kFewestParts ? forms[i] : -1);
  }
  return batcher.finish();
}

}  // namespace cupola
