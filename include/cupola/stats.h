#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace cupola {

// Counters of what this process has done so far, such as "kernels_compiled" and "cache_hits".
std::map<std::string, int64_t> stats();

}  // namespace cupola
