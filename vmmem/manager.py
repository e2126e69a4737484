"""The process-wide manager, and the choice of an allocator for each call."""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib
from collections.abc import Iterator
from contextvars import ContextVar, Token
from types import ModuleType
from typing import TypeAlias, final

from vmmem.allocators import Allocator, AllocatorType, as_allocator, as_allocator_type
from vmmem.devices import CUDA, Device, DeviceLike, as_device, cpu
from vmmem.errors import InvalidTypeError, InvalidValueError
from vmmem.native import _ext
from vmmem.native.binding import DEFAULT_TYPE, lib

# A table maps each usual spelling of a device to an allocator, so that the extension can look a
# `device` argument up as it was given. If no table has it, the extension calls choose_allocator.
_Table: TypeAlias = dict[object, Allocator]

_SHORT_SPELLINGS: dict[Device, list[object]] = {cpu(): [None], Device(CUDA, 0): ["cuda"]}

# A cache of the C library's defaults.
defaults: _Table = {}

# One table for each use_allocator block of this thread or task, the latest first.
overrides: ContextVar[tuple[_Table, ...]] = ContextVar("vmmem.overrides", default=())

# A table has this key while its block is a budget, which serves host libraries too.
BUDGET_KEY = object()

# The manager's own allocators last as long as the process, so their objects may as well.
_permanent: set[Allocator] = set()


def _table_for(allocator: Allocator) -> _Table:
    device = allocator.device
    return dict.fromkeys([device, str(device), *_SHORT_SPELLINGS.get(device, ())], allocator)


def _forget_former_defaults() -> None:
    """C code, or another thread, can replace a default. The cache must not keep that one alive."""
    for allocator in set(defaults.copy().values()):
        if not lib.vmmem_manager_is_default(allocator.handle):
            for key in reversed(_table_for(allocator)):  # last the one that _look_up checks
                defaults.pop(key, None)


def _cache_default(allocator: Allocator) -> None:
    defaults.update(_table_for(allocator))
    _forget_former_defaults()


def _look_up(device: DeviceLike, kind: object, *, create: bool) -> Allocator:
    code = DEFAULT_TYPE if kind is None else as_allocator_type(kind)
    place = as_device(device)
    allocator = _ext.look_up_allocator(place, code, create)
    if kind is not None:
        _permanent.add(allocator)
    elif defaults.get(place) is not allocator:
        _cache_default(allocator)
    return allocator


@final
class MemoryManager:
    """Hands out one naive and one pooled allocator for each device, creating them on first use.

    There is one manager in a process, shared with C code. Every method is thread-safe.
    """

    __slots__ = ()

    def __new__(cls) -> MemoryManager:
        return _MANAGER

    @staticmethod
    def global_instance() -> MemoryManager:
        """The manager."""
        return _MANAGER

    def get_or_create_allocator(
        self, device: DeviceLike, type: AllocatorType | str | None = None
    ) -> Allocator:
        """The manager's allocator of a type for a device; with no type, the device's default."""
        return _look_up(device, type, create=True)

    def get_allocator(
        self, device: DeviceLike, type: AllocatorType | str | None = None
    ) -> Allocator:
        """An allocator that already exists, or :class:`NotFoundError` (a ``LookupError``).

        With no type: the device's default if it exists, else its only allocator.
        """
        return _look_up(device, type, create=False)

    def set_default_allocator(self, allocator: Allocator) -> None:
        """Make an allocator the default of its device, for Python and C, in every thread.

        A private allocator that it replaces is freed with its last reference and its last block.
        """
        lib.vmmem_manager_set_default(as_allocator(allocator).handle)
        _cache_default(allocator)

    def clear(self) -> int:
        """Release the idle memory of every allocator, private ones too, and return its bytes.

        Allocators and live blocks stay valid.
        """
        released = int(lib.vmmem_manager_clear())
        _forget_former_defaults()
        return released


_MANAGER: MemoryManager = object.__new__(MemoryManager)
atexit.register(_MANAGER.clear)


@functools.cache
def _budgets() -> ModuleType:
    """It loads the hooks, which a program that has no budget should not wait for."""
    return importlib.import_module("vmmem.integrations._budgets")


@contextlib.contextmanager
def use_allocator(allocator: Allocator, *, hosts: bool = False) -> Iterator[Allocator]:
    """Within a ``with`` block, take arrays on the allocator's device from it.

    This holds for Python calls in the present thread or task. Blocks may be nested, and may end in
    any order, as those in generators do; the latest one that is still open decides. A task that is
    created inside a block keeps the allocator, as it keeps any context variable.

    With ``hosts``, other libraries' tensors on that device come from it too, until the block ends:
    those of NumPy, PyTorch, ONNX Runtime and TVM on the CPU, and those of PyTorch and a hooked CuPy
    on CUDA. See :ref:`budgets`. Without it, they go on coming from where they did.
    """
    table = _table_for(as_allocator(allocator))
    if not isinstance(hosts, bool):
        raise InvalidTypeError(f"hosts must be True or False, got {hosts!r}")
    budgets = _budgets() if hosts else None
    if budgets:
        budgets.prepare(allocator)
    _ext.watch_overrides()
    removed = False
    try:
        token = overrides.set((table, *filter(None, overrides.get())))
        try:
            if budgets:
                budgets.begin(table, allocator)
            yield allocator
        finally:
            if budgets:
                budgets.end(table)
            removed = _remove_override(table, token)
    finally:
        # Removing fails in another context than the block's own, as when asyncio closes an
        # abandoned async generator in a new task. Ctrl-C can also cut it short. An empty table is
        # out of force in every context that still holds it.
        if not removed:
            table.clear()
            if budgets:
                budgets.end(table)


def _remove_override(table: _Table, token: Token[tuple[_Table, ...]]) -> bool:
    """Take one block's table out of this context, and return whether that was possible.

    Restoring the variable's earlier value is not enough. With two generators, the first block may
    end before the second, and the second would then bring the first one's table back.
    """
    still_open = tuple(other for other in overrides.get() if other and other is not table)
    try:
        overrides.reset(token)
    except ValueError:
        return False
    if still_open or overrides.get():
        overrides.set(still_open)
    return True


def default_for(device: Device) -> Allocator:
    cached = defaults.get(device)
    if cached is not None and lib.vmmem_manager_is_default(cached.handle):
        return cached
    return _MANAGER.get_or_create_allocator(device)


def override_for(device: Device) -> Allocator | None:
    """The allocator of the latest use_allocator block for a device that is open here."""
    for table in overrides.get():
        if (chosen := table.get(device)) is not None:
            return chosen
    return None


def budget_for(device: Device) -> Allocator | None:
    """The same among the blocks with ``hosts``."""
    for table in overrides.get():
        if BUDGET_KEY in table and (chosen := table.get(device)) is not None:
            return chosen
    return None


def choose_allocator(device: DeviceLike | None, allocator: Allocator | None) -> Allocator:
    wanted: Device = cpu() if device is None else as_device(device)
    if allocator is not None:
        if as_allocator(allocator).device != wanted and device is not None:
            raise InvalidValueError(f"device is {wanted}, but allocator serves {allocator.device}")
        return allocator
    return override_for(wanted) or default_for(wanted)
