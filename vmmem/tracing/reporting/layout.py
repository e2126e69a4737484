"""Where a trace's blocks lie in memory, for the page's map and its reserved bytes."""

from typing import NamedTuple

import numpy as np

from vmmem.errors import Error
from vmmem.lifetimes.table import NO_OFFSET, Column, Lifetimes
from vmmem.sizes import format_size
from vmmem.tracing.replaying import replay
from vmmem.tracing.reporting.timeline import Timeline
from vmmem.tracing.reporting.wording import printable

MOST_BLOCKS_DRAWN = 200_000


class Layout(NamedTuple):
    drawn: Column
    """The buffers that the map shows."""
    places: Column
    """The address on the map of each of those."""
    reserved_bytes: Column | None
    """The reserved bytes at each moment, or None if the trace could not be replayed."""
    note: str
    """Where these figures come from, or why there are none."""


def lay_out(table: Lifetimes, timeline: Timeline) -> Layout:
    drawn = np.arange(len(table))
    limit_note = ""
    if len(table) > MOST_BLOCKS_DRAWN:
        area = table.size * (timeline.freed - timeline.allocated).astype(float)
        drawn = np.sort(np.argpartition(area, -MOST_BLOCKS_DRAWN)[-MOST_BLOCKS_DRAWN:])
        limit_note = f" It draws the {MOST_BLOCKS_DRAWN:,} blocks that take the most room."

    if len(table) and (table.offset != NO_OFFSET).all():
        reserved = np.full(len(timeline.steps), (table.offset + table.size).max())
        note = "The map shows the plan's own offsets." + limit_note
        if len(table.gaps):
            note += " A buffer is drawn and counted in full during its gaps, so blocks may overlap."
        return Layout(drawn, table.offset[drawn], reserved, note)

    try:
        result = replay(table)
    except (Error, MemoryError) as error:
        return _without_map(printable(error) or "out of memory")
    if result.failed:
        name, size = printable(result.failed.id), format_size(result.failed.size)
        return _without_map(f"there was no room for buffer {name}, of {size}")
    reserved = timeline.after_each_moment(result.reserved_bytes)
    if timeline.live_bytes[timeline.end]:
        # The replay ends by freeing the blocks that the program never freed.
        reserved[timeline.end] = reserved[timeline.end - 1]
    note = (
        "Addresses and reserved bytes come from a replay on a CPU pool, which keeps blocks under "
        "1 MiB in a range of their own. The map leaves out unused addresses."
    )
    places = _without_unused(result.addresses[drawn], table.size[drawn])
    return Layout(drawn, places, reserved, note + limit_note)


def _without_map(cause: str) -> Layout:
    nothing = np.empty(0, np.int64)
    note = f"The map and the reserved bytes are left out, because the replay failed: {cause}."
    return Layout(nothing, nothing, None, note)


def _without_unused(addresses: Column, sizes: Column) -> Column:
    """Remove the holes that no block ever used, because a pool's address ranges lie far apart."""
    order = np.argsort(addresses)
    reach = np.maximum.accumulate(np.concatenate([[0], (addresses + sizes)[order]]))
    packed = np.empty_like(addresses)
    packed[order] = addresses[order] - np.cumsum(np.maximum(addresses[order] - reach[:-1], 0))
    return packed
