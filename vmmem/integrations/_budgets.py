"""The host libraries' side of ``use_allocator(allocator, hosts=True)``.

A block's budget is a capsule in the block's table, where native/hooks/budgets.cpp finds it. It ends
when it leaves the table, so it ends in every thread and task at once.
"""

import contextvars
import ctypes
import functools
import importlib
import sys
import warnings

from vmmem.allocators import Allocator
from vmmem.devices import cpu
from vmmem.errors import HookError, InvalidValueError
from vmmem.integrations import _hooks, numpy
from vmmem.integrations._imports import ImportWatcher
from vmmem.manager import overrides

_KEY = object()
_OURS = "vmmem.integrations."

# For each library but NumPy, the module whose `follow_budgets` has not been called yet.
_unprepared = {
    "torch": "vmmem.integrations.torch._hooking",
    "onnxruntime": "vmmem.integrations.onnxruntime",
    "tvm": "vmmem.integrations.tvm",
}
_waiting: set[str] = set()  # those of them that were imported while a block was open

_THREAD_STATE_WORDS = 40  # `context` is well within these in every Python that we know


def _context_version_offset() -> int:
    """Where ``context_ver`` is in a ``PyThreadState``. It comes right after ``context``.

    One build of the hooks serves several versions of Python, which put the two at different
    offsets. So we enter a context, look for its address, and check that the next word counts.
    """
    get_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
    words = (ctypes.c_uint64 * _THREAD_STATE_WORDS).from_address(get_state())
    context = contextvars.Context()
    for index in range(1, len(words)):
        if context.run(words.__getitem__, index - 1) == id(context):
            before = words[index]
            if before < context.run(words.__getitem__, index) < words[index]:
                return index * ctypes.sizeof(ctypes.c_uint64)
    raise HookError(f"host libraries cannot follow a budget on Python {sys.version}")


@functools.cache
def _native() -> ctypes.PyDLL:
    library = _hooks.native_hooks()
    library.vmmem_budgets_configure(overrides.get, _KEY, _context_version_offset())
    return library


def _prepare_host(host: str) -> None:
    if module := _unprepared.get(host):
        importlib.import_module(module).follow_budgets()
        _unprepared.pop(host, None)


def _after_import(name: str) -> None:
    """A library that is imported while a block is open cannot wait for the next block."""
    host = name.removeprefix(_OURS)
    if name == host and _native().vmmem_budgets_any_open():
        _waiting.add(host)
    # If our module for the library is what imports it, this is called again when that has loaded.
    if host not in _waiting or _OURS + host in _watcher.loading:
        return
    _waiting.discard(host)
    try:
        _prepare_host(host)
    except Exception as error:
        # Raising would undo the import, and these libraries do not survive a second one.
        warnings.warn(f"{host} does not follow budgets: {error}", RuntimeWarning, stacklevel=1)


_watcher = ImportWatcher({*_unprepared, *(_OURS + host for host in _unprepared)}, _after_import)
sys.meta_path.insert(0, _watcher)


def prepare(allocator: Allocator) -> None:
    """Make each library that has been imported follow budgets from now on."""
    if allocator.device != cpu():
        raise InvalidValueError(
            f"hosts=True needs an allocator of the CPU, but allocator serves {allocator.device}"
        )
    for host in _unprepared.copy():
        if sys.modules.get(host):
            _prepare_host(host)


def begin(table: dict[object, object], allocator: Allocator) -> None:
    # No variable may hold the capsule. A traceback would keep it, and so keep the budget in force.
    table[_KEY] = _native().vmmem_budgets_open(allocator.handle)
    _native().vmmem_budgets_reread()
    numpy.cover_budget(lambda: _KEY in table)


def end(table: dict[object, object]) -> None:
    """A second call does no harm, and completes one that was interrupted."""
    table.pop(_KEY, None)
    numpy.drop_ended_covers()
