"""Compiles a function once, for explain() or check(), apart from the program's own uses of torch.compile."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch.fx import GraphModule

from cupola._compile.arguments import updates_of
from cupola._compile.backend import run_aot_autograd, without_donation
from cupola._compile.dynamo_graph import nesting_of
from cupola._compile.partition import prepare_forward
from cupola._compile.reproducer import reproducible
from cupola._compile.trace import translate
from cupola._compiled import CompiledGraph
from cupola._inspect.findings import GraphBreak, Recompile
from cupola._inspect.race import Race
from cupola._inspect.sources import innermost_line
from cupola._options import parse_options
from cupola._torch_compat import dynamo
from cupola._torch_compat.aot_autograd import make_boxed_func

# Runs a graph on its inputs, in place of its plain run.
Runner = Callable[[CompiledGraph, list[Any]], list[Any]]


@dataclass
class Trial:
    """With no `runner` the graphs run in eager mode. AOTAutograd's cache is left out, since it keeps no FX graphs."""

    options: Mapping[str, Any] | None
    dynamic: bool | None
    runner: Runner | None = None
    race: Race | None = None
    # Numbered from 1. A backward graph has the number of its forward graph.
    forwards: dict[int, CompiledGraph] = field(default_factory=dict)
    backwards: dict[int, CompiledGraph] = field(default_factory=dict)
    graph_breaks: list[GraphBreak] = field(default_factory=list)
    recompiles: list[Recompile] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._settings = parse_options(self.options or {})
        self._frames: set[CodeType] = set()

    def call(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Any:
        return self.call_each(fn, [(args, kwargs or {})])[0]

    def call_each(self, fn: Callable[..., Any], calls: Sequence[tuple[Sequence[Any], Mapping[str, Any]]]) -> list[Any]:
        with (
            self._leaving_no_trace(),
            dynamo.reporting_graph_breaks(self._note_graph_breaks),
            dynamo.reporting_recompiles(self._note_recompile),
        ):
            compiled = torch.compile(dynamo.keeping_disabled(fn), backend=self._backend, dynamic=self.dynamic)
            return [compiled(*args, **kwargs) for args, kwargs in calls]

    def named_graphs(self, *, backward: bool) -> Iterator[tuple[str, CompiledGraph]]:
        """In the order that they run."""
        numbered = [("forward", n, graph) for n, graph in self.forwards.items()]
        if backward:
            numbered += [("backward", n, graph) for n, graph in reversed(self.backwards.items())]
        for direction, number, whole in numbered:
            name = f"{direction} {number}" if len(self.forwards) > 1 else direction
            for part, graph in enumerate(whole.walk()):
                yield f"{name}, subgraph {part}" if part else name, graph

    def _backend(self, graph: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        self._note_frame()
        number = len(self.forwards) + 1
        nesting = nesting_of(graph)
        backward = functools.partial(self._compile, self.backwards, number, seeds_each_call=False)

        def forward_with_updates(module: GraphModule, inputs: Sequence[Any]) -> Any:
            prepare_forward(module, nesting)
            updates = updates_of(module.graph, example_inputs, addressed=())
            compiled = self._compile(self.forwards, number, module, inputs, seeds_each_call=nesting.has_regions)
            self.forwards[number].updates = updates
            return compiled

        eager = copy.deepcopy(graph) if self.race else graph  # The backend rewrites its graph.
        with reproducible(graph, example_inputs, self._settings):
            compiled = run_aot_autograd(
                graph, example_inputs, self._settings, forward_with_updates, without_donation(backward)
            )
        if self.race is None:
            return compiled
        directions = (self.forwards, self.backwards) if self.race.backward else (self.forwards,)
        return self.race.enter(compiled, eager.forward, [each[number] for each in directions if number in each])

    def _compile(
        self,
        into: dict[int, CompiledGraph],
        number: int,
        module: GraphModule,
        _inputs: Sequence[Any],
        *,
        seeds_each_call: bool,
    ) -> Any:
        compiled = translate(module, self._settings, keep_nodes=True, seeds_each_call=seeds_each_call)
        into[number] = compiled
        if self.runner is None:
            module.recompile()
            return make_boxed_func(module)
        for graph in compiled.walk():
            graph.run_through(functools.partial(self.runner, graph))
        return compiled

    def _note_frame(self) -> None:
        self._frames.add(dynamo.code_being_traced())

    @contextlib.contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        """Dynamo remembers each function's sizes and counts its compiles. Neither should change by a trial."""
        try:
            with dynamo.forgetting_sizes():
                yield
        finally:
            for code in self._frames:
                dynamo.remove_from_cache(code)

    def _note_graph_breaks(self, causes: list[Exception]) -> None:
        self._note_frame()
        for found in map(_graph_break, causes):
            if found not in self.graph_breaks:
                self.graph_breaks.append(found)

    def _note_recompile(self, code: CodeType, guard: str, is_past_limit: bool) -> None:
        """Graphs that the program itself has compiled for that function are no concern of the trial's."""
        line = innermost_line([(code.co_filename, code.co_firstlineno)])
        if code in self._frames and line:
            ending = ". That is past Dynamo's recompile_limit, so the call runs in eager mode" if is_past_limit else ""
            self.recompiles.append(Recompile(guard + ending, line))


def positional(args: Sequence[Any], function: str, parameter: str = "args") -> Sequence[Any]:
    if not isinstance(args, Sequence) or isinstance(args, str):
        what = parameter if parameter == "args" else f"each call in {parameter}"
        raise TypeError(
            f"cupola.{function}: {what} must be a tuple of arguments, not a {type(args).__name__}; write (x,) for one"
        )
    return args


def _graph_break(cause: Exception) -> GraphBreak:
    line = innermost_line((frame.filename, frame.lineno or 0) for frame in dynamo.stack_of(cause))
    return GraphBreak(str(cause).strip().partition("\n")[0], line, str(cause).strip())
