"""Runs a program by replaying CUDA graphs, without ever overwriting a result that someone still holds.

A graph has fixed addresses. Inputs that stay where they are, such as weights, are read in place, and the others are
copied in. Results that go to the user are copied out. Those that autograd saves or takes as gradients are only lent,
and their recording rests until all of them are gone.
"""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from cupola import _C
from cupola._logging import logger
from cupola._replay import capture
from cupola._replay.boundary import Boundary
from cupola._replay.capture import Run
from cupola._torch_compat import below_autograd, foreach_copy, has_static_address, holders_of, identity_of

# Beyond these limits a call simply runs without a graph.
MOST_LAYOUTS = 8
MOST_RECORDINGS = 64  # Ever made for one layout. A compiled block needs one for each layer that it serves.
MOST_TWINS = 4  # For the same addresses, while the results of the others are still held.
# A launch takes the host at least four microseconds, in which a GPU could copy this much. Tensors that are larger also
# keep the GPU busier than the host, so a replay would save nothing.
MOST_COPIED_BYTES_PER_LAUNCH = 8 << 20

# Makes one result, from a call's inputs and its copies of the recording's memory.
Maker = Callable[[list[Any], dict[int, Tensor]], Any]

# Recordings share memory, so one call's copies and replay must be queued together.
_lock = threading.Lock()
# The recordings that lend nothing. Those of one stream never run at once, so they keep their temporaries in one pool.
_sharing: defaultdict[capture.Stream, weakref.WeakSet["Recording"]] = defaultdict(weakref.WeakSet)
# Memory that does not move: that of parameters, and what recordings lend.
_settled: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


class Recording:
    graph: Any

    def __init__(
        self,
        run: Run,
        inputs: list[Any],
        addresses: list[int],
        moving: list[int],
        first_lent: int | None,
        stream: capture.Stream,
    ) -> None:
        self.moving = moving
        self._addresses = addresses
        with torch.inference_mode(False):
            replacements = {i: inputs[i].new_empty_strided(inputs[i].shape, inputs[i].stride()) for i in moving}
        self._buffers = [_unexpanded(buffer) for buffer in replacements.values()]
        operands = [replacements.get(position, value) for position, value in enumerate(inputs)]
        partner = next(iter(_sharing[stream]), None) if first_lent is None else None
        self.graph, results = capture.capture(run, operands, stream, partner.graph if partner else None)
        if first_lent is None:
            _sharing[stream].add(self)

        self._copied: dict[int, Tensor] = {}  # Whole storages, so that results which share memory still do.
        self._lent: list[torch.UntypedStorage] = []
        by_memory: defaultdict[int, dict[int, Tensor]] = defaultdict(dict)
        for position, operand in enumerate(operands):
            if isinstance(operand, Tensor):
                by_memory[identity_of(operand.untyped_storage())][position] = operand
        self._makers = [
            self._maker_of(result, by_memory, lend=first_lent is not None and position >= first_lent)
            for position, result in enumerate(results)
        ]
        # Autograd takes a gradient without a copy unless it is held twice, so one that is returned twice stays one.
        firsts: dict[int, int] = {}
        self._firsts = [firsts.setdefault(id(result), position) for position, result in enumerate(results)]
        _settled.update(self._lent)
        del results  # A view among them would count as a holder.
        self._holders_at_rest = self._holders()

    def _maker_of(self, result: Any, by_memory: dict[int, dict[int, Tensor]], *, lend: bool) -> Maker:
        if not isinstance(result, Tensor):
            return lambda _inputs, _copies: result
        if result.is_conj():
            raise RuntimeError("a result is a conjugate view")
        storage = result.untyped_storage()
        memory = identity_of(storage)
        if memory in by_memory:
            return _view_of_input(result, by_memory[memory])
        if lend:
            self._lent.append(storage)
            return lambda _inputs, _copies: result.detach()
        if memory not in self._copied:
            self._copied[memory] = result.new_empty(0).set_(storage)
        if result.dtype != self._copied[memory].dtype:
            raise RuntimeError("results of different dtypes share memory")
        layout = result.shape, result.stride(), result.storage_offset()
        return lambda _inputs, copies: copies[memory].as_strided(*layout)

    def _holders(self) -> list[int]:
        return list(map(holders_of, self._lent))

    def reads(self, addresses: list[int], apart_from: Iterable[int] = ()) -> bool:
        addresses = addresses.copy()
        for position in (*self.moving, *apart_from):
            addresses[position] = self._addresses[position]
        return addresses == self._addresses

    def is_free(self) -> bool:
        return self._holders() == self._holders_at_rest

    def replay(self, inputs: list[Any]) -> list[Any]:
        # Autograd must not take the results for views, and the caller counts the versions of what is updated.
        with below_autograd():
            if self._buffers:
                foreach_copy(self._buffers, [_unexpanded(inputs[position]) for position in self.moving])
            self.graph.replay()
            copies = {memory: whole.clone() for memory, whole in self._copied.items()}
            results = [make(inputs, copies) for make in self._makers]
        inputs.clear()
        return [results[first] for first in self._firsts]


def _unexpanded(tensor: Tensor) -> Tensor:
    strides = tensor.stride()
    if 0 not in strides:
        return tensor
    return tensor.as_strided([n if step else min(n, 1) for n, step in zip(tensor.shape, strides, strict=True)], strides)


def _view_of_input(result: Tensor, candidates: dict[int, Tensor]) -> Maker:
    """The function must not hold `result`, which would keep the user's tensor alive."""
    for position, operand in candidates.items():
        if operand is result:
            return lambda inputs, _copies: inputs[position]
    # Inputs that share memory are not copied in, so their addresses are fixed and any of them will do.
    alike = [(position, operand) for position, operand in candidates.items() if operand.dtype == result.dtype]
    if not alike:
        raise RuntimeError("a result shares memory with an input of another dtype")
    position, operand = alike[0]
    shape, strides, shift = result.shape, result.stride(), int(result.storage_offset() - operand.storage_offset())
    return lambda inputs, _copies: _C.view_of(inputs[position], shape, strides, shift)


@dataclass
class Layout:
    """What is known of the calls that have the same sizes, strides, numbers and stream."""

    first_addresses: list[int]
    moving: set[int] = field(default_factory=set)
    recordings: list[Recording] = field(default_factory=list)
    made: int = 0
    result_bytes: int | None = None  # What a replay would copy out, once a call has shown that.


class Replayer:
    """The first call with a layout runs as ever, which compiles and tunes."""

    def __init__(self, program: _C.Program, boundary: Boundary, device: int) -> None:
        self._run = program.run
        self._most_copied_bytes = program.launches() * MOST_COPIED_BYTES_PER_LAUNCH
        self._in_place = {*program.written_inputs(), *boundary.read_around}
        self._unread = boundary.unread
        self._first_lent = boundary.first_lent
        self._device = device
        self._layouts: dict[tuple[bytes, capture.Stream], Layout] = {}
        self._has_failed = False

    def __call__(self, inputs: list[Any]) -> list[Any]:
        stream = None if self._has_failed else capture.current_stream(self._device)
        if stream is None:
            return self._run(inputs)
        with _lock:
            layout, addresses = self._layout_of(inputs, stream)
            if layout and (recording := self._recording_for(layout, inputs, addresses, stream)):
                return recording.replay(inputs)
        if layout is None or layout.result_bytes is not None:
            return self._run(inputs)
        given = _memories_of(inputs).keys()
        results = self._run(inputs)
        layout.result_bytes = sum(n for key, n in _memories_of(results[: self._first_lent]).items() if key not in given)
        return results

    def _layout_of(self, inputs: list[Any], stream: capture.Stream) -> tuple[Layout | None, list[int]]:
        relevant = inputs.copy() if self._unread else inputs
        for position in self._unread:
            relevant[position] = 0
        if (signature := _C.signature_of(relevant)) is None:
            return None, []
        sizes, addresses = signature
        layout = self._layouts.get((sizes, stream))
        if layout is None and len(self._layouts) < MOST_LAYOUTS:
            layout = self._layouts[sizes, stream] = Layout(addresses)
        return layout, addresses

    def _recording_for(
        self, layout: Layout, inputs: list[Any], addresses: list[int], stream: capture.Stream
    ) -> Recording | None:
        for recording in layout.recordings:
            if recording.reads(addresses) and recording.is_free():
                return recording
        # One that lends has memory of its own, which is too dear to spend on each new tensor that cannot be copied.
        ignored = () if self._first_lent is None else self._in_place
        twins = sum(recording.reads(addresses, ignored) for recording in layout.recordings)
        if layout.result_bytes is None or twins >= MOST_TWINS or layout.made >= MOST_RECORDINGS:
            return None
        try:
            return self._record(layout, inputs, addresses, stream)
        except RuntimeError as error:  # Such as an operator that waits for the GPU, or too little memory.
            logger.warning("a graph runs without CUDA graphs, since recording it failed: %s", error)
            self._has_failed = True
            self._layouts.clear()
            return None

    def _record(
        self, layout: Layout, inputs: list[Any], addresses: list[int], stream: capture.Stream
    ) -> Recording | None:
        movable = [i for i, value in enumerate(inputs) if i not in self._in_place and _may_be_copied(value)]
        if moved := {i for i in movable if addresses[i] != layout.first_addresses[i]} - layout.moving:
            layout.moving |= moved
            layout.recordings.clear()
        layout.made += 1
        moving = [i for i in movable if i in layout.moving]
        copied = (layout.result_bytes or 0) + sum(_unexpanded(inputs[i]).nbytes for i in moving)
        if copied > self._most_copied_bytes:
            logger.info("a graph runs without CUDA graphs, since a replay would copy %d bytes", copied)
            layout.made = MOST_RECORDINGS
            return None
        layout.recordings.append(Recording(self._run, inputs, addresses, moving, self._first_lent, stream))
        logger.info("recorded a CUDA graph, which copies %d of its %d inputs", len(moving), len(inputs))
        return layout.recordings[-1]


def settle(tensor: Tensor) -> None:
    """Says that it is read in place, like a weight, and never copied in."""
    _settled.add(tensor.untyped_storage())


def _memories_of(values: list[Any]) -> dict[int, int]:
    """The bytes of each storage, by its identity."""
    storages = (value.untyped_storage() for value in values if isinstance(value, Tensor))
    return {identity_of(storage): storage.nbytes() for storage in storages}


def _may_be_copied(value: Any) -> bool:
    if not isinstance(value, Tensor):
        return False
    if isinstance(value, torch.nn.Parameter) or has_static_address(value):
        settle(value)
    return value.untyped_storage() not in _settled


def replaying(program: _C.Program, boundary: Boundary) -> Run:
    if reason := program.why_not_replayable():
        logger.info("a graph runs without CUDA graphs, since %s", reason)
        return program.run
    return Replayer(program, boundary, program.gpu())
