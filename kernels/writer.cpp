#include "kernels/writer.h"

#include <algorithm>
#include <utility>

namespace cupola {
namespace {

// The writer's variables are numbered after the kernel's own.
constexpr int kFirstVariable = kColumn + 1;

}  // namespace

Writer::Writer(const KernelBody& kernel, const Addressing& addressing, const Target& target)
    : kernel_(kernel), addressing_(addressing), target_(target) {}

void Writer::append(std::string_view text) {
  lines_.append(2 * static_cast<size_t>(depth_), ' ').append(text).push_back('\n');
}

void Writer::close(std::string_view after) {
  --depth_;
  append(fmt::format("}}{}", after));
}

void Writer::otherwise() {
  --depth_;
  open("}} else");
}

void Writer::fail_if(std::string_view fails, Fault fault) {
  const int number = static_cast<int>(fault);
  if (held_faults_) {
    held_faults_->insert(fault);
    return line("if ({}) held_fault = {};", fails, number);
  }
  if (!defers_faults_) return line("if ({}) FAULT({}, \"{}\");", fails, number, message_of(fault));
  line("if ({}) note_fault({});", fails, number);
  noted_faults_.insert(fault);
}

void Writer::hold_faults() {
  if (!has(kernel_, ScalarKind::Require)) return;
  open("");
  line("u32 held_fault = 0;");
  held_faults_.emplace();
}

void Writer::release_faults() {
  const std::optional<std::set<Fault>> held = std::exchange(held_faults_, {});
  if (!held) return;
  for (const Fault fault : *held) fail_if(fmt::format("held_fault == {}", static_cast<int>(fault)), fault);
  close();
}

bool Writer::raise_noted_faults() {
  if (noted_faults_.empty()) return false;
  defers_faults_ = false;
  line("const u32 noted = take_fault();");
  for (const Fault fault : noted_faults_) fail_if(fmt::format("noted == {}", static_cast<int>(fault)), fault);
  return true;
}

std::string Writer::take_lines() { return std::exchange(lines_, {}); }

std::string Writer::fresh(std::string_view stem) { return fmt::format("{}{}", stem, names_++); }

Index Writer::variable(std::string name, const Index& extent) {
  variables_.push_back(std::move(name));
  return Index::variable(Role::Loop, kFirstVariable + static_cast<int>(variables_.size()) - 1, extent);
}

Index Writer::define(std::string_view name, const Index& extent, std::string_view value) {
  line("const idx {} = {};", name, value);
  return variable(std::string(name), extent);
}

std::string Writer::text(const Index& index) {
  if (!index.constant() && index.is_uniform()) return "idx(" + parameter({Parameter::Kind::Size, -1, index}) + ")";
  // One parameter for the whole offset lets kernels that differ only in that share their text.
  std::vector<Term> fixed;
  std::ranges::copy_if(index.terms(), std::back_inserter(fixed),
                       [](const Term& term) { return Index::of(term).is_uniform(); });
  if (!fixed.empty()) {
    const Index offset = Index::sum(std::move(fixed), index.offset());
    const std::string moving = text(index - offset);
    return moving + " + " + text(offset);
  }
  return format_sum(index, [&](const Term& term) {
    Term uniform;
    std::string factors;
    for (const AtomPtr& atom : term.factors) {
      if (atom->uniform) {
        uniform.factors.push_back(atom);
      } else {
        factors += (factors.empty() ? "" : " * ") + text(*atom);
      }
    }
    if (uniform.factors.empty()) return factors;
    return text(Index::of(uniform)) + (factors.empty() ? "" : " * " + factors);
  });
}

std::string Writer::text(const Atom& atom) {
  if (atom.kind == AtomKind::Variable) {
    if (atom.role == Role::Outer) return std::string(cupola::name_of(static_cast<Outer>(atom.id)));
    if (atom.role != Role::Loop || atom.id < kFirstVariable) bug("a variable of kernel {} has no name", kernel_.name);
    return variables_[atom.id - kFirstVariable];
  }
  if (atom.kind == AtomKind::Div || atom.kind == AtomKind::Mod) return quotient_or_remainder(atom);
  const std::string left = text(atom.left);
  return fmt::format("{}({}, {})", atom.kind == AtomKind::Min ? "least" : "greatest", left, text(atom.right));
}

std::string Writer::quotient_or_remainder(const Atom& atom) {
  const bool divides = atom.kind == AtomKind::Div;
  std::string operands = text(atom.left);
  operands += ", " + text(atom.right);
  if (!is_nonnegative(atom.left) || !is_nonnegative(atom.right)) {
    return fmt::format("{}({})", divides ? "floor_div" : "floor_mod", operands);
  }
  if (!addressing_.wide && atom.right.is_uniform() && !atom.right.constant()) {
    operands += ", " + parameter({Parameter::Kind::Divisor, -1, atom.right});
  }
  return fmt::format("{}({})", divides ? "quotient" : "modulo", operands);
}

std::string Writer::parameter(const Parameter& parameter) {
  if (std::ranges::find(parameters_, parameter) == parameters_.end()) parameters_.push_back(parameter);
  return name_of(parameter);
}

std::string Writer::pointer(int buffer) { return parameter({Parameter::Kind::Pointer, buffer}); }
std::string Writer::value(int buffer, const Index& address) {
  return parameter({Parameter::Kind::Value, buffer, address});
}
std::string Writer::number(int64_t value) { return parameter({Parameter::Kind::Size, -1, value}); }
std::string Writer::workspace() { return parameter({Parameter::Kind::Workspace}); }

std::string Writer::overlap() { return parameter({Parameter::Kind::Overlap}); }

std::string Writer::name_of(const Parameter& parameter) const {
  const auto number = std::ranges::find(parameters_, parameter) - parameters_.begin();
  switch (parameter.kind) {
    case Parameter::Kind::Pointer:
      return fmt::format("{}{}", kernel_.buffers[parameter.buffer].written ? "out" : "in", number);
    case Parameter::Kind::Value: return fmt::format("value{}", number);
    case Parameter::Kind::Size: return fmt::format("size{}", number);
    case Parameter::Kind::Divisor: return fmt::format("divisor{}", number);
    case Parameter::Kind::Overlap: return "overlap";
    case Parameter::Kind::Workspace: break;
  }
  return "workspace";
}

std::string Writer::type_of(const Parameter& parameter) const {
  if (parameter.kind == Parameter::Kind::Workspace) return "u8*";
  if (parameter.kind != Parameter::Kind::Pointer) return parameter.kind == Parameter::Kind::Size ? "i64" : "u64";
  const Buffer& buffer = kernel_.buffers[parameter.buffer];
  return fmt::format("{}{}*{}", buffer.written ? "" : "const ", cupola::name_of(buffer.dtype),
                     buffer.shared ? "" : " __restrict__");
}

}  // namespace cupola
