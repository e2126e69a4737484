"""Playing a trace back, to any allocator or to one of vmmem's."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple, SupportsIndex, TypeVar

import numpy as np

from vmmem.allocators import (
    AllocatorType,
    NaiveAllocator,
    PooledAllocator,
    Stats,
    as_allocator_type,
)
from vmmem.devices import DeviceLike
from vmmem.errors import OutOfMemoryError
from vmmem.lifetimes.table import Column, Lifetime, Lifetimes
from vmmem.native.binding import CStats, call_for_pointer, lib

_RESERVED = Stats._fields.index("reserved_bytes")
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
    handle, counters = target.handle, CStats()
    reserved: list[int] = []
    placed: list[int] = []
    message, done = "", None

    def note_reserved() -> None:
        lib.vmmem_allocator_stats(handle, counters)
        reserved.append(counters[_RESERVED])

    def allocate(size: int, alignment: int) -> int:
        nonlocal done
        try:
            placed.append(call_for_pointer(lib.vmmem_alloc, handle, size, alignment, 0, None))
        except OutOfMemoryError:
            done = len(reserved)
            raise
        note_reserved()
        return placed[-1]

    def free(ptr: int) -> None:
        lib.vmmem_free(handle, ptr)
        note_reserved()

    try:
        play(table, allocate, free)
    except OutOfMemoryError as error:
        message = str(error)

    indices, starts = table.events()
    addresses = np.zeros(len(table), np.int64)
    addresses[indices[starts][: len(placed)]] = placed
    failed = None if done is None else table[indices[done]]
    stats, history = target.stats(), np.array(reserved[:done], np.int64)
    return Replay(
        stats.peak_live_bytes, stats.peak_reserved_bytes, failed, message, history, addresses
    )
