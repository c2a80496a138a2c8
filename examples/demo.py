"""Compiles a small transformer, checks it against eager, and prints its kernels and both times."""

import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import cupola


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


def milliseconds(model: Callable[[Tensor], Tensor], tokens: Tensor) -> float:
    times = []
    for _ in range(20):
        began = time.perf_counter()
        model(tokens)
        torch.get_device_module(tokens.device).synchronize()
        times.append(time.perf_counter() - began)
    return 1e3 * statistics.median(times)


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    if torch.cuda.is_available():
        hardware, tolerance = torch.cuda.get_device_name(), 2e-2
        model = Transformer(words=8192, width=768, heads=12, layers=4).to("cuda", torch.bfloat16)
        tokens = torch.randint(8192, (16, 1024), device="cuda")
    else:
        hardware, tolerance = f"{torch.get_num_threads()} CPU threads", 1e-5
        model = Transformer(words=1024, width=128, heads=4, layers=4)
        tokens = torch.randint(1024, (8, 128))

    print(cupola.explain(model, (tokens,)))

    compiled = torch.compile(model, backend="cupola")
    expected = model(tokens).float()
    error = ((compiled(tokens).float() - expected).norm() / expected.norm()).item()
    print(f"\nrelative distance from eager: {error:.1e}")
    if not error < tolerance:
        raise SystemExit(f"that is more than the {tolerance:.0e} that rounding explains")
    print(f"on {hardware}: eager {milliseconds(model, tokens):.2f} ms, Cupola {milliseconds(compiled, tokens):.2f} ms")


if __name__ == "__main__":
    main()
