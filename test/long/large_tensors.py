"""Sizes and index values past 2^31. It needs about 10 GB, so pytest runs it only when it is named."""

import pytest
import torch

from python.helpers import compiled

ROWS, COLUMNS = (1 << 16) + 3, 1 << 15


@pytest.fixture
def large(device):
    x = torch.zeros(ROWS, COLUMNS, dtype=torch.int8, device=device)
    x[-1, -5], x[-2, 7], x[1, 1] = 9, 4, 2
    return x


@pytest.mark.parametrize("dynamic", [False, True])
def test_pointwise_work_reaches_every_element(large, dynamic):
    result = compiled(lambda x: x.flip(1) + 1, dynamic=dynamic)(large)
    assert torch.equal(result.sub_(1), large.flip(1))


def test_a_program_that_began_small_grows(large):
    run = compiled(lambda x: (x.t() * 2).contiguous(), dynamic=True)
    run(large[:5, :6].clone())
    assert torch.equal(run(large)[-5], large[:, -5] * 2)


def test_reductions(large):
    rows, columns, total, position = compiled(lambda x: (x.amax(1), x.amax(0), x.sum(), x.argmax()))(large)
    assert torch.equal(rows, large.amax(1))
    assert torch.equal(columns, large.amax(0))
    assert (total, position) == (15, large.numel() - 5)


def test_indices_past_two_to_the_31(large, device):
    def program(x, at):
        found = x.view(-1)[at] + 1
        x.view(-1)[at + 1] = found
        return found

    at = torch.tensor([large.numel() - 5, -COLUMNS * 2 + 7], device=device)
    assert compiled(program)(large, at).tolist() == [10, 5]
    assert (large[-1, -4], large[-2, 8]) == (10, 5)


def test_positions_past_two_to_the_31(device):
    count = ROWS * COLUMNS
    assert compiled(lambda: torch.arange(count, device=device).sum())() == count * (count - 1) // 2
