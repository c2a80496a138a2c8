"""More whole models, as users bring them: nothing is converted or padded by hand.

python time_models.py --workloads more_models.py
"""

from __future__ import annotations

from typing import Any

import timm
import torch
import torch.nn.functional as F
import transformers as hf
from models import Compile, Step, llama_1b, training_step
from torch import Tensor, nn


def frozen(model: nn.Module, dtype: torch.dtype = torch.bfloat16) -> nn.Module:
    return model.to(dtype).eval().requires_grad_(False)


def llama_train(compile: Compile) -> Step:
    config = hf.LlamaConfig(
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=4,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=128256,
    )
    model = hf.LlamaForCausalLM(config).to(torch.bfloat16).train()
    ids, run = torch.randint(0, 128256, (4, 2048)), compile(model)
    return training_step(model, lambda: run(input_ids=ids, labels=ids, use_cache=False).loss)


def decoding(compile: Compile, model: Any, batch: int, filled: int, length: int) -> Step:
    cache, classes = hf.StaticCache(config=model.config, max_cache_len=length), model.config.vocab_size
    with torch.no_grad():
        model(input_ids=torch.randint(0, classes, (batch, filled)), past_key_values=cache, logits_to_keep=1)
    tokens, run = iter([torch.randint(0, classes, (batch, 1)) for _ in range(256)]), compile(model)
    return torch.no_grad()(lambda: run(input_ids=next(tokens), past_key_values=cache).logits)


def llama_decode_16(compile: Compile) -> Step:
    return decoding(compile, llama_1b(), batch=16, filled=480, length=2048)


class Int4Linear(nn.Module):
    """Two weights to a byte, and a scale for each 128 of a row."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        groups = weight.unflatten(1, (-1, 128))
        self.scale = nn.Buffer(groups.abs().amax(2, keepdim=True) / 7)
        nibbles = ((groups / self.scale).round() + 8).to(torch.uint8).flatten(1)
        self.packed = nn.Buffer(nibbles[:, ::2] | nibbles[:, 1::2] << 4)

    def forward(self, x: Tensor) -> Tensor:
        nibbles = torch.stack((self.packed & 15, self.packed >> 4), -1).view(*self.scale.shape[:2], -1)
        return F.linear(x, ((nibbles.to(x.dtype) - 8) * self.scale).flatten(1))


def llama_int4_decode(compile: Compile) -> Step:
    model = llama_1b()
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear):
            model.set_submodule(name, Int4Linear(layer.weight))
    return decoding(compile, model, batch=1, filled=32, length=512)


def qwen_decode(compile: Compile) -> Step:
    """Queries and keys have norms."""
    config = hf.Qwen3Config(
        hidden_size=2048, intermediate_size=6144, num_hidden_layers=16, num_attention_heads=16, num_key_value_heads=8
    )
    return decoding(compile, frozen(hf.Qwen3ForCausalLM(config)), batch=1, filled=32, length=512)


def gemma_decode(compile: Compile) -> Step:
    """A layer has four norms, and its attention is written out with a soft cap."""
    # A sliding layer counts its tokens in a Python int, for which static sizes would recompile every step.
    config = hf.Gemma2Config(num_hidden_layers=12, layer_types=["full_attention"] * 12, attn_implementation="eager")
    return decoding(compile, frozen(hf.Gemma2ForCausalLM(config)), batch=1, filled=32, length=512)


def olmoe_decode(compile: Compile) -> Step:
    config = hf.OlmoeConfig(intermediate_size=1024, num_hidden_layers=4)
    return decoding(compile, frozen(hf.OlmoeForCausalLM(config)), batch=1, filled=32, length=512)


def olmoe_prefill(compile: Compile) -> Step:
    model = frozen(hf.OlmoeForCausalLM(hf.OlmoeConfig(intermediate_size=1024, num_hidden_layers=3)))
    ids, run = torch.randint(0, 50000, (2, 1024)), compile(model)
    return torch.no_grad()(lambda: run(input_ids=ids, use_cache=False, logits_to_keep=1).logits)


def mpnet_infer(compile: Compile) -> Step:
    """Attention is written out, with a relative bias and padding."""
    model = frozen(hf.MPNetModel(hf.MPNetConfig(num_hidden_layers=6)))
    ids, run = torch.randint(5, 30000, (64, 384)), compile(model)
    mask = (torch.arange(384) < torch.randint(100, 385, (64, 1))).long()
    return torch.no_grad()(lambda: run(input_ids=ids, attention_mask=mask).last_hidden_state)


def mobilenet_infer(compile: Compile) -> Step:
    model, images = timm.create_model("mobilenetv2_100"), torch.randn(256, 3, 224, 224)
    with torch.no_grad():
        for _ in range(30):
            model(images[:16])  # gives the batch norms statistics
    images, run = images.half(), compile(frozen(model, torch.float16))
    return torch.no_grad()(lambda: run(images))


def resnet18_train(compile: Compile) -> Step:
    model = timm.create_model("resnet18", zero_init_last=False).train()
    images, labels, run = torch.randn(256, 3, 224, 224), torch.randint(0, 1000, (256,)), compile(model)
    return training_step(model, lambda: F.cross_entropy(run(images), labels))


def decoder_infer(compile: Compile) -> Step:
    def stage(wide: int, narrow: int) -> list[nn.Module]:
        pair = [
            layer
            for size in (wide, narrow)
            for layer in (nn.GroupNorm(32, size), nn.SiLU(), nn.Conv2d(size, narrow, 3, padding=1))
        ]
        return [nn.Upsample(scale_factor=2), *pair]

    model = frozen(
        nn.Sequential(
            nn.Conv2d(16, 512, 3, padding=1), *stage(512, 256), *stage(256, 128), nn.Conv2d(128, 3, 3, padding=1)
        )
    )
    latent, run = torch.randn(4, 16, 64, 64, dtype=torch.bfloat16), compile(model)
    return torch.no_grad()(lambda: run(latent))


def sage_train(compile: Compile) -> Step:
    layers = nn.ModuleList(nn.Linear(512, 256) for _ in range(3))
    x, (source, target) = torch.randn(50_000, 256), torch.randint(0, 50_000, (2, 1_000_000))

    def loss_of(x: Tensor) -> Tensor:
        for layer in layers:
            x = layer(torch.cat((x, torch.zeros_like(x).index_add(0, target, x[source]) / 20), 1)).float().relu()
        return x.square().mean()

    run = compile(loss_of)
    return training_step(layers, lambda: run(x))


MODELS = {
    f.__name__: f
    for f in (
        llama_train,
        llama_decode_16,
        llama_int4_decode,
        qwen_decode,
        gemma_decode,
        olmoe_decode,
        olmoe_prefill,
        mpnet_infer,
        mobilenet_infer,
        resnet18_train,
        decoder_infer,
        sage_train,
    )
}
