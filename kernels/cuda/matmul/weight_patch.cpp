#include "kernels/cuda/matmul/weight_patch.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>

namespace cupola::cuda {
namespace {

// fields() makes these integers, and all up to kLargestExact are exact in both 16-bit floats.
constexpr int64_t kLowestField = -128;
constexpr int64_t kLargestExact = 256;

bool is_cast(const Scalar& scalar) { return scalar.kind == ScalarKind::Map && scalar.op == Op::Cast; }

bool suits_fields(int64_t low, int bits) {
  return low >= kLowestField && bits <= 8 && low + (int64_t{1} << bits) <= kLargestExact;
}

// The index, if the load is entry `index` of a table that a warp can hold.
const Atom* table_index(const Scalar& load) {
  const std::span<const Term> terms = load.index.terms();
  if (terms.size() != 1 || terms[0].factors.size() != 1 || size_of(load.dtype) > 4) return nullptr;
  const Atom& atom = *terms[0].factors[0];
  const std::optional<int64_t> entries = atom.is_variable(Role::Indirect) ? atom.left.constant() : std::nullopt;
  return entries > 0 && entries <= kWarp ? &atom : nullptr;
}

// The small integer that a float Add or Sub adds to its first operand.
std::optional<int64_t> whole_addend(const KernelBody& kernel, const Scalar& scalar) {
  if (scalar.op != Op::Add && scalar.op != Op::Sub) return std::nullopt;
  const Scalar& other = kernel.scalars[scalar.operands[1]];
  const double value = scalar.op == Op::Add ? other.literal.real : -other.literal.real;
  const bool suits =
      other.kind == ScalarKind::Literal && std::abs(value) <= kLargestExact && value == std::trunc(value);
  return suits ? std::optional(static_cast<int64_t>(value)) : std::nullopt;
}

}  // namespace

WeightPatch::WeightPatch(Writer& out, const StreamingMatmul& schedule, ScalarId weight, Index feature, int features,
                         Index column)
    : out_(out),
      kernel_(out.kernel()),
      weight_(weight),
      feature_(std::move(feature)),
      features_(features),
      column_(std::move(column)),
      tag_(out.fresh("_") + "_"),
      threads_(schedule.threads()),
      run_(schedule.vector),
      share_(run_ / schedule.row_parts),
      in_weight_(reachable_from(kernel_, {weight})),
      ranges_(integer_ranges(kernel_)) {
  for (int point = 0; point < features_ * run_; ++point) points_.push_back(point_at(point / run_, point % run_));
  for (ScalarId id = 0; id <= weight; ++id) {
    const Scalar& load = kernel_.scalars[id];
    if (!in_weight_[id] || load.kind != ScalarKind::Load || kernel_.buffers[load.buffer].by_value) continue;
    if (const Atom* index = table_index(load)) {
      // A part of a concatenation is shorter than its index's range, and only its guard says so.
      if (load.guard == kNoScalar || !reachable_from(kernel_, {load.guard})[index->id]) tables_[id] = index;
    }
    // A load that never moves is better left to the compiler, and one that waits for another cannot be ahead.
    const bool indirect = inputs_of(load).size() > (load.guard == kNoScalar ? 0 : 1);
    if (load.index.is_uniform() || indirect) continue;
    for (int first = 0; first < run_; first += share_) {
      if (const auto guard = guard_of_share(id, first)) merge_accesses(id, *guard, first);
    }
  }
  const Body body(out, {});
  for (Piece& piece : pieces_) {
    const bool is_whole = piece.length * size_of(kernel_.buffers[piece.buffer].dtype) == kAlignment &&
                          body.alignment(piece.buffer, piece.address) == kAlignment;
    if (schedule.stages > 0 && is_whole && piece.guard == kNoScalar && slots_ < features_) piece.slot = slots_++;
  }
}

WeightPatch::Point WeightPatch::point_at(int feature, int column) const {
  const std::vector<Index> at = {feature_ + feature, column_ + column};
  std::vector<Index> indices(kernel_.scalars.size());
  for (ScalarId id = 0; id <= weight_; ++id) {
    const Index& index = kernel_.scalars[id].index;
    if (!in_weight_[id] || index == 0) continue;
    indices[id] = substitute(out_.with_multiples(index), [&](const Atom& atom) {
      return atom.is_variable(Role::Loop) && atom.id <= kColumn ? std::optional(at[atom.id]) : std::nullopt;
    });
  }
  PointFacts facts(kernel_, indices);
  return {std::move(indices), std::move(facts), {}};
}

std::vector<WeightPatch::Point*> WeightPatch::points_of_share(int first) {
  std::vector<Point*> points;
  for (int feature = 0; feature < features_; ++feature) {
    for (int column = first; column < first + share_; ++column) points.push_back(&points_[feature * run_ + column]);
  }
  return points;
}

// The one condition under which the share loads: kNoScalar if each point's is known. Nothing if the points differ.
std::optional<ScalarId> WeightPatch::guard_of_share(ScalarId load, int first) {
  const ScalarId guard = kernel_.scalars[load].guard;
  const auto is_known = [&](const Point* point) { return point->facts.constant(guard).has_value(); };
  if (guard == kNoScalar || std::ranges::all_of(points_of_share(first), is_known)) return kNoScalar;
  const Body run(out_, {feature_, column_ + first, Points::Along::Columns, share_});
  const Body side(out_, {feature_, column_ + first, Points::Along::Rows, features_});
  return run.lanes_of(guard) == 1 && side.lanes_of(guard) == 1 ? std::optional(guard) : std::nullopt;
}

void WeightPatch::merge_accesses(ScalarId load, ScalarId guard, int first) {
  const std::vector<Point*> points = points_of_share(first);
  const Scalar& scalar = kernel_.scalars[load];
  const auto is_active = [&](const Point* point) {
    return scalar.guard == kNoScalar || point->facts.constant(scalar.guard) != 0;
  };
  // The constant offsets that the points read, from each base.
  std::vector<std::pair<Index, std::set<int64_t>>> bases;
  for (const Point* point : points) {
    if (!is_active(point)) continue;
    const Index base = point->indices[load] - point->indices[load].offset();
    auto found = std::ranges::find(bases, base, &decltype(bases)::value_type::first);
    if (found == bases.end()) found = bases.emplace(found, base, std::set<int64_t>());
    found->second.insert(point->indices[load].offset());
  }
  std::vector<Piece> wanted;
  for (const auto& [base, offsets] : bases) {
    for (auto offset = offsets.begin(); offset != offsets.end();) {
      unsigned length = 1;
      while (length * size_of(scalar.dtype) < kAlignment && offsets.contains(*offset + length)) ++length;
      wanted.push_back({scalar.buffer, guard, guard == kNoScalar ? 0 : first, base + *offset,
                        static_cast<int>(std::bit_floor(length))});
      std::advance(offset, wanted.back().length);
    }
  }
  // Scattered elements would fill the registers.
  if (wanted.size() > points.size() / 4) return;

  for (Point* point : points) point->loads[load] = {};
  for (const Piece& piece : wanted) {
    auto same = std::ranges::find(pieces_, piece);
    if (same == pieces_.end()) same = pieces_.insert(same, piece);
    for (Point* point : points) {
      const std::optional<int64_t> lane = (point->indices[load] - piece.address).constant();
      if (!is_active(point) || !lane || *lane < 0 || *lane >= piece.length) continue;
      point->loads[load] = {static_cast<int>(same - pieces_.begin()), static_cast<int>(*lane)};
    }
  }
}

void WeightPatch::declare(const std::string& extents) {
  for (const auto& [id, index] : tables_) {
    const Scalar& load = kernel_.scalars[id];
    out_.line("const u32 table{}{} = bits_of({}[{} + {} * (thread_index() % {} % {})]);", tag_, id,
              out_.pointer(load.buffer), load.index.offset(), load.index.terms()[0].coefficient, kWarp,
              index->left.offset());
  }
  for (size_t i = 0; i < pieces_.size(); ++i) {
    if (pieces_[i].slot >= 0) continue;
    out_.line("struct {{ Packed<{}, {}> of{}; }} ahead{}{} = {{}};", name_of(kernel_.buffers[pieces_[i].buffer].dtype),
              pieces_[i].length, extents, tag_, i);
  }
}

void WeightPatch::advance() {
  for (size_t i = 0; i < pieces_.size(); ++i) {
    if (pieces_[i].slot < 0) out_.line("const auto packed{0}{1} = ahead{0}{1};", tag_, i);
  }
}

void WeightPatch::fetch(const std::string& subscript) {
  Body body(out_, {feature_, column_});
  for (size_t i = 0; i < pieces_.size(); ++i) {
    const Piece& piece = pieces_[i];
    if (piece.slot >= 0) continue;
    const std::string pointer = out_.pointer(piece.buffer);
    std::string access = fmt::format("load_packed<{}, {}>({} + ({}))", piece.length,
                                     body.alignment(piece.buffer, piece.address), pointer, out_.text(piece.address));
    if (piece.guard != kNoScalar) {
      const std::string guard = Body(out_, {feature_, column_ + piece.guard_column}).value(piece.guard).name;
      access = fmt::format("get({}, 0) ? {} : Packed<{}, {}>{{}}", guard, access,
                           name_of(kernel_.buffers[piece.buffer].dtype), piece.length);
    }
    out_.line("ahead{}{}.of{} = {};", tag_, i, subscript, access);
  }
}

void WeightPatch::fetch_to_ring(const std::string& slots, const std::string& for_real) {
  for (const Piece& piece : pieces_) {
    if (piece.slot < 0) continue;
    const std::string pointer = out_.pointer(piece.buffer);
    out_.line("fetch_piece({} + {}, {} + ({}), {});", slots, piece.slot * threads_ * kAlignment, pointer,
              out_.text(piece.address), for_real);
  }
}

void WeightPatch::fetch_rest_to_cache(const std::string& condition) {
  for (const Piece& piece : pieces_) {
    if (piece.slot >= 0 || piece.guard != kNoScalar) continue;
    const std::string pointer = out_.pointer(piece.buffer);
    out_.line("if ({}) fetch_line({} + ({}));", condition, pointer, out_.text(piece.address));
  }
}

std::string WeightPatch::packed(int piece, const std::string& subscript) const {
  return fmt::format("packed{}{}{}", tag_, piece, pieces_[piece].slot < 0 ? ".of" + subscript : "");
}

std::string WeightPatch::loaded(const Point& point, ScalarId load, const std::string& subscript) const {
  const DType dtype = kernel_.scalars[load].dtype;
  const auto [piece, lane] = point.loads.at(load);
  if (piece < 0) return vector_type(dtype, 1) + "{}";
  return fmt::format("element<{}>({}, {})", name_of(dtype), packed(piece, subscript), lane);
}

// Scales and zero points, mostly. The compiler would merge the copies, but takes seconds to.
std::map<ScalarId, Body::Variable> WeightPatch::print_shared_by_run(int feature, const std::string& subscript) const {
  const std::span run = std::span(points_).subspan(static_cast<size_t>(feature) * run_, run_);
  Body body(out_, {feature_ + feature, column_, Points::Along::Columns, run_});
  for (const auto& entry : run[0].loads) {
    if (body.lanes_of(entry.first) == 1) body.bind(entry.first, {loaded(run[0], entry.first, subscript), 1});
  }
  std::map<ScalarId, Body::Variable> shared;
  for (ScalarId id = 0; id <= weight_; ++id) {
    if (in_weight_[id] && body.lanes_of(id) == 1) shared[id] = body.value(id);
  }
  return shared;
}

// The field's first bit counts from the start of the word.
std::optional<WeightPatch::Source> WeightPatch::source_of(const Pair& pair, const Point& point, ScalarId id) const {
  if (std::optional<BitField> field = point.facts.field(id); field && point.loads.contains(field->load)) {
    const auto [piece, lane] = point.loads.at(field->load);
    const int bit = 8 * lane * size_of(kernel_.scalars[field->load].dtype) + field->first_bit;
    field->first_bit = bit % 32;
    if (piece < 0 || field->first_bit + field->bits > 32) return std::nullopt;
    return Source{*field, fmt::format("word_of({}, {})", packed(piece, pair.subscript), bit / 32)};
  }
  const Scalar& scalar = kernel_.scalars[id];
  if (scalar.kind != ScalarKind::Map) return std::nullopt;
  const auto operand = [&](int position) { return source_of(pair, point, scalar.operands[position]); };
  if (is_cast(scalar)) return never_wraps(scalar, ranges_) ? operand(0) : std::nullopt;
  const std::optional<int64_t> constant = point.facts.constant(scalar.operands.back());
  if ((scalar.op == Op::Add || scalar.op == Op::Sub) && constant && never_wraps(scalar, ranges_)) {
    std::optional<Source> source = operand(0);
    if (source) source->field.low += scalar.op == Op::Add ? *constant : -*constant;
    return source;
  }
  // A shift by an amount from memory: whatever is masked is the word.
  if (scalar.op == Op::And && constant > 0 && constant < kLargestExact &&
      std::has_single_bit<uint64_t>(*constant + 1)) {
    const std::string masked = pair.body.vector(scalar.operands[0]);
    return Source{{.bits = std::popcount<uint64_t>(*constant)},
                  fmt::format("u32(get({}, {}))", masked, &point == &pair.low ? 0 : 1)};
  }
  // Parts of a concatenation: one selection serves a whole word.
  if (scalar.op != Op::Where || pair.body.lanes_of(scalar.operands[0]) > 1) return std::nullopt;
  std::optional<Source> chosen = operand(1);
  const std::optional<Source> other = chosen ? operand(2) : std::nullopt;
  const auto form = [](const BitField& field) {
    return std::tuple(field.first_bit / 8, field.bits, field.flip, field.low);
  };
  if (!other || form(chosen->field) != form(other->field)) return std::nullopt;
  chosen->word = fmt::format("(get({}, 0) ? {} >> {} : {} >> {})", pair.body.value(scalar.operands[0]).name,
                             chosen->word, chosen->field.first_bit % 8, other->word, other->field.first_bit % 8);
  chosen->field.first_bit -= chosen->field.first_bit % 8;
  return chosen;
}

// Scalar `id`, plus `addend`, less the scalar `zero`.
std::optional<std::string> WeightPatch::as_field(const Pair& pair, ScalarId id, int64_t addend, ScalarId zero) const {
  const std::optional<Source> low = source_of(pair, pair.low, id);
  const std::optional<Source> high = low ? source_of(pair, pair.high, id) : std::nullopt;
  if (!high) return std::nullopt;
  const BitField &a = low->field, &b = high->field;
  if (a.bits != b.bits || a.flip != b.flip || a.low != b.low || !suits_fields(a.low + addend, a.bits))
    return std::nullopt;
  std::string less;
  if (zero != kNoScalar) {
    const bool stays_exact = a.bits == 8 || a.low + addend - ranges_[zero].high >= kLowestField;
    const std::optional<std::string> halves = stays_exact ? as_halves(pair, zero) : std::nullopt;
    if (!halves) return std::nullopt;
    less = ", " + *halves;
  }
  return fmt::format("fields<{}, {}, {}, {}>({}, {}, {}, {}{})", name_of(kernel_.scalars[weight_].dtype), a.bits,
                     a.flip, a.low + addend, low->word, a.first_bit, high->word, b.first_bit, less);
}

// A small integer as two 16-bit floats, exactly, with no conversion instruction for each weight.
std::optional<std::string> WeightPatch::as_halves(const Pair& pair, ScalarId id) const {
  const Scalar& scalar = kernel_.scalars[id];
  const std::string_view half = name_of(kernel_.scalars[weight_].dtype);
  const Interval range = ranges_[id];
  const bool exact = range.magnitude() <= kLargestExact;
  if (exact && pair.body.lanes_of(id) == 1) {
    return fmt::format("splat<2>(cast<{}>(cast<f32>({})))", half, pair.body.value(id).name);
  }
  if (auto field = as_field(pair, id)) return field;
  const auto operand = [&](int position) { return as_halves(pair, scalar.operands[position]); };
  const bool maps = scalar.kind == ScalarKind::Map;
  if (!exact) return std::nullopt;
  if (is_cast(scalar) && never_wraps(scalar, ranges_)) return operand(0);
  const bool shifts = maps && (scalar.op == Op::Add || scalar.op == Op::Sub) && never_wraps(scalar, ranges_) &&
                      pair.body.lanes_of(scalar.operands[1]) == 1;
  if (shifts && scalar.op == Op::Sub) {
    if (auto field = as_field(pair, scalar.operands[0], 0, scalar.operands[1])) return field;
  }
  if (shifts) {
    const auto first = operand(0);
    const auto second = first ? operand(1) : std::nullopt;
    if (second) return fmt::format("{}({}, {})", name_of(scalar.op), *first, *second);
  }
  const int bits = std::max<int>(std::bit_width(static_cast<uint64_t>(range.high - range.low)), 1);
  if (!suits_fields(range.low, bits)) return std::nullopt;
  return fmt::format("fields<{0}, {1}, 0, {2}>(get({3}, 0) - ({2}), 0, get({3}, 1) - ({2}), 0)", half, bits, range.low,
                     pair.body.vector(id));
}

// A shuffle needs no address, which costs more than the load itself.
void WeightPatch::bind_lookups(const Pair& pair) const {
  for (const auto& [id, index] : tables_) {
    const Scalar& load = kernel_.scalars[id];
    if (pair.body.lanes_of(id) == 1) continue;
    const auto entry = [&, id = id](const Point& point, int lane) {
      if (load.guard != kNoScalar && point.facts.constant(load.guard) == 0) return vector_type(load.dtype, 1) + "{}";
      // The warp holds the table over and over, so the bits above a field that fills it need no mask.
      const std::optional<Source> source = source_of(pair, point, index->id);
      const bool fills =
          source && source->field.flip == 0 && source->field.low == 0 && index->left == 1 << source->field.bits;
      return fmt::format("looked_up<{}>(table{}{}, {})", name_of(load.dtype), tag_, id,
                         fills ? fmt::format("{} >> {}", source->word, source->field.first_bit)
                               : fmt::format("get({}, {})", pair.body.vector(index->id), lane));
    };
    const std::string name = out_.fresh("entries");
    const std::string low = entry(pair.low, 0);
    out_.line("const auto {} = joined({}, {});", name, low, entry(pair.high, 1));
    pair.body.bind(id, {name, 2});
  }
}

void WeightPatch::bind_conversions(const Pair& pair) const {
  const DType half = kernel_.scalars[weight_].dtype;
  // For each float that equals a small integer: that integer, and its text as 16-bit floats.
  std::map<ScalarId, std::pair<ScalarId, std::string>> whole;
  for (ScalarId id = 0; id <= weight_; ++id) {
    const Scalar& scalar = kernel_.scalars[id];
    if (!in_weight_[id] || scalar.kind != ScalarKind::Map || pair.body.lanes_of(id) == 1) continue;
    const ScalarId source = scalar.operands[0];
    if (is_cast(scalar) && scalar.dtype == DType::F32 && is_integer(kernel_.scalars[source].dtype)) {
      const std::optional<std::string> text = as_halves(pair, source);
      if (!text) continue;
      whole[id] = {source, *text};
      pair.body.bind(id, {fmt::format("cast<f32>({})", *text), 2});
    } else if (scalar.dtype == half && whole.contains(source) && is_cast(scalar)) {
      whole[id] = whole[source];
      pair.body.bind(id, {whole[id].second, 2});
    } else if (const auto addend = whole_addend(kernel_, scalar);
               addend && scalar.dtype == half && whole.contains(source)) {
      if (const auto text = as_field(pair, whole[source].first, *addend)) pair.body.bind(id, {*text, 2});
    }
  }
}

void WeightPatch::compute(const std::string& subscript, const std::string& slots, const std::string& first) {
  for (int i = 0; i < std::ssize(pieces_); ++i) {
    if (pieces_[i].slot < 0) continue;
    out_.line("const auto {} = piece_at<{}>({} + {});", packed(i, subscript),
              name_of(kernel_.buffers[pieces_[i].buffer].dtype), slots, pieces_[i].slot * threads_ * kAlignment);
  }
  std::map<ScalarId, Body::Variable> shared;
  for (int point = 0; point < features_ * run_; point += 2) {
    const int feature = point / run_;
    const int column = point % run_;
    if (column == 0) shared = print_shared_by_run(feature, subscript);
    Body body(out_, {feature_ + feature, column_ + column, Points::Along::Columns, 2});
    const Pair pair{body, points_[point], points_[point + 1], subscript};
    for (const auto& entry : pair.low.loads) {
      const std::string low = loaded(pair.low, entry.first, subscript);
      const std::string high = loaded(pair.high, entry.first, subscript);
      body.bind(entry.first,
                low == high ? Body::Variable{low, 1} : Body::Variable{fmt::format("joined({}, {})", low, high), 2});
    }
    for (const auto& [id, variable] : shared) body.bind(id, variable);
    bind_lookups(pair);
    bind_conversions(pair);
    const std::string value = body.vector(weight_);
    out_.line("weights[{}][{} + {}].cell[{}] = {}.cell[0];", column / 8, first, feature, column % 8 / 2, value);
  }
}

}  // namespace cupola::cuda
