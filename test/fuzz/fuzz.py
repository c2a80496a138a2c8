"""Compares random programs with eager, and shrinks each failure to a few lines.

python test/fuzz/fuzz.py FIRST_SEED COUNT [--device cuda] [--backend host_cuda:backend]
"""

import argparse
import pkgutil
import sys

import torch
from programs import generate


def layout_of(tensor):
    return (
        tensor.dtype,
        tensor.shape,
        [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1],
    )


def outcome(function, make):
    """The results, then the arguments as the call left them."""
    arguments = make()
    return [*function(*arguments), *arguments]


def difference(program, device, backend):
    """How the backend departs from eager, or None. Raises if eager rejects the program."""
    function, make = program.load(device)
    wanted = outcome(function, make)
    torch._dynamo.reset()
    try:
        found = outcome(torch.compile(function, backend=backend, fullgraph=True, dynamic=program.dynamic), make)
    except Exception as error:
        return f"{type(error).__name__}: {str(error)[:600]}"
    for i, (got, want) in enumerate(zip(found, wanted, strict=True)):
        if layout_of(got) != layout_of(want):
            return f"tensor {i} is {layout_of(got)}, not {layout_of(want)}"
        if not torch.equal(got, want):
            return f"tensor {i} differs in {int((got != want).sum())} of {want.numel()} values"
    owners = [
        [[t.untyped_storage().data_ptr() for t in side].index(t.untyped_storage().data_ptr()) for t in side]
        for side in (found, wanted)
    ]
    return None if owners[0] == owners[1] else f"the tensors share memory as {owners[0]}, not {owners[1]}"


def fault(program, device, backend):
    """The difference, unless tracing alone has one too."""
    try:
        found = difference(program, device, backend)
    except (NameError, RuntimeError, IndexError, ValueError):
        return None
    return found if found and not difference(program, device, "aot_eager") else None


def check(seed, device="cpu", backend="cupola"):
    """None if the seed's program is right, else a report with the shortest program found that is wrong."""
    program = generate(seed)
    if not fault(program, device, backend):
        return None
    while smaller := next((each for each in program.simpler() if fault(each, device, backend)), None):
        program = smaller
    return f"seed {seed}: {fault(program, device, backend)}\n{program}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--backend", type=pkgutil.resolve_name, default="cupola:backend")
    options = parser.parse_args()
    failures = 0
    for seed in range(options.first, options.first + options.count):
        if report := check(seed, options.device, options.backend):
            failures += 1
            print(report, flush=True)
    print(f"{options.count - failures}/{options.count} programs agree with eager")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
