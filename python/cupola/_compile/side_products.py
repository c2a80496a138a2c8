"""Takes the matrix products out of an attention's bias, and gives their operands to its kernels as side products."""

import dataclasses
import functools
import operator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node, Proxy
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg

from cupola import _C
from cupola._compile.bias_products import Making, making_of
from cupola._compile.contractions import Contraction, Lines, table_and_index
from cupola._compile.distances import by_distance
from cupola._compile.dynamo_graph import (
    add_examples,
    argument,
    example,
    has_shape,
    inserting_before,
    may_be_updated,
    size_proxy,
    writes_between,
)
from cupola._compile.fx_edits import hint_of
from cupola._compile.whole_attention import BY_KEY, BY_QUERY, DIRECT, Scoring, Side

# The products of so few queries are smaller than the keys, and the kernels for decoding take no side products.
MOST_DECODED = 8


def side_products_in(bias: Any, settings: _C.Options, result: Tensor, key: Tensor, reader: Node) -> Making | None:
    if statically_known_true(result.shape[-2] <= MOST_DECODED):
        return None
    making = making_of(bias, result, key.shape[-2], reader)
    heads = result.device, result.dtype, hint_of(key.shape[-1]), hint_of(result.shape[-1])
    return making if making and _C.takes_side_products(settings, *heads, making.widths()) else None


def with_side_products(scoring: Scoring, settings: _C.Options, result: Tensor, key: Tensor, reader: Node) -> Scoring:
    """While nodes are being inserted before the reader."""
    add_examples(scoring.mask.node, example(reader).fake_mode)
    making = side_products_in(scoring.mask.node, settings, result, key, reader)
    if making is None:
        return scoring
    bias = Splitter(scoring.mask.tracer, result.dtype, reader).split(making)
    sides = [_with_rank(side, example(making.node).dim(), 4) for side in bias.sides]
    return dataclasses.replace(scoring, mask=bias.rest, learned=bias.rest if bias.is_learned else None, sides=sides)


@dataclass(frozen=True)
class Bias:
    """A node as a sum. The sides' lines have its number of axes."""

    sides: list[Side]
    rest: Any = None
    is_learned: bool = False  # Of the rest.


def _with_lines(side: Side, change: Any) -> Side:
    return dataclasses.replace(side, first=change(side.first), second=change(side.second))


def _with_rank(side: Side, rank: int, wanted: int) -> Side:
    return _with_lines(side, lambda lines: lines[(None,) * (wanted - rank)]) if wanted > rank else side


def _transposed(side: Side) -> Side:
    if side.kind == DIRECT:
        return dataclasses.replace(side, first=side.second, second=side.first)
    return dataclasses.replace(side, kind=BY_KEY if side.kind == BY_QUERY else BY_QUERY)


@dataclass(frozen=True)
class Splitter:
    tracer: Any
    dtype: torch.dtype  # Of the lines.
    reader: Node

    def split(self, making: Making) -> Bias:
        node, kind = making.node, making.kind
        if kind == "product":
            return Bias([self._product(making.detail)])
        parts = list(map(self.split, making.parts))
        source = example(making.parts[0].node).shape
        if kind in ("pad", "shift", "gather"):
            columns = {"pad": self._padded, "shift": self._shifted, "gather": self._gathered}[kind]
            return self._reshaped(Bias([columns(parts[0].sides[0], making)]), source, node)
        if kind == "reshape":
            return self._reshaped(parts[0], source, node)
        if kind == "transpose":
            bias = self._with_scores(parts[0], lambda x: x.expand(self._sizes(source)).transpose(-1, -2))
            return dataclasses.replace(bias, sides=list(map(_transposed, bias.sides)))
        for number, part in enumerate(making.parts):
            ranks = example(part.node).dim(), example(node).dim()
            parts[number] = dataclasses.replace(
                parts[number], sides=[_with_rank(x, *ranks) for x in parts[number].sides]
            )
        bias = parts[0] if kind in ("cast", "expand") else self._after_step(making, *parts)
        return bias if bias.rest is None else dataclasses.replace(bias, rest=bias.rest.to(example(node).dtype))

    def _after_step(self, making: Making, bias: Bias, other: Bias | None = None) -> Bias:
        step, dtype = making.detail, example(making.node).dtype
        if making.kind in ("mul", "div"):
            by = self._read(step.operand, step.node)
            return self._scaled(bias, making.kind, by.float() if isinstance(example(step.operand), Tensor) else by)
        other = other or Bias([], self._summand(step, dtype), getattr(example(step.operand), "requires_grad", False))
        is_learned = bias.is_learned or other.is_learned
        if making.kind == "fill":
            hidden = self._read(step.condition, step.node).bool()
            hidden = hidden if step.fills_at else ~hidden
            sides = [
                dataclasses.replace(x, dropped=hidden if x.dropped is None else x.dropped | hidden) for x in bias.sides
            ]
            rest = hidden.new_zeros((), dtype=dtype) if bias.rest is None else bias.rest.to(dtype)
            return Bias(sides, torch.where(hidden, 0 if other.rest is None else other.rest, rest), is_learned)
        other = other if step.weight == 1 else self._scaled(other, "mul", step.weight)
        rests = [x.rest for x in (bias, other) if x.rest is not None]
        return Bias(bias.sides + other.sides, functools.reduce(operator.add, rests) if rests else None, is_learned)

    def _summand(self, step: Any, dtype: torch.dtype) -> Any:
        values, term = example(step.operand), self._read(step.operand, step.node)
        if not isinstance(step.operand, Node) and (step.kind == "fill" or values == 0):
            return values or None
        if isinstance(values, Tensor) and values.device == example(step.node).device:
            return term.to(dtype) if step.kind == "fill" or not values.is_floating_point() else term
        options = {"dtype": dtype, "device": example(step.node).device}
        return self.tracer.create_proxy("call_function", torch.zeros, ((),), options) + term

    def _scaled(self, bias: Bias, kind: str, by: Any) -> Bias:
        apply = operator.mul if kind == "mul" else operator.truediv

        def scaled(side: Side) -> Side:
            if isinstance(by, int | float) and by != 0:
                return dataclasses.replace(side, scale=apply(side.scale, by))
            factor = side.first.new_ones((), dtype=torch.float32) if side.factor is None else side.factor
            return dataclasses.replace(side, factor=apply(factor, by))

        return Bias(list(map(scaled, bias.sides)), None if bias.rest is None else apply(bias.rest, by), bias.is_learned)

    def _with_scores(self, bias: Bias, change: Any) -> Bias:
        """Changes all that has a number for each score."""

        def changed(x: Any) -> Any:
            return None if x is None else change(x)

        sides = [dataclasses.replace(x, factor=changed(x.factor), dropped=changed(x.dropped)) for x in bias.sides]
        return Bias(sides, changed(bias.rest), bias.is_learned)

    def _reshaped(self, bias: Bias, source: Any, node: Node) -> Bias:
        """From the source's batch and heads to the node's."""
        shape = example(node).shape
        if has_shape(source[:-2], shape[:-2]):
            return bias
        before, after, matrix = self._sizes(source[:-2]), self._sizes(shape[:-2]), self._sizes(shape[-2:])
        bias = self._with_scores(bias, lambda x: x.expand(*before, *matrix).reshape(*after, *matrix))
        sides = [
            _with_lines(side, lambda x: x.expand(*before, -1, -1).reshape(*after, x.size(-2), x.size(-1)))
            for side in bias.sides
        ]
        return dataclasses.replace(bias, sides=sides)

    def _product(self, product: Contraction) -> Side:
        first, second = product.operands
        leading, row, column = product.letters[:-2], product.letters[-2], product.letters[-1]
        own, other = (row, column) if row in first.letters else (column, row)

        def lines_of(operand: Lines, letter: str) -> Any:
            order = [operand.letters.index(x) for x in (*leading, letter, product.summed) if x in operand.letters]
            lines = self._read(operand.node, product.node).to(self.dtype).permute(order)
            return lines[tuple(slice(None) if x in operand.letters else None for x in leading)]

        if not second.look_up:
            return Side(DIRECT, lines_of(first, row), lines_of(second, column))
        table, index = (self._read(x, second.look_up) for x in table_and_index(second.look_up) or ())
        index = by_distance(index if second.letters[:2] == own + other else index.t(), 2)
        if second.look_up.target is F.embedding:
            lines: Any = F.embedding(index, table, argument(second.look_up, 2, "padding_idx"))
        else:
            lines = table.float()[index]
        return Side(
            BY_QUERY if own == row else BY_KEY, lines_of(first, own), lines.to(self.dtype)[(None,) * len(leading)]
        )

    def _padded(self, side: Side, making: Making) -> Side:
        return dataclasses.replace(side, second=F.pad(side.second, (0, 0, *self._sizes(making.detail))))

    def _shifted(self, side: Side, making: Making) -> Side:
        shift = making.detail
        count = sum(example(making.node).shape[-2:]) - 1
        beyond = shift.first + count - example(shift.source).shape[-1]
        first, count, beyond, within = self._sizes([shift.first, count, beyond, count - beyond])
        if not shift.wraps:
            return dataclasses.replace(side, kind=BY_QUERY, second=side.second.narrow(-2, first, count))
        # Beyond its end a row has the next query's products. Elsewhere that query meets zeros, and must not make NaN.
        following = F.pad(side.first[..., 1:, :].nan_to_num(0, 0, 0), (0, 0, 0, 1))
        tables = (
            F.pad(side.second.narrow(-2, first, within), (0, 0, 0, beyond)),
            F.pad(side.second.narrow(-2, 0, beyond), (0, 0, within, 0)),
        )
        return dataclasses.replace(
            side, kind=BY_QUERY, first=torch.cat([side.first, following], -1), second=torch.cat(tables, -1)
        )

    def _gathered(self, side: Side, making: Making) -> Side:
        index = by_distance(self._read(making.detail, making.node), example(making.node).dim())
        # Many distances may share a line, whose gradient then has many summands.
        return dataclasses.replace(
            side, kind=BY_QUERY, second=side.second.float().index_select(-2, index).to(self.dtype)
        )

    def _read(self, operand: Any, step: Node) -> Any:
        """As the step did, which may be long before the attention or its backward pass."""
        is_exposed = isinstance(example(operand), Tensor) and may_be_updated(operand)
        if not is_exposed or not (example(self.reader).requires_grad or writes_between(step, self.reader)):
            return map_arg(operand, self._proxy)
        with inserting_before(step) as proxy:
            copy = proxy(operand).clone().node
        copy.meta["example_value"] = example(operand)
        return self._proxy(copy)

    def _sizes(self, sizes: Any) -> list[Any]:
        return [size_proxy(size, self.reader.graph, self._proxy) for size in sizes]

    def _proxy(self, node: Node) -> Any:
        return Proxy(node, self.tracer)
