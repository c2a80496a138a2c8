#include "runtime/log.h"

#include <algorithm>
#include <atomic>
#include <cctype>
#include <cstdio>

#include "runtime/files.h"

namespace cupola {
namespace {

std::atomic<LogSink> current_sink = nullptr;

void print_line(const std::string& message) { std::fputs(("cupola: " + message + "\n").c_str(), stderr); }

}  // namespace

LogLevel wanted_log_level() {
  std::string word = environment("CUPOLA_LOG");
  std::ranges::transform(word, word.begin(), [](unsigned char c) { return std::tolower(c); });
  if (word.empty() || word == "0" || word == "off") return LogLevel::Off;
  if (word == "2" || word == "debug") return LogLevel::Debug;
  static std::atomic_flag reported;
  if (word != "1" && word != "info" && !reported.test_and_set()) {
    print_line(fmt::format("CUPOLA_LOG is '{}', but must be off, info or debug; taking it for info", word));
  }
  return LogLevel::Info;
}

void set_log_sink(LogSink sink) { current_sink = sink; }

void write_log(LogLevel level, const std::string& message) {
  if (const LogSink sink = current_sink) return sink(level, message);
  if (level >= wanted_log_level()) print_line(message);
}

}  // namespace cupola
