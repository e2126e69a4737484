"""Builds a table from the cells of a file's rows."""

import re
from array import array
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vmmem.lifetimes.cells import LARGEST_NUMBER, check_hint
from vmmem.lifetimes.fields import LATEST_TIME, NO_OFFSET, NO_TIME
from vmmem.lifetimes.gaps import gap_rows, parse_gaps
from vmmem.lifetimes.info import FRAMES_COLUMN, FREED_COLUMN, STACK_COLUMN, TIME_COLUMNS, Info
from vmmem.lifetimes.number_columns import NumberColumn, RowError
from vmmem.lifetimes.plain_rows import NotPlainError, PlainRows
from vmmem.lifetimes.rows import ESCAPED_COLUMN, cell_text, marks_escape
from vmmem.lifetimes.stack_cells import StackReader
from vmmem.lifetimes.stacks import Frame, Stack
from vmmem.lifetimes.table import Column, Lifetimes

# The columns of numbers, with the value of an empty cell where that is allowed.
_DEFAULTS: dict[str, int | None] = {
    **dict.fromkeys(["lower", "upper", "size"]),
    "alignment": 1,
    "offset": NO_OFFSET,
    FREED_COLUMN: 1,
    **dict.fromkeys(TIME_COLUMNS, NO_TIME),
    STACK_COLUMN: 0,
}
# Few rows have anything in these, and their meaning depends on the row's numbers.
_SPARSE = ("gaps", FRAMES_COLUMN)
FIELDS = ("id", "label", "hint", ESCAPED_COLUMN, *_DEFAULTS, *_SPARSE)

_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
_DELETED_ROW = "<deleted row>"


def _refuse(wrong: NDArray[np.bool_], cause: str) -> None:
    if wrong.any():
        raise RowError(int(wrong.argmax()), cause)


def _parse_in_row(row: int, parse: Callable[..., Any], *arguments: object) -> Any:
    try:
        return parse(*arguments)
    except ValueError as error:
        raise RowError(row, str(error)) from None


class TableBuilder:
    """``places`` says where each field is in a row. ``inclusive`` is for a column named ``end``."""

    def __init__(self, places: Mapping[str, int], inclusive: bool, info: Info | None) -> None:
        self._places, self._inclusive, self._info = places, inclusive, info
        self.lines = array("q")
        self._ids: list[Hashable] = []
        self._labels: list[str] = []
        self._distinct_labels: dict[str, str] = {}
        names = {"upper": "end"} if inclusive else {}
        self._numbers = {
            field: NumberColumn(names.get(field, field), places[field], default)
            for field, default in _DEFAULTS.items()
            if field in places
        }
        self._sparse: dict[str, dict[int, str]] = {f: {} for f in _SPARSE if f in places}

    def add_row(self, line: int, cells: Sequence[str]) -> None:
        """Raises ``ValueError`` for a wrong cell."""
        places = self._places
        escaped = ESCAPED_COLUMN in places and marks_escape(cells[places[ESCAPED_COLUMN]])
        if not (name := cell_text(cells[places["id"]], escaped)):
            raise ValueError("id is empty")
        for column in self._numbers.values():
            column.add(cells[column.place])
        if "hint" in places:
            check_hint(cells[places["hint"]])
        if "label" in places:
            label = cell_text(cells[places["label"]], escaped)
            self._labels.append(self._distinct_labels.setdefault(label, label))
        for field, kept in self._sparse.items():
            if cell := cells[places[field]]:
                kept[len(self._ids)] = cell
        self._ids.append(name)
        self.lines.append(line)

    def add_plain_rows(self, first_line: int, rows: PlainRows) -> None:
        """Add all of the rows, or else raise ``ValueError`` and add none."""
        places = self._places
        numbers = [rows.numbers(column.place, column.default) for column in self._numbers.values()]
        marks = rows.sparse_texts(places[ESCAPED_COLUMN]) if ESCAPED_COLUMN in places else {}
        escapes = set(filter(marks_escape, set(marks.values())))
        escaped_rows = [row for row, mark in marks.items() if mark in escapes]

        def texts(field: str) -> list[str]:
            cells = rows.texts(places[field])
            result = list(map(str.strip, cells))
            for row in escaped_rows:
                result[row] = cell_text(cells[row], True)
            return result

        if not all(ids := texts("id")):
            raise NotPlainError
        for hint in set(rows.texts(places["hint"])) if "hint" in places else ():
            check_hint(hint)

        for column, values in zip(self._numbers.values(), numbers, strict=True):
            column.extend(values)
        if "label" in places:
            labels = texts("label")
            self._labels += map(self._distinct_labels.setdefault, labels, labels)
        for field, kept in self._sparse.items():
            for row, cell in rows.sparse_texts(places[field]).items():
                kept[len(self._ids) + row] = cell
        self._ids += ids
        self.lines.frombytes(np.arange(first_line, first_line + rows.count).tobytes())

    def finish(self) -> Lifetimes:
        """Raises :class:`RowError`. The table has not had its own checks yet."""
        ids, count = self._ids, len(self._ids)
        columns = {field: column.finish() for field, column in self._numbers.items()}
        for field in {"alignment", "offset"} - columns.keys():
            columns[field] = np.full(count, _DEFAULTS[field])
        if self._inclusive:
            _refuse(columns["upper"] == LARGEST_NUMBER, "end overflows 63 bits")
            columns["upper"] += 1
        size = columns["size"]
        if count > 1 and _TOTAL.fullmatch(str(ids[-1])) and 2 * int(size[-1]) == sum(size.tolist()):
            raise RowError(count - 1, "this row looks like a total; remove or rename it")
        extras = {"gaps": self._gaps(columns)} | self._recorded(columns) | self._stacks(columns)
        numbers = [columns[field] for field in Lifetimes._NUMBERS]
        return Lifetimes._from_columns(ids, self._labels or [""] * count, numbers, **extras)

    def _gaps(self, columns: dict[str, Column]) -> Column:
        given = (
            (row, _parse_in_row(row, parse_gaps, cell, self._inclusive))
            for row, cell in self._sparse.get("gaps", {}).items()
        )
        return gap_rows(given, columns["lower"], columns["upper"], columns["size"])

    def _recorded(self, columns: dict[str, Column]) -> dict[str, Any]:
        extras: dict[str, Any] = {}
        if FREED_COLUMN in columns:
            _refuse(columns[FREED_COLUMN] > 1, f"{FREED_COLUMN} is neither 1 nor 0")
            extras["freed"] = columns[FREED_COLUMN] == 1
        if not self._info:  # Without the start, the times are unknown.
            return extras
        start_us, extras["coverage"] = self._info
        for field, attribute in zip(TIME_COLUMNS, ("lower_time", "upper_time"), strict=True):
            if (times := columns.get(field)) is not None:
                is_known = times != NO_TIME
                _refuse(is_known & (times > LATEST_TIME - start_us), f"{field} is after year 9999")
                extras[attribute] = np.add(times, start_us, out=times, where=is_known)
        return extras

    def _stacks_by_number(self, numbers: Column | None) -> dict[int, Stack]:
        reader = StackReader()
        first_cells: dict[int, str] = {}
        stacks: dict[int, Stack] = {0: ()}
        for row, given in self._sparse.get(FRAMES_COLUMN, {}).items():
            if not (cell := given.strip()):
                continue
            if numbers is None or not (number := int(numbers[row])):
                raise RowError(row, f"{FRAMES_COLUMN} needs a {STACK_COLUMN} of 1 or more")
            if first_cells.setdefault(number, cell) != cell:
                raise RowError(row, f"an earlier row gives other frames for stack {number}")
            if number not in stacks:
                stacks[number] = _parse_in_row(row, reader.stack, cell)
        return stacks

    def _stacks(self, columns: dict[str, Column]) -> dict[str, Any]:
        """Number the stacks afresh, because the file's own numbers may be of any size."""
        numbers = columns.get(STACK_COLUMN)
        given = self._stacks_by_number(numbers)
        if numbers is None:
            return {}
        # A recording's numbers are small, and can then index a table without being sorted.
        if numbers.max(initial=0) <= len(numbers):
            is_used = np.bincount(numbers) > 0
            used, positions = np.flatnonzero(is_used), (np.cumsum(is_used) - 1)[numbers]
        else:
            used, positions = np.unique(numbers, return_inverse=True)
        distinct: dict[Stack, int] = {(): 0}
        stacks = (given.get(n, (Frame(_DELETED_ROW, 0, f"stack {n}"),)) for n in used.tolist())
        renumbered = [distinct.setdefault(stack, len(distinct)) for stack in stacks]
        return {"stacks": list(distinct), "stack_numbers": np.array(renumbered, int)[positions]}
