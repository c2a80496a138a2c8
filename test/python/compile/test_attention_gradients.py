"""The rewrites of attention that come before autograd."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch.nn.attention import SDPBackend, sdpa_kernel

import cupola
from conftest import needs_gpu
from python.helpers import check, compiled

FUSE = {"fuse_attention": True}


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
    return any("attention" in step.name for step in cupola.explain(program, args, options=options).steps)


@pytest.mark.parametrize(("program", "dynamic"), [(causal, False), (biased, True), (by_einsum, False)])
def test_attention_is_fused(program, dynamic, device):
    check(program, inputs(device), rtol=1e-4, atol=1e-4, options=FUSE, dynamic=dynamic)
    assert fuses(program, inputs(device), FUSE)


@pytest.mark.parametrize("fill", [-1e4, -1e9, torch.finfo(torch.float32).min])
def test_fused_attention_gives_padded_queries_eagers_gradients(fill, device):
    def program(q, k, v, padding):
        return (q @ k.mT).masked_fill(padding[:, None] | padding, fill).softmax(-1) @ v

    operands = *inputs(device)[:3], torch.arange(6, device=device) > 3
    check(program, operands, rtol=1e-4, atol=1e-4, options=FUSE)
    assert fuses(program, operands, FUSE)


@pytest.mark.parametrize("added", [-1e4, torch.finfo(torch.float32).min])
def test_fused_attention_takes_a_mask_that_is_added_to_whole_rows(added, device):
    def program(q, k, v, padding):
        return (q @ k.mT + (padding[:, None] | padding) * added).softmax(-1) @ v

    operands = *inputs(device)[:3], torch.arange(6, device=device) > 3
    check(program, operands, rtol=1e-2, atol=1e-2, options=FUSE)
    assert fuses(program, operands, FUSE)


def test_the_result_of_fused_attention_may_be_updated(device):
    def program(q, k, v):
        result = (q @ k.mT).softmax(-1) @ v
        result += q
        return result

    check(program, inputs(device)[:3], rtol=1e-4, atol=1e-4, options=FUSE)
    assert fuses(program, inputs(device)[:3], FUSE)


def test_attention_is_fused_unless_told_not_to():
    assert [fuses(causal, inputs("cpu"), options) for options in ({}, {"fuse_attention": False})] == [True, False]


def returns_its_weights(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


def changes_its_keys(q, k, v):
    k = k.clone()
    weights = (q @ k.mT).softmax(-1)
    k[0] = 0
    return weights @ v, k


def changes_its_mask(q, k, v):
    mask = q[..., :6] > 1
    weights = (q @ k.mT).masked_fill(mask, -1e9).softmax(-1)
    mask |= k[..., :6] > 1
    return weights @ v


def normalises_columns(q, k, v):
    return (q @ k.mT).softmax(-2) @ v


@pytest.mark.parametrize("program", [returns_its_weights, changes_its_keys, changes_its_mask, normalises_columns])
def test_what_only_looks_like_attention_is_left_alone(program):
    q, k, v, _ = inputs("cpu")
    assert not fuses(program, (q.detach(), k.detach(), v), FUSE)


def repeat_heads(x, times):
    batch, heads, length, width = x.shape
    return x[:, :, None].expand(batch, heads, times, length, width).reshape(batch, heads * times, length, width)


def copies_keys(program, operands):
    return any("[2, 6, 40, 16]" in text for step in cupola.explain(program, operands).steps for text in step.reads)


@pytest.mark.parametrize("repeat", [repeat_heads, lambda x, times: x.repeat_interleave(times, dim=1)])
@pytest.mark.parametrize("mask_shape", [None, (2, 1, 1, 40), (2, 1, 3, 40), (1, 6, 3, 40), (2, 6, 1, 40), (3, 40)])
def test_grouped_queries_attend_without_a_copy_of_the_keys(device, repeat, mask_shape):
    def program(q, k, v, mask):
        return F.scaled_dot_product_attention(q.transpose(1, 2), repeat(k, 3), repeat(v, 3), mask, scale=0.3)

    with torch.device(device):
        q, k, v = (torch.randn(2, *sizes, 16, requires_grad=True) for sizes in [(3, 6), (2, 40), (2, 40)])
        operands = q, k, v, mask_shape and torch.randn(mask_shape)
    ours, eager = compiled(program)(*operands), program(*operands)
    torch.testing.assert_close(ours, eager, check_stride=True)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), (q, k, v)) for y in (ours, eager)))
    assert not copies_keys(program, operands)


@pytest.mark.parametrize("batch", [0, 2])
def test_grouped_queries_with_symbolic_sizes_and_scale(device, batch):
    def program(q, k):
        return F.scaled_dot_product_attention(q, repeat_heads(k, 3), repeat_heads(k, 3), scale=q.size(-1) ** -0.7)

    operands = tuple(torch.randn(batch, *sizes, 16, device=device, requires_grad=True) for sizes in [(6, 1), (2, 40)])
    check(program, operands, dynamic=True)


def test_keys_may_be_updated_after_grouped_queries_have_read_them(device):
    def program(q, memory):
        result = F.scaled_dot_product_attention(q, repeat_heads(memory, 3), repeat_heads(memory, 3))
        memory.mul_(2)
        return result

    operands = torch.randn(2, 6, 3, 16, device=device, requires_grad=True), torch.randn(2, 2, 40, 16, device=device)
    check(program, operands, rtol=1e-4, atol=1e-4)
    assert not copies_keys(program, operands)


@pytest.mark.parametrize("dynamic", [False, True])
def test_grouped_queries_keep_the_layout_of_a_query_that_is_sequence_first(device, dynamic):
    def program(q, k):
        return F.scaled_dot_product_attention(q.permute(1, 2, 0, 3), repeat_heads(k, 3), repeat_heads(k, 3))

    operands = torch.randn(4, 2, 6, 16, device=device, requires_grad=True), torch.randn(2, 2, 40, 16, device=device)
    torch.testing.assert_close(compiled(program, dynamic=dynamic)(*operands), program(*operands), check_stride=True)


def test_heads_are_shared_across_a_projection(device):
    def program(q, x, weight):
        k = repeat_heads(F.linear(x, weight), 3)
        return F.scaled_dot_product_attention(q, k, repeat_heads(F.linear(x, weight.T), 3))

    operands = tuple(torch.randn(shape, device=device) / 4 for shape in [(2, 6, 3, 16), (2, 2, 40, 16), (16, 16)])
    operands[0].requires_grad_()
    check(program, operands, rtol=1e-4, atol=1e-4)
    assert not copies_keys(program, operands)


def test_attention_runs_under_a_transform(device):
    def loss(q, k, rows):
        mask = (rows > 0).expand(2, 1, 3, 40)
        return F.scaled_dot_product_attention(q, repeat_heads(k, 3), repeat_heads(k, 3), mask).square().sum()

    operands = tuple(torch.rand(shape, device=device) + 0.1 for shape in [(2, 6, 3, 16), (2, 2, 40, 16), (3, 1)])
    check(torch.func.grad(loss), operands, rtol=1e-4, atol=1e-4)


@needs_gpu
def test_grouped_queries_keep_to_the_gpu_kernel_that_was_asked_for():
    def program(q, k):
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            return F.scaled_dot_product_attention(q, repeat_heads(k, 3), repeat_heads(k, 3), is_causal=True)

    operands = tuple(
        torch.randn(2, heads, 40, 16, device="cuda", dtype=torch.half, requires_grad=True) for heads in (6, 2)
    )
    check(program, operands, rtol=1e-2, atol=1e-2)


def test_rewritten_graphs_are_cached(device):
    def program(q, k, bias, rows):
        grouped = F.scaled_dot_product_attention(q, repeat_heads(k, 3), repeat_heads(k, 3), bias)
        return biased(q, q, grouped, bias), F.scaled_dot_product_attention(q, q, q, rows.expand(2, 1, 6, 6))

    operands = [torch.randn(shape, device=device) for shape in [(2, 3, 6, 8), (2, 1, 6, 8), (6, 6), (6, 1)]]
    operands[0].requires_grad_()
    before = counters["aot_autograd"]["autograd_cache_hit"]
    for _ in range(2):
        torch.compiler.reset()
        check(program, operands, options=FUSE, rtol=1e-4, atol=1e-4)
    assert counters["aot_autograd"]["autograd_cache_hit"] == before + 1


def test_heads_stay_repeated_where_folding_would_be_wrong():
    def causal(q, k):
        return F.scaled_dot_product_attention(q, repeat_heads(k, 3), repeat_heads(k, 3), is_causal=True)

    def tiled(q, k):
        k = k[:, None].expand(2, 3, 2, 40, 16).reshape(2, 6, 40, 16)
        return F.scaled_dot_product_attention(q, k, k)

    def overwritten(q, k):
        k = k + 1
        repeated = repeat_heads(k, 3)
        k.zero_()
        return F.scaled_dot_product_attention(q, repeated, repeated)

    def updated(q, k):
        repeated = repeat_heads(k, 3)
        repeated[:, 0] = 1
        return F.scaled_dot_product_attention(q, repeated, repeated)

    operands = torch.randn(2, 6, 3, 16, requires_grad=True), torch.randn(2, 2, 40, 16)
    for program in (causal, tiled, overwritten, updated):
        torch.testing.assert_close(compiled(program)(*operands), program(*operands))
        assert copies_keys(program, operands)


@needs_gpu
def test_a_mask_that_is_expanded_along_the_keys_reaches_fused_attention(monkeypatch):
    def program(q, k, rows):
        return F.scaled_dot_product_attention(q, k, k, rows.expand(2, 1, 32, 32))

    monkeypatch.setenv("CUPOLA_ATTENTION", "library")
    with torch.device("cuda"):
        operands = *torch.randn(2, 2, 4, 32, 64, dtype=torch.half), torch.ones(32, 1, dtype=torch.bool)
    torch.testing.assert_close(compiled(program)(*operands), program(*operands), rtol=1e-2, atol=1e-2)
    assert fuses(program, operands, None)
