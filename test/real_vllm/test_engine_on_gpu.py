"""vLLM's whole engine with its own attention and CUDA graphs, on small models with random weights."""

import random

import pytest
import torch
import transformers

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

VOCABULARY = 2048
CONFIGS = {"llama": transformers.LlamaConfig, "qwen3": transformers.Qwen3Config}


def saved_model(family, folder, head_width=64):
    torch.manual_seed(0)
    config = CONFIGS[family](
        vocab_size=VOCABULARY,
        hidden_size=1024,
        intermediate_size=4096,
        num_hidden_layers=3,
        num_attention_heads=16,
        num_key_value_heads=4,
        head_dim=head_width,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return model


def batches_that_start_alike():
    """The largest has prompts that the engine must cut."""
    draw = random.Random(0)
    prompts = [draw.choices(range(VOCABULARY), k=draw.randint(1, 300)) for _ in range(24)]
    return [prompts[:size] for size in (1, 2, 7, 24)]


@torch.no_grad()
def log_probabilities(model, completions):
    rows = []
    for each in completions:
        logits = model(torch.tensor([each["prompt"] + each["tokens"][:-1]], device="cuda")).logits[0]
        answers = logits[len(each["prompt"]) - 1 :].float().log_softmax(-1)
        rows.append(answers.gather(1, torch.tensor(each["tokens"], device="cuda")[:, None]))
    return torch.cat(rows).flatten().cpu()


def assert_as_close_as_eager(model, report):
    completions = [each for batch in report["batches"] for each in batch]
    served = torch.tensor([value for each in completions for value in each["log_probabilities"]])
    eager = log_probabilities(model.cuda(), completions)
    exact = log_probabilities(model.float(), completions)
    assert (served - exact).norm() <= 2 * (eager - exact).norm()
    assert report["vllm"]["num_inductor_compiles"] == 0
    assert report["vllm"]["num_cudagraph_captured"] > 0
    assert report["cupola"]["programs_built"] > 0


@pytest.mark.parametrize("family", CONFIGS)
def test_the_engine_is_as_close_to_float32_as_eager(run_script, tmp_path, family):
    model = saved_model(family, tmp_path / "model")

    assert_as_close_as_eager(
        model, run_script("generate_on_gpu.py", str(tmp_path / "model"), batches_that_start_alike())
    )


def test_a_warm_start_compiles_nothing(run_script, tmp_path):
    saved_model("llama", tmp_path / "model")
    alone = batches_that_start_alike()[:1]

    cold, warm = (run_script("generate_on_gpu.py", str(tmp_path / "model"), alone) for _ in range(2))

    assert warm["batches"] == cold["batches"]
    assert cold["cupola"]["kernels_compiled"] > 0
    assert warm["cupola"]["kernels_compiled"] == 0


def test_with_the_invariance_switch_a_request_has_the_same_bits_in_any_batch(run_script, tmp_path):
    # At a width of 64, vLLM's FlashAttention 3 gives a decoding request other bits beside a prefill.
    model = saved_model("llama", tmp_path / "model", head_width=128)

    report = run_script(
        "generate_on_gpu.py", str(tmp_path / "model"), batches_that_start_alike(), VLLM_BATCH_INVARIANT="1"
    )

    for batch in report["batches"]:
        assert batch == report["batches"][-1][: len(batch)]
    assert_as_close_as_eager(model, report)
