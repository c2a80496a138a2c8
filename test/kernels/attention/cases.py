"""Attention under the masks and biases that models use, and what float64 makes of it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from host_cuda import imitating


@dataclass(frozen=True)
class Sizes:
    batch: int
    key_heads: int
    group: int
    queries: int
    keys: int
    width: int
    dtype: torch.dtype = torch.bfloat16

    def operands(self, device: str) -> list[Tensor]:
        """As they come from a projection, with the heads inside the positions."""
        lengths = (self.queries, self.key_heads * self.group), (self.keys, self.key_heads), (self.keys, self.key_heads)
        return [
            torch.randn(self.batch, length, heads, self.width).to(device, self.dtype).transpose(1, 2)
            for length, heads in lengths
        ]


@contextlib.contextmanager
def placed(where: Any, **settings: Any) -> Iterator[str]:
    """Gives the tensors' device, for the CPU, a GPU or the host run of that architecture."""
    torch.manual_seed(0)
    with contextlib.nullcontext() if where in ("cpu", "cuda") else imitating(where, **settings), torch.no_grad():
        yield "cuda" if where == "cuda" else "cpu"


def places(x: Tensor) -> Tensor:
    return torch.arange(x.shape[2], device=x.device)


def distances(q: Tensor, k: Tensor) -> Tensor:
    return places(k) - places(q)[:, None]


def filled(q: Tensor, k: Tensor, lengths: Tensor) -> Tensor:
    """The queries are the last tokens of a cache that holds so many."""
    return places(k) <= lengths[:, None, None, None] + places(q)[:, None] - q.shape[2]


def added(q: Tensor, mask: Tensor, fill: float) -> Tensor:
    return torch.where(mask, 0, fill).to(q.dtype)


def slopes(q: Tensor, k: Tensor) -> Tensor:
    heads = torch.arange(q.shape[1], device=q.device)[None, :, None, None]
    return (distances(q, k).abs() * -0.03 * (heads + 1)).to(q.dtype)


Mask = Callable[[Tensor, Tensor, Tensor], Tensor | None]

MASKS: dict[str, Mask] = {
    "none": lambda q, k, lengths: None,
    "filled": filled,
    "window": lambda q, k, lengths: filled(q, k, lengths) & ~filled(q, k, lengths - 70),
    "padded": lambda q, k, lengths: (places(k) < lengths[:, None])[:, None, None, :],
    "lowest": lambda q, k, lengths: added(q, filled(q, k, lengths), torch.finfo(q.dtype).min),
    "large": lambda q, k, lengths: added(q, filled(q, k, lengths), -65504),
    "slopes": lambda q, k, lengths: slopes(q, k),
    "slopes_filled": lambda q, k, lengths: slopes(q, k) + added(q, filled(q, k, lengths), -torch.inf),
    "by_head": lambda q, k, lengths: filled(q, k, lengths) & (slopes(q, k) > -3),
}


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, **settings: Any) -> Tensor:
    """With repeated heads, as transformers calls it."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, **settings)


def exact(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, scale: float | None = None) -> Tensor:
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.double() @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    is_blank = scores.isneginf().all(-1, keepdim=True)
    return (scores.masked_fill(is_blank, 0).softmax(-1) * ~is_blank) @ v


def assert_near(ours: Tensor, wanted: Tensor) -> None:
    """The weights and the result are each rounded once, and the values are of size one."""
    epsilon = torch.finfo(ours.dtype).eps
    torch.testing.assert_close(ours.double(), wanted, rtol=epsilon, atol=epsilon)


def training(program: Callable[..., Tensor], operands: Sequence[Tensor], gradient: Tensor) -> list[Tensor]:
    """The result, and then the gradients of the operands."""
    with torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in operands]
        result = program(*leaves)
        return [result.detach(), *torch.autograd.grad(result, leaves, gradient.to(result.dtype))]


def assert_gradients_near(
    ours: Callable[..., Tensor], wanted: Callable[..., Tensor], operands: Sequence[Tensor], fp32_error: float = 1e-6
) -> None:
    """`wanted` is given float64."""
    query, _, value, *_ = operands
    gradient = torch.randn(*query.shape[:-1], value.shape[-1]).to(query)
    epsilon = max(torch.finfo(query.dtype).eps, fp32_error)
    pairs = zip(
        training(ours, operands, gradient), training(wanted, [x.double() for x in operands], gradient), strict=True
    )
    errors = [float((mine - other).norm() / other.norm()) for mine, other in pairs]
    assert all(error <= epsilon for error in errors), errors
