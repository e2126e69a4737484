"""One self-contained page about a trace or a plan. report.js draws it."""

from __future__ import annotations

import base64
import hashlib
import html
import json
import string
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from vmmem.errors import OutOfMemoryError
from vmmem.lifetimes.table import NO_OFFSET, Column, Lifetimes
from vmmem.lifetimes.writing import FilePath, writing_text
from vmmem.sizes import format_size
from vmmem.tracing.replaying import replay

MOST_BLOCKS_DRAWN = 200_000
_MOST_POINTS = 400_000
_TABLE_ROWS = 15
_LONGEST_TEXT = 200


def _asset(name: str) -> str:
    return Path(__file__).with_name(name).read_text("utf-8")


def _text(value: object) -> str:
    text = str(value)
    return text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "…"


def _without_unused(addresses: Column, sizes: Column) -> Column:
    """Remove the gaps that no block ever used, because a pool's address ranges lie far apart."""
    order = np.argsort(addresses)
    reach = np.maximum.accumulate(np.concatenate([[0], (addresses + sizes)[order]]))
    packed = np.empty_like(addresses)
    packed[order] = addresses[order] - np.cumsum(np.maximum(addresses[order] - reach[:-1], 0))
    return packed


def _layout(table: Lifetimes) -> tuple[Column, Column, str]:
    """Each buffer's place on the map, the reserved bytes after each event, and a note on both."""
    if len(table) and (table.offset != NO_OFFSET).all():
        size = (table.offset + table.size).max()
        return table.offset, np.full(2 * len(table), size), "The map shows the plan's own offsets."
    result = replay(table)
    if result.failed:
        raise OutOfMemoryError(f"buffer {result.failed.id!r} cannot be replayed: {result.error}")
    origin = (
        "Addresses and reserved bytes come from a replay on a CPU pool, which keeps blocks under "
        "1 MiB in a range of their own. The map leaves out addresses that were never used."
    )
    return _without_unused(result.addresses, table.size), result.reserved_bytes, origin


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def row(tag: str, cells: Sequence[object]) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(_text(cell))}</{tag}>' for cell in cells)}</tr>"

    return f"<thead>{row('th', header)}</thead><tbody>{''.join(row('td', r) for r in rows)}</tbody>"


def _peak_tables(table: Lifetimes, at_peak: Column) -> dict[str, str]:
    total = max(int(table.size[at_peak].sum()), 1)
    largest = at_peak[np.argsort(-table.size[at_peak], kind="stable")[:_TABLE_ROWS]]
    by_label: Counter[str] = Counter()
    for index in at_peak.tolist():
        by_label[table.labels[index] or "(no label)"] += int(table.size[index])
    blocks = (
        (format_size(b.size), f"{b.size / total:.1%}", b.id, b.label, f"{b.lower} to {b.upper}")
        for b in map(table.__getitem__, largest.tolist())
    )
    labels = (
        (format_size(n), f"{n / total:.1%}", name) for name, n in by_label.most_common(_TABLE_ROWS)
    )
    return {
        "largest": _table(("Size", "Share", "Id", "Label", "Lifetime"), blocks),
        "by_label": _table(("Size", "Share", "Label"), labels),
    }


def _blocks(
    table: Lifetimes, places: Column, allocated: Column, freed: Column
) -> dict[str, object]:
    area = table.size * (freed - allocated).astype(float)
    shown = np.sort(np.argsort(-area, kind="stable")[:MOST_BLOCKS_DRAWN])
    labels = [_text(table.labels[index]) for index in shown.tolist()]
    numbered = {label: number for number, label in enumerate(dict.fromkeys(["", *labels]))}
    columns = {"allocated": allocated, "freed": freed, "place": places, "size": table.size}
    columns |= {"lower": table.lower, "upper": table.upper}
    return {name: column[shown].tolist() for name, column in columns.items()} | {
        "id": [_text(table.ids[index]) for index in shown.tolist()],
        "label": [numbered[label] for label in labels],
        "labels": list(numbered),
    }


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _page(table: Lifetimes, title: str) -> str:
    places, reserved, origin = _layout(table)
    (indices, starts), live = table.events(), table.live_bytes()
    allocated, freed = np.empty((2, len(table)), np.int64)
    allocated[indices[starts]], freed[indices[~starts]] = (
        np.flatnonzero(starts),
        np.flatnonzero(~starts),
    )
    peak = int(live.argmax()) if len(table) else 0
    at_peak = np.flatnonzero((allocated <= peak) & (peak < freed))

    stride = len(live) // _MOST_POINTS + 1
    buckets = np.arange(0, len(live), stride)
    data = _blocks(table, places, allocated, freed) | {
        "events": len(live),
        "peak": peak,
        "stride": stride,
        "live": np.maximum.reduceat(live, buckets).tolist(),
        "reserved": np.maximum.reduceat(reserved, buckets).tolist(),
    }
    if len(table) > MOST_BLOCKS_DRAWN:
        origin += f" It draws the {MOST_BLOCKS_DRAWN:,} blocks that take the most room."
    style, script = _asset("report.css"), _asset("report.js")
    ours = f"style-src {_hash(style)}; script-src {_hash(script)}"
    return string.Template(_asset("report.html")).substitute(
        _peak_tables(table, at_peak),
        title=html.escape(title),
        buffers=f"{len(table):,}",
        peak_live=format_size(int(live.max(initial=0))),
        peak_reserved=format_size(int(reserved.max(initial=0))),
        at_peak=f"{len(at_peak):,}",
        origin=html.escape(origin),
        policy=f"default-src 'none'; img-src data:; {ours}",
        style=style,
        script=script,
        # With "<" escaped, no id or label can close the script element that holds the data.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )


def report(buffers: Iterable[object], path: FilePath, *, title: str = "Memory report") -> None:
    """Write an HTML page that shows where a trace's memory goes. It needs no network.

    If every buffer has an offset, as a plan's do, the map shows those.
    """
    page = _page(Lifetimes.of(buffers), title)
    with writing_text(path) as file:
        file.write(page)
