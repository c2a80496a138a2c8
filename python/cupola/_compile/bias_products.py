"""Finds the matrix products in an attention's bias, in Dynamo's graph, and the steps from each to the bias."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from cupola._compile.contractions import contraction_at
from cupola._compile.distances import follows_distance
from cupola._compile.dynamo_graph import (
    argument,
    example,
    has_shape,
    is_torchs,
    is_torchs_or_transpose,
    may_write,
    name_of,
    nodes_between,
    reads_reshaped,
    step_of,
    updated_memory,
)
from cupola._compile.fx_edits import hint_of
from cupola._compile.shifts import shift_to
from cupola._compile.written_forms import Step, as_read, fits_dtype, kind_of, readings_of
from cupola._torch_compat import FakeTensor, memory_of

MOST_STEPS = 24
ZEROS = "zeros", "new_zeros"


@dataclass(frozen=True)
class Making:
    """How a node is made from products. `detail` is a Contraction, a Shift, a Step, an index or a padding."""

    kind: str  # "product", "pad", "shift", "gather", "cast", "reshape", "expand", "transpose", "sum" or a Step's.
    node: Node
    detail: Any = None
    parts: list["Making"] = field(default_factory=list)
    others: list[Node] = field(default_factory=list)  # Further nodes that it stands for.

    def walk(self) -> Iterator["Making"]:
        yield self
        for part in self.parts:
            yield from part.walk()

    def nodes(self) -> list[Node]:
        return [node for each in self.walk() for node in {each.node, *each.others}]

    def is_plain_product(self) -> bool:
        """Its columns are then lines of one operand, and it has one factor."""
        if self.kind == "product":
            return not self.detail.operands[1].look_up
        is_scaled = self.kind in ("mul", "div") and not getattr(example(self.detail.operand), "ndim", 0)
        return (is_scaled or self.kind in ("cast", "pad", "reshape")) and self.parts[0].is_plain_product()

    def widths(self) -> list[int]:
        """Of its products, as side products."""
        if self.kind == "product":
            first = self.detail.operands[0]
            return [hint_of(example(first.node).shape[first.letters.index(self.detail.summed)])]
        copies = 2 if self.kind == "shift" and self.detail.wraps else 1
        return [copies * width for part in self.parts for width in part.widths()]


def making_of(bias: Any, result: Tensor, keys: Any, reader: Node) -> Making | None:
    """If products as large as the scores go into it, and all of them could be left to the attention's kernels."""
    finder = Finder(result.dtype, hint_of(math.prod(result.shape[:-1]) * keys))
    making = finder.find(as_read(bias, reader))
    if not making or not has_shape(example(bias).shape[-2:], (result.shape[-2], keys)):
        return None
    nodes = making.nodes()
    is_tree = len(nodes) == len({*nodes})
    nodes += (node for each in making.walk() if each.kind == "product" for node in each.detail.look_up)
    return making if is_tree and not finder.leaves_product(making) and _is_undisturbed(nodes, reader) else None


def _is_undisturbed(nodes: list[Node], reader: Node) -> bool:
    users = (user for node in nodes for user in node.users)
    if reads_reshaped(nodes) or any(x.op == "output" or name_of(x) in ("register_hook", "retain_grad") for x in users):
        return False
    memories = {memory_of(example(node)) for node in nodes}
    for node in (x for x in nodes_between(min(nodes), reader) if x not in nodes and may_write(x)):
        written = (
            {updated_memory(node)} if updated_memory(node) else {memory_of(example(x)) for x in node.all_input_nodes}
        )
        if written & memories or name_of(node) in (
            "_set_grad_enabled",
            "_enter_inference_mode",
            "_exit_inference_mode",
        ):
            return False
    return True


@dataclass
class Finder:
    dtype: torch.dtype
    scores: int
    _known: dict[Node, Making | None] = field(default_factory=dict)

    def find(self, node: Any, depth: int = MOST_STEPS) -> Making | None:
        if not self._is_large(node) or not is_torchs_or_transpose(node) or not node.args or depth == 0:
            return None
        if example(node).dtype not in (self.dtype, torch.float32) or free_unbacked_symbols(example(node)):
            return None
        if node not in self._known:
            self._known[node] = next(filter(None, self._makings(node, depth - 1)), None)
        return self._known[node]

    def leaves_product(self, making: Making) -> bool:
        """One that stays in the bias is made in strips, through which side products do not pass."""
        pending = [each.detail.operand for each in making.walk() if each.kind in ("add", "mul", "div", "fill")]
        seen = set()
        while pending:
            if (node := pending.pop()) in seen or not self._is_large(node):
                continue
            if kind_of(node) in ("matmul", "einsum", "baddbmm"):
                return True
            seen.add(node)
            pending += node.all_input_nodes
        return False

    def _is_large(self, node: Any) -> bool:
        values = example(node)
        return isinstance(values, FakeTensor) and values.dim() > 1 and 2 * hint_of(values.numel()) > self.scores

    def _makings(self, node: Node, depth: int) -> Iterator[Making | None]:
        def made(kind: str, source: Any, detail: Any = None, others: Any = ()) -> Making | None:
            part = self.find(source if kind == "shift" else as_read(source, node), depth)
            if not part or example(part.node).device != example(node).device:
                return None
            is_fit = part.is_plain_product() or kind not in ("pad", "shift", "gather")
            return Making(kind, node, detail, [part], [*others]) if is_fit else None

        if example(node).dtype == self.dtype and (product := contraction_at(node)):
            yield Making("product", node, product, others=[product.node])
        if padding := _padding_at(node):
            yield made("pad", *padding)
        if step_of(node) == "gather" and _gathers_by_distance(node):
            yield made("gather", node.args[0], argument(node, 2, "index"))
        if kind := _rearrangement_at(node):
            yield made(kind, node.args[0])
        if name_of(node) == "neg":
            yield made("mul", node.args[0], Step("mul", node, -1))
        for source, step in readings_of(node) if kind_of(node) else ():
            if not step or not _is_linear(step, source):
                continue
            first = made(step.kind, source, step)
            second = self.find(as_read(step.operand, node), depth) if first and step.kind == "add" else None
            yield (
                Making("sum", node, step, [*first.parts, second])
                if first and second and _is_linear(step, step.operand)
                else first
            )
        if self._follows_product(node) and (shift := shift_to(node)):
            yield made("shift", shift.source, shift, shift.nodes)

    def _follows_product(self, node: Any) -> bool:
        """Looking for a shift guards on strides, which other programs are spared."""
        for _ in range(MOST_STEPS):
            if kind_of(node) in ("matmul", "einsum"):
                return True
            node = next(filter(self._is_large, node.all_input_nodes), None)
            if node is None:
                break
        return False


def _is_linear(step: Any, source: Any) -> bool:
    values, operand = example(source), example(step.operand)
    if not isinstance(values, Tensor) or not has_shape(values.shape[-2:], example(step.node).shape[-2:]):
        return False
    if step.kind == "fill":
        return isinstance(operand, Tensor) or fits_dtype(operand, example(step.node).dtype)
    return bool(step.kind == "add" or (step.kind in ("mul", "div") and not getattr(operand, "requires_grad", False)))


def _rearrangement_at(node: Node) -> str | None:
    values, source = example(node), example(node.args[0])
    if not isinstance(source, Tensor) or source.dim() < 2:
        return None
    name, keeps_matrices = name_of(node), has_shape(values.shape[-2:], source.shape[-2:])
    if kind_of(node) == "cast":
        return "cast"
    if name in ("expand", "expand_as", "broadcast_to"):
        return "expand" if keeps_matrices else None
    is_whole = has_shape([values.numel()], [source.numel()]) and values.dtype == source.dtype
    is_view = memory_of(values) == memory_of(source)
    if kind_of(node) == "view" or name in ("view_as", "unsqueeze", "squeeze") or (name == "getitem" and is_view):
        return "reshape" if keeps_matrices and is_whole else None
    swaps = name in ("transpose", "permute") or not is_torchs(node)
    if not swaps or not has_shape(values.shape, source.mT.shape):
        return None
    return "transpose" if has_shape(values.stride(), source.mT.stride()) else None


def _padding_at(node: Node) -> tuple[Any, tuple[Any, Any]] | None:
    """What gets zeros before and after its columns, and how many."""
    if (
        name_of(node) == "pad"
        and argument(node, 2, "mode", "constant") == "constant"
        and not argument(node, 3, "value")
    ):
        before, after, *others = argument(node, 1, "pad")
        are_known = all(isinstance(x, int) and x >= 0 for x in (before, after))
        return (node.args[0], (before, after)) if are_known and not any(others) else None
    parts: Any = node.args[0]
    if kind_of(node) != "cat" or len(parts) != 2 or argument(node, 1, "dim") not in (-1, example(node).dim() - 1):
        return None
    for position, zeros in enumerate(parts):
        if name_of(zeros) in ZEROS and is_torchs(zeros) and len(zeros.users) == 1 and not example(zeros).requires_grad:
            count = example(zeros).shape[-1]
            return parts[1 - position], (0, count) if position else (count, 0)
    return None


def _gathers_by_distance(node: Node) -> bool:
    values = example(node)
    if argument(node, 1, "dim") not in (-1, values.dim() - 1) or {*node.kwargs} - {"dim", "index"}:
        return False
    return has_shape(values.shape[:-1], example(node.args[0]).shape[:-1]) and follows_distance(
        argument(node, 2, "index")
    )
