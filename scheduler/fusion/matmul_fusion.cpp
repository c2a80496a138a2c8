#include "scheduler/fusion/matmul_fusion.h"

#include <map>
#include <utility>

namespace cupola {
namespace {

// A sibling that is pulled across more calls than this keeps its result alive for too long.
constexpr int kMostCallsBetweenProducts = 8;

// Slots, each with an offset: products of different parts of one tensor share nothing.
using Sources = std::vector<std::pair<NodeId, int64_t>>;

class MatmulFuser {
 public:
  MatmulFuser(TaskGraph& tasks, const MatmulContext& context, std::vector<RefusedPair>& refused)
      : tasks_(tasks), context_(context), refused_(refused) {}

  void take_readers(TaskId id) {
    std::set<TaskId> tried;
    for (bool progress = true; progress;) {
      progress = false;
      id = tasks_.find(id);
      for (const TaskId reader : std::set(tasks_.dependents(id))) {
        if (!reads_result(reader, id) || !tried.insert(reader).second) continue;
        progress = try_to_join(id, reader);
        if (progress) break;
      }
      if (progress) tried.clear();
    }
  }

  void take_sibling(TaskId id) {
    id = tasks_.find(id);
    const MatmulKernel& kernel = *tasks_[id].get<MatmulKernel>();
    const std::vector<bool> in_activation = reachable_from(kernel, {kernel.products.front().activation});
    Sources sources;
    for (size_t scalar = 0; scalar < in_activation.size(); ++scalar) {
      const Scalar& load = kernel.scalars[scalar];
      if (in_activation[scalar] && load.kind == ScalarKind::Load)
        sources.emplace_back(kernel.buffers[load.buffer].slot, load.index.offset());
    }
    const TaskId last = tasks_.find(std::exchange(last_reader_.try_emplace(sources, id).first->second, id));
    const bool near = std::abs(tasks_[id].calls_before - tasks_[last].calls_before) <= kMostCallsBetweenProducts;
    if (last != id && near && !tasks_.waits_directly(id, last) && !tasks_.waits_directly(last, id))
      try_to_join(last, id);
  }

  void take_prologue(TaskId id) {
    id = tasks_.find(id);
    if (tasks_[id].get<MatmulKernel>()->tokens_are != TokenCount::Handful) return;
    for (const TaskId producer : std::set(tasks_.prerequisites(id))) {
      const auto* loop = tasks_[producer].get<LoopKernel>();
      if (loop && loop->kind == LoopKind::Row && reads_result(id, producer) && try_to_join(producer, id)) return;
    }
  }

 private:
  bool reads_result(TaskId reader, TaskId producer) {
    if (!tasks_[reader].kernel) return false;
    const std::vector<Buffer>& read = body_of(*tasks_[reader].kernel).buffers;
    return std::ranges::any_of(body_of(*tasks_[producer].kernel).buffers, [&](const Buffer& buffer) {
      return buffer.written && !context_.is_running_sum[buffer.slot] &&
             std::ranges::count(read, buffer.slot, &Buffer::slot) > 0;
    });
  }

  bool try_to_join(TaskId first, TaskId second) {
    MergedMatmul merged = tasks_.may_have_task_between(first, second)
                              ? "other work has to run between them"
                              : merge(*tasks_[first].kernel, *tasks_[second].kernel, context_);
    if (const auto* reason = std::get_if<std::string_view>(&merged)) {
      if (!reason->empty()) refused_.emplace_back(first, second, *reason);
      return false;
    }
    tasks_.join(first, second, std::get<MatmulKernel>(std::move(merged)));
    return true;
  }

  TaskGraph& tasks_;
  const MatmulContext& context_;
  std::vector<RefusedPair>& refused_;
  std::map<Sources, TaskId> last_reader_;  // By what its activation is read from.
};

}  // namespace

void fuse_into_matmuls(TaskGraph& tasks, const std::vector<TaskId>& matmuls, const MatmulContext& context,
                       std::vector<RefusedPair>& refused) {
  MatmulFuser fuser(tasks, context, refused);
  for (const TaskId id : matmuls) fuser.take_readers(id);
  for (const TaskId id : matmuls) fuser.take_sibling(id);
  for (const TaskId id : matmuls) fuser.take_prologue(id);
}

}  // namespace cupola
