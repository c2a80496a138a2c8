"""Jagged to padded, pointwise work, and back. Run with: time_kernels.py --workloads bench/jagged.py"""

from __future__ import annotations

import runpy
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

Workload = runpy.run_path(str(Path(__file__).with_name("kernel_workloads.py")))["Workload"]
aten = torch.ops.aten


def chain(rows: int, longest: int, width: int, dtype: torch.dtype) -> object:
    def fn(values: Tensor, offsets: Tensor, bias: Tensor) -> Tensor:
        padded = aten._jagged_to_padded_dense_forward(values, [offsets], [longest])
        jagged: Tensor = aten._padded_dense_to_jagged_forward(F.silu(padded + bias), [offsets], len(values))
        return jagged

    def make() -> tuple[Tensor, ...]:
        # The same lengths in another order each time, so that every set of inputs has the same sizes.
        lengths = torch.linspace(0, longest, rows).long()[torch.randperm(rows)]
        offsets = F.pad(lengths.cumsum(0), (1, 0))
        return torch.randn(int(offsets[-1]), width, dtype=dtype), offsets, torch.randn(rows, 1, width, dtype=dtype)

    return Workload("jagged", fn, make)


WORKLOADS = {
    "jagged_128": chain(4096, 256, 128, torch.bfloat16),
    "jagged_1024": chain(128, 1024, 1024, torch.bfloat16),
    "jagged_32_fp32": chain(16384, 64, 32, torch.float32),
}
