"""Masks and biases that the graph computes, and what of them reaches memory."""

import pytest
import torch
import torch.nn.functional as F

import cupola
from conftest import needs_gpu
from kernels.attention.cases import (
    Sizes,
    added,
    assert_gradients_near,
    assert_near,
    attend,
    distances,
    exact,
    placed,
    places,
    slopes,
)
from python.helpers import compiled

GPU = pytest.param("cuda", marks=needs_gpu)
MANY = Sizes(2, 1, 2, 75, 139, 32)

BIASES = {
    "looked_up": lambda q, k, table: table[distances(q, k).clamp(-8, 7) + 8].permute(2, 0, 1),
    "shifted": lambda q, k, table: table[(5 - distances(q, k)).abs() % 16, :1].permute(2, 0, 1),
    "logarithm": lambda q, k, table: (distances(q, k).abs().log1p() * table[0, :, None, None]).to(q.dtype),
    "by_key": lambda q, k, table: table[(distances(q, k) + places(k)) % 16].permute(2, 0, 1),
    "strided": lambda q, k, table: table[distances(q, k.repeat(1, 1, 2, 1))[:, ::2] % 16].permute(2, 0, 1),
}


@pytest.mark.parametrize("where", ["cpu", 90, GPU])
@pytest.mark.parametrize("name", BIASES)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_bias_that_follows_the_distance_comes_from_a_table_of_distances(name, dynamic, where, monkeypatch):
    def mask_of(q, k, table):
        return BIASES[name](q, k, table) + added(q, distances(q, k) < 9, -torch.inf)

    def program(q, k, v, table):
        mask, keys = mask_of(q, k, table), k.shape[2]
        # As torch does on a GPU, for the memory-efficient kernel.
        return attend(q, k, v, F.pad(mask, (0, 8 - keys % 8))[..., :keys] if where == 90 else mask)

    monkeypatch.setenv("CUPOLA_ATTENTION", "cupola")
    with placed(where) as device:
        q, k, v = MANY.operands(device)
        operands = q, k, v, torch.randn(16, 2, device=device).to(q.dtype)
        wanted = exact(q, k, v, mask_of(q, k, operands[3]))
        assert_near(compiled(program, dynamic=dynamic)(*operands), wanted)
        kernels = cupola.explain(program, operands, dynamic=dynamic).kernels
    written = [tensor for kernel in kernels for tensor in kernel.writes]
    assert any(f"{75 + 139 - 1}]" in tensor for tensor in written) == (name not in ("by_key", "strided"))
    assert any(tensor.startswith("i32") for tensor in written), "the mask must keep its table of blocks"


def radial(q, k, table):
    return (table[places(q) % 16, :1] - table[places(k) % 16, 1]).square().mul(-table[0, :, None, None].abs()).exp()


def strided_windows(q, k, _table):
    apart = distances(q, k)
    return (apart % 3 == 0) & (places(k) // 5 % 7 != places(q)[:, None] // 11 % 7) | (apart.abs() * places(k) % 13 < 2)


TERMS = BIASES | {"slopes": lambda q, k, _: slopes(q, k)[0], "radial": radial, "strided_windows": strided_windows}


@pytest.mark.parametrize("where", [90, GPU])
@pytest.mark.parametrize("name", TERMS)
def test_a_computed_mask_or_bias_stays_out_of_memory(name, where):
    def program(q, k, v, table):
        term = TERMS[name](q, k, table)[None]
        return attend(q, k, v, term), attend(-q, k, v, term)

    with placed(where) as device:
        q, k, v = MANY.operands(device)
        table = torch.randn(16, 2, device=device).to(q.dtype)
        assert_near(compiled(program)(q, k, v, table)[0], exact(q, k, v, TERMS[name](q, k, table)[None]))
        report = cupola.explain(program, (q, k, v, table))
    assert report.library_calls == []
    assert not any("75, 139" in tensor for kernel in report.kernels for tensor in kernel.writes)


def documents(q, k, _table):
    seen = torch.zeros(1, 1, q.shape[2], k.shape[2], dtype=torch.bool, device=q.device)
    for first in range(0, 75, 5):
        seen[..., first : first + 5, 2 * first : 2 * first + 9] = True
    return seen


def neighbours(q, k, table):
    first, second = (torch.stack([places(x) // 12, places(x) % 12], -1) for x in (q, k))
    apart = first[:, None] - second
    return (-apart.to(q.dtype).square().sum(-1) * table[0, 0].abs() / 9).masked_fill((apart.abs() > 7).any(-1), -1e4)


def by_written_index(q, k, table):
    """As transformers' BEiT makes it."""
    first, second = (torch.stack([places(x)[1:] // 40, places(x)[1:] % 2]) for x in (q, k))
    apart = (first[:, :, None] - second[:, None]).permute(1, 2, 0).contiguous()
    apart[:, :, 0] += 3
    apart[:, :, 1] += 1
    apart[:, :, 0] *= 2
    index = torch.zeros(q.shape[2], k.shape[2], dtype=torch.long, device=q.device)
    index[1:, 1:] = apart.sum(-1)
    index[0, :], index[:, 0], index[0, 0] = 13, 14, 15
    return table[index.view(-1)].view(*index.shape, -1).permute(2, 0, 1).contiguous()[None]


@pytest.mark.parametrize("where", ["cpu", 90, GPU])
@pytest.mark.parametrize("term", [documents, neighbours, by_written_index])
def test_so_does_one_that_is_written_in_parts_or_summed_over_a_short_axis(term, where, monkeypatch):
    def program(q, k, v, table):
        return attend(q, k, v, term(q, k, table)) * table[0, 0]

    monkeypatch.setenv("CUPOLA_ATTENTION", "cupola")
    with placed(where) as device:
        operands = *Sizes(2, 1, 2, 75, 139, 8, torch.float32).operands(device), torch.randn(16, 2, device=device)
        assert_gradients_near(compiled(program), program, operands, fp32_error=5e-5)
        torch.testing.assert_close(compiled(program)(*operands), program(*operands), rtol=1e-4, atol=1e-4)
        for trains in False, True:
            with torch.set_grad_enabled(trains):
                report = cupola.explain(program, [x.requires_grad_(trains) for x in operands], backward=trains)
            squares = [x for step in report.steps for x in step.writes if "75, 139" in x or "74, 138" in x]
            assert squares == []


@pytest.mark.parametrize("where", ["cpu", 90, GPU])
def test_a_padded_bias_keeps_its_padding_for_other_readers(where, monkeypatch):
    def program(q, k, v, steps):
        bias = F.pad(steps.cumsum(-1)[..., :-8], (0, 8))
        return attend(q, k, v, bias), bias

    monkeypatch.setenv("CUPOLA_ATTENTION", "cupola")
    with placed(where) as device:
        operands = (
            *Sizes(1, 2, 1, 40, 512, 32, torch.float32).operands(device),
            torch.randn(1, 2, 40, 512, device=device),
        )
        torch.testing.assert_close(compiled(program)(*operands), program(*operands), rtol=1e-4, atol=1e-4)


SHIFTS = {
    "dilated": lambda bias, step: bias.maximum(F.pad(bias, (2 ** (step % 6), 0))[..., :139]),
    "rolled": lambda bias, step: bias + bias.roll(2**step, -1),
    "skewed": lambda bias, step: F.pad(bias, (1, 0)).view(1, 1, 140, 139)[:, :, 1:].mT * 2,
}


@pytest.mark.parametrize("name", SHIFTS)
def test_a_chain_of_shifts_does_not_double_the_source_at_each_step(name):
    def program(q, k, v):
        bias = (places(q)[:, None] * 3 + places(k)).to(q.dtype).sin()[None, None]
        for step in range(12):
            bias = SHIFTS[name](bias, step)
        return attend(q, k, v, bias)

    report = cupola.explain(program, Sizes(1, 1, 1, 139, 139, 32).operands("cpu"), target="sm_90")
    assert max(len(kernel.source) for kernel in report.kernels) < 100_000


def test_a_bias_that_adds_up_over_layers_does_not_keep_every_layers_scores():
    def program(q, k, v):
        bias = 0
        for _ in range(8):
            bias = bias + q @ k.mT / 8
            q = attend(q, k, v, bias)
        return q

    report = cupola.explain(program, Sizes(1, 2, 1, 139, 139, 32).operands("cpu"), target="sm_90")
    assert max(sum("139, 139" in tensor for tensor in kernel.reads) for kernel in report.kernels) <= 3
