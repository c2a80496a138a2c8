"""The layout that AOTAutograd traces a tangent with, and gives it before each backward pass.

Torch 2.11 makes it contiguous. Torch 2.16 takes the result's strides, but only for static sizes, and by a copy that
refuses a batched gradient.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch._functorch import config as aot_config
from torch._functorch._aot_autograd import runtime_wrappers
from torch._functorch._aot_autograd.schemas import MemoryFormatMeta

from cupola._torch_compat.this_thread import configured, intercepted


@dataclass
class AxisOrder(MemoryFormatMeta):
    """Contiguous once its axes are in this order."""

    axes: tuple[int, ...] = ()


@contextlib.contextmanager
def tangents_in_order(order_of: Callable[[Tensor], tuple[int, ...] | None]) -> Iterator[None]:
    """A result with no order gets a tangent that is contiguous or channels-last."""

    def guess(in_memory_format: Callable[..., Any], result: Tensor, *args: Any, **kwargs: Any) -> Any:
        axes = order_of(result)
        return in_memory_format(result, *args, **kwargs) if axes is None else AxisOrder(axes=axes)

    with (
        configured(aot_config, guess_tangent_strides_as_outputs=False),
        intercepted(MemoryFormatMeta, "from_tensor", guess),
    ):
        yield


def _coerce(x: Tensor, memory_format: MemoryFormatMeta) -> Tensor:
    if not isinstance(memory_format, AxisOrder):
        return _coerce_as_torch(x, memory_format)
    axes = memory_format.axes
    permuted = x.permute(axes)
    if permuted.is_contiguous():
        return x  # Autograd would take a new view for a tensor of its own, and add later gradients into it.
    return permuted.contiguous().permute([axes.index(axis) for axis in range(len(axes))])


# Backward passes run on autograd's threads. Unpickling an AxisOrder gets here too.
_coerce_as_torch = runtime_wrappers.coerce_to_expected_memory_format
runtime_wrappers.coerce_to_expected_memory_format = _coerce
