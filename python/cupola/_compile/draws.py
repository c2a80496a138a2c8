"""Rewrites dropout, `bernoulli` and `rand_like` as functions of a seed, so that a backward pass can draw again."""

import collections
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node
from torch.utils.checkpoint import CheckpointPolicy

from cupola._compile.fx_edits import call_before, example, replace
from cupola._torch_compat import OpOverload, schema_of

aten = torch.ops.aten
SEED, UNIFORM = torch.ops.cupola.seed.default, torch.ops.cupola.uniform.default
# Operators that say that they draw random numbers do not if one of these arguments is zero or False.
RANDOM_ONLY_WITH = "dropout_p", "train", "training"
# SplitMix64, from Steele, Lea and Flood, "Fast splittable pseudorandom number generators". It is short enough to write
# in ATen's operators, so that a call which runs through ATen draws the same numbers as a kernel.
STEP = 0x9E3779B97F4A7C15 - 2**64
MIXING = (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64)


def is_random(node: Node) -> bool:
    op = node.target
    if not isinstance(op, OpOverload) or torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    arguments = _arguments_of(node)
    return all(arguments.get(name) not in (0, False) for name in RANDOM_ONLY_WITH)


class Draws:
    """Given every such call of a graph in order, it draws what backend/lowering/ops/random.cpp would have."""

    def __init__(self) -> None:
        self._seeds: dict[torch.device, Node] = {}
        self._counts: dict[torch.device, Iterator[int]] = collections.defaultdict(itertools.count)

    def rewrite(self, node: Node) -> None:
        arguments, call = _arguments_of(node), functools.partial(call_before, node)
        p = arguments.get("p")
        has_probability = isinstance(p, float) and 0 <= p <= 1 and arguments.get("generator") is None
        if node.target is aten.native_dropout.default and has_probability:
            x = arguments["input"]
            if not example(x).is_floating_point():
                return
            kept = call(aten.ge.Scalar, self._uniform(node, like=x), p)
            dropped = call(aten.native_dropout_backward.default, x, kept, 0.0 if p == 1 else 1 / (1 - p))  # type: ignore[operator]
            for user in list(node.users):
                _take_place_of(user, (dropped, kept)[user.args[1]])  # type: ignore[index]
            node.graph.erase_node(node)
        elif node.target is aten.bernoulli.p and has_probability:
            chosen = call(aten.lt.Scalar, self._uniform(node, like=arguments["self"]), p)
            _take_place_of(node, call(aten._to_copy.default, chosen, dtype=example(node).dtype))
        elif node.target is aten.rand_like.default and example(node).dtype == torch.float32:
            if arguments["pin_memory"]:
                return
            _take_place_of(node, self._uniform(node, like=arguments["self"]))

    def _uniform(self, place: Node, like: Node) -> Node:
        device = example(place if place.target is aten.rand_like.default else like).device
        if device not in self._seeds:
            self._seeds[device] = self._seed(device, place)
            self._seeds[device].meta["recompute"] = CheckpointPolicy.MUST_SAVE
        # The sizes alone are saved, so that the backward pass need not recompute the tensor to find its mask.
        sizes = [_number(size, place, aten.sym_size.int, like, axis) for axis, size in enumerate(example(like).shape)]
        return self._numbers(call_before(place, aten.view.default, self._seeds[device], []), sizes, place)

    def _seed(self, device: torch.device, place: Node) -> Node:
        return call_before(place, SEED, device)

    def _numbers(self, seed: Node, sizes: list[Any], place: Node) -> Node:
        draw = next(self._counts[example(seed).device])
        return call_before(place, UNIFORM, seed, draw, sizes)


class LoneDraw(Draws):
    """For one call, with a seed of its own."""

    def _seed(self, device: torch.device, place: Node) -> Node:
        bounds = 0, torch.iinfo(torch.int64).max
        return call_before(place, aten.randint.low, *bounds, [1], dtype=torch.int64, device=device)


class WeightDraw(LoneDraw):
    """For attention's weights: pointwise work on positions, of which a strip can compute its own part."""

    def _numbers(self, seed: Node, sizes: list[Any], place: Node) -> Node:
        like = place.all_input_nodes[0]
        count = _number(example(like).numel(), place, aten.sym_numel.default, like)
        call = functools.partial(call_before, place)
        positions = call(aten.arange.default, count, dtype=torch.int64, device=example(like).device)
        state = call(aten.add.Tensor, call(aten.mul.Tensor, call(aten.view.default, positions, sizes), STEP), seed)
        for shift, factor in MIXING:
            state = call(aten.mul.Tensor, call(aten.bitwise_xor.Tensor, state, _high_bits(state, shift, place)), factor)
        whole = call(aten._to_copy.default, _high_bits(state, 40, place), dtype=torch.float32)
        return call(aten.mul.Tensor, whole, 2**-24)


def _high_bits(state: Node, shift: int, place: Node) -> Node:
    shifted = call_before(place, aten.bitwise_right_shift.Tensor_Scalar, state, shift)
    return call_before(place, aten.bitwise_and.Scalar, shifted, (1 << 64 - shift) - 1)


def _number(value: Any, place: Node, query: OpOverload, *args: Any) -> Any:
    if not isinstance(value, torch.SymInt):
        return value
    node = call_before(place, query, *args)
    node.meta.pop("recompute", None)
    return node


def _take_place_of(node: Node, by: Node) -> None:
    """With its layout, which the views that follow were traced for."""
    by.meta = dict(node.meta)
    replace(node, by)


def _arguments_of(node: Node) -> dict[str, Any]:
    parameters = schema_of(node.target).arguments  # type: ignore[arg-type]
    defaults = {parameter.name: parameter.default_value for parameter in parameters}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


torch.library.register_fake(SEED, lambda device: torch.empty(1, dtype=torch.int64, device=device))
torch.library.register_fake(UNIFORM, lambda seed, _draw, sizes: seed.new_empty(sizes, dtype=torch.float32))
