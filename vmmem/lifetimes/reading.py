"""Reads the ``id,lower,upper,size`` format, as programs, people and spreadsheets save it."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

from vmmem.lifetimes.building import FIELDS, TableBuilder
from vmmem.lifetimes.cells import quoted
from vmmem.lifetimes.info import INFO_COLUMN, Info, is_info, parse_info
from vmmem.lifetimes.number_columns import RowError
from vmmem.lifetimes.plain_rows import PlainRows
from vmmem.lifetimes.rows import ESCAPED_COLUMN, PADDING, marks_escape
from vmmem.lifetimes.table import Lifetimes
from vmmem.lifetimes.text import TextFile

_REQUIRED = ("id", "lower", "upper", "size")
_FIELDS = {name: name for name in FIELDS} | {
    "buffer": "id",
    "buffer_id": "id",
    "start": "lower",
    "begin": "lower",
    "end": "upper",
}
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 100
# About as much text as NumPy's passes over it can keep in the processor's cache.
_BATCH_CHARACTERS = 2**18


def _plain_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip(PADDING).lower())


def _split(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


class Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]

    @property
    def fields(self) -> list[str | None]:
        return [_FIELDS.get(_plain_name(cell)) for cell in self.cells]

    @property
    def missing(self) -> list[str]:
        return sorted(set(_REQUIRED) - set(self.fields), key=_REQUIRED.index)


class Sheet:
    """A file's header and rows, with their cells as they were written."""

    def __init__(self, text: TextFile) -> None:
        self._text = text
        lines = list(itertools.islice(text.open(), _HEADER_SEARCH_LINES))
        self.header = self._find_header(lines)
        self._info = self._find_info()
        self.places = self._find_places()
        self._refuse_rows_above(lines[: self.header.line - 1])

    def _find_header(self, lines: list[str]) -> Header:
        candidates = [
            Header(number, delimiter, _split(line, delimiter))
            for number, line in enumerate(lines, 1)
            for delimiter in _DELIMITERS
        ]
        best = min(candidates, key=lambda header: len(header.missing), default=None)
        if not best or len(best.missing) > 2:
            cause = "no header was found" if "".join(lines).strip(PADDING) else "the file is empty"
            raise self._text.error(1, f"{cause}; it needs the columns {','.join(_REQUIRED)}")
        if best.missing:
            raise self._text.error(
                best.line, f"the header has no column {' or '.join(best.missing)}"
            )
        return best

    def _find_info(self) -> Info | None:
        try:
            found = [parse_info(cell) for cell in self.header.cells if is_info(cell)]
        except ValueError as error:
            raise self._text.error(self.header.line, str(error)) from None
        if len(found) > 1:
            raise self._text.error(
                self.header.line, f"there are two columns {INFO_COLUMN}; a file holds one trace"
            )
        return found[0] if found else None

    def _find_places(self) -> dict[str, int]:
        places: dict[str, int] = {}
        for place, field in enumerate(self.header.fields):
            if field and (first := places.setdefault(field, place)) != place:
                both = " and ".join(quoted(self.header.cells[p].strip()) for p in (first, place))
                raise self._text.error(self.header.line, f"the columns {both} both give {field}")
        return places

    def _refuse_rows_above(self, lines: list[str]) -> None:
        """Lines above the header are skipped as a caption, unless they look like buffers.

        Sorting a spreadsheet can move its header down, and the rows above it must not be lost.
        """
        for number, line in enumerate(lines, 1):
            cells = dict(enumerate(_split(line, self.header.delimiter)))
            if all(cells.get(self.places[field], "").strip().isdigit() for field in _REQUIRED[1:]):
                raise self._text.error(
                    number, f"a buffer stands above the header, on line {self.header.line}"
                )

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield each row's first line number and its cells, padded to the header's width.

        Blank rows are skipped.
        """
        for line, _, cells in self._parse(self._below_header(), self.header.line + 1):
            if cells:
                yield line, cells

    def _below_header(self) -> IO[str]:
        file = self._text.open()
        for _ in range(self.header.line):
            file.readline()
        return file

    def _parse(self, lines: Iterable[str], first: int) -> Iterator[tuple[int, int, list[str]]]:
        """Yield each row's first line, the line after its last, and its cells or else ``[]``."""
        delimiter, width = self.header.delimiter, len(self.header.cells)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        line = first
        try:
            for cells in reader:
                if len(cells) != width:
                    if "".join(cells[width:]).strip(PADDING):
                        raise self._text.error(
                            line, f"there are {len(cells)} cells, but the header has {width}"
                        )
                    cells = (cells + [""] * width)[:width]
                following = first + reader.line_num
                yield line, following, cells if "".join(cells).strip(PADDING) else []
                line = following
        except csv.Error as error:
            raise self._text.error(
                line, f"a quoted or overlong cell cannot be read ({error})"
            ) from None

    def is_escaped(self, cells: list[str]) -> bool:
        """Whether apostrophes were added to this row when it was written."""
        return ESCAPED_COLUMN in self.places and marks_escape(cells[self.places[ESCAPED_COLUMN]])

    def lifetimes(self) -> Lifetimes:
        header = self.header
        inclusive = _plain_name(header.cells[self.places["upper"]]) == "end"
        builder = TableBuilder(self.places, inclusive, self._info)
        file, line = self._below_header(), header.line + 1
        while batch := file.read(_BATCH_CHARACTERS) + file.readline():
            try:
                rows = PlainRows(batch, header.delimiter, len(header.cells))
                builder.add_plain_rows(line, rows)
                line += rows.count
            except ValueError:
                line = self._add_one_by_one(builder, line, batch, file)
        try:
            table = builder.finish()
        except RowError as error:
            raise self._text.error(builder.lines[error.row], str(error)) from None
        table._check(lambda index: f"line {builder.lines[index]}", f"{self._text.name}, ")
        return table

    def _add_one_by_one(self, builder: TableBuilder, first: int, batch: str, rest: IO[str]) -> int:
        """Add the rows that begin in ``batch``, and return the number of the next line.

        The last of them may have a quoted cell that goes on in ``rest``.
        """
        lines = io.StringIO(batch, newline="").readlines()
        following = first
        for line, following, cells in self._parse(itertools.chain(lines, rest), first):
            try:
                if cells:
                    builder.add_row(line, cells)
            except ValueError as error:
                raise self._text.error(line, str(error)) from None
            if following >= first + len(lines):
                break
        return following
