"""Writes an einsum of matrices whose heads lie inside the positions as one whose batch comes first, as in a matmul."""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from cupola._compile.dynamo_graph import example, inserting_before
from cupola._compile.written_forms import kind_of


def put_batches_first(module: GraphModule) -> None:
    """In graphs that may hold attention. An einsum permutes in the same way, so its result keeps its strides."""
    einsums = module.graph.find_nodes(op="call_function", target=torch.einsum)
    if not einsums or not any(kind_of(node) == "softmax" for node in module.graph.nodes):
        return
    for node in (x for x in einsums if kind_of(x) and len(x.args) == 3 and isinstance(x.args[0], str)):
        words = str(node.args[0]).replace(" ", "").replace("->", ",").split(",")
        if (wanted := _with_batch_first(words)) and wanted != words:
            _rewrite(node, words, wanted)
    module.recompile()


def _with_batch_first(words: list[str]) -> list[str] | None:
    if len(words) != 3 or not all(word.isalpha() and len({*word}) == len(word) == len(words[0]) for word in words):
        return None
    left, right, result = words
    batch = "".join(x for x in result if x in left and x in right)
    summed, rows, columns = {*left} - {*result}, {*left} - {*right}, {*right} - {*left}
    if not batch or len(summed) != 1 or len(rows) != 1 or len(columns) != 1 or not summed < {*right}:
        return None
    row, column = min(rows), min(columns)
    return [batch + row + min(summed), batch + "".join(x for x in right if x not in batch), batch + row + column]


def _rewrite(node: Node, words: list[str], wanted: list[str]) -> None:
    def permuted(x: Any, given: str, letters: str, before: Node) -> Any:
        if given == letters:
            return x
        with inserting_before(before) as proxy:
            view = proxy(x).permute(*map(given.index, letters)).node
        view.meta["example_value"] = example(x).permute(*map(given.index, letters))
        return view

    operands = [
        permuted(x, given, letters, node) for x, given, letters in zip(node.args[1:], words, wanted, strict=False)
    ]
    node.args = f"{wanted[0]},{wanted[1]}->{wanted[2]}", *operands
    node.meta["example_value"] = example(node).permute(*map(words[2].index, wanted[2]))
    if (result := permuted(node, wanted[2], words[2], node.next)) is not node:
        node.replace_all_uses_with(result, delete_user_cb=lambda user: user is not result)
