"""Every elementwise OpInfo entry at zeros, infinities, NaN and the ends of each dtype, which its samples avoid."""

import re
import warnings

import pytest
import torch
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo

from opinfo.judge import is_close
from opinfo.samples import entries, scattered
from python.helpers import compiled

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int8, torch.uint8, torch.int64]
# These raise, or end the process, for some integers.
PARTIAL = {"div", "floor_divide", "fmod", "remainder", "__rmod__", "pow", "__rpow__", "gcd", "lcm"}
OPS_IN_A_GRAPH = 16


def special_values(dtype, device):
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        values = [0, 1, 2, 7, 8, 63, 64, limits.max, limits.max - 1, limits.min, limits.min + 1, limits.min // 2]
        return torch.tensor(values + ([-1, -3] if dtype.is_signed else []), dtype=dtype, device=device)
    limits = torch.finfo(dtype)
    sizes = torch.tensor([0, limits.tiny, 1e-3, 0.5, 1, 2.5, 3, 30, 100, 1e4, limits.max, torch.inf], dtype=dtype)
    return torch.cat([sizes, -sizes, sizes.new_tensor([torch.nan])]).to(device)


def widened(values):
    return values.double() if values.is_floating_point() else values


def programs(values):
    """Each takes every pair of values, as x and y."""
    for name, entry in entries().items():
        if not entry_applies(entry, values):
            continue
        op = entry.get_op()
        if isinstance(entry, BinaryUfuncInfo):
            yield name, op
        else:
            kwargs = entry.sample_kwargs(values.device.type, values.dtype, values)[0]
            yield name, lambda x, y, op=op, kwargs=kwargs: op(x, **kwargs)


def entry_applies(entry, values):
    if not isinstance(entry, UnaryUfuncInfo | BinaryUfuncInfo) or re.search("polynomial|jiterator|rrelu", entry.name):
        return False
    return entry.supports_dtype(values.dtype, values.device.type) and (
        values.is_floating_point() or entry.name not in PARTIAL
    )


def observe(function, values, count, copy=torch.clone):
    # Ones come last, so that no other pair is left to the scalar end of a vector loop.
    pairs = torch.cat([torch.cartesian_prod(values, values), values.new_ones(64, 2)]).T
    operands = [[copy(x.contiguous()).requires_grad_(x.is_floating_point()) for x in pairs] for _ in range(count)]
    results = function(operands)
    roots = [result for result in results if result.requires_grad]
    torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])
    return [
        {"result": result.detach(), **{f"d{name}": x.grad for name, x in zip("xy", pair, strict=True)}}
        for result, pair in zip(results, operands, strict=True)
    ], pairs


def runs_in_eager(program, values):
    try:
        return not observe(lambda operands: [program(*operands[0])], values, 1)[0][0]["result"].is_complex()
    except (RuntimeError, TypeError, AttributeError):
        return False


def departures(chosen, values):
    def function(operands):
        return [program(*pair) for (_, program), pair in zip(chosen, operands, strict=True)]

    torch.compiler.reset()
    wanted, pairs = observe(function, values, len(chosen))
    found, _ = observe(compiled(function, fullgraph=False), values, len(chosen))
    exact, _ = observe(function, widened(values), len(chosen))
    one_by_one, _ = observe(function, values, len(chosen), scattered)
    for (name, _), ours, eagers, doubles, singles in zip(chosen, found, wanted, exact, one_by_one, strict=True):
        for kind, want in eagers.items():
            if want is None:
                continue
            got = ours[kind]
            # Eager's own intermediate results overflow in places, and its vector and scalar loops differ at NaN.
            wrong = ~(is_close(got, want) | is_close(got, doubles[kind].to(want.dtype)) | is_close(got, singles[kind]))
            if wrong.any():
                first = int(wrong.nonzero()[0])
                where = f"{name}{pairs[:, first].tolist()} {kind}"
                yield f"{where}: {got[first]}, not {want[first]} ({int(wrong.sum())} in all)"


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_special_values(dtype, device):
    warnings.simplefilter("ignore")
    values = special_values(dtype, device)
    usable = [
        (name, program)
        for name, program in programs(values)
        if all(runs_in_eager(program, x) for x in (values, widened(values)))
    ]
    assert len(usable) > 100
    shares = [usable[first : first + OPS_IN_A_GRAPH] for first in range(0, len(usable), OPS_IN_A_GRAPH)]
    found = [line for share in shares for line in departures(share, values)]
    assert not found, "\n".join(found)
