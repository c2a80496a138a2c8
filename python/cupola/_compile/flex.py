"""Takes a call of flex_attention, or of its backward pass, apart for backend/lowering/attention/flex.cpp."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.proxy_tensor import make_fx

from cupola._compile.decompositions import decomposition_table
from cupola._compile.fx_edits import example
from cupola._logging import logger
from cupola._torch_compat import HigherOrderOperator, OpOverload, schema_of
from cupola._torch_compat.aot_autograd import detect_fake_mode

aten = torch.ops.aten
# With a "#", they are kFlexAttention and kFlexAttentionBackward in ir/trace/builtins.h.
FORWARD, BACKWARD = "flex_attention", "flex_attention_backward"
# In the tuple that a BlockMask becomes. Later releases of torch put more items, a flag among them, before the sizes.
BLOCK_LISTS, BLOCK_SIZE, MASK = slice(2, 6), slice(-3, -1), -1
# The joint graph gives the gradients of the score, of its four coordinates, and then of what is captured.
FIRST_CAPTURED = 5


@dataclass(frozen=True)
class FlexCall:
    name: str
    tensors: list[Node]
    modify: GraphModule
    others: list[Any]  # The arguments that follow `modify`.


@dataclass(frozen=True)
class _Scattered:
    """A gradient that is zero, apart from amounts that are added at places in its flat form."""

    terms: list[tuple[Tensor, Any]] = field(default_factory=list)


class _Function(Interpreter):
    """Runs a score or mask function, or the joint graph of the first, under vmap."""

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(target, OpOverload) and target.name() == "flex_lib::zeros_and_scatter":
            return _scattered(*args)
        if any(isinstance(x, _Scattered) for x in args):
            return _combined(target, args, kwargs)
        if isinstance(target, OpOverload):
            args = tuple(map(_as_declared, args, schema_of(target).arguments))
        return target(*args, **kwargs)


def _as_declared(value: Any, parameter: Any) -> Any:
    """Vmap fails on a symbolic number in place of a tensor."""
    if not isinstance(value, torch.SymInt | torch.SymFloat) or not isinstance(parameter.type, torch.TensorType):
        return value
    number: Any = value
    return torch.scalar_tensor(number, dtype=torch.int64 if isinstance(value, torch.SymInt) else torch.float32)


def _terms_of(gradient: Tensor | _Scattered) -> list[tuple[Tensor, Any]]:
    return gradient.terms if isinstance(gradient, _Scattered) else [(gradient.reshape(()), 0)]


def _scattered(shape: Sequence[int], indices: Sequence[Tensor], gradient: Tensor | _Scattered) -> _Scattered:
    place: Any = 0
    for index, size in zip(indices, shape, strict=False):
        position = index.reshape(()).long()
        place = place * size + torch.where(position < 0, position + size, position)
    return _Scattered([(amount, place * math.prod(shape[len(indices) :]) + at) for amount, at in _terms_of(gradient)])


def _combined(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Scattered:
    if target is aten.add.Tensor and not kwargs:
        return _Scattered([term for x in args for term in _terms_of(x)])
    if target in (aten._to_copy.default, aten.view.default, aten.alias.default, aten.detach.default):
        return _Scattered(args[0].terms)
    raise NotImplementedError(f"it applies {target} to a whole tensor's gradient")


def is_flex_call(node: Node) -> bool:
    target = node.target
    return isinstance(target, HigherOrderOperator) and target.name() in (FORWARD, BACKWARD) and not node.kwargs


def as_flex_call(node: Node, module: GraphModule) -> FlexCall | None:
    """None for any other node, and for a call that no kernel would take."""
    if not is_flex_call(node):
        return None
    op: Any = node.target
    arguments: Any = node.args
    query, key, value, *middle, blocks, scale, _, for_score, for_mask = arguments
    if example(query).dtype == torch.float64:
        return None
    is_backward = op.name() == BACKWARD
    saved, graphs = (middle[:-2], middle[-2:]) if is_backward else ([], middle)
    block_size = list(blocks[BLOCK_SIZE])
    operands = list(dict.fromkeys(x for x in (*for_score, *for_mask) if isinstance(x, Node)))
    score, *joint, mask = (_Function(module.get_submodule(str(x.target))).run for x in (*graphs, blocks[MASK]))
    owners: list[int] = []

    def modify(*inputs: Any) -> list[Tensor]:
        scores, *gradients = inputs[: len(graphs)]
        given = dict(zip(operands, inputs[len(graphs) :], strict=True))
        of_score, of_mask = ([given.get(x, x) for x in captured] for captured in (for_score, for_mask))
        places = [torch.arange(size, dtype=torch.int32, device=scores.device) for size in scores.shape]
        outputs = [
            _at_each_place(lambda *at: score(*at, *of_score), 1)(scores, *places).float(),
            _at_each_place(lambda *at: mask(*at, *of_mask), 0)(*places).bool(),
        ]

        def pull_back(gradient: Tensor, *at: Tensor) -> list[Tensor]:
            return _slope_and_sums(joint[0](*at, gradient, *of_score), example(node)[3], owners, gradient)

        return [*outputs, *_at_each_place(pull_back, 2)(*gradients, scores, *places)] if joint else outputs

    mode: Any = detect_fake_mode(example(query))
    with mode, torch.no_grad():
        sizes = *example(query).shape[:3], example(key).shape[2]
        inputs = [example(query).new_empty(sizes, dtype=torch.float32) for _ in graphs]
        try:
            traced = make_fx(modify, decomposition_table(False))(*inputs, *map(example, operands))
        except Exception as error:  # Such as vmap's, of an operator that it has no rule for at symbolic sizes.
            logger.warning("%s runs unfused, since its score or mask cannot be traced: %s", op.name(), error)
            return None
    others = [operands, list(blocks[BLOCK_LISTS]), block_size, scale, *saved, *([owners] if is_backward else [])]
    return FlexCall(op.name(), [query, key, value], traced, others)


def _slope_and_sums(gradients: Any, results: Sequence[Any], owners: list[int], like: Tensor) -> list[Tensor]:
    """Of one score. `owners` gets the number of the call's result that each amount is added to."""
    gradients = list(gradients)
    outputs = [torch.zeros_like(like) if gradients[0] is None else gradients[0].float()]
    for number, (gradient, result) in enumerate(zip(gradients[FIRST_CAPTURED:], results, strict=True), 3):
        for amount, place in _terms_of(gradient) if gradient is not None and result is not None else ():
            owners.append(number)
            outputs += [amount.float(), place + torch.zeros((), dtype=torch.int64, device=like.device)]
    return outputs


def _at_each_place(function: Callable[..., Any], by_score: int) -> Any:
    """Maps a function of so many numbers for a score, and of its batch, head, query and key, over all of them."""
    for axis in reversed(range(4)):
        function = torch.vmap(function, (*[0] * by_score, *(0 if other == axis else None for other in range(4))))
    return function
