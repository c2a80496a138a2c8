"""Pretrained models, used as their tutorials do. It downloads 900 MB, so pytest runs it only when it is named."""

import copy

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import cupola

TEXTS = ["The lighthouse keeper counted the steps every morning, and", "A compiler reads a program and then"]
NO_DROPOUT = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)


def load(name, device, side):
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt").to(device)
    return AutoModelForCausalLM.from_pretrained(name, **NO_DROPOUT).to(device), batch


def test_generate_with_a_static_cache_gives_eagers_tokens(device):
    model, batch = load("distilbert/distilgpt2", device, "left")
    settings = {"max_new_tokens": 24, "do_sample": False, "cache_implementation": "static", "disable_compile": True}
    expected = model.generate(**batch, **settings)
    built = cupola.stats()["programs_built"]
    model.forward = torch.compile(model.forward, backend="cupola", fullgraph=True)
    assert torch.equal(model.generate(**batch, **settings), expected)
    assert 1 <= cupola.stats()["programs_built"] - built <= 3


def test_fine_tuning_follows_eager(device):
    model, batch = load("openai-community/gpt2", device, "right")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)

    def losses(model):
        optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
        for _ in range(4):
            loss = model.train()(**batch, labels=labels, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    ours = list(losses(torch.compile(copy.deepcopy(model), backend="cupola")))
    torch.testing.assert_close(ours, list(losses(model)), rtol=1e-3, atol=0)
    assert ours[-1] < ours[0]
