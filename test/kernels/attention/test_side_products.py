"""Matrix products in a bias, which the attention's kernels compute for each tile."""

import math

import pytest
import torch
import torch.nn.functional as F

import cupola
from backend.passes.test_strip_attention import GPU, largest_write
from kernels.attention.cases import added, assert_gradients_near, distances, placed, places, training
from python.helpers import compiled, saved_by

BATCH, HEADS = 2, 3


@pytest.fixture(autouse=True)
def _our_kernels(monkeypatch):
    monkeypatch.setenv("CUPOLA_ATTENTION", "cupola")


def operands(device="cpu", dtype=torch.float32, queries=150, keys=150, width=16, batch=BATCH, heads=HEADS):
    """The last has a line for each distance, for all sequences."""
    shapes = [(batch, length, heads, width) for length in (queries, keys, keys)] + [(1, queries + keys - 1, heads, width)]
    return [torch.randn(shape).mul(width**-0.25).to(device, dtype).transpose(1, 2) for shape in shapes]


def shifted(products):
    return F.pad(products, (1, 0)).view(*products.shape[:2], -1, products.shape[2])[:, :, 1:].view_as(products)


def relative(q, k, p):
    return shifted(q @ p.mT)[..., : k.shape[2]]


def conformer(q, k, v, p):
    return ((q @ k.mT + relative(q + p[:, :, :1], k, p)) / 2).softmax(-1) @ v


def parakeet(q, k, v, p):
    return F.scaled_dot_product_attention(q, k, v, (relative(q, k, p) / 2).masked_fill_(distances(q, k) > 20, -math.inf))


def joins_zeros(q, k, v, p):
    products = torch.matmul(q, p.transpose(-2, -1)) * 0.5
    padded = torch.cat([products.new_zeros(*products.shape[:3], 1), products], -1)
    bias = padded.view(*q.shape[:2], -1, q.shape[2])[:, :, 1:].view_as(products)[..., : k.shape[2]]
    return F.scaled_dot_product_attention(q, k, v, bias, is_causal=False)


def wraps_around(q, k, v, p):
    return (q @ k.mT + shifted(q @ p[0, 0, : k.shape[2]].T)).softmax(-1) @ v


def transformer_xl(q, k, v, p):
    scores = q @ k.mT + shifted(q @ p[:, :, : k.shape[2]].mT)
    return scores.masked_fill(distances(q, k) > k.shape[2] - q.shape[2], -math.inf).softmax(-1) @ v


def xlnet(q, k, v, p):
    products = torch.einsum("ibnd,jnd->bnij", q.permute(2, 0, 1, 3), torch.cat([p, p[:, :, :1]], 2)[0].transpose(0, 1))
    rows = products.reshape(*q.shape[:2], -1, q.shape[2])[:, :, 1:].reshape(*q.shape[:3], -1)
    return (q @ k.mT + rows.index_select(3, places(k))).softmax(-1) @ v


def zipformer(q, k, v, p):
    products = q[..., :4] @ p[..., :4].mT
    strides = *products.stride()[:2], products.stride(2) - 1, 1
    return (q @ k.mT + products.as_strided((*q.shape[:3], k.shape[2]), strides, q.shape[2] - 1)).softmax(-1) @ v


def merges_its_heads(q, k, v, p):
    bias = relative(q, k, p).flatten(0, 1)
    return ((q.flatten(0, 1) @ k.flatten(0, 1).mT + bias).softmax(-1) @ v.flatten(0, 1)).view_as(q)


def updates_its_bias(q, k, v, p):
    bias = relative(q, k, p)
    bias *= distances(q, k) > -9
    bias.masked_fill_(distances(q, k) > 70, -3)
    return (q @ k.mT - bias).softmax(-1) @ v


def deberta(q, k, v, p):
    span = k.shape[2] // 3
    ids = (distances(q, k).clamp(-span, span - 1) + span).expand(*q.shape[:3], -1)
    by_query = (q @ p[:, :, : 2 * span].mT).gather(3, ids)
    by_key = torch.gather(k @ p[:, :, -2 * span :].mT, dim=-1, index=ids.transpose(2, 3)).transpose(-1, -2)
    scores = q @ k.mT + (by_query + by_key) / torch.tensor(2.0)
    return scores.masked_fill(places(k) >= k.shape[2] - 70, torch.finfo(q.dtype).min).softmax(-1) @ v


def shaw(q, k, v, p):
    lines = F.embedding(distances(q, k).clamp(-6, 2) + 6, p[0, 0, :9]).to(q.dtype)
    bias = torch.einsum("bhld,lrd->bhlr", q, lines)
    return F.scaled_dot_product_attention(q, k, v, bias + added(q, distances(q, k).abs() < 40, -math.inf))


def shaw_by_key(q, k, v, p):
    return (q @ k.mT + torch.einsum("bhrd,lrd->bhlr", k, p[0, 1][-distances(q, k) + k.shape[2] - 1])).softmax(-1) @ v


def two_products(q, k, v, p):
    scores = q @ k.mT + (q + p[:, :, :1])[..., :8] @ v[:, :1, :, :8].mT
    return scores.masked_fill(distances(q, k) > 0, -math.inf).softmax(-1) @ v


def beside_a_learned_bias(q, k, v, p):
    return (q @ k.mT + (relative(q, k, p) + p[0, :, :, 0][:, distances(q, k).abs()])).softmax(-1) @ v


def capped_with_a_sink(q, k, v, p):
    scores = (q @ k.mT).tanh() * 3 + relative(q, k, p)
    return torch.cat([scores, p[:, :, :1, :1].expand(*q.shape[:3], 1)], -1).softmax(-1)[..., :-1] @ v


def grouped(q, k, v, p):
    return F.scaled_dot_product_attention(q, k[:, :1], v[:, :1], relative(q, k, p), enable_gqa=True)


FORMS = [
    *(conformer, parakeet, joins_zeros, wraps_around, transformer_xl, xlnet, zipformer, merges_its_heads),
    *(updates_its_bias, deberta, shaw, shaw_by_key, two_products, beside_a_learned_bias, capped_with_a_sink, grouped),
]


def assert_only_lines_are_stored(form, arguments, **settings):
    q, k, *_ = arguments
    assert largest_write(form, arguments, **settings) < q.shape[0] * q.shape[1] * q.shape[2] * k.shape[2] / 2


@pytest.mark.parametrize("where", ["cpu", GPU])
@pytest.mark.parametrize("form", FORMS)
def test_forms(form, where):
    with placed(where) as device:
        arguments = operands(device, queries=131)
        assert_gradients_near(compiled(form), form, arguments, 1e-5)
        torch.testing.assert_close(compiled(form)(*arguments), form(*arguments), rtol=1e-4, atol=1e-4)
        assert_only_lines_are_stored(form, arguments)
    assert_only_lines_are_stored(form, [x.requires_grad_() for x in arguments])


@pytest.mark.parametrize("where", [80, 90, "cpu", GPU])
@pytest.mark.parametrize(
    ("form", "dtype", "queries", "keys", "width"),
    [
        (parakeet, torch.bfloat16, 150, 150, 64),
        (deberta, torch.float16, 70, 133, 24),
        (two_products, torch.bfloat16, 129, 65, 16),
        (transformer_xl, torch.float16, 5, 128, 20),
        (conformer, torch.bfloat16, 64, 64, 128),
        (deberta, torch.float32, 40, 90, 16),
        (shaw_by_key, torch.float32, 9, 70, 12),
    ],
)
def test_kernels_are_as_exact_as_eager(form, dtype, queries, keys, width, where):
    with placed(where) as device:
        arguments = operands(device, dtype, queries, keys, width, batch=1, heads=2)
        gradient = torch.randn_like(arguments[0])
        wanted = training(form, [x.double() for x in arguments], gradient)
        ours, eager = (training(each, arguments, gradient) for each in (compiled(form), form))
        for mine, other, exact in zip(ours, eager, wanted, strict=True):
            assert (mine - exact).norm() <= 2 * (other - exact).norm()
