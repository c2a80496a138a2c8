// The sums of a backward pass. A thread adds what it can in its registers, and the rest by atomics.
#include "kernels/cuda/attention/tiles.h"

namespace cupola::cuda {
namespace {

enum class Gathering : uint8_t { Apart, None, Runs, Diagonals };

Gathering gathering_of(const AttentionKernel& kernel, const Store& store) {
  if (store.update == Update::Distinct) return Gathering::Apart;
  const bool is_indirect = inputs_of(store).size() > 1;
  if (!kernel.is_by_keys() || is_indirect || !uses(store.address, Role::Loop, kRow)) return Gathering::Runs;
  const Index moved = substitute(store.address, [](const Atom& atom) -> std::optional<Index> {
    if (!atom.is_variable(Role::Loop)) return std::nullopt;
    return Index::variable(Role::Loop, atom.id, atom.left) + 1;
  });
  return moved == store.address ? Gathering::Diagonals : Gathering::None;
}

void for_each_sum(const AttentionTiles& tiles, Gathering gathering,
                  const std::function<void(int, const Store&)>& print) {
  for (const int number : tiles.kernel.backward->sum_stores) {
    const Store& store = tiles.kernel.stores[number];
    if (gathering_of(tiles.kernel, store) == gathering) print(number, store);
  }
}

}  // namespace

void declare_sums(const AttentionTiles& tiles) {
  for (const int number : tiles.kernel.backward->row_stores) tiles.out.line("f32 amounts{}[2] = {{}};", number);
  for_each_sum(tiles, Gathering::Runs, [&](int number, auto&) { tiles.out.line("AmountRun runs{}[2];", number); });
}

void start_sums_of_tile(const AttentionTiles& tiles) {
  for_each_sum(tiles, Gathering::Diagonals, [&](int number, auto&) {
    tiles.out.line("Diagonals<{}> diagonals{};", tiles.lines_in_warp() / 8, number);
  });
}

void take_amounts(const AttentionTiles& tiles, Body& body, std::string_view is_seen) {
  Writer& out = tiles.out;
  const int lanes = body.points().lanes;
  const auto amount_of = [&](const Store& store) {
    return fmt::format("{} ? get({}, lane) : 0", is_seen, body.vector(store.value));
  };
  for (const int number : tiles.kernel.backward->row_stores)
    out.line("LANES({}) amounts{}[half] += {};", lanes, number, amount_of(tiles.kernel.stores[number]));
  for_each_sum(tiles, Gathering::Diagonals, [&](int number, const Store& store) {
    out.line("LANES({}) diagonals{}.take(own + lane, {});", lanes, number, amount_of(store));
  });
  const auto add = [&](const std::string& adder, const Store& store) {
    const std::string sums = out.pointer(store.buffer);
    const std::string place = body.address_of(store);
    out.line("LANES({}) {}({}, {}, {});", lanes, adder, sums, place, amount_of(store));
  };
  for_each_sum(tiles, Gathering::Runs,
               [&](int number, const Store& store) { add(fmt::format("runs{}[half].take", number), store); });
  for_each_sum(tiles, Gathering::None, [&](int, const Store& store) { add("add_amount", store); });
  for_each_sum(tiles, Gathering::Apart, [&](int, const Store& store) {
    const std::string sums = out.pointer(store.buffer);
    const std::string place = body.address_of(store);
    out.line("LANES({}) if ({}) {}[{}] = get({}, lane);", lanes, is_seen, sums, place, body.vector(store.value));
  });
}

void finish_sums_of_tile(const AttentionTiles& tiles, const Index& first_line) {
  Writer& out = tiles.out;
  for_each_sum(tiles, Gathering::Diagonals, [&](int number, const Store& store) {
    const Index first_key = tiles.first_row + tiles.row_warp * TiledAttention::kRowsInWarp;
    const std::string sums = out.pointer(store.buffer);
    // From one query to the next, the place falls by one.
    out.line("diagonals{}.finish([&](int ahead, f32 sum) {{ add_amount({}, {} - ahead, sum); }});", number, sums,
             Body(out, {first_line, first_key}).address_of(store));
  });
}

void finish_sums_of_row(const AttentionTiles& tiles) {
  Writer& out = tiles.out;
  for (const int number : tiles.kernel.backward->row_stores)
    out.line("LANES(2) amounts{0}[half] += f32_from(shuffle_xor(f32_bits(amounts{0}[half]), 1 << lane));", number);
  for_each_sum(tiles, Gathering::Runs, [&](int number, const Store& store) {
    out.line("add_amount({0}, runs{1}[half].place, runs{1}[half].sum);", out.pointer(store.buffer), number);
  });
}

void store_row_sums(const AttentionTiles& tiles, const Index& query) {
  Writer& out = tiles.out;
  for (const int number : tiles.kernel.backward->row_stores) {
    out.open("if (pair == 0)");
    Body body(out, {query, 0});
    body.bind(tiles.kernel.stores[number].value, {fmt::format("literal(amounts{}[half])", number), 1});
    body.store({number});
    out.close();
  }
}

}  // namespace cupola::cuda
