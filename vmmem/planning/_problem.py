"""Turns buffers into the items and pieces of planner.h, which explains those terms."""

from typing import NamedTuple

import numpy as np

from vmmem.lifetimes.table import NO_OFFSET, Column, Lifetimes

_SECTIONS = [("first", np.int32), ("end", np.int32)]
_ITEM = np.dtype(
    [(name, np.int64) for name in ("size", "padded_size", "alignment", "fixed_offset")] + _SECTIONS
)
_PIECE = np.dtype([(name, np.int64) for name in ("bottom", "top", "padded_top")] + _SECTIONS)


class Problem(NamedTuple):
    indices: Column
    """The buffer that each item stands for."""
    unit: int
    """The number of bytes that sizes and offsets are counted in."""
    items: np.ndarray
    pieces: np.ndarray
    first_piece: Column


class _Pieces(NamedTuple):
    """The pieces of each buffer are next to each other, in time order."""

    buffer: Column
    lower: Column
    upper: Column
    bottom: Column
    top: Column

    def take(self, which: np.ndarray) -> "_Pieces":
        return _Pieces(*(column[which] for column in self))


def _stable_order(times: Column) -> Column:
    """As a stable argsort. Sorting each time with its index in the low bits is far quicker."""
    bits = len(times).bit_length()
    if (steps := times - times.min()).max() >> (63 - bits):
        return np.argsort(times, kind="stable")
    keys: Column = steps << bits
    keys |= np.arange(len(times))
    keys.sort()
    keys &= (1 << bits) - 1
    return keys


def _pieces(buffers: Lifetimes) -> _Pieces:
    count = len(buffers)
    pieces = _Pieces(
        np.arange(count), buffers.lower, buffers.upper, np.zeros(count, np.int64), buffers.size
    )
    if len(buffers.gaps):
        # A buffer with n gaps is 2n + 1 pieces, of which every second one is a gap's window.
        owner, lower, upper, start, end = buffers.gaps.T
        pieces = pieces.take(np.repeat(pieces.buffer, 1 + 2 * np.bincount(owner, minlength=count)))
        windows = owner + 2 * np.arange(len(owner)) + 1
        pieces.upper[windows - 1] = pieces.lower[windows] = lower
        pieces.upper[windows] = pieces.lower[windows + 1] = upper
        pieces.bottom[windows], pieces.top[windows] = start, end
    used = (pieces.lower < pieces.upper) & (pieces.bottom < pieces.top)
    return pieces if used.all() else pieces.take(used)


def _in_time_order(pieces: _Pieces) -> tuple[_Pieces, Column]:
    """Sorts the buffers by their first use, and gives planner.h's ``first_piece`` for them."""
    starts = np.flatnonzero(np.diff(pieces.buffer, prepend=-1))
    order = _stable_order(pieces.lower[starts])
    if len(starts) == len(pieces.buffer):
        return pieces.take(order), np.arange(len(order) + 1)
    counts = np.diff(starts, append=len(pieces.buffer))[order]
    first_piece = np.append(0, np.cumsum(counts))
    moves = np.repeat(starts[order] - first_piece[:-1], counts)
    return pieces.take(np.arange(len(moves)) + moves), first_piece


def _sections(lower: Column, upper: Column) -> tuple[Column, Column]:
    """Each piece's first section, and the section after its last.

    A section is a moment at which the latest event was a start and the next is an end. Whatever is
    live at any other moment is also live in one of these, so only they need to be checked.
    """
    events = _stable_order(np.concatenate([upper, lower]))
    is_start = events >= len(upper)
    sections_before = np.zeros(len(events), np.int64)
    sections_before[events[1:]] = np.cumsum(is_start[:-1] & ~is_start[1:])
    return sections_before[len(upper) :], sections_before[: len(upper)]


def _unit(lengths: list[Column], alignments: Column) -> int:
    """The number of bytes that the planner counts in.

    If every size is a multiple of 64, so is every offset of a tight plan, and the search need not
    try those between. The unit divides all sizes, windows and fixed offsets. Each alignment must
    either divide the unit or be a multiple of it.
    """
    unit = int(np.gcd.reduce([np.gcd.reduce(column) for column in lengths]))
    while (finer := int(np.gcd.reduce(alignments[unit % alignments != 0], initial=unit))) != unit:
        unit = finer
    return unit


def translate(buffers: Lifetimes) -> Problem | None:
    """It leaves out the buffers that never use a byte, and returns None if that is all of them."""
    used = _pieces(buffers)
    if not len(used.buffer):
        return None
    used, first_piece = _in_time_order(used)
    indices = used.buffer[first_piece[:-1]]
    sizes, fixed = buffers.size[indices], buffers.offset[indices]
    alignments = buffers.alignment[indices]
    unit = _unit([sizes, fixed[fixed != NO_OFFSET], buffers.gaps[:, 3:].ravel()], alignments)
    alignments, bottoms = np.maximum(alignments // unit, 1), used.bottom // unit
    step = np.gcd.reduce(bottoms[bottoms > 0], initial=np.gcd.reduce(alignments))

    pieces = np.empty(len(used.buffer), _PIECE)
    pieces["bottom"], pieces["top"] = bottoms, used.top // unit
    pieces["padded_top"] = -(-used.top // (unit * step)) * step
    first, end = _sections(used.lower, used.upper)
    pieces["first"], pieces["end"] = first, end

    items = np.empty(len(indices), _ITEM)
    items["size"], items["padded_size"] = sizes // unit, -(-sizes // (unit * step)) * step
    items["alignment"] = alignments
    items["fixed_offset"] = fixed // unit  # NO_OFFSET is -1, which this leaves as it is
    items["first"], items["end"] = first[first_piece[:-1]], end[first_piece[1:] - 1]
    return Problem(indices, unit, items, pieces, first_piece)
