"""The steps at which a buffer uses only some of its bytes, or none."""

import heapq
import itertools
import operator
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from vmmem.lifetimes.cells import quoted

_Rows: TypeAlias = NDArray[np.int64]
_TEXT = re.compile(r"([0-9]{1,19})-([0-9]{1,19})(?:@([0-9]{1,19}):([0-9]{1,19}))?")


class Gap(NamedTuple):
    """During the steps ``[lower, upper)``, a buffer uses only its bytes ``[start, end)``."""

    lower: int
    upper: int
    start: int = 0
    end: int = 0

    def as_text(self) -> str:
        window = f"@{self.start}:{self.end}" if self.end else ""
        return f"{self.lower}-{self.upper}{window}"

    def as_field(self) -> tuple[object, ...]:
        """The form that it has in ``Lifetime.gaps``."""
        return (*self[:2], self[2:]) if self.end else self[:2]


def parse_gaps(text: str, inclusive: bool = False) -> list[Gap]:
    """Read ``L-U`` or ``L-U@a:b``, with spaces between. ``inclusive`` puts ``U`` in the gap."""
    gaps = []
    for word in text.split():
        if not (match := _TEXT.fullmatch(word)):
            raise ValueError(f"gap {quoted(word)} is not of the form L-U or L-U@a:b")
        lower, upper, start, end = map(int, match.groups("0"))
        if lower > upper or start > end:
            raise ValueError(f"gap {quoted(word)} ends before it begins")
        gaps.append(Gap(lower, upper + inclusive, start, end))
    return gaps


def _from_numbers(item: Any) -> Gap:
    # Other sequences, such as a range of steps, might have the right length only by chance.
    match tuple(item) if isinstance(item, tuple | list | np.ndarray) else None:
        case (lower, upper) | (lower, upper, None):
            gap = Gap(lower, upper)
        case (lower, upper, (start, end)) | (lower, upper, start, end):
            gap = Gap(lower, upper, start, end)
        case _:
            raise ValueError(f"{item!r} is not (L, U) or (L, U, (a, b))")
    gap = Gap._make(map(operator.index, gap))
    if gap.lower > gap.upper or gap.start > gap.end:
        raise ValueError(f"{item!r} ends before it begins")
    return gap


def gaps_in_field(field: Any) -> list[Gap]:
    """Read ``Lifetime.gaps``. Raises ``ValueError`` or ``TypeError`` if it is of no known form."""
    gaps: list[Gap] = []
    for item in () if field is None else [field] if isinstance(field, str) else field:
        gaps += parse_gaps(item) if isinstance(item, str) else [_from_numbers(item)]
    return gaps


def _without_overlaps(gaps: list[Gap]) -> Iterator[Gap]:
    """Cut sorted gaps at every bound. Each piece's window covers those of all the gaps over it."""
    waiting = gaps[::-1]
    # Heaps of the windows that have begun, with the step at which each ends.
    starts: list[tuple[int, int]] = []
    negated_ends: list[tuple[int, int]] = []
    covered_until = 0
    for lower, upper in itertools.pairwise(sorted({step for gap in gaps for step in gap[:2]})):
        while waiting and waiting[-1].lower == lower:
            gap = waiting.pop()
            covered_until = max(covered_until, gap.upper)
            if gap.end:
                heapq.heappush(starts, (gap.start, gap.upper))
                heapq.heappush(negated_ends, (-gap.end, gap.upper))
        for heap in starts, negated_ends:
            while heap and heap[0][1] <= lower:
                heapq.heappop(heap)
        if starts:
            yield Gap(lower, upper, starts[0][0], -negated_ends[0][0])
        elif lower < covered_until:
            yield Gap(lower, upper)


def _as_rows(numbers: list[int]) -> _Rows:
    try:
        return np.array(numbers, np.int64).reshape(-1, 5)
    except OverflowError:
        # Python's own integers are slow, but can hold such a number until it has been cut down.
        return np.array(numbers, object).reshape(-1, 5)


def _in_order(rows: _Rows) -> _Rows:
    return rows.take(np.lexsort((rows[:, 1], rows[:, 0])), axis=0)


def gap_rows(given: Iterable[tuple[int, list[Gap]]], lower: Any, upper: Any, size: Any) -> _Rows:
    """Make ``Lifetimes.gaps`` from buffers' indices and gaps, and the table's columns.

    Gaps are cut to their buffer's lifetime and size. Where they disagree, a byte counts as used.
    """
    rows = _as_rows([n for index, gaps in given for gap in gaps for n in (index, *gap)])
    if not len(rows):
        return rows
    lower, upper, size = (np.asarray(column, np.int64) for column in (lower, upper, size))
    buffers, (first, last, start, end) = rows[:, 0].astype(np.int64), rows.T[1:]
    first[:], last[:] = np.maximum(first, lower[buffers]), np.minimum(last, upper[buffers])
    is_unused = start == end
    start[:], end[:] = np.maximum(start, 0), np.minimum(end, size[buffers])
    # A window that lies wholly outside the buffer must be a mistake, so it frees nothing.
    is_outside = start >= end
    start[is_outside], end[is_outside] = 0, size[buffers[is_outside]]
    end[is_unused] = 0
    rows = _in_order(rows[first < last].astype(np.int64))

    buffers, first, last = rows.T[:3]
    overlaps = (buffers[1:] == buffers[:-1]) & (first[1:] < last[:-1])
    is_tangled = np.isin(buffers, buffers[1:][overlaps])
    pieces = [
        number
        for index, group in itertools.groupby(rows[is_tangled].tolist(), operator.itemgetter(0))
        for gap in _without_overlaps([Gap(*row[1:]) for row in group])
        for number in (index, *gap)
    ]
    rows = _in_order(np.concatenate([rows[~is_tangled], _as_rows(pieces)]))
    return rows.compress(rows[:, 4] - rows[:, 3] < size[rows[:, 0]], axis=0)
