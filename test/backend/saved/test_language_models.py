"""A model from transformers, saved with its cache by each route, generates eager's tokens."""

import inspect

import pytest
import torch
from torch.export import Dim

import cupola

transformers = pytest.importorskip("transformers")
executorch = pytest.importorskip("transformers.integrations.executorch")
PROMPTS = torch.tensor([[3, 14, 15, 9, 26]]), torch.tensor([[27, 18, 28]])
STEPS = 4


@pytest.fixture(scope="module")
def module():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=1, initializer_range=0.5, **sizes)
    module = transformers.LlamaForCausalLM(config).eval()
    module.generation_config = transformers.GenerationConfig(
        use_cache=True, cache_implementation="static", cache_config={"batch_size": 1, "max_cache_len": 16}
    )
    return module


def check_generation(module, device, start, step):
    """`start` and `step` give logits. The first takes a prompt, and the second a token and its position."""
    for ids in PROMPTS:
        logits = start(ids.to(device))
        for _ in range(STEPS):
            with torch.no_grad():
                expected = module(ids, use_cache=False).logits[:, -1:]
            torch.testing.assert_close(logits[:, -1:].cpu(), expected, atol=1e-4, rtol=1e-4)
            ids = torch.cat([ids, expected.argmax(-1)], 1)
            logits = step(ids[:, -1:].to(device), torch.tensor([ids.shape[1] - 1], device=device))


def test_a_static_cache_is_shared_by_a_strict_and_a_non_strict_export(module, tmp_path, device):
    length = Dim("length", max=15)
    shapes = {"input_ids": {1: length}, "cache_position": {0: length}}
    programs = {
        "prefill": executorch.convert_and_export_with_cache(module, PROMPTS[0], torch.arange(5), shapes, strict=False),
        "decode": executorch.convert_and_export_with_cache(module, strict=True),
    }
    cupola.save(programs, tmp_path / "model")
    model = cupola.load(tmp_path / "model", device=device)
    assert sorted(value.name for value in model.state) == ["cumulative_length_0", "key_cache_0", "value_cache_0"]

    def start(ids):
        model.reset()
        return model(ids, torch.arange(ids.shape[1], device=device))

    check_generation(module, device, start, model.entry("decode"))


def test_a_dynamic_cache_is_taken_and_returned(module, tmp_path, device):
    executorch.register_dynamic_cache_export_support()
    # Later releases of transformers have the shorter name.
    name = "cache" if "cache" in inspect.signature(module.forward).parameters else "past_key_values"
    with torch.no_grad():
        filled = module(PROMPTS[0], use_cache=True)[name]

    def exported(ids, cache, shapes):
        arguments = {"input_ids": ids, name: cache, "use_cache": True}
        return torch.export.export(module, (), arguments, dynamic_shapes=dict(zip(arguments, shapes, strict=True)))

    past = [{2: Dim.DYNAMIC}]
    programs = {
        "prefill": exported(
            PROMPTS[0], transformers.DynamicCache(config=module.config), [{1: Dim.DYNAMIC}, [[], []], None]
        ),
        "decode": exported(PROMPTS[0][:, :1], filled, [None, [past, past], None]),
    }
    cupola.save(programs, tmp_path / "model")
    model = cupola.load(tmp_path / "model", device=device)
    assert model.entry("decode").arguments[1].name == f"{name}['key_cache'][0]"
    result = {}

    def start(ids):
        result.update(model(ids, transformers.DynamicCache(config=module.config), True))
        return result["logits"]

    def step(token, _position):
        result.update(model.entry("decode")(token, result[name], True))
        return result["logits"]

    check_generation(module, device, start, step)
