#include "runtime/cache/kernel_cache.h"

#include <algorithm>
#include <map>

#include "ir/error.h"
#include "runtime/cache/cache_mirror.h"
#include "runtime/cache/disk_cache.h"
#include "runtime/support/counters.h"
#include "runtime/support/fork_safe_mutex.h"
#include "runtime/support/log.h"
#include "runtime/support/progress.h"
#include "runtime/support/workers.h"

namespace cupola {
namespace {

// A device and a text.
using Key = std::pair<std::shared_ptr<const Device>, std::string>;

struct LoadedKernels {
  ForkSafeMutex mutex;
  std::map<Key, std::weak_ptr<const Module>> modules;
  // By Target::architecture and text.
  std::map<std::pair<int, std::string>, std::weak_ptr<const std::string>> offered;
};

LoadedKernels& loaded() {
  static auto* const all = new LoadedKernels;
  return *all;
}

struct Missing {
  const Device* device = nullptr;
  const KernelSource* source = nullptr;
  std::string disk_key;
  std::string binary;
  std::exception_ptr error;
  std::shared_ptr<const Module>* answer = nullptr;
};

std::string name_of(const KernelSource& source) { return source.phases.empty() ? "" : source.phases[0].function; }

void compile(Missing& kernel) {
  try {
    kernel.binary = kernel.device->compile(*kernel.source);
    count(Counter::KernelsCompiled);
    write_cache(kernel.disk_key, kernel.binary);
  } catch (...) {
    kernel.error = std::current_exception();
  }
}

void compile_all(std::vector<Missing*> kernels) {
  // The longest go first, so that no core is left with one of them at the end.
  std::ranges::stable_sort(kernels, std::greater(), [](const Missing* kernel) { return kernel->source->body.size(); });
  log_message(LogLevel::Info, "kernels to compile: {}", kernels.size());
  for (const Missing* kernel : kernels) log_message(LogLevel::Debug, "compiling {}", name_of(*kernel->source));
  Progress progress("compiling kernels", kernels.size());
  run_on_all_cores(kernels.size(), [&](size_t i) {
    compile(*kernels[i]);
    progress.advance();
  });
}

void load(const Key& key, const Missing& kernel) {
  *kernel.answer = kernel.device->load(kernel.binary, *kernel.source);
  write_mirror(kernel.disk_key, kernel.binary);
  const std::lock_guard lock(loaded().mutex);
  loaded().modules[key] = *kernel.answer;
}

std::optional<std::string> offered_binary(const Key& key) {
  const std::lock_guard lock(loaded().mutex);
  const auto found = loaded().offered.find({key.first->target().architecture, key.second});
  const BinaryOffer offer = found == loaded().offered.end() ? nullptr : found->second.lock();
  return offer ? std::optional(*offer) : std::nullopt;
}

std::shared_ptr<const Module> find_loaded(const Key& key) {
  const std::lock_guard lock(loaded().mutex);
  const auto found = loaded().modules.find(key);
  return found == loaded().modules.end() ? nullptr : found->second.lock();
}

void forget_unloaded() {
  const auto is_gone = [](const auto& entry) { return entry.second.expired(); };
  const std::lock_guard lock(loaded().mutex);
  std::erase_if(loaded().modules, is_gone);
  std::erase_if(loaded().offered, is_gone);
}

bool load_ready_made(const Key& key, Missing& kernel, std::optional<std::string> binary) {
  if (!binary) return false;
  kernel.binary = std::move(*binary);
  try {
    load(key, kernel);
  } catch (const Error&) {
    return false;  // It may come from a machine with other libraries. If not, the fresh binary fails in the same way.
  }
  count(Counter::CacheHits);
  log_message(LogLevel::Debug, "found {} compiled", name_of(*kernel.source));
  return true;
}

[[noreturn]] void report(const Missing& kernel) {
  try {
    std::rethrow_exception(kernel.error);
  } catch (const Error& error) {
    throw Error(fmt::format("{}\nThe kernel was:\n{}", error.what(), kernel.source->body));
  }
}

}  // namespace

BinaryOffer offer_binary(const Target& target, std::string text, std::string binary) {
  const std::lock_guard lock(loaded().mutex);
  std::weak_ptr<const std::string>& entry = loaded().offered[{target.architecture, std::move(text)}];
  BinaryOffer offer = entry.lock();
  if (!offer) entry = offer = std::make_shared<const std::string>(std::move(binary));
  return offer;
}

void load_kernels(std::span<KernelRequest> requests) {
  std::map<Key, std::shared_ptr<const Module>> distinct;  // A deep model asks for each text many times.
  std::vector<const std::shared_ptr<const Module>*> answers;
  std::map<Key, Missing> missing;
  for (const KernelRequest& request : requests) {
    const auto [entry, is_new] = distinct.try_emplace({request.device, request.source.text()});
    auto& [key, module] = *entry;
    answers.push_back(&module);
    if (!is_new) continue;
    module = find_loaded(key);
    if (!module) missing.emplace(key, Missing{.device = key.first.get(), .source = &request.source, .answer = &module});
  }
  if (!missing.empty()) forget_unloaded();

  std::vector<Missing*> to_compile;
  for (auto entry = missing.begin(); entry != missing.end();) {
    auto& [key, kernel] = *entry;
    kernel.disk_key = fmt::format("kernel\n{}\n{}", kernel.device->fingerprint(), key.second);
    if (load_ready_made(key, kernel, offered_binary(key)) ||
        load_ready_made(key, kernel, read_cache_or_mirror(kernel.disk_key))) {
      entry = missing.erase(entry);
    } else {
      to_compile.push_back(&kernel);
      ++entry;
    }
  }
  if (!to_compile.empty()) compile_all(std::move(to_compile));
  for (const auto& [key, kernel] : missing) {
    if (kernel.error) report(kernel);
    load(key, kernel);
  }
  for (size_t i = 0; i < requests.size(); ++i) requests[i].module = *answers[i];
}

}  // namespace cupola
