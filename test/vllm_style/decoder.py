"""A Llama-like decoder over a flat batch of tokens."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.functional import linear

from vllm_style.attention import attention


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    intermediate: int
    vocabulary: int
    context: int

    @property
    def head(self) -> int:
        return self.hidden // self.heads


TINY = Shape(layers=3, hidden=64, heads=4, kv_heads=2, intermediate=96, vocabulary=211, context=256)
LLAMA_1B = Shape(layers=16, hidden=2048, heads=32, kv_heads=8, intermediate=8192, vocabulary=128256, context=256)


def normalize(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(weight.dtype) * weight


def add_and_normalize(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x.float() + residual
    return normalize(total, weight), total.to(x.dtype)


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    cos, sin = turns.unsqueeze(1).chunk(2, -1)
    low, high = x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


@torch.library.custom_op("vllm_style::add_and_normalize_", mutates_args=["x", "residual"])
def add_and_normalize_(x: Tensor, residual: Tensor, weight: Tensor) -> None:
    for old, new in zip((x, residual), add_and_normalize(x, residual, weight), strict=True):
        old.copy_(new)


@torch.library.custom_op("vllm_style::rotate_", mutates_args=["query", "key"])
def rotate_(query: Tensor, key: Tensor, turns: Tensor) -> None:
    for x in (query, key):
        x.copy_(rotate(x, turns))


def _matrix(rows: int, columns: int, dtype: torch.dtype) -> nn.Parameter:
    return nn.Parameter(torch.empty(rows, columns, dtype=dtype).normal_(std=columns**-0.5), requires_grad=False)


class Norm(nn.Module):
    def __init__(self, shape: Shape, dtype: torch.dtype, custom_ops: bool) -> None:
        super().__init__()
        self.custom_ops = custom_ops
        self.weight = nn.Parameter(torch.empty(shape.hidden, dtype=dtype).uniform_(0.5, 1.5), requires_grad=False)

    def forward(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        if residual is None:
            return normalize(x, self.weight), x
        if not self.custom_ops:
            return add_and_normalize(x, residual, self.weight)
        add_and_normalize_(x, residual, self.weight)
        return x, residual


class Layer(nn.Module):
    def __init__(self, name: str, shape: Shape, dtype: torch.dtype, custom_ops: bool) -> None:
        super().__init__()
        self.name, self.head, self.custom_ops = name, shape.head, custom_ops
        self.widths = [shape.hidden, shape.kv_heads * shape.head, shape.kv_heads * shape.head]
        self.attention_norm, self.mlp_norm = Norm(shape, dtype, custom_ops), Norm(shape, dtype, custom_ops)
        self.qkv = _matrix(sum(self.widths), shape.hidden, dtype)
        self.out = _matrix(shape.hidden, shape.hidden, dtype)
        self.gate_up = _matrix(2 * shape.intermediate, shape.hidden, dtype)
        self.down = _matrix(shape.hidden, shape.intermediate, dtype)

    def forward(self, x: Tensor, residual: Tensor | None, positions: Tensor, turns: Tensor) -> tuple[Tensor, Tensor]:
        x, residual = self.attention_norm(x, residual)
        tokens = positions.shape[0]
        query, key, value = (part.view(tokens, -1, self.head) for part in linear(x, self.qkv).split(self.widths, -1))
        turns = turns.index_select(0, positions)
        if self.custom_ops:
            rotate_(query, key, turns)
        else:
            query, key = rotate(query, turns), rotate(key, turns)
        attended = torch.empty(tokens, self.widths[0], dtype=x.dtype, device=x.device).view(tokens, -1, self.head)
        attention(query, key, value, attended, self.name)
        x, residual = self.mlp_norm(linear(attended.view(-1, self.widths[0]), self.out), residual)
        gate, up = linear(x, self.gate_up).chunk(2, -1)
        return linear(F.silu(gate) * up, self.down), residual


class Decoder(nn.Module):
    """Has random weights. With `custom_ops`, norms and rotary are opaque operators that work in place."""

    turns: Tensor

    def __init__(self, shape: Shape, dtype: torch.dtype, device: str, *, custom_ops: bool = False) -> None:
        super().__init__()
        self.shape, self.layer_names = shape, [f"layers.{number}" for number in range(shape.layers)]
        with torch.device(device):
            self.embedding = _matrix(shape.vocabulary, shape.hidden, dtype)
            self.layers = nn.ModuleList(Layer(name, shape, dtype, custom_ops) for name in self.layer_names)
            self.norm = Norm(shape, dtype, custom_ops)
            self.unembedding = _matrix(shape.vocabulary, shape.hidden, dtype)
            angles = torch.arange(shape.context)[:, None] * 1e4 ** -(torch.arange(0, shape.head, 2) / shape.head)
            self.register_buffer("turns", torch.cat([angles.cos(), angles.sin()], -1).to(dtype))

    def forward(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        x, residual = F.embedding(token_ids, self.embedding), None
        for layer in self.layers:
            x, residual = layer(x, residual, positions, self.turns)
        hidden: Tensor = self.norm(x, residual)[0]
        return hidden
