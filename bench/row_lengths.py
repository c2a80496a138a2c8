"""Softmax, RMSNorm and LayerNorm over rows of 16 to 262,144 elements, to find the cliffs between schedules.

python time_kernels.py --workloads row_lengths.py --json rows.json && python chart.py rows.json rows.svg
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from kernel_workloads import BF16, FP32, Workload, layer_norm, rand, rms_norm
from torch import Tensor

ELEMENTS = 1 << 25
# Each power of two, the worst case for padding just above some, and lengths that real models have.
LENGTHS = sorted({*(1 << k for k in range(4, 19)), 33, 257, 1025, 4097, 16385, 65537, 96, 768, 5120, 50257, 151936})
# The number is that of the weights.
PROGRAMS: dict[str, tuple[Callable[..., Tensor], int]] = {
    "softmax": (lambda x: x.softmax(-1), 0),
    "rms_norm": (rms_norm, 1),
    "layer_norm": (layer_norm, 2),
}


def workload(program: str, dtype: torch.dtype, length: int) -> Workload:
    fn, weights = PROGRAMS[program]
    shapes = [(ELEMENTS // length, length)] + [(length,)] * weights
    group = f"{program}_{'bf16' if dtype == BF16 else 'fp32'}"
    return Workload(group, fn, lambda: tuple(rand(*shape, dtype=dtype) for shape in shapes))


WORKLOADS = {
    f"{each.group}_{length}": each
    for program in PROGRAMS
    for dtype in (BF16, FP32)
    for length in LENGTHS
    for each in [workload(program, dtype, length)]
}
