#include "backend/saved/json.h"

#include <algorithm>
#include <charconv>

#include "ir/error.h"

namespace cupola {
namespace {

class Parser {
 public:
  explicit Parser(std::string_view text) : size_(text.size()), rest_(text) {}

  Json whole() {
    Json result = value(0);
    skip_spaces();
    if (!rest_.empty()) expected("the end");
    return result;
  }

 private:
  [[noreturn]] void expected(std::string_view what) const {
    fail("expected {} at byte {} of the JSON", what, size_ - rest_.size());
  }

  void skip_spaces() { rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\n\r"), rest_.size())); }

  bool take(std::string_view token) {
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  bool take_token(std::string_view token) {
    skip_spaces();
    return take(token);
  }

  Json value(int depth) {
    if (depth >= Json::kDeepestNesting) fail("the JSON is nested more than {} deep", Json::kDeepestNesting);
    if (take_token("\"")) return text();
    if (take("[")) return sequence<Json::Array>("]", [&] { return value(depth + 1); });
    if (take("{")) return sequence<Json::Object>("}", [&] { return member(depth + 1); });
    if (take("null")) return {};
    if (take("true")) return true;
    if (take("false")) return false;
    int64_t number = 0;
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), number);
    if (error != std::errc()) expected("a value");
    rest_.remove_prefix(end - rest_.data());
    return number;
  }

  template <class Elements, class Read>
  Elements sequence(std::string_view closer, const Read& read) {
    Elements elements;
    while (!take_token(closer)) {
      if (!elements.empty() && !take(",")) expected(fmt::format("',' or '{}'", closer));
      elements.push_back(read());
    }
    return elements;
  }

  std::pair<std::string, Json> member(int depth) {
    if (!take_token("\"")) expected("a key");
    std::string key = text();
    if (!take_token(":")) expected("':'");
    return {std::move(key), value(depth)};
  }

  std::string text() {
    std::string result;
    while (!take("\"")) {
      if (rest_.empty() || static_cast<uint8_t>(rest_.front()) < ' ') expected("the end of a string");
      if (take("\\u")) {
        append_utf8(code_point(), result);
      } else {
        result.push_back(take("\\") ? escaped() : rest_.front());
        rest_.remove_prefix(1);
      }
    }
    return result;
  }

  char escaped() const {
    const size_t which = rest_.empty() ? std::string_view::npos : std::string_view("\"\\/bfnrt").find(rest_.front());
    if (which == std::string_view::npos) expected("an escape");
    return "\"\\/\b\f\n\r\t"[which];
  }

  uint32_t code_unit() {
    uint32_t unit = 0;
    const std::string_view digits = rest_.substr(0, 4);
    if (digits.size() < 4 || std::from_chars(digits.begin(), digits.end(), unit, 16).ptr != digits.end()) {
      expected("four hexadecimal digits");
    }
    rest_.remove_prefix(4);
    return unit;
  }

  uint32_t code_point() {
    const uint32_t high = code_unit();
    if (high < 0xD800 || high > 0xDFFF) return high;
    const uint32_t low = high < 0xDC00 && take("\\u") ? code_unit() : 0;
    if (low < 0xDC00 || low > 0xDFFF) expected("a surrogate pair");
    return 0x10000 + ((high - 0xD800) << 10) + (low - 0xDC00);
  }

  static void append_utf8(uint32_t point, std::string& text) {
    if (point < 0x80) return text.push_back(static_cast<char>(point));
    const int followers = point < 0x800 ? 1 : point < 0x10000 ? 2 : 3;
    text.push_back(static_cast<char>((0xFF80 >> followers) | (point >> (6 * followers))));
    for (int k = followers - 1; k >= 0; --k) text.push_back(static_cast<char>(0x80 | ((point >> (6 * k)) & 0x3F)));
  }

  size_t size_;
  std::string_view rest_;
};

std::string quoted(const std::string& text) {
  std::string result = "\"";
  for (const char letter : text) {
    const bool plain = static_cast<uint8_t>(letter) >= ' ' && letter != '"' && letter != '\\';
    result += plain ? std::string(1, letter) : fmt::format("\\u{:04x}", static_cast<uint8_t>(letter));
  }
  return result + '"';
}

}  // namespace

Json Json::parse(std::string_view text) { return Parser(text).whole(); }

std::string Json::dump() const {
  if (is_null()) return "null";
  if (is<bool>()) return flag() ? "true" : "false";
  if (is<int64_t>()) return std::to_string(integer());
  if (is<std::string>()) return quoted(text());
  std::string inside;
  const auto add = [&](const std::string& part) { inside += (inside.empty() ? "" : ",") + part; };
  if (is<Array>()) {
    for (const Json& element : array()) add(element.dump());
    return '[' + inside + ']';
  }
  for (const auto& [key, member] : object()) add(quoted(key) + ':' + member.dump());
  return '{' + inside + '}';
}

template <class T>
const T& Json::as(std::string_view expected) const {
  if (!is<T>()) fail("expected {} in the JSON, but found {:.40}", expected, dump());
  return std::get<T>(value_);
}

bool Json::flag() const { return as<bool>("true or false"); }
int64_t Json::integer() const { return as<int64_t>("an integer"); }
const std::string& Json::text() const { return as<std::string>("a string"); }
const Json::Array& Json::array() const { return as<Array>("an array"); }
const Json::Object& Json::object() const { return as<Object>("an object"); }

int Json::position(size_t size) const {
  if (integer() < 0 || static_cast<size_t>(integer()) >= size) fail("it refers to item {} of {}", integer(), size);
  return static_cast<int>(integer());
}

const Json& Json::at(size_t position) const {
  if (position >= array().size()) fail("the array {:.40} in the JSON is too short", dump());
  return array()[position];
}

const Json* Json::find(std::string_view key) const {
  const auto found = std::ranges::find(object(), key, &Object::value_type::first);
  return found == object().end() ? nullptr : &found->second;
}

const Json& Json::operator[](std::string_view key) const {
  const Json* member = find(key);
  if (!member) fail("an object in the JSON lacks \"{}\"", key);
  return *member;
}

}  // namespace cupola
