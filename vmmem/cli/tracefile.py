"""The recording that ``vmmem run --trace`` makes, and the file that it goes to."""

import contextlib
import errno
import os
import warnings
from collections.abc import Callable

from vmmem.allocators import Allocator
from vmmem.cli import console, outputs
from vmmem.errors import Error
from vmmem.lifetimes.writing import named_descriptor
from vmmem.tracing.recording import record


class TraceFile:
    """Records ``pool`` from now until :meth:`save`."""

    def __init__(self, path: str, pool: Allocator, max_bytes: int) -> None:
        self.saved = False
        # The program may change its folder, and close or reuse its descriptors.
        self._path = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
        named = named_descriptor(path)
        self._inherited = (
            console.InheritedFile(named.number) if named and named.in_this_process else None
        )
        self._pool, self._recording = pool, contextlib.ExitStack()
        self._trace = self._recording.enter_context(record(pool, max_bytes=max_bytes))

    def _destination(self) -> str:
        if not self._inherited:
            outputs.check(self._path, outputs.TRACE)  # the program may have written a file there
            return self._path
        if (descriptor := self._inherited.descriptor()) is None:
            raise OSError(errno.EBADF, "the program closed it", self._path)
        unchanged = named_descriptor(self._path) == (descriptor, True)
        return self._path if unchanged else f"/proc/self/fd/{descriptor}"

    def save(self, say: Callable[[str], None]) -> None:
        """End the recording, write it, and ``say`` how that went."""
        try:
            with warnings.catch_warnings(action="ignore"):
                self._recording.close()
            if missed := self._trace.missed:
                say(f"the trace is full, and missed {missed:,} events; raise --trace-memory")
            self._pool.limit = None  # saving uses NumPy, which allocates from this pool
            self._trace.save(self._destination())
        except (Error, OSError, MemoryError) as error:
            say(f"error: the trace was not saved: {console.explain(error)}")
        else:
            self.saved = True
            say(f"{len(self._trace):,} buffers recorded in {self._path}")
