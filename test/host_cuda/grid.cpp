#include "test/host_cuda/grid.h"

#include <c10/util/BFloat16.h>
#include <c10/util/Float8_e4m3fn.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <numeric>
#include <random>

#include "ir/error.h"
#include "test/host_cuda/allocations.h"
#include "test/host_cuda/fiber.h"
#include "test/host_cuda/group_product.h"
#include "test/host_cuda/machine.h"
#include "test/host_cuda/shared_memory.h"
#include "test/host_cuda/transfers.h"
#include "test/host_cuda/warp.h"

namespace cupola::host_cuda {
namespace {

constexpr int kMostThreads = 1024;
constexpr int kLargestCluster = 8;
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
  Barrier barrier{kWarp};
  // A thread can be one shuffle ahead of another.
  std::array<Offers, 2> offers;
};

struct Block {
  Barrier barrier;
  bool started = false;
};

struct Thread {
  // What has been started, each with the number of commits before it.
  std::deque<std::pair<Transfer, int>> copies;
  std::deque<std::pair<GroupProduct, int>> products;
  int commits = 0;
  int group_commits = 0;
  MemoryBarrier* polled = nullptr;
  unsigned polled_parity = 0;
  bool has_waited = false;
  bool read_early = false;
  const Barrier* awaited = nullptr;
  int64_t awaited_round = 0;
  int64_t cluster_round = -1;  // Between arriving and waiting.
};

class Grid final : public Machine {
 public:
  Grid(const Launch& launch, std::span<const uint64_t> words, std::deque<Fiber>& fibers)
      : launch_(launch),
        words_(words.begin(), words.end()),
        fibers_(fibers),
        shared_(launch.cluster, launch.shared_bytes) {
    for (const uint64_t word : words) {
      if (const auto allocation = allocation_near(word)) tensors_.push_back(*allocation);
    }
    while (std::ssize(fibers_) < int64_t{launch.threads} * launch.cluster) fibers_.emplace_back();
  }
  Grid(const Grid&) = delete;
  Grid& operator=(const Grid&) = delete;

  unsigned run() {
    for (const int64_t cluster : shuffled(launch_.blocks / launch_.cluster)) run_cluster(cluster);
    return overlap_;
  }

  unsigned thread_index() const override { return current_ % launch_.threads; }
  unsigned grid_size() const override { return launch_.blocks; }
  unsigned block_index() const override { return first_block_ + rank(); }

  unsigned shuffle(unsigned word, unsigned from_lane) override {
    const Offers& offers = exchange({word});
    if (offers[from_lane].round != offers[lane()].round) trap("a shuffle reads a thread that has returned");
    return offers[from_lane].words[0];
  }

  void mma(bool brain, float* top, float* bottom, const unsigned* a, const unsigned* b) override {
    add_mma(fragments_of_warp(a, b), lane(), brain, top, bottom);
  }

  void mma_tf32(float* top, float* bottom, const unsigned* a, const unsigned* b) override {
    add_mma_tf32(fragments_of_warp(a, b), lane(), top, bottom);
  }

  const Offers& fragments_of_warp(const unsigned* a, const unsigned* b) {
    const Offers& offers = exchange({a[0], a[1], a[2], a[3], b[0], b[1]});
    if (std::ranges::count(offers, offers[lane()].round, &Offer::round) != kWarp)
      trap("an mma lacks a thread of its warp");
    return offers;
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

  void wait_for_predecessor(unsigned overlap) override {
    Thread& thread = threads_[current_];
    if (thread.read_early && (overlap & kWeightsReady) == 0)
      trap("a copy starts before its source is known to be written");
    thread.has_waited = true;
    overlap_ = overlap;
  }

  void copy_async(void* to, const void* from, unsigned size, unsigned bytes) override {
    check_alignment(to, size);
    if (bytes > 0) check_alignment(from, size);
    check_bounds(to, size);
    if (bytes > 0) check_bounds(from, bytes);
    Thread& thread = threads_[current_];
    thread.read_early |= !thread.has_waited;
    std::vector<uint8_t> contents(size);
    std::memcpy(contents.data(), from, bytes);
    thread.copies.emplace_back(Transfer(to, std::move(contents)), thread.commits);
  }

  void commit_copies() override { ++threads_[current_].commits; }

  void wait_for_copies(int pending) override {
    Thread& thread = threads_[current_];
    for (; !thread.copies.empty() && thread.copies.front().second < thread.commits - pending;
         thread.copies.pop_front()) {
      thread.copies.front().first.land();
    }
  }

  void barrier_init(void* barrier, unsigned arrivals) override {
    check_bounds(barrier, sizeof(uint64_t));
    memory_barriers_[barrier] = MemoryBarrier(static_cast<int>(arrivals));
  }

  void barrier_arrive(void* barrier, int other, unsigned expected_bytes) override {
    if (!barrier_at(other < 0 ? barrier : remote(barrier, other)).arrive(expected_bytes))
      trap("too many arrivals at a barrier");
  }

  void barrier_arrive_after_copies(void* barrier) override {
    std::vector<Transfer> copies;
    for (auto& [copy, commit] : std::exchange(threads_[current_].copies, {})) copies.push_back(std::move(copy));
    barrier_at(barrier).arrive_after(std::move(copies));
  }

  void barrier_wait(void* barrier, unsigned parity) override {
    if (barrier_at(barrier).has_passed(parity)) return;
    threads_[current_].polled = &barrier_at(barrier);
    threads_[current_].polled_parity = parity;
    fibers_[current_].yield();
    threads_[current_].polled = nullptr;
  }

  void load_box(void* to, int position, const int* coordinates, void* barrier, int blocks) override {
    const TensorMap& map = launch_.tensor_maps[position];
    if (const char* flaw = flaw_of(map)) trap(flaw);
    if ((static_cast<uint8_t*>(to) - static_cast<uint8_t*>(block_memory())) % 1024 != 0)
      trap("a box is misaligned for its swizzle");
    check_bounds(to, size_t{128} * map.layout->box[1] * map.layout->box[2]);
    threads_[current_].read_early |= !threads_[current_].has_waited;
    for (int block = 0; block < blocks; ++block) {
      const int other = blocks == 1 ? rank() : block;
      barrier_at(remote(barrier, other)).add_box({remote(to, other), box_at(map, coordinates)});
    }
  }

  void load_matrices(bool transposed, const void* row, unsigned* words) override {
    check_alignment(row, 16);
    check_bounds(row, 16);
    std::array<unsigned, 6> own = {};
    std::memcpy(own.data(), row, 16);
    deal_matrices(exchange(own), lane(), transposed, words);
  }

  void group_mma(const char* form, const char* transposes, float* sums, unsigned long long a, unsigned long long b,
                 bool keep) override {
    threads_[current_].products.emplace_back(GroupProduct{form, transposes, sums, a, b, keep},
                                             threads_[current_].group_commits);
  }

  void group_mma_from_registers(const char* form, bool across, float* sums, const unsigned* a,
                                unsigned long long b) override {
    const Offers& offers = exchange({a[0], a[1], a[2], a[3]});
    GroupProduct::HeldRows rows;
    for (int half = 0; half < 2; ++half) {
      for (int word = 0; word < 8; ++word)
        rows[half][word] = offers[lane() / 4 * 4 + word % 4].words[word / 4 * 2 + half];
    }
    threads_[current_].products.emplace_back(GroupProduct{form, across ? ", 0, 1" : ", 0, 0", sums, 0, b, true, rows},
                                             threads_[current_].group_commits);
  }

  void group_commit() override { ++threads_[current_].group_commits; }

  void group_wait(int pending) override {
    Thread& thread = threads_[current_];
    for (; !thread.products.empty() && thread.products.front().second < thread.group_commits - pending;
         thread.products.pop_front()) {
      if (!thread.products.front().first.perform(static_cast<uint8_t*>(block_memory()), current_ % (4 * kWarp)))
        trap("a bad descriptor");
    }
  }

  void* block_memory() override { return shared_.dynamic(rank()); }

  void* shared(const void* declaration, unsigned long bytes) override {
    void* array = shared_.array(rank(), declaration, bytes);
    if (array == nullptr) trap("too much shared memory");
    return array;
  }

  void* remote(void* place, unsigned other) override {
    check_bounds(place, sizeof(unsigned));
    if (other >= blocks_.size() || !blocks_[other].started || blocks_[other].barrier.members == 0) {
      trap("an access to the shared memory of a block that is not running");
    }
    return SharedMemory::in_other_block(place, int64_t{other} - rank());
  }

  void check_bounds(const void* place, unsigned long bytes) override {
    const auto address = reinterpret_cast<uintptr_t>(place);
    if (address - reinterpret_cast<uintptr_t>(__builtin_frame_address(0)) < kNearStack) return;
    if (address - reinterpret_cast<uintptr_t>(this) < sizeof(*this)) return;
    if (std::ranges::any_of(tensors_, [&](const Extent& tensor) { return tensor.holds(address, bytes); })) return;
    if (shared_.contains(place)) {
      if (!shared_.is_in_array(rank(), place, bytes)) trap("an access outside a shared array");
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
  int lane() const { return current_ % kWarp; }

  // Waits until each thread of the warp has made its offer, or has returned.
  const Offers& exchange(const std::array<unsigned, 6>& words) {
    Warp& warp = warps_[current_ / kWarp];
    Offers& offers = warp.offers[warp.barrier.round % 2];
    offers[lane()] = {warp.barrier.round, words};
    wait(warp.barrier, warp.barrier.arrive());
    return offers;
  }

  MemoryBarrier& barrier_at(void* place) {
    if (!memory_barriers_.contains(place)) trap("a barrier is used before it is set up");
    return memory_barriers_.at(place);
  }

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
    memory_barriers_.clear();
    shared_.poison();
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
    for (int turn = 0; turn < kWarp; ++turn) {
      current_ = warp * kWarp + (turn ^ scramble);
      const Thread& thread = threads_[current_];
      Fiber& fiber = fibers_[current_];
      if (fiber.finished() || (thread.awaited != nullptr && thread.awaited->round == thread.awaited_round)) continue;
      if (thread.polled != nullptr && !thread.polled->has_passed(thread.polled_parity)) continue;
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
  SharedMemory shared_;

  unsigned overlap_ = 0;
  int64_t first_block_ = 0;
  int current_ = 0;  // Among the cluster's threads.
  Barrier cluster_;
  std::vector<Block> blocks_;
  std::vector<Warp> warps_;
  std::vector<Thread> threads_;
  std::map<void*, MemoryBarrier> memory_barriers_;
  const char* problem_ = nullptr;
  Fault fault_ = Fault::None;
};

}  // namespace

unsigned run_grid(const Launch& launch, std::span<const uint64_t> words) {
  if (launch.threads % kWarp != 0 || launch.threads > kMostThreads || launch.cluster > kLargestCluster ||
      launch.blocks % launch.cluster != 0 || launch.blocks > INT32_MAX ||
      launch.shared_bytes > static_cast<int>(SharedMemory::kMostDynamicBytes)) {
    bug("no GPU launches {} blocks of {} threads in clusters of {}", launch.blocks, launch.threads, launch.cluster);
  }
  static std::mutex mutex;
  static std::deque<Fiber> fibers;
  const std::lock_guard lock(mutex);
  return Grid(launch, words, fibers).run();
}

}  // namespace cupola::host_cuda
