"""Puts the page together, with the tables that need no JavaScript."""

import base64
import hashlib
import html
import string
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from vmmem.sizes import format_size
from vmmem.tracing.reporting.analysis import Analysis, Holdings
from vmmem.tracing.reporting.layout import lay_out
from vmmem.tracing.reporting.page_data import page_data
from vmmem.tracing.reporting.wording import printable, share

_TABLE_ROWS = 15
# The scripts share one scope, and each uses only those before it.
_SCRIPTS = ("wording.js", "trace.js", "charts.js", "flame.js", "tables.js", "controls.js")


def _asset(name: str) -> str:
    return (Path(__file__).parent / "assets" / name).read_text("utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _element(tag: str, text: str, css_class: str = "") -> str:
    attribute = css_class and f' class="{css_class}"'
    return f"<{tag}{attribute}>{html.escape(text)}</{tag}>"


def _paragraphs(texts: Iterable[str], css_class: str) -> str:
    return "".join(_element("p", text, css_class) for text in texts if text)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head = "".join(_element("th", name) for name in header)
    body = "".join(f"<tr>{''.join(_element('td', cell) for cell in row)}</tr>" for row in rows)
    return f"<thead><tr>{head}</tr></thead><tbody>{body}</tbody>"


def _holders_table(analysis: Analysis, held: Holdings, moment: int) -> str:
    if not held.blocks:
        return _element("caption", analysis.nothing_live(moment))
    header = ["Size", "Share", "Blocks", "Line" if analysis.has_stacks else "Label"]
    if analysis.has_stacks:
        header += ["Source", "Labels"] if len(analysis.labels) > 1 else ["Source"]
    rows = []
    for row in held.lines if analysis.has_stacks else held.labels:
        figures = format_size(row.nbytes), share(row.nbytes, held.nbytes), f"{row.blocks:,}"
        rows.append([*figures, row.name, row.source, row.labels][: len(header)])
    return _table(header, rows)


def _largest_blocks(analysis: Analysis, total: int) -> str:
    table, timeline = analysis.table, analysis.timeline
    live = timeline.live_buffers(timeline.peak)
    rows = []
    for index in live[np.argsort(-table.size[live], kind="stable")[:_TABLE_ROWS]].tolist():
        block, line = (
            table[index],
            analysis.lines[analysis.line_numbers[table.stack_numbers[index]]],
        )
        until = ", never freed" if timeline.freed[index] > timeline.end else f" to {block.upper}"
        names = printable(block.id), printable(block.label)
        rows.append([format_size(block.size), share(block.size, total), *names])
        rows[-1].append(f"{block.lower}{until}")
        if analysis.has_stacks:
            rows[-1].append(analysis.names.place(line) if line else "")
    header = ["Size", "Share", "Id", "Label", "Lifetime"]
    return _table([*header, "Line"] if analysis.has_stacks else header, rows)


def render_page(analysis: Analysis, title: str) -> str:
    table, timeline = analysis.table, analysis.timeline
    layout = lay_out(table, timeline)
    data, snapping = page_data(analysis, layout)
    peak, end = (analysis.holdings(moment, _TABLE_ROWS) for moment in (timeline.peak, timeline.end))
    labels = ((format_size(r.nbytes), share(r.nbytes, peak.nbytes), r.name) for r in peak.labels)
    reserved = layout.reserved_bytes
    style, script = _asset("page.css"), "\n".join(map(_asset, _SCRIPTS))
    ours = f"style-src {_hash(style)}; script-src {_hash(script)}"
    return string.Template(_asset("page.html")).substitute(
        policy=f"default-src 'none'; img-src data:; {ours}",
        style=style,
        script=script,
        data=data,
        title=html.escape(printable(title)),
        buffers=f"{len(table):,}",
        peak_live=format_size(peak.nbytes),
        peak_reserved="unknown" if reserved is None else format_size(int(reserved.max())),
        at_peak=f"{peak.blocks:,}",
        end_live="unknown" if analysis.end_is_unknown else format_size(end.nbytes),
        peak_time=analysis.when(timeline.peak),
        end_time=analysis.when(timeline.end),
        peak_lines=_holders_table(analysis, peak, timeline.peak),
        end_lines=_holders_table(analysis, end, timeline.end),
        largest=_largest_blocks(analysis, peak.nbytes),
        label_state="" if analysis.has_stacks and len(analysis.labels) > 1 else "hidden",
        by_label=_table(("Size", "Share", "Label"), labels),
        warnings=_paragraphs([analysis.coverage_warning()], "warning"),
        hints=_paragraphs([snapping, *analysis.hints()], "hint"),
        map_state="hidden" if reserved is None else "",
        origin=html.escape(layout.note),
    )
