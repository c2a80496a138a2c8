"""Serve a Llama-sized decoder the way vLLM does, with Cupola and with Inductor compiling its pieces.

    python serving.py [--device cpu --shape tiny] [--only speed|invariance] [--profile]

The loop is the one in test/vllm_style: traced once, cut at attention, continuous batching, and CUDA graphs
for the whole model when a step only decodes, else for each piece. Weights are random, in bfloat16.
Inductor has vLLM's settings, combo kernels among them. Both share the attention kernel.

"speed" is new tokens per second of wall time, prefill included: the median of runs that take turns.
"error" is the relative distance of a request's first logits from eager's.
"invariance" swaps in a batch-invariant matmul, and counts the distinct results of one request across batches.
The exit status is 1 if Cupola is slower anywhere, or not invariant.
"""

from __future__ import annotations

import argparse
import random
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch._inductor import standalone_compile
from torch.fx import GraphModule

from cupola._integrations.pieces import PieceCompiler, compiler_config

sys.path.append(str(Path(__file__).resolve().parents[1] / "test"))

from vllm_style.decoder import LLAMA_1B, TINY, Decoder
from vllm_style.engine import Engine, Request
from vllm_style.invariance import batch_invariant_matmul
from vllm_style.piecewise import Manager, Range, TracedModel
from vllm_style.runner import Runner

SHAPES = {"llama-1b": LLAMA_1B, "tiny": TINY}
VLLM_SETTINGS = dict.fromkeys(
    ["enable_auto_functionalized_v2", "size_asserts", "alignment_asserts", "scalar_asserts"], False
)
LARGEST_ERROR = 0.25  # Rounding to bfloat16 gives a few per cent, and a wrong result about 1.


class InductorCompiler:
    def initialize_cache(self, cache_dir: str, disable_cache: bool) -> None:
        """Nothing is saved."""

    def compile(
        self, graph: GraphModule, inputs: list[Any], config: dict[str, Any], span: Range, key: str
    ) -> tuple[Callable[..., Any], None]:
        return standalone_compile(graph, inputs, dynamic_shapes="from_graph", options={"config_patches": config}), None


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.on_gpu = options, options.device == "cuda"
        self.model = Decoder(SHAPES[options.shape], torch.bfloat16, options.device)
        self.traced = TracedModel(self.model, options.most_tokens)

    def engine(self, backend: str, *, batch_invariant: bool = False) -> Engine:
        began = time.perf_counter()
        if backend == "cupola":
            manager = Manager(PieceCompiler(), VLLM_SETTINGS | compiler_config({}, batch_invariant=batch_invariant))
        else:
            combos = dict.fromkeys(
                ["combo_kernels", "benchmark_combo_kernel"], self.on_gpu and not self.options.no_combos
            )
            manager = Manager(InductorCompiler(), VLLM_SETTINGS | combos)
        pieces = manager.compile(self.traced, [Range(1, self.options.most_tokens)])
        runner = Runner(self.model, max(self.options.sequences), self.options.most_tokens, self.traced, pieces)
        if self.on_gpu:
            runner.capture(sorted({*self.options.sequences, self.options.prompt}))
        seconds = time.perf_counter() - began
        print(f"{backend}: {manager.compiled} of {len(pieces)} pieces compiled, ready in {seconds:.1f} s")
        return Engine(runner)

    def requests(self, count: int, new_tokens: int, *, keeps_logits: bool = False) -> list[Request]:
        words, chance = range(self.model.shape.vocabulary), random.Random(count)
        return [
            Request(chance.choices(words, k=self.options.prompt), new_tokens, 0, keeps_logits) for _ in range(count)
        ]

    def is_invariant(self) -> bool:
        (probe,) = self.requests(1, 8, keeps_logits=True)
        seen = set()
        with batch_invariant_matmul(torch.device(self.options.device)):
            engine = self.engine("cupola", batch_invariant=True)
            for count in sorted({1, 2, 7, *self.options.sequences}):
                others = self.requests(count - 1, 8)
                for place in {0, count - 1}:
                    logits = engine.generate([*others[:place], probe, *others[place:]])[place].logits
                    assert logits is not None
                    assert logits.isfinite().all()
                    seen.add(logits.view(torch.int16).cpu().numpy().tobytes())
        print(f"invariance: {len(seen)} distinct result(s), in batches of 1 to {count} sequences")
        return len(seen) == 1

    def is_as_fast(self) -> bool:
        engines = {backend: self.engine(backend) for backend in ("inductor", "cupola")}
        self.check(engines)
        print(f"{'sequences':>9}{'inductor':>12}{'spread':>8}{'cupola':>12}{'spread':>8}{'ratio':>8}   (tokens/s)")
        ratios = []
        for count in self.options.sequences:
            requests = self.requests(count, self.options.new_tokens)
            for engine in engines.values():
                engine.generate(requests)
            speeds: dict[str, list[float]] = {backend: [] for backend in engines}
            for turn in range(self.options.runs):
                for backend in sorted(engines, reverse=turn % 2 == 1):
                    began = time.perf_counter()
                    engines[backend].generate(requests)
                    speeds[backend].append(count * self.options.new_tokens / (time.perf_counter() - began))
            medians = {backend: statistics.median(runs) for backend, runs in speeds.items()}
            cells = [f"{medians[b]:12.1f}{(max(runs) - min(runs)) / medians[b]:8.1%}" for b, runs in speeds.items()]
            ratios.append(medians["cupola"] / medians["inductor"])
            print(f"{count:9}{''.join(cells)}{ratios[-1]:8.3f}")
        if self.options.profile:
            self.profile(engines)
        return min(ratios) >= 1

    def check(self, engines: dict[str, Engine]) -> None:
        (long,) = self.requests(1, 1, keeps_logits=True)
        eager = Engine(Runner(self.model, 1, self.options.most_tokens))
        errors = dict.fromkeys(engines, 0.0)
        for probe in (long, Request(long.prompt[:1], 1, keeps_logits=True)):  # A prefill's size, and a decode's.
            expected = eager.generate([probe])[0].logits
            for backend, engine in engines.items():
                logits = engine.generate([probe])[0].logits
                assert logits is not None
                assert expected is not None
                error = ((logits.float() - expected).norm() / expected.float().norm()).item()
                assert error < LARGEST_ERROR, f"{backend}'s logits are wrong: their error is {error}"
                errors[backend] = max(errors[backend], error)
        print("error:", ", ".join(f"{backend} {error:.1e}" for backend, error in errors.items()))

    def profile(self, engines: dict[str, Engine]) -> None:
        activity = torch.profiler.ProfilerActivity.CUDA if self.on_gpu else torch.profiler.ProfilerActivity.CPU
        for count in self.options.sequences:
            for backend, engine in engines.items():
                with torch.profiler.profile(activities=[activity]) as profiler:
                    engine.generate([Request([1], 4)] * count)
                print(f"{backend}'s own kernels in 4 steps of {count} sequences:")
                for event in profiler.key_averages():
                    if event.key.startswith(("fused_", "triton_")):
                        print(f"  {event.count:5} x {event.device_time_total / event.count:7.2f} us  {event.key[:80]}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--shape", default="llama-1b", choices=SHAPES)
    parser.add_argument("--sequences", type=int, nargs="+", default=[1, 16, 256])
    parser.add_argument("--prompt", type=int, default=64, help="tokens in each prompt")
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--most-tokens", type=int, default=2048, help="in one step")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--only", choices=["speed", "invariance"])
    parser.add_argument("--no-combos", action="store_true", help="turn off Inductor's combo kernels")
    parser.add_argument("--profile", action="store_true", help="also print the GPU time of each generated kernel")
    options = parser.parse_args()
    if options.prompt + max(options.new_tokens, 8) > SHAPES[options.shape].context:
        parser.error(f"a prompt and its new tokens must fit in {SHAPES[options.shape].context} positions")
    if max(options.prompt, *options.sequences) > options.most_tokens:
        parser.error("--most-tokens must be at least --prompt and each of --sequences")

    torch.manual_seed(0)
    bench = Bench(options)
    verdicts = [
        options.only == "speed" or bench.is_invariant(),
        options.only == "invariance" or bench.is_as_fast(),
    ]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
