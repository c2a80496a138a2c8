"""Expects a permuted result's gradient in the same layout, as it mostly comes. Any other costs a copy.

Attention's result is the common case: its heads lie within its tokens.
"""

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from cupola._compile.fx_edits import hint_of
from cupola._torch_compat import is_traceable_wrapper_subclass, suggest_memory_format
from cupola._torch_compat.tangents import tangents_in_order


def tangents_like_results() -> contextlib.AbstractContextManager[None]:
    return tangents_in_order(_permutation_of)


def _permutation_of(result: Tensor) -> tuple[int, ...] | None:
    if result.layout != torch.strided or result.is_nested or is_traceable_wrapper_subclass(result):
        return None
    axes = range(result.dim())
    order = tuple(sorted(axes, key=lambda axis: -hint_of(result.stride()[axis])))
    is_permuted = _is_dense(result, order) and not _is_dense(result, axes)
    return order if is_permuted and suggest_memory_format(result) == torch.contiguous_format else None


def _is_dense(x: Tensor, order: Sequence[int]) -> bool:
    """Adds no guard."""
    step = 1
    for axis in reversed(order):
        if not statically_known_true(x.shape[axis] == 1) and not statically_known_true(x.stride(axis) == step):
            return False
        step *= x.shape[axis]
    return True
