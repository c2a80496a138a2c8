"""Runs torch's eager operators for flex attention on a strip of the queries at a time, since they build every score."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from cupola import _C
from cupola._compile.flex import FIRST_CAPTURED, MASK

# Where the query's position stands among the arguments of a score function or its joint graph, and of a mask function.
QUERY_IN_SCORE, QUERY_IN_MASK = 3, 2


def flex_attention(query: Tensor, key: Tensor, *others: Any) -> tuple[Tensor, ...]:
    parts = [_forward(rows, query, key, *others) for rows in _strips_of(query, key)]
    output, *statistics = (torch.cat(results, 2) for results in zip(*parts, strict=True))
    # Torch traces these as float32 for any queries.
    return output, *(x.float() for x in statistics)


def flex_attention_backward(query: Tensor, key: Tensor, value: Tensor, *arguments: Any) -> Any:
    (*by_query, score, joint, blocks), others = arguments[:7], arguments[7:]
    *settings, captured_by_score, captured_by_mask = others
    # The eager operator asks the tensors themselves whether they get a gradient.
    wanted = joint.graph.output_node().args[0][FIRST_CAPTURED:]
    learned = [
        x.detach().requires_grad_(gradient is not None) if isinstance(x, Tensor) else x
        for x, gradient in zip(captured_by_score, wanted, strict=True)
    ]
    of_query = torch.empty_like(query)
    totals: list[Any] = []
    for rows in _strips_of(query, key):
        output, log_sum_exp, *gradients = (None if x is None else x[:, :, rows] for x in by_query)
        if query.dtype == torch.float64:
            log_sum_exp = _forward(rows, query, key, value, score, blocks, *others)[1]
        functions = *(_shifted(function, QUERY_IN_SCORE, rows) for function in (score, joint)), _blocks_of(blocks, rows)
        operands = query[:, :, rows], key, value, output, log_sum_exp, *gradients
        of_query[:, :, rows], *shared, captured = torch.ops.higher_order.flex_attention_backward(
            *operands, *functions, *settings, tuple(learned), captured_by_mask
        )
        parts = [*shared, *captured]
        totals = list(map(_added, totals or [None] * len(parts), parts))
    of_key, of_value, *of_captured = (x if x is None else x.to(y.dtype) for x, y in zip(totals, parts, strict=True))
    return of_query, of_key, of_value, of_captured


def _forward(rows: slice, query: Tensor, key: Tensor, value: Tensor, score: Any, blocks: Any, *others: Any) -> Any:
    functions = _shifted(score, QUERY_IN_SCORE, rows), _blocks_of(blocks, rows)
    return torch.ops.higher_order.flex_attention(query[:, :, rows], key, value, *functions, *others)


def _strips_of(query: Tensor, key: Tensor) -> Iterator[slice]:
    size = math.prod(query.shape[:3]) * key.shape[2] * max(query.element_size(), 4)
    queries = query.shape[2]
    count = _C.count_of_strips(queries, query.shape[3], size, query.is_cuda, False)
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
