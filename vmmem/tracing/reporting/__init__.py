"""Reports on a trace or a plan: a web page, and the same answers as text for a terminal."""

from collections.abc import Iterable

from vmmem.lifetimes.table import Lifetimes
from vmmem.lifetimes.writing import FilePath, writing_text
from vmmem.tracing.reporting.analysis import Analysis
from vmmem.tracing.reporting.page import render_page


def report(
    buffers: Iterable[object], path: FilePath, *, title: str = "Memory report", source: bool = True
) -> None:
    """Write an HTML page that shows which lines hold a trace's memory. It needs no network.

    If every buffer has an offset, as a plan's do, the map shows those. With ``source=False``, no
    source file is read, and the page names each line without quoting it.
    """
    write_page(Analysis(Lifetimes.of(buffers), source=source), path, title)


def write_page(analysis: Analysis, path: FilePath, title: str) -> None:
    page = render_page(analysis, title)
    with writing_text(path) as file:
        file.write(page)
