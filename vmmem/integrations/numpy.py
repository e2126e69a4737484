"""NumPy's arrays from a vmmem allocator, through a NEP 49 handler."""

from __future__ import annotations

import ctypes
import sys
import threading
from contextvars import ContextVar
from types import FrameType
from typing import Any

import numpy

from vmmem.allocators import Allocator
from vmmem.errors import HookError
from vmmem.integrations import _hooks
from vmmem.manager import choose_allocator
from vmmem.numpy_rule import huge_page_switch

__all__ = ["NumPyHook", "install"]

_SET_HANDLER_SLOT, _DEFAULT_HANDLER_SLOT = 304, 306

# The hooks that cover this thread or task, oldest first, each with the handler that it replaced.
_covering: ContextVar[tuple[tuple[NumPyHook, object], ...]] = ContextVar("vmmem.numpy", default=())
_covering_new_threads: list[NumPyHook] = []
_earlier_profiler: Any = None
_new_threads_lock = threading.RLock()  # for changes to these two, and to threading's profiler


def _api_slot(index: int) -> int:
    """NumPy offers handlers only in its C API, which is a table of pointers in a capsule."""
    signature = ctypes.PYFUNCTYPE(
        ctypes.POINTER(ctypes.c_size_t), ctypes.py_object, ctypes.c_char_p
    )
    get_pointer = signature(("PyCapsule_GetPointer", ctypes.pythonapi))
    return int(get_pointer(sys.modules["numpy._core._multiarray_umath"]._ARRAY_API, None)[index])


def _set_handler(capsule: object) -> object:
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)
    return signature(_api_slot(_SET_HANDLER_SLOT))(capsule)


def _cover_new_thread(frame: FrameType, event: Any, argument: object) -> None:
    """A profiler that removes itself at once. Nothing else runs code as each new thread starts."""
    if event != "call":
        return
    sys.setprofile(_earlier_profiler)
    for hook in _covering_new_threads[-1:]:
        hook._cover()
    if _earlier_profiler:
        _earlier_profiler(frame, event, argument)


class NumPyHook(_hooks.Hook):
    """A :class:`~vmmem.integrations.Hook` that can be extended to other threads."""

    def __init__(self, allocator: Allocator) -> None:
        super().__init__(allocator, NumPyHook._uninstall)
        default = ctypes.py_object.from_address(_api_slot(_DEFAULT_HANDLER_SLOT)).value
        self._handler = _hooks.native_hooks().vmmem_numpy_handler(
            allocator.handle, default, huge_page_switch
        )

    def cover_thread(self) -> None:
        """Cover the calling thread too. Pass this as a thread pool's ``initializer``."""
        if not self.installed:
            raise HookError("this NumPy hook has been uninstalled")
        self._cover()

    def _cover(self) -> None:
        _covering.set((*_covering.get(), (self, _set_handler(self._handler))))
        # Once any context variable is set, each ufunc searches for NumPy's error state, which
        # costs small arrays 6%. Setting it to what it is lets Python cache the result.
        numpy.seterr()

    def _cover_new_threads(self) -> None:
        global _earlier_profiler
        with _new_threads_lock:
            _covering_new_threads.append(self)
            if threading.getprofile() is not _cover_new_thread:
                _earlier_profiler = threading.getprofile()
                threading.setprofile(_cover_new_thread)

    def _uninstall(self) -> None:
        _hooks.native_hooks().vmmem_numpy_uninstall(self._handler)
        with _new_threads_lock:
            if self in _covering_new_threads:
                _covering_new_threads.remove(self)
            if not _covering_new_threads and threading.getprofile() is _cover_new_thread:
                threading.setprofile(_earlier_profiler)
        covering = list(_covering.get())
        while covering and (covering[-1][0] is self or not covering[-1][0].installed):
            _set_handler(covering.pop()[1])
        _covering.set(tuple(covering))


def _probe(allocator: Allocator) -> numpy.ndarray[Any, Any]:
    try:
        return numpy.empty(1)
    except MemoryError:
        allocator.empty(1, "float64")  # NumPy hides the cause, but this raises it.
        raise


def install(allocator: Allocator | None = None, *, new_threads: bool = False) -> NumPyHook:
    """Take the data of NumPy's arrays from ``allocator``, by default the CPU's.

    This covers the calling thread, and asyncio tasks that it goes on to create. With
    ``new_threads`` it also covers every :class:`threading.Thread` that starts from now on.
    """
    _hooks.require_version("NumPy", numpy.__version__, "2.0", "3")
    hook = NumPyHook(choose_allocator("cpu", allocator))
    hook.cover_thread()
    try:
        probe = _probe(hook.allocator)
        _hooks.require_served("NumPy", hook.allocator, probe.ctypes.data, "it ignored the handler")
    except BaseException:
        hook.uninstall()
        raise
    if new_threads:
        hook._cover_new_threads()
    return hook
