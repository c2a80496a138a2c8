"""Programs that between them reach every family of kernels, on shapes that are awkward for it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]


@dataclass(frozen=True)
class Program:
    """Applies `each` to every operand, so that one compile covers them all."""

    each: Callable
    operands: Callable
    families: set[str]  # The schedules that sm_90 gives it, at least.

    def __call__(self, *operands):
        return [self.each(x) for x in operands]


def randn(*shape, dtype=torch.float32, skew=0):
    """`skew` moves the first element that many places off the allocation's alignment."""
    values = torch.randn(torch.Size(shape).numel() + skew) * (2 if dtype.is_floating_point else 40)
    return values.to(dtype)[skew:].view(shape)


def awkward_rows(length):
    """Ties, both zeros, infinities and NaN of either sign."""
    x = torch.randint(-2, 3, (8, length)).float()
    x[1], x[2], x[3] = x[1].sign() * 0.0, -torch.inf, torch.inf
    x[4, -1], x[5, 7::5], x[6, length // 2 :] = torch.nan, -torch.nan, torch.nan
    x[7] = -x[7].abs() - 1
    return x


def norms(x):
    return x.softmax(-1), F.layer_norm(x, x.shape[-1:]), x.argmax(-1)


def folds(x, axis):
    return x.sum(axis), x.amax(axis), x.argmin(axis), x.float().var(axis)


def row_and_column_sums(x):
    centred = x - x.amax(1, keepdim=True)
    return centred, centred.sum(0), (x * x).sum(0) / 3


PROGRAMS = {
    "pointwise": Program(
        lambda x: (torch.where(x > 1, x * x, -x) + x[0], x > 0, x.float()),
        lambda: [randn(7, 139, dtype=dtype, skew=i % 2) for i, dtype in enumerate(FLOATS + INTEGERS)],
        {"pointwise"},
    ),
    "many_elements": Program(
        lambda x: (F.silu(x), x.to(torch.float8_e4m3fn).float(), x.to(torch.float8_e5m2).float()),
        lambda: [randn(70001, dtype=torch.bfloat16)],
        {"pointwise"},
    ),
    "indexing": Program(
        lambda x: (F.pad(x, (3, 2)), torch.cat([x[:, 1:], -x], 1), x[(x[:, 0] > 0).long()].flip(1)),
        lambda: [randn(9, 64, dtype=torch.bfloat16), randn(5, 37, skew=3)],
        {"pointwise"},
    ),
    "transposed": Program(
        lambda x: (x.mT * 2).contiguous(),
        lambda: [randn(128, 64, dtype=torch.float16), randn(2, 70, 131, skew=1), randn(33, 65, dtype=torch.int8)],
        {"tiled"},
    ),
    "channels_first": Program(
        lambda x: (x.permute(0, 3, 1, 2).contiguous(), F.batch_norm(x, None, None, training=True)),
        lambda: [randn(3, 9, 11, 35)],
        {"tiled"},
    ),
    "short_rows": Program(
        norms,
        lambda: [randn(70, 3), randn(9, 197, dtype=torch.float16, skew=1), randn(5, 64, dtype=torch.float64)],
        {"persistent"},
    ),
    "odd_rows": Program(
        lambda x: (x.softmax(-1), x < x.amax(-1, keepdim=True)),
        lambda: [
            randn(*shape, dtype=dtype, skew=skew)
            for shape, dtype, skew in [
                ((131, 33), torch.bfloat16, 0),
                ((65, 77), torch.float16, 3),
                ((19, 196), torch.bfloat16, 4),
                ((9, 577), torch.float32, 1),
                ((11, 51), torch.float64, 1),
                ((3, 3025), torch.bfloat16, 7),
            ]
        ],
        {"persistent"},
    ),
    "block_rows": Program(
        norms, lambda: [randn(3, 4096, dtype=torch.bfloat16), randn(2, 9001, skew=2)], {"persistent"}
    ),
    "cluster_rows": Program(norms, lambda: [randn(2, 50257, dtype=torch.bfloat16)], {"cluster"}),
    "long_rows": Program(lambda x: (x.log_softmax(-1), *folds(x, -1)), lambda: [randn(2, 300007)], {"split"}),
    "rows_in_one_pass": Program(lambda x: (x.logsumexp(-1), x.sum(-1)), lambda: [randn(3, 33011, skew=1)], {"split"}),
    "peaks_with_ties": Program(
        lambda x: (x.argmax(-1), x.argmin(-1), x.amax(-1).nan_to_num(7)),
        lambda: [awkward_rows(length) for length in (15, 700, 4099, 70001)],
        {"persistent"},
    ),
    "row_values": Program(
        lambda x: x * x[:, :1].abs().lgamma(), lambda: [randn(70, 48), randn(64, 1200)], {"persistent"}
    ),
    "scattered_rows": Program(
        lambda x: (x.sum((0, 2)), x.amax((0, 2))),
        lambda: [randn(6, 5, 196), randn(40, 3, 7, dtype=torch.int32)],
        {"persistent"},
    ),
    "columns": Program(
        lambda x: folds(x, -2),
        lambda: [randn(1000, 75, skew=1), randn(3, 50, 600, dtype=torch.bfloat16), randn(300, 8, dtype=torch.int16)],
        {"column"},
    ),
    "long_columns": Program(
        lambda x: folds(x, 0), lambda: [randn(9001, 24, dtype=torch.bfloat16), randn(12, 40)], {"column"}
    ),
    "rows_with_totals": Program(
        row_and_column_sums, lambda: [randn(2051, 520, dtype=torch.bfloat16), randn(2049, 1031, skew=1)], {"persistent"}
    ),
    "many_tensors": Program(
        lambda x: x * x + 1,
        lambda: [randn(size, skew=int(size == 5)) for size in (3000, 5, 2048, 77, 4097)] + [randn() for _ in range(5)],
        {"multi-tensor"},
    ),
    "scans": Program(
        lambda x: (x.cumsum(-1), (x * 2).cumsum(0)),
        lambda: [randn(3, 5003, skew=1), randn(300, 20, dtype=torch.int32), randn(5, 9, dtype=torch.float64)],
        {"scan"},
    ),
    "long_scans": Program(lambda x: x.abs().cumsum(-1), lambda: [randn(2, 140003)], {"scan"}),
}


def assert_agrees_with_eager(results, program, operands):
    """Allows each result a few roundings of its dtype, at the scale of its largest element."""
    leaves = torch.utils._pytree.tree_leaves
    for ours, eager in zip(leaves(results), leaves(program(*operands)), strict=True):
        if ours.is_floating_point():
            rounding = torch.finfo(ours.dtype).eps * (2 if ours.element_size() == 2 else 32)
            torch.testing.assert_close(ours, eager, rtol=rounding, atol=rounding * eager.abs().max().item() / 2)
        else:
            torch.testing.assert_close(ours, eager)


def assert_same_bits(results, others):
    leaves = torch.utils._pytree.tree_leaves
    for one, other in zip(leaves(results), leaves(others), strict=True):
        assert torch.equal(one.flatten().view(torch.uint8), other.flatten().view(torch.uint8))
