#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace cupola {

// Entries live under $CUPOLA_CACHE_DIR, or else in the user's cache folder. Any number of processes may share them.
// `key` must hold everything that shapes the value. Neither function fails: any fault is a miss.
std::optional<std::string> read_cache(std::string_view key);
void write_cache(std::string_view key, std::string_view value);

}  // namespace cupola
