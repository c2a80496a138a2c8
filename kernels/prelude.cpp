#include "kernels/prelude.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <mutex>
#include <unordered_set>
#include <vector>

namespace cupola {
namespace {

using Words = std::unordered_set<std::string_view>;

struct Part {
  Words names;  // Empty for the part that is always kept.
  Words mentions;
  std::string text;
};

void add_words(std::string_view text, Words& words) {
  const auto in_word = [](char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_'; };
  for (auto begin = text.begin(); (begin = std::find_if(begin, text.end(), in_word)) != text.end();) {
    const auto end = std::find_if_not(begin, text.end(), in_word);
    words.emplace(begin, end);
    begin = end;
  }
}

// The words point into `file`.
std::vector<Part> parts_of(std::string_view file) {
  std::vector<Part> parts(1);
  while (!file.empty()) {
    const std::string_view line = file.substr(0, file.find('\n'));
    file.remove_prefix(std::min(file.size(), line.size() + 1));
    const std::string_view content = line.substr(std::min(line.find_first_not_of(' '), line.size()));
    if (line.starts_with("//:")) {
      add_words(line, parts.emplace_back().names);
    } else if (!content.empty() && !content.starts_with("//")) {
      add_words(line.substr(0, line.find("//")), parts.back().mentions);
      parts.back().text.append(line).push_back('\n');
    }
  }
  return parts;
}

const std::vector<Part>& cached_parts_of(std::string_view file) {
  static std::mutex mutex;
  static std::map<std::string, std::vector<Part>, std::less<>> cache;
  const std::lock_guard lock(mutex);
  auto found = cache.find(file);
  if (found == cache.end()) {
    found = cache.try_emplace(std::string(file)).first;
    found->second = parts_of(found->first);
  }
  return found->second;
}

}  // namespace

std::string used_helpers(std::string_view file, std::string_view user) {
  const std::vector<Part>& parts = cached_parts_of(file);
  Words mentioned;
  add_words(user, mentioned);
  std::vector<bool> kept(parts.size());
  for (bool grew = true; grew;) {
    grew = false;
    for (size_t i = parts.size(); i-- > 0;) {
      const auto is_mentioned = [&](std::string_view name) { return mentioned.contains(name); };
      if (kept[i] || (i > 0 && std::ranges::none_of(parts[i].names, is_mentioned))) continue;
      kept[i] = grew = true;
      mentioned.insert(parts[i].mentions.begin(), parts[i].mentions.end());
    }
  }
  std::string text;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (kept[i]) text += parts[i].text;
  }
  return text;
}

}  // namespace cupola
