#include "test/host_cuda/grid.h"

#include <c10/util/BFloat16.h>
#include <c10/util/Float8_e4m3fn.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <mutex>
#include <numeric>
#include <random>

#include "ir/error.h"
#include "test/host_cuda/allocations.h"
#include "test/host_cuda/fiber.h"
#include "test/host_cuda/machine.h"

namespace cupola::host_cuda {
namespace {

constexpr int kWarp = 32;
constexpr int kMostThreads = 1024;
constexpr int kLargestCluster = 8;
constexpr size_t kMostSharedBytes = 48 << 10;
constexpr size_t kSharedMargin = 256;
constexpr size_t kSharedArena = 2 * kMostSharedBytes;
constexpr uintptr_t kNearStack = 1 << 14;

// Threads that have returned are not waited for.
struct Barrier {
  int members = 0;
  int arrived = 0;
  int64_t round = 0;

  // Returns the round that the caller took part in.
  int64_t arrive() {
    const int64_t current = round;
    ++arrived;
    open_if_full();
    return current;
  }
  void leave() {
    --members;
    open_if_full();
  }
  void open_if_full() {
    if (arrived == 0 || arrived < members) return;
    arrived = 0;
    ++round;
  }
};

struct Warp {
  struct Offer {
    unsigned word = 0;
    int64_t round = -1;
    std::array<unsigned, 6> fragments = {};  // Of an mma: four words of A, then two of B.
  };

  Barrier barrier{kWarp};
  // A thread can be one shuffle ahead of another.
  std::array<std::array<Offer, kWarp>, 2> offers;
};

struct Block {
  Barrier barrier;
  bool started = false;
};

struct Thread {
  const Barrier* awaited = nullptr;
  int64_t awaited_round = 0;
  int64_t cluster_round = -1;  // Between arriving and waiting.
};

class Grid final : public Machine {
 public:
  Grid(const Launch& launch, std::span<const uint64_t> words, std::deque<Fiber>& fibers)
      : launch_(launch), words_(words.begin(), words.end()), fibers_(fibers), shared_(launch.cluster * kSharedArena) {
    for (const uint64_t word : words) {
      if (const auto allocation = allocation_near(word)) tensors_.push_back(*allocation);
    }
    while (std::ssize(fibers_) < int64_t{launch.threads} * launch.cluster) fibers_.emplace_back();
  }
  Grid(const Grid&) = delete;
  Grid& operator=(const Grid&) = delete;

  void run() {
    for (const int64_t cluster : shuffled(launch_.blocks / launch_.cluster)) run_cluster(cluster);
  }

  unsigned thread_index() const override { return current_ % launch_.threads; }
  unsigned block_index() const override { return first_block_ + rank(); }

  unsigned shuffle(unsigned word, unsigned from_lane) override {
    Warp& warp = warps_[current_ / kWarp];
    const int64_t round = warp.barrier.round;
    warp.offers[round % 2][current_ % kWarp] = {word, round};
    wait(warp.barrier, warp.barrier.arrive());
    if (warp.offers[round % 2][from_lane].round != round) trap("a shuffle reads a thread that has returned");
    return warp.offers[round % 2][from_lane].word;
  }

  void mma(bool brain, float* top, float* bottom, const unsigned* a, const unsigned* b) override {
    Warp& warp = warps_[current_ / kWarp];
    const int64_t round = warp.barrier.round;
    const int lane = current_ % kWarp;
    auto& offers = warp.offers[round % 2];
    offers[lane] = {0, round, {a[0], a[1], a[2], a[3], b[0], b[1]}};
    wait(warp.barrier, warp.barrier.arrive());
    if (std::ranges::count(offers, round, &Warp::Offer::round) != kWarp) trap("an mma lacks a thread of its warp");
    const auto element = [&](int group, int word, int k) -> float {
      const auto bits = static_cast<uint16_t>(offers[4 * group + k % 8 / 2].fragments[word] >> k % 2 * 16);
      return brain ? static_cast<float>(c10::BFloat16(bits, c10::BFloat16::from_bits())) : from_f16(bits);
    };
    for (int k = 0; k < 16; ++k) {
      for (int column = 0; column < 2; ++column) {
        const float factor = element(2 * (lane % 4) + column, 4 + k / 8, k);
        top[column] += element(lane / 4, 2 * (k / 8), k) * factor;
        bottom[column] += element(lane / 4, 2 * (k / 8) + 1, k) * factor;
      }
    }
  }

  void sync_block() override { wait(blocks_[rank()].barrier, blocks_[rank()].barrier.arrive()); }

  void cluster_arrive() override {
    if (threads_[current_].cluster_round >= 0) trap("a thread arrives twice at the cluster's barrier");
    threads_[current_].cluster_round = cluster_.arrive();
  }

  void cluster_wait() override {
    if (threads_[current_].cluster_round < 0) trap("a thread waits at the cluster's barrier without arriving");
    wait(cluster_, std::exchange(threads_[current_].cluster_round, -1));
  }

  void* shared(const void* declaration, unsigned long bytes) override {
    const auto [array, is_new] = arrays_.try_emplace(declaration, Extent{shared_end_, bytes});
    if (is_new) {
      shared_end_ += (bytes + 15) / 16 * 16 + kSharedMargin;
      shared_bytes_ += bytes;
      if (shared_bytes_ > kMostSharedBytes || shared_end_ > kSharedArena) trap("too much shared memory");
    }
    return &shared_[rank() * kSharedArena + array->second.begin];
  }

  void* remote(void* place, unsigned other) override {
    check_bounds(place, sizeof(unsigned));
    if (other >= blocks_.size() || !blocks_[other].started || blocks_[other].barrier.members == 0) {
      trap("an access to the shared memory of a block that is not running");
    }
    return static_cast<uint8_t*>(place) + (int64_t{other} - rank()) * static_cast<int64_t>(kSharedArena);
  }

  void check_bounds(const void* place, unsigned long bytes) override {
    const auto address = reinterpret_cast<uintptr_t>(place);
    if (address - reinterpret_cast<uintptr_t>(__builtin_frame_address(0)) < kNearStack) return;
    if (address - reinterpret_cast<uintptr_t>(this) < sizeof(*this)) return;
    if (std::ranges::any_of(tensors_, [&](const Extent& tensor) { return tensor.holds(address, bytes); })) return;
    if (const uintptr_t offset = address - reinterpret_cast<uintptr_t>(shared_.data()); offset < shared_.size()) {
      const auto holds = [&](const auto& array) { return array.second.holds(offset - rank() * kSharedArena, bytes); };
      if (!std::ranges::any_of(arrays_, holds)) trap("an access outside a shared array");
    } else if (address < kNearStack || (address != last_unrecorded_ && allocation_near(address))) {
      trap("an access outside the kernel's tensors");
    }
    last_unrecorded_ = address;
  }

  void check_alignment(const void* place, unsigned long bytes) override {
    if (reinterpret_cast<uintptr_t>(place) % bytes != 0) trap("a misaligned access");
  }

  void fault(int number) override {
    fault_ = static_cast<Fault>(number);
    trap("a fault");
  }

  float from_f16(unsigned short bits) const override { return c10::Half(bits, c10::Half::from_bits()); }
  float from_e4m3(unsigned char bits) const override {
    return c10::Float8_e4m3fn(bits, c10::Float8_e4m3fn::from_bits());
  }
  unsigned to_f16(float x) const override { return c10::Half(x).x; }
  unsigned to_bf16(float x) const override { return c10::BFloat16(x).x; }
  unsigned to_e4m3(float x) const override { return c10::Float8_e4m3fn(std::clamp(x, -448.0F, 448.0F)).x; }

 private:
  int rank() const { return current_ / launch_.threads; }

  std::vector<int64_t> shuffled(int64_t count) {
    std::vector<int64_t> numbers(count);
    std::iota(numbers.begin(), numbers.end(), 0);
    std::shuffle(numbers.begin(), numbers.end(), random_);
    return numbers;
  }

  void wait(const Barrier& barrier, int64_t round) {
    threads_[current_].awaited = &barrier;
    threads_[current_].awaited_round = round;
    if (barrier.round == round) fibers_[current_].yield();
  }

  // The thread is never resumed.
  void trap(const char* problem) {
    problem_ = problem;
    fibers_[current_].yield();
  }

  void run_cluster(int64_t number) {
    const int count = launch_.threads * launch_.cluster;
    first_block_ = number * launch_.cluster;
    cluster_ = {count};
    blocks_.assign(launch_.cluster, {{launch_.threads}});
    warps_.assign(count / kWarp, {});
    threads_.assign(count, {});
    std::ranges::fill(shared_, kPoison);
    for (int thread = 0; thread < count; ++thread) fibers_[thread].start(&work_);
    while (cluster_.members > 0) {
      bool moved = false;
      for (const int64_t warp : shuffled(count / kWarp)) {
        while (advance_warp(static_cast<int>(warp))) moved = true;
      }
      if (!moved) bug("block {} is deadlocked", first_block_);
    }
  }

  // Returns whether any thread could run.
  bool advance_warp(int warp) {
    bool moved = false;
    const int scramble = static_cast<int>(random_() % kWarp);
    for (int lane = 0; lane < kWarp; ++lane) {
      current_ = warp * kWarp + (lane ^ scramble);
      const Thread& thread = threads_[current_];
      Fiber& fiber = fibers_[current_];
      if (fiber.finished() || (thread.awaited != nullptr && thread.awaited->round == thread.awaited_round)) continue;
      moved = blocks_[rank()].started = true;
      fiber.resume();
      if (fault_ != Fault::None) raise_fault(fault_);
      if (problem_ != nullptr) bug("{}, in thread {} of block {}", problem_, thread_index(), block_index());
      if (!fiber.finished()) continue;
      for (Barrier* barrier : {&warps_[warp].barrier, &blocks_[rank()].barrier, &cluster_}) barrier->leave();
    }
    return moved;
  }

  const Launch& launch_;
  std::vector<unsigned long long> words_;
  std::deque<Fiber>& fibers_;
  const std::function<void()> work_ = [this] { reinterpret_cast<Entry>(launch_.function)(this, words_.data()); };
  std::minstd_rand random_;

  std::vector<Extent> tensors_;
  uintptr_t last_unrecorded_ = 0;
  std::vector<uint8_t> shared_;
  std::map<const void*, Extent> arrays_;
  size_t shared_end_ = kSharedMargin;
  size_t shared_bytes_ = 0;

  int64_t first_block_ = 0;
  int current_ = 0;  // Among the cluster's threads.
  Barrier cluster_;
  std::vector<Block> blocks_;
  std::vector<Warp> warps_;
  std::vector<Thread> threads_;
  const char* problem_ = nullptr;
  Fault fault_ = Fault::None;
};

}  // namespace

void run_grid(const Launch& launch, std::span<const uint64_t> words) {
  if (launch.threads % kWarp != 0 || launch.threads > kMostThreads || launch.cluster > kLargestCluster ||
      launch.blocks % launch.cluster != 0 || launch.blocks > INT32_MAX) {
    bug("no GPU launches {} blocks of {} threads in clusters of {}", launch.blocks, launch.threads, launch.cluster);
  }
  static std::mutex mutex;
  static std::deque<Fiber> fibers;
  const std::lock_guard lock(mutex);
  Grid(launch, words, fibers).run();
}

}  // namespace cupola::host_cuda
