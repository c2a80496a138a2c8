"""Assignments to a part of attention's scores, which must not keep it from the kernels."""

import math

import pytest
import torch

from backend.passes.test_strip_attention import largest_write
from kernels.attention.cases import Sizes, distances
from python.helpers import check

SIZES = Sizes(3, 2, 1, 70, 135, 8, torch.float32)


@pytest.fixture(autouse=True)
def _ours(monkeypatch):
    monkeypatch.setenv("CUPOLA_ATTENTION", "cupola")


def attention(assign):
    def program(q, k, v, table):
        scores = q @ k.mT / 4
        assign(scores, distances(q, k), table)
        return scores.softmax(-1) @ v * table[0, 0]

    return program


def operands(sizes=SIZES, device="cpu", trains=True):
    return tuple(x.requires_grad_(trains) for x in (*sizes.operands(device), torch.randn(2, 16, device=device)))


def hides_boxes(scores, far, table):
    scores[:, :, :9, 20:] = -math.inf
    scores[1, ..., -1] = 0
    scores[..., 3, :].fill_(-2.5)


def hides_by_masks(scores, far, table):
    scores[:, :, far > 5] = -1e9
    scores[..., far < -60] = 1
    scores[(far == -3).expand(*scores.shape)] = -math.inf


def hides_each_query_from_itself(scores, far, table):
    scores.diagonal(2, -2, -1).fill_(-math.inf)
    scores[:, :, torch.arange(9), torch.arange(9)] = -7


def biases_all_but_the_first(scores, far, table):
    scores[:, :, 1:, 1:] += table[:, far[1:, 1:].clamp(-8, 7)]


def biases_a_grid(scores, far, table):
    """As MViT does."""
    grid = scores[..., 6:, 7:].unflatten(-1, (8, 16)) + table[:, None, None] - table[0, :8, None]
    scores[..., 6:, 7:] = grid.flatten(-2)


def scales_one_query(scores, far, table):
    scores[:, :, -1] *= 2


FUSED = [hides_boxes, hides_by_masks, hides_each_query_from_itself, biases_all_but_the_first, biases_a_grid]


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("assign", [*FUSED, scales_one_query])
def test_no_scores_are_built(assign, trains, device):
    arguments = operands(device=device, trains=trains)
    check(attention(assign), arguments, rtol=1e-4, atol=1e-4)
    with torch.set_grad_enabled(trains):
        assert largest_write(attention(assign), arguments) <= 2 * 70 * 135


@pytest.mark.parametrize("assign", [hides_boxes, hides_each_query_from_itself, biases_all_but_the_first])
def test_with_dynamic_sizes(assign):
    calls = operands(), operands(Sizes(2, 2, 1, 33, 40, 8, torch.float32))
    check(attention(assign), *calls, dynamic=True, rtol=1e-4, atol=1e-4)


def moves_a_row(scores, far, table):
    scores[:, :, 0] = scores[:, :, 1] + 1


def adds_and_scales(scores, far, table):
    scores[:, :, 1:] = (scores[:, :, 1:] + 1) * 2


def reads_in_between(scores, far, table):
    part = scores[:, :, 1:]
    part += 1
    scores[:, :, 1:] = part - scores.mean() * far[1:] / 99


def updates_in_between(scores, far, table):
    part = scores[:, :, 1:] + 1
    scores *= 2
    scores[:, :, 1:] = part


def adds_twice_to_one_row(scores, far, table):
    scores[:, :, [1, 1]] += far[:2] / 50


@pytest.mark.parametrize(
    "assign", [moves_a_row, adds_and_scales, reads_in_between, updates_in_between, adds_twice_to_one_row]
)
def test_other_assignments_keep_eagers_results(assign):
    check(attention(assign), operands(), rtol=1e-4, atol=1e-4)


def hides_beyond_lengths(q, k, v, lengths):
    scores = q @ k.mT
    scores[0, :, :, lengths[0] :] = -math.inf
    scores[..., lengths[1].item() :] = -9
    return scores.softmax(-1) @ v


def reshapes_afterwards(q, k, v, lengths):
    scores, bias = q @ k.mT, k[0, 0, 1:, 0] * 2
    scores[..., 1:] += bias
    whole = k[0, 0, :, 1] * 2
    result = (scores + whole).softmax(-1) @ v
    return result, bias.unsqueeze_(1), whole.unsqueeze_(1)


def transposes_afterwards(q, k, v, lengths):
    scores = k @ q.mT
    scores[..., :3] = -9
    return scores.transpose_(-1, -2).softmax(-1) @ v


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("program", [hides_beyond_lengths, reshapes_afterwards, transposes_afterwards])
def test_shapes_that_the_graph_does_not_show(program, trains):
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        check(program, (*operands(trains=trains)[:3], torch.tensor([50, 90])), rtol=1e-4, atol=1e-4)


def test_a_factor_that_16_bits_cannot_hold():
    def program(q, k, v):
        scores = (q / 300) @ (k / 300).mT
        scores[..., 1:] *= 1e5
        return scores.softmax(-1) @ v

    operands = Sizes(2, 2, 1, 9, 11, 8, torch.float16).operands("cpu")
    check(program, tuple(operands), rtol=0.03, atol=0.03)
