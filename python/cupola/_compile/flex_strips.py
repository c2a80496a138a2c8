"""Runs torch's eager operators for flex attention on a strip of the queries at a time, since they build every score."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from cupola import _C
from cupola._compile.flex import MASK

# Where the query's position stands among the arguments of a score function or its joint graph, and of a mask function.
QUERY_IN_SCORE, QUERY_IN_MASK = 3, 2


def flex_attention(query: Tensor, key: Tensor, value: Tensor, score: Any, blocks: Any, *others: Any) -> Any:
    op = torch.ops.higher_order.flex_attention
    if len(strips := list(_strips_of(query, key))) <= 1:
        return op(query, key, value, score, blocks, *others)
    parts = [
        op(query[:, :, rows], key, value, _shifted(score, QUERY_IN_SCORE, rows), _blocks_of(blocks, rows), *others)
        for rows in strips
    ]
    return [torch.cat(results, 2) for results in zip(*parts, strict=True)]


def flex_attention_backward(query: Tensor, key: Tensor, value: Tensor, *arguments: Any) -> Any:
    op = torch.ops.higher_order.flex_attention_backward
    if len(strips := list(_strips_of(query, key))) <= 1:
        return op(query, key, value, *arguments)
    *by_query, score, joint, blocks = arguments[:7]
    of_query = torch.empty_like(query)
    totals: list[Any] = []
    for rows in strips:
        operands = [None if x is None else x[:, :, rows] for x in by_query]
        functions = [_shifted(function, QUERY_IN_SCORE, rows) for function in (score, joint)]
        of_query[:, :, rows], *shared, captured = op(
            query[:, :, rows], key, value, *operands, *functions, _blocks_of(blocks, rows), *arguments[7:]
        )
        parts = [*shared, *captured]
        totals = list(map(_added, totals or [None] * len(parts), parts))
    of_key, of_value, *of_captured = (x if x is None else x.to(y.dtype) for x, y in zip(totals, parts, strict=True))
    return of_query, of_key, of_value, of_captured


def _strips_of(query: Tensor, key: Tensor) -> Iterator[slice]:
    size = math.prod(query.shape[:3]) * key.shape[2] * max(query.element_size(), 4)
    queries = query.shape[2]
    count = _C.count_of_strips(queries, query.shape[3], size, query.is_cuda)
    return (slice(queries * strip // count, queries * (strip + 1) // count) for strip in range(count))


def _shifted(function: Callable[..., Any], position: int, rows: slice) -> Callable[..., Any]:
    return lambda *at: function(*at[:position], at[position] + rows.start, *at[position + 1 :])


def _blocks_of(blocks: tuple[Any, ...], rows: slice) -> tuple[Any, ...]:
    """The eager operators read nothing of them but the mask function."""
    return *blocks[:MASK], _shifted(blocks[MASK], QUERY_IN_MASK, rows)


def _added(total: Tensor | None, part: Tensor | None) -> Tensor | None:
    if part is None:
        return None
    return part.to(torch.promote_types(part.dtype, torch.float32)) if total is None else total.add_(part)
