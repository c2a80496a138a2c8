#include "runtime/host_compiler.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <fstream>
#include <sstream>
#include <system_error>

#include "runtime/dynamic_symbol.h"
#include "runtime/files.h"

namespace cupola {
namespace {

namespace fs = std::filesystem;

bool is_program(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored) && access(path.c_str(), X_OK) == 0;
}

std::string find_program(const std::string& name) {
  if (name.find('/') != std::string::npos) return is_program(name) ? fs::absolute(name).string() : "";
  std::istringstream folders(environment("PATH"));
  for (std::string folder; std::getline(folders, folder, ':');) {
    const fs::path path = fs::path(folder) / name;
    if (!folder.empty() && is_program(path)) return fs::absolute(path);
  }
  return "";
}

// Compilers give one name to processors with different features, so -march=native's own answer would not do.
std::string processor_features() {
  std::ifstream info("/proc/cpuinfo");
  std::string features;
  for (std::string line; std::getline(info, line) && !line.empty();) {
    for (const char* field : {"flags", "Features", "model name", "CPU part"}) {
      if (line.starts_with(field)) features += line + "\n";
    }
  }
  return features;
}

// Whether the command succeeded. What it prints goes to `log`.
bool run_command(std::vector<std::string> command, const fs::path& log) {
  std::vector<char*> argv;
  argv.reserve(command.size() + 1);
  for (std::string& word : command) argv.push_back(word.data());
  argv.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, log.c_str(), O_WRONLY | O_CREAT, S_IRUSR | S_IWUSR);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  pid_t child = 0;
  const int error = posix_spawn(&child, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) fail("cannot start {}: {}", command[0], std::generic_category().message(error));

  // A process that ignores SIGCHLD is told no status. The caller then goes by whether the output exists.
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  return WIFEXITED(status) && WEXITSTATUS(status) == 0;
}

}  // namespace

std::string find_host_compiler() {
  if (const std::string chosen = environment("CUPOLA_CXX"); !chosen.empty()) return find_program(chosen);
  for (const std::string& name : std::vector<std::string>{environment("CXX"), "g++", "clang++", "c++"}) {
    if (std::string path = find_program(name); !path.empty()) return path;
  }
  return "";
}

std::string why_no_compiler() {
  const std::string chosen = environment("CUPOLA_CXX");
  if (!chosen.empty()) return fmt::format("CUPOLA_CXX is '{}', which is not a program", chosen);
  return "found no C++ compiler (install g++ or clang++, or set CUPOLA_CXX)";
}

std::string require_host_compiler() {
  std::string compiler = find_host_compiler();
  if (compiler.empty()) throw NoCompiler();
  return compiler;
}

std::string host_fingerprint(const std::string& compiler) {
  struct stat status = {};
  stat(compiler.c_str(), &status);
  return fmt::format("{} {} {}\n{}", compiler, status.st_size, status.st_mtime, processor_features());
}

std::string compile_shared_library(const std::string& compiler, const std::string& text,
                                   const std::vector<std::string>& flags) {
  const ScratchFolder folder;
  const fs::path library = folder.path() / "kernel.so";
  const fs::path log = folder.path() / "log";
  std::vector<std::string> command = {
      compiler, "-march=native", "-shared", "-fPIC", "-pipe", "-o", library, folder.add("kernel.cpp", text)};
  command.insert(command.end(), flags.begin(), flags.end());
  std::optional<std::string> binary = run_command(std::move(command), log) ? read_file(library) : std::nullopt;
  if (!binary) fail("{} could not compile a kernel:\n{}", compiler, read_file(log).value_or(""));
  return std::move(*binary);
}

std::vector<void*> load_shared_library(const std::string& binary, const std::vector<Phase>& phases) {
  // dlopen answers a path that it has seen before with the old library.
  static std::atomic<int64_t> loaded = 0;
  const ScratchFolder folder;
  void* library = dlopen(folder.add(fmt::format("kernel{}.so", loaded++), binary).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) fail("cannot load a kernel: {}. TMPDIR must be a folder that programs can run from", dlerror());
  std::vector<void*> functions(phases.size());
  for (size_t i = 0; i < phases.size(); ++i) bind_symbol(library, phases[i].function.c_str(), functions[i]);
  return functions;
}

}  // namespace cupola
