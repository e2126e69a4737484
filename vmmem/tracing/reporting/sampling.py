"""Chooses the moments that the page draws, and those at which it can say who holds the memory.

A page cannot hold every event of a long trace. It leaves out whole moments, and never blocks, so
its figures for each moment that it offers are exact.
"""

from typing import NamedTuple

import numpy as np

from vmmem.lifetimes.table import Column
from vmmem.tracing.reporting.holders import Holders
from vmmem.tracing.reporting.sums import Sums
from vmmem.tracing.reporting.timeline import Timeline

MOST_MOMENTS_DRAWN = 250_000
MOST_CHANGES = 600_000
_MOST_OFFERED_IF_LONG = 5_000
_FEWEST_OFFERED = 32


class Offer(NamedTuple):
    """The moments that the user can pick, and what each holder gains or loses on reaching them."""

    moments: Column
    changes: Sums
    """The key is an index into ``moments`` times the number of holders, plus a holder."""


def _highest(timeline: Timeline, moments: Column, most: int) -> Column:
    """Cut ``moments`` into up to ``most`` stretches, and keep the highest of each.

    The peak, the end and the first complete moment are always kept.
    """
    stride = -(-len(moments) // most)
    padded = np.pad(timeline.live_bytes[moments], (0, -len(moments) % stride), constant_values=-1)
    highest = padded.reshape(-1, stride).argmax(axis=1) + np.arange(0, len(moments), stride)
    return np.union1d(moments[highest], [timeline.peak, timeline.end, timeline.complete_from])


def moments_to_draw(timeline: Timeline) -> Column:
    return _highest(timeline, np.arange(len(timeline.steps)), MOST_MOMENTS_DRAWN)


def _next_among(moments: Column, timeline: Timeline) -> Column:
    """For every moment and one more, the index of the first of ``moments`` that is not earlier."""
    run_lengths = np.diff(moments, prepend=-1, append=timeline.end + 1)
    return np.repeat(np.arange(len(moments) + 1), run_lengths)


def offer_moments(timeline: Timeline, drawn: Column, holders: Holders, sizes: Column) -> Offer:
    """Of the ``drawn`` moments whose blocks the trace has, offer as many as there is room for."""
    moments = drawn[(drawn >= timeline.complete_from) | (drawn == timeline.peak)]
    if 2 * len(sizes) > MOST_CHANGES:
        moments = _highest(timeline, moments, _MOST_OFFERED_IF_LONG)
    changes = _changes(timeline, moments, holders, sizes)
    while len(changes.keys) > MOST_CHANGES and len(moments) > 2 * _FEWEST_OFFERED:
        most = min(len(moments) * MOST_CHANGES // len(changes.keys), len(moments) // 2)
        fewer = _highest(timeline, moments, max(most, _FEWEST_OFFERED))
        index, holder = np.divmod(changes.keys, holders.count)
        changes = _net(changes, fewer.searchsorted(moments)[index] * holders.count + holder)
        moments = fewer
    return Offer(moments, changes)


def _changes(timeline: Timeline, moments: Column, holders: Holders, sizes: Column) -> Sums:
    next_offered = _next_among(moments, timeline)
    gained_at, lost_at = next_offered[timeline.allocated], next_offered[timeline.freed]
    gained = np.flatnonzero(gained_at < lost_at)
    lost = gained[lost_at[gained] < len(moments)]
    signs = np.repeat([1, -1], [len(gained), len(lost)])
    blocks = np.concatenate([gained, lost])
    keys = np.concatenate([gained_at[gained], lost_at[lost]]) * holders.count
    keys += holders.numbers[blocks]
    return _net(Sums(keys, signs * sizes[blocks], signs), keys)


def _net(changes: Sums, keys: Column) -> Sums:
    """Add up the changes by ``keys``, and drop those that cancel out."""
    merged = changes.regrouped(keys)
    return merged.rows(np.flatnonzero(merged.nbytes | merged.blocks))
