"""Finds the first kernel of a graph that departs, by running the graph's operators one by one beside what it stored.

Each operator runs in its own dtypes and in float64. Where a kernel has stored its result and that is close enough, both
runs go on from the stored one, so each kernel is judged on the inputs that it really had. A stored value that is not
close is only a doubt: lowering gives an operator's inner values the same origin as its result. It counts once an output
of the graph that rests on it departs too.
"""

import copy
import operator
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Interpreter, Node
from torch.fx.node import map_arg

from cupola import _C
from cupola._compile.draws import is_random
from cupola._compiled import CompiledGraph
from cupola._inspect.distance import Distance, distance, slack_for
from cupola._inspect.eager_runs import cuda_devices_in_use, wide_dtype
from cupola._torch_compat import OpOverload, memory_of, pytree, schema_of, without_autocast

UNINITIALIZED = ("aten::empty", "aten::new_empty")


@dataclass(frozen=True, order=True)
class Doubt:
    step: int  # The kernel's number in the plan.
    node: Node  # Whose value it is.

    @property
    def call(self) -> Any:
        return self.node.args[0] if self.node.target is operator.getitem else self.node


@dataclass(frozen=True)
class Departure:
    doubt: Doubt
    distance: Distance


@dataclass(frozen=True)
class Past:
    """What lies between a value and the stored values that it was computed from."""

    doubt: Doubt | None = None  # The earliest.
    last_work: Doubt | None = None  # The latest kernel that had a part in it.
    slack: float = 0.0
    unpredictable: bool = False


def run_and_judge(graph: CompiledGraph, inputs: list[Any]) -> tuple[list[Any], Departure | None]:
    """Gives the graph's outputs too."""
    copies = [x.detach() if isinstance(x, torch.Tensor) else x for x in inputs]
    copies = copy.deepcopy(copies, _shared(copies, graph))
    outputs, launches = _C.run_recorded(graph.program(), inputs)
    with torch.no_grad(), without_autocast(), torch.random.fork_rng(devices=cuda_devices_in_use()):
        judge = Judge(graph, launches, inputs, outputs)
        judge.run(*copies, enable_io_processing=False)
    return outputs, min(judge.departures, key=lambda departure: departure.doubt, default=None)


class Judge(Interpreter):
    def __init__(self, graph: CompiledGraph, launches: list[Any], inputs: list[Any], outputs: list[Any]) -> None:
        assert graph.traced
        super().__init__(graph.traced.module)
        self.departures: list[Departure] = []
        # A subgraph's captures come last, and have no placeholders.
        self._inputs = dict(zip(self.graph.find_nodes(op="placeholder"), inputs, strict=False))
        self._callers_memory = {memory_of(x) for x in _tensors(inputs)}
        self._outputs = outputs
        self._stored: dict[Node, list[tuple[int, torch.Tensor]]] = defaultdict(list)
        self._computed_in: dict[Node, int] = {}
        for step, origins, stored in launches:
            for node in graph.nodes_at(origins):
                self._computed_in.setdefault(node, step)
            for origin, tensor in stored:
                for node in graph.nodes_at([origin]):
                    self._stored[node].append((step, tensor))
                    self._computed_in.setdefault(node, step)
        # Where these lack a value, it is exactly the one in `env`.
        self._wide: dict[Node, Any] = {}
        self._pasts: dict[Node, Past] = defaultdict(Past)
        self._distances: dict[Doubt, Distance] = {}

    def run_node(self, n: Node) -> Any:
        value = super().run_node(n)
        if n.op == "output":
            for node, actual in zip(pytree.tree_leaves(n.args[0]), self._outputs, strict=True):
                self._judge(node, actual)
        elif n.target is torch.ops.aten.copy_.default and n.args[0] in self._inputs:
            self._judge_update(n)
        elif n.op == "call_function":
            self._follow(n, value)
        for dead in self.user_to_last_uses.get(n, ()):
            self._wide.pop(dead, None)
        return value

    def _follow(self, node: Node, value: Any) -> None:
        pasts = [self._pasts[operand] for operand in node.all_input_nodes]
        own = Doubt(self._computed_in[node], node) if node in self._computed_in else None
        is_inexact = own is not None or any(operand in self._wide for operand in node.all_input_nodes)
        dtypes = [x.dtype for x in _tensors((value, self.fetch_args_kwargs_from_env(node)))] if is_inexact else []
        self._pasts[node] = Past(
            doubt=min(filter(None, (past.doubt for past in pasts)), default=None),
            last_work=own or max(filter(None, (past.last_work for past in pasts)), default=None),
            slack=max([slack_for(dtypes), *(past.slack for past in pasts)]),
            unpredictable=_is_unpredictable(node, self.module) or any(past.unpredictable for past in pasts),
        )
        if isinstance(node.target, OpOverload) and schema_of(node.target).is_mutable:
            self._spread_write(node)
        elif is_inexact:
            self._wide[node] = self._in_float64(node, value)
        if node in self._stored:
            self._meet_stored(node, value)

    def _in_float64(self, node: Node, narrow: Any) -> Any:
        def widen(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return value.to(wide_dtype(value.dtype))
            return wide_dtype(value) if isinstance(value, torch.dtype) else value

        op: Any = node.target
        is_pure = op is operator.getitem or (isinstance(op, OpOverload) and op.namespace in ("aten", "prims"))
        if not is_pure or op is torch.ops.aten.view.dtype:
            return narrow
        operands = map_arg((node.args, node.kwargs), lambda operand: self._wide.get(operand, self.env[operand]))
        args, kwargs = pytree.tree_map(widen, operands)
        try:
            return op(*args, **kwargs)
        except RuntimeError:
            return narrow  # Such as fused attention, which has no kernel for float64.

    def _spread_write(self, call: Node) -> None:
        """The call ran only on the narrow values, and all that shares their memory now rests on its operands."""
        written = {x.untyped_storage().data_ptr() for x in _tensors(self.fetch_args_kwargs_from_env(call))}
        for node, value in self.env.items():
            if any(x.untyped_storage().data_ptr() in written for x in _tensors(value)):
                self._wide.pop(node, None)
                self._pasts[node] = self._pasts[call]

    def _meet_stored(self, node: Node, value: Any) -> None:
        stored, wide = self._stored.pop(node), self._wide.get(node, value)
        if isinstance(value, torch.Tensor):
            if self._adopt(node, stored, value, wide):
                self._wide.pop(node, None)
                del self._pasts[node]
            return
        for user in node.users:
            if user.target is operator.getitem:
                # Each result is met by itself, since some are never stored.
                self._stored[user] = stored

    def _adopt(self, node: Node, stored: list[tuple[int, torch.Tensor]], result: torch.Tensor, wide: Any) -> bool:
        """Puts the stored value in the result's place, unless it raises a doubt or none has that type."""
        past = self._pasts[node]
        # The latest is preferred: a result comes after the operator's inner values.
        fitting = [(step, x.view(result.shape)) for step, x in reversed(stored) if _fits(x, result)]
        if not fitting:
            return False
        best = 0
        if not past.unpredictable:
            found = [distance(node.name, x, result, wide, past.slack) for _, x in fitting]
            best = min(range(len(found)), key=lambda i: found[i].compiled)
            if found[best].departs:
                doubt = Doubt(fitting[best][0], node)
                self._distances[doubt] = found[best]
                self._pasts[node] = Past(min(doubt, past.doubt or doubt), doubt, past.slack)
                return False
        if memory_of(result) not in self._callers_memory:
            result.copy_(fitting[best][1])
        return True

    def _judge_update(self, update: Node) -> None:
        target, source = update.args[:2]
        assert isinstance(target, Node)
        assert isinstance(source, Node)
        if self.env[source].dtype == self.env[target].dtype and self.env[source].shape == self.env[target].shape:
            self._judge(source, self._inputs[target])
        self._pasts[update] = self._pasts[source]
        if source in self._wide:
            self._wide[update] = self._wide[source]

    def _judge(self, node: Any, actual: Any) -> None:
        if not isinstance(node, Node) or not isinstance(actual, torch.Tensor):
            return
        past = self._pasts[node]
        doubt = past.doubt or past.last_work
        if doubt is None or past.unpredictable:
            return
        found = distance(node.name, actual, self.env[node], self._wide.get(node), past.slack)
        if found.departs:
            self.departures.append(Departure(doubt, self._distances.get(doubt, found)))


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor) and x.layout == torch.strided]


def _shared(inputs: list[Any], graph: CompiledGraph) -> dict[int, Any]:
    """Tells deepcopy to copy only the tensors whose memory the graph writes to."""
    targets = _tensors([inputs[position] for position in graph.program().written_inputs()])
    written = {memory_of(x) for x in targets}
    copied = {id(x) for x in _tensors(inputs) if memory_of(x) in written}
    return {id(x): x for x in inputs if id(x) not in copied}


def _fits(stored: torch.Tensor, result: torch.Tensor) -> bool:
    """A stored reduction keeps its reduced axes."""
    return stored.dtype == result.dtype and stored.squeeze().shape == result.squeeze().shape


def _is_unpredictable(node: Node, module: torch.nn.Module) -> bool:
    op = node.target
    if not isinstance(op, OpOverload):
        bodies = [module.get_submodule(str(n.target)) for n in node.all_input_nodes if _is_subgraph(n, module)]
        inner = ((n, body) for body in bodies for n in body.graph.nodes)  # type: ignore[union-attr]
        return any(_is_unpredictable(n, body) for n, body in inner)
    return is_random(node) or str(op.name()).startswith(UNINITIALIZED)


def _is_subgraph(node: Node, module: torch.nn.Module) -> bool:
    return node.op == "get_attr" and isinstance(getattr(module, str(node.target), None), torch.fx.GraphModule)
