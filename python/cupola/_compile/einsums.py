"""Writes an einsum of matrices whose heads lie inside the positions as one whose batch comes first, as in a matmul."""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from cupola._compile.dynamo_graph import add_examples, example, has_shape, inserting_before, reads_reshaped, replace_by
from cupola._compile.written_forms import kind_of


def put_batches_first(module: GraphModule) -> None:
    """In graphs that may hold attention."""
    einsums = module.graph.find_nodes(op="call_function", target=torch.einsum)
    if not einsums or not any(kind_of(node) == "softmax" for node in module.graph.nodes):
        return
    for node in (x for x in einsums if kind_of(x) and len(x.args) == 3 and isinstance(x.args[0], str)):
        *operands, result = words = str(node.args[0]).replace(" ", "").replace("->", ",").split(",")
        if _is_batch_of_matrices(words) and not reads_reshaped([node, *node.users]):
            _rewrite(node, list(zip(node.args[1:], operands, strict=True)), result)
    module.recompile()


def _is_batch_of_matrices(words: list[str]) -> bool:
    if len(words) != 3 or not all(word.isalpha() and len({*word}) == len(word) == len(words[0]) for word in words):
        return False
    left, right, result = map(set, words)
    return len(result) > 2 and len(left & right & result) == len(result) - 2 and len(left & right) == len(result) - 1


def _rewrite(node: Node, operands: list[tuple[Any, str]], result: str) -> None:
    batch = "".join(letter for letter in result if all(letter in word for _, word in operands))
    row, column = (letter for letter in result if letter not in batch)
    ordered = sorted(operands, key=lambda operand: row not in operand[1])
    (summed,) = {*operands[0][1]} - {*result}
    words = batch + row + summed, batch + "".join(x for x in ordered[1][1] if x not in batch), batch + row + column
    if words == (*(word for _, word in operands), result):
        return

    def permuted(x: Any, given: str, wanted: str) -> Any:
        return x if given == wanted else x.permute(*map(given.index, wanted))

    with inserting_before(node) as proxy:
        factors = (permuted(proxy(x), given, wanted) for (x, given), wanted in zip(ordered, words, strict=False))
        product: Any = torch.einsum("{},{}->{}".format(*words), *factors)
        replacement = permuted(product, words[2], result)
    values = example(node)
    # Under autocast the operands may have other dtypes.
    for operand in product.node.all_input_nodes:
        add_examples(operand, values.fake_mode)
    with values.fake_mode:
        own = torch.einsum(product.node.args[0], *(example(x).to(values.dtype) for x in product.node.args[1:]))
    product.node.meta["example_value"] = permuted(values, result, words[2])
    # What follows may view the result in a way that only its own strides allow.
    if has_shape(own.stride(), example(product.node).stride()):
        replace_by(node, replacement)
    else:
        for unused in dict.fromkeys([replacement.node, product.node]):
            node.graph.erase_node(unused)
