"""Compiles a small transformer, and compares its inference and its training with eager's."""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import cupola

Step = Callable[[nn.Module, Tensor], list[Tensor]]


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.Parameter(torch.ones(width))
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.mix = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.Parameter(torch.ones(width))
        self.up = nn.Linear(width, 6 * width, bias=False)
        self.down = nn.Linear(3 * width, width, bias=False)

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        qkv = self.qkv(rms_norm(x, self.attention_norm))
        q, k, v = qkv.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(rotate(q, angles), rotate(k, angles), v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        gate, up = self.up(rms_norm(x, self.mlp_norm)).chunk(2, -1)
        return torch.add(x, self.down(F.silu(gate) * up))


class Transformer(nn.Module):
    def __init__(self, words: int, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.head_width = width // heads
        self.embedding = nn.Embedding(words, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.norm = nn.Parameter(torch.ones(width))
        self.head = nn.Linear(width, words, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        frequencies = 1e4 ** -(torch.arange(0, self.head_width, 2, device=tokens.device) / self.head_width)
        angles = torch.arange(tokens.shape[1], device=tokens.device)[:, None] * frequencies
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, angles)
        return F.log_softmax(self.head(rms_norm(x, self.norm)), -1)


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * weight


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    low, high = x.chunk(2, -1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), -1)


@dataclass
class Row:
    step: str
    eager: float  # In milliseconds.
    compiled: float
    distance: float  # Of Cupola's result from eager's, relative to its size.
    tolerance: float  # What rounding explains.

    @property
    def agrees(self) -> bool:
        return self.distance < self.tolerance


def infer(model: nn.Module, tokens: Tensor) -> list[Tensor]:
    with torch.no_grad():
        return [model(tokens)]


def train(model: nn.Module, tokens: Tensor) -> list[Tensor]:
    loss = F.nll_loss(model(tokens)[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())
    return list(torch.autograd.grad(loss, list(model.parameters())))


def milliseconds(step: Step, model: nn.Module, tokens: Tensor) -> float:
    began = time.perf_counter()
    step(model, tokens)
    torch.get_device_module(tokens.device).synchronize()
    return 1e3 * (time.perf_counter() - began)


def compare(name: str, step: Step, model: nn.Module, tokens: Tensor, tolerance: float) -> Row:
    both = model, cast(nn.Module, torch.compile(model, backend="cupola"))
    expected, found = (torch.cat([x.float().flatten() for x in step(each, tokens)]) for each in both)
    distance = ((found - expected).norm() / expected.norm()).item()
    # They take turns, so that other work on the machine slows both alike.
    turns = [[milliseconds(step, each, tokens) for each in both] for _ in range(15)]
    eager, compiled = map(statistics.median, zip(*turns, strict=True))
    return Row(name, eager, compiled, distance, tolerance)


def show(rows: list[Row]) -> None:
    print(f"{'':<10}{'eager':>12}{'Cupola':>12}{'speed-up':>10}  same results")
    for row in rows:
        verdict = f"yes, within {row.distance:.0e}" if row.agrees else f"NO, off by {row.distance:.0e}"
        print(f"{row.step:<10}{row.eager:>9.2f} ms{row.compiled:>9.2f} ms{row.eager / row.compiled:>9.2f}x  {verdict}")
    if wrong := [row.step for row in rows if not row.agrees]:
        raise SystemExit(f"in {' and '.join(wrong)} that is more than rounding explains")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--explain", action="store_true", help="first list each kernel, with its time")
    options = parser.parse_args()
    torch.manual_seed(0)
    if torch.cuda.is_available():
        hardware, tolerance = torch.cuda.get_device_name(), 2e-2
        model = Transformer(words=8192, width=768, heads=12, layers=4).to("cuda", torch.bfloat16)
        tokens = torch.randint(8192, (16, 1024), device="cuda")
    else:
        hardware, tolerance = f"{torch.get_num_threads()} CPU threads", 1e-5
        model = Transformer(words=1024, width=128, heads=4, layers=2)
        tokens = torch.randint(1024, (8, 128))

    if options.explain:
        with torch.no_grad():
            print(cupola.explain(model, (tokens,), measure=True), end="\n\n")
    print(f"A transformer of {len(model.blocks)} layers over {tokens.numel():,} tokens, on {hardware}\n", flush=True)
    # A gradient has been rounded on its way through both passes.
    steps = ("inference", infer, tolerance), ("training", train, 2 * tolerance)
    show([compare(name, step, model, tokens, allowed) for name, step, allowed in steps])


if __name__ == "__main__":
    main()
