"""Runs ``libvmmem_planner``, and enforces the time limit."""

from __future__ import annotations

import ctypes
import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from vmmem.errors import OutOfMemoryError
from vmmem.lifetimes.table import LARGEST_TOTAL, Column, Lifetimes
from vmmem.native.binding import private_library
from vmmem.planning._problem import translate

# These mirror planner.h, which explains the fields and the terms.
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
        *((name, ctypes.c_void_p) for name in ("items", "pieces", "first_piece", "offsets")),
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
    start = time.monotonic()
    offsets = np.maximum(buffers.offset, 0)
    # Buffers that use no byte are not planned, but the plan must still reach their ends.
    least_size = int((offsets + buffers.size).max(initial=0))
    problem = translate(buffers)
    if problem is None:
        return Solution(offsets, least_size, least_size)
    indices, unit = problem.indices, problem.unit
    arrays = problem.items, problem.pieces, problem.first_piece
    placed = np.empty(len(indices), np.int64)
    goal = _NO_CAPACITY if capacity is None else min(capacity, 2 * LARGEST_TOTAL) // unit
    job = _Job(*(array.ctypes.data for array in (*arrays, placed)), len(indices), goal)
    job.load_bound = least_size // unit

    def in_bytes(units: int) -> int:
        return max(units * unit, least_size)

    # Checking the plan takes about as long as translating did, and must fit in the limit too.
    deadline -= time.monotonic() - start
    _run(job, deadline, lambda: job.size and report(in_bytes(job.size), in_bytes(job.load_bound)))
    offsets[indices] = placed * unit
    return Solution(offsets, in_bytes(job.load_bound), in_bytes(job.proved_bound))
