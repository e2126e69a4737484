"""Recording an allocator. The log itself is kept by the C library."""

from __future__ import annotations

import contextlib
import ctypes
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple, SupportsIndex

import numpy as np

from vmmem.allocators import Allocator
from vmmem.devices import CUDA
from vmmem.errors import InvalidTypeError, InvalidValueError
from vmmem.lifetimes.table import NO_OFFSET, Lifetime, Lifetimes
from vmmem.lifetimes.writing import FilePath
from vmmem.manager import choose_allocator
from vmmem.native import _ext
from vmmem.native.binding import call_for_pointer, lib

DEFAULT_MAX_BYTES = 256 * 2**20

# A vmmem_event is four words.
_PTR, _NBYTES, _ALIGNMENT, _LABEL, _WORDS = range(5)
EVENT_BYTES = 8 * _WORDS


class Log(NamedTuple):
    """A copy of the C library's log.

    It is made without NumPy, which may be hooked to an allocator that has just run out of memory.
    """

    events: bytes
    labels: dict[int, str]
    missed: int

    @classmethod
    def of(cls, events: bytes, missed: int, text_at: Callable[[int], bytes]) -> Log:
        """``text_at`` reads a label, given its address in the process that was recorded."""
        texts = set(memoryview(events).cast("Q")[_LABEL::_WORDS]) - {0}
        return cls(events, {text: text_at(text).decode(errors="replace") for text in texts}, missed)


def _copy_log(handle: int) -> Log:
    count, missed = ctypes.c_size_t(), ctypes.c_uint64()
    address = lib.vmmem_recording_events(handle, count, missed)
    events = bytes((ctypes.c_char * (EVENT_BYTES * count.value)).from_address(address))
    return Log.of(events, missed.value, ctypes.string_at)


def pair_up(log: Log, usual_alignment: int) -> Lifetimes:
    """Match each allocation in the log with its free, to give one buffer."""
    events = np.frombuffer(log.events, np.int64).reshape(-1, _WORDS)
    ptrs, is_alloc = events[:, _PTR], events[:, _ALIGNMENT] > 0
    # A block ends at the next event for its address, or else just after the log. A free with no
    # allocation before it is of a block from before the recording, and gets no step number.
    order = np.argsort(ptrs, kind="stable")
    paired = is_alloc[order[:-1]] & (ptrs[order[:-1]] == ptrs[order[1:]])
    ending = np.full(len(events), len(events))
    ending[order[:-1][paired]] = order[1:][paired]
    is_step = np.append(is_alloc, True)
    is_step[ending] = True
    steps = np.cumsum(is_step) - 1

    blocks = events[is_alloc]
    # Every block gets the device's usual alignment, so only a larger one was asked for.
    alignments = np.where(blocks[:, _ALIGNMENT] > usual_alignment, blocks[:, _ALIGNMENT], 1)
    lower, upper = steps[:-1][is_alloc], steps[ending[is_alloc]]
    numbers = lower, upper, blocks[:, _NBYTES].copy(), alignments, np.full(len(blocks), NO_OFFSET)
    labels = [log.labels.get(text, "") for text in blocks[:, _LABEL].tolist()]
    return Lifetimes._from_columns(list(map(str, range(len(blocks)))), labels, numbers)


class Trace:
    """What :func:`record` has captured. It can be read inside the ``with`` block too."""

    def __init__(self, handle: int, usual_alignment: int) -> None:
        self._source: int | Log = handle
        self._usual_alignment = usual_alignment
        self._final: Lifetimes | None = None
        self._lock = threading.RLock()

    def _log(self) -> Log:
        with self._lock:
            return _copy_log(self._source) if isinstance(self._source, int) else self._source

    def _end(self) -> None:
        with self._lock:
            handle = self._source
            assert isinstance(handle, int)
            self._source = Log(b"", {}, 0)  # in case there is no memory for the copy
            try:
                self._source = _copy_log(handle)
            finally:
                lib.vmmem_recording_end(handle)

    @property
    def lifetimes(self) -> Lifetimes:
        """The buffers, numbered in order. Those that were never freed share the last ``upper``."""
        if self._final is not None:
            return self._final
        log = self._log()
        table = pair_up(log, self._usual_alignment)
        if log is self._source:
            self._final = table
        return table

    @property
    def missed(self) -> int:
        """The number of allocations and frees that came after the recording was full."""
        return self._log().missed

    def save(self, path: FilePath) -> None:
        """Write a CSV file, whole or not at all. A name that ends in ``.gz`` is gzipped."""
        self.lifetimes.save(path)

    def __len__(self) -> int:
        return len(self.lifetimes)

    def __iter__(self) -> Iterator[Lifetime]:
        return iter(self.lifetimes)


@contextlib.contextmanager
def record(
    allocator: Allocator | None = None, *, max_bytes: SupportsIndex = DEFAULT_MAX_BYTES
) -> Iterator[Trace]:
    """Within a ``with`` block, capture every allocation and free of ``allocator``.

    The default is the CPU's allocator. The log takes 64 bytes for each buffer, up to ``max_bytes``.
    If it fills, the trace ends there, and a ``RuntimeWarning`` says so.
    """
    source, size = choose_allocator(None, allocator), _ext.as_size(max_bytes, "max_bytes")
    usual_alignment = 256 if source.device.type == CUDA else 64
    trace = Trace(call_for_pointer(lib.vmmem_recording_start, source.handle, size), usual_alignment)
    try:
        yield trace
    finally:
        trace._end()
        if trace.missed:
            warnings.warn(
                f"the recording filled its {size:,} bytes, and missed the last {trace.missed:,} "
                "allocations and frees",
                RuntimeWarning,
                stacklevel=3,
            )


class _Regions(threading.local):
    """The names of this thread's open :func:`label` statements, outermost first."""

    def __init__(self) -> None:
        self.open: dict[object, str] = {}

    def publish(self) -> None:
        path = "/".join(list(self.open.values()))
        lib.vmmem_set_label(path.encode(errors="backslashreplace") or None)


_regions = _Regions()


@contextlib.contextmanager
def label(name: str) -> Iterator[None]:
    """Label what this thread allocates within a ``with`` block, or a decorated function.

    Nested labels are joined with ``/``.
    """
    if not isinstance(name, str):
        raise InvalidTypeError(f"name must be a string, got {name!r}")
    if "\0" in name:
        raise InvalidValueError(f"name must have no NUL character, got {name!r}")
    # Generators and tasks can leave their `with` statements in any order.
    regions, key = _regions.open, object()
    regions[key] = name
    try:
        _regions.publish()
        yield
    finally:
        del regions[key]
        _regions.publish()
