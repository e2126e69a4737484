"""What the modules for the host libraries have in common."""

from __future__ import annotations

import contextvars
import ctypes
import functools
import importlib
import re
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

from vmmem.allocators import Allocator, NaiveAllocator
from vmmem.devices import CUDA, PINNED, Device, DeviceLike, as_device, cuda_device_count
from vmmem.errors import HookError
from vmmem.manager import choose_allocator, default_for, override_for, overrides
from vmmem.native.binding import private_library

HOOKS_LIBRARY = private_library("hooks")


@functools.cache
def native_hooks() -> ctypes.PyDLL:
    library = ctypes.PyDLL(HOOKS_LIBRARY)
    pointer, capsule, reason = ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p
    prototypes: dict[str, tuple[Any, ...]] = {
        "budgets_configure": (None, ctypes.py_object, ctypes.py_object, ctypes.c_size_t),
        "budgets_open": (capsule, pointer),
        "budgets_reread": (None,),
        "hooks_have_budget": (ctypes.c_bool,),
        "numpy_configure": (None, capsule, ctypes.py_object),
        "numpy_handler": (capsule, pointer),
        "numpy_select": (None, pointer),
        "numpy_uninstall": (None, capsule),
        "onnxruntime_select": (reason, pointer),
        "tvm_select": (reason, pointer, pointer, pointer),
    }
    for name, (result, *arguments) in prototypes.items():
        function = getattr(library, f"vmmem_{name}")
        function.restype, function.argtypes = result, arguments
    return library


def import_host(name: str, extra: str | None = None) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        advice = f"install vmmem's [{extra or name}] extra"
        raise ImportError(f"this module needs {name}: {advice}") from error


def release_numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def require_version(host: str, version: str, oldest: str, too_new: str) -> None:
    if not release_numbers(oldest) <= release_numbers(version) < release_numbers(too_new):
        raise HookError(
            f"{host} {version} is not supported: the hook needs at least {oldest}, below {too_new}"
        )


def outside_budgets(probe: Callable[..., object], *arguments: object) -> None:
    """Call a function that checks a new hook. A budget would take its allocations from the hook."""
    context = contextvars.copy_context()
    context.run(overrides.set, ())
    context.run(probe, *arguments)


def require_served(host: str, allocator: Allocator, address: int, likely_cause: str) -> None:
    if not allocator.owns(address):
        raise HookError(f"{host} took the hook, but its memory came from elsewhere: {likely_cause}")


class DefaultOf(NamedTuple):
    """Stands for the default allocator of CUDA or pinned memory, without opening a device.

    Opening one takes hundreds of megabytes of it, and each rank of a job should open only its own.
    """

    device: Device

    def resolve(self) -> Allocator:
        return default_for(self.device)

    def __repr__(self) -> str:
        return f"the default allocator of {self.device}"


Source: TypeAlias = Allocator | DefaultOf


def choose_lazily(device: DeviceLike | None, allocator: Allocator | None) -> Source:
    """As ``choose_allocator``, but opens no device. For ``"cuda"``, it calls CUDA not at all."""
    if allocator is None and device is not None:
        wanted = as_device(device)
        if wanted.type in (CUDA, PINNED) and (wanted.id == 0 or wanted.id < cuda_device_count()):
            return override_for(wanted) or DefaultOf(wanted)
    return choose_allocator(device, allocator)


class Hook:
    """What each ``install`` returns. A ``with`` block on it uninstalls it at the end.

    Dropping it changes nothing. If a host library has several hooks, it allocates through the
    latest one that is still installed.
    """

    def __init__(self, allocator: Source, undo: Callable[[Any], object]) -> None:
        self._allocator = allocator
        self._undo: Callable[[Any], object] | None = undo

    @property
    def allocator(self) -> Allocator:
        """The allocator that serves the host library. Asking for it opens its device."""
        chosen = self._allocator
        return chosen.resolve() if isinstance(chosen, DefaultOf) else chosen

    @property
    def installed(self) -> bool:
        """True until :meth:`uninstall` succeeds."""
        return self._undo is not None

    def uninstall(self) -> None:
        """Send new allocations where they went before. A second call does nothing.

        Memory made under the hook stays valid. If the hook cannot be removed, this raises
        :class:`~vmmem.HookError`, and the hook stays.
        """
        if undo := self._undo:
            undo(self)
            self._undo = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.uninstall()

    def __repr__(self) -> str:
        return f"<Hook to {self._allocator!r}{'' if self.installed else ', uninstalled'}>"


_H = TypeVar("_H", bound=Hook)


class Switch:
    """The installed hooks of a host library that has one allocator for the whole process.

    ``select`` makes the library use what ``install`` got or, given None, go back to its own.
    """

    def __init__(self, select: Callable[[Any], object]) -> None:
        self._select = select
        self._hooks: dict[Hook, Source] = {}  # the latest last
        self._lock = threading.RLock()
        self._in_place = False

    def install(self, kind: type[_H], allocator: Source, verify: Callable[[_H], object]) -> _H:
        hook = kind(allocator, self._remove)
        with self._lock:
            self._select(allocator)
            self._hooks[hook] = allocator
            try:
                outside_budgets(verify, hook)
            except BaseException:
                hook.uninstall()
                raise
            self._in_place = True
        return hook

    def put_in_place(self, verify: Callable[[Hook], object]) -> None:
        """For a library whose native hook stays after uninstalling, and then serves budgets."""
        with self._lock:
            if not self._in_place:
                self.install(Hook, NaiveAllocator("cpu"), verify).uninstall()

    def latest(self) -> Hook | None:
        with self._lock:
            return next(reversed(self._hooks), None)

    def _remove(self, hook: Hook) -> None:
        with self._lock:
            if hook not in self._hooks:  # another thread has just uninstalled it
                return
            others = {other: source for other, source in self._hooks.items() if other is not hook}
            self._select(next(reversed(others.values()), None))
            self._hooks = others
