"""Buffers and their lifetimes, in columns."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from vmmem.errors import InvalidTypeError, InvalidValueError
from vmmem.lifetimes.cells import LARGEST_NUMBER
from vmmem.lifetimes.fields import NO_OFFSET, NO_TIME, as_lifetime, extra_columns, number_in
from vmmem.lifetimes.gaps import Gap
from vmmem.lifetimes.info import Coverage
from vmmem.lifetimes.lifetime import Lifetime
from vmmem.lifetimes.rows import any_needs_escape
from vmmem.lifetimes.saving import Layout, save_parts
from vmmem.lifetimes.stacks import Stack
from vmmem.lifetimes.writing import FilePath

__all__ = [
    "LARGEST_NUMBER",
    "LARGEST_TOTAL",
    "NO_OFFSET",
    "NO_TIME",
    "Column",
    "Coverage",
    "Lifetime",
    "Lifetimes",
]

Column: TypeAlias = NDArray[np.int64]

# The limit on all sizes together. It leaves room to add padding and an offset without overflow.
LARGEST_TOTAL = 2**61


def _read_only(values: Any, dtype: Any = np.int64) -> NDArray[Any]:
    column = np.asarray(values, dtype)
    column.flags.writeable = False
    return column


def _seconds(microseconds: int) -> float | None:
    return None if microseconds == NO_TIME else microseconds / 1e6


def _stable_order(steps: Column) -> Column:
    index_bits = len(steps).bit_length()
    if steps.max(initial=0) >> (63 - index_bits):
        return np.argsort(steps, kind="stable")
    # Sorting numbers is several times faster than argsort, so each step carries its own index.
    keys = steps << index_bits
    keys |= np.arange(len(steps))
    keys.sort()
    keys &= (1 << index_bits) - 1
    return keys


class Lifetimes:
    """A checked, read-only table of buffers. Iterating over it gives each :class:`Lifetime`.

    ``buffers`` holds lifetimes, or tuples or dicts of their fields.
    """

    _NUMBERS = ("lower", "upper", "size", "alignment", "offset")
    _EXTRAS = ("gaps", "freed", "lower_time", "upper_time", "stacks", "stack_numbers", "coverage")

    ids: list[Hashable]
    labels: list[str]
    lower: Column
    upper: Column
    size: Column
    alignment: Column
    offset: Column
    gaps: Column
    """A row ``(buffer's index, lower, upper, start, end)`` for each gap, in order. During those
    steps the buffer uses only its bytes from ``start`` up to ``end``, or none if both are 0."""
    freed: NDArray[np.bool_]
    """False for each block that was still live when the trace ended."""
    lower_time: Column
    """When each block was allocated, in microseconds since the Unix epoch, or -1 if unknown."""
    upper_time: Column
    """Likewise when each was freed, or else when the trace ended."""
    stacks: list[Stack]
    """The distinct stacks. The first is the empty one."""
    stack_numbers: Column
    """Each block's index into :attr:`stacks`."""
    coverage: Coverage
    """How much of the run the table holds."""

    def __init__(self, buffers: Iterable[object] = ()) -> None:
        if not isinstance(buffers, Iterable):
            raise InvalidTypeError(f"buffers must be an iterable, got {buffers!r}")
        rows = [as_lifetime(buffer, index) for index, buffer in enumerate(buffers)]
        numbers = [[number_in(row, field) for row in rows] for field in self._NUMBERS]
        labels, extras = [str(row.label or "") for row in rows], extra_columns(rows, numbers)
        if isinstance(buffers, Lifetimes):
            extras["coverage"] = buffers.coverage
        self._fill([row.id for row in rows], labels, numbers, **extras)
        self._check(lambda index: f"buffers[{index}]")

    @classmethod
    def of(cls, buffers: Any) -> Lifetimes:
        """Return ``buffers`` as a table. A table or a trace is not copied."""
        table = getattr(buffers, "lifetimes", buffers)
        return table if isinstance(table, Lifetimes) else cls(buffers)

    @classmethod
    def _from_columns(
        cls, ids: list[Hashable], labels: list[str], numbers: Sequence[Any], **extras: Any
    ) -> Lifetimes:
        """Make a table without checking or copying. ``extras`` are any of ``_EXTRAS``."""
        table = object.__new__(cls)
        table._fill(ids, labels, numbers, **extras)
        return table

    def _fill(
        self,
        ids: list[Hashable],
        labels: list[str],
        numbers: Sequence[Any],
        *,
        gaps: Any = (),
        freed: Any = None,
        lower_time: Any = None,
        upper_time: Any = None,
        stacks: list[Stack] | None = None,
        stack_numbers: Any = None,
        coverage: Coverage | None = None,
    ) -> None:
        def column_or(values: Any, default: int, dtype: Any = np.int64) -> NDArray[Any]:
            return _read_only(
                np.full(len(ids), default, dtype) if values is None else values, dtype
            )

        self.ids, self.labels = ids, labels
        for field, values in zip(self._NUMBERS, numbers, strict=True):
            setattr(self, field, _read_only(values))
        self.gaps = _read_only(gaps).reshape(-1, 5)
        self.freed = column_or(freed, True, np.bool_)
        self.lower_time = column_or(lower_time, NO_TIME)
        self.upper_time = column_or(upper_time, NO_TIME)
        self.stacks = stacks or [()]
        self.stack_numbers = column_or(stack_numbers, 0)
        self.coverage = coverage or Coverage()

    def _with(self, **changes: Any) -> Lifetimes:
        numbers = [changes.pop(field, getattr(self, field)) for field in self._NUMBERS]
        extras = {name: getattr(self, name) for name in self._EXTRAS} | changes
        return self._from_columns(self.ids, self.labels, numbers, **extras)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A table that an earlier release pickled has none of the extra attributes."""
        extras = {name: state[name] for name in self._EXTRAS if name in state}
        vars(self).update(state)
        self._fill(self.ids, self.labels, [state[field] for field in self._NUMBERS], **extras)

    def _address_alignments(self) -> Column:
        """The largest power of two that divides each alignment. Allocators accept no others."""
        return self.alignment & -self.alignment

    def _check(self, where: Callable[[int], str], source: str = "") -> None:
        def refuse(wrong: NDArray[np.bool_], cause: str) -> None:
            if wrong.any():
                index = int(wrong.argmax())
                cause = cause.format(**self[index]._asdict())
                raise InvalidValueError(f"{source}{where(index)}: {cause}")

        refuse(self.upper <= self.lower, "upper ({upper}) is not above lower ({lower})")
        refuse(self.alignment == 0, "alignment is 0, and must be at least 1")
        misplaced = (self.offset != NO_OFFSET) & (self.offset % self.alignment != 0)
        refuse(misplaced, "offset ({offset}) is not a multiple of the alignment ({alignment})")
        total = np.cumsum(self.size + self.alignment.astype(float)) + self.offset
        refuse(total > LARGEST_TOTAL, "sizes and offsets overflow: they come to over 2**61 bytes")
        # For millions of ids, sorting their hashes takes far less time and memory than a set.
        hashes = np.sort(np.fromiter(map(hash, self.ids), np.int64, len(self)))
        if (hashes[1:] == hashes[:-1]).any():
            seen: dict[Hashable, int] = {}
            for index, name in enumerate(self.ids):
                if (first := seen.setdefault(name, index)) != index:
                    raise InvalidValueError(
                        f"{source}{where(index)}: duplicate id {name!r}; {where(first)} has it too"
                    )

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> Lifetime:
        name, index = self.ids[index], operator.index(index) % len(self)
        offset = self.offset.item(index)
        return Lifetime(
            name,
            self.lower.item(index),
            self.upper.item(index),
            self.size.item(index),
            self.alignment.item(index),
            None if offset == NO_OFFSET else offset,
            self.labels[index],
            gaps=self._gaps_of(index),
            stack=self.stacks[self.stack_numbers.item(index)],
            freed=self.freed.item(index),
            lower_time=_seconds(self.lower_time.item(index)),
            upper_time=_seconds(self.upper_time.item(index)),
        )

    def _gaps_of(self, index: int) -> tuple[object, ...]:
        if not len(self.gaps):
            return ()
        rows = self.gaps[self._gap_bounds[index] : self._gap_bounds[index + 1]].tolist()
        return tuple(Gap(*row[1:]).as_field() for row in rows)

    @functools.cached_property
    def _gap_bounds(self) -> Column:
        return np.searchsorted(self.gaps[:, 0], np.arange(len(self) + 1))

    def __iter__(self) -> Iterator[Lifetime]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"<Lifetimes of {len(self):,} buffers>"

    @functools.cached_property
    def _events(self) -> tuple[Column, NDArray[np.bool_]]:
        order = _stable_order(np.concatenate([self.upper, self.lower]))
        starts = order >= len(self)
        order -= len(self) * starts
        return _read_only(order), _read_only(starts, np.bool_)

    @functools.cached_property
    def _live_bytes(self) -> Column:
        buffers, starts = self._events
        changes = self.size[buffers]
        np.negative(changes, out=changes, where=~starts)
        return _read_only(np.cumsum(changes, out=changes))

    def events(self) -> tuple[Column, NDArray[np.bool_]]:
        """List every start and end of a buffer in time order. Within one step, ends come first.

        Returns two arrays: the index of each event's buffer, and whether the event is a start.
        """
        buffers, starts = self._events
        return buffers.copy(), starts.copy()

    def live_bytes(self) -> Column:
        """The bytes that are live after each of the :meth:`events`.

        A buffer counts in full during its gaps, because an allocator cannot use them.
        """
        return self._live_bytes.copy()

    @property
    def peak_live_bytes(self) -> int:
        """The most bytes that are live at once. A plan that uses gaps can be smaller."""
        return int(self._live_bytes.max(initial=0))

    def save(self, path: FilePath) -> None:
        """Write a CSV file, whole or not at all. A name that ends in ``.gz`` is gzipped."""
        save_parts(path, [self], Layout.of(self))

    def _needs_escapes(self) -> bool:
        batches = (self.ids[first : first + 4096] for first in range(0, len(self), 4096))
        return any_needs_escape(set(self.labels)) or any(
            any_needs_escape(list(map(str, batch))) for batch in batches
        )
