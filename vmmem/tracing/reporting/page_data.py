"""The data that the page's script reads. assets/trace.js describes it from the other side."""

import json

import numpy as np

from vmmem.lifetimes.table import NO_TIME, Column
from vmmem.tracing.reporting.analysis import Analysis
from vmmem.tracing.reporting.holders import Holders
from vmmem.tracing.reporting.layout import Layout
from vmmem.tracing.reporting.sampling import moments_to_draw, offer_moments
from vmmem.tracing.reporting.timeline import Timeline
from vmmem.tracing.reporting.wording import printable

_LARGEST_EXACT_NUMBER = 2**53
# The stretch whose events were left out is widened until the rest is at most this many times wider.
_REST_TO_LEFT_OUT = 8


def _exact(column: Column) -> list[int] | list[str]:
    """JavaScript rounds very large numbers as it parses them, so those are sent as text."""
    numbers: list[int] = column.tolist()
    fits = np.abs(column).max(initial=0) <= _LARGEST_EXACT_NUMBER
    return numbers if fits else list(map(str, numbers))


def _positions(timeline: Timeline, moments: Column) -> list[int]:
    """Where moments lie along the charts. Each complete moment is one unit wide."""
    early = timeline.complete_from
    widening = (len(timeline.steps) - early) // (_REST_TO_LEFT_OUT * max(early, 1))
    positions: list[int] = (moments + np.minimum(moments, early) * widening).tolist()
    return positions


def page_data(analysis: Analysis, layout: Layout) -> tuple[str, str]:
    """The data as JSON that is safe in a script element, and a note on what can be picked."""
    table, timeline, holders = analysis.table, analysis.timeline, Holders(analysis)
    points = moments_to_draw(timeline)
    offer = offer_moments(timeline, points, holders, table.size)
    changed_at, changed_holder = np.divmod(offer.changes.keys, max(holders.count, 1))
    times, reserved, drawn = timeline.times(points), layout.reserved_bytes, layout.drawn
    data = holders.as_data() | {
        "began": timeline.began,
        "peak": int(points.searchsorted(timeline.peak)),
        "completeFrom": int(points.searchsorted(timeline.complete_from)),
        "points": {
            "position": _positions(timeline, points),
            "step": _exact(timeline.steps[points]),
            "elapsed": np.where(times == NO_TIME, NO_TIME, times - timeline.began).tolist(),
            "live": timeline.live_bytes[points].tolist(),
            "reserved": [] if reserved is None else reserved[points].tolist(),
        },
        "offered": points.searchsorted(offer.moments).tolist(),
        "changes": {
            "count": np.bincount(changed_at, minlength=len(offer.moments)).tolist(),
            "holder": changed_holder.tolist(),
            "bytes": _exact(offer.changes.nbytes),
            "blocks": offer.changes.blocks.tolist(),
        },
        "blocks": {
            "id": [printable(table.ids[index]) for index in drawn.tolist()],
            "holder": holders.numbers[drawn].tolist(),
            "allocated": _positions(timeline, timeline.allocated[drawn]),
            "freed": _positions(timeline, timeline.freed[drawn]),
            "place": layout.places.tolist(),
            "size": table.size[drawn].tolist(),
            "lower": _exact(table.lower[drawn]),
            "upper": _exact(table.upper[drawn]),
        },
    }
    note = ""
    if len(offer.moments) < len(timeline.steps) - timeline.complete_from:
        note = (
            f"The trace is too long to hold whole, so a pick snaps to one of "
            f"{len(offer.moments):,} moments, each the highest of its stretch. Their figures are "
            "exact. For any other step, use vmmem report --text --at STEP."
        )
    # With "<" escaped, no name can close the script element that holds the data.
    return json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"), note
