"""Writes tables as CSV, a few thousand rows at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from vmmem.lifetimes import info
from vmmem.lifetimes.fields import NO_OFFSET, NO_TIME
from vmmem.lifetimes.gaps import Gap
from vmmem.lifetimes.rows import ESCAPED, ESCAPED_COLUMN, text_cells
from vmmem.lifetimes.stack_cells import StackWriter
from vmmem.lifetimes.writing import FilePath, writing_text

if TYPE_CHECKING:
    from vmmem.lifetimes.table import Column, Lifetimes

_BATCH_ROWS = 4096


class Layout(NamedTuple):
    """Which optional columns a file has."""

    alignment: bool = False
    label: bool = False
    offset: bool = False
    gaps: bool = False
    escaped: bool = False
    """Whether ``rows.needs_escape`` is true of any id or label."""
    recorded: bool = False
    """Whether it says when blocks were allocated and freed, and which were not freed."""
    stacks: bool = False

    @classmethod
    def of(cls, table: Lifetimes) -> Layout:
        """The fewest columns that hold all of ``table``."""
        return cls(
            alignment=bool((table.alignment != 1).any()),
            label=any(table.labels),
            offset=bool((table.offset != NO_OFFSET).any()),
            gaps=len(table.gaps) > 0,
            escaped=table._needs_escapes(),
            recorded=_earliest_time(table) is not None or not table.freed.all(),
            stacks=bool(table.stack_numbers.any()),
        )

    def column_names(self, has_info: bool) -> list[str]:
        groups = {
            ("id", "lower", "upper", "size"): True,
            ("alignment",): self.alignment,
            ("label",): self.label,
            ("offset",): self.offset,
            ("gaps",): self.gaps,
            (ESCAPED_COLUMN,): self.escaped,
            (info.FREED_COLUMN, *info.TIME_COLUMNS): self.recorded,
            (info.STACK_COLUMN, info.FRAMES_COLUMN): self.stacks,
            (info.INFO_COLUMN,): has_info,
        }
        return [name for names, is_present in groups.items() if is_present for name in names]


def _earliest_time(table: Lifetimes) -> int | None:
    known = (column[column != NO_TIME] for column in (table.lower_time, table.upper_time))
    return min((int(times.min()) for times in known if len(times)), default=None)


def _blank_where(is_blank: np.typing.NDArray[np.bool_], numbers: Column) -> Sequence[object]:
    cells: list[object] = numbers.tolist()
    for index in np.flatnonzero(is_blank).tolist():
        cells[index] = ""
    return cells


def _gap_cells(table: Lifetimes, first: int, count: int) -> list[str]:
    words: list[list[str]] = [[] for _ in range(count)]
    bounds = table._gap_bounds
    for index, *gap in table.gaps[bounds[first] : bounds[first + count]].tolist():
        words[index - first].append(Gap(*gap).as_text())
    return list(map(" ".join, words))


class _RowFormatter:
    def __init__(self, layout: Layout, names: list[str], start_us: int) -> None:
        self._layout, self._names, self._start_us = layout, names, start_us
        self._stack_writer = StackWriter()
        self._written_stacks = {0}

    def batches(self, table: Lifetimes) -> Iterator[str]:
        for first in range(0, len(table), _BATCH_ROWS):
            rows = slice(first, first + _BATCH_ROWS)
            cells = self._texts(table, rows) | self._numbers(table, rows)
            count, width = len(cells["id"]), len(cells)
            flat: list[object] = [""] * (count * width)
            for place, name in enumerate(name for name in self._names if name in cells):
                flat[place::width] = cells[name]
            template = ",".join("%s" if name in cells else "" for name in self._names) + "\n"
            # One call formats the whole batch, which is much faster than a call for each row.
            yield (template * count) % tuple(flat)

    def _numbers(self, table: Lifetimes, rows: slice) -> dict[str, Sequence[object]]:
        layout = self._layout
        fields = ["lower", "upper", "size", *["alignment"] * layout.alignment]
        cells = {field: getattr(table, field)[rows].tolist() for field in fields}
        if layout.offset:
            cells["offset"] = _blank_where(table.offset[rows] == NO_OFFSET, table.offset[rows])
        if layout.recorded:
            cells[info.FREED_COLUMN] = table.freed[rows].view(np.uint8).tolist()
            both = table.lower_time[rows], table.upper_time[rows]
            for name, times in zip(info.TIME_COLUMNS, both, strict=True):
                # A later part can have a time before the start only if the clock was set back.
                cells[name] = _blank_where(times == NO_TIME, np.maximum(times - self._start_us, 0))
        if layout.stacks:
            cells[info.STACK_COLUMN] = table.stack_numbers[rows].tolist()
        return cells

    def _texts(self, table: Lifetimes, rows: slice) -> dict[str, Sequence[object]]:
        layout = self._layout
        ids, escaped_rows = text_cells(list(map(str, table.ids[rows])), layout.escaped)
        cells: dict[str, Sequence[object]] = {"id": ids}
        if layout.label:
            cells["label"], escaped_labels = text_cells(table.labels[rows], layout.escaped)
            escaped_rows += escaped_labels
        if escaped_rows:
            cells[ESCAPED_COLUMN] = marks = [""] * len(ids)
            for row in escaped_rows:
                marks[row] = ESCAPED
        if layout.gaps:
            cells["gaps"] = _gap_cells(table, rows.start, len(ids))
        if layout.stacks:
            cells[info.FRAMES_COLUMN] = self._new_frames(table, table.stack_numbers[rows].tolist())
        return cells

    def _new_frames(self, table: Lifetimes, numbers: list[int]) -> list[str]:
        cells = [""] * len(numbers)
        if not self._written_stacks.issuperset(numbers):
            for row, number in enumerate(numbers):
                if number not in self._written_stacks:
                    self._written_stacks.add(number)
                    cells[row] = self._stack_writer.cell(table.stacks[number])
        return cells


def save_parts(path: FilePath, parts: Iterable[Lifetimes], layout: Layout) -> None:
    """Write the rows of all ``parts`` to one file, whole or not at all, taking a part at a time.

    The parts share one list of stacks and one coverage, and the first that has rows has the
    earliest time. To save the coverage of a trace with no rows, give one empty part.
    """
    remaining = iter(parts)
    first = None
    for first in remaining:
        if len(first):
            break
    leading = [] if first is None else [first]
    start_us = (first and _earliest_time(first)) or 0
    coverage = info.Coverage() if first is None else first.coverage
    has_info = layout.recorded or layout.stacks or coverage != info.Coverage()
    names = layout.column_names(has_info)
    header = [*names[:-1], info.Info(start_us, coverage).as_column_name()] if has_info else names
    formatter = _RowFormatter(layout, names, start_us)
    with writing_text(path) as file:
        file.write(",".join(header) + "\n")
        for part in itertools.chain(leading, remaining):
            file.writelines(formatter.batches(part))
