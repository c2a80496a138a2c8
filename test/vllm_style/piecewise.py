"""Traces a model once, drops the guards, cuts the graph at attention, and has a compiler compile the pieces."""

import ast
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd import autograd_cache
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.passes.split_module import split_module

from vllm_style.attention import attention
from vllm_style.decoder import Decoder

# What runs in place of each piece of the graph, by its name.
Pieces = Mapping[str, Callable[..., Any]]


class Range(NamedTuple):
    """Token counts, with both ends included."""

    start: int
    end: int


class TracedModel:
    def __init__(self, model: Decoder, most_tokens: int) -> None:
        self.traces = 0
        self.graphs: dict[str, GraphModule] = {}
        options: dict[str, Any] = {"guard_filter_fn": torch.compiler.skip_all_guards_unsafe}
        self._forward = torch.compile(
            model.forward, backend=self._split, fullgraph=True, dynamic=False, options=options
        )
        token_ids, positions = (model.turns.new_zeros(most_tokens, dtype=torch.long) for _ in range(2))
        torch._dynamo.mark_dynamic(token_ids, 0)
        torch._dynamo.mark_dynamic(positions, 0)
        with torch.inference_mode():
            self._forward(token_ids, positions)

    def __call__(self, pieces: Pieces, token_ids: Tensor, positions: Tensor) -> Tensor:
        vars(self._whole).update({**self.graphs, **pieces})  # These shadow the submodules.
        return self._forward(token_ids, positions)

    def _split(self, graph: GraphModule, _inputs: Sequence[Any], **_settings: Any) -> Callable[..., Any]:
        self.traces += 1
        parts: dict[Node, int] = {}
        attentions = 0
        for node in graph.graph.nodes:
            parts[node] = 2 * attentions + (node.target is attention)
            attentions += node.target is attention
        self._whole = split_module(graph, graph, parts.__getitem__, keep_original_order=True)
        names = [f"submod_{2 * number}" for number in range(attentions + 1)]
        self.graphs = {name: getattr(self._whole, name) for name in names}
        run: Callable[..., Any] = self._whole.forward
        return run


class ByTokenCount:
    """Runs the first of a piece's compiled forms whose range holds the token count."""

    def __init__(self, graph: GraphModule, forms: Mapping[Range, Callable[..., Any]]) -> None:
        self.forms = forms
        self._count_at = [isinstance(x, torch.SymInt) for x in example_inputs(graph)].index(True)

    def __call__(self, *inputs: Any) -> Any:
        count = inputs[self._count_at]
        return next(form for span, form in self.forms.items() if span.start <= count <= span.end)(*inputs)


def example_inputs(graph: GraphModule, tokens: int | None = None) -> list[Any]:
    """Dynamo's symbolic inputs, or concrete ones in a new fake mode. The graph's own metadata stays symbolic."""
    symbolic = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
    if tokens is None:
        return symbolic

    def concrete(x: Any) -> Any:
        if isinstance(x, Tensor):
            return torch.empty_strided([*map(concrete, x.shape)], [*map(concrete, x.stride())], **like(x))
        if isinstance(x, torch.SymInt):
            return int(x.node.expr.subs(dict.fromkeys(x.node.expr.free_symbols, tokens)))
        return x

    def like(x: Tensor) -> dict[str, Any]:
        return {"dtype": x.dtype, "device": x.device}

    with FakeTensorMode(shape_env=ShapeEnv()):
        return [concrete(x) for x in symbolic]


class _Repeated(BaseException):
    """Thrown through the compiler, as soon as AOTAutograd's cache key shows a graph that is compiled already."""


class Manager:
    """Drives a compiler that has the methods of vLLM's CompilerInterface, and keeps its handles in `folder`."""

    def __init__(self, compiler: Any, config: Mapping[str, Any], folder: Path | None = None) -> None:
        self.compiled = self.loaded = 0
        self._compiler, self._config = compiler, config
        self._index = folder / "handles.py" if folder else None
        self._handles = ast.literal_eval(self._index.read_text()) if self._index and self._index.exists() else {}
        self._by_key: dict[str, Callable[..., Any]] = {}
        compiler.initialize_cache(str(folder), disable_cache=folder is None)

    @torch.inference_mode()
    def compile(self, traced: TracedModel, ranges: Sequence[Range]) -> dict[str, ByTokenCount]:
        pieces = {
            name: ByTokenCount(graph, {span: self._form(graph, number, span) for span in ranges})
            for number, (name, graph) in enumerate(traced.graphs.items())
        }
        if self._index:
            self._index.write_text(repr(self._handles))
        return pieces

    def _form(self, graph: GraphModule, number: int, span: Range) -> Callable[..., Any]:
        inputs = example_inputs(graph, span.start if span.start == span.end else None)
        name = f"piece_{number}_from_{span.start}_to_{span.end}"
        if name in self._handles:
            key, handle = self._handles[name]
            self._by_key[key] = self._compiler.load(handle, graph, inputs, number, span)
            self.loaded += 1
            return self._by_key[key]

        keys: list[str] = []
        compute_key = autograd_cache.autograd_cache_key

        def watch_key(*args: Any, **kwargs: Any) -> Any:
            result = compute_key(*args, **kwargs)
            keys.append(result[0])
            if keys[-1] in self._by_key:
                raise _Repeated
            return result

        try:
            with (
                functorch_config.patch(autograd_cache_normalize_inputs=True),
                mock.patch.object(autograd_cache, "autograd_cache_key", watch_key),
            ):
                form, handle = self._compiler.compile(graph, inputs, self._config, span, name)
        except _Repeated:
            return self._by_key[keys[-1]]
        self.compiled += 1
        self._by_key[keys[-1]] = form
        if handle is not None:
            self._handles[name] = keys[-1], handle
        return self._by_key[keys[-1]]
