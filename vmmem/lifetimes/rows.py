"""Writes CSV rows in which a spreadsheet finds no formula, and undoes that for the reader.

A spreadsheet runs a cell such as ``=1+1``. An apostrophe in front prevents that. But in a file
that was written without escaping, ``'=1+1`` is a label that really begins with an apostrophe,
and the cell alone cannot tell the two apart. So a row in which we add an apostrophe also says
``yes`` in an extra column, and the reader removes apostrophes in those rows only. A file with
nothing to escape has no such column.
"""

import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import IO

from vmmem.lifetimes.cells import quoted

# What counts as blank: a byte-order mark, DOS's end-of-file character, and white space.
PADDING = "\ufeff\x1a\xa0 \t\r\n"
ESCAPED_COLUMN = "vmmem_escaped"
ESCAPED = "yes"

# Some spreadsheets also take the full-width forms of these signs.
_SIGN = "[-=+@\uff0d\uff1d\uff0b\uff20]"
_FORMULA = re.compile(rf"[\t\r]|\s*{_SIGN}")
_SIGNED_NUMBER = re.compile(r"\s*[-+][0-9]*[.,]?[0-9]+(?:[eE][-+]?[0-9]+)?%?\s*")
# A spreadsheet may also split a row at semicolons and tabs, and so find a formula inside a cell.
_NEEDS_QUOTES = re.compile(rf'["\r\n]|[;\t]\s*{_SIGN}')
_SPECIAL = re.compile(rf"[\s,\"']|{_SIGN}")


def is_formula(cell: str) -> bool:
    """Whether a spreadsheet might run this cell. A signed number does not count."""
    return bool(_FORMULA.match(cell)) and not _SIGNED_NUMBER.fullmatch(cell)


def needs_escape(text: str) -> bool:
    """Whether an id or a label would not stay text, or would lose its spaces to the reader."""
    return bool(_FORMULA.match(text)) or text != text.strip()


def _are_simple(texts: Iterable[str]) -> bool:
    """A quick test of many texts at once. If it passes, none needs quotes or an apostrophe."""
    joined = "".join(texts)
    return joined.isdigit() or not _SPECIAL.search(joined)


def any_needs_escape(texts: Collection[str]) -> bool:
    return not _are_simple(texts) and any(map(needs_escape, texts))


def marks_escape(cell: str) -> bool:
    """Whether a cell of ``ESCAPED_COLUMN`` says that apostrophes were added to its row."""
    mark = cell.strip(PADDING)
    if mark and mark.lower() != ESCAPED:
        raise ValueError(f"{ESCAPED_COLUMN} {quoted(mark)} is neither {ESCAPED!r} nor empty")
    return bool(mark)


def cell_text(cell: str, row_is_escaped: bool) -> str:
    """The text that a cell stands for."""
    if row_is_escaped and cell.lstrip().startswith("'"):
        return cell.lstrip()[1:]
    return cell.strip()


def _gets_apostrophe(text: str, is_unsafe: Callable[[str], bool]) -> bool:
    return text.lstrip().startswith("'") or is_unsafe(text)


def escape_rows(
    rows: Iterable[Sequence[str]], names: Collection[int], others: Collection[int], mark: int
) -> Iterator[list[str]]:
    """Escape each row, and put its cell of ``ESCAPED_COLUMN`` at the place ``mark``.

    ``names`` are the places of the id and the label. ``others`` are those of the user's own
    columns, in which a number such as -5 stays a number.
    """
    tests = [(place, needs_escape) for place in names] + [(place, is_formula) for place in others]
    for row in rows:
        cells = [*row[:mark], "", *row[mark + 1 :]]
        for place, is_unsafe in tests:
            if _gets_apostrophe(cells[place], is_unsafe):
                cells[place], cells[mark] = "'" + cells[place], ESCAPED
        yield cells


def _quote(cell: str) -> str:
    return (
        '"' + cell.replace('"', '""') + '"' if "," in cell or _NEEDS_QUOTES.search(cell) else cell
    )


def text_cells(texts: list[str], escaping: bool) -> tuple[list[str], list[int]]:
    """Turn ids or labels into cells, and list the rows in which an apostrophe was added.

    ``escaping`` says whether the file has ``ESCAPED_COLUMN``.
    """
    if _are_simple(texts):
        return texts, []
    distinct = set(texts)
    escaped = {text for text in distinct if escaping and _gets_apostrophe(text, needs_escape)}
    cells = {text: _quote("'" + text if text in escaped else text) for text in distinct}
    rows = [row for row, text in enumerate(texts) if text in escaped] if escaped else []
    return list(map(cells.__getitem__, texts)), rows


def print_rows(file: IO[str], header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Write CSV. ``csv.writer`` is not used, as it cannot be told which cells to quote."""
    for cells in itertools.chain([header], rows):
        line = ",".join(cells)
        if line.count(",") >= len(cells) or _NEEDS_QUOTES.search(line):
            line = ",".join(map(_quote, cells))
        file.write(line + "\n")
