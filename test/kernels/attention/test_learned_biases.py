"""The gradients of what a bias is made from, and the memory and the order in which they are summed."""

import math
import re

import pytest
import torch
import torch.nn.functional as F

import cupola
from conftest import needs_gpu
from kernels.attention.cases import Sizes, assert_gradients_near, attend, distances, exact, placed, places, training
from python.helpers import compiled

GPU = pytest.param("cuda", marks=needs_gpu)
SIZES = Sizes(3, 1, 2, 75, 139, 8, torch.float32)
WAYS = [
    ("cpu", False),
    (90, False),
    (90, True),
    *(pytest.param("cuda", ordered, marks=needs_gpu) for ordered in (False, True)),
]


@pytest.fixture(autouse=True)
def _ours(monkeypatch):
    monkeypatch.setenv("CUPOLA_ATTENTION", "cupola")


def buckets(q, k, table, **settings):
    far = (distances(q, k).abs() + 1).float().log2().long().clamp(max=7)
    return F.embedding(far + 8 * (distances(q, k) > 0), table, **settings).permute(2, 0, 1)[None]


def on_grid(q, k, table):
    index = (places(q)[:, None] * places(k) % 49).flatten()
    return 4 * table[index].view(q.shape[2], k.shape[2], -1).permute(2, 0, 1).contiguous().sigmoid()[None]


def by_time(q, k, table):
    times = places(k) * torch.arange(1, q.shape[0] + 1, device=q.device)[:, None] % 31
    return table[(times[:, : q.shape[2], None] - times[:, None]).abs() // 2].permute(0, 3, 1, 2)


def by_query(q, k, table):
    return (q @ table.T).gather(3, (distances(q, k).clamp(-8, 7) + 8).expand(*q.shape[:3], -1)) / 3


def logarithmic(q, k, table):
    return -table[0, :, None, None] * torch.log(1 + table[1, :, None, None].abs() * distances(q, k).abs())


def last_rows(q, k, table):
    return buckets(k, k, table)[:, :, -q.shape[2] :].masked_fill(distances(q, k) > 70, -1e4)


def two_tables(q, k, table):
    return buckets(q, k, table).tanh().clamp(max=0.5) + table[places(k) % 16].T[:, None]


# Each with the shape of what it learns.
BIASES = {
    "buckets": (buckets, (16, 2)),
    "padding_index": (lambda *x: buckets(*x, padding_idx=3), (16, 2)),
    "distances": (lambda q, k, table: table[:, distances(q, k) + q.shape[2] - 1], (2, 213)),
    "unfolded": (lambda q, k, table: table.unfold(1, k.shape[2], 1).flip(1), (2, 213)),
    "slopes": (lambda q, k, table: -table[:, None, None] * (distances(q, k).abs() / 50), (2,)),
    "logarithmic": (logarithmic, (2, 2)),
    "last_rows": (last_rows, (16, 2)),
    "repeated": (lambda q, k, table: buckets(q, k, table).repeat(q.shape[0], 1, 1, 1), (16, 2)),
    "two_tables": (two_tables, (16, 2)),
    "on_grid": (on_grid, (49, 2)),
    "by_time": (by_time, (16, 2)),
    "by_query": (by_query, (16, 8)),
    "by_key": (lambda q, k, table: table, (3, 1, 1, 139)),
    "stored": (lambda q, k, table: table, (75, 139)),
    "stored_for_each_score": (lambda q, k, table: table, (3, 2, 75, 139)),
}


def program_of(bias, attention=attend):
    return lambda q, k, v, table: attention(q, k, v, bias(q, k, table))


def check(bias, shape, sizes, device, **settings):
    operands = *sizes.operands(device), torch.randn(shape, device=device)
    # A slope's gradient is what is left of 60,000 amounts that cancel, and eager is no nearer.
    assert_gradients_near(compiled(program_of(bias), **settings), program_of(bias, exact), operands, fp32_error=5e-5)


@pytest.mark.parametrize(("where", "ordered"), WAYS)
@pytest.mark.parametrize("name", BIASES)
def test_gradients(name, where, ordered):
    with placed(where) as device:
        check(*BIASES[name], SIZES, device, options={"deterministic": ordered})


def largest_tensor(program, operands, **settings):
    with torch.enable_grad():
        report = cupola.explain(program, [x.requires_grad_() for x in operands], backward=True, **settings)
    shapes = (re.search(r"\[(.*)\]", tensor)[1] for kernel in report.kernels for tensor in kernel.writes)
    return max(math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes)


@pytest.mark.parametrize(("target", "ordered"), [(None, False), ("sm_90", False), ("sm_90", True)])
@pytest.mark.parametrize("name", [name for name in BIASES if not name.startswith("stored")])
def test_nothing_has_a_number_for_each_query_and_key(name, target, ordered):
    bias, shape = BIASES[name]
    shape = [{213: 4095, 139: 2048}.get(size, size) for size in shape]
    operands = *Sizes(3, 1, 2, 2048, 2048, 8, torch.float32).operands("cpu"), torch.randn(shape)
    assert largest_tensor(program_of(bias), operands, target=target, options={"deterministic": ordered}) < 2048**2
