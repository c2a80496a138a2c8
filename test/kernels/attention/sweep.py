"""Compares attention of random sizes, widths, masks and scores, and its gradients, with float64.

It needs a GPU, or imitates one.

PYTHONPATH=python:test python -m kernels.attention.sweep FIRST COUNT [--sm 90]
"""

import argparse
import os
import random
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

import cupola
from kernels.attention.cases import MASKS, Sizes, added, attend, exact, filled, placed, training

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]
# A name, the program, and the same for float64.
Spelling = tuple[str, Attention, Attention]


def dot_product(draw: random.Random, sizes: Sizes, lengths: Tensor) -> Spelling:
    name, mask = draw.choice(list(MASKS.items()))
    return (
        name,
        lambda q, k, v: attend(q, k, v, mask(q, k, lengths)),
        lambda q, k, v: exact(q, k, v, mask(q.to(sizes.dtype), k, lengths)),
    )


def written_out(draw: random.Random, sizes: Sizes, lengths: Tensor) -> Spelling:
    cap = draw.choice([2.0, 30.0, 50.0])

    def program(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = (x.repeat_interleave(sizes.group, 1) for x in (k, v))
        scores = torch.tanh(q @ k.mT * sizes.width**-0.5 / cap) * cap + added(q, filled(q, k, lengths), -1e4)
        return scores.softmax(-1, dtype=torch.promote_types(q.dtype, torch.float32)).to(q.dtype) @ v

    return f"written out, capped at {cap}", program, program


def flex(draw: random.Random, sizes: Sizes, lengths: Tensor) -> Spelling:
    heads, device, reach = sizes.key_heads * sizes.group, lengths.device, draw.randint(1, sizes.keys)
    table, sinks = torch.randn(heads, 17, device=device), torch.randn(heads, 1, device=device)
    document = torch.arange(sizes.keys, device=device) // reach
    past = sizes.keys - sizes.queries
    masks: dict[str, Callable[..., Tensor]] = {
        "causal": lambda b, h, i, j: j <= i + past,
        "window": lambda b, h, i, j: (j <= i + past) & (j > i + past - reach),
        "prefix": lambda b, h, i, j: (j <= i + past) | (j < lengths[b]),
        "documents": lambda b, h, i, j: document[i + past] == document[j],
    }
    scores: dict[str, Callable[..., Tensor]] = {
        "plain": lambda s, b, h, i, j: s,
        "capped": lambda s, b, h, i, j: 3 * torch.tanh(s / 3),
        "slopes": lambda s, b, h, i, j: s - (i + past - j).abs() * (h + 1) / 64,
        "table": lambda s, b, h, i, j: s + table[h, (i + past - j).clamp(-8, 8) + 8],
    }
    (mask_name, keep), (score_name, score) = draw.choice(list(masks.items())), draw.choice(list(scores.items()))
    has_sinks = draw.random() < 0.3
    blocks = create_block_mask(keep, sizes.batch, None, sizes.queries, sizes.keys, device)

    def program(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        result, more = flex_attention(q, k, v, score, blocks, enable_gqa=True, return_aux=AuxRequest(lse=True))
        return (result * (more.lse - sinks).sigmoid()[..., None]).to(q.dtype) if has_sinks else result

    return f"flex, {mask_name}, {score_name}{', sinks' * has_sinks}", program, program


def error_ratio(seed: int, where: Any) -> tuple[float, str]:
    """Our distance from float64 over the library's, for the worst of the result and the gradients."""
    draw = random.Random(seed)
    # The host run is thousands of times slower.
    longest = 400 if where == "cuda" else 150
    queries = draw.choice([1, draw.randint(2, 16), draw.randint(17, longest)])
    keys = queries + draw.choice([1, draw.randint(2, longest), draw.randint(longest, longest**2 // 55)])
    width = draw.choice([32, 64, 72, 80, 96, 128, 256, 8 * draw.randint(1, 32)])
    dtype = draw.choice([torch.bfloat16, torch.float16, torch.float32])
    sizes = Sizes(
        draw.randint(1, longest // 70), draw.randint(1, 2), draw.choice([1, 2, 4, 7]), queries, keys, width, dtype
    )
    spell = draw.choice([dot_product, dot_product, written_out, flex, flex])
    # Torch refuses to differentiate flex attention of CPU tensors.
    trains = draw.random() < 0.6 and (where == "cuda" or spell is not flex)
    options = {"batch_invariant": draw.random() < 0.2}
    settings = {"dynamic": draw.random() < 0.3, "options": options}

    def outcome(program: Callable[..., Tensor], *operands: Tensor) -> list[Tensor]:
        return training(program, operands, gradient) if trains else [program(*operands)]

    with placed(where) as device:
        torch.compiler.reset()
        q, k, v = sizes.operands(device)
        lengths = torch.tensor([draw.randint(queries, keys) for _ in range(sizes.batch)], device=device)
        name, program, in_float64 = spell(draw, sizes, lengths)
        gradient = torch.randn_like(q)
        ours = outcome(torch.compile(program, backend="cupola", fullgraph=True, **settings), q, k, v)
        assert "attention" in [kernel.kind for kernel in cupola.explain(program, (q, k, v), options=options).kernels]
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
            theirs = outcome(program, q, k, v)
        wanted = outcome(in_float64, q.double(), k.double(), v.double())
    ratios = [(a - c).norm() / (b - c).norm().clamp(min=1e-9) for a, b, c in zip(ours, theirs, wanted, strict=True)]
    return float(torch.stack(ratios).max()), f"{name} {sizes} {settings}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--sm", type=int)
    options = parser.parse_args()
    os.environ["CUPOLA_ATTENTION"] = "cupola"
    failures = 0
    for seed in range(options.first, options.first + options.count):
        ratio, case = error_ratio(seed, options.sm or "cuda")
        failures += not ratio <= 2
        print(f"{seed}: {ratio:.2f} {'' if ratio <= 2 else 'FAILED '}{case}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
