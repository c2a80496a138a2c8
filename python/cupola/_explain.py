"""Shows what Cupola makes of a function."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch._dynamo import pgo
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch.fx import GraphModule

from cupola import _C
from cupola._backend import parse_options, run_aot_autograd
from cupola._trace import translate


@dataclass(frozen=True)
class Kernel:
    name: str
    kind: str  # Its schedule: pointwise, tiled, persistent, looped, split, column, scan or matmul.
    source: str = field(repr=False)
    operators: tuple[str, ...]
    bytes: int  # Read and written.


@dataclass(frozen=True)
class Refusal:
    """Why two pieces of work that touch the same data stay in separate kernels."""

    first: str
    second: str
    reason: str

    def __str__(self) -> str:
        return f"{self.first} and {self.second}: {self.reason}"


@dataclass(repr=False)
class Report:
    """The kernels and the library calls are each in the order they run, with an entry for every launch."""

    kernels: list[Kernel] = field(default_factory=list)
    library_calls: list[str] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)

    def __repr__(self) -> str:
        kernels = Counter((k.name, k.kind, f"{k.bytes:,}") for k in self.kernels)
        calls = Counter((name,) for name in self.library_calls)
        refusals = Counter((r.first, r.second, r.reason) for r in self.refusals)
        parts = [
            f"kernels: {len(self.kernels)}, library calls: {len(self.library_calls)}",
            _table(("kernel", "kind", "bytes"), kernels),
            _table(("library call",), calls),
            _table(("not fused", "with", "because"), refusals),
        ]
        return "\n\n".join(part for part in parts if part)


def explain(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    dynamic: bool | None = None,
    backward: bool = False,
    target: str | None = None,
) -> Report:
    """Reports the kernels and library calls that torch.compile(fn, backend="cupola") would run for these arguments.

    `fn` is called once, in eager mode, and no kernel is compiled. `backward` adds the backward graphs.
    `target`, such as "sm_90", gives that GPU's kernels for tensors on the CPU.
    """
    if isinstance(args, torch.Tensor):
        raise TypeError("cupola.explain: args must be a tuple of arguments; write (x,) for one tensor")
    settings = parse_options(options or {})
    forwards: list[GraphModule] = []
    backwards: list[GraphModule] = []
    frames: set[CodeType] = set()

    def record_in(modules: list[GraphModule]) -> Callable[..., Any]:
        def record(module: GraphModule, _inputs: Sequence[Any]) -> Any:
            modules.append(module)
            return make_boxed_func(module)

        return record

    def backend(graph: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        frames.add(InstructionTranslator.current_tx().output.root_tx.f_code)
        return run_aot_autograd(graph, example_inputs, record_in(forwards), record_in(backwards))

    with _apart_from_other_compiles(frames):
        torch.compile(fn, backend=backend, dynamic=dynamic)(*args, **(kwargs or {}))
    if backward and not backwards:
        raise ValueError("cupola.explain: backward=True, but no result requires a gradient")

    report = Report()
    for module in forwards + (backwards[::-1] if backward else []):
        for graph in translate(module, settings).walk():
            _add(report, _C.explain(graph.saved, target or ""))
    return report


@contextlib.contextmanager
def _apart_from_other_compiles(frames: set[CodeType]) -> Iterator[None]:
    """Dynamo remembers each function's sizes and counts its compiles. Neither should change by explaining it."""
    sizes_seen = pgo.get_code_state()
    before = dict(sizes_seen)
    sizes_seen.clear()
    try:
        yield
    finally:
        sizes_seen.clear()
        sizes_seen.update(before)
        for code in frames:
            torch._dynamo.eval_frame.remove_from_cache(code)


def _add(report: Report, found: _C.Explanation) -> None:
    report.kernels += [Kernel(k.name, k.kind, k.source, tuple(k.operators), k.bytes) for k in found.kernels]
    report.library_calls += [name.partition("#")[0] for name in found.library_calls]
    report.refusals += [Refusal(r.first, r.second, r.reason) for r in found.refusals]


def _table(heading: tuple[str, ...], counts: Mapping[Any, int]) -> str:
    if not counts:
        return ""
    rows = [("count", *heading), *((str(count), *cells) for cells, count in counts.items())]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligners = [str.rjust if title in ("count", "bytes") else str.ljust for title in rows[0]]
    lines = ("  ".join(align(c, w) for align, c, w in zip(aligners, row, widths, strict=True)) for row in rows)
    return "\n".join(line.rstrip() for line in lines)
