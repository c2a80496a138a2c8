// A Body's loads and stores: a whole vector at once where the addresses allow it, else lane by lane.
#include <fmt/ranges.h>

#include <numeric>

#include "kernels/body.h"

namespace cupola {
namespace {

// Below this many vectors between two seams, too many vectors cross one for a separate fast path to pay.
constexpr int kFewestVectorsBetweenSeams = 4;
// The outermost two of them still store element by element.
constexpr int kFewestThreadsToShift = 8;

std::string guarded(const std::string& condition) { return condition.empty() ? "" : "if (" + condition + ") "; }

std::string_view updater_of(const Store& store) { return store.update == Update::Add ? "accumulate" : "keep_largest"; }

}  // namespace

int Body::alignment(int buffer, const Index& address) const {
  const int size = size_of(kernel_.buffers[buffer].dtype);
  if (!out_.addressing().aligned[buffer]) return size;
  return static_cast<int>(std::gcd(address.known_multiple() % kAlignment * size, int64_t{kAlignment}));
}

std::string Body::pointer_to(ScalarId load) {
  const Scalar& scalar = kernel_.scalars[load];
  const std::string address = out_.text(resolve(at_points(scalar.index)));
  return fmt::format("{} + ({})", out_.pointer(scalar.buffer), address);
}

std::string Body::address_of(const Store& store) { return out_.text(resolve(at_points(store.address))); }

// The address in a vector that lies within one row of every tensor whose width the vector does not divide.
// `conditions` receives the tests for that.
Index Body::without_seams(const Index& address, std::vector<std::string>& conditions) {
  Index result = address.offset();
  for (const Term& term : address.terms()) {
    Index product = term.coefficient;
    for (const AtomPtr& atom : term.factors) {
      Index factor = Index::of(atom);
      const bool divides = atom->kind == AtomKind::Div || atom->kind == AtomKind::Mod;
      if (divides && varies(factor) && atom->right.is_uniform() && atom->right.range().low >= 0) {
        const Index dividend = without_seams(atom->left, conditions);
        const Index first = dividend - lane_;
        const bool wide = atom->right.range().high >= int64_t{kFewestVectorsBetweenSeams} * points_.lanes;
        if (wide && !varies(first)) {
          std::string test = out_.text(first % atom->right + points_.lanes);
          test += " <= " + out_.text(atom->right);
          if (std::ranges::count(conditions, test) == 0) conditions.push_back(std::move(test));
          factor = atom->kind == AtomKind::Div ? first / atom->right : first % atom->right + lane_;
        } else {
          factor = atom->kind == AtomKind::Div ? dividend / atom->right : dividend % atom->right;
        }
      }
      product = product * factor;
    }
    result = result + product;
  }
  return result;
}

// One expression for all the lanes, if they read one element or neighbouring ones.
std::optional<std::string> Body::whole_load(const Scalar& load, const Index& address, int lanes) {
  const bool same = !varies(address);
  const Index first = same ? address : address - lane_;
  if (varies(first)) return std::nullopt;
  const std::string pointer = out_.pointer(load.buffer);
  const std::string place = fmt::format("{} + ({})", pointer, out_.text(first));
  if (!same) {
    return fmt::format("load<{}, {}>({}{})", lanes, alignment(load.buffer, first), place,
                       points_.count.empty() ? "" : ", " + points_.count);
  }
  const std::string one = fmt::format("load<1, {}>({})", size_of(load.dtype), place);
  return lanes == 1 ? one : fmt::format("splat<{}>({})", lanes, one);
}

void Body::print_lanes(const Scalar& load, const std::string& name, const Index& address) {
  const std::string condition = guarded(active(load.guard, points_.lanes));
  const std::string pointer = out_.pointer(load.buffer);
  out_.line("LANES({}) {}set({}, lane, {}[{}]);", points_.lanes, condition, name, pointer, out_.text(address));
}

Body::Variable Body::print_load(ScalarId id) {
  const Scalar& load = kernel_.scalars[id];
  const int lanes = lanes_of(id);
  if (kernel_.buffers[load.buffer].by_value) {
    const std::string one = fmt::format("from_bits<{}>({})", name_of(load.dtype), out_.value(load.buffer, load.index));
    return declare(id, lanes, lanes == 1 ? one : fmt::format("splat<{}>({})", lanes, one));
  }
  const Index address = resolve(at_points(load.index));
  const bool guard_varies = load.guard != kNoScalar && value(load.guard).lanes > 1;
  if (const auto whole = guard_varies ? std::nullopt : whole_load(load, address, lanes)) {
    if (load.guard == kNoScalar) return declare(id, lanes, *whole);
    return declare(id, lanes,
                   fmt::format("{} ? {} : {}{{}}", in_lane(load.guard), *whole, vector_type(load.dtype, lanes)));
  }
  if (guard_varies && lanes_share_register() && !varies(address - lane_)) {
    return declare(id, lanes,
                   fmt::format("load_where({}, {}, {}{})", out_.pointer(load.buffer), out_.text(address - lane_),
                               value(load.guard).name, points_.count.empty() ? "" : ", " + points_.count));
  }
  Variable variable = declare(id, lanes, "{}");
  std::vector<std::string> conditions;
  const auto seamless = guard_varies ? std::nullopt : whole_load(load, without_seams(address, conditions), lanes);
  if (!seamless || conditions.empty()) {
    print_lanes(load, variable.name, address);
    return variable;
  }
  out_.open("if ({})", fmt::join(conditions, " && "));
  out_.line("{}{} = {};", guarded(active(load.guard, 1)), variable.name, *seamless);
  out_.otherwise();
  print_lanes(load, variable.name, address);
  out_.close();
  return variable;
}

void Body::store(const std::vector<int>& stores) {
  std::vector<ScalarId> inputs;
  for (const int number : stores) std::ranges::copy(inputs_of(kernel_.stores[number]), std::back_inserter(inputs));
  values(inputs);
  for (const int number : stores) print_store(kernel_.stores[number]);
}

void Body::print_store(const Store& store) {
  const Index address = resolve(at_points(store.address));
  const bool guard_varies = store.guard != kNoScalar && value(store.guard).lanes > 1;
  if (guard_varies) return print_store_lanes(store, address);
  if (is_atomic(store.update) && !lanes_share_register()) return print_atomics(store, address);
  if (!varies(address - lane_)) return print_whole_store(store, address - lane_);
  std::vector<std::string> conditions;
  const Index first = (lanes_share_register() ? without_seams(address, conditions) : address) - lane_;
  if (conditions.empty() || varies(first)) return print_store_lanes(store, address);
  out_.open("if ({})", fmt::join(conditions, " && "));
  print_whole_store(store, first);
  out_.otherwise();
  print_store_lanes(store, address);
  out_.close();
}

void Body::print_whole_store(const Store& store, const Index& first) {
  const std::string pointer = out_.pointer(store.buffer);
  const std::string place = fmt::format("{} + ({})", pointer, out_.text(first));
  const std::string count = points_.count.empty() ? "" : ", " + points_.count;
  const int aligned = alignment(store.buffer, first);
  std::string stored = vector(store.value);
  if (is_atomic(store.update)) {
    stored = fmt::format("{}(load<{}, {}>({}{}), {})", store.update == Update::Add ? "add" : "maximum", points_.lanes,
                         aligned, place, count, stored);
  }
  const int bytes = points_.lanes * size_of(kernel_.buffers[store.buffer].dtype);
  const bool in_pieces =
      aligned < kAlignment ? bytes >= kAlignment && points_.threads >= kFewestThreadsToShift : bytes == 2 * kAlignment;
  const bool follows_row = moves_by_one(store.address, kColumn) && inputs_of(store).size() == 1;
  if (points_.threads > 1 && in_pieces && follows_row) {
    // A thread also writes its neighbour's elements, which that one must have read.
    if (store.in_place) out_.line("if ({}) sync_warp();", points_.all_full);
    out_.line("store_together<{}, {}>({}, {}, {}{});", points_.threads, aligned, points_.all_full, place, stored,
              count);
    return;
  }
  out_.line("{}store<{}>({}, {}{});", guarded(active(store.guard, 1)), aligned, place, stored, count);
}

void Body::print_atomics(const Store& store, const Index& address) {
  const std::string pointer = out_.pointer(store.buffer);
  const Index first = address - lane_;
  const bool adds_floats = store.update == Update::Add && kernel_.buffers[store.buffer].dtype == DType::F32;
  const bool is_whole = points_.lanes == 4 && points_.count.empty() && !varies(first);
  if (adds_floats && is_whole && out_.target().has_vector_atomics() && alignment(store.buffer, first) == kAlignment) {
    const std::string condition = guarded(active(store.guard, 1));
    if (!points_.run.empty())
      return out_.line("{}{}.take({}, {});", condition, points_.run, out_.text(first), vector(store.value));
    return out_.line("{}accumulate_four({} + ({}), {}.cell);", condition, pointer, out_.text(first),
                     vector(store.value));
  }
  // Only an index tells the next thread's address from this one's, and indices are often sorted or few.
  const bool may_meet = with_variable(store.address, kRow, 1) == with_variable(store.address, kRow, 0);
  if (points_.lanes > 1 || points_.threads != kWarp || !may_meet) return print_store_lanes(store, address);
  const std::string guard = active(store.guard, 1);
  const std::string place = guard.empty() ? out_.text(address) : fmt::format("{} ? {} : -1", guard, out_.text(address));
  out_.line("{}_in_runs({}, {}, {}, {});", updater_of(store), points_.all_full, pointer, place,
            value(store.value).name);
}

void Body::print_store_lanes(const Store& store, const Index& address) {
  const std::string pointer = out_.pointer(store.buffer);
  const std::string each = fmt::format("LANES({}) {}", points_.lanes, guarded(active(store.guard, points_.lanes)));
  if (is_atomic(store.update)) {
    out_.line("{}{}({} + ({}), {});", each, updater_of(store), pointer, out_.text(address), in_lane(store.value));
  } else {
    out_.line("{}{}[{}] = {};", each, pointer, out_.text(address), in_lane(store.value));
  }
}

}  // namespace cupola
