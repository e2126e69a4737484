"""The report as text for a terminal."""

import textwrap
from collections.abc import Iterable, Iterator

from vmmem.sizes import format_size
from vmmem.tracing.reporting.analysis import Analysis, Row
from vmmem.tracing.reporting.wording import counted, share

_PROSE_WIDTH = 100


def render_text(analysis: Analysis, moments: Iterable[tuple[str, int]], most_rows: int) -> str:
    """A section for each of ``moments``, which come with their headings."""
    sections = ["\n".join(_section(analysis, *named, most_rows)) for named in moments]
    warnings, hints = (
        [textwrap.fill(text, _PROSE_WIDTH, break_on_hyphens=False) for text in texts if text]
        for texts in ([analysis.coverage_warning()], analysis.hints())
    )
    return "\n\n".join([*warnings, *sections, *hints])


def _section(analysis: Analysis, heading: str, moment: int, most_rows: int) -> Iterator[str]:
    held = analysis.holdings(moment, most_rows)
    total = f"{format_size(held.nbytes)} in {counted(held.blocks, 'block')}"
    yield f"{heading}: {total} ({analysis.when(moment)})"
    if not held.blocks:
        yield f"  {analysis.nothing_live(moment)}"
        return

    count_width = max(len(f"{held.blocks:,}"), len("Blocks"))

    def columns(size: str, part: str, blocks: str, text: str) -> str:
        return f"{size:>12}  {part:>6}  {blocks:>{count_width}}  {text}"

    yield columns("Size", "Share", "Blocks", "Line" if analysis.has_stacks else "Label")
    for row in held.lines if analysis.has_stacks else held.labels:
        size, part = format_size(row.nbytes), share(row.nbytes, held.nbytes)
        yield columns(size, part, f"{row.blocks:,}", row.name)
        yield from (columns("", "", "", f"  {detail}") for detail in _details(row))


def _details(row: Row) -> Iterator[str]:
    if row.source:
        yield row.source
    for frame in row.within:
        yield f"- {format_size(frame.nbytes)} through {frame.name}"
    if row.labels:
        yield f"- labels: {row.labels}"
