"""Whole-model workloads with random weights. Each takes a compile function and returns one step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import timm
import torch
from torch import Tensor
from transformers import BertConfig, BertForMaskedLM, LlamaConfig, LlamaForCausalLM, StaticCache

Compile = Callable[[Any], Any]
Step = Callable[[], Tensor]


def training_step(model: torch.nn.Module, loss_of: Callable[[], Tensor], *, autocast: bool = True) -> Step:
    """The step returns the first parameter's gradient, which the whole backward pass feeds."""
    first = next(model.parameters())

    def step() -> Tensor:
        model.zero_grad(set_to_none=True)
        with torch.autocast(first.device.type, torch.bfloat16, enabled=autocast):
            loss = loss_of()
        loss.backward()
        assert first.grad is not None
        return first.grad

    return step


def llama_1b() -> Any:
    config = LlamaConfig(
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=128256,
    )
    return LlamaForCausalLM(config).to(torch.bfloat16).eval().requires_grad_(False)


def bert_train(compile: Compile, dropout: float = 0.1) -> Step:
    model = BertForMaskedLM(BertConfig(hidden_dropout_prob=dropout, attention_probs_dropout_prob=dropout)).train()
    ids, run = torch.randint(0, 30522, (8, 512)), compile(model)
    return training_step(model, lambda: run(input_ids=ids, labels=ids).loss)


def bert_train_exact(compile: Compile) -> Step:
    return bert_train(compile, dropout=0.0)


def resnet50_train(compile: Compile) -> Step:
    model = timm.create_model("resnet50").to(memory_format=torch.channels_last).train()
    for name, weight in model.named_parameters():
        if name.endswith("bn3.weight"):
            torch.nn.init.constant_(weight, 0.1)  # at 0 the branches do not count; at 1 rounding swamps the gradient
    images = torch.randn(64, 3, 224, 224).contiguous(memory_format=torch.channels_last)
    labels, run = torch.randint(0, 1000, (64,)), compile(model)
    return training_step(model, lambda: torch.nn.functional.cross_entropy(run(images), labels))


def vit_infer(compile: Compile) -> Step:
    model = timm.create_model("vit_base_patch16_224").to(torch.bfloat16).eval().requires_grad_(False)
    images, run = torch.randn(32, 3, 224, 224, dtype=torch.bfloat16), compile(model)
    return torch.no_grad()(lambda: run(images))


def llama_prefill(compile: Compile) -> Step:
    ids, run = torch.randint(0, 128256, (1, 2048)), compile(llama_1b())
    return torch.no_grad()(lambda: run(input_ids=ids, use_cache=False, logits_to_keep=1).logits)


def llama_decode(compile: Compile) -> Step:
    model = llama_1b()
    cache = StaticCache(config=model.config, max_cache_len=512)
    with torch.no_grad():
        model(input_ids=torch.randint(0, 128256, (1, 32)), past_key_values=cache)
    tokens, run = iter([torch.randint(0, 128256, (1, 1)) for _ in range(256)]), compile(model)
    return torch.no_grad()(lambda: run(input_ids=next(tokens), past_key_values=cache).logits)


def adamw_step(compile: Compile) -> Step:
    """The optimizer alone, over BERT's 200 parameters."""
    weights: list[Tensor] = list(BertForMaskedLM(BertConfig()).parameters())
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    optimizer = torch.optim.AdamW(weights, lr=1e-2)
    run = compile(lambda: optimizer.step())

    def step() -> Tensor:
        run()
        return weights[0].detach()

    return step


def tiny_chain(compile: Compile) -> Step:
    """Fifty small matmuls with a norm between them: all host overhead."""
    weights, x = [torch.nn.Parameter(torch.randn(64, 64) / 8) for _ in range(50)], torch.randn(8, 64)

    def chain(h: Tensor) -> Tensor:
        for w in weights:
            h = torch.nn.functional.layer_norm(h + torch.tanh(h @ w), (64,))
        return h

    run = compile(chain)
    return torch.no_grad()(lambda: run(x))


MODELS: dict[str, Callable[[Compile], Step]] = {
    f.__name__: f
    for f in (
        bert_train,
        bert_train_exact,
        resnet50_train,
        vit_infer,
        llama_prefill,
        llama_decode,
        adamw_step,
        tiny_chain,
    )
}
