"""A trace's moments, and what is live at each.

A *moment* is a step at which a buffer starts or ends, taken after all of that step's events.
Moments are numbered from 0 without holes, whatever the numbers of their steps.
"""

import numpy as np

from vmmem.errors import InvalidValueError
from vmmem.lifetimes.table import NO_TIME, Column, Lifetimes


class Timeline:
    """The moments of one table. An empty table has one, at step 0."""

    steps: Column
    """Each moment's step."""
    live_bytes: Column
    """The bytes that are live at each moment."""
    allocated: Column
    """The moment at which each buffer starts."""
    freed: Column
    """The moment at which each buffer ends. For one that was never freed, it is after the end."""
    peak: int
    """The first moment with the most live bytes."""
    end: int
    """The last moment."""
    complete_from: int
    """The first moment from which the trace has every block."""
    began: int
    """The wall time of the first event, in microseconds since the epoch, or ``NO_TIME``."""

    def __init__(self, table: Lifetimes) -> None:
        self._table = table
        buffers, starts = table.events()
        event_steps = np.sort(np.concatenate([table.lower, table.upper]))
        opens_moment = np.ones(len(buffers), np.bool_)
        np.not_equal(event_steps[1:], event_steps[:-1], out=opens_moment[1:])
        self._last_events = np.flatnonzero(np.roll(opens_moment, -1))
        self._last_buffers = buffers[self._last_events]
        self._ends_with_start = starts[self._last_events]
        self.steps = event_steps[self._last_events] if len(table) else np.zeros(1, np.int64)
        self.end = len(self.steps) - 1

        event_moments = np.cumsum(opens_moment) - 1
        self.allocated, self.freed = np.empty((2, len(table)), np.int64)
        self.allocated[buffers[starts]] = event_moments[starts]
        self.freed[buffers[~starts]] = event_moments[~starts]
        never_freed = ~table.freed & (self.freed == self.end)
        self.freed[never_freed] = self.end + 1

        self.live_bytes = self.after_each_moment(table.live_bytes())
        self.live_bytes[self.end] = table.size[never_freed].sum()
        self.peak = int(self.live_bytes.argmax())
        first_complete = table.coverage.complete_from if table.coverage.missed else 0
        self.complete_from = min(int(self.steps.searchsorted(first_complete)), self.end)
        known_times = table.lower_time[table.lower_time != NO_TIME]
        self.began = int(known_times.min()) if len(known_times) else NO_TIME

    def after_each_moment(self, after_each_event: Column) -> Column:
        """Pick each moment's figure from a column that has one for each of the table's events."""
        return after_each_event[self._last_events] if len(self._table) else np.zeros(1, np.int64)

    def times(self, moments: Column) -> Column:
        """The wall time of each of ``moments``, or ``NO_TIME``."""
        if self.began == NO_TIME:
            return np.full(len(moments), NO_TIME)
        table, buffers = self._table, self._last_buffers[moments]
        return np.where(
            self._ends_with_start[moments], table.lower_time[buffers], table.upper_time[buffers]
        )

    def live_buffers(self, moment: int) -> Column:
        return np.flatnonzero((self.allocated <= moment) & (moment < self.freed))

    def moment_at_step(self, step: int) -> int:
        """The moment whose blocks are those that are live at ``step``."""
        first, last = int(self.steps[0]), int(self.steps[self.end])
        if step > last:
            raise InvalidValueError(f"there is no step {step:,}: the trace ends at step {last:,}")
        coverage = self._table.coverage
        if coverage.missed and step < coverage.complete_from and step != self.steps[self.peak]:
            raise self._left_out(f"step {step:,}")
        if step < first:
            raise InvalidValueError(
                f"there is no step {step:,}: the trace begins at step {first:,}"
            )
        return int(self.steps.searchsorted(step, "right")) - 1

    def moment_after(self, seconds: float) -> int:
        """The latest moment that is no more than ``seconds`` after the first event."""
        if self.began == NO_TIME:
            raise InvalidValueError("the trace has no wall times, so name a step instead")
        times = self.times(np.arange(self.end + 1))
        elapsed = (times - self.began) / 1e6
        reached = np.flatnonzero((times != NO_TIME) & (elapsed <= seconds))
        if not len(reached) or seconds > elapsed.max():
            raise InvalidValueError(
                f"there is no moment at {seconds:g} s: the trace lasts {elapsed.max():.6f} s"
            )
        if reached[-1] < self.complete_from:
            raise self._left_out(f"{seconds:g} s")
        return int(reached[-1])

    def _left_out(self, when: str) -> InvalidValueError:
        return InvalidValueError(
            f"the recording left out the events around {when}; it has the peak, and every step "
            f"from {self._table.coverage.complete_from:,} on"
        )
