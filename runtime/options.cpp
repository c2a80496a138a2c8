#include "include/cupola/options.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <stdexcept>

namespace cupola {
namespace {

struct Option {
  OptionInfo info;
  OptionValue (*get)(const Options&);
  bool (*set)(Options&, const OptionValue&);  // False if the value does not fit.
};

// Inductor's names, since callers pass them to any backend. The first name of a mode is the one that is saved.
constexpr std::array<std::pair<std::string_view, Mode>, 4> kModes = {{
    {"default", Mode::Default},
    {"reduce-overhead", Mode::Default},
    {"max-autotune", Mode::MaxAutotune},
    {"max-autotune-no-cudagraphs", Mode::MaxAutotune},
}};

OptionValue get_mode(const Options& options) {
  return std::string(std::ranges::find(kModes, options.mode, &std::pair<std::string_view, Mode>::second)->first);
}

bool set_mode(Options& options, const OptionValue& value) {
  const auto* name = std::get_if<std::string>(&value);
  const auto* found = name ? std::ranges::find(kModes, *name, &std::pair<std::string_view, Mode>::first) : kModes.end();
  if (found != kModes.end()) options.mode = found->second;
  return found != kModes.end();
}

template <bool Options::*Member>
OptionValue get_flag(const Options& options) {
  return options.*Member;
}

template <bool Options::*Member>
bool set_flag(Options& options, const OptionValue& value) {
  const bool* flag = std::get_if<bool>(&value);
  if (flag) options.*Member = *flag;
  return flag != nullptr;
}

OptionValue get_deterministic(const Options& options) {
  return options.deterministic ? OptionValue(*options.deterministic) : OptionValue();
}

bool set_deterministic(Options& options, const OptionValue& value) {
  if (std::holds_alternative<std::string>(value)) return false;
  const bool* flag = std::get_if<bool>(&value);
  options.deterministic = flag ? std::optional(*flag) : std::nullopt;
  return true;
}

constexpr std::array<Option, 4> kOptions = {{
    {{"mode", R"("default", "reduce-overhead", "max-autotune" or "max-autotune-no-cudagraphs")",
      "Inductor's names. The first two time a few variants of long kernels, the others every variant. None captures "
      "CUDA graphs for you"},
     get_mode,
     set_mode},
    {{"autotune", "True or False", "False times nothing, and takes every choice by rule"},
     get_flag<&Options::autotune>,
     set_flag<&Options::autotune>},
    {{"deterministic", "None, True or False",
      "Orders float scatter-adds, and times no reduction. None follows torch.use_deterministic_algorithms as it stands "
      "when the forward graph compiles"},
     get_deterministic,
     set_deterministic},
    {{"batch_invariant", "True or False",
      "Keeps a quantised matmul in Cupola's kernel at every number of rows, so that a row's bits never depend on the "
      "batch"},
     get_flag<&Options::batch_invariant>,
     set_flag<&Options::batch_invariant>},
}};

std::string text_of(const OptionValue& value) {
  if (const auto* text = std::get_if<std::string>(&value)) return fmt::format("\"{}\"", *text);
  if (const bool* flag = std::get_if<bool>(&value)) return *flag ? "True" : "False";
  return "None";
}

}  // namespace

void Options::set(std::string_view name, const OptionValue& value) {
  std::vector<std::string_view> names;
  for (const Option& option : kOptions) {
    names.push_back(option.info.name);
    if (option.info.name != name) continue;
    if (option.set(*this, value)) return;
    throw std::invalid_argument(
        fmt::format("cupola: option '{}' must be {}, not {}", name, option.info.values, text_of(value)));
  }
  throw std::invalid_argument(
      fmt::format("cupola: unknown option '{}'; the options are {}", name, fmt::join(names, ", ")));
}

std::vector<std::pair<std::string, OptionValue>> Options::items() const {
  std::vector<std::pair<std::string, OptionValue>> result;
  result.reserve(kOptions.size());
  for (const Option& option : kOptions) result.emplace_back(option.info.name, option.get(*this));
  return result;
}

std::vector<OptionInfo> option_table() {
  std::vector<OptionInfo> result;
  result.reserve(kOptions.size());
  for (const Option& option : kOptions) result.push_back(option.info);
  return result;
}

}  // namespace cupola
