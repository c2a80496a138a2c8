#include "include/cupola/options.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <stdexcept>

#include "runtime/support/option_names.h"
#include "runtime/support/option_parsing.h"

namespace cupola {
namespace {

struct Option {
  OptionInfo info;
  OptionValue (*get)(const Options&);         // Null for a name of Inductor's, which sets one of ours.
  bool (*set)(Options&, const OptionValue&);  // False if the value does not fit.
};

// Inductor's names, since callers pass them to any backend. The first name of a mode is the one that is saved.
constexpr std::array<std::pair<std::string_view, Mode>, 5> kModes = {{
    {"default", Mode::Default},
    {"lite", Mode::Default},
    {"reduce-overhead", Mode::ReduceOverhead},
    {"max-autotune", Mode::MaxAutotune},
    {"max-autotune-no-cudagraphs", Mode::MaxAutotuneNoCudaGraphs},
}};

bool is_none(const OptionValue& value) {
  const auto* text = std::get_if<std::string>(&value);
  return text ? normalized(*text) == "none" : std::holds_alternative<std::monostate>(value);
}

// What os.environ gives for a variable that is set to nothing.
bool is_blank(const OptionValue& value) {
  const auto* text = std::get_if<std::string>(&value);
  return text && normalized(*text).empty();
}

std::optional<bool> flag_in(const OptionValue& value) {
  if (const auto* text = std::get_if<std::string>(&value)) return flag_from(*text);
  const bool* flag = std::get_if<bool>(&value);
  return flag ? std::optional(*flag) : std::nullopt;
}

OptionValue get_mode(const Options& options) {
  return std::string(std::ranges::find(kModes, options.mode, &std::pair<std::string_view, Mode>::second)->first);
}

bool set_mode(Options& options, const OptionValue& value) {
  if (std::holds_alternative<bool>(value)) return false;
  const std::string name = is_none(value) ? "default" : normalized(std::get<std::string>(value));
  const auto* found = std::ranges::find(kModes, name, [](const auto& mode) { return normalized(mode.first); });
  if (found != kModes.end()) options.mode = found->second;
  return found != kModes.end();
}

template <bool Options::*Member>
OptionValue get_flag(const Options& options) {
  return options.*Member;
}

template <bool Options::*Member>
bool set_flag(Options& options, const OptionValue& value) {
  const std::optional<bool> flag = flag_in(value);
  if (flag) options.*Member = *flag;
  return flag.has_value();
}

template <std::optional<bool> Options::*Member>
OptionValue get_flag_or_none(const Options& options) {
  const std::optional<bool>& flag = options.*Member;
  return flag ? OptionValue(*flag) : OptionValue();
}

template <std::optional<bool> Options::*Member>
bool set_flag_or_none(Options& options, const OptionValue& value) {
  const std::optional<bool> flag = flag_in(value);
  if (!flag && !is_none(value)) return false;
  options.*Member = flag;
  return true;
}

// Several names ask for this, so one that is False does not undo another.
bool ask_for_max_autotune(Options& options, const OptionValue& value) {
  const std::optional<bool> flag = flag_in(value);
  if (flag == true) {
    const bool replays = options.mode == Mode::ReduceOverhead || options.mode == Mode::MaxAutotune;
    options.mode = replays ? Mode::MaxAutotune : Mode::MaxAutotuneNoCudaGraphs;
  }
  return flag.has_value();
}

constexpr std::array<Option, 13> kOptions = {{
    {{"mode", R"("default", "lite", "reduce-overhead", "max-autotune" or "max-autotune-no-cudagraphs")",
      "Inductor's names. The first three time a few variants of long kernels, the others every variant"},
     get_mode,
     set_mode},
    {{"autotune", "True or False", "False times nothing, and takes every choice by rule"},
     get_flag<&Options::autotune>,
     set_flag<&Options::autotune>},
    {{"deterministic", "None, True or False",
      "Orders float scatter-adds, and times no reduction. None follows torch.use_deterministic_algorithms as it stands "
      "when the forward graph compiles, and is True under batch_invariant"},
     get_flag_or_none<&Options::deterministic>,
     set_flag_or_none<&Options::deterministic>},
    {{"batch_invariant", "True or False",
      "Gives each matmul and attention one order of arithmetic, so that a token has the same bits in any batch, in "
      "prefill, in decoding and in training. Warns of library calls that may break that"},
     get_flag<&Options::batch_invariant>,
     set_flag<&Options::batch_invariant>},
    {{"fuse_attention", "None, True or False",
      "False leaves attention that is written out as separate operators. True is the same as None"},
     get_flag_or_none<&Options::fuse_attention>,
     set_flag_or_none<&Options::fuse_attention>},
    {{"move_bias", "None, True or False",
      "Adds a matmul's bias in the next kernel if one reads the result anyway, and else in the "
      "matmul. None is True in the max-autotune modes"},
     get_flag_or_none<&Options::move_bias>,
     set_flag_or_none<&Options::move_bias>},
    {{"cuda_graphs", "None, True or False",
      "Under torch.compile, records each graph's launches and replays them. None is True in the modes reduce-overhead "
      "and max-autotune"},
     get_flag_or_none<&Options::cuda_graphs>,
     set_flag_or_none<&Options::cuda_graphs>},
    {{"freezing", "None, True or False",
      "In inference, computes what depends on weights alone only once. None is True for a saved model, and follows "
      "Inductor's switch under torch.compile"},
     get_flag_or_none<&Options::freezing>,
     set_flag_or_none<&Options::freezing>},
    {{"triton.cudagraphs", "True or False"}, nullptr, set_flag_or_none<&Options::cuda_graphs>},
    {{"max_autotune", "True or False"}, nullptr, ask_for_max_autotune},
    {{"max_autotune_pointwise", "True or False"}, nullptr, ask_for_max_autotune},
    {{"max_autotune_gemm", "True or False"}, nullptr, ask_for_max_autotune},
    {{"coordinate_descent_tuning", "True or False"}, nullptr, ask_for_max_autotune},
}};

const Option* find_option(std::string_view name) {
  const std::string plain = normalized(name);
  const auto* found = std::ranges::find(kOptions, plain, [](const Option& option) { return option.info.name; });
  return found == kOptions.end() ? nullptr : found;
}

std::string text_of(const OptionValue& value) {
  if (const auto* text = std::get_if<std::string>(&value)) return fmt::format("\"{}\"", *text);
  if (const bool* flag = std::get_if<bool>(&value)) return *flag ? "True" : "False";
  return "None";
}

[[noreturn]] void refuse_value(const Option& option, const OptionValue& value) {
  std::string message =
      fmt::format("cupola: option '{}' must be {}, not {}", option.info.name, option.info.values, text_of(value));
  if (const auto* typed = std::get_if<std::string>(&value); typed && option.set == set_mode) {
    std::array<std::string_view, kModes.size()> names;
    std::ranges::transform(kModes, names.begin(), &std::pair<std::string_view, Mode>::first);
    if (const auto meant = nearest(*typed, names)) message += fmt::format("; did you mean \"{}\"?", *meant);
  }
  throw std::invalid_argument(message);
}

}  // namespace

bool is_option(std::string_view name) { return find_option(name) != nullptr; }

void refuse_option(std::string_view name, std::span<const std::string_view> further_names) {
  std::vector<std::string_view> own;
  std::vector<std::string_view> all;
  for (const Option& option : kOptions) {
    all.push_back(option.info.name);
    if (option.get) own.push_back(option.info.name);
  }
  all.insert(all.end(), further_names.begin(), further_names.end());
  const std::optional<std::string_view> meant = nearest(name, all);
  const std::string lead = meant ? fmt::format("did you mean '{}'? The", *meant) : "the";
  throw std::invalid_argument(
      fmt::format("cupola: unknown option '{}'; {} options are {}", name, lead, fmt::join(own, ", ")));
}

void Options::set(std::string_view name, const OptionValue& value) {
  const Option* option = find_option(name);
  if (!option) refuse_option(name);
  if (!is_blank(value) && !option->set(*this, value)) refuse_value(*option, value);
}

std::vector<std::pair<std::string, OptionValue>> Options::items() const {
  std::vector<std::pair<std::string, OptionValue>> result;
  for (const Option& option : kOptions) {
    if (option.get) result.emplace_back(option.info.name, option.get(*this));
  }
  return result;
}

std::vector<OptionInfo> option_table() {
  std::vector<OptionInfo> result;
  for (const Option& option : kOptions) {
    if (option.get) result.push_back(option.info);
  }
  return result;
}

}  // namespace cupola
