"""Finds Transformer-XL's shift in Dynamo's graph, however it is spelled: rows are read again, one element shorter."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from cupola._compile.dynamo_graph import argument, example, has_shape, is_torchs, may_write, name_of, step_of
from cupola._compile.written_forms import as_read
from cupola._torch_compat import memory_of


@dataclass(frozen=True)
class Shift:
    """Row i of the result starts at column `first` + (rows - 1 - i) of the source's row i."""

    source: Node
    first: Any
    wraps: bool  # Rows run on into the next.
    nodes: list[Node]  # Between the two.


def shift_to(node: Node) -> Shift | None:
    *leading, rows, columns = example(node).shape
    nodes = [node] if _takes_first_columns(node) else []
    view: Any = as_read(node.args[0], node) if nodes else node
    row_stride, column_stride = example(view).stride()[-2:]
    found = _source_of(view, leading, nodes) if _is_view(view) and _hold(column_stride == 1) else None
    if found is None or example(found[0]).dim() < 2:
        return None
    source, offset = found
    *matrices, source_rows, pitch = example(source).shape
    first = offset - (rows - 1)
    if not _hold(row_stride == pitch - 1, source_rows == rows, math.prod(matrices) == math.prod(leading)):
        return None
    stays_inside = _hold(first >= 0, first + columns <= pitch, offset + columns <= 2 * pitch)
    return Shift(source, first, not _hold(offset + columns <= pitch), nodes) if stays_inside else None


def _source_of(view: Node, leading: list[Any], nodes: list[Node]) -> tuple[Node, Any] | None:
    """Behind views and copies, which it adds to `nodes`. Also where the view starts in each matrix of that."""
    whole = view
    while _is_view(whole):
        nodes.append(whole)
        whole = as_read(whole.args[0], whole)
    if not _has_matrices_of(example(view), example(whole), len(leading)):
        return None
    offset = example(view).storage_offset() - example(whole).storage_offset()
    if step_of(whole) not in ("reshape", "flatten", "contiguous", "clone"):
        return whole, offset
    nodes.append(whole)
    copied = as_read(whole.args[0], whole)
    if not _is_view(copied):
        return copied, offset
    # The copy must take one run of elements from each matrix.
    has_matrices = _hold(math.prod(example(copied).shape[: len(leading)]) == math.prod(leading))
    is_run = has_matrices and example(copied)[(0,) * len(leading)].is_contiguous()
    found = _source_of(copied, leading, nodes) if is_run else None
    return found and (found[0], found[1] + offset)


def _hold(*facts: Any) -> bool:
    return all(map(guard_or_false, facts))


def _is_view(node: Node) -> bool:
    if not is_torchs(node) or not node.args or may_write(node) or name_of(node) in ("detach", "getattr"):
        return False
    source = example(node.args[0])
    return memory_of(source) == memory_of(example(node)) and source.dtype == example(node).dtype


def _takes_first_columns(node: Node) -> bool:
    if step_of(node) != "index_select" or argument(node, 1, "dim") not in (-1, example(node).dim() - 1):
        return False
    index = argument(node, 2, "index")
    is_range = name_of(index) == "arange" and is_torchs(index) and len(index.args) == 1 and len(index.users) == 1
    return (
        is_range
        and not {"end", "step"} & {*index.kwargs}
        and _hold(example(node).shape[-1] <= example(node.args[0]).shape[-1])
    )


def _has_matrices_of(view: Tensor, whole: Tensor, axes: int) -> bool:
    """Whether the view's first axes count through equal parts of the whole, each of which is contiguous."""
    if has_shape(view.shape[:axes], whole.shape[:axes]):
        strides, is_dense = whole.stride()[:axes], whole[(0,) * axes].is_contiguous()
    else:
        part = whole.numel() // math.prod(view.shape[:axes])
        strides = tuple(part * math.prod(view.shape[axis + 1 : axes]) for axis in range(axes))
        is_dense = whole.is_contiguous() and _hold(part * math.prod(view.shape[:axes]) == whole.numel())
    return is_dense and all(_hold(view.shape[k] == 1) or _hold(view.stride(k) == x) for k, x in enumerate(strides))
