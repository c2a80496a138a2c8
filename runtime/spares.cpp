#include "runtime/spares.h"

#include <algorithm>

namespace cupola {
namespace {

constexpr size_t kMostBytes = 16 << 20;  // The GPU takes longer over larger tensors than the host does.
constexpr size_t kMostWaiting = 32;

}  // namespace

Spares::Spares(size_t bytes_of_inputs) : most_bytes_(std::min(bytes_of_inputs / 100, kMostBytes)) {}

void Spares::note_made(NodeId slot, const Layout& layout) {
  made_.insert({slot, {layout.device(), layout.bytes()}});
  note_allocation();
}

void Spares::note_dead(NodeId slot, size_t position) {
  if (const auto made = made_.extract(slot)) waiting_.emplace_back(made.mapped(), Spare{slot, position});
  if (waiting_.size() > kMostWaiting) waiting_.pop_front();
}

void Spares::note_allocation() {
  size_t bytes = 0;
  for (auto spare = waiting_.end(); spare != waiting_.begin();) {
    --spare;
    if (bytes + spare->first.bytes > most_bytes_) {
      spare = waiting_.erase(spare);
    } else {
      bytes += spare->first.bytes;
    }
  }
}

void Spares::forget_all() {
  made_.clear();
  waiting_.clear();
}

std::optional<Spares::Spare> Spares::take(const Layout& layout) {
  const Memory wanted{layout.device(), layout.bytes()};
  // The newest is the likeliest to be in a cache.
  const auto found =
      std::find_if(waiting_.rbegin(), waiting_.rend(), [&](const auto& entry) { return entry.first == wanted; });
  if (found == waiting_.rend()) return std::nullopt;
  const Spare spare = found->second;
  waiting_.erase(std::next(found).base());
  return spare;
}

}  // namespace cupola
