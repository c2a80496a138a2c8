"""Attention in float32, whose many queries go through the tensor cores in halves, and at the ends of the range."""

import pytest
import torch

import cupola
from conftest import needs_gpu
from kernels.attention.cases import (
    Sizes,
    assert_gradients_near,
    assert_near,
    attend,
    distances,
    exact,
    placed,
    training,
)
from python.helpers import compiled

GPU = pytest.param("cuda", marks=needs_gpu)


def windowed(q, k, v):
    return attend(q, k, v, distances(q, k).abs() < 30)


def written_out(q, k, v):
    return (q @ k.mT).masked_fill(distances(q, k) > 0, -1e9).softmax(-1) @ v


@pytest.mark.parametrize("where", [80, 90, GPU])
@pytest.mark.parametrize(("queries", "width", "products"), [(5, 40, "fma"), (45, 40, "mma.sync"), (70, 72, "mma.sync")])
def test_both_passes_keep_the_precision_of_float32(queries, width, products, where):
    with placed(where) as device:
        operands = Sizes(1, 1, 2, queries, 83, width, torch.float32).operands(device)
        assert_gradients_near(compiled(windowed), lambda q, k, v: exact(q, k, v, distances(q, k).abs() < 30), operands)
        report = cupola.explain(windowed, operands)
    assert report.library_calls == []
    assert [f"on {products}" in kernel.schedule for kernel in report.kernels if kernel.kind == "attention"] == [True]


@pytest.mark.parametrize("where", [90, GPU])
def test_infinite_and_huge_operands_give_eagers_results(where):
    with placed(where) as device:
        q, k, v = Sizes(1, 1, 1, 40, 40, 16, torch.float32).operands(device)
        v[..., 0, :4] = torch.tensor([torch.inf, -torch.inf, torch.nan, 1e38])
        q[..., 0], k[..., 3, 0], q[..., 9, 1] = q[..., 0].abs(), -torch.inf, torch.nan
        torch.testing.assert_close(
            compiled(written_out)(q, k, v), written_out(q, k, v), equal_nan=True, rtol=1e-5, atol=1e-5
        )
        assert cupola.explain(written_out, (q, k, v)).library_calls == []


@pytest.mark.parametrize("where", ["cpu", 90, GPU])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("queries", [4, 64])
def test_scores_in_the_billions_overflow_no_weight(queries, dtype, where, monkeypatch):
    monkeypatch.setenv("CUPOLA_ATTENTION", "cupola")
    with placed(where) as device:
        q, k, v = Sizes(1, 4, 1, queries, 90, 32, dtype).operands(device)
        operands, gradient = [q.tanh() * 6e4, k.tanh() * 6e4, v], torch.randn_like(q)
        result, *_, value_gradient = training(compiled(windowed), operands, gradient)
        wanted, *_, wanted_gradient = training(
            lambda q, k, v: exact(q, k, v, distances(q, k).abs() < 30), [x.double() for x in operands], gradient
        )
    assert_near(result, wanted)
    assert (value_gradient - wanted_gradient).norm() <= torch.finfo(dtype).eps * wanted_gradient.norm()
