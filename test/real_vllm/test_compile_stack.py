"""vLLM's own decorator, backend, splitter and caches, on its own model classes, with transformers as the reference."""

import functools

import pytest
import torch
import transformers

from vllm_style.decoder import TINY
from vllm_style.serving import DISTINCT_PIECES, MOST_TOKENS, traffic

# What would show in a profile if norms, rotary or activations ran in torch's kernels.
FUSED = {"aten::rsqrt", "aten::mean", "aten::pow", "aten::silu", "aten::embedding", "vllm_ir::rms_norm"}


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    @functools.cache
    def make(family):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(
            family,
            num_hidden_layers=TINY.layers,
            hidden_size=TINY.hidden,
            num_attention_heads=TINY.heads,
            num_key_value_heads=TINY.kv_heads,
            head_dim=TINY.head,
            intermediate_size=TINY.intermediate,
            vocab_size=TINY.vocabulary,
            max_position_embeddings=TINY.context,
            initializer_range=0.15,
        )
        model, folder = transformers.AutoModelForCausalLM.from_config(config), tmp_path_factory.mktemp(family)
        model.save_pretrained(folder)
        return model, str(folder)

    return make


@pytest.fixture
def serve(checkpoint, run_script):
    def serve_and_check(family, compilation=None, **environment):
        model, folder = checkpoint(family)
        arguments = {"compilation_config": compilation or {}}
        report = run_script("serve.py", folder, arguments, CUPOLA_TEST_PLATFORM="1", **environment)
        for asked, tokens, logits in zip(traffic(), report["tokens"], report["logits"], strict=True):
            with torch.no_grad():
                expected = model(torch.tensor([[*asked.prompt, *tokens[:-1]]])).logits[0, len(asked.prompt) - 1 :]
            torch.testing.assert_close(torch.tensor(logits), expected, rtol=1e-4, atol=1e-4)
            assert tokens == expected.argmax(-1).tolist()

        assert {1, 2, 7, MOST_TOKENS} <= set(report["token_counts"])
        assert report["vllm"]["num_inductor_compiles"] == report["vllm"]["num_eager_compiles"] == 0
        assert report["cupola"]["kernels_compiled"] + report["cupola"]["cache_hits"] > 0
        assert "cupola_test::opaque_linear" not in report["operators"]
        assert not FUSED & set(report["operators"])
        return report

    return serve_and_check


def test_ranges_and_sizes_compile_once_and_reload_by_handle(serve):
    compilation = {"compile_sizes": [1], "compile_ranges_endpoints": [8]}
    # vLLM 0.36 keeps no handles for a model that it takes from transformers, and prefers a bundle to them.
    cold, warm = (serve("qwen3", compilation, VLLM_USE_MEGA_AOT_ARTIFACT="0") for _ in range(2))

    assert cold["vllm"]["num_piecewise_capturable_graphs_seen"] == TINY.layers + 1
    assert cold["vllm"]["num_backend_compilations"] == 3 * (TINY.layers + 1)
    assert cold["vllm"]["num_cache_entries_updated"] == cold["cupola"]["programs_built"] == 2 * DISTINCT_PIECES
    assert warm["vllm"]["num_aot_artifacts_loaded"] == 1
    assert warm["vllm"]["num_cache_entries_updated"] == warm["cupola"]["kernels_compiled"] == 0
    assert warm["logits"] == cold["logits"]


def test_a_warm_start_from_the_bundle(serve):
    cold, warm = (serve("qwen3", VLLM_USE_MEGA_AOT_ARTIFACT="1") for _ in range(2))

    assert warm["vllm"]["num_compiled_artifacts_loaded"] == DISTINCT_PIECES
    assert warm["vllm"]["num_backend_compilations"] == warm["cupola"]["kernels_compiled"] == 0
    assert warm["logits"] == cold["logits"]


def test_batch_invariant_mode(serve):
    report = serve("qwen3", {"compile_sizes": [1]}, VLLM_BATCH_INVARIANT="1", VLLM_USE_AOT_COMPILE="0")
    assert report["is_batch_invariant"]
    assert report["library_products"] == 0


def test_attention_inside_the_graph(serve):
    cold, warm = (serve("llama", {"splitting_ops": []}) for _ in range(2))
    assert cold["vllm"]["num_piecewise_graphs_seen"] == 1
    assert warm["vllm"]["num_cache_entries_updated"] == 0


def test_the_mode_that_traces_once_and_does_not_cut(serve):
    report = serve("llama", {"mode": "DYNAMO_TRACE_ONCE"})
    assert report["vllm"]["num_piecewise_graphs_seen"] == 0
    assert report["cupola"]["programs_built"] == 1
