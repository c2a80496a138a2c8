"""Whether a process grows as it calls compiled functions: many times at one shape, then once at each of many shapes.

It prints the resident memory and the bytes that malloc has handed out, after a warm-up and after each fifth of the run.
On a GPU it adds what torch's allocator has handed out.
"""

import argparse
import ctypes
import gc
import re
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

import torch
import torch.nn.functional as F

import cupola

WIDTH = 32


class MallocInfo(ctypes.Structure):
    _fields_: ClassVar = [
        ("before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("in_use", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    ]


def program(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return F.layer_norm(F.gelu(x @ w) + x, (WIDTH,)).softmax(1).square().mean()


def report(label: str, device: str) -> None:
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    heap = mallinfo()
    resident = int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
    line = f"{label:<18}resident {resident:7.1f} MiB   malloc {(heap.in_use + heap.mapped) / 2**20:7.2f} MiB"
    if device == "cuda":
        line += f"   GPU {torch.cuda.memory_allocated() / 2**20:7.2f} MiB"
    print(f"{line}   kernels compiled {cupola.stats()['kernels_compiled']}", flush=True)


def follow(step: Callable[[int], None], count: int, unit: str, device: str) -> None:
    for i in range(count):
        step(i)
        if i + 1 == count // 20 or (i + 1) % (count // 5) == 0:
            report(f"{i + 1:,} {unit}", device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"])
    parser.add_argument("--calls", type=int, default=100_000, help="each is a forward and a backward pass")
    parser.add_argument("--shapes", type=int, default=5_000)
    arguments = parser.parse_args()
    if min(arguments.calls, arguments.shapes) < 20:
        parser.error("--calls and --shapes must be at least 20")
    data = torch.randn(arguments.shapes + 2, WIDTH, device=arguments.device)
    weight = torch.randn(WIDTH, WIDTH, device=arguments.device, requires_grad=True)
    compiled = torch.compile(program, backend=cupola.backend, fullgraph=True, dynamic=True)

    def train(rows: int) -> None:
        compiled(data[:rows].clone(), weight).backward()

    follow(lambda _: train(8), arguments.calls, "calls", arguments.device)
    # In a shuffled order, so that large tensors come as early as small ones.
    sizes = (torch.randperm(arguments.shapes) + 2).tolist()
    follow(lambda i: train(sizes[i]), arguments.shapes, "shapes", arguments.device)


if __name__ == "__main__":
    main()
