#include "runtime/devices/nvrtc.h"

#include <c10/core/Allocator.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>
#include <memory>
#include <vector>

#include "kernels/source.h"
#include "runtime/devices/compiler_log.h"
#include "runtime/devices/dynamic_symbol.h"
#include "runtime/support/files.h"
#include "runtime/support/option_parsing.h"

namespace cupola {
namespace {

namespace fs = std::filesystem;

template <class Function>
fs::path folder_of(Function* function) {
  Dl_info info = {};
  return dladdr(reinterpret_cast<void*>(function), &info) != 0 ? fs::path(info.dli_fname).parent_path() : fs::path();
}

void* already_loaded(const std::string& name) { return dlopen(name.c_str(), RTLD_LAZY | RTLD_NOLOAD); }

// Torch's own release of CUDA comes first: the driver is known to accept its binaries.
void* open_nvrtc() {
  const fs::path torch = folder_of(&c10::GetAllocator);
  const fs::path wheels = torch / ".." / ".." / "nvidia";
  for (const bool used_by_torch : {true, false}) {
    for (const int major : {14, 13, 12}) {
      if (used_by_torch && !already_loaded(fmt::format("libcudart.so.{}", major))) continue;
      const std::string name = fmt::format("libnvrtc.so.{}", major);
      if (void* library = already_loaded(name)) return library;
      for (const fs::path& folder :
           {wheels / fmt::format("cu{}", major) / "lib", wheels / "cuda_nvrtc" / "lib", torch, fs::path()}) {
        if (void* library = dlopen((folder / name).c_str(), RTLD_LAZY | RTLD_LOCAL)) return library;
      }
    }
  }
  return nullptr;
}

// The functions return an nvrtcResult, which is 0 for success.
struct Nvrtc {
  int (*version)(int* major, int* minor) = nullptr;
  const char* (*error_string)(int result) = nullptr;
  int (*create)(void** program, const char* text, const char* name, int headers, const char* const* header_texts,
                const char* const* header_names) = nullptr;
  int (*destroy)(void** program) = nullptr;
  int (*compile)(void* program, int flag_count, const char* const* flags) = nullptr;
  int (*log_size)(void* program, size_t* size) = nullptr;
  int (*log)(void* program, char* bytes) = nullptr;
  int (*cubin_size)(void* program, size_t* size) = nullptr;
  int (*cubin)(void* program, char* bytes) = nullptr;
  int (*ptx_size)(void* program, size_t* size) = nullptr;
  int (*ptx)(void* program, char* bytes) = nullptr;
  int (*architecture_count)(int* count) = nullptr;
  int (*list_architectures)(int* architectures) = nullptr;
  std::string release;
  std::vector<int> architectures;  // In ascending order.

  explicit Nvrtc(void* library) {
    bind_symbol(library, "nvrtcVersion", version);
    bind_symbol(library, "nvrtcGetErrorString", error_string);
    bind_symbol(library, "nvrtcCreateProgram", create);
    bind_symbol(library, "nvrtcDestroyProgram", destroy);
    bind_symbol(library, "nvrtcCompileProgram", compile);
    bind_symbol(library, "nvrtcGetProgramLogSize", log_size);
    bind_symbol(library, "nvrtcGetProgramLog", log);
    bind_symbol(library, "nvrtcGetCUBINSize", cubin_size);
    bind_symbol(library, "nvrtcGetCUBIN", cubin);
    bind_symbol(library, "nvrtcGetPTXSize", ptx_size);
    bind_symbol(library, "nvrtcGetPTX", ptx);
    bind_symbol(library, "nvrtcGetNumSupportedArchs", architecture_count);
    bind_symbol(library, "nvrtcGetSupportedArchs", list_architectures);
    int count = 0;
    check(architecture_count(&count));
    architectures.resize(count);
    check(list_architectures(architectures.data()));
    int major = 0;
    int minor = 0;
    check(version(&major, &minor));
    release = fmt::format("{}.{}", major, minor);
    // NVRTC asks for this by its bare name, which the loader finds in a wheel only if it is loaded already.
    dlopen((folder_of(version) / ("libnvrtc-builtins.so." + release)).c_str(), RTLD_LAZY | RTLD_LOCAL);
  }

  bool knows(const Target& target) const { return std::ranges::binary_search(architectures, target.architecture); }

  // PTX for an earlier architecture runs on every later one.
  std::string name_for(const Target& target) const {
    if (knows(target)) return fmt::format("sm_{}", target.architecture);
    const auto later = std::ranges::upper_bound(architectures, target.architecture);
    if (later == architectures.begin()) {
      fail("NVRTC {} needs sm_{} or later, so sm_{} needs a torch that is built for an older CUDA", release, *later,
           target.architecture);
    }
    return fmt::format("compute_{}", *std::prev(later));
  }

  void check(int result) const {
    if (result != 0) fail("NVRTC failed: {}", error_string(result));
  }
};

const Nvrtc* find_nvrtc() {
  static const Nvrtc* const found = [] {
    void* library = open_nvrtc();
    return library ? new Nvrtc(library) : nullptr;
  }();
  return found;
}

const Nvrtc& nvrtc() {
  if (!has_nvrtc()) fail("cannot find libnvrtc. Torch's CUDA wheels bring it; else put its folder on LD_LIBRARY_PATH");
  return *find_nvrtc();
}

std::vector<std::string> flags_for(const Target& target, bool exact_reads) {
  std::vector<std::string> flags = compiler_flags(target);
  flags.push_back("--gpu-architecture=" + nvrtc().name_for(target) + (target.has_warp_groups ? "a" : ""));
  flags.emplace_back("--ptxas-options=-v");
  // NVRTC parses one text at a time, whatever the number of threads, and these shorten that.
  flags.insert(flags.end(), {"--minimal", "--disable-warnings"});
  if (exact_reads) flags.emplace_back("-DEXACT_READS");
  return flags;
}

}  // namespace

bool allocations_are_exact() { return flag_from(environment("PYTORCH_NO_CUDA_MEMORY_CACHING")) == true; }

void require_supported_gpu(std::string_view name, const Target& target) {
  if (target.architecture >= kOldestArchitecture) return;
  fail("{} is sm_{}, and Cupola needs a GPU of sm_{} (Turing) or later", name, target.architecture,
       kOldestArchitecture);
}

bool has_nvrtc() { return find_nvrtc() != nullptr; }

std::string nvrtc_release() { return nvrtc().release; }

std::string nvrtc_fingerprint(const Target& target, bool exact_reads) {
  return fmt::format("NVRTC {} {}", nvrtc().release, fmt::join(flags_for(target, exact_reads), " "));
}

Cubin compile_cuda(const std::string& text, const Target& target, bool exact_reads) {
  require_supported_gpu("the target", target);
  const Nvrtc& api = nvrtc();
  void* program = nullptr;
  api.check(api.create(&program, text.c_str(), "kernel.cu", 0, nullptr, nullptr));
  const std::unique_ptr<void*, decltype(api.destroy)> cleanup(&program, api.destroy);

  const std::vector<std::string> flags = flags_for(target, exact_reads);
  std::vector<const char*> words;
  words.reserve(flags.size());
  for (const std::string& flag : flags) words.push_back(flag.c_str());
  const int result = api.compile(program, static_cast<int>(words.size()), words.data());

  const auto fetch = [&](auto get_size, auto get_bytes) {
    size_t size = 0;
    api.check(get_size(program, &size));
    std::string bytes(size, '\0');
    api.check(get_bytes(program, bytes.data()));
    return bytes;
  };
  std::string log = fetch(api.log_size, api.log);
  std::erase(log, '\0');
  if (result != 0) {
    fail_to_compile(fmt::format("NVRTC {} for sm_{}", api.release, target.architecture), api.error_string(result), log);
  }
  return {api.knows(target) ? fetch(api.cubin_size, api.cubin) : fetch(api.ptx_size, api.ptx), std::move(log)};
}

}  // namespace cupola
