"""Time whole models, backend beside backend: start-up, step time and peak memory.

    python time_models.py --backends eager aot_eager inductor cupola [-k bert] [--warm] [--json out.json]

A backend is NAME or NAME:MODE. Each run is a new process, forked after the imports, with empty
cache folders; --warm adds a second process on the caches that the first left.
"first" is the wall time of the first step. "peak" is allocated memory; compare modes that replay by "reserved".
"error" is the sixth step's relative distance from the first backend's: of a gradient where the
model trains, else of its output. Dropout makes it large for bert_train; bert_train_exact has none.
aot_eager's "first" is the cost of tracing alone, which every backend pays when it starts cold.
"""

from __future__ import annotations

import argparse
import atexit
import json
import multiprocessing
import os
import runpy
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # imports must not start CUDA before the fork

import torch

CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUPOLA_CACHE_DIR", "CUDA_CACHE_PATH")


def run_here(options: argparse.Namespace, model: str, backend: str, caches: Path) -> None:
    os.environ.update({variable: str(caches / variable) for variable in CACHE_VARIABLES})
    torch.set_num_threads(1)  # renews the pool here, where autograd's threads would race to do it
    name, _, mode = backend.partition(":")
    device, on_gpu = torch.get_device_module(options.device), options.device == "cuda"
    torch.manual_seed(0)
    with torch.device(options.device):
        build = runpy.run_path(str(options.workloads))["MODELS"][model]
        step = build(
            lambda f: f if name == "eager" else torch.compile(f, backend=name, mode=mode or None, dynamic=False)
        )

    def seconds_per_step(steps: int) -> float:
        device.synchronize()
        began = time.perf_counter()
        for _ in range(steps):
            step()
        device.synchronize()
        return (time.perf_counter() - began) / steps

    began = time.perf_counter()
    step()
    device.synchronize()
    first = time.perf_counter() - began
    seconds_per_step(4)
    output = step().float().cpu()
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    ms = 1e3 * statistics.median(seconds_per_step(options.steps) for _ in range(7))
    peak = torch.cuda.max_memory_allocated() / 2**20 if on_gpu else 0
    # Only this counts a CUDA graph's temporaries.
    reserved = torch.cuda.max_memory_reserved() / 2**20 if on_gpu else 0
    torch.save({"first": first, "ms": ms, "peak": peak, "reserved": reserved, "output": output}, caches / "result.pt")
    atexit._run_exitfuncs()  # a forked child skips them, and would wait on a backend's compile workers


def run_fresh(options: argparse.Namespace, model: str, backend: str, caches: Path) -> dict[str, Any] | None:
    child = multiprocessing.get_context("fork").Process(target=run_here, args=(options, model, backend, caches))
    child.start()
    child.join()
    if child.exitcode:
        print(f"{model} {backend} failed with exit code {child.exitcode}", flush=True)
        return None
    return dict(torch.load(caches / "result.pt"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backends", nargs="+", default=["eager", "inductor", "cupola"])
    parser.add_argument("--workloads", type=Path, default=Path(__file__).with_name("models.py"))
    parser.add_argument("-k", nargs="+", default=[""], help="keep names that hold one of these words")
    parser.add_argument("--warm", action="store_true")
    parser.add_argument("--steps", type=int, default=10, help="in each of the seven timings")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    torch.set_num_threads(1)  # a thread pool does not survive the fork

    print(f"{'model':<18}{'backend':<26}{'step ms':>9}{'peak MiB':>10}{'reserved':>10}", end="")
    print(f"{'first s':>9}{'warm s':>8}{'error':>9}")
    failed = False
    rows: dict[str, dict[str, Any]] = {}
    for model in runpy.run_path(str(options.workloads))["MODELS"]:
        reference = None
        for backend in options.backends if any(word in model for word in options.k) else []:
            caches = Path(tempfile.mkdtemp())
            cold = run_fresh(options, model, backend, caches)
            warm = (
                run_fresh(options, model, backend, caches) if cold and options.warm and "eager" not in backend else None
            )
            shutil.rmtree(caches, ignore_errors=True)
            if not cold:
                failed = True
                continue
            reference = cold["output"] if reference is None else reference
            error = (cold["output"] - reference).norm() / reference.norm()
            warm_s = f"{warm['first']:8.1f}" if warm else f"{'-':>8}"
            print(
                f"{model:<18}{backend:<26}{cold['ms']:9.3f}{cold['peak']:10.0f}{cold['reserved']:10.0f}"
                f"{cold['first']:9.1f}{warm_s}{error:9.1e}",
                flush=True,
            )
            figures = {key: cold[key] for key in ("ms", "peak", "reserved", "first")}
            rows.setdefault(model, {})[backend] = figures | {
                "warm": warm["first"] if warm else None,
                "error": error.item(),
            }
            if options.json:
                options.json.write_text(json.dumps(rows, indent=1))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
