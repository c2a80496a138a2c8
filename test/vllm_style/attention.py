"""Attention over a paged KV cache, as an operator that fills its output and finds its cache by the layer's name."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

BLOCK = 16  # Tokens in a block of the cache.


@dataclass
class Batch:
    """What the graph does not see. A sequence holds a lane from its arrival to its end."""

    caches: dict[str, Tensor]  # For each layer: [keys and values, slots, heads, head size].
    block_tables: Tensor  # [lanes, blocks]
    lanes: Tensor  # These two have an entry for each token, and may be longer.
    positions: Tensor


_batches: list[Batch] = []


@contextlib.contextmanager
def running(batch: Batch) -> Iterator[None]:
    _batches.append(batch)
    try:
        yield
    finally:
        _batches.pop()


def attend_one_by_one(query: Tensor, key: Tensor, value: Tensor, output: Tensor, cache: Tensor, batch: Batch) -> None:
    """No token's arithmetic depends on its batch."""
    count = len(query)
    tables, positions = batch.block_tables[batch.lanes[:count]], batch.positions[:count]
    slots = (tables[:, :, None] * BLOCK + torch.arange(BLOCK, device=tables.device)).flatten(1)
    cache[:, slots.gather(1, positions[:, None])[:, 0]] = torch.stack([key, value])
    for token, position in enumerate(positions.tolist()):
        keys, values = cache[:, slots[token, : position + 1]].float()[:, :, :, None]
        grouped = query[token].float().unflatten(0, (key.shape[1], -1))
        weights = ((grouped * keys).sum(-1, keepdim=True) * key.shape[2] ** -0.5).softmax(0)
        output[token] = (weights * values).sum(0).flatten(0, 1)


def _attention(query: Tensor, key: Tensor, value: Tensor, output: Tensor, layer: str) -> None:
    if not _batches:  # The run that traces the model has no cache yet.
        output.zero_()
    elif query.is_cuda:
        from vllm_style.gpu_kernels import attend

        attend(query, key, value, output, _batches[-1].caches[layer], _batches[-1])
    else:
        attend_one_by_one(query, key, value, output, _batches[-1].caches[layer], _batches[-1])


_library = torch.library.Library("vllm_style", "FRAGMENT")
_library.define("attention(Tensor query, Tensor key, Tensor value, Tensor(a!) output, str layer) -> ()")
_library.impl("attention", _attention, "CompositeExplicitAutograd")
torch.library.register_fake("vllm_style::attention", lambda *_: None, lib=_library)
attention = torch.ops.vllm_style.attention.default
