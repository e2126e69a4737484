"""CuPy's device and pinned memory from vmmem's allocators."""

from __future__ import annotations

from typing import Any

from vmmem.allocators import Allocator
from vmmem.devices import CUDA, PINNED, Device, DeviceLike
from vmmem.errors import DeviceError, InvalidValueError, OutOfMemoryError
from vmmem.integrations import _hooks
from vmmem.manager import budget_for, default_for
from vmmem.native import _ext
from vmmem.native.binding import TRANSIENT_STREAM
from vmmem.storage.storage import Storage
from vmmem.streams import PER_THREAD

__all__ = ["install"]

cupy = _hooks.import_host("cupy")

_ALIGNMENT = 512  # as in CuPy's own pool, on which its users' kernels may rely

_own_device_allocator: list[Any] = []


def _allocator_for(device: Device, source: _hooks.Source) -> Allocator:
    if budget := budget_for(device):
        return budget
    if isinstance(source, Allocator) and source.device == device:
        return source
    return default_for(device)


def _storage_on(stream: Any, allocator: Allocator, nbytes: int) -> Storage:
    if isinstance(stream, cupy.cuda.ExternalStream) and stream.ptr > PER_THREAD:
        # Its owner may destroy it while the array lives, which CuPy's own pool allows.
        return _ext.allocate_storage(
            allocator, nbytes, _ALIGNMENT, TRANSIENT_STREAM, stream.ptr, None
        )
    return allocator.storage(nbytes, _ALIGNMENT, stream=stream)


def _storage(allocator: Allocator, nbytes: int) -> Storage:
    """CuPy's C hook has neither a stream nor a way to fail, so this runs in Python."""
    # Pinned memory needs no stream: CuPy keeps it alive until its own copies have finished.
    stream = cupy.cuda.get_current_stream() if allocator.device.type == CUDA else None
    try:
        return _storage_on(stream, allocator, nbytes)
    except OutOfMemoryError as error:
        reserved, limit = allocator.stats().reserved_bytes, int(allocator.limit or 0)
        raise cupy.cuda.memory.OutOfMemoryError(nbytes, reserved, limit) from error


def _select_for_devices(source: _hooks.Source | None) -> None:
    if source is None:
        cupy.cuda.set_allocator(_own_device_allocator.pop())
        return
    if not _own_device_allocator:
        _own_device_allocator.append(cupy.cuda.get_allocator())
    (allocate_as_before,) = _own_device_allocator

    def allocate(nbytes: int) -> Any:
        device_id = cupy.cuda.runtime.getDevice()
        try:
            storage = _storage(_allocator_for(Device(CUDA, device_id), source), nbytes)
        except DeviceError:
            # A program that captures with no GraphMemory must work as it did without the hook.
            if not cupy.cuda.get_current_stream().is_capturing():
                raise
            return allocate_as_before(nbytes)
        memory = cupy.cuda.UnownedMemory(storage.data_ptr, nbytes, storage, device_id)
        return cupy.cuda.MemoryPointer(memory, 0)

    cupy.cuda.set_allocator(allocate)


class _PinnedMemory:
    def __init__(self, storage: Storage) -> None:
        self.storage, self.ptr, self.size = storage, storage.data_ptr, storage.nbytes


def _select_for_pinned(source: _hooks.Source | None) -> None:
    if source is None:  # CuPy has no call that returns its earlier pinned allocator
        cupy.cuda.set_pinned_memory_allocator(cupy.get_default_pinned_memory_pool().malloc)
        return

    def allocate(nbytes: int) -> Any:
        storage = _storage(_allocator_for(Device(PINNED), source), nbytes)
        return cupy.cuda.PinnedMemoryPointer(_PinnedMemory(storage), 0)

    cupy.cuda.set_pinned_memory_allocator(allocate)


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
    devices get their default allocators. A default allocator opens its device only when CuPy first
    allocates there.
    """
    _hooks.require_version("CuPy", cupy.__version__, "14", "15")
    chosen = _hooks.choose_lazily(device or (None if allocator else "cuda"), allocator)
    if chosen.device.type not in _switches:
        raise InvalidValueError(f"device must be CUDA or pinned, got {chosen.device}")
    # A probe would open the device.
    verify = _verify if isinstance(chosen, Allocator) else lambda _hook: None
    return _switches[chosen.device.type].install(_hooks.Hook, chosen, verify)
