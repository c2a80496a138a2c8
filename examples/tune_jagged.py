"""Lets Cupola choose between two implementations of a custom operator on jagged rows."""

import torch

import cupola


def by_index_add(values: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    rows = torch.repeat_interleave(offsets.diff(), output_size=len(values))
    return values.new_zeros(len(offsets) - 1, values.size(1)).index_add_(0, rows, values)


def by_segments(values: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    return torch.segment_reduce(values, "sum", offsets=offsets, unsafe=True)


@torch.library.custom_op("example::jagged_sum", mutates_args=())
def jagged_sum(values: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """Row i of the result is the sum of values[offsets[i]:offsets[i + 1]]."""
    return by_index_add(values, offsets)


@jagged_sum.register_fake
def _(values: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    return values.new_empty(offsets.size(0) - 1, values.size(1))


def typical_offsets(values: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """Offsets that start at 0, never decrease and end at the number of values. Only the arguments' shapes count."""
    cuts = torch.randint_like(offsets, len(values) + 1, memory_format=torch.contiguous_format).msort()
    cuts[0], cuts[-1] = 0, len(values)
    return cuts


def pooled(values: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    sums: torch.Tensor = jagged_sum(values.relu(), offsets)
    return sums / offsets.diff().clamp(min=1)[:, None]


def main() -> None:
    cupola.register_tuning(jagged_sum, [by_index_add, by_segments], {"offsets": typical_offsets})

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    values = torch.randn(20_000, 64, device=device)
    offsets = typical_offsets(values, torch.empty(513, dtype=torch.int64, device=device))
    compiled = torch.compile(pooled, backend="cupola", fullgraph=True)
    torch.testing.assert_close(compiled(values, offsets), pooled(values, offsets))

    print(f"candidates timed: {cupola.stats()['candidate_timings']} (0 once the winner is cached)")
    for name, fn in {"eager": pooled, "cupola": compiled}.items():
        print(f"{name:>7}: {cupola.benchmark(fn, (values, offsets), return_mode='median'):.3f} ms")


if __name__ == "__main__":
    main()
