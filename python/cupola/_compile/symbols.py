"""Turns torch's symbolic integers into Index expressions. Reading an expression adds no guard."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from cupola._C import Index, Reference, Source, Trace
from cupola._torch_compat.symbolic import functions

# Stands in for a size that depends on data. Hints only steer speed.
UNKNOWN_HINT = 1024

FOLDS: list[tuple[type | tuple[type, ...], Callable[[Index, Index], Index]]] = [
    (sympy.Add, operator.add),
    (sympy.Mul, operator.mul),
    (functions.FloorDiv, operator.floordiv),
    ((functions.Mod, functions.PythonMod, sympy.Mod), operator.mod),
    ((functions.Min, sympy.Min), Index.min),
    ((functions.Max, sympy.Max), Index.max),
]


@dataclass(frozen=True)
class Reading:
    """A place where the run-time value of an expression can be read."""

    expression: sympy.Expr
    value: Reference
    source: Source
    axis: int = 0


class Symbols:
    def __init__(
        self,
        trace: Trace,
        evaluate_on_host: Callable[[sympy.Expr, dict[sympy.Symbol, Any]], Reference],
        capture: Callable[[sympy.Symbol], Reference] | None,
    ) -> None:
        """A subgraph can `capture` a size of its caller's, as a further input."""
        self._trace = trace
        self._evaluate_on_host = evaluate_on_host
        self._capture = capture
        self._shape_env: Any = None
        self._indices: dict[sympy.Expr, Index] = {}
        self._bound_at: dict[sympy.Symbol, int] = {}
        self._floats: dict[sympy.Symbol, Reference] = {}

    def index(self, integer: int | torch.SymInt) -> int | Index:
        if isinstance(integer, int):
            return integer
        expression = self._expression(integer)
        return int(expression) if expression.is_Integer else self._convert(expression)

    def index_of_symbol(self, symbol: sympy.Symbol, asker: "Symbols") -> Index:
        self._shape_env = asker._shape_env
        return self._convert(symbol)

    def knows(self, integer: torch.SymInt) -> bool:
        return self._knows(self._expression(integer))

    def bind(self, values: Iterable[tuple[Reference, Any]], *, are_inputs: bool) -> None:
        """Gives each new symbol in the examples a place to be read from. The values exist from the same moment."""
        readings = [reading for value, example in values for reading in self._readings(value, example)]
        for reading in readings:
            if reading.expression.is_Symbol:
                self._solve(reading)
        for reading in readings:
            self._solve(reading)
        # What is left becomes a symbol as a whole: a product of unknowns, say, or for an input, which comes before any
        # host call, the rounding of a float.
        is_known = self._is_index if are_inputs else self._knows
        for reading in readings:
            if not is_known(reading.expression):
                self._add_symbol(reading.expression, reading, Index(0), Index(1))

    def _expression(self, number: torch.SymInt | torch.SymFloat) -> sympy.Expr:
        self._shape_env = number.node.shape_env
        return number.node.expr

    def _readings(self, value: Reference, example: Any) -> Iterator[Reading]:
        places: list[tuple[Any, Source, int]] = []
        if isinstance(example, torch.Tensor):
            places += [(size, Source.SIZE, axis) for axis, size in enumerate(example.shape)]
            places += [(stride, Source.STRIDE, axis) for axis, stride in enumerate(example.stride())]
            places.append((example.storage_offset(), Source.STORAGE_OFFSET, 0))
        elif isinstance(example, torch.SymFloat):
            self._floats.setdefault(self._expression(example), value)
        else:
            places.append((example, Source.NUMBER, 0))
        for integer, source, axis in places:
            if isinstance(integer, torch.SymInt) and not self._is_index(self._expression(integer)):
                yield Reading(self._expression(integer), value, source, axis)

    def _knows(self, expression: sympy.Expr) -> bool:
        if expression in self._indices or expression in self._floats:
            return True
        return not expression.is_Symbol and all(self._knows(part) for part in expression.args)

    def _solve(self, reading: Reading) -> None:
        """Binds the expression's one unknown, if it is `offset + scale * unknown`."""
        unknowns = [s for s in reading.expression.free_symbols if self._bound_at.get(s, 1 << 62) > reading.value.id]
        if len(unknowns) != 1 or unknowns[0] in self._bound_at:
            return
        (unknown,) = unknowns
        offset, rest = sympy.expand(reading.expression).as_independent(unknown, as_Add=True)
        scale = sympy.expand(rest / unknown)
        if not scale.has(unknown) and self._is_index(offset) and self._is_index(scale):
            self._add_symbol(unknown, reading, self._convert(offset), self._convert(scale))
            self._bound_at[unknown] = reading.value.id

    def _add_symbol(self, expression: sympy.Expr, reading: Reading, offset: Index, scale: Index) -> Index:
        # Callers that drop the guards run a graph at sizes 0 and 1, so of torch's range only the sign is trusted.
        bounds = self._shape_env.bound_sympy(expression)
        is_size = reading.source != Source.NUMBER and expression == reading.expression
        nonnegative = is_size or bool(bounds.lower >= 0)
        hint = expression.xreplace(self._shape_env.backed_var_to_val)
        if not hint.is_Integer:
            hint = max(bounds.lower, min(bounds.upper, UNKNOWN_HINT))
        index = self._trace.add_symbol(
            reading.value, reading.source, reading.axis, offset, scale, int(hint), nonnegative
        )
        self._indices[expression] = index
        return index

    def _is_index(self, expression: sympy.Expr) -> bool:
        """Whether Index has every operation and every leaf."""
        if expression.is_Integer or expression in self._indices:
            return True
        if expression.is_Pow:
            return bool(expression.exp.is_Integer and expression.exp > 0) and self._is_index(expression.base)
        return _fold_of(expression) is not None and all(self._is_index(part) for part in expression.args)

    def _convert(self, expression: sympy.Expr) -> Index:
        if expression not in self._indices:
            self._indices[expression] = self._build(expression)
        return self._indices[expression]

    def _build(self, expression: sympy.Expr) -> Index:
        if expression.is_Integer:
            return Index(int(expression))
        if expression.is_Symbol and self._capture:
            reading = Reading(expression, self._capture(expression), Source.NUMBER)
            self._bound_at[expression] = -1
            return self._add_symbol(expression, reading, Index(0), Index(1))
        if expression.is_Symbol:
            raise RuntimeError(f"no input and no earlier result gives the value of the size {expression}")
        if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
            return functools.reduce(operator.mul, [self._convert(expression.base)] * int(expression.exp))
        fold = _fold_of(expression)
        if fold and all(part.is_integer for part in expression.args):
            return functools.reduce(fold, map(self._convert, expression.args))
        operands = {s: self._floats.get(s) or self._convert(s) for s in sorted(expression.free_symbols, key=str)}
        reading = Reading(expression, self._evaluate_on_host(expression, operands), Source.NUMBER)
        return self._add_symbol(expression, reading, Index(0), Index(1))


def _fold_of(expression: sympy.Expr) -> Callable[[Index, Index], Index] | None:
    return next((fold for kind, fold in FOLDS if isinstance(expression, kind)), None)
