"""Compares compiled functions with eager. Each returns a dict, so that a failure names its entry."""

import torch
from torch.utils import _pytree as pytree

import cupola

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def noise(device, *shape, dtype=torch.float32):
    return torch.randn(shape, dtype=torch.float64).to(device, dtype)


def whole(device, low, high, *shape, dtype=torch.int64):
    return torch.randint(low, high, shape).to(device, dtype)


def assert_same(actual, expected, exact=False):
    for (path, want), got in zip(pytree.tree_leaves_with_path(expected), pytree.tree_leaves(actual), strict=True):
        tolerance = 0 if exact else TOLERANCES.get(want.dtype, 0)
        if want.dtype.itemsize == 1 and want.is_floating_point():
            got, want = got.float(), want.float()
        torch.testing.assert_close(
            got, want, rtol=tolerance, atol=tolerance, equal_nan=True, msg=f"{pytree.keystr(path)}: {{}}".format
        )


def check(fn, *args, exact=False, dynamic=False, library=(), also=()):
    """`fn` gives eager's results, for `args` and each tuple in `also`, and calls only the ops in `library`."""
    compiled = torch.compile(fn, backend="cupola", fullgraph=True, dynamic=dynamic)
    for call in (args, *also):
        assert_same(compiled(*call), fn(*call), exact)
    assert set(cupola.explain(fn, args, dynamic=dynamic).library_calls) == set(library)


def check_gradients(functions, *args, dynamic=False, library=()):
    """Each of `functions` gets its own copy of the floats in `args`, and gives eager's results and gradients.

    Eager runs 16-bit inputs in fp32, since its own gradients for them are less exact than the tolerance. It also gets
    them contiguous: on CUDA its channels-last gradient of a padded avg_pool2d is wrong.
    """

    def fn(copies):
        return {name: function(*copies[name]) for name, function in functions.items()}

    def leaves(widen):
        def leaf(x):
            if not x.is_floating_point():
                return x
            return (
                (x.to(torch.promote_types(x.dtype, torch.float32)).contiguous() if widen else x)
                .clone()
                .requires_grad_()
            )

        return {name: [leaf(x) for x in args] for name in functions}

    def run(function, copies):
        results = function(copies)
        torch.manual_seed(1)
        tangents = [whole(y.device, -4, 5, *y.shape, dtype=y.dtype) / 4 for y in results.values()]
        torch.autograd.backward(list(results.values()), tangents)
        return results, {name: [x.grad for x in copy if x.grad is not None] for name, copy in copies.items()}

    actual = run(torch.compile(fn, backend="cupola", fullgraph=True, dynamic=dynamic), leaves(widen=False))
    expected = run(fn, leaves(widen=True))
    assert_same(actual, pytree.tree_map(lambda x: x.to(args[0].dtype), expected))
    report = cupola.explain(fn, (leaves(widen=False),), dynamic=dynamic, backward=True)
    assert set(report.library_calls) == set(library)
