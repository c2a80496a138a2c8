"""A compiled graph, in the form that AOTAutograd runs and caches."""

import pickle
from collections.abc import Callable, Iterator
from typing import Any

from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache
from torch._inductor.output_code import OutputCode
from torch.utils._python_dispatch import _disable_current_modes

from cupola import _C
from cupola._host import HostCall


class CompiledGraph(OutputCode):
    """Takes its inputs as one list, which it empties. Only the Trace is pickled: kernels have their own cache."""

    def __init__(
        self,
        saved: bytes,
        constants: list[Any],
        host_calls: dict[str, HostCall],
        subgraphs: list["CompiledGraph"],
    ) -> None:
        self.saved = saved
        self.constants = constants
        self.host_calls = host_calls
        self.subgraphs = subgraphs
        self._run: Callable[[list[Any]], list[Any]] | None = None
        # AOTAutograd's wrappers copy these from the instance, and miss class attributes.
        self._boxed_call = True
        self._time_taken_ns = 0

    def __call__(self, inputs: Any) -> list[Any]:
        return (self._run or self.load())(inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        # AOTAutograd pickles under its fake mode, in which a GPU tensor cannot be copied to the host or back.
        with _disable_current_modes():
            return _restore, (self.saved, pickle.dumps(self.constants), self.host_calls, self.subgraphs)

    def load(self) -> Callable[[list[Any]], list[Any]]:
        """Lowers, fuses and plans. A backward graph that never runs is spared this."""
        with _disable_current_modes():
            self._run = _C.Program(self.saved, self.constants, self.host_calls).run
        return self._run

    def walk(self) -> Iterator["CompiledGraph"]:
        yield self
        for subgraph in self.subgraphs:
            yield from subgraph.walk()

    def prepare_for_serialization(self) -> None:
        for graph in self.walk():
            for name, call in graph.host_calls.items():
                if not call.is_portable():
                    raise BypassAOTAutogradCache(f"cupola: {name} means nothing in another process")

    def post_compile(self, *_args: Any, **_kwargs: Any) -> None:
        """Nothing is left to do after a cache hit, since the first call loads the program."""

    def set_triton_bundle(self, triton_bundle: Any) -> None:
        """Cupola has no Triton kernels to bundle."""


def _restore(
    saved: bytes, constants: bytes, host_calls: dict[str, HostCall], subgraphs: list[CompiledGraph]
) -> CompiledGraph:
    with _disable_current_modes():
        return CompiledGraph(saved, pickle.loads(constants), host_calls, subgraphs)
