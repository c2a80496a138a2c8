"""Arithmetic on addresses that passes 32 bits, in CPU kernels and in the host run of CUDA kernels."""

import contextlib

import pytest
import torch

from host_cuda import imitating
from python.helpers import compiled


@pytest.fixture(params=[contextlib.nullcontext, imitating], ids=["cpu", "sm_90"], autouse=True)
def _kernels(request):
    with request.param():
        yield


def test_one_vector_spans_more_than_two_to_the_31():
    column = torch.empty(8, 320_000_000, dtype=torch.int8)[:, 0]  # Only the pages that are touched take memory.
    column.copy_(torch.arange(8))
    assert compiled(lambda x: x + 1)(column).tolist() == list(range(1, 9))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_chain_of_reshaped_transposes(dynamic):
    def program(x):
        for step in range(9):
            x = -x.view(10 if step % 2 else 6, -1).t().contiguous()
        return x

    x = torch.arange(210.0)
    assert torch.equal(compiled(program, dynamic=dynamic)(x), program(x))
