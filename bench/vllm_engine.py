"""Tokens a second from vLLM's own engine on a GPU, with Cupola's plugin and without it.

    python vllm_engine.py [--requests 1 16 256] [--runs 5]

The model has the size of Llama-1B, and random weights in bfloat16. Apart from its memory, the engine keeps vLLM's
defaults, so without the plugin Inductor compiles. Both engines are up at once, with empty caches, and take turns.
A rate is new tokens per second of wall time, prefill included, as the median of the runs.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from multiprocessing.connection import Connection

import transformers

PROMPT_TOKENS, NEW_TOKENS = 64, 192
SWITCHES = {"Inductor": "0", "Cupola": "1"}


def save_config(folder: str) -> None:
    transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        architectures=["LlamaForCausalLM"],
    ).save_pretrained(folder)


def serve(folder: str, switch: str, pipe: Connection) -> None:
    """Answers each number of requests with its rate, until that number is zero."""
    os.environ.update(CUPOLA_VLLM=switch, VLLM_CACHE_ROOT=f"{folder}/cache{switch}", VLLM_NO_USAGE_STATS="1")
    from vllm import LLM, SamplingParams

    start = time.perf_counter()
    engine = LLM(
        folder,
        load_format="dummy",
        dtype="bfloat16",
        skip_tokenizer_init=True,
        max_model_len=1024,
        kv_cache_memory_bytes=8 << 30,
        gpu_memory_utilization=0.25,
    )
    pipe.send(time.perf_counter() - start)
    sampling, draw = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True), random.Random(0)
    while requests := pipe.recv():
        prompts = [{"prompt_token_ids": draw.choices(range(100000), k=PROMPT_TOKENS)} for _ in range(requests)]
        start = time.perf_counter()
        engine.generate(prompts, sampling, use_tqdm=False)
        pipe.send(requests * NEW_TOKENS / (time.perf_counter() - start))


def start_engine(folder: str, switch: str) -> Connection:
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=serve, args=(folder, switch, theirs)).start()
    return ours


def print_rates(engines: dict[str, Connection], requests: int, runs: int) -> None:
    rates: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(1 + runs):
        for name, pipe in engines.items():
            pipe.send(requests)
            rates[name].append(pipe.recv())
    medians = {name: statistics.median(each[1:]) for name, each in rates.items()}
    cells = [
        f"{name} {medians[name]:9,.0f} (spread {max(each[1:]) / min(each[1:]) - 1:3.0%})"
        for name, each in rates.items()
    ]
    print(f"{requests:4} requests:", *cells, f"{medians['Cupola'] / medians['Inductor']:.2f}x", sep="  ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 16, 256])
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        save_config(folder)
        engines = {name: start_engine(folder, switch) for name, switch in SWITCHES.items()}
        for name, pipe in engines.items():
            print(f"Start-up with {name}: {pipe.recv():.1f} s")
        for requests in options.requests:
            print_rates(engines, requests, options.runs)
        for pipe in engines.values():
            pipe.send(0)
        for process in multiprocessing.active_children():
            process.join()


if __name__ == "__main__":
    main()
