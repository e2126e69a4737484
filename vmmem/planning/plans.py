"""Making a plan, and using one."""

from __future__ import annotations

import enum
import functools
import math
import numbers
import os
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, SupportsIndex

import numpy as np

from vmmem.allocators import Allocator
from vmmem.devices import DeviceLike
from vmmem.dtypes import DTypeLike
from vmmem.errors import InvalidTypeError, InvalidValueError, NotFoundError
from vmmem.lifetimes import Lifetimes, load
from vmmem.lifetimes.table import LARGEST_TOTAL
from vmmem.lifetimes.writing import FilePath
from vmmem.manager import choose_allocator
from vmmem.native import _ext
from vmmem.planning._solver import solve
from vmmem.planning.validation import refuse_overlaps, validate
from vmmem.storage.ndarray import NDArray
from vmmem.storage.storage import Storage

DEFAULT_TIME_LIMIT = 10.0


class Status(enum.StrEnum):
    """Whether a plan fits the capacity that was asked for and, if not, why."""

    FITS = "fits"
    """The plan is within the capacity, or no capacity was given."""
    CANNOT_FIT = "cannot fit"
    """It is proved that no plan fits the capacity."""
    OUT_OF_TIME = "out of time"
    """No plan that fits was found in time, but there may be one."""


class Progress(NamedTuple):
    """How far a search has come."""

    size: int
    """The size of the best plan so far."""
    lower_bound: int
    """As :attr:`Plan.lower_bound`."""
    seconds: float
    """The time spent."""


@dataclass(frozen=True, eq=False)
class Plan:
    """The best offsets that :func:`plan` found. They are valid even if they do not fit."""

    buffers: Lifetimes = field(repr=False)
    """The buffers in their given order, each with its offset."""
    size: int
    """The bytes that the plan needs."""
    lower_bound: int
    """No plan is smaller: the most bytes in use at once, or the end of a fixed buffer if higher."""
    optimal: bool
    """Whether it is proved that no plan is smaller than this one."""
    status: Status
    """Whether it fits the capacity and, if not, why."""

    @property
    def fits(self) -> bool:
        """Whether :attr:`status` is :attr:`Status.FITS`."""
        return self.status is Status.FITS

    @functools.cached_property
    def offsets(self) -> Mapping[Hashable, int]:
        """Each buffer's offset, by its id."""
        return dict(zip(self.buffers.ids, self.buffers.offset.tolist(), strict=True))

    def save(self, path: FilePath) -> None:
        """Write the buffers with their offsets. Planning that file gives this plan back at once."""
        self.buffers.save(path)

    def allocate(
        self,
        device: DeviceLike | None = None,
        *,
        allocator: Allocator | None = None,
        stream: object = None,
    ) -> PlannedStorage:
        """Allocate the plan's one :class:`~vmmem.Storage`. The plan must fit its capacity."""
        if not self.fits:
            raise InvalidValueError(
                f"the plan needs {self.size} bytes, which is over its capacity ({self.status})"
            )
        alignment = int(self.buffers._address_alignments().max(initial=1))
        source = choose_allocator(device, allocator)
        return PlannedStorage(source.storage(self.size, alignment, stream=stream), self.buffers)


class PlannedStorage:
    """One storage that holds all of a plan's buffers. :meth:`Plan.allocate` makes it."""

    def __init__(self, storage: Storage, buffers: Lifetimes) -> None:
        self._storage = storage
        places = zip(buffers.offset.tolist(), buffers.size.tolist(), strict=True)
        self._places = dict(zip(buffers.ids, places, strict=True))

    @property
    def storage(self) -> Storage:
        """The storage that the arrays are views of."""
        return self._storage

    def array(
        self,
        id: Hashable,
        shape: SupportsIndex | Sequence[SupportsIndex],
        dtype: DTypeLike = "float32",
    ) -> NDArray:
        """A view of the buffer named ``id``, which may be smaller than the buffer but not larger.

        Outside the buffer's lifetime, its bytes may belong to other buffers.
        """
        if id not in self._places:
            raise NotFoundError(f"the plan has no buffer {id!r}")
        offset, size = self._places[id]
        try:
            return self._storage.alloc_ndarray(offset, size, "uint8").view(shape, dtype)
        except InvalidValueError as error:
            raise InvalidValueError(
                f"buffer {id!r}, of {size} bytes at {offset}: {error}"
            ) from None


def _aligned(buffers: Lifetimes, alignment: int) -> Lifetimes:
    if alignment == 1:
        return buffers
    kinds = np.unique(buffers.alignment).tolist()
    if not alignment or any(math.lcm(kind, alignment) > LARGEST_TOTAL for kind in [1, *kinds]):
        raise InvalidValueError(f"alignment must be from 1 to 2**61, got {alignment}")
    sizes = -(-buffers.size // alignment) * alignment
    result = buffers._with(size=sizes, alignment=np.lcm(buffers.alignment, alignment))
    result._check(lambda index: f"buffer {buffers.ids[index]!r}")
    return result


def _seconds(time_limit: object) -> float:
    if time_limit is None:
        return math.inf
    if not isinstance(time_limit, numbers.Real):
        raise InvalidTypeError(f"time_limit must be seconds or None, got {time_limit!r}")
    if not float(time_limit) >= 0:
        raise InvalidValueError(f"time_limit must be at least 0, got {time_limit!r}")
    return float(time_limit)


def plan(
    buffers: Iterable[object] | FilePath,
    capacity: SupportsIndex | None = None,
    time_limit: float | None = DEFAULT_TIME_LIMIT,
    *,
    alignment: SupportsIndex = 1,
    progress: Callable[[Progress], object] | None = None,
) -> Plan:
    """Give each buffer an offset, so that no two overlap while both are live.

    ``buffers`` is a file's path, a trace, or lifetimes as :class:`~vmmem.lifetimes.Lifetimes` takes
    them. With a ``capacity``, the search ends at the first plan that fits. Without one, it ends at
    a plan that is proved optimal. After ``time_limit`` seconds it returns the best plan so far. If
    it ends before then, the same input always gives the same plan.

    ``alignment`` applies to every buffer in addition to its own, and sizes are rounded up to it.
    ``progress`` is called many times a second. Ctrl-C ends the search with ``KeyboardInterrupt``.
    """
    room = None if capacity is None else _ext.as_size(capacity, "capacity")
    seconds = _seconds(time_limit)
    start = time.monotonic()
    given = load(buffers) if isinstance(buffers, str | os.PathLike) else Lifetimes.of(buffers)
    problem = _aligned(given, _ext.as_size(alignment, "alignment"))
    refuse_overlaps(problem, problem.offset)

    def report(size: int, lower_bound: int) -> None:
        if progress:
            progress(Progress(size, lower_bound, time.monotonic() - start))

    offsets, lower_bound, proved_bound = solve(problem, room, start + seconds, report)
    size = validate(problem, offsets)
    if room is None or size <= room:
        status = Status.FITS
    else:
        status = Status.CANNOT_FIT if proved_bound > room else Status.OUT_OF_TIME
    return Plan(problem._with(offset=offsets), size, lower_bound, size <= proved_bound, status)
