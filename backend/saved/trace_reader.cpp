#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "backend/saved/container.h"
#include "backend/saved/trace_json.h"
#include "backend/saved/trace_words.h"
#include "ir/error.h"

namespace cupola::saved {
namespace {

// Multiplying out a product of sums takes exponential time, and the simplifier's own arithmetic must not overflow.
constexpr size_t kMostAtoms = 256;
constexpr double kLargestCoefficient = 0x1p48;

template <class Enumeration, size_t Count>
Enumeration one_of(const std::array<std::string_view, Count>& names, const Json& json) {
  const auto found = std::ranges::find(names, as_text(json));
  if (found == names.end()) fail("it has the unknown word '{:.40}'", as_text(json));
  return static_cast<Enumeration>(found - names.begin());
}

double read_float(const Json& json) {
  const std::string& text = as_text(json);
  const char* end = text.data() + text.size();
  double number = 0;
  const auto [stop, error] = std::from_chars(text.data(), end, number);
  if (stop != end || error != std::errc()) fail("'{:.40}' is not a float", text);
  return number;
}

// How many atoms an expression has, and the largest of its numbers.
std::pair<size_t, double> weigh(const Index& index) {
  size_t atoms = 0;
  double largest = std::abs(static_cast<double>(index.offset()));
  for (const Term& term : index.terms()) {
    largest = std::max(largest, std::abs(static_cast<double>(term.coefficient)));
    for (const AtomPtr& factor : term.factors) atoms += 1 + weigh(factor->left).first + weigh(factor->right).first;
  }
  return {atoms, largest};
}

class TraceReader {
 public:
  explicit TraceReader(std::optional<Place> model_device) : model_device_(model_device) {}

  Trace whole(const Json& json) && {
    if (const Json* name = find_member(json, "name")) trace_.name = as_text(*name);
    for (const Json& symbol : as_list(member(json, "symbols"))) {
      const int id = static_cast<int>(trace_.hints.size());
      trace_.hints.push_back(bounded(as_integer(member(symbol, "hint"))).offset());
      symbols_.push_back(as_flag(member(symbol, "nonnegative")) ? Index::symbol(id) : Index::symbol(id, Interval{}));
    }
    read_subgraphs(member(json, "subgraphs"));
    std::vector<TraceValue> types;
    for (const Json& entry : as_list(member(json, "types"))) types.push_back(type(entry));
    const std::vector<Json>& values = as_list(member(json, "values"));
    trace_.values.reserve(values.size());
    for (const Json& number : values) trace_.values.push_back(types[as_position(number, types.size())]);
    defined_.resize(values.size());
    for (const Json& id : as_list(member(json, "inputs"))) trace_.inputs.push_back(define(id));
    for (const Json& id : as_list(member(json, "constants"))) trace_.constants.push_back(define(id));
    for (const Json& entry : as_list(member(json, "calls"))) trace_.calls.push_back(call(entry));
    trace_.outputs = arguments(member(json, "outputs"));
    if (const Json* count = find_member(json, "saved_for_backward")) {
      trace_.saved_for_backward = as_position(*count, trace_.outputs.size() + 1);
    }
    if (const Json* flag = find_member(json, "seeds_each_call")) trace_.seeds_each_call = as_flag(*flag);
    return std::move(trace_);
  }

  Argument argument(const Json& json) const {
    if (json.is_null()) return {};
    if (json.is_boolean()) return {as_flag(json)};
    if (json.is_number()) return {Index(as_integer(json))};
    if (json.is_string()) return {as_text(json)};
    if (json.is_array()) return {arguments(json)};
    if (const Json* position = find_member(json, "value")) {
      const int id = as_position(*position, defined_.size());
      if (!defined_[id]) fail("it uses value {} before defining it", id);
      return {Reference{id}};
    }
    if (const Json* formula = find_member(json, "size")) return {size(*formula)};
    if (const Json* number = find_member(json, "float")) return {read_float(*number)};
    if (const Json* z = find_member(json, "complex")) {
      return {std::complex<double>(read_float(element(*z, 0)), read_float(element(*z, 1)))};
    }
    if (const Json* name = find_member(json, "dtype")) return {dtype(*name)};
    if (const Json* name = find_member(json, "device")) return {place(*name)};
    return {Subgraph{subgraphs_[as_position(member(json, "subgraph"), subgraphs_.size())],
                     arguments(member(json, "captures"))}};
  }

 private:
  void read_subgraphs(const Json& json) {
    std::set<std::string> names;
    for (const Json& entry : as_list(json)) {
      const Trace& subgraph = *subgraphs_.emplace_back(std::make_shared<Trace>(read_trace(entry, model_device_)));
      if (!subgraph.constants.empty()) fail("a subgraph has constants of its own");
      if (!subgraph.name.empty() && !names.insert(subgraph.name).second) fail("two subgraphs have one name");
    }
  }

  Index bounded(Index index) const {
    if (!model_device_) return index;
    const auto [atoms, largest] = weigh(index);
    if (atoms > kMostAtoms || largest > kLargestCoefficient) fail("a size is past the limits of the format");
    return index;
  }

  Index size(const Json& json) const {
    if (!json.is_array()) return bounded(as_integer(json));
    const std::string& name = as_text(element(json, 0));
    if (name == "arg") return symbols_[as_position(element(json, 1), symbols_.size())];
    const Index a = size(element(json, 1));
    const Index b = size(element(json, 2));
    if (name == "add") return bounded(a + b);
    if (name == "min") return bounded(min(a, b));
    if (name == "max") return bounded(max(a, b));
    if (name == "mul") {
      if (model_device_ && weigh(a).second * weigh(b).second > kLargestCoefficient) {
        fail("a size is past the limits of the format");
      }
      return bounded(a * b);
    }
    if (b == 0) fail("a size is divided by zero");
    if (name != "floordiv" && name != "mod") fail("it uses the unknown operation '{:.40}' on sizes", name);
    return bounded(name == "mod" ? a % b : a / b);
  }

  Shape shape(const Json& json) const {
    if (model_device_ && as_list(json).size() > kHighestRank)
      fail("a tensor has more than {} dimensions", kHighestRank);
    Shape sizes;
    for (const Json& each : as_list(json)) {
      if (sizes.emplace_back(size(each)).range().high < 0) fail("a size or a stride is negative");
    }
    return sizes;
  }

  static DType dtype(const Json& name) {
    const auto found = c10::getStringToDtypeMap().find(as_text(name));
    if (found == c10::getStringToDtypeMap().end()) fail("it has the unknown dtype '{:.40}'", as_text(name));
    return static_cast<DType>(found->second);
  }

  Place place(const Json& json) const {
    const std::string& name = as_text(json);
    if (name == "cpu") return {};
    if (model_device_) {
      if (name != "model") fail("it has the unknown device '{:.40}'", name);
      return *model_device_;
    }
    const c10::Device device(name);
    return {static_cast<int8_t>(device.type()), device.index()};
  }

  TraceValue type(const Json& json) const {
    TraceValue x{{one_of<ValueKind>(kValueKinds, member(json, "kind")), dtype(member(json, "dtype")),
                  place(member(json, "device")), shape(member(json, "sizes")), shape(member(json, "strides"))}};
    if (x.type.sizes.size() != x.type.strides.size()) fail("a tensor's sizes and strides differ in number");
    if (const Json* offset = find_member(json, "offset")) x.storage_offset = size(*offset);
    const Json* bindings = find_member(json, "binds");
    if (!bindings) return x;
    for (const Json& binding : as_list(*bindings)) {
      const auto source = one_of<Binding::Source>(kBindingSources, member(binding, "from"));
      const bool has_axis = source == Binding::Source::Size || source == Binding::Source::Stride;
      if ((source == Binding::Source::Number) != (x.type.kind == ValueKind::Number)) {
        fail("a symbol is bound to nothing");
      }
      x.bindings.push_back({as_position(member(binding, "symbol"), symbols_.size()), source,
                            as_position(member(binding, "axis"), has_axis ? x.type.rank() : 1),
                            size(member(binding, "offset")), size(member(binding, "scale"))});
    }
    return x;
  }

  int define(const Json& json) {
    const int id = as_position(json, defined_.size());
    if (defined_[id]) fail("it defines value {} twice", id);
    defined_[id] = true;
    return id;
  }

  Argument::List arguments(const Json& json) const {
    Argument::List all;
    all.reserve(as_list(json).size());
    for (const Json& each : as_list(json)) all.push_back(argument(each));
    return all;
  }

  TraceCall call(const Json& json) {
    constexpr std::array<std::string_view, 3> kMarks = {"host", "effects", "quantised"};
    TraceCall x{{as_text(element(json, 0)), false, arguments(element(json, 1))}};
    for (const Json& id : as_list(element(json, 2))) x.results.push_back(id.is_null() ? -1 : define(id));
    const std::array flags = {&x.call.on_host, &x.has_effects, &x.in_quant_region};
    for (const Json& mark : std::span(as_list(json)).subspan(3)) *flags[one_of<size_t>(kMarks, mark)] = true;
    return x;
  }

  std::optional<Place> model_device_;
  Trace trace_;
  std::vector<Index> symbols_;
  std::vector<std::shared_ptr<const Trace>> subgraphs_;
  std::vector<bool> defined_;
};

}  // namespace

Trace read_trace(const Json& json, std::optional<Place> model_device) { return TraceReader(model_device).whole(json); }
Argument read_literal(const Json& json) { return TraceReader(Place{}).argument(json); }

}  // namespace cupola::saved
