"""Reads and edits Dynamo's graphs, whose nodes are Python's calls as the user wrote them."""

import contextlib
import functools
import operator
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, GraphModule, Node, Proxy
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.fx.node import map_arg
from torch.fx.proxy import GraphAppendingTracer

from cupola._torch_compat import FakeTensorMode, data_of, log_usage, memory_of, was_updated
from cupola._torch_compat.symbolic import PythonReferenceAnalysis, sympy_interp

FUNCTIONAL = {"torch.nn.functional", "torch._C._nn"}
MODULES = {"torch", "torch.functional", "_operator", *FUNCTIONAL}
# Newer versions of Dynamo record `x.T` and its kin as these, and older ones as `getattr`.
TRANSPOSES = torch.ops.aten.numpy_T, torch.ops.aten.mT, torch.ops.aten.matrix_H, torch.ops.aten.mH
RESHAPING = (
    "t_",
    "transpose_",
    "swapaxes_",
    "swapdims_",
    "squeeze_",
    "unsqueeze_",
    "resize_",
    "resize_as_",
    "as_strided_",
)
# Their names and modules would suggest otherwise.
ONLY_READ = operator.or_, operator.and_, operator.not_, getattr, log_usage, *TRANSPOSES


def name_of(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def step_of(node: Any) -> str | None:
    if not isinstance(node, Node) or not node.args or not isinstance(example(node.args[0]), torch.Tensor):
        return None
    is_step = node.op == "call_method" or getattr(node.target, "__module__", None) == "torch"
    return name_of(node) if is_step or node.target is operator.getitem else None


def graphs_in(module: GraphModule) -> list[GraphModule]:
    """It and its subgraphs."""
    return [part for part in module.modules() if isinstance(part, GraphModule)]


@dataclass(frozen=True)
class Nesting:
    """What a function holds that newer versions of torch keep with gradients, but may dissolve without them."""

    has_checkpoints: bool
    has_regions: bool


def nesting_of(module: GraphModule) -> Nesting:
    targets = (node.target for part in graphs_in(module) for node in part.graph.nodes)
    return Nesting(
        has_checkpoints=any(target is torch.ops.higher_order.tag_activation_checkpoint for target in targets),
        # The body of a region that Dynamo has inlined stays among the children.
        has_regions=any(name.rpartition(".")[2].startswith("subgraph_") for name, _ in module.named_modules()),
    )


def differentiates_itself(module: GraphModule) -> bool:
    """Whether it may take forward or second derivatives, which no fused attention has."""
    names = {"grad", "backward", "_make_dual", "make_dual", "_enter_dual_level", "_grad_increment_nesting"}
    calls = (node for part in graphs_in(module) for node in part.graph.nodes if node.op.startswith("call"))
    return any(name_of(node) in names for node in calls)


def under_autocast(module: GraphModule, device_type: str, is_enabled: bool) -> Iterator[Node]:
    """The nodes of the graph and of its subgraphs that run under autocast, given whether the graph starts so."""
    nesting = [is_enabled]
    for node in module.graph.nodes:
        if name_of(node) == "_enter_autocast":
            nesting.append(bool(node.args[2]) if node.args[0] == device_type else nesting[-1])
        elif name_of(node) == "_exit_autocast" and len(nesting) > 1:
            nesting.pop()
        elif nesting[-1]:
            yield node
        for operand in (x for x in node.all_input_nodes if x.op == "get_attr"):
            if isinstance(part := operator.attrgetter(str(operand.target))(module), GraphModule):
                yield from under_autocast(part, device_type, nesting[-1])


def is_updated(node: Node) -> bool:
    """In place, by the graph. An update through `data` leaves no trace in the tensor's version."""
    aliases = node.graph.find_nodes(op="call_function", target=data_of)
    return was_updated(example(node)) or any(memory_of(example(x.args[0])) == memory_of(example(node)) for x in aliases)


def may_be_updated(node: Node) -> bool:
    """In place, by the graph or by its caller. As in saved_tensors.py, an argument that gets a gradient is too dear to
    copy for a caller that might, for whom autograd raises."""
    arguments = (x for x in node.graph.find_nodes(op="placeholder") if not getattr(example(x), "requires_grad", False))
    exposed = [*arguments, *node.graph.output_node().all_input_nodes]
    return is_updated(node) or memory_of(example(node)) in {memory_of(example(x)) for x in exposed}


def calls_of(module: GraphModule, name: str) -> list[Node]:
    """Of one of ATen's operators, as a function, a method or itself, in the graph and in its subgraphs."""
    packet = getattr(torch.ops.aten, name)
    functions = packet, packet.default, *(getattr(owner, name) for owner in (torch, F) if hasattr(owner, name))
    kinds = [("call_method", name), *(("call_function", function) for function in functions)]
    return [node for part in graphs_in(module) for node in part.graph.nodes if (node.op, node.target) in kinds]


def as_strided_calls(module: GraphModule) -> list[Node]:
    """They address a storage, not a tensor."""
    return [node for suffix in ("", "_", "_copy", "_scatter") for node in calls_of(module, f"as_strided{suffix}")]


def example(value: Any) -> Any:
    return value.meta.get("example_value") if isinstance(value, Node) else value


def argument(node: Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def reads_reshaped(nodes: Sequence[Node]) -> bool:
    """Whether a call changes the shape of one of their operands in place. Its example shows only the last shape."""
    calls = (call for name in RESHAPING for call in nodes[0].graph.find_nodes(op="call_method", target=name))
    reshaped = {id(example(call.args[0])) for call in calls}
    return any(id(example(x)) in reshaped for node in nodes for x in node.all_input_nodes)


def has_shape(sizes: Sequence[Any], wanted: Sequence[Any]) -> bool:
    return len(sizes) == len(wanted) and statically_known_true(sym_eq(tuple(sizes), tuple(wanted)))


@contextlib.contextmanager
def inserting_before(node: Node) -> Iterator[Callable[[Any], Any]]:
    """Gives a function that wraps nodes, so that what Python does with them is added to the graph."""
    graph, previous = node.graph, node.prev
    tracer = GraphAppendingTracer(graph)
    wrap: Any = functools.partial(Proxy, tracer=tracer)
    with graph.inserting_before(node):
        yield lambda value: map_arg(value, wrap)
    added = previous.next
    while added is not node:
        added.stack_trace = node.stack_trace
        # AOTAutograd caches a graph only if each object whose method it calls has this key, as Dynamo's own nodes do.
        added.meta.setdefault("example_value", None)
        added = added.next


@contextlib.contextmanager
def computing_before(node: Node) -> Iterator[Callable[[Any], Any]]:
    """As inserting_before(), but the new nodes get examples. They may update only each other, except for the last."""
    previous = node.prev
    with inserting_before(node) as proxy:
        yield proxy
    *added, update = nodes_between(previous.next, node)
    update.meta["example_value"] = example(update.args[0])
    with example(update).fake_mode, torch.enable_grad():
        for step in (x for x in added if x.target is not operator.setitem):
            _compute_example(step)


def _compute_example(node: Node) -> None:
    args, kwargs = map_arg((node.args, node.kwargs), example)
    call: Any = getattr(torch.Tensor, str(node.target)) if node.op == "call_method" else node.target
    node.meta["example_value"] = call(*args, **kwargs)


def add_examples(node: Node, mode: FakeTensorMode) -> None:
    """To an inserted node, and to those that it is made from."""
    if example(node) is None:
        for operand in node.all_input_nodes:
            add_examples(operand, mode)
        with mode, torch.enable_grad():
            _compute_example(node)


def size_proxy(size: int | torch.SymInt, graph: Graph, proxy: Callable[[Node], Any]) -> Any:
    """It reads no tensor, since Dynamo passes each symbol as an argument."""
    if isinstance(size, int):
        return size
    arguments = (x for x in graph.find_nodes(op="placeholder") if isinstance(example(x), torch.SymInt))
    return sympy_interp(PythonReferenceAnalysis, {example(x).node.expr: proxy(x) for x in arguments}, size.node.expr)


def sizes_of(node: Node, proxy: Callable[[Any], Any]) -> list[Any]:
    return [n if isinstance(n, int) else proxy(node).size(axis) for axis, n in enumerate(example(node).shape)]


def replace_by(node: Node, replacement: Proxy) -> None:
    replacement.node.meta["example_value"] = example(node)
    node.replace_all_uses_with(replacement.node)
    node.graph.erase_node(node)


def nodes_between(first: Node, end: Node) -> Iterator[Node]:
    node = first
    while node is not end:
        yield node
        node = node.next


def is_torchs(node: Node) -> bool:
    return node.op == "call_method" or getattr(node.target, "__module__", None) in {*MODULES, "math"}


def is_torchs_or_transpose(node: Node) -> bool:
    return is_torchs(node) or node.target in TRANSPOSES or (node.target is getattr and node.args[1] in ("T", "mT"))


def _works_on_sizes(node: Node) -> bool:
    return all(isinstance(example(x), torch.SymInt | torch.SymFloat) for x in (node, *node.all_input_nodes))


def may_write(node: Node) -> bool:
    """Whether it may change a tensor, or a mode such as autocast."""
    if not node.op.startswith("call") or node.target in ONLY_READ or _works_on_sizes(node):
        return False
    name = re.sub(r"^__(.*)__$", r"\1", name_of(node))
    is_assignment = name == "setitem" or (name.startswith("i") and hasattr(operator, f"__{name[1:]}__"))
    writes = name.strip("_") != name or is_assignment or "out" in node.kwargs or node.kwargs.get("inplace")
    # Torch's functions may also take `inplace` by position.
    writes = writes or (getattr(node.target, "__module__", None) in FUNCTIONAL and True in node.args)
    return bool(writes) or not is_torchs(node)


def writes_between(first: Node, end: Node, ignored: Collection[Node] = ()) -> bool:
    return any(may_write(node) for node in nodes_between(first, end) if node not in ignored)


def updated_memory(node: Node) -> int:
    """As memory_of(), if torch's call assigns to its first argument, or updates and returns it. Otherwise 0."""
    memory = memory_of(example(node.args[0])) if is_torchs(node) and node.args and "out" not in node.kwargs else 0
    return memory if node.target is operator.setitem or memory_of(example(node)) == memory else 0
