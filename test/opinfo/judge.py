"""Runs one sample through Cupola and eager, forward and backward, and says how it went."""

import contextlib
import warnings
from unittest import mock

import torch
from torch.utils import _pytree as pytree

import cupola
from cupola import _C
from cupola._compile import backend as _backend
from opinfo.samples import copy_of, draw

# Relative and absolute.
TOLERANCES = {
    torch.float64: 1e-7,
    torch.float32: 2e-5,
    torch.complex64: 2e-5,
    torch.bfloat16: 1.6e-2,
    torch.float16: 2e-3,
}
DATA_DEPENDENT_SIZES = {"capture_scalar_outputs": True, "capture_dynamic_output_shape_ops": True}


def observe(call, function, *, seed=0, widen=False):
    """The results, the inputs as the call left them, and the gradients."""
    target, *arguments = copy_of(call, widen)
    torch.manual_seed(seed)
    results = function(target, *arguments)
    state = [
        *pytree.tree_leaves(arguments),
        *(target.state_dict(keep_vars=True).values() if target is not None else ()),
    ]
    state = [x for x in state if isinstance(x, torch.Tensor)]
    leaves = [x for x in state if x.requires_grad and x.is_leaf]
    roots = [x for x in pytree.tree_leaves(call.differentiable(results)) if getattr(x, "requires_grad", False)]
    gradients = (
        torch.autograd.grad(roots, leaves, list(map(tangent, roots)), allow_unused=True) if roots and leaves else ()
    )
    gradients = [torch.zeros_like(x) if found is None else found for found, x in zip(gradients, leaves, strict=False)]
    return {"result": pytree.tree_leaves(results), "input": state, "gradient": gradients}


def tangent(root):
    """Exact in every dtype."""
    eighths = torch.randint(-8, 9, root.shape, generator=torch.Generator().manual_seed(0))
    return (eighths / 8).to(root.device, root.dtype)


def dense(tensor):
    tensor = tensor.detach().resolve_conj().resolve_neg()
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def is_close(got, want):
    tolerance = TOLERANCES.get(want.dtype, 0)
    return torch.isclose(got, want, tolerance, tolerance, equal_nan=True) if tolerance else got == want


def is_as_exact(got, want, exact):
    """Whether the values that differ from eager's are no further from float64's than twice eager's furthest."""
    errors = [(x.to(exact.dtype) - exact).abs() for x in (got, want)]
    allowed = 2 * errors[1].nan_to_num(0, 0, 0).max()
    return bool((is_close(got, want) | is_close(got, exact.to(want.dtype)) | (errors[0] <= allowed)).all())


def difference(found, wanted, *, values, exact):
    """How `found` departs from `wanted`, or None. `exact()` gives the float64 observation, or None."""
    for kind, expected in wanted.items():
        if len(found[kind]) != len(expected):
            return f"{len(found[kind])} {kind}s, not {len(expected)}"
        for i, (got, want) in enumerate(zip(found[kind], expected, strict=True)):
            if not isinstance(want, torch.Tensor):
                if repr(got) != repr(want):
                    return f"{kind} {i} is {got!r}, not {want!r}"
                continue
            types = [(x.dtype, x.shape, x.device, x.layout) for x in (got, want)]
            if types[0] != types[1]:
                return f"{kind} {i} is {types[0]}, not {types[1]}"
            got, want = dense(got), dense(want)
            close = is_close(got, want) if values else torch.tensor(True)
            if close.all() or (
                want.dtype in TOLERANCES and exact() and is_as_exact(got, want, dense(exact()[kind][i]))
            ):
                continue
            first = tuple((~close).nonzero()[0].tolist())
            return f"{kind} {i} differs in {int((~close).sum())} of {want.numel()}: {got[first]}, not {want[first]}"
    return None


@contextlib.contextmanager
def watching_graphs():
    """Gives a list that gets the library calls of each graph that reaches Cupola."""
    graphs = []
    translate = _backend.translate

    def watched(*args, **kwargs):
        compiled = translate(*args, **kwargs)
        steps = [step for graph in compiled.walk() for step in _C.explain(graph.saved, "").steps]
        graphs.append([step.name for step in steps if step.kernel is None])
        return compiled

    with mock.patch.object(_backend, "translate", watched):
        yield graphs


@contextlib.contextmanager
def quietly():
    with (
        warnings.catch_warnings(),
        torch._dynamo.config.patch(DATA_DEPENDENT_SIZES),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        warnings.simplefilter("ignore")
        yield


def judge(name, device="cpu", backend=cupola.backend):
    """A dict whose "status" is passed, failed, aot_eager_fails, eager_fails or not_reached."""
    with quietly():
        try:
            call = draw(name, device)
            wanted = observe(call, call.function)
        except Exception as error:
            return {"status": "eager_fails", "why": summary(error)}
        return compare(name, call, wanted, backend)


def compare(name, call, wanted, backend):
    # Cupola's random numbers are not eager's, and an empty tensor holds anything.
    is_random = difference(observe(call, call.function, seed=1), wanted, values=True, exact=lambda: None)
    values = not is_random and "empty" not in name
    widened = []

    def exact():
        if not widened:
            widened.append(None)
            with contextlib.suppress(Exception):
                widened[0] = observe(call, call.function, widen=True)
        return widened[0]

    def departure(compiler):
        torch.compiler.reset()
        try:
            found = observe(call, torch.compile(call.function, backend=compiler))
        except Exception as error:
            return summary(error)
        return difference(found, wanted, values=values, exact=exact)

    with watching_graphs() as graphs:
        why = departure(backend)
    if why:
        return {"status": "aot_eager_fails" if departure("aot_eager") else "failed", "why": why}
    return {"status": "passed", "library": sorted(set().union(*graphs))} if graphs else {"status": "not_reached"}


def summary(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
