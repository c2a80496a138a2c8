#include "runtime/disk_cache.h"

#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "runtime/files.h"

namespace cupola {
namespace {

namespace fs = std::filesystem;

fs::path cache_root() {
  if (std::string chosen = environment("CUPOLA_CACHE_DIR"); !chosen.empty()) return chosen;
  if (const std::string caches = environment("XDG_CACHE_HOME"); !caches.empty()) return fs::path(caches) / "cupola";
  const std::string home = environment("HOME");
  return home.empty() ? fs::path() : fs::path(home) / ".cache" / "cupola";
}

// Entries are code that this process will run, so a folder that others can write to is not used.
bool is_private(const fs::path& folder) {
  struct stat status = {};
  return stat(folder.c_str(), &status) == 0 && S_ISDIR(status.st_mode) && status.st_uid == geteuid() &&
         (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

std::optional<fs::path> entry_path(std::string_view key) {
  const fs::path root = cache_root();
  if (root.empty()) return std::nullopt;
  const fs::path folder = root / "kernels";
  if (!is_private(folder)) {
    std::error_code ignored;
    fs::create_directories(root, ignored);
    mkdir(folder.c_str(), S_IRWXU);
    if (!is_private(folder)) return std::nullopt;
  }
  return folder / fmt::format("{:016x}", checksum(key));
}

// The whole key is stored, so two keys with one file name cannot be mistaken for each other.
std::string header_of(std::string_view key) { return fmt::format("cupola cache 1\n{}\n{}\n", key.size(), key); }

constexpr size_t kChecksumDigits = 16;

std::string checksum_digits(std::string_view value) { return fmt::format("{:016x}", checksum(value)); }

}  // namespace

std::optional<std::string> read_cache(std::string_view key) {
  const std::optional<fs::path> path = entry_path(key);
  const std::optional<std::string> bytes = path ? read_file(*path) : std::nullopt;
  const std::string header = header_of(key);
  if (!bytes || !bytes->starts_with(header) || bytes->size() < header.size() + kChecksumDigits) return std::nullopt;
  std::string value = bytes->substr(header.size() + kChecksumDigits);
  if (bytes->compare(header.size(), kChecksumDigits, checksum_digits(value)) != 0) return std::nullopt;
  return value;
}

void write_cache(std::string_view key, std::string_view value) {
  const std::optional<fs::path> path = entry_path(key);
  if (!path) return;
  std::string draft = path->string() + ".XXXXXX";
  const int descriptor = mkstemp(draft.data());
  if (descriptor < 0) return;
  close(descriptor);
  const bool written = write_file(draft, header_of(key).append(checksum_digits(value)).append(value));
  if (!written || std::rename(draft.c_str(), path->c_str()) != 0) unlink(draft.c_str());
}

}  // namespace cupola
