#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace cupola {

// JSON whose numbers are all 64-bit integers. Torch ships no JSON library, and a build needs nothing but torch.
// Parsing and the accessors throw Error, which says what was expected.
class Json {
 public:
  using Array = std::vector<Json>;
  using Object = std::vector<std::pair<std::string, Json>>;

  static constexpr int kDeepestNesting = 64;

  Json() = default;
  template <class T>
  requires(!std::is_same_v<T, Json>) Json(T value) : value_(std::move(value)) {}  // NOLINT(google-explicit-constructor)

  static Json parse(std::string_view text);
  std::string dump() const;

  template <class T>
  bool is() const {
    return std::holds_alternative<T>(value_);
  }
  bool is_null() const { return is<std::monostate>(); }

  bool flag() const;
  int64_t integer() const;
  // An integer that is a position in something of that size.
  int position(size_t size) const;
  const std::string& text() const;
  const Array& array() const;
  const Object& object() const;

  const Json& at(size_t position) const;
  const Json& operator[](std::string_view key) const;
  const Json* find(std::string_view key) const;

 private:
  template <class T>
  const T& as(std::string_view expected) const;

  std::variant<std::monostate, bool, int64_t, std::string, Array, Object> value_;
};

}  // namespace cupola
