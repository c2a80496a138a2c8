import pytest
import torch

from backend.passes.front_ends import every_front_end, library_calls, steps_on_a_gpu
from conftest import needs_gpu


def projection_and_gradients(x, w, b, gradient):
    return torch.addmm(b, x, w.t()), gradient.mm(w), gradient.t().mm(x)


def shapes(tokens, width, vocabulary):
    return (tokens, width), (vocabulary, width), (vocabulary,), (tokens, vocabulary)


def padded_tensors(sizes, **settings):
    steps = steps_on_a_gpu(projection_and_gradients, *shapes(*sizes), **settings)
    return sorted(written for step in steps if "aten::constant_pad_nd" in step.operators for written in step.writes)


def test_each_operand_is_padded_once(monkeypatch):
    monkeypatch.setenv("CUPOLA_MATMUL", "library")  # Cupola's own kernel would pad the bias on its way in.
    assert padded_tensors((4096, 768, 30522)) == ["f16[30528, 768]", "f16[30528]", "f16[4096, 30528]"]


@pytest.mark.parametrize(
    ("sizes", "settings"),
    [
        ((4, 768, 30522), {}),
        ((4096, 768, 30528), {}),
        ((4096, 768, 30522), {"dtype": torch.float32}),
        ((4096, 768, 30522), {"batch_invariant": True}),
    ],
)
def test_only_large_half_matmuls_with_awkward_sizes_are_padded(sizes, settings):
    assert padded_tensors(sizes, **settings) == []


def scores_and_back(q, k, v):
    return (q @ k.mT).tanh() @ v


def test_shallow_products_are_padded_only_where_kernels_take_the_padded_layout(monkeypatch):
    monkeypatch.setenv("CUPOLA_MATMUL", "library")
    sizes = [(16, 1501, 64)] * 3
    written = {x for step in steps_on_a_gpu(scores_and_back, *sizes) for x in step.writes}
    assert written == {"f16[16, 1504, 64]", "f16[16, 1501, 1504]", "f16[16, 1501, 64]"}
    returned = steps_on_a_gpu(lambda q, k: q @ k.mT, *sizes[:2])
    assert [step.writes for step in returned] == [["f16[16, 1501, 1501]"]]


@needs_gpu
@every_front_end
def test_padding_a_batch_changes_no_result(front_end):
    args = tuple(torch.randint(-1, 2, (16, 1501, 64), device="cuda").half() for _ in "qkv")
    calls = library_calls(front_end, lambda q, k, v: (q @ k.mT).sign() @ v, args, rtol=0, atol=0)
    assert not any([16, 64, 1501] in sizes for name, sizes in calls if name == "aten::bmm")


@needs_gpu
@every_front_end
def test_padding_changes_no_result(front_end):
    args = tuple(torch.randint(-1, 2, shape, device="cuda").half() for shape in shapes(1500, 1501, 1502))
    calls = library_calls(front_end, projection_and_gradients, args, rtol=0, atol=0)
    is_padded = any([1504, 1504] in sizes for name, sizes in calls if name.endswith("mm"))
    assert is_padded == (front_end.__name__ != "symbolic")
