"""CuPy's device and pinned memory from vmmem's allocators."""

from __future__ import annotations

from typing import Any

from vmmem.allocators import Allocator
from vmmem.devices import CUDA, PINNED, DeviceLike, cuda
from vmmem.errors import InvalidValueError, OutOfMemoryError
from vmmem.integrations import _hooks
from vmmem.manager import choose_allocator
from vmmem.storage.storage import Storage

__all__ = ["install"]

cupy = _hooks.import_host("cupy")

_own_device_allocator: list[object] = []


def _storage(allocator: Allocator, nbytes: int) -> Storage:
    """CuPy's C hook has neither a stream nor a way to fail, so this runs in Python."""
    # Pinned memory needs no stream: CuPy keeps it alive until its own copies have finished.
    stream = cupy.cuda.get_current_stream() if allocator.device.type == CUDA else None
    try:
        return allocator.storage(nbytes, stream=stream)
    except OutOfMemoryError as error:
        reserved, limit = allocator.stats().reserved_bytes, int(allocator.limit or 0)
        raise cupy.cuda.memory.OutOfMemoryError(nbytes, reserved, limit) from error


def _select_for_devices(allocator: Allocator | None) -> None:
    if allocator is None:
        cupy.cuda.set_allocator(_own_device_allocator.pop())
        return
    served = allocator.device.id

    def allocate(nbytes: int) -> Any:
        device_id = cupy.cuda.runtime.getDevice()
        source = allocator if device_id == served else choose_allocator(cuda(device_id), None)
        storage = _storage(source, nbytes)
        memory = cupy.cuda.UnownedMemory(storage.data_ptr, nbytes, storage, device_id)
        return cupy.cuda.MemoryPointer(memory, 0)

    if not _own_device_allocator:
        _own_device_allocator.append(cupy.cuda.get_allocator())
    cupy.cuda.set_allocator(allocate)


class _PinnedMemory:
    def __init__(self, storage: Storage) -> None:
        self.storage, self.ptr, self.size = storage, storage.data_ptr, storage.nbytes


def _select_for_pinned(allocator: Allocator | None) -> None:
    if allocator is None:  # CuPy has no call that returns its earlier pinned allocator
        cupy.cuda.set_pinned_memory_allocator(cupy.get_default_pinned_memory_pool().malloc)
        return
    cupy.cuda.set_pinned_memory_allocator(
        lambda nbytes: cupy.cuda.PinnedMemoryPointer(_PinnedMemory(_storage(allocator, nbytes)), 0)
    )


def _verify(hook: _hooks.Hook) -> None:
    if hook.allocator.device.type == PINNED:
        memory = cupy.cuda.alloc_pinned_memory(1)
    else:
        with cupy.cuda.Device(hook.allocator.device.id):
            memory = cupy.cuda.alloc(1)
    cause = "a cupy.cuda.using_allocator block may be open"
    _hooks.require_served("CuPy", hook.allocator, memory.ptr, cause)


_switches = {CUDA: _hooks.Switch(_select_for_devices), PINNED: _hooks.Switch(_select_for_pinned)}


def install(allocator: Allocator | None = None, *, device: DeviceLike | None = None) -> _hooks.Hook:
    """Take CuPy's device memory from vmmem or, for the device ``"pinned"``, its pinned memory.

    ``allocator`` defaults to that of ``device``, which defaults to ``cuda:0``. The other CUDA
    devices get their default allocators.
    """
    _hooks.require_version("CuPy", cupy.__version__, "14", "15")
    chosen = choose_allocator(device or (None if allocator else "cuda"), allocator)
    if chosen.device.type not in _switches:
        raise InvalidValueError(f"device must be CUDA or pinned, got {chosen.device}")
    return _switches[chosen.device.type].install(_hooks.Hook, chosen, _verify)
