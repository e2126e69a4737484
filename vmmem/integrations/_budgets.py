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
from vmmem.devices import CPU, CUDA
from vmmem.errors import HookError, InvalidValueError
from vmmem.integrations import _hooks, numpy
from vmmem.integrations._imports import ImportWatcher
from vmmem.manager import BUDGET_KEY, overrides

_OURS = "vmmem.integrations."

# For each library but NumPy, the module that makes it follow budgets.
_MODULES = {
    "torch": "vmmem.integrations.torch._hooking",
    "onnxruntime": "vmmem.integrations.onnxruntime",
    "tvm": "vmmem.integrations.tvm",
}
_unprepared = set(_MODULES)  # those that do not follow CPU budgets yet
_waiting: set[str] = set()  # those that were imported while a block was open
_open: dict[int, Allocator] = {}  # the budget of each open block, by the id of its table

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
    library.vmmem_budgets_configure(overrides.get, BUDGET_KEY, _context_version_offset())
    return library


def _prepare_host(host: str, allocator: Allocator) -> None:
    if allocator.device.type == CUDA:
        if host == "torch":
            importlib.import_module(_MODULES[host]).follow_cuda_budget(allocator)
    elif host in _unprepared:
        importlib.import_module(_MODULES[host]).follow_budgets()
        _unprepared.discard(host)


def _after_import(name: str) -> None:
    """A library that is imported while a block is open cannot wait for the next block."""
    host = name.removeprefix(_OURS)
    if name == host and _open:
        _waiting.add(host)
    # If our module for the library is what imports it, this is called again when that has loaded.
    if host not in _waiting or _OURS + host in _watcher.loading:
        return
    _waiting.discard(host)
    for allocator in _open.copy().values():
        try:
            _prepare_host(host, allocator)
        except Exception as error:
            # Raising would undo the import, and these libraries do not survive a second one.
            warnings.warn(f"{host} does not follow budgets: {error}", RuntimeWarning, stacklevel=1)


_watcher = ImportWatcher({*_MODULES, *(_OURS + host for host in _MODULES)}, _after_import)
sys.meta_path.insert(0, _watcher)


def prepare(allocator: Allocator) -> None:
    """Make each library that has been imported follow this budget."""
    if allocator.device.type not in (CPU, CUDA):
        raise InvalidValueError(
            "hosts=True needs an allocator of the CPU or of a CUDA device, but allocator serves "
            f"{allocator.device}"
        )
    for host in _MODULES:
        if sys.modules.get(host):
            _prepare_host(host, allocator)


def begin(table: dict[object, object], allocator: Allocator) -> None:
    # No variable may hold the capsule. A traceback would keep it, and so keep the budget in force.
    table[BUDGET_KEY] = _native().vmmem_budgets_open(allocator.handle)
    _native().vmmem_budgets_reread()
    _open[id(table)] = allocator
    if allocator.device.type == CPU:
        numpy.cover_budget(lambda: BUDGET_KEY in table)


def end(table: dict[object, object]) -> None:
    """A second call does no harm, and completes one that was interrupted."""
    table.pop(BUDGET_KEY, None)
    _open.pop(id(table), None)
    numpy.drop_ended_covers()
