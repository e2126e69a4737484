"""Buffers and their lifetimes, in columns."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from vmmem.errors import InvalidTypeError, InvalidValueError
from vmmem.lifetimes.rows import ESCAPED_COLUMN, escape_rows, needs_escape, print_rows
from vmmem.lifetimes.writing import FilePath, writing_text

Column: TypeAlias = NDArray[np.int64]

NO_OFFSET = -1
LARGEST_NUMBER = 2**63 - 1
# The limit on all sizes together. It leaves room to add padding and an offset without overflow.
LARGEST_TOTAL = 2**61


class Lifetime(NamedTuple):
    """One buffer, which is live from ``lower`` up to, but not including, ``upper``."""

    id: Hashable
    """Its name, which no other buffer has."""
    lower: int
    """The first step at which it is live."""
    upper: int
    """The first step at which it is no longer live."""
    size: int
    """Its size in bytes."""
    alignment: int = 1
    """What its offset must be a multiple of."""
    offset: int | None = None
    """Where a plan has placed it. If this is given to the planner, the buffer must stay there."""
    label: str = ""
    """Text for reports."""
    hint: int | None = None
    """A suggested offset. It is accepted, and not used."""
    gaps: Sequence[object] = ()
    """Times at which it is unused. They are accepted, and treated as occupied."""


def _as_lifetime(buffer: Any, index: int) -> Lifetime:
    try:
        if isinstance(buffer, str | bytes):
            raise TypeError
        lifetime = Lifetime(**buffer) if isinstance(buffer, Mapping) else Lifetime(*buffer)
        hash(lifetime.id)
    except TypeError:
        raise InvalidTypeError(
            f"buffers[{index}] must be a Lifetime, or a tuple or a dict of its fields, "
            f"got {buffer!r}"
        ) from None
    return lifetime


def _number(buffer: Lifetime, field: str) -> int:
    value = getattr(buffer, field)
    if value is None and field == "offset":
        return NO_OFFSET
    if isinstance(value, bool) or not hasattr(type(value), "__index__"):
        raise InvalidTypeError(f"buffer {buffer.id!r}: {field} must be an integer, got {value!r}")
    if not 0 <= (number := operator.index(value)) <= LARGEST_NUMBER:
        problem = "negative" if number < 0 else "too large"
        raise InvalidValueError(f"buffer {buffer.id!r}: {field} is {problem}")
    return number


class Lifetimes:
    """A checked, read-only table of buffers. Iterating over it gives each :class:`Lifetime`.

    ``buffers`` holds lifetimes, or tuples or dicts of their fields.
    """

    _NUMBERS = ("lower", "upper", "size", "alignment", "offset")

    ids: list[Hashable]
    labels: list[str]
    lower: Column
    upper: Column
    size: Column
    alignment: Column
    offset: Column

    def __init__(self, buffers: Iterable[object] = ()) -> None:
        if not isinstance(buffers, Iterable):
            raise InvalidTypeError(f"buffers must be an iterable, got {buffers!r}")
        rows = [_as_lifetime(buffer, index) for index, buffer in enumerate(buffers)]
        numbers = [[_number(row, field) for row in rows] for field in self._NUMBERS]
        self._fill([row.id for row in rows], [str(row.label or "") for row in rows], numbers)
        self._check(lambda index: f"buffers[{index}]")

    @classmethod
    def of(cls, buffers: Any) -> Lifetimes:
        """Return ``buffers`` as a table. A table or a trace is not copied."""
        table = getattr(buffers, "lifetimes", buffers)
        return table if isinstance(table, Lifetimes) else cls(buffers)

    @classmethod
    def _from_columns(
        cls, ids: list[Hashable], labels: list[str], numbers: Sequence[Any]
    ) -> Lifetimes:
        table = object.__new__(cls)
        table._fill(ids, labels, numbers)
        return table

    def _fill(self, ids: list[Hashable], labels: list[str], numbers: Sequence[Any]) -> None:
        self.ids, self.labels = ids, labels
        for field, values in zip(self._NUMBERS, numbers, strict=True):
            column = np.asarray(values, np.int64)
            column.flags.writeable = False
            setattr(self, field, column)

    def _with(self, **numbers: Column) -> Lifetimes:
        columns = [numbers.get(field, getattr(self, field)) for field in self._NUMBERS]
        return self._from_columns(self.ids, self.labels, columns)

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
        if len(set(self.ids)) < len(self):
            seen: dict[Hashable, int] = {}
            for index, name in enumerate(self.ids):
                if (first := seen.setdefault(name, index)) != index:
                    raise InvalidValueError(
                        f"{source}{where(index)}: duplicate id {name!r}; {where(first)} has it too"
                    )

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> Lifetime:
        lower, upper, size, alignment, offset = (
            int(getattr(self, f)[index]) for f in self._NUMBERS
        )
        fixed = None if offset == NO_OFFSET else offset
        return Lifetime(self.ids[index], lower, upper, size, alignment, fixed, self.labels[index])

    def __iter__(self) -> Iterator[Lifetime]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"<Lifetimes of {len(self):,} buffers>"

    def events(self) -> tuple[Column, NDArray[np.bool_]]:
        """List every start and end of a buffer in time order. Within one step, ends come first.

        Returns two arrays: the index of each event's buffer, and whether the event is a start.
        """
        order = np.argsort(np.concatenate([self.upper, self.lower]), kind="stable")
        starts = order >= len(self)
        return order - len(self) * starts, starts

    def live_bytes(self) -> Column:
        """The bytes that are live after each of the :meth:`events`."""
        buffers, starts = self.events()
        return np.cumsum(np.where(starts, 1, -1) * self.size[buffers])

    @property
    def peak_live_bytes(self) -> int:
        """The most bytes that are live at once."""
        return int(self.live_bytes().max(initial=0))

    def save(self, path: FilePath) -> None:
        """Write a CSV file, whole or not at all. A name that ends in ``.gz`` is gzipped."""
        columns: dict[str, Iterable[object]] = {"id": self.ids}
        columns |= {field: map(int, getattr(self, field)) for field in ("lower", "upper", "size")}
        if (self.alignment != 1).any():
            columns["alignment"] = map(int, self.alignment)
        if any(self.labels):
            columns["label"] = self.labels
        if (self.offset != NO_OFFSET).any():
            columns["offset"] = ("" if at == NO_OFFSET else at for at in map(int, self.offset))
        header = list(columns)
        rows: Iterable[Sequence[str]] = zip(*(map(str, c) for c in columns.values()), strict=True)
        if self._needs_escapes():
            names = [header.index(name) for name in ("id", "label") if name in header]
            rows = escape_rows(rows, names, (), len(header))
            header.append(ESCAPED_COLUMN)
        with writing_text(path) as file:
            print_rows(file, header, rows)

    def _needs_escapes(self) -> bool:
        return any(map(needs_escape, itertools.chain(set(self.labels), map(str, self.ids))))
