#include "runtime/files.h"

#include <ftw.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <system_error>

#include "ir/error.h"

namespace cupola {

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

// "e" keeps these files from the compilers that other threads are starting.
std::optional<std::string> read_file(const std::filesystem::path& path) {
  std::FILE* file = std::fopen(path.c_str(), "rbe");
  if (!file) return std::nullopt;
  std::string bytes;
  std::string block(1 << 16, '\0');
  while (!std::feof(file) && !std::ferror(file))
    bytes.append(block, 0, std::fread(block.data(), 1, block.size(), file));
  const bool failed = std::ferror(file) != 0;
  std::fclose(file);
  return failed ? std::nullopt : std::optional(std::move(bytes));
}

bool write_file(const std::filesystem::path& path, std::string_view bytes) {
  std::FILE* file = std::fopen(path.c_str(), "wbe");
  if (!file) return false;
  const bool whole = std::fwrite(bytes.data(), 1, bytes.size(), file) == bytes.size();
  return std::fclose(file) == 0 && whole;
}

// FNV-1a.
uint64_t checksum(std::string_view bytes) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const char byte : bytes) hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001b3;
  return hash;
}

ScratchFolder::ScratchFolder() {
  const std::string chosen = environment("TMPDIR");
  const std::filesystem::path parent = std::filesystem::absolute(chosen.empty() ? "/tmp" : chosen);
  std::string name = parent / "cupola-XXXXXX";
  if (!mkdtemp(name.data())) {
    const std::string reason = std::generic_category().message(errno);
    fail("cannot make a folder in {}: {}; set TMPDIR to a writable one", parent.string(), reason);
  }
  path_ = name;
}

// The libtorch.so in torch's wheels exports a std::filesystem::remove_all that crashes, and C++ programs bind to it.
ScratchFolder::~ScratchFolder() {
  constexpr int kOpenFolders = 8;
  const auto remove_one = [](const char* name, const struct stat*, int, FTW*) { return std::remove(name); };
  nftw(path_.c_str(), remove_one, kOpenFolders, FTW_DEPTH | FTW_PHYS);
}

std::filesystem::path ScratchFolder::add(const std::string& name, std::string_view bytes) const {
  std::filesystem::path file = path_ / name;
  if (!write_file(file, bytes)) {
    const std::string reason = std::generic_category().message(errno);
    fail("cannot write {}: {}", file.string(), reason);
  }
  return file;
}

}  // namespace cupola
