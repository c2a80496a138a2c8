"""Programs of dense matmuls and their neighbours, at any sizes.

Operands hold -1, 0 and 1, whose products add up exactly in any order, so a kernel must give eager's bits wherever the
epilogue has no transcendental function.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F


@dataclass(frozen=True)
class Sizes:
    tokens: int
    features: int
    depth: int
    dtype: torch.dtype = torch.bfloat16
    device: str = "cpu"
    tokens_across: bool = False
    weights_across: bool = False

    def signs(self, *shape, across=False):
        values = torch.randint(-1, 2, shape).to(self.device, self.dtype)
        return values.mT.contiguous().mT if across else values

    def x(self, *batches):
        return self.signs(*batches, self.tokens, self.depth, across=self.tokens_across)

    def w(self, *batches, features=None):
        return self.signs(*batches, features or self.features, self.depth, across=self.weights_across)

    def like_result(self):
        return self.signs(self.tokens, self.features)


@dataclass(frozen=True)
class Program:
    fn: Callable
    operands: Callable[[Sizes], tuple]
    exact: bool = True
    multiple: int = 1  # Of the features.


def rotate(x, cos, sin):
    heads = x.unflatten(-1, (-1, cos.shape[-1]))
    low, high = heads.chunk(2, -1)
    return heads * cos + torch.cat([-high, low], -1) * sin


def tables(s):
    return s.signs(s.tokens, 1, 64), s.signs(s.tokens, 1, 64)


def siblings(x, q, k, v, cos, sin):
    return rotate(F.linear(x, q), cos, sin), rotate(F.linear(x, k), cos, sin), F.linear(x, v)


def packed_siblings(x, w, cos, sin):
    q, k, v = F.linear(x, w).split([w.shape[0] - 128, 64, 64], -1)
    return rotate(q, cos, sin), rotate(k, cos, sin), v


def halves(x, w):
    both = F.linear(x, w)
    gate, up = both.chunk(2, -1)
    return gate.relu() * up, both


def interleaved(x, w):
    both = F.linear(x, w)
    return torch.stack([-both[:, 1::2], both[:, ::2]], -1).flatten(1) + both


def into_cache(x, w, cache, slots):
    cache.index_copy_(1, slots, F.linear(x, w).unflatten(-1, (-1, 32)).transpose(0, 1))
    return ()


def cache_operands(s):
    slots = torch.randperm(s.tokens + 5)[: s.tokens].to(s.device)
    return s.x(), s.w(), s.signs(s.features // 32, s.tokens + 5, 32), slots


def with_column_sums(x, w, mask):
    y = F.linear(x, w) * mask
    return y, y.float().sum(0)


def normed(x, gain, w, v):
    wide = x.float()
    h = gain * (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)
    return F.linear(h, w), F.linear(h, v)


def in_place(x, w, total):
    total.add_(F.linear(x, w))
    return ()


PROGRAMS = {
    "plain": Program(F.linear, lambda s: (s.x(), s.w())),
    "bias_residual": Program(
        lambda x, w, bias, rest: F.linear(x, w, bias).relu() + rest,
        lambda s: (s.x(), s.w(), s.signs(s.features), s.like_result()),
    ),
    "whole_addend": Program(
        lambda x, w, rest: torch.addmm(rest, x, w.T, beta=2, alpha=0.5), lambda s: (s.x(), s.w(), s.like_result())
    ),
    "batch_norm": Program(
        lambda x, w, mean, gain: F.batch_norm(F.linear(x, w), mean, gain.abs() + 1, gain, mean).clamp(0, 6),
        lambda s: (s.x(), s.w(), s.signs(s.features), s.signs(s.features)),
        exact=False,
    ),
    "gelu": Program(lambda x, w: F.gelu(F.linear(x, w)), lambda s: (s.x(), s.w()), exact=False),
    "gated": Program(lambda x, g, u: F.silu(F.linear(x, g)) * F.linear(x, u), lambda s: (s.x(), s.w(), s.w()), False),
    "halves": Program(halves, lambda s: (s.x(), s.w()), multiple=16),
    "interleaved": Program(interleaved, lambda s: (s.x(), s.w()), multiple=8),
    "siblings": Program(
        siblings, lambda s: (s.x(), s.w(), s.w(features=64), s.w(features=72), *tables(s)), multiple=64
    ),
    "packed_siblings": Program(
        packed_siblings, lambda s: (s.x(), s.w(features=s.features + 128), *tables(s)), multiple=64
    ),
    "added": Program(
        lambda x, w, low, up: F.linear(x, w) + F.linear(low, up) * 2,
        lambda s: (s.x(), s.w(), s.signs(s.tokens, 16), s.signs(s.features, 16, across=s.weights_across)),
    ),
    "heads_first": Program(
        lambda x, w: (F.linear(x, w) * 2).unflatten(-1, (-1, 32)).transpose(0, 1).contiguous(),
        lambda s: (s.x(), s.w()),
        multiple=32,
    ),
    "into_cache": Program(into_cache, cache_operands, multiple=32),
    "to_fp8": Program(lambda x, w: (F.linear(x, w) / 4).to(torch.float8_e4m3fn), lambda s: (s.x(), s.w())),
    "column_sums": Program(with_column_sums, lambda s: (s.x(), s.w(), s.like_result())),
    "normed": Program(normed, lambda s: (s.x(), s.signs(s.depth), s.w(), s.w(features=40)), exact=False),
    "batched": Program(lambda x, w: (x @ w.mT).relu(), lambda s: (s.x(3), s.w(3))),
    "in_place": Program(in_place, lambda s: (s.x(), s.w(), s.like_result())),
}


def assert_agrees(compiled, program, operands):
    def outcome(fn):
        own = [operand.clone() for operand in operands]
        results = fn(*own)
        return [each.float() for each in (*(results if isinstance(results, tuple) else [results]), *own)]

    tolerance = {"rtol": 0, "atol": 0} if program.exact else {"rtol": 2e-2, "atol": 5e-2}
    torch.testing.assert_close(outcome(compiled), outcome(program.fn), **tolerance)
