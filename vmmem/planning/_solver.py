"""Translates a problem for ``libvmmem_planner``, runs it, and enforces the time limit."""

from __future__ import annotations

import ctypes
import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from vmmem.errors import OutOfMemoryError
from vmmem.lifetimes.table import LARGEST_TOTAL, NO_OFFSET, Column, Lifetimes
from vmmem.native.binding import private_library

# These mirror planner.h, which explains the fields and the terms.
_ITEM = np.dtype(
    [(name, np.int64) for name in ("size", "padded_size", "alignment", "fixed_offset")]
    + [(name, np.int32) for name in ("first", "end")]
)
_NO_CAPACITY = -1
_KEEP_GOING, _FINISH_SOON = 0, 1
_JOB_NUMBERS = (
    "count",
    "capacity",
    "command",
    "size",
    "load_bound",
    "proved_bound",
    "out_of_memory",
)

_POLL_NANOSECONDS = 20_000_000


class _Job(ctypes.Structure):
    _fields_ = (
        ("items", ctypes.c_void_p),
        ("offsets", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in _JOB_NUMBERS),
        ("thread", ctypes.c_void_p),
    )


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(private_library("planner"))
    library.vmmem_planner_start.restype = library.vmmem_planner_wait.restype = ctypes.c_bool
    return library


class Solution(NamedTuple):
    offsets: Column
    load_bound: int
    proved_bound: int
    """No plan is smaller than this. It is the load bound, or more if the search has proved so."""


def _sections(lower: Column, upper: Column) -> tuple[Column, Column]:
    """Each buffer's first section, and the section after its last.

    A section is a moment at which the latest event was a start and the next is an end. Whatever is
    live at any other moment is also live in one of these, so only they need to be checked.
    """
    ends = np.unique(upper)
    next_end = np.searchsorted(ends, lower, "right")
    peaks, first = np.unique(next_end, return_inverse=True)
    return first, np.searchsorted(peaks, np.searchsorted(ends, upper), "right")


def _unit(sizes: Column, fixed: Column, alignments: Column) -> int:
    """The number of bytes that the planner counts in.

    If every size is a multiple of 64, so is every offset of a tight plan, and the search need not
    try those between. The unit divides all sizes and fixed offsets. Each alignment must either
    divide the unit or be a multiple of it.
    """
    unit = int(np.gcd.reduce(np.concatenate([sizes, fixed[fixed != NO_OFFSET]])))
    while (finer := int(np.gcd.reduce(alignments[unit % alignments != 0], initial=unit))) != unit:
        unit = finer
    return unit


def _items(buffers: Lifetimes, indices: Column) -> tuple[np.ndarray, int]:
    sizes, fixed, alignments = (
        buffers.size[indices],
        buffers.offset[indices],
        buffers.alignment[indices],
    )
    unit = _unit(sizes, fixed, alignments)
    items = np.empty(len(indices), _ITEM)
    items["size"] = sizes // unit
    items["alignment"] = np.maximum(alignments // unit, 1)
    items["fixed_offset"] = np.where(fixed == NO_OFFSET, NO_OFFSET, fixed // unit)
    common_alignment = np.gcd.reduce(items["alignment"])
    items["padded_size"] = -(-items["size"] // common_alignment) * common_alignment
    items["first"], items["end"] = _sections(buffers.lower[indices], buffers.upper[indices])
    return items, unit


def _run(job: _Job, deadline: float, poll: Callable[[], object]) -> None:
    library, handle = _library(), ctypes.byref(job)
    try:
        job.command = _FINISH_SOON if time.monotonic() >= deadline else _KEEP_GOING
        started = library.vmmem_planner_start(handle)
        while not library.vmmem_planner_wait(handle, ctypes.c_long(_POLL_NANOSECONDS)):
            if time.monotonic() >= deadline:
                job.command = _FINISH_SOON
            poll()
    finally:
        library.vmmem_planner_abandon(handle)  # after Ctrl-C, the thread still uses our arrays
    if not started or job.out_of_memory:
        raise OutOfMemoryError(f"out of memory while planning {job.count:,} buffers")


def solve(
    buffers: Lifetimes, capacity: int | None, deadline: float, report: Callable[[int, int], object]
) -> Solution:
    """While the planner runs, ``report`` is called with the best size so far and the load bound."""
    offsets = np.maximum(buffers.offset, 0)
    # Empty buffers are not planned, but the plan must still reach their fixed offsets.
    least_size = int(offsets[buffers.size == 0].max(initial=0))
    indices = np.flatnonzero(buffers.size)
    if not len(indices):
        return Solution(offsets, least_size, least_size)
    indices = indices[np.argsort(buffers.lower[indices], kind="stable")]
    items, unit = _items(buffers, indices)
    placed = np.empty(len(indices), np.int64)
    goal = _NO_CAPACITY if capacity is None else min(capacity, 2 * LARGEST_TOTAL) // unit
    job = _Job(items.ctypes.data, placed.ctypes.data, len(items), goal)

    def in_bytes(units: int) -> int:
        return max(units * unit, least_size)

    _run(job, deadline, lambda: job.size and report(in_bytes(job.size), in_bytes(job.load_bound)))
    offsets[indices] = placed * unit
    return Solution(offsets, in_bytes(job.load_bound), in_bytes(job.proved_bound))
