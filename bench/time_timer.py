"""Compares the tuner's clock with the profiler's, on short CUDA kernels.

python time_timer.py
"""

from __future__ import annotations

import functools
import statistics
import sys

import torch

from cupola import _C


def main() -> int:
    print(f"{'elements':>10}{'profiler us':>13}{'tuner us':>10}")
    close = True
    for power in (10, 16, 20, 21, 22, 23, 24, 26):
        torch.compiler.reset()
        x = torch.randn(1 << power, device="cuda")
        work = functools.partial(torch.compile(torch.sigmoid, backend="cupola"), x)
        work()
        # The profiler slows the events that the tuner reads, so each clock gets calls of its own.
        timed = 1e3 * statistics.median(_C.time_calls(work, None, "cuda", 0, 5, True))
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            _C.time_calls(work, None, "cuda", 0, 5, True)
        profiled = statistics.median(event.device_time for event in profile.events() or [] if "sigmoid" in event.name)
        close &= abs(timed - profiled) <= max(1, profiled / 10)
        print(f"{len(x):10}{profiled:13.1f}{timed:10.1f}")
    return int(not close)


if __name__ == "__main__":
    sys.exit(main())
