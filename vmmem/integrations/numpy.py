"""NumPy's arrays from a vmmem allocator, through a NEP 49 handler."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
import threading
from collections.abc import Callable
from contextvars import Context, ContextVar
from typing import Any, NamedTuple

import numpy

from vmmem.allocators import Allocator
from vmmem.errors import HookError
from vmmem.integrations import _hooks
from vmmem.manager import choose_allocator
from vmmem.native.binding import lib
from vmmem.numpy_rule import huge_page_switch

__all__ = ["NumPyHook", "install"]

_SET_HANDLER_SLOT, _GET_HANDLER_SLOT, _DEFAULT_HANDLER_SLOT = 304, 305, 306


class _Cover(NamedTuple):
    """One reason for which a thread or task has a handler of vmmem's: a hook, or a budget."""

    in_force: Callable[[], bool]
    handler: object
    replaced: object


_covers: ContextVar[tuple[_Cover, ...]] = ContextVar("vmmem.numpy", default=())  # oldest first
_covering_new_threads: list[NumPyHook] = []


def _api_slot(index: int) -> int:
    """NumPy offers handlers only in its C API, which is a table of pointers in a capsule."""
    signature = ctypes.PYFUNCTYPE(
        ctypes.POINTER(ctypes.c_size_t), ctypes.py_object, ctypes.c_char_p
    )
    get_pointer = signature(("PyCapsule_GetPointer", ctypes.pythonapi))
    return int(get_pointer(sys.modules["numpy._core._multiarray_umath"]._ARRAY_API, None)[index])


@functools.cache
def _api_function(slot: int, argument_count: int) -> Any:
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.py_object] * argument_count)
    return signature(_api_slot(slot))


def _set_handler(capsule: object) -> None:
    _api_function(_SET_HANDLER_SLOT, 1)(capsule)


def _require_supported() -> None:
    _hooks.require_version("NumPy", numpy.__version__, "2.0", "3")


@functools.cache
def _native() -> ctypes.PyDLL:
    library = _hooks.native_hooks()
    default = ctypes.py_object.from_address(_api_slot(_DEFAULT_HANDLER_SLOT)).value
    library.vmmem_numpy_configure(default, huge_page_switch)
    return library


def _new_handler(allocator: Allocator | None) -> object:
    return _native().vmmem_numpy_handler(allocator and allocator.handle)


def _add_cover(in_force: Callable[[], bool], handler: object) -> None:
    replaced = _api_function(_GET_HANDLER_SLOT, 0)()
    _covers.set((*_covers.get(), _Cover(in_force, handler, replaced)))
    _set_handler(handler)
    # Once any context variable is set, each ufunc searches for NumPy's error state, which
    # costs small arrays 6%. Setting it to what it is lets Python cache the result.
    numpy.seterr()


def drop_ended_covers() -> None:
    """Covers end in any order. One that remains takes over what the ended ones before it hid."""
    covers, kept, to_restore = _covers.get(), [], None
    for cover in covers:
        to_restore = to_restore or cover.replaced
        if cover.in_force():
            kept.append(cover._replace(replaced=to_restore))
            to_restore = None
    if to_restore:
        _set_handler(to_restore)
    if len(kept) < len(covers):
        _covers.set(tuple(kept))


@functools.cache
def _handler_for_budgets_alone() -> object:
    _require_supported()
    return _new_handler(None)


def cover_budget(in_force: Callable[[], bool]) -> None:
    """Every handler of vmmem's serves budgets. A hook's is kept where there is one, so that a task
    which outlives the budget goes back to that hook."""
    handlers = [cover.handler for cover in _covers.get() if cover.in_force()]
    _add_cover(in_force, handlers[-1] if handlers else _handler_for_budgets_alone())


@functools.cache
def _intercept_new_threads() -> None:
    """Python has no hook for the start of a thread but the profiler's and the tracer's, which other
    tools replace. So this wraps the method that each new thread calls before its ``run``."""
    bootstrap = vars(threading.Thread)["_bootstrap_inner"]

    @functools.wraps(bootstrap)
    def cover_and_bootstrap(thread: Any) -> None:
        # Whatever happens, the thread must go on: Thread.start is waiting for it.
        with contextlib.suppress(Exception):
            for hook in _covering_new_threads[-1:]:
                if sys.version_info >= (3, 14):  # there, `run` gets a context of its own
                    thread._context.run(hook.cover_thread)
                else:
                    hook.cover_thread()
        bootstrap(thread)

    threading.Thread._bootstrap_inner = cover_and_bootstrap  # type: ignore[attr-defined]


def _select_for_all_threads(allocator: Allocator | None) -> None:
    if allocator:
        # Any thread may have just read the handle, however the hook changes next.
        lib.vmmem_allocator_keep_handle(allocator.handle)
    _native().vmmem_numpy_select(allocator and allocator.handle)


_all_threads = _hooks.Switch(_select_for_all_threads)


class NumPyHook(_hooks.Hook):
    """A :class:`~vmmem.integrations.Hook` that can be extended to other threads."""

    def __init__(self, allocator: Allocator) -> None:
        super().__init__(allocator, NumPyHook._uninstall)
        self._handler = _new_handler(allocator)
        self._in_all_threads: _hooks.Hook | None = None

    def cover_thread(self) -> None:
        """Cover the calling thread too. Pass this as a thread pool's ``initializer``."""
        if not self.installed:
            raise HookError("this NumPy hook has been uninstalled")
        _add_cover(lambda: self.installed, self._handler)

    def _uninstall(self) -> None:
        _native().vmmem_numpy_uninstall(self._handler)
        if self._in_all_threads:
            self._in_all_threads.uninstall()
        with contextlib.suppress(ValueError):
            _covering_new_threads.remove(self)
        self._undo = None  # so that its covers count as ended
        drop_ended_covers()


def _verify(allocator: Allocator) -> None:
    try:
        probe = numpy.empty(1)
    except MemoryError:
        allocator.empty(1, "float64")  # NumPy hides the cause, but this raises it.
        raise
    _hooks.require_served("NumPy", allocator, probe.ctypes.data, "it ignored the handler")


def _verify_elsewhere(hook: _hooks.Hook) -> None:
    """An empty context has NumPy's default handler, as every uncovered thread does."""
    Context().run(_verify, hook.allocator)


def install(
    allocator: Allocator | None = None, *, new_threads: bool = False, all_threads: bool = False
) -> NumPyHook:
    """Take the data of NumPy's arrays from ``allocator``, by default the CPU's.

    This covers the calling thread, and asyncio tasks that it goes on to create. With
    ``new_threads`` it also covers every :class:`threading.Thread` that starts from now on. With
    ``all_threads`` it covers every thread and task that has no other handler, running ones too.
    """
    _require_supported()
    hook = NumPyHook(choose_allocator("cpu", allocator))
    hook.cover_thread()
    try:
        _hooks.outside_budgets(_verify, hook.allocator)
        if all_threads:
            hook._in_all_threads = _all_threads.install(
                _hooks.Hook, hook.allocator, _verify_elsewhere
            )
    except BaseException:
        hook.uninstall()
        raise
    if new_threads:
        _intercept_new_threads()
        _covering_new_threads.append(hook)
    return hook
