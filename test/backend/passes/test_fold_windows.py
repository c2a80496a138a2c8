"""A network's first convolution, with a row of each window as the channels."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

import cupola
from conftest import needs_gpu
from host_cuda import imitating
from python.helpers import compiled

each_place = pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=needs_gpu)])


def placed(where):
    return imitating(multiprocessors=1) if where == "cpu" else contextlib.nullcontext()


def operands(where, channels, window):
    """Sums of these are exact."""
    shapes = (256 if where == "cuda" else 2, channels, 23, 30), (8, channels, *window), (8,)
    return [torch.randint(-1, 2, shape, device=where).half() for shape in shapes]


def convolved_filters(program, args, **settings):
    steps = cupola.explain(program, args, **settings).steps
    return [step.reads for step in steps if step.name.startswith("aten::convolution")]


@each_place
@pytest.mark.parametrize(
    ("channels", "window", "settings", "folded"),
    [
        (3, (7, 7), {"stride": 2, "padding": 3}, "f16[8, 32, 7, 1]"),
        (1, (3, 11), {"stride": (1, 4), "padding": (2, 0), "dilation": (2, 1)}, "f16[8, 48, 3, 1]"),
        (4, (8, 8), {"stride": 3, "padding": 1}, "f16[8, 32, 8, 1]"),
    ],
)
def test_results_and_gradients_are_eagers(where, channels, window, settings, folded):
    def program(x, weight, bias):
        return F.conv2d(x, weight, bias, **settings).relu()

    def outcome(fn):
        y = fn(x, *learned)
        torch.manual_seed(1)
        sparse = torch.randint(-1, 2, y.shape, device=where) * (torch.rand(y.shape, device=where) < 0.1)
        return y, *torch.autograd.grad(y, learned, sparse.half())

    with placed(where):
        x, *learned = operands(where, channels, window)
        learned = [each.requires_grad_() for each in learned]
        torch.testing.assert_close(outcome(compiled(program)), outcome(program), rtol=0, atol=0, check_stride=True)
        calls = convolved_filters(program, (x, *learned), backward=True)
    assert [folded in reads for reads in calls] == [True, True]


@each_place
def test_an_infinity_reaches_only_its_own_windows(where):
    def program(x, weight, bias):
        return F.conv2d(x, weight, bias, stride=2, padding=3)

    with placed(where):
        x, weight, bias = operands(where, 3, (7, 7))
        x[0, 1, 10, 14] = torch.inf
        args = x, weight.abs() + 1, bias
        assert torch.equal(compiled(program)(*args).cpu(), program(*(each.cpu().float() for each in args)).half())
