"""Runs docs/transformers.md, and judges what each of its examples leaves behind."""

import copy
import math

import pytest
import torch
from transformers import AutoModelForCausalLM, CompileConfig

import cupola
from docs import snippets

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def follow(monkeypatch):
    monkeypatch.setattr(CompileConfig, "_compile_all_devices", True)  # Or transformers skips it on a CPU.
    names, judged, programs = {"__name__": __name__}, [], cupola.stats()["programs_built"]
    judges = {".generate(": generation, ".train()": training, "cupola.save(": export, ".aot_compile(": export}
    for block in snippets.run("docs/transformers.md", names):
        built, programs = cupola.stats()["programs_built"] - programs, cupola.stats()["programs_built"]
        for mark, judge in judges.items():
            if mark in block:
                judge(names, built)
                judged.append(judge)
        torch.compiler.reset()  # Or the next example may find its graphs compiled.
    assert judged == [generation, generation, training, training, export, export]


def fresh(names):
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=names["dtype"]).to(names["device"])


def generation(names, built):
    assert built in (1, 2)  # Decoding, and perhaps the prompt.
    tokens, start = names["tokens"], names["prompt"].input_ids.shape[1]
    with torch.no_grad():
        logits = fresh(names)(tokens[:, :-1]).logits[0, start - 1 :].float()
    # Each token is eager's, or in 16 bits ties with it.
    shortfall = logits.amax(1) - logits.gather(1, tokens[0, start:, None])[:, 0]
    assert shortfall.max() <= (0 if names["dtype"] == torch.float32 else 0.25)


def training(names, built):
    assert built == 2, built  # One forward and one backward graph, for all steps.
    trainer = names["trainer"]
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    batch = trainer.data_collator([copy.copy(each) for each in trainer.train_dataset]).to(names["device"])
    with torch.no_grad():
        first = fresh(names)(**batch).loss.item()
        # Three small steps gain less than bfloat16 rounds away.
        before, after = (x.float()(**batch).loss.item() for x in (fresh(names), copy.deepcopy(trainer.model)))
    assert losses[0] == pytest.approx(first, rel=1e-3 if names["dtype"] == torch.float32 else 3e-2)
    assert math.isfinite(losses[-1])
    assert after < before


def export(names, _built):
    with torch.no_grad():
        expected = fresh(names)(names["prompt"].input_ids).logits
    slack = 1e-3 if names["dtype"] == torch.float32 else 0.5
    torch.testing.assert_close(names.pop("logits"), expected, atol=slack, rtol=1e-3)
