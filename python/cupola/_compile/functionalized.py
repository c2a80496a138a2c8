"""Expands the wrappers that AOTAutograd puts around a call that writes to its arguments, or has other effects.

A wrapper clones what is written, and returns the clones. Expanded, that needs no Python when it runs, and
backend/passes/write_in_place.cpp can drop the clones.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from cupola._compile.host import is_in_dispatcher, launch_triton_kernel
from cupola._torch_compat import OpOverload, clone_preserve_strides, pytree, schema_of
from cupola._torch_compat.higher_order import auto_functionalize as wrappers
from cupola._torch_compat.higher_order import triton_kernel_wrapper_functional, with_effects

aten = torch.ops.aten
UNINITIALIZED = aten.empty.memory_format, aten.empty_like.default, aten.empty_strided.default, aten.new_empty.default


def lazy_clone(tensor: torch.Tensor) -> torch.Tensor:
    """A Trace has aten::_lazy_clone for this. Run in eager mode, that would make the caller's storage copy-on-write."""
    clone: torch.Tensor = clone_preserve_strides(tensor)
    return clone


def wrappers_in(graph: Graph) -> list[Node]:
    forms = wrappers.auto_functionalized, wrappers.auto_functionalized_v2
    return [wrapper for form in forms for wrapper in graph.find_nodes(op="call_function", target=form)]


def expand_wrappers(graph: Graph) -> None:
    for launch in graph.find_nodes(op="call_function", target=triton_kernel_wrapper_functional):
        _skip_cloning_empty_tensors(launch)
    for wrapper in wrappers_in(graph):
        if is_in_dispatcher(wrapper.args[0]):
            _Unwrapping(wrapper).run()
    for wrapper in graph.find_nodes(op="call_function", target=with_effects):
        _unwrap_effect(wrapper)


def _unwrap_effect(wrapper: Node) -> None:
    """A call with no result keeps its place in a Trace by itself, so its token only has to be passed on."""
    arguments: Any = wrapper.args
    token, op, *args = arguments
    if not isinstance(op, OpOverload) or op.namespace != "aten" or schema_of(op).returns:
        return
    if any(user.args[1:] != (0,) for user in wrapper.users):
        return
    for user in list(wrapper.users):
        user.replace_all_uses_with(token)
        wrapper.graph.erase_node(user)
    wrapper.target, wrapper.args, wrapper.meta["val"] = op, tuple(args), None


class _Unwrapping:
    def __init__(self, wrapper: Node) -> None:
        self._wrapper = wrapper
        self._graph = wrapper.graph
        args: Any = wrapper.args
        self._op = args[0]
        # The operator's own results, or None, and then the clones.
        self._examples = wrapper.meta["val"]
        self._first_clone = max(len(schema_of(self._op).returns), 1)

    def run(self) -> None:
        results = self._examples[: self._first_clone]
        with self._graph.inserting_before(self._wrapper):
            clones, kwargs = self._clones_and_arguments()
            call = self._add(self._op, (), kwargs, results if len(results) > 1 else results[0])
        for node, meaning in list(_picked(self._wrapper, [call] * self._first_clone + clones)):
            if meaning is call and len(results) > 1:
                node.replace_input_with(self._wrapper, call)
            else:
                node.replace_all_uses_with(meaning)
        _erase_with_users(self._wrapper)

    def _clones_and_arguments(self) -> tuple[list[Any], dict[str, Any]]:
        kwargs: dict[str, Any] = dict(self._wrapper.kwargs)
        names, types = wrappers.get_mutable_args(self._op)
        examples = self._examples[self._first_clone :]
        if self._wrapper.target is wrappers.auto_functionalized:
            clones = self._clone([kwargs.get(name) for name in names], examples)
            return clones, kwargs | dict(zip(names, clones, strict=True))
        clones = self._clone(kwargs.pop("_all_bases"), examples)
        views = wrappers.read_view_information_from_args(names, types, kwargs, clones)
        return clones, kwargs | pytree.tree_map_only(wrappers.ViewInfo, lambda view: self._view(view, clones), views)

    def _clone(self, written: Any, example: Any) -> Any:
        if isinstance(written, list | tuple):
            return [self._clone(*pair) for pair in zip(written, example, strict=True)]
        return None if written is None else self._add(lazy_clone, (written,), {}, example)

    def _view(self, view: wrappers.ViewInfo, bases: list[Node]) -> Node:
        base = bases[view.base_index]
        if isinstance(view, wrappers.SliceViewInfo):
            return self._add_view(aten.slice.Tensor, base, view.dim, view.start, view.end)
        if not isinstance(view, wrappers.AsStridedViewInfo):
            return base
        # Counted from the base's first element, because an input may lie anywhere in its storage.
        skipped = _examples(view.storage_offset) - _examples(base).storage_offset()
        leading = self._add_view(aten.as_strided.default, base, [skipped + 1], [1])
        first = self._add_view(aten.select.int, leading, 0, skipped)
        return self._add_view(aten.as_strided.default, first, view.size, view.stride)

    def _add_view(self, op: Any, base: Node, *args: Any) -> Node:
        with _examples(base).fake_mode:
            return self._add(op, (base, *args), {}, op(*_examples((base, *args))))

    def _add(self, target: Any, args: Any, kwargs: Any, example: Any) -> Node:
        node = self._graph.call_function(target, args, kwargs)
        node.meta = self._wrapper.meta | {"val": example}
        return node


def _picked(node: Node, meanings: Sequence[Any]) -> Iterator[tuple[Node, Any]]:
    """Pairs the nodes that index into `node`, at any depth, with the entries of `meanings` that they pick."""
    for user in node.users:
        position: Any = user.args[1]
        if isinstance(meanings[position], list):
            yield from _picked(user, meanings[position])
        else:
            yield user, meanings[position]


def _erase_with_users(node: Node) -> None:
    for user in list(node.users):
        _erase_with_users(user)
    node.graph.erase_node(node)


def _examples(arguments: Any) -> Any:
    return map_arg(arguments, lambda node: node.meta["val"])


def _skip_cloning_empty_tensors(launch: Node) -> None:
    """The usual result of a Triton kernel is a tensor made for it, with nothing in it to preserve."""
    kwargs: Any = launch.kwargs
    tensors = kwargs["kwargs"]
    fresh = [n for n in kwargs["tensors_to_clone"] if tensors[n].target in UNINITIALIZED and len(tensors[n].users) == 1]
    if fresh:
        args: Any = triton_kernel_wrapper_functional, fresh
        launch.target, launch.args = launch_triton_kernel, args
