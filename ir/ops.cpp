#include "ir/ops.h"

#include <array>

namespace cupola {
namespace {

struct OpInfo {
  std::string_view name;
  int arity;
  int cost;
};

#define CUPOLA_ROW(op, name, arity, cost) OpInfo{name, arity, cost},
constexpr std::array kOps = {CUPOLA_OPS(CUPOLA_ROW)};
#undef CUPOLA_ROW

}  // namespace

std::string_view name_of(Op op) { return kOps[static_cast<size_t>(op)].name; }
int arity_of(Op op) { return kOps[static_cast<size_t>(op)].arity; }
int cost_of(Op op) { return kOps[static_cast<size_t>(op)].cost; }
bool is_comparison(Op op) { return op == Op::Eq || op == Op::Ne || op == Op::Lt || op == Op::Le; }

std::string_view name_of(Fold fold) {
  constexpr std::array kNames = {"Sum", "Product", "Max", "Min", "ArgMax", "ArgMin", "Deviation", "ExpSum"};
  return kNames[static_cast<size_t>(fold)];
}

std::string_view message_of(Fault fault) {
  constexpr std::array kMessages = {"no fault", "index out of range", "ZeroDivisionError", "invalid jagged offsets"};
  return kMessages[static_cast<size_t>(fault)];
}

}  // namespace cupola
