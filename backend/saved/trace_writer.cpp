#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <unordered_map>

#include "backend/saved/trace_json.h"
#include "backend/saved/trace_words.h"
#include "ir/error.h"

namespace cupola::saved {
namespace {

template <class Elements, class Write>
Json array_of(const Elements& elements, const Write& write) {
  Json::array_t array;
  array.reserve(elements.size());
  for (const auto& each : elements) array.push_back(write(each));
  return array;
}

// The library's lists in braces allocate twice over.
template <class... Parts>
Json list(Parts&&... parts) {
  Json::array_t array;
  array.reserve(sizeof...(parts));
  (array.emplace_back(std::forward<Parts>(parts)), ...);
  return array;
}

Json tagged(const char* tag, Json content) {
  Json object(Json::value_t::object);
  object.emplace(tag, std::move(content));
  return object;
}

Json write_id(int id) { return id < 0 ? Json() : Json(id); }

uint64_t hash_of_layout(const TraceValue& value) {
  uint64_t hash = hash_combine(static_cast<uint64_t>(value.type.dtype), value.storage_offset.hash());
  for (const Index& size : value.type.sizes) hash = hash_combine(hash, size.hash());
  for (const Index& stride : value.type.strides) hash = hash_combine(hash, stride.hash());
  return hash;
}

bool can_share_type(const TraceValue& a, const TraceValue& b) {
  const auto parts = [](const TraceValue& x) {
    return std::tie(x.type.kind, x.type.dtype, x.type.place, x.type.sizes, x.type.strides, x.storage_offset);
  };
  return a.bindings.empty() && b.bindings.empty() && parts(a) == parts(b);
}

class TraceWriter {
 public:
  TraceWriter(const Trace& trace, std::optional<Place> model_device)
      : trace_(trace), model_device_(model_device), nonnegative_(trace.hints.size()) {}

  Json whole() && {
    Json json(Json::value_t::object);
    json["values"] = array_of(trace_.values, [&](const TraceValue& x) { return type_number(x); });
    json["inputs"] = trace_.inputs;
    json["constants"] = trace_.constants;
    json["calls"] = array_of(trace_.calls, [&](const TraceCall& x) { return call(x); });
    json["outputs"] = arguments(trace_.outputs);
    json["types"] = std::move(types_);
    json["subgraphs"] = array_of(subgraphs_, [&](const Trace* x) { return write_trace(*x, model_device_); });
    Json& symbols = json["symbols"] = Json::array();
    for (const int64_t hint : trace_.hints) {
      symbols.push_back({{"hint", hint}, {"nonnegative", static_cast<bool>(nonnegative_[symbols.size()])}});
    }
    if (!trace_.name.empty()) json["name"] = trace_.name;
    if (trace_.saved_for_backward > 0) json["saved_for_backward"] = trace_.saved_for_backward;
    if (trace_.seeds_each_call) json["seeds_each_call"] = true;
    return json;
  }

 private:
  Json atom(const Atom& x) {
    switch (x.kind) {
      case AtomKind::Symbol:
        if (x.id >= std::ssize(nonnegative_)) bug("symbol {} has no hint", x.id);
        nonnegative_[x.id] = x.range.low >= 0;
        return list("arg", x.id);
      case AtomKind::Div: return list("floordiv", size(x.left), size(x.right));
      case AtomKind::Mod: return list("mod", size(x.left), size(x.right));
      case AtomKind::Min: return list("min", size(x.left), size(x.right));
      case AtomKind::Max: return list("max", size(x.left), size(x.right));
      default: bug("a trace holds a loop variable");
    }
  }

  Json size(const Index& index) {
    if (index.terms().empty()) return index.offset();
    std::vector<Json> terms;
    if (index.offset() != 0) terms.emplace_back(index.offset());
    for (const Term& term : index.terms()) {
      std::vector<Json> factors;
      if (term.coefficient != 1) factors.emplace_back(term.coefficient);
      for (const AtomPtr& factor : term.factors) factors.push_back(atom(*factor));
      terms.push_back(balanced("mul", factors));
    }
    return balanced("add", terms);
  }

  // The format limits how deep formulas nest.
  static Json balanced(const char* name, std::span<Json> operands) {
    if (operands.size() == 1) return std::move(operands.front());
    const size_t half = (operands.size() + 1) / 2;
    return list(name, balanced(name, operands.first(half)), balanced(name, operands.subspan(half)));
  }

  Json place(Place where) const {
    if (!model_device_) return c10::Device(c10::DeviceType{where.type}, where.index).str();
    const bool has_its_index = where.is_cpu() || where.index < 0 || where.index == model_device_->index;
    if (where.type == model_device_->type && has_its_index) return "model";
    if (!where.is_cpu()) fail("a saved model can use one device beside the CPU, but this one uses more");
    return "cpu";
  }

  static Json dtype(DType which) { return std::string(c10::getDtypeNames(static_cast<c10::ScalarType>(which)).first); }
  // As a string, which keeps infinities and NaN.
  static Json real(double number) { return fmt::format("{}", number); }

  // A model's values have few types between them.
  size_t type_number(const TraceValue& x) {
    const uint64_t hash = hash_of_layout(x);
    for (auto [entry, end] = known_types_.equal_range(hash); entry != end; ++entry) {
      if (can_share_type(*entry->second.first, x)) return entry->second.second;
    }
    if (x.bindings.empty()) known_types_.emplace(hash, std::pair(&x, types_.size()));
    types_.push_back(type(x));
    return types_.size() - 1;
  }

  Json type(const TraceValue& x) {
    const auto sizes = [&](const Shape& shape) { return array_of(shape, [&](const Index& n) { return size(n); }); };
    const auto binding = [&](const Binding& b) -> Json {
      return {{"symbol", b.symbol},
              {"from", kBindingSources[static_cast<size_t>(b.source)]},
              {"axis", b.axis},
              {"offset", size(b.offset)},
              {"scale", size(b.scale)}};
    };
    Json json = tagged("kind", kValueKinds[static_cast<size_t>(x.type.kind)]);
    json["dtype"] = dtype(x.type.dtype);
    json["device"] = x.type.kind == ValueKind::Number ? Json("cpu") : place(x.type.place);
    json["sizes"] = sizes(x.type.sizes);
    json["strides"] = sizes(x.type.strides);
    if (x.storage_offset != 0) json["offset"] = size(x.storage_offset);
    if (!x.bindings.empty()) json["binds"] = array_of(x.bindings, binding);
    return json;
  }

  Json arguments(const Argument::List& all) {
    return array_of(all, [&](const Argument& x) { return argument(x); });
  }

  Json subgraph(const Subgraph& x) {
    const auto position = std::ranges::find(subgraphs_, x.trace.get()) - subgraphs_.begin();
    if (position == std::ssize(subgraphs_)) subgraphs_.push_back(x.trace.get());
    return {{"subgraph", position}, {"captures", arguments(x.captures)}};
  }

  Json argument(const Argument& x) {
    if (const auto* reference = x.get<Reference>()) return tagged("value", reference->id);
    if (const auto* flag = x.get<bool>()) return *flag;
    if (const auto* index = x.get<Index>()) return index->constant() ? size(*index) : tagged("size", size(*index));
    if (const auto* number = x.get<double>()) return tagged("float", real(*number));
    if (const auto* z = x.get<std::complex<double>>()) return tagged("complex", list(real(z->real()), real(z->imag())));
    if (const auto* text = x.get<std::string>()) return *text;
    if (const auto* which = x.get<DType>()) return tagged("dtype", dtype(*which));
    if (const auto* where = x.get<Place>()) return tagged("device", place(*where));
    if (const auto* all = x.get<Argument::List>()) return arguments(*all);
    if (const auto* function = x.get<Subgraph>()) return subgraph(*function);
    return {};
  }

  Json call(const TraceCall& x) {
    Json json = list(x.call.op, arguments(x.call.arguments), array_of(x.results, write_id));
    if (x.call.on_host) json.push_back("host");
    if (x.has_effects) json.push_back("effects");
    if (x.in_quant_region) json.push_back("quantised");
    return json;
  }

  const Trace& trace_;
  std::optional<Place> model_device_;
  std::vector<bool> nonnegative_;
  Json::array_t types_;
  std::unordered_multimap<uint64_t, std::pair<const TraceValue*, size_t>> known_types_;
  std::vector<const Trace*> subgraphs_;
};

}  // namespace

Json write_trace(const Trace& trace, std::optional<Place> model_device) {
  return TraceWriter(trace, model_device).whole();
}

}  // namespace cupola::saved
