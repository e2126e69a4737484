"""What a process needs to measure itself, with or without a hook. contenders.py starts it.

Its command line is ALLOCATOR MALLOC JOB: "vmmem" or "host", the library that should be serving
malloc, and a JSON object that says what to do. Its last line of output is a JSON object of figures.
"""

import ctypes
import importlib
import json
import sys
import time
from typing import Any

from allocator_checks import require_malloc_from
from process_status import proc_mib, reset_peak_rss

import vmmem

MIB = 2**20
ASLEEP = "asleep"
"""The line by which a process says that it has done its work, and from now on mostly waits."""


class MeasuredProcess:
    """Installs the hook if it is asked for. Growth is counted from the end of the constructor."""

    def __init__(self, hooked: bool, host: str = "numpy") -> None:
        self.hooked = hooked
        self.pool = vmmem.MemoryManager().get_or_create_allocator("cpu")
        importlib.import_module(host)
        if hooked:
            options = {"new_threads": True} if host == "numpy" else {}
            importlib.import_module(f"vmmem.integrations.{host}").install(**options)
        self._checked_an_array = False
        # Reusing the memory that the imports left idle would hide growth.
        self.release()
        reset_peak_rss()
        self._start = proc_mib("status", "VmRSS")

    def require_served(self, array: Any) -> None:
        """Raise unless a NumPy array or a PyTorch tensor came from the intended allocator."""
        address = array.data_ptr() if hasattr(array, "data_ptr") else array.ctypes.data
        if self.pool.owns(address) != self.hooked:
            intended = "vmmem" if self.hooked else "the host's allocator"
            raise RuntimeError(f"{intended} was asked for, but did not serve an array")
        self._checked_an_array = True

    def growth(self) -> float:
        """MiB of RSS beyond the start. This makes no call to the pool."""
        return proc_mib("status", "VmRSS") - self._start

    def peak_growth(self) -> float:
        return proc_mib("status", "VmHWM") - self._start

    def trim_malloc(self) -> None:
        ctypes.CDLL(None).malloc_trim(0)

    def release(self) -> None:
        """Ask both the pool and malloc for their idle memory."""
        self.pool.release()
        self.trim_malloc()

    def sleep(self, seconds: float) -> None:
        """Wait, and let the next process start meanwhile."""
        print(ASLEEP, flush=True)
        time.sleep(seconds)

    def report(self, figures: dict[str, float]) -> None:
        if not self._checked_an_array:
            raise RuntimeError("the work never checked which allocator served it")
        print(json.dumps(figures))


def read_command_line() -> tuple[bool, dict[str, Any]]:
    """Whether to install the hook, and the job."""
    allocator, malloc, job = sys.argv[1:]
    require_malloc_from(malloc)
    return allocator == "vmmem", json.loads(job)
