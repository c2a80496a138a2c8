"""ResNet-18 and a BERT encoder, in a form that can be scripted, traced and exported, with torch alone."""

import math

import torch
from torch import nn
from torch.nn import functional as F


def convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Sequential:
    norm = nn.BatchNorm2d(outputs)
    # As built, a batch norm does next to nothing, and would hide a mistake.
    for tensor, low, high in ((norm.weight, 0.8, 1.6), (norm.bias, -0.2, 0.2), (norm.running_var, 0.5, 1.0)):
        assert tensor is not None
        nn.init.uniform_(tensor, low, high)
    assert norm.running_mean is not None
    nn.init.normal_(norm.running_mean, std=0.1)
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), norm)


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first = convolution(inputs, outputs, 3, stride)
        self.second = convolution(outputs, outputs, 3, 1)
        self.shortcut = nn.Identity() if stride == 1 else convolution(inputs, outputs, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = self.second(F.relu(self.first(x), inplace=True))
        y += self.shortcut(x)
        return F.relu(y, inplace=True)


def resnet18(width: int = 64) -> nn.Module:
    layers = [convolution(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    for stage in range(4):
        outputs = width << stage
        layers += [Residual(max(outputs // 2, width), outputs, 2 if stage else 1), Residual(outputs, outputs, 1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8 * width, 1000))


class EncoderLayer(nn.Module):
    def __init__(self, width: int, heads: int, fused_attention: bool) -> None:
        super().__init__()
        self.heads = heads
        self.depth = width // heads
        self.fused_attention = fused_attention
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))
        self.widen, self.narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.attention_norm, self.output_norm = nn.LayerNorm(width, 1e-12), nn.LayerNorm(width, 1e-12)
        self.dropout = nn.Dropout(0.1)

    def split(self, x: torch.Tensor) -> torch.Tensor:
        return x.view(x.size(0), x.size(1), self.heads, self.depth).transpose(1, 2)

    def forward(self, x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        query, key, value = self.split(self.query(x)), self.split(self.key(x)), self.split(self.value(x))
        if self.fused_attention:
            context = F.scaled_dot_product_attention(query, key, value, bias)
        else:
            scores = query @ key.transpose(2, 3) / math.sqrt(self.depth) + bias
            context = self.dropout(scores.softmax(-1)) @ value
        x = self.attention_norm(x + self.dropout(self.mix(context.transpose(1, 2).flatten(2))))
        y: torch.Tensor = self.output_norm(x + self.dropout(self.narrow(F.gelu(self.widen(x)))))
        return y


class Bert(nn.Module):
    """BERT-base by default. Attention is torch's fused operator, or else written out as in the original."""

    def __init__(
        self, layers: int = 12, width: int = 768, heads: int = 12, words: int = 30522, fused_attention: bool = True
    ) -> None:
        super().__init__()
        self.words, self.positions, self.segments = (nn.Embedding(count, width) for count in (words, 512, 2))
        self.norm = nn.LayerNorm(width, 1e-12)
        self.dropout = nn.Dropout(0.1)
        self.layers = nn.ModuleList(EncoderLayer(width, heads, fused_attention) for _ in range(layers))

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        positions = torch.arange(ids.size(1), device=ids.device)
        x = self.words(ids) + self.segments(torch.zeros_like(ids)) + self.positions(positions)
        bias = (1.0 - mask[:, None, None, :].to(x.dtype)) * -10000.0
        hidden: torch.Tensor = self.dropout(self.norm(x))
        for layer in self.layers:
            hidden = layer(hidden, bias)
        return hidden


def sentences(batch: int, length: int, words: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Token ids, and a mask that hides some padding at the end of each row."""
    lengths = torch.randint(length // 2, length, (batch, 1))
    return torch.randint(words, (batch, length)), (torch.arange(length) < lengths).long()
