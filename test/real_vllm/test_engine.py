"""vLLM's whole engine, on a pretrained model. It needs a build of vLLM that can run on this machine."""

import os

import torch
import transformers

from vllm_style.serving import DISTINCT_PIECES

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "The capital of France is",
    "Hello",
    "def fibonacci(n):",
    "A compiler translates a program from one language into another, and a good one also makes the program",
    "1, 2, 3, 4,",
]


def test_the_engine_generates_the_greedy_text_of_transformers(run_script):
    core = str(max(os.sched_getaffinity(0)))  # Left to itself, vLLM binds to nearly every core.
    cold, warm = (run_script("generate.py", MODEL, PROMPTS, VLLM_CPU_OMP_THREADS_BIND=core) for _ in range(2))

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    for completion in cold["completions"]:
        with torch.no_grad():
            logits = model(torch.tensor([completion["prompt"] + completion["tokens"][:-1]])).logits[0]
        assert completion["tokens"] == logits[len(completion["prompt"]) - 1 :].argmax(-1).tolist()
    assert "Paris" in cold["completions"][0]["text"]
    assert cold["vllm"]["num_piecewise_capturable_graphs_seen"] == model.config.num_hidden_layers + 1
    assert cold["vllm"]["num_inductor_compiles"] == 0
    assert cold["cupola"]["programs_built"] == DISTINCT_PIECES
    assert cold["cupola"]["kernels_compiled"] > 0

    assert warm["completions"] == cold["completions"]
    assert warm["vllm"]["num_aot_artifacts_loaded"] == 1
    assert warm["vllm"]["num_cache_entries_updated"] == warm["cupola"]["kernels_compiled"] == 0
