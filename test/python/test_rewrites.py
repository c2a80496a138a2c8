"""The two rewrites that change rounding."""

import math

import pytest
import torch
import torch.nn.functional as F

import cupola
from python.helpers import check

FUSE, MOVE = {"fuse_attention": True}, {"move_bias": True}


def causal(q, k, v, bias):
    scores = (q @ k.transpose(-2, -1)) * (1 / math.sqrt(8))
    scores = scores.masked_fill(torch.ones(6, 6, device=q.device).tril() == 0, -math.inf)
    return (F.dropout(F.softmax(scores, dim=-1), 0.1, training=False) @ v).view(-1) + bias.sum()


def biased(q, k, v, bias):
    scores = torch.matmul(q, k.mT) / q.new_full((), 3.0)
    scores += bias.detach()
    return torch.matmul(scores.softmax(3, dtype=torch.float32).to(q.dtype), v) + bias.sum()


def by_einsum(q, k, v, bias):
    scores = torch.einsum("b i d, b j d -> b i j", q[0], k[0]).masked_fill(bias[0] > 1, -1e9)
    return torch.einsum("...ij,...jd->...id", torch.softmax(scores, -1), v[0]) + bias.sum()


def inputs(device):
    shapes = [(2, 3, 6, 8)] * 3 + [(6, 6)]
    return tuple(torch.randn(shape, device=device, requires_grad=True) for shape in shapes)


def fuses(program, args, options):
    return any("attention" in name for name in cupola.explain(program, args, options=options).library_calls)


@pytest.mark.parametrize(("program", "dynamic"), [(causal, False), (biased, True), (by_einsum, False)])
def test_attention_is_fused(program, dynamic, device):
    check(program, inputs(device), rtol=1e-4, atol=1e-4, options=FUSE, dynamic=dynamic)
    assert fuses(program, inputs(device), FUSE)


def test_max_autotune_fuses_attention_unless_told_not_to():
    settings = [{}, {"mode": "max-autotune"}, {"mode": "max-autotune", "fuse_attention": False}]
    assert [fuses(causal, inputs("cpu"), options) for options in settings] == [False, True, False]


def returns_its_weights(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


def changes_its_keys(q, k, v):
    k = k.clone()
    weights = (q @ k.mT).softmax(-1)
    k[0] = 0
    return weights @ v, k


def fills_with_zero(q, k, v):
    return (q @ k.mT).masked_fill(q[..., :6] > 0, 0).softmax(-1) @ v


def normalises_columns(q, k, v):
    return (q @ k.mT).softmax(-2) @ v


@pytest.mark.parametrize("program", [returns_its_weights, changes_its_keys, fills_with_zero, normalises_columns])
def test_what_only_looks_like_attention_is_left_alone(program):
    assert not fuses(program, [x.detach() for x in inputs("cpu")[:3]], FUSE)


def test_a_bias_goes_where_it_is_free(device):
    def program(x, weight, bias):
        return F.gelu(F.linear(x, weight, bias)) @ weight + bias

    args = tuple(torch.randn(shape, device=device, requires_grad=True) for shape in [(2, 3, 4), (4, 4), (4,)])
    check(program, args, rtol=1e-4, atol=1e-4, options=MOVE)
    args = [x.detach() for x in args]
    before, after = cupola.explain(program, args), cupola.explain(program, args, options=MOVE)
    assert (before.library_calls, len(before.kernels)) == (["aten::addmm", "aten::mm"], 2)
    assert (after.library_calls, len(after.kernels)) == (["aten::mm", "aten::addmm"], 1)
