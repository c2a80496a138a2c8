#include "kernels/cuda/matmul/tiled.h"

#include "kernels/cuda/print.h"
#include "scheduler/cuda/matmuls.h"

namespace cupola::cuda {

void declare_side(Writer& out, const TiledMatmul& schedule) {
  out.line("const auto staged = all_staged + side * {};", schedule.staged_tokens() * schedule.staging_pitch() / 2);
}

void turn_side(Writer& out, const TiledMatmul& schedule) {
  out.line("side = (side + 1) % {};", schedule.sides);
  out.line("staged_parity ^= side == 0;");
}

Printed print(Writer& out, MatmulKernel& kernel, const TiledMatmul& schedule) {
  if (out.target().has_warp_groups) out.defer_faults();
  const Tiling tiling{out, kernel, schedule, schedule.cluster};
  const int barriers_at = tiling.ring_bytes() + schedule.staging_bytes();
  const int registers = registers_to_multiply(kernel, schedule, out.target());
  const bool trades_registers = registers > schedule.registers();
  const bool waits = waits_for_predecessor(out.target());
  const auto wait = [&] {
    if (waits) out.line("wait_for_predecessor({});", out.overlap());
  };
  // No block may leave while another can still arrive at its barriers.
  const auto leave = [&] {
    if (schedule.cluster > 1) out.line("sync_cluster();");
  };

  out.open("if (thread_index() < {})", schedule.multipliers());
  if (trades_registers) out.line("raise_registers<{}>();", registers);
  wait();
  print_multipliers(tiling, schedule);
  leave();
  out.otherwise();
  if (trades_registers)
    out.line("lower_registers<{}>();", (schedule.registers() * schedule.threads - registers * schedule.multipliers()) /
                                           (schedule.threads - schedule.multipliers()) / 8 * 8);
  out.open("if (thread_index() < {})", schedule.multipliers() + schedule.loaders());
  if (kernel.groups) wait();
  std::vector<TensorMapSource> maps;
  tiling.each_tile([&](const Section& section) {
    print_loads(tiling, section, fmt::format("tile == block_index() / {}", schedule.cluster), maps);
  });
  if (!schedule.loads_by_maps_alone()) {
    out.line("commit_copies();");
    out.line("wait_for_copies<0>();");
  }
  out.otherwise();
  wait();
  print_finishers(tiling, schedule);
  out.close();
  leave();
  out.close();
  std::string roles = out.take_lines();

  const int turns_to_stage = schedule.rounds * schedule.sides;
  tiling.declare_ring(barriers_at, maps.size(), [&] {
    out.line("STEPS({}) barrier_init(barriers + {} + step, {});", schedule.sides, 2 * schedule.stages,
             schedule.multipliers() / kWarp / schedule.rounds);
    out.line("STEPS({}) barrier_init(barriers + {} + step, {});", turns_to_stage, 2 * schedule.stages + schedule.sides,
             schedule.finishers() / kWarp);
  });
  out.line("u64 *const staged_full = barriers + {}, *const staged_empty = staged_full + {};", 2 * schedule.stages,
           schedule.sides);
  out.line("const auto all_staged = scratch<{}>(block_memory() + {});",
           name_of(kernel.scalars[kernel.products.front().result].dtype), tiling.ring_bytes());

  const Index blocks = min(tiling.count_tiles(), out.target().multiprocessors / schedule.cluster) * schedule.cluster;
  const int shared_bytes = barriers_at + (2 * schedule.stages + schedule.sides + turns_to_stage) * size_of(DType::I64);
  Printed printed = with_totals(tiling, schedule,
                                {std::move(roles), blocks, schedule.threads, schedule.cluster, out.take_lines(),
                                 shared_bytes, /*waits_itself=*/true});
  printed.resident_blocks = 1;
  printed.tensor_maps = std::move(maps);
  return printed;
}

}  // namespace cupola::cuda
