"""Paged attention and matmul in Triton. They can be captured, and give a row the same bits in any batch."""

# mypy: ignore-errors
import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_style.attention import BLOCK, Batch


@triton.jit
def _store_in_cache(
    key, value, keys, values, tables, lanes, positions, key_stride, value_stride, table_stride,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0)
    position = tl.load(positions + token)
    slot = tl.load(tables + tl.load(lanes + token) * table_stride + position // BLOCK) * BLOCK + position % BLOCK
    across = tl.arange(0, WIDTH)
    tl.store(keys + slot * WIDTH + across, tl.load(key + token * key_stride + across))
    tl.store(values + slot * WIDTH + across, tl.load(value + token * value_stride + across))


@triton.jit
def _attend(
    query, output, keys, values, tables, lanes, positions, query_stride, output_stride, table_stride, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    token, kv_head = tl.program_id(0), tl.program_id(1)
    length = tl.load(positions + token).to(tl.int32) + 1
    table = tables + tl.load(lanes + token) * table_stride
    heads, across = tl.arange(0, 16)[:, None], tl.arange(0, HEAD)[None, :]  # A dot product needs 16 rows.
    place = (kv_head * GROUP + heads) * HEAD + across
    q = tl.load(query + token * query_stride + place, mask=heads < GROUP, other=0.0)

    largest = tl.full([16], float("-inf"), tl.float32)
    total = tl.zeros([16], tl.float32)
    result = tl.zeros([16, HEAD], tl.float32)
    for start in range(0, length, TILE):
        past = start + tl.arange(0, TILE)
        seen = past < length
        slots = tl.load(table + past // BLOCK, mask=seen, other=0) * BLOCK + past % BLOCK
        cached = (slots[:, None] * KV_HEADS + kv_head) * HEAD + across
        k = tl.load(keys + cached, mask=seen[:, None], other=0.0)
        v = tl.load(values + cached, mask=seen[:, None], other=0.0)
        scores = tl.where(seen[None, :], tl.dot(q, tl.trans(k), input_precision="ieee") * scale, float("-inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_largest[:, None]), tl.exp(largest - new_largest)
        total = total * fade + tl.sum(weights, 1)
        result = result * fade[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        largest = new_largest
    tl.store(output + token * output_stride + place, (result / total[:, None]).to(q.dtype), mask=heads < GROUP)


def attend(query: Tensor, key: Tensor, value: Tensor, output: Tensor, cache: Tensor, batch: Batch) -> None:
    tokens, kv_heads, head = key.shape
    assert all(x.stride()[1:] == (head, 1) for x in (query, key, value, output))
    paging = cache[0], cache[1], batch.block_tables, batch.lanes, batch.positions
    table_stride = batch.block_tables.stride(0)
    _store_in_cache[(tokens,)](
        key, value, *paging, key.stride(0), value.stride(0), table_stride, WIDTH=kv_heads * head, BLOCK=BLOCK
    )
    sizes = {"KV_HEADS": kv_heads, "GROUP": query.shape[1] // kv_heads, "HEAD": head, "BLOCK": BLOCK, "TILE": 64}
    _attend[(tokens, kv_heads)](
        query, output, *paging, query.stride(0), output.stride(0), table_stride, head**-0.5, **sizes
    )


@triton.jit(do_not_specialize=["rows"])
def _multiply(a, b, c, rows, columns, depth, a_down, a_across, b_down, b_across, TILE: tl.constexpr):
    down = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    across = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, depth, TILE):
        inner = start + tl.arange(0, TILE)
        inside_a, inside_b = (down < rows) & (inner[None, :] < depth), (inner[:, None] < depth) & (across < columns)
        left = tl.load(a + down * a_down + inner[None, :] * a_across, mask=inside_a, other=0.0)
        right = tl.load(b + inner[:, None] * b_down + across * b_across, mask=inside_b, other=0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    tl.store(c + down * columns + across, total.to(c.dtype.element_ty), mask=(down < rows) & (across < columns))


def multiply(a: Tensor, b: Tensor) -> Tensor:
    (rows, depth), columns, tile = a.shape, b.shape[1], 64
    c = torch.empty(rows, columns, dtype=a.dtype, device=a.device)
    grid = triton.cdiv(rows, tile), triton.cdiv(columns, tile)
    _multiply[grid](a, b, c, rows, columns, depth, *a.stride(), *b.stride(), TILE=tile)
    return c
