"""Does a row's result keep its bits when the batch around it changes?

    python invariance.py --backends eager inductor cupola [--device cpu] [--deterministic]

Each program maps rows to rows. One probe row is placed first and last in batches of several
sizes, compiled once per size and once with a dynamic batch. A cell counts the distinct results
for that row: 1 means batch invariant. The last backend is judged.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

BATCHES = (1, 3, 64, 1024)
Program = Callable[[Tensor], Tensor]

PROGRAMS: dict[str, tuple[int, Program]] = {
    "rms_norm_128": (128, lambda x: F.rms_norm(x, (128,))),
    "layer_norm_768": (768, lambda x: F.layer_norm(x, (768,))),
    "rms_norm_4096": (4096, lambda x: F.rms_norm(x, (4096,))),
    "mean_14336": (14336, lambda x: x.mean(-1)),
    "log_softmax_50257": (50257, lambda x: x.log_softmax(-1)),
    "softmax_128256": (128256, lambda x: x.softmax(-1)),
    "cumsum_32000": (32000, lambda x: x.cumsum(-1)),
    "pool_over_tokens": (512 * 64, lambda x: x.view(-1, 512, 64).mean(1)),
}


def distinct_results(program: Program, width: int, backend: str, device: str) -> int:
    probe = torch.randn(width, generator=torch.Generator().manual_seed(0)).to(device) * 3
    seen = set()
    for dynamic in (False, True):
        torch._dynamo.reset()
        run = (
            program if backend == "eager" else torch.compile(program, backend=backend, fullgraph=True, dynamic=dynamic)
        )
        for batch in BATCHES:
            rows = torch.randn(batch, width, device=device)
            rows[0] = rows[-1] = probe
            result = run(rows)
            torch.testing.assert_close(result[0], program(probe[None])[0], rtol=1e-3, atol=1e-2)
            seen |= {tuple(result[i].reshape(-1).view(torch.int32).tolist()) for i in (0, -1)}
    return len(seen)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backends", nargs="+", default=["eager", "inductor", "cupola"])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--deterministic", action="store_true", help="turn on torch.use_deterministic_algorithms")
    options = parser.parse_args()
    torch.use_deterministic_algorithms(options.deterministic, warn_only=True)

    print(f"{'distinct results':<20}", *(f"{b:>10}" for b in options.backends))
    invariant = 0
    for name, (width, program) in PROGRAMS.items():
        counts = [distinct_results(program, width, b, options.device) for b in options.backends]
        print(f"{name:<20}", *(f"{c:>10}" for c in counts), flush=True)
        invariant += counts[-1] == 1
    print(f"{options.backends[-1]}: {invariant}/{len(PROGRAMS)} programs are batch invariant")
    return int(invariant < len(PROGRAMS))


if __name__ == "__main__":
    sys.exit(main())
