"""Recording an allocator. The journal itself is kept by the C library."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import platform
import threading
import warnings
import weakref
from collections.abc import Iterator
from typing import SupportsIndex

from vmmem.allocators import Allocator
from vmmem.errors import HookError, InvalidTypeError
from vmmem.lifetimes.journal import Header, Reader, read_header
from vmmem.lifetimes.journal_names import is_own_file, remove_journal, write_note
from vmmem.lifetimes.journal_tables import read_journal, save_journal
from vmmem.lifetimes.table import Lifetime, Lifetimes
from vmmem.lifetimes.writing import FilePath
from vmmem.manager import choose_allocator
from vmmem.native import _ext
from vmmem.native.binding import JOURNAL_STACKS, call_for_pointer, lib

DEFAULT_MAX_BYTES = 256 * 2**20
LEAST_MAX_BYTES = 32

# A program may keep thousands of traces, so one that is small gives up its descriptor.
_MOST_BYTES_IN_MEMORY = 2**20
_NAME = "the recording"


def describe_loss(header: Header, option: str) -> str:
    """Say why a journal has left events out. ``option`` is the setting that gives it more room."""
    if header.error:
        return (
            f"the trace ends early, and missed the last {header.events_too_late:,} allocations and "
            f"frees: {os.strerror(header.error)}"
        )
    return (
        f"the trace is full, so of its {header.steps:,} allocations and frees it keeps the peak "
        f"and the last {header.steps - header.complete_from:,}; raise {option} to keep more"
    )


class _OpenJournal:
    """A descriptor of our own for a journal's file, which is closed with this object."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False

    @classmethod
    def of(cls, handle: int) -> _OpenJournal | None:
        """None in a forked child that has not allocated yet."""
        descriptor = ctypes.c_int()
        if error := lib.vmmem_journal_open(handle, descriptor):
            raise OSError(error, f"the recording's file is lost: {os.strerror(error)}")
        return cls(descriptor.value) if descriptor.value >= 0 else None

    def __call__(self, nbytes: int, offset: int) -> bytes:
        return os.pread(self.descriptor, nbytes, offset)


def _read_bytes(data: bytes, nbytes: int, offset: int) -> bytes:
    return data[offset : offset + nbytes]


class Trace:
    """What :func:`record` has captured. It can be read inside the ``with`` block too."""

    def __init__(self, handle: int) -> None:
        self._handle: int | None = handle
        self._ended: Reader | None = None
        self._final: Lifetimes | None = None
        self._lock = threading.RLock()

    def _end(self) -> _OpenJournal | None:
        """This uses no NumPy, which may be hooked to an allocator that has run out of memory."""
        with self._lock:
            handle, self._handle = self._handle, None
            assert handle
            try:
                self._ended = journal = _OpenJournal.of(handle)
            finally:
                lib.vmmem_journal_end(handle)
            if journal and (size := os.fstat(journal.descriptor).st_size) <= _MOST_BYTES_IN_MEMORY:
                self._ended = functools.partial(_read_bytes, journal(size, 0))
            return journal

    @property
    def lifetimes(self) -> Lifetimes:
        """The buffers, numbered in order. Those that were never freed share the last ``upper``."""
        if self._final is not None:
            return self._final
        with self._lock:
            has_ended = self._handle is None
            read = self._ended if self._handle is None else _OpenJournal.of(self._handle)
        table = read_journal(read, _NAME) if read else Lifetimes()
        if has_ended:
            self._final = table
        return table

    @property
    def missed(self) -> int:
        """The number of allocations and frees that were left out, for lack of room."""
        return self.lifetimes.coverage.missed

    def save(self, path: FilePath) -> None:
        """Write a CSV file, whole or not at all. A name that ends in ``.gz`` is gzipped."""
        if self._ended:
            save_journal(self._ended, _NAME, path)
        else:
            self.lifetimes.save(path)

    def __len__(self) -> int:
        return len(self.lifetimes)

    def __iter__(self) -> Iterator[Lifetime]:
        return iter(self.lifetimes)


def _start(allocator: Allocator, max_bytes: int, stacks: bool, path: str | None) -> Trace:
    if stacks and not lib.vmmem_stacks_available():
        raise HookError(f"vmmem cannot read the stacks of this Python, {platform.python_version()}")
    name = None
    if path and is_own_file(path) and max_bytes >= LEAST_MAX_BYTES:
        write_note(path)
        name = os.fsencode(path)
    flags = JOURNAL_STACKS if stacks else 0
    return Trace(
        call_for_pointer(lib.vmmem_journal_start, allocator.handle, name, max_bytes, flags)
    )


@contextlib.contextmanager
def record(
    allocator: Allocator | None = None,
    *,
    max_bytes: SupportsIndex = DEFAULT_MAX_BYTES,
    stacks: bool = False,
    path: FilePath | None = None,
) -> Iterator[Trace]:
    """Within a ``with`` block, capture every allocation and free of ``allocator``.

    The default is the CPU's allocator. With ``stacks``, each buffer has the Python stack that
    allocated it. With a ``path``, the trace is saved there at the end, and can be read there even
    if the process is killed first.

    The trace goes to a file as the program runs, at 64 bytes for each buffer. Beyond ``max_bytes``
    it keeps only the peak and the latest buffers, and a ``RuntimeWarning`` says so.
    """
    source, size = choose_allocator(None, allocator), _ext.as_size(max_bytes, "max_bytes")
    if not isinstance(path, str | os.PathLike | None):
        raise InvalidTypeError(f"path must be a path or None, got {path!r}")
    # The program may change its folder meanwhile.
    destination = None if path is None else os.path.join(os.getcwd(), path)
    trace, process = _start(source, size, stacks, destination), os.getpid()
    try:
        yield trace
    finally:
        if journal := trace._end():
            if destination and os.getpid() == process:
                trace.save(destination)
                remove_journal(destination, journal.descriptor)
            if (header := read_header(journal, _NAME)).complete_from or header.error:
                warnings.warn(describe_loss(header, "max_bytes"), RuntimeWarning, stacklevel=3)
