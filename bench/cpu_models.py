"""The architectures of models.py at their full depth, in float32, with inputs that a CPU gets through quickly.

python time_models.py --device cpu --workloads cpu_models.py --steps 1 --warm --backends eager aot_eager inductor cupola
"""

from __future__ import annotations

import timm
import torch
from models import Compile, Step, tiny_chain, training_step
from transformers import BertConfig, BertForMaskedLM, LlamaConfig, LlamaForCausalLM, StaticCache


def bert_train(compile: Compile) -> Step:
    model = BertForMaskedLM(BertConfig(hidden_size=256, intermediate_size=1024, num_attention_heads=4)).train()
    ids, run = torch.randint(0, 30522, (2, 64)), compile(model)
    return training_step(model, lambda: run(input_ids=ids, labels=ids).loss, autocast=False)


def resnet50_infer(compile: Compile) -> Step:
    model = timm.create_model("resnet50").to(memory_format=torch.channels_last).eval()
    images, run = torch.randn(1, 3, 224, 224).contiguous(memory_format=torch.channels_last), compile(model)
    return torch.no_grad()(lambda: run(images))


def vit_infer(compile: Compile) -> Step:
    images, run = torch.randn(1, 3, 224, 224), compile(timm.create_model("vit_small_patch16_224").eval())
    return torch.no_grad()(lambda: run(images))


def llama_decode(compile: Compile) -> Step:
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8, "num_key_value_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=16, **sizes)).eval()
    cache = StaticCache(config=model.config, max_cache_len=512)
    with torch.no_grad():
        model(input_ids=torch.randint(0, 32000, (1, 32)), past_key_values=cache)
    tokens, run = iter([torch.randint(0, 32000, (1, 1)) for _ in range(256)]), compile(model)
    return torch.no_grad()(lambda: run(input_ids=next(tokens), past_key_values=cache).logits)


MODELS = {f.__name__: f for f in (bert_train, resnet50_infer, vit_infer, llama_decode, tiny_chain)}
