#include "scheduler/fusion/fusion.h"

#include <algorithm>
#include <map>
#include <utility>

#include "scheduler/fusion/attention_kernel.h"
#include "scheduler/fusion/horizontal.h"
#include "scheduler/fusion/kernel_builder.h"
#include "scheduler/fusion/kernel_name.h"
#include "scheduler/fusion/matmul_fusion.h"
#include "scheduler/fusion/matmul_merge.h"
#include "scheduler/fusion/merge.h"
#include "scheduler/fusion/node_kernels.h"

namespace cupola {
namespace {

// A sibling that is pulled across more calls than this keeps its result alive for too long.
constexpr int kMostCallsBetweenSiblings = 4;
constexpr size_t kMostSiblingsTried = 6;

// Tensors that are only returned are filled as soon as their value exists, so that its operands can die.
std::vector<NodeId> visiting_order(const Graph& graph) {
  std::vector<bool> called(graph.size());
  std::vector<NodeId> position(graph.size());
  for (NodeId id = graph.size() - 1; id >= 0; --id) {
    const Node& node = graph[id];
    if (node.is<node::Call>() || (node.is<node::View>() && called[id])) {
      for (const NodeId operand : node.operands) called[operand] = true;
    }
    const bool early =
        node.is<node::Materialize>() && !called[id] && !node.operands.empty() && !graph[node.operands[0]].in_memory();
    position[id] = early ? node.operands[0] : id;
  }
  std::vector<NodeId> order = all_axes(graph.size());
  std::ranges::stable_sort(order, {}, [&](NodeId id) { return position[id]; });
  return order;
}

// Only an unused part of a concatenation can have asked for the pass that is lost.
bool keeps_its_kind(const LoopKernel& kernel) {
  const std::vector<Pass> passes = stages_of(kernel).passes;
  if (kernel.kind == LoopKind::Pointwise) return true;
  return !passes.empty() && (kernel.kind == LoopKind::Row || !passes[0].folds.empty());
}

LoopKernel without_unread_stores(const LoopKernel& kernel, const std::function<bool(const Store&)>& is_read) {
  LoopKernel lean = kernel;
  std::erase_if(lean.stores, std::not_fn(is_read));
  lean = pruned(lean);
  const bool still_sorts = has(lean, ScalarKind::Sort) == has(kernel, ScalarKind::Sort);
  return lean.stores.empty() || (keeps_its_kind(lean) && still_sorts) ? lean : pruned(kernel);
}

// It was built for the results that the graph reads.
AttentionKernel without_unread_stores(AttentionKernel kernel, const std::function<bool(const Store&)>& /*is_read*/) {
  return kernel;
}

class Fuser {
 public:
  Fuser(const Graph& graph, Storage& storage, const TargetAt& target_at)
      : graph_(graph), storage_(storage), target_at_(target_at), writer_(graph.size(), -1), readers_(graph.size()) {}

  Fused run() {
    for (const NodeId id : visiting_order(graph_)) visit(id);
    commit_writes();
    // Last, because a row kernel has fewer partners to choose from.
    for (const auto& [first, second, reason] : refused_) try_to_fuse_by_rows(tasks_.find(first), tasks_.find(second));
    for (auto& [first, second, reason] : refused_) try_to_carry_totals(tasks_.find(first), tasks_.find(second), reason);
    fuse_into_matmuls(tasks_, matmuls_, {graph_, storage_.owner, storage_.is_running_sum, target_at_}, refused_);
    for (const auto& [first, second, reason] : refused_) try_to_scatter_rows(tasks_.find(first), tasks_.find(second));
    for (const auto& [first, second, reason] : refused_) try_to_share_a_launch(tasks_.find(first), tasks_.find(second));
    Fused fused{{}, final_refusals()};
    for (const TaskId id : tasks_.order()) fused.tasks.push_back(std::move(tasks_[id]));
    for (Task& task : fused.tasks) {
      if (task.call != kNoNode) task.kernel.reset();
    }
    drop_unread_stores(fused.tasks);
    return fused;
  }

 private:
  struct Candidate {
    TaskId task;
    bool produces;
    int64_t bytes;
  };

  const LoopKernel& loop(TaskId id) { return *tasks_[id].get<LoopKernel>(); }

  void visit(NodeId id) {
    const Node& node = graph_[id];
    if (node.is<node::Call>()) {
      add_call(id);
    } else if (node.is<node::Result>()) {
      writer_[id] = last_call_;
      for (const Binding& binding : node.bindings()) binder_[binding.symbol] = last_call_;
    } else if (node.is<node::Matmul>()) {
      add_matmul(id);
    } else if (node.is<node::Attention>()) {
      add_attention(id);
    } else if (storage_.is_stored(id)) {
      if (node.is<node::Write>() && storage_.slot_of[id] != node.operands[0]) uncommitted_.push_back(id);
      for (LoopKernel& kernel : kernels_for(graph_, storage_, id)) {
        add_kernel(std::move(kernel), node.is<node::Scatter>());
      }
    }
  }

  // Records that `task` reads or writes the slot, and adds what it must wait for.
  void access(TaskId task, NodeId slot, bool writes, std::vector<TaskId>& prerequisites) {
    const NodeId memory = storage_.owner[slot];
    const NodeId viewed = graph_[slot].is<node::View>() ? storage_.slot_of[graph_[slot].operands[0]] : slot;
    for (const TaskId writer : {writer_[viewed], writer_[memory]}) {
      if (writer >= 0 && writer != task) prerequisites.push_back(writer);
    }
    if (!writes) {
      readers_[memory].push_back(task);
      return;
    }
    std::ranges::copy_if(readers_[memory], std::back_inserter(prerequisites), [&](TaskId id) { return id != task; });
    readers_[memory].clear();
    writer_[memory] = task;
  }

  void commit_writes() {
    for (const NodeId id : std::exchange(uncommitted_, {})) add_kernel(commit_kernel(graph_, storage_, id), false);
  }

  void add_call(NodeId id) {
    const Effect effect = graph_[id].effect();
    if (effect == Effect::Fence) commit_writes();
    std::vector<TaskId> prerequisites;
    if (last_call_ >= 0) prerequisites.push_back(last_call_);
    for (TaskId task = barrier_ + 1; effect >= Effect::Ordered && task < next_task_; ++task)
      prerequisites.push_back(task);
    for (const NodeId operand : graph_[id].operands)
      access(next_task_, storage_.slot_of[operand], false, prerequisites);
    for (const NodeId operand : graph_[id].mutated())
      access(next_task_, storage_.slot_of[operand], true, prerequisites);
    last_call_ = tasks_.add({.call = id, .calls_before = calls_++}, prerequisites);
    ++next_task_;
    if (effect == Effect::Local && graph_[id].mutated().empty()) last_check_ = last_call_;
    if (effect >= Effect::Ordered) barrier_ = last_call_;
  }

  TaskId add_launch(Task task) {
    std::vector<TaskId> prerequisites;
    if (barrier_ >= 0) prerequisites.push_back(barrier_);
    for (const Buffer& buffer : body_of(*task.kernel).buffers)
      access(next_task_, buffer.slot, buffer.written, prerequisites);
    if (task.call != kNoNode) {
      for (const NodeId operand : operands_of_call(graph_[task.call]))
        access(next_task_, storage_.slot_of[operand], false, prerequisites);
    }
    wait_for_sizes(*task.kernel, prerequisites);
    ++next_task_;
    return tasks_.add(std::move(task), prerequisites);
  }

  // It takes its neighbours last, once they have found partners among each other.
  void add_matmul(NodeId id) {
    const NodeId call = graph_[id].as<node::Matmul>().library ? id : kNoNode;
    matmuls_.push_back(add_launch({matmul_kernel(graph_, storage_, id), call, false, calls_++}));
  }

  void add_attention(NodeId id) {
    for (const NodeId result : results_of_attention(graph_, id)) {
      if (graph_[result].as<node::AttentionResult>().kind == node::AttentionResult::Kind::Sums)
        add_kernel(zeroing_kernel(graph_, storage_, result), false);
    }
    add_launch({attention_kernel(graph_, storage_, id), kNoNode, false, calls_++});
  }

  // A size that depends on data is known after its call, and can be trusted after the checks that follow that.
  void wait_for_sizes(const Kernel& whole, std::vector<TaskId>& prerequisites) const {
    if (binder_.empty()) return;
    const KernelBody& kernel = body_of(whole);
    std::vector<Index> indices = indices_of(kernel);
    std::ranges::copy(extents_of(whole), std::back_inserter(indices));
    for (const Buffer& buffer : kernel.buffers) {
      std::ranges::copy(graph_[buffer.slot].type.sizes, std::back_inserter(indices));
    }
    for (const Index& index : indices) {
      for_each_atom(index, [&](const Atom& atom) {
        const auto found = binder_.find(atom.id);
        if (atom.kind == AtomKind::Symbol && found != binder_.end())
          prerequisites.push_back(std::max(found->second, last_check_));
      });
    }
  }

  // Producers first, since fusing with one saves a write too; then by the bytes shared, then the nearest.
  std::vector<Candidate> candidates_for(const LoopKernel& kernel) {
    const int64_t points = (kernel.rows * kernel.columns).evaluate(graph_.hints);
    std::vector<Candidate> candidates;
    for (const Buffer& buffer : kernel.buffers) {
      if (buffer.written || buffer.by_value || storage_.is_running_sum[buffer.slot]) continue;
      const int64_t elements = product(graph_[buffer.slot].type.sizes).evaluate(graph_.hints);
      const int64_t bytes = elements * size_of(buffer.dtype);
      if (writer_[buffer.slot] >= 0) candidates.push_back({writer_[buffer.slot], true, bytes});
      if (4 * elements < points) continue;
      const std::vector<TaskId>& readers = readers_[storage_.owner[buffer.slot]];
      for (size_t i = readers.size() - std::min(readers.size(), kMostSiblingsTried); i < readers.size(); ++i) {
        const bool near = calls_ - tasks_[readers[i]].calls_before <= kMostCallsBetweenSiblings;
        if (near) candidates.push_back({readers[i], false, bytes});
      }
    }
    std::erase_if(candidates, [&](const Candidate& candidate) { return !tasks_[candidate.task].get<LoopKernel>(); });
    std::ranges::sort(candidates, std::greater(),
                      [](const Candidate& each) { return std::tuple(each.produces, each.bytes, each.task); });
    return candidates;
  }

  void add_kernel(LoopKernel kernel, bool scatters) {
    const std::vector<Candidate> candidates = candidates_for(kernel);
    const TaskId id = add_launch({std::move(kernel), kNoNode, scatters, calls_});
    // One fusion can remove the task that stood in the way of another.
    for (bool progress = true; progress;) {
      progress = false;
      std::set<TaskId> tried;
      for (const Candidate& candidate : candidates) {
        const TaskId other = tasks_.find(candidate.task);
        if (other != tasks_.find(id) && tried.insert(other).second) progress |= try_to_fuse(other, tasks_.find(id));
      }
    }
  }

  bool try_to_fuse(TaskId first, TaskId second) {
    if (tasks_.waits_directly(first, second)) std::swap(first, second);
    Merged merged = "a scatter must finish before its result is read";
    if (!tasks_[first].scatters && !tasks_[second].scatters) {
      merged = tasks_.may_have_task_between(first, second) ? "other work has to run between them"
                                                           : merge(loop(first), loop(second), storage_.owner);
    } else if (!tasks_[first].scatters) {
      merged = "a scatter runs in a kernel of its own";
    }
    if (const auto* reason = std::get_if<std::string_view>(&merged)) {
      refused_.emplace_back(first, second, *reason);
      return false;
    }
    tasks_.join(first, second, std::get<LoopKernel>(std::move(merged)));
    return true;
  }

  void try_to_fuse_by_rows(TaskId first, TaskId second) {
    if (!tasks_.waits_directly(second, first) || tasks_[first].scatters || tasks_[second].scatters) return;
    if (tasks_.may_have_task_between(first, second)) return;
    auto merged = merge_by_rows(loop(first), loop(second), storage_.owner, graph_.hints);
    if (merged) tasks_.join(first, second, std::move(*merged));
  }

  void try_to_carry_totals(TaskId first, TaskId second, std::string_view& reason) {
    if (tasks_.waits_directly(first, second)) std::swap(first, second);
    if (loop(first).kind == loop(second).kind || !target_at_(loop(first).place).is_cuda) return;
    if (tasks_[first].scatters || tasks_[second].scatters || tasks_.may_have_task_between(first, second)) return;
    auto merged = merge_as_totals(loop(first), loop(second), storage_.owner, graph_.hints);
    if (!merged) return;
    if (auto* kernel = std::get_if<LoopKernel>(&*merged)) return tasks_.join(first, second, std::move(*kernel));
    reason = std::get<std::string_view>(*merged);
  }

  // On the CPU, the last of several writes to one place must win, so its scatters keep one thread.
  void try_to_scatter_rows(TaskId first, TaskId second) {
    if (first == second || tasks_[first].scatters || !tasks_[second].scatters) return;
    if (!tasks_[first].get<LoopKernel>() || !tasks_[second].get<LoopKernel>() || !target_at_(loop(first).place).is_cuda)
      return;
    if (!tasks_.waits_directly(second, first) || tasks_.may_have_task_between(first, second)) return;
    auto merged = merge_scattered_rows(loop(first), loop(second), storage_.owner);
    if (merged) tasks_.join(first, second, std::move(*merged));
  }

  void try_to_share_a_launch(TaskId first, TaskId second) {
    if (first == second || tasks_[first].scatters || tasks_[second].scatters) return;
    if (tasks_.waits_directly(second, first) || tasks_.waits_directly(first, second)) return;
    if (tasks_[first].calls_before != tasks_[second].calls_before || tasks_.may_have_task_between(first, second))
      return;
    if (!tasks_[first].get<LoopKernel>() || !tasks_[second].get<LoopKernel>()) return;
    const LoopKernel& kernel = loop(first);
    auto both = fuse_horizontally(kernel, loop(second), target_at_(kernel.place).is_cuda, graph_.hints);
    if (both) tasks_.join(first, second, std::move(*both));
  }

  std::vector<Refusal> final_refusals() {
    std::map<std::pair<TaskId, TaskId>, std::string_view> reasons;
    for (const auto& [first, second, reason] : refused_) {
      const std::pair pair(tasks_.find(first), tasks_.find(second));
      if (pair.first != pair.second) reasons[pair] = reason;
    }
    std::vector<Refusal> refusals;
    refusals.reserve(reasons.size());
    for (const auto& [pair, reason] : reasons) {
      refusals.push_back({kernel_name(body_of(*tasks_[pair.first].kernel), graph_),
                          kernel_name(body_of(*tasks_[pair.second].kernel), graph_), std::string(reason)});
    }
    return refusals;
  }

  void drop_unread_stores(std::vector<Task>& tasks) const {
    std::vector<bool> read(graph_.size());
    for (const NodeId id : graph_.inputs) read[id] = true;
    for (const NodeId id : references_in(graph_.outputs)) read[storage_.owner[id]] = true;
    for (auto task = tasks.rbegin(); task != tasks.rend(); ++task) {
      if (!task->kernel) {
        for (const NodeId operand : operands_of_call(graph_[task->call])) read[storage_.owner[operand]] = true;
        continue;
      }
      KernelBody& kernel = body_of(*task->kernel);
      const auto is_read = [&](const Store& store) -> bool {
        return read[storage_.owner[kernel.buffers[store.buffer].slot]];
      };
      std::visit([&](auto& each) { each = without_unread_stores(each, is_read); }, *task->kernel);
      kernel.name = kernel_name(kernel, graph_);
      for (const Buffer& buffer : kernel.buffers) read[storage_.owner[buffer.slot]] = true;
    }
    std::erase_if(tasks, [](const Task& task) { return task.kernel && body_of(*task.kernel).stores.empty(); });
  }

  const Graph& graph_;
  Storage& storage_;
  const TargetAt& target_at_;
  TaskGraph tasks_;
  TaskId next_task_ = 0;
  TaskId last_call_ = -1;
  int calls_ = 0;
  std::vector<TaskId> writer_;
  std::vector<std::vector<TaskId>> readers_;
  std::map<int, TaskId> binder_;  // The call that makes each data-dependent symbol known.
  TaskId last_check_ = -1;
  TaskId barrier_ = -1;  // The last call that nothing moves across.
  std::vector<NodeId> uncommitted_;
  std::vector<TaskId> matmuls_;
  std::vector<RefusedPair> refused_;
};

}  // namespace

Fused fuse(const Graph& graph, Storage& storage, const TargetAt& target_at) {
  return Fuser(graph, storage, target_at).run();
}

}  // namespace cupola
