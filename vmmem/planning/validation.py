"""Checks a plan by following its buffers through time. It shares no code with the solver."""

import ctypes
import functools
from collections.abc import Iterable, Sequence

import numpy as np

from vmmem.errors import InvalidValueError
from vmmem.lifetimes.table import NO_OFFSET, Column, Lifetimes
from vmmem.native.binding import private_library


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(private_library("planner"))
    library.vmmem_find_overlap.restype = ctypes.c_bool
    return library


def _rectangles(buffers: Lifetimes, offsets: Column) -> tuple[Column, Column]:
    """What the placed buffers use, as rows (lower, upper, bottom, top), and each row's owner."""
    owners = np.arange(len(buffers))
    rows = np.stack([buffers.lower, buffers.upper, offsets, offsets + buffers.size], axis=1)
    if len(buffers.gaps):
        # Each gap adds its window, and the whole buffer again from the gap's end.
        gapped = buffers.gaps[:, 0]
        windows, resumed = buffers.gaps[:, 1:].copy(), rows[gapped]
        windows[:, 2:] += offsets[gapped, None]
        resumed[:, 0] = windows[:, 1]
        # A whole stretch is cut short by the next gap of its buffer.
        is_later = np.append(False, gapped[1:] == gapped[:-1])
        rows[gapped[~is_later], 1] = windows[~is_later, 0]
        resumed[np.flatnonzero(is_later) - 1, 1] = windows[is_later, 0]
        rows = np.concatenate([rows, windows, resumed])
        owners = np.concatenate([owners, gapped, gapped])
    used = (rows[:, 0] < rows[:, 1]) & (rows[:, 2] < rows[:, 3]) & (offsets[owners] != NO_OFFSET)
    kept = np.flatnonzero(used)
    kept = kept[np.argsort(rows[kept, 2])]
    return rows.take(kept, axis=0), owners[kept]


def refuse_overlaps(buffers: Lifetimes, offsets: Column) -> None:
    """Raise if two buffers use the same byte at the same time. It skips those with no offset."""
    if (offsets == NO_OFFSET).all():
        return
    rows, owners = _rectangles(buffers, offsets)
    by_lower, by_upper = np.argsort(rows[:, 0]), np.argsort(rows[:, 1])
    # planner/overlaps.c explains the arguments.
    words, pair = np.zeros(len(rows) // 32 + 12, np.uint64), np.zeros(2, np.int64)
    arrays = (array.ctypes for array in (rows, by_lower, by_upper, words, pair))
    if _library().vmmem_find_overlap(*arrays, ctypes.c_int64(len(rows))):
        both = " and ".join(
            f"{buffers.ids[index]!r} at offset {offsets[index]}"
            for index in sorted(owners[pair], key=lambda index: (buffers.lower[index], index))
        )
        raise InvalidValueError(f"buffers {both} overlap while both are live")


def validate(buffers: Iterable[object], offsets: Sequence[int] | Column) -> int:
    """Check offsets, given in the order of ``buffers``, and return the size that they need.

    It raises :class:`~vmmem.InvalidValueError` if one is negative, misaligned or not the buffer's
    fixed offset, or if two buffers overlap while both are live. During a gap, only the bytes of its
    window are live.
    """
    table = Lifetimes.of(buffers)
    placed = np.asarray(offsets if len(offsets) else np.zeros(0, np.int64))
    if placed.shape != (len(table),) or placed.dtype.kind not in "iu":
        raise InvalidValueError(f"offsets must be {len(table)} integers, one for each buffer")
    placed = placed.astype(np.int64)
    faults = {
        "is out of range": (placed < 0) | (placed > 2**62),
        "is not a multiple of its alignment": placed % table.alignment != 0,
        "is not where it was pinned": (table.offset != NO_OFFSET) & (placed != table.offset),
    }
    for fault, wrong in faults.items():
        for index in np.flatnonzero(wrong)[:1]:
            raise InvalidValueError(
                f"buffer {table.ids[index]!r} at offset {placed[index]} {fault}"
            )
    refuse_overlaps(table, placed)
    return int((placed + table.size).max(initial=0))
