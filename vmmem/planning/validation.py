"""Checks a plan by following its buffers through time. It shares no code with the solver."""

import bisect
from collections.abc import Iterable, Sequence

import numpy as np

from vmmem.errors import InvalidValueError
from vmmem.lifetimes.table import NO_OFFSET, Column, Lifetimes


def _first_overlap(buffers: Lifetimes, offsets: Column, indices: Column) -> tuple[int, int] | None:
    """Two of these buffers that overlap while both are live, if there are any.

    It visits each end and each start in time order, ends first, and keeps the live buffers sorted
    by offset. Those do not overlap each other, so a new buffer has to be compared with only one.
    """
    times = np.concatenate([buffers.upper[indices], buffers.lower[indices]])
    starts, ends = offsets[indices].tolist(), (offsets + buffers.size)[indices].tolist()
    # The live buffers' offsets: one sorted list, cut into chunks so that inserting stays cheap.
    chunks: list[list[int]] = [[]]
    chunk_starts, count = [-1], len(indices)
    owners: dict[int, int] = {}
    for event in np.argsort(times, kind="stable").tolist():
        index = event % count
        # For a new buffer, this finds the last live one that starts before its end.
        address = starts[index] if event < count else ends[index] - 1
        chunk_index = bisect.bisect(chunk_starts, address) - 1
        chunk = chunks[chunk_index]
        position = bisect.bisect(chunk, address)
        if event < count:  # the buffer's lifetime ends
            del chunk[position - 1], owners[address]
            if chunk_index and chunk:
                chunk_starts[chunk_index] = chunk[0]
            elif chunk_index:
                del chunks[chunk_index], chunk_starts[chunk_index]
            continue
        if position and ends[below := owners[chunk[position - 1]]] > starts[index]:
            return int(indices[below]), int(indices[index])
        chunk.insert(position, starts[index])
        owners[starts[index]] = index
        if len(chunk) > 1024:
            chunks[chunk_index : chunk_index + 1] = chunk[:512], chunk[512:]
            chunk_starts.insert(chunk_index + 1, chunk[512])
    return None


def refuse_overlaps(buffers: Lifetimes, offsets: Column) -> None:
    """Raise if two buffers overlap while both are live. It skips those with no offset or size."""
    indices = np.flatnonzero((offsets != NO_OFFSET) & (buffers.size > 0))
    if pair := _first_overlap(buffers, offsets, indices):
        both = " and ".join(f"{buffers.ids[index]!r} at offset {offsets[index]}" for index in pair)
        raise InvalidValueError(f"buffers {both} overlap while both are live")


def validate(buffers: Iterable[object], offsets: Sequence[int] | Column) -> int:
    """Check offsets, given in the order of ``buffers``, and return the size that they need.

    It raises :class:`~vmmem.InvalidValueError` if one is negative, misaligned or not the buffer's
    fixed offset, or if two buffers overlap while both are live.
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
