"""Playing a trace back, to any allocator or to one of vmmem's."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, SupportsIndex, TypeVar

import numpy as np
from numpy.typing import NDArray

from vmmem.allocators import AllocatorType, NaiveAllocator, PooledAllocator, as_allocator_type
from vmmem.devices import DeviceLike
from vmmem.errors import OutOfMemoryError
from vmmem.lifetimes.table import Column, Lifetime, Lifetimes
from vmmem.native import _ext
from vmmem.native.binding import private_library

# Ctrl-C is noticed between two calls into C. On a device, one event can take a millisecond.
_EVENTS_PER_CALL = 512
_Block = TypeVar("_Block")


def play(
    buffers: Iterable[object],
    allocate: Callable[[int, int], _Block],
    free: Callable[[_Block], object],
) -> None:
    """Call ``allocate(size, alignment)`` and ``free(block)`` for each buffer, in time order.

    The alignment is a power of two. If a call raises, the blocks that are live are freed.
    """
    table = Lifetimes.of(buffers)
    indices, starts = table.events()
    alignments = table._address_alignments()
    steps = (
        column.tolist() for column in (indices, starts, table.size[indices], alignments[indices])
    )
    live: dict[int, _Block] = {}
    try:
        for index, is_start, size, alignment in zip(*steps, strict=True):
            if is_start:
                live[index] = allocate(size, alignment)
            else:
                free(live.pop(index))
    finally:
        while live:
            free(live.popitem()[1])


class Replay(NamedTuple):
    """What :func:`replay` found. If the trace does not fit, the figures end where it failed."""

    peak_live_bytes: int
    """The most bytes that were live at once."""
    peak_reserved_bytes: int
    """The most bytes that the allocator reserved."""
    failed: Lifetime | None
    """The first buffer for which there was no room."""
    error: str
    """The out-of-memory message for that buffer, with the allocator's summary."""
    reserved_bytes: Column
    """The reserved bytes after each of the table's :meth:`~vmmem.lifetimes.Lifetimes.events`."""
    addresses: Column
    """Each buffer's address, or 0 if the replay ended before it was allocated."""

    @property
    def fits(self) -> bool:
        """Whether there was room for every buffer."""
        return self.failed is None


@functools.cache
def _replay_until() -> Any:
    function = ctypes.CDLL(private_library("hooks")).vmmem_replay_until
    function.argtypes = ctypes.POINTER(_Loop), ctypes.c_size_t
    return functools.partial(_ext.call_library, function, True)


class _Loop(ctypes.Structure):
    """Plays some of a table's events. It mirrors ``struct replay`` in native/hooks/replay.c."""

    _ARRAYS = ("sizes", "alignments", "addresses", "buffers", "starts", "reserved_bytes")
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("allocator", *_ARRAYS)),
        ("done", ctypes.c_size_t),
    )

    def __init__(
        self,
        handle: int,
        table: Lifetimes,
        addresses: Column,
        buffers: Column,
        starts: NDArray[np.bool_],
    ) -> None:
        self.history = np.zeros(len(buffers), np.int64)
        arrays = table.size, table._address_alignments(), addresses, buffers, starts, self.history
        self._kept_alive = [np.ascontiguousarray(array) for array in arrays]
        super().__init__(handle, *(array.ctypes.data for array in self._kept_alive))

    def run(self) -> None:
        while self.done < len(self.history):
            _replay_until()(self, min(self.done + _EVENTS_PER_CALL, len(self.history)))


def replay(
    buffers: Iterable[object],
    allocator: AllocatorType | str = "pooled",
    *,
    limit: SupportsIndex | str | None = None,
    device: DeviceLike = "cpu",
) -> Replay:
    """Run a trace through a new allocator of that type, from one thread.

    Nothing is written to the blocks, so on the CPU this takes address space but little memory.
    """
    table = Lifetimes.of(buffers)
    pooled = as_allocator_type(allocator) is AllocatorType.POOLED
    target = (PooledAllocator if pooled else NaiveAllocator)(device, limit=limit)
    target.decay = None  # The result must not depend on how long the replay takes.
    indices, starts = table._events
    addresses = np.zeros(len(table), np.int64)
    loop = _Loop(target.handle, table, addresses, indices, starts)
    failed, message = None, ""
    try:
        loop.run()
    except OutOfMemoryError as error:
        failed, message = table[indices[loop.done]], str(error)
    finally:
        # A buffer is still live if it has been placed, and its end has not been played.
        unfreed = indices[loop.done :][~starts[loop.done :]]
        live = unfreed[addresses[unfreed] != 0]
        _Loop(target.handle, table, addresses, live, np.zeros(len(live), np.bool_)).run()
    stats, history = target.stats(), loop.history[: loop.done]
    return Replay(
        stats.peak_live_bytes, stats.peak_reserved_bytes, failed, message, history, addresses
    )
