"""Calls that eager rejects and fake tensors accept. Most must raise eager's own error, with its message."""

import pytest
import torch
import torch.nn.functional as F

import cupola
from backend.comparison import check, noise
from python.helpers import compiled


def assign(x, index, source):
    x = x.clone()
    x[index] = source
    return x


# Each takes a float32 [4, 6] matrix and the positions 2, 0, 1.
REJECTED = {
    "masked_fill overflows": lambda x, at: x.half().masked_fill(x > 0, -1e9),
    "masked_fill overflows bfloat16": lambda x, at: x.bfloat16().masked_fill(x > 0, torch.finfo(torch.float32).min),
    "fill_ overflows": lambda x, at: x.half().fill_(1e5),
    "full_like overflows": lambda x, at: torch.full_like(x, 300, dtype=torch.int8),
    "padding overflows": lambda x, at: F.pad(x.half(), (1, 1), value=1e9),
    "index_fill of an infinite integer": lambda x, at: x.int().index_fill(0, at, torch.inf),
    "index_copy broadcasts": lambda x, at: x.index_copy(0, at, x[:3, :1]),
    "index_copy converts": lambda x, at: x.index_copy(0, at, x[:3].double()),
    "index_add broadcasts": lambda x, at: x.index_add(0, at, x[:3, :1]),
    "index_select at floats": lambda x, at: x.index_select(0, at.float()),
    "index_select at a matrix": lambda x, at: x.index_select(0, at[None]),
    "select_scatter broadcasts": lambda x, at: x.select_scatter(x[0, :1], 0, 1),
    "select_scatter past the end": lambda x, at: x.select_scatter(x[0], 0, -5),
    "slice_scatter broadcasts": lambda x, at: x.slice_scatter(x[:2, :1], 0, 0, 2),
    "slice_scatter of too few rows": lambda x, at: x.slice_scatter(x[:1], 0, 0, 2),
    "a mask broadcasts": lambda x, at: assign(x, x[:, :1] > 0, 1.0),
    "too few values are put": lambda x, at: assign(x, at, x[:2]),
    "other values are put": lambda x, at: assign(x, at, x[:3].double()),
    "as_strided past the storage": lambda x, at: (x + 1).as_strided((5, 6), (6, 1)) * 2,
    "bools are subtracted": lambda x, at: 1 - (x > 0),
    "a bool alpha": lambda x, at: x.add(x, alpha=True),
    "softmax of integers": lambda x, at: at.softmax(0),
    "mish of integers": lambda x, at: F.mish(at),
    "bits of floats": lambda x, at: x & x,
    "argmax of bools": lambda x, at: (x > 0).argmax(),
    "max of nothing": lambda x, at: x[:0].max(),
    "layer_norm with other weights": lambda x, at: F.layer_norm(x, (6,), x[0].double()),
    "group_norm with other weights": lambda x, at: F.group_norm(x, 2, x[0].double()),
    "int32 classes": lambda x, at: F.nll_loss(x[:3], at.int()),
    "a target of another dtype": lambda x, at: F.binary_cross_entropy(x.sigmoid(), x.sigmoid().double()),
    "celu with no alpha": lambda x, at: F.celu(x, 0.0),
    "heaviside of two dtypes": lambda x, at: x.heaviside(x.double()),
}


@pytest.mark.parametrize("name", REJECTED)
def test_eagers_own_error_is_raised(device, name):
    args = noise(device, 4, 6), torch.tensor([2, 0, 1], device=device)
    with pytest.raises((IndexError, RuntimeError)) as eagers:
        REJECTED[name](*args)
    with pytest.raises(eagers.type) as ours:
        compiled(REJECTED[name])(*args)
    if isinstance(ours.value, torch._dynamo.exc.TorchRuntimeError) and torch.__version__ >= "2.12":
        pytest.skip("this torch's fake tensors reject the call before any backend sees it")
    assert str(ours.value).splitlines()[0] == str(eagers.value).splitlines()[0]


def test_a_decomposed_loss_rejects_int32_classes_too():
    with pytest.raises(RuntimeError, match="Long"):
        compiled(F.cross_entropy)(torch.randn(3, 4, requires_grad=True), torch.zeros(3, dtype=torch.int32))


def test_large_operands_and_infinite_fills_are_still_fused(device):
    def fn(x):
        return x * 1e5, x < 1e9, x.masked_fill(x > 0, -torch.inf), x.masked_fill(x > 0, torch.finfo(x.dtype).min)

    check(fn, noise(device, 9, dtype=torch.float16) / 100)


@pytest.mark.parametrize(
    ("extreme", "error"),
    [
        (torch.min, RuntimeError),
        (lambda x: x.amax(0), IndexError),
        (lambda x: x.argmax(0), IndexError),
        (lambda x: x.max(0).values, IndexError),
    ],
    ids=["min", "amax", "argmax", "max.dim"],
)
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_an_empty_selection_has_no_extreme(device, extreme, error):
    """It is raised on the host, so a GPU is still of use afterwards."""
    run, x = compiled(lambda x: extreme(x[x > 0]) + 1), noise(device, 19)
    with pytest.raises(error, match="maximum or minimum"):
        run(-x.abs())
    assert run(x) == extreme(x[x > 0]) + 1


def test_symbolic_sizes_that_agreed_when_traced_are_checked_again(device):
    def arguments(width):
        x, row = noise(device, 4, 6), noise(device, width)
        torch._dynamo.mark_dynamic(x, 1)
        torch._dynamo.mark_dynamic(row, 0)
        return x, row

    run = compiled(lambda x, row: x.select_scatter(row, 0, 1))
    run(*arguments(6))
    with pytest.raises(RuntimeError, match="do not match"):
        run(*arguments(5))


def test_a_fill_that_is_known_late_is_checked():
    run = compiled(lambda x, value: x.masked_fill(x > 0, value))
    assert run(torch.ones(9).half(), torch.tensor(-torch.inf)).isneginf().all()
    with pytest.raises(RuntimeError, match="overflow"):
        run(torch.ones(9).half(), torch.tensor(-1e9))
    by_size = compiled(lambda x: x.new_full((2,), x.shape[0]), dynamic=True)
    assert by_size(torch.zeros(127, dtype=torch.int8)).tolist() == [127, 127]
    with pytest.raises(RuntimeError, match="overflow"):
        by_size(torch.zeros(128, dtype=torch.int8))


@pytest.mark.parametrize("bad", [-0.1, 1.5, torch.nan])
@pytest.mark.parametrize("which", ["input", "target"])
def test_binary_cross_entropy_takes_only_probabilities(which, bad):
    arguments = {"input": torch.rand(67), "target": torch.rand(67)}
    assert not cupola.explain(F.binary_cross_entropy, tuple(arguments.values())).library_calls
    arguments[which][66] = bad
    with pytest.raises(RuntimeError, match=f"all elements of {which} should be between 0 and 1"):
        compiled(F.binary_cross_entropy)(**arguments)
