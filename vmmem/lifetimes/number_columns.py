"""Reads a column of whole numbers, whose other cells decide what ``1,024`` or ``1.000`` means."""

from array import array

import numpy as np

from vmmem.lifetimes.cells import AmbiguousError, decimal_mark_in, quoted, whole_number
from vmmem.lifetimes.table import Column


class RowError(ValueError):
    """Something wrong that shows only once all rows have been read. Rows count from 0."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(cause)
        self.row = row


class NumberColumn:
    """``default`` is the value of an empty cell, or None if there must be none."""

    def __init__(self, name: str, place: int, default: int | None) -> None:
        self.name, self.place, self.default = name, place, default
        self._values = array("q")
        self._ambiguous: dict[int, str] = {}
        # For each decimal mark, the first cell that shows that the column uses it.
        self._evidence: dict[str, str] = {}

    def add(self, cell: str) -> None:
        if len(cell) < 19 and cell.isascii() and cell.isdigit():
            self._values.append(int(cell))
        elif self.default is not None and not cell.strip():
            self._values.append(self.default)
        else:
            try:
                self._values.append(whole_number(self.name, cell))
            except AmbiguousError:
                self._ambiguous[len(self._values)] = cell.strip()
                self._values.append(0)
            else:
                if mark := decimal_mark_in(cell):
                    self._evidence.setdefault(mark, cell.strip())

    def extend(self, values: Column) -> None:
        self._values.frombytes(values.tobytes())

    def finish(self) -> Column:
        for row, cell in self._ambiguous.items():
            try:
                self._values[row] = self._settle(cell)
            except ValueError as error:
                raise RowError(row, f"{self.name} {quoted(cell)} {error}") from None
        return np.frombuffer(self._values, np.int64)

    def _settle(self, cell: str) -> int:
        if len(self._evidence) != 1:
            both = " and ".join(map(quoted, self._evidence.values()))
            conflict = f", and the column has both {both}" if both else ""
            raise ValueError(
                f"could be a fraction or thousands{conflict}; "
                "write a whole number with digits alone"
            )
        ((decimal_mark, example),) = self._evidence.items()
        before, mark, after = cell[:-4], cell[-4], cell[-3:]
        if mark != decimal_mark:
            return int(before + after)
        if int(after):
            raise ValueError(f"is not a whole number in a column that has {quoted(example)}")
        return int(before)
