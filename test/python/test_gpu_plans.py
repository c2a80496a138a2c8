"""What shares a launch on a GPU. The plans need none to be made."""

import pytest
import torch
import torch.nn.functional as F

import cupola


def kinds(fn, *args, **settings):
    return [kernel.kind for kernel in cupola.explain(fn, args, target="sm_90", **settings).kernels]


@pytest.mark.parametrize(("rows", "width", "is_one_pass"), [(4096, 512, True), (64, 512, False), (4096, 16, False)])
def test_a_norms_gradients_take_one_pass_if_its_rows_fill_the_gpu(rows, width, is_one_pass):
    operands = (torch.randn(shape, requires_grad=True) for shape in [(rows, width), width, width])
    found = kinds(lambda x, w, b: F.layer_norm(x, (width,), w, b), *operands, backward=True)
    assert found == ["persistent", "persistent"] if is_one_pass else "column" in found


def test_updates_of_many_tensors_share_a_launch():
    def step(weights, gradients):
        torch._foreach_add_(weights, gradients, alpha=-0.1)

    weights, gradients = ([torch.randn(40_000 + size) for size in range(9)] for _ in range(2))
    assert kinds(step, weights, gradients) == ["multi-tensor"]


def test_kernels_that_feed_each_other_are_not_batched():
    def chain(x, w):
        for _ in range(6):
            x = (x @ w).relu()
        return x

    assert kinds(chain, torch.randn(8, 8), torch.randn(8, 8)) == ["pointwise"] * 6


def test_large_temporaries_are_not_kept_alive_for_a_batch():
    def branches(x, weights):
        return [(x @ w).relu() @ w.t() for w in weights]

    assert "multi-tensor" not in kinds(branches, torch.randn(512, 8), [torch.randn(8, 64 + k) for k in range(6)])
