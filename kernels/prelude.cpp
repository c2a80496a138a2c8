#include "kernels/prelude.h"

#include <algorithm>
#include <cctype>

namespace cupola {
namespace {

using Words = std::unordered_set<std::string_view>;

void add_words(std::string_view text, Words& words) {
  const auto in_word = [](char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_'; };
  for (auto begin = text.begin(); (begin = std::find_if(begin, text.end(), in_word)) != text.end();) {
    const auto end = std::find_if_not(begin, text.end(), in_word);
    words.emplace(begin, end);
    begin = end;
  }
}

}  // namespace

Helpers::Helpers(std::initializer_list<std::string_view> files) : parts_(1) {
  for (const std::string_view name : files) {
    for (std::string_view rest = embedded_file(name); !rest.empty();) {
      const std::string_view line = rest.substr(0, rest.find('\n'));
      rest.remove_prefix(std::min(rest.size(), line.size() + 1));
      add_line(line);
    }
  }
}

void Helpers::add_line(std::string_view line) {
  const std::string_view content = line.substr(std::min(line.find_first_not_of(' '), line.size()));
  if (line.starts_with("//:")) {
    add_words(line, parts_.emplace_back().names);
  } else if (!content.empty() && !content.starts_with("//")) {
    add_words(line.substr(0, line.find("//")), parts_.back().mentions);
    parts_.back().text.append(line).push_back('\n');
  }
}

std::string Helpers::used_by(std::string_view user) const {
  Words mentioned;
  add_words(user, mentioned);
  std::vector<bool> kept(parts_.size());
  for (bool grew = true; grew;) {
    grew = false;
    for (size_t i = parts_.size(); i-- > 0;) {
      const auto is_mentioned = [&](std::string_view name) { return mentioned.contains(name); };
      if (kept[i] || (i > 0 && std::ranges::none_of(parts_[i].names, is_mentioned))) continue;
      kept[i] = grew = true;
      mentioned.insert(parts_[i].mentions.begin(), parts_[i].mentions.end());
    }
  }
  std::string text;
  for (size_t i = 0; i < parts_.size(); ++i) {
    if (kept[i]) text += parts_[i].text;
  }
  return text;
}

}  // namespace cupola
