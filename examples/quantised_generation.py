"""Quantises a pretrained language model to int8 in plain PyTorch, and generates text with it through Cupola.

Needs `transformers`, and downloads distilbert/distilgpt2 (350 MB) the first time.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache
from transformers.pytorch_utils import Conv1D

import cupola

MODEL = "distilbert/distilgpt2"
PROMPT = "The best thing about living near the sea is"
NEW_TOKENS = 24


class Int8Linear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        scale = weight.abs().amax(1, keepdim=True) / 127
        self.scale = nn.Buffer(scale)
        self.values = nn.Buffer((weight / scale).round().clamp(-127, 127).to(torch.int8).contiguous())
        self.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        # Eager builds this weight in memory. Cupola computes it inside the matmul.
        return F.linear(x, self.values.to(x.dtype) * self.scale, self.bias)


def quantise(model: nn.Module) -> None:
    for name, layer in list(model.named_modules()):
        if isinstance(layer, Conv1D):  # GPT-2's name for a linear layer with a transposed weight.
            model.set_submodule(name, Int8Linear(layer.weight.T, layer.bias))


@torch.no_grad()
def main() -> None:
    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).to(device).eval()
    quantise(model)
    prompt = tokenizer(PROMPT, return_tensors="pt").input_ids.to(device)

    def generate(run: nn.Module) -> str:
        cache = StaticCache(model.config, prompt.shape[1] + NEW_TOKENS)
        tokens = [model(prompt, past_key_values=cache).logits[:, -1:].argmax(-1)]
        while len(tokens) < NEW_TOKENS:
            tokens.append(run(tokens[-1], past_key_values=cache).logits.argmax(-1))
        return str(tokenizer.decode(torch.cat([prompt, *tokens], 1)[0]))

    text = generate(torch.compile(model, backend="cupola"))  # type: ignore[arg-type]
    fused = [kernel for kernel in cupola.explain(model, (prompt,)).kernels if kernel.kind == "matmul"]
    print(f"{text}\n\n{len(fused)} matmuls read their weights as int8")
    if text != generate(model):
        raise SystemExit("eager writes another text")


if __name__ == "__main__":
    main()
