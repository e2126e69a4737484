"""Reads the ``id,lower,upper,size`` format, as programs, people and spreadsheets save it."""

from __future__ import annotations

import csv
import itertools
import re
from array import array
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from vmmem.lifetimes.cells import check_hint, quoted, whole_number
from vmmem.lifetimes.gaps import normalised, parse_gaps
from vmmem.lifetimes.rows import ESCAPED, ESCAPED_COLUMN, cell_text
from vmmem.lifetimes.table import LARGEST_NUMBER, NO_OFFSET, Lifetimes
from vmmem.lifetimes.text import TextFile
from vmmem.lifetimes.writing import FilePath

_REQUIRED = ("id", "lower", "upper", "size")
_OPTIONAL = ("alignment", "offset", "label", "hint", "gaps")
_FIELDS = {name: name for name in (*_REQUIRED, *_OPTIONAL, ESCAPED_COLUMN)} | {
    "buffer": "id",
    "buffer_id": "id",
    "start": "lower",
    "begin": "lower",
    "end": "upper",
}
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 100
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
# What counts as blank: a byte-order mark, DOS's end-of-file character, and white space.
_PADDING = "\ufeff\x1a\xa0 \t\r\n"


def _plain_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip(_PADDING).lower())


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
            cause = "no header was found" if "".join(lines).strip(_PADDING) else "the file is empty"
            raise self._text.error(1, f"{cause}; it needs the columns {','.join(_REQUIRED)}")
        if best.missing:
            raise self._text.error(
                best.line, f"the header has no column {' or '.join(best.missing)}"
            )
        return best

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
        header, width = self.header, len(self.header.cells)
        lines = itertools.islice(self._text.open(), header.line, None)
        reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
        line = header.line + 1
        try:
            for cells in reader:
                if len(cells) != width:
                    if "".join(cells[width:]).strip(_PADDING):
                        raise self._text.error(
                            line, f"there are {len(cells)} cells, but the header has {width}"
                        )
                    cells = (cells + [""] * width)[:width]
                if "".join(cells).strip(_PADDING):
                    yield line, cells
                line = header.line + reader.line_num + 1
        except csv.Error as error:
            raise self._text.error(
                line, f"a quoted or overlong cell cannot be read ({error})"
            ) from None

    def is_escaped(self, cells: list[str]) -> bool:
        """Whether apostrophes were added to this row when it was written."""
        place = self.places.get(ESCAPED_COLUMN)
        mark = "" if place is None else cells[place].strip(_PADDING)
        if mark and mark.lower() != ESCAPED:
            raise ValueError(f"{ESCAPED_COLUMN} {quoted(mark)} is neither {ESCAPED!r} nor empty")
        return bool(mark)

    def lifetimes(self) -> Lifetimes:
        id_at, lower_at, upper_at, size_at = (self.places[field] for field in _REQUIRED)
        alignment_at, offset_at, label_at, hint_at, gaps_at = map(self.places.get, _OPTIONAL)
        upper_name = _plain_name(self.header.cells[upper_at])
        ids: list[Hashable] = []
        labels: list[str] = []
        gaps: list[tuple[int, ...]] = []
        lines, lower, upper, size, alignment, offset = (array("q") for _ in range(6))
        for line, cells in self.rows():
            try:
                escaped = self.is_escaped(cells)
                if not (name := cell_text(cells[id_at], escaped)):
                    raise ValueError("id is empty")
                lower.append(whole_number("lower", cells[lower_at]))
                end = whole_number(upper_name, cells[upper_at]) + (upper_name == "end")
                if end > LARGEST_NUMBER:
                    raise ValueError("end overflows 63 bits")
                upper.append(end)
                size.append(whole_number("size", cells[size_at]))
                alignment.append(_optional_number("alignment", cells, alignment_at, 1))
                offset.append(_optional_number("offset", cells, offset_at, NO_OFFSET))
                if hint_at is not None:
                    check_hint(cells[hint_at])
                if gaps_at is not None:
                    given = parse_gaps(cells[gaps_at], upper_name == "end")
                    gaps += ((len(ids), *g) for g in normalised(given, lower[-1], end, size[-1]))
            except ValueError as error:
                raise self._text.error(line, str(error)) from None
            ids.append(name)
            labels.append("" if label_at is None else cell_text(cells[label_at], escaped))
            lines.append(line)
        if len(ids) > 1 and _TOTAL.fullmatch(str(ids[-1])) and 2 * size[-1] == sum(size):
            raise self._text.error(lines[-1], "this row looks like a total; remove or rename it")
        table = Lifetimes._from_columns(
            ids, labels, [lower, upper, size, alignment, offset], gaps=gaps
        )
        table._check(lambda index: f"line {lines[index]}", f"{self._text.name}, ")
        return table


def _optional_number(column: str, cells: list[str], place: int | None, default: int) -> int:
    return (
        default if place is None or not cells[place].strip() else whole_number(column, cells[place])
    )


def load(path: FilePath) -> Lifetimes:
    """Read a trace or a plan, plain or gzipped.

    Anything wrong in it raises :class:`~vmmem.InvalidValueError`, with the line and the cause.
    """
    return Sheet(TextFile.read(path)).lifetimes()
