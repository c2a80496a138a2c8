// The rules that remove divisions from index expressions, and the bounds that justify them.
// A symbolic divisor that cannot be negative is taken as positive: where it is 0 there are no elements to address.
#include <algorithm>
#include <numeric>

#include "ir/index/index.h"

namespace cupola {
namespace {

constexpr int64_t kLargestGrownDividend = 1 << 30;

struct Split {
  Index quotient;
  Index remainder;
};

auto find_factor(std::vector<AtomPtr>& factors, const AtomPtr& wanted) {
  return std::ranges::find_if(factors, [&](const AtomPtr& atom) { return atom->hash == wanted->hash; });
}

std::optional<Term> divide_term(Term term, const Term& divisor) {
  if (term.coefficient % divisor.coefficient != 0) return std::nullopt;
  term.coefficient /= divisor.coefficient;
  for (const AtomPtr& atom : divisor.factors) {
    const auto found = find_factor(term.factors, atom);
    if (found == term.factors.end()) return std::nullopt;
    term.factors.erase(found);
  }
  return term;
}

Term common_factor(const Term& a, Term b) {
  Term common{std::gcd(a.coefficient, b.coefficient), {}};
  for (const AtomPtr& atom : a.factors) {
    const auto found = find_factor(b.factors, atom);
    if (found == b.factors.end() || atom->range.low < 0) continue;
    common.factors.push_back(atom);
    b.factors.erase(found);
  }
  return common;
}

// a = quotient * b + remainder, where the quotient takes the terms that b's leading term divides.
Split split(const Index& a, const Index& b) {
  Term leading{b.offset(), {}};
  for (const Term& term : b.terms()) {
    if (term.factors.size() > leading.factors.size()) leading = term;
  }
  std::vector<Term> terms;
  for (const Term& term : a.terms()) {
    if (auto part = divide_term(term, leading)) terms.push_back(std::move(*part));
  }
  const Index quotient = Index::sum(std::move(terms), 0);
  const Index remainder = a - quotient * b;
  if (const auto divisor = b.constant()) {
    // Starting the remainder in [0, b) makes it canonical and lets kernels divide it as unsigned.
    const int64_t low = remainder.range().low;
    const int64_t wholes = floor_div(low == -Interval::kLimit ? remainder.offset() : low, *divisor);
    return {quotient + wholes, remainder - wholes * *divisor};
  }
  if (remainder.terms().size() > a.terms().size()) return {0, a};
  return {quotient, remainder};
}

std::optional<Index> exact_quotient(const Index& a, const Index& b) {
  if (b == 0) return std::nullopt;
  const Split parts = split(a, b);
  return parts.remainder == 0 ? std::optional(parts.quotient) : std::nullopt;
}

std::optional<Index> bound(const Index& index, bool upper);

std::optional<Index> bound_of_atom(const AtomPtr& atom, bool upper) {
  if (atom->uniform) return Index::of(atom);
  if (!upper) return atom->range.low;
  if (atom->kind == AtomKind::Variable) return atom->left - 1;
  const bool uniform_right = atom->right.is_uniform() && atom->right.range().low >= 0;
  if (atom->kind == AtomKind::Mod && uniform_right) return atom->right - 1;
  if (atom->kind == AtomKind::Div && uniform_right) {
    const auto dividend = bound(atom->left, true);
    if (!dividend) return std::nullopt;
    const auto count = exact_quotient(*dividend + 1, atom->right);
    return count ? *count - 1 : *dividend / atom->right;
  }
  if (atom->kind == AtomKind::Min) return bound(atom->left.is_uniform() ? atom->left : atom->right, true);
  if (atom->range.high == Interval::kLimit) return std::nullopt;
  return atom->range.high;
}

// A uniform expression that the index never passes.
std::optional<Index> bound(const Index& index, bool upper) {
  Index total = index.offset();
  for (const Term& term : index.terms()) {
    const bool uniform = std::ranges::all_of(term.factors, [](const AtomPtr& atom) { return atom->uniform; });
    Index product = term.coefficient;
    for (const AtomPtr& atom : term.factors) {
      if (!uniform && atom->range.low < 0) return std::nullopt;
      const auto factor = bound_of_atom(atom, upper == (term.coefficient > 0));
      if (!factor) return std::nullopt;
      product = product * *factor;
    }
    total = total + product;
  }
  return total;
}

bool is_below(const Index& index, const Index& limit) {
  return is_nonnegative(index) && is_nonnegative(limit - 1 - index);
}

// Rows that are read again with a length that differs a little, as in Transformer-XL's shift: c * i is then
// b * i + (c - b) * i. Empty unless that leaves a remainder below b.
std::optional<Split> split_at_nearest_multiples(const Index& a, const Index& b) {
  if (!b.constant()) return std::nullopt;
  std::vector<Term> terms(a.terms().begin(), a.terms().end());
  for (Term& term : terms) term.coefficient = floor_div(term.coefficient + b.offset() / 2, b.offset());
  std::erase_if(terms, [](const Term& term) { return term.coefficient == 0; });
  if (terms.empty() || a.range().magnitude() == Interval::kLimit) return std::nullopt;
  const Index wholes = Index::sum(std::move(terms), 0);
  const auto [more, remainder] = split(a - wholes * b, b);
  return is_below(remainder, b) ? std::optional<Split>({wholes + more, remainder}) : std::nullopt;
}

// a = factor * high + low and b = factor * rest, with 0 <= low < factor.
struct Digits {
  Index factor;
  Index high;
  Index low;
  Index rest;
};

std::optional<Digits> split_low_digit(const Index& a, const Index& b) {
  for (const Term& term : a.terms()) {
    Term common = b.offset() != 0 ? common_factor(term, Term{b.offset(), {}}) : term;
    for (const Term& part : b.terms()) common = common_factor(common, part);
    const Index factor = Index::of(common);
    if (factor == 1 || factor == b) continue;
    const Split parts = split(a, factor);
    if (!is_below(parts.remainder, factor)) continue;
    if (const auto rest = exact_quotient(b, factor)) return Digits{factor, parts.quotient, parts.remainder, *rest};
  }
  return std::nullopt;
}

bool is_divisor(const Index& b) { return b.range().low >= 0 && !(b == 0); }

int divisions_in(const Index& index) {
  int count = 0;
  for_each_atom(index, [&](const Atom& atom) { count += static_cast<int>(atom.has_operands()); });
  return count;
}

// What multiplies the atom. A stride such as s0 - 2 spreads that over several terms.
Index cofactor_of(const AtomPtr& atom, const Index& index) {
  std::vector<Term> parts;
  for (const Term& term : index.terms()) {
    if (auto part = divide_term(term, Term{1, {atom}})) parts.push_back(std::move(*part));
  }
  return Index::sum(std::move(parts), 0);
}

// Calls `rewrite(cofactor, atom)` for each remainder that is a factor of a term, until it returns something.
template <class Rewrite>
std::optional<Index> rewrite_a_remainder(const Index& index, const Rewrite& rewrite) {
  for (const Term& term : index.terms()) {
    for (const AtomPtr& atom : term.factors) {
      if (atom->kind != AtomKind::Mod || !is_divisor(atom->right)) continue;
      if (auto result = rewrite(cofactor_of(atom, index), atom)) return result;
    }
  }
  return std::nullopt;
}

std::optional<Index> join_two_digits(const Index& index) {
  return rewrite_a_remainder(index, [&](const Index& scale, const AtomPtr& low) -> std::optional<Index> {
    const Index& x = low->left;
    const Index& m = low->right;
    const Index others = index - scale * Index::of(low);
    if (divisions_in(others) == 0) return std::nullopt;
    const Index high = x / m;
    // x % m + m * (x / m) = x
    Index whole = others + scale * (x - m * high);
    if (!high.constant() && divisions_in(whole) - divisions_in(x) < divisions_in(others)) return whole;
    // x % m + m * (x / m % n) = x % (m * n)
    return rewrite_a_remainder(others, [&](const Index& next_scale, const AtomPtr& next) -> std::optional<Index> {
      if (!(next_scale == scale * m) || !(high % next->right == Index::of(next))) return std::nullopt;
      const Index joined = others - next_scale * Index::of(next) + scale * (x % (m * next->right));
      return divisions_in(joined) < divisions_in(index) ? std::optional(joined) : std::nullopt;
    });
  });
}

}  // namespace

bool is_nonnegative(const Index& index) {
  if (index.range().low >= 0) return true;
  if (index.is_uniform() || index.range().high < 0) return false;
  const auto lowest = bound(index, false);
  return lowest && lowest->range().low >= 0;
}

Index recombine(const Index& index) {
  Index result = index;
  while (result.terms().size() > 1) {
    auto joined = join_two_digits(result);
    if (!joined) break;
    result = std::move(*joined);
  }
  return result;
}

Index operator/(const Index& a, const Index& b) {
  if (a.constant() && b.constant()) return floor_div(a.offset(), b.offset());
  if (b == 1 || a == 0) return a;
  if (!is_divisor(b)) return exact_quotient(a, b).value_or(Index::unsimplified(AtomKind::Div, a, b));
  const Index joined = recombine(a);
  if (is_below(joined, b)) return 0;
  const auto [quotient, remainder] = split(joined, b);
  if (remainder == 0 || is_below(remainder, b)) return quotient;
  if (const auto nearest = split_at_nearest_multiples(remainder, b)) return quotient + nearest->quotient;
  if (const auto digits = split_low_digit(remainder, b)) return quotient + digits->high / digits->rest;
  const Index variable_part = remainder - remainder.offset();
  if (const Atom* inner = variable_part.atom(); inner && inner->has_operands() && is_divisor(inner->right)) {
    // (x / c + k) / b = (x + k * c) / (c * b)
    if (inner->kind == AtomKind::Div) {
      return quotient + (inner->left + inner->right * remainder.offset()) / (inner->right * b);
    }
    // (x % (n * b)) / b = (x / b) % n
    if (inner->kind == AtomKind::Mod && remainder.offset() == 0) {
      if (const auto n = exact_quotient(inner->right, b)) return quotient + (inner->left / b) % *n;
    }
  }
  return quotient + Index::unsimplified(AtomKind::Div, remainder, b);
}

Index operator%(const Index& a, const Index& b) {
  if (a.constant() && b.constant()) return floor_mod(a.offset(), b.offset());
  if (b == 1 || a == 0) return 0;
  if (!is_divisor(b)) return exact_quotient(a, b) ? 0 : Index::unsimplified(AtomKind::Mod, a, b);
  Index joined = recombine(a);
  if (is_below(joined, b)) return joined;
  Index remainder = split(joined, b).remainder;
  if (remainder == 0 || is_below(remainder, b)) return remainder;
  if (const auto nearest = split_at_nearest_multiples(remainder, b)) return nearest->remainder;
  if (const auto digits = split_low_digit(remainder, b)) {
    return digits->factor * (digits->high % digits->rest) + digits->low;
  }
  // (c * (x % m) + y) % b = (c * x + y) % b, if b divides c * m
  const auto unwrapped =
      rewrite_a_remainder(remainder, [&](const Index& scale, const AtomPtr& inner) -> std::optional<Index> {
        if (!exact_quotient(scale * inner->right, b)) return std::nullopt;
        const Index dividend = remainder + scale * (inner->left - Index::of(inner));
        // Along a chain of remainders the scales would multiply until they overflow.
        const bool stays_small = scale == 1 || scale == -1 || dividend.range().magnitude() <= kLargestGrownDividend;
        return stays_small ? std::optional(dividend) : std::nullopt;
      });
  return unwrapped ? *unwrapped % b : Index::unsimplified(AtomKind::Mod, remainder, b);
}

Index ceil_div(const Index& a, const Index& b) { return (a + b - 1) / b; }

Index min(const Index& a, const Index& b) {
  if (a.constant() && b.constant()) return std::min(a.offset(), b.offset());
  if (is_nonnegative(b - a)) return a;
  if (is_nonnegative(a - b)) return b;
  return a.hash() < b.hash() ? Index::unsimplified(AtomKind::Min, a, b) : Index::unsimplified(AtomKind::Min, b, a);
}

Index max(const Index& a, const Index& b) {
  if (a.constant() && b.constant()) return std::max(a.offset(), b.offset());
  if (is_nonnegative(a - b)) return a;
  if (is_nonnegative(b - a)) return b;
  return a.hash() < b.hash() ? Index::unsimplified(AtomKind::Max, a, b) : Index::unsimplified(AtomKind::Max, b, a);
}

}  // namespace cupola
