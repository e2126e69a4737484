"""The steps at which a buffer uses only some of its bytes, or none."""

import heapq
import itertools
import operator
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from vmmem.lifetimes.cells import quoted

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


def _clipped(gap: Gap, lower: int, upper: int, size: int) -> Gap:
    start, end = max(gap.start, 0), min(gap.end, size)
    if gap.start == gap.end:
        start = end = 0
    elif start >= end:
        # A window that lies wholly outside the buffer must be a mistake, so it frees nothing.
        start, end = 0, size
    return Gap(max(gap.lower, lower), min(gap.upper, upper), start, end)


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


def normalised(gaps: Iterable[Gap], lower: int, upper: int, size: int) -> list[Gap]:
    """One buffer's gaps in order: within its lifetime and size, not empty, and not overlapping.

    Where gaps disagree about a byte, it counts as used.
    """
    clipped = (_clipped(gap, lower, upper, size) for gap in gaps)
    kept = sorted(gap for gap in clipped if gap.lower < gap.upper)
    if any(first.upper > second.lower for first, second in itertools.pairwise(kept)):
        kept = list(_without_overlaps(kept))
    return [gap for gap in kept if gap.end - gap.start < size]
