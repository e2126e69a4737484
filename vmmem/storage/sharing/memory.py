"""Shared memory as one process holds it: one descriptor, one mapping and one Storage."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import os
import threading
import weakref
from typing import TYPE_CHECKING, NamedTuple

from vmmem.devices import CUDA, Device, cpu
from vmmem.errors import DeviceError
from vmmem.native import _ext
from vmmem.native.binding import CDevice, CShared, lib
from vmmem.streams import LEGACY, BlockStreams, StreamRef

if TYPE_CHECKING:
    from vmmem.storage.storage import Storage

_KEY_BYTES = 16


class Identity(NamedTuple):
    """What is the same in every process."""

    key: bytes
    nbytes: int
    device_type: int
    device_uuid: bytes


class SharedMemory:
    """Owns a block from ``vmmem_shared_create`` or ``vmmem_shared_open``. It outlives its Storage
    while an export does."""

    __slots__ = ("__weakref__", "_block", "_owner", "_storage", "descriptor", "identity")
    descriptor: int
    identity: Identity

    def __init__(self) -> None:
        # Ctrl-C cannot lose the block: its owner exists before it does, and runs no Python code.
        # The deleter of this empty storage reads `_block` when it is called, and ignores NULL.
        self._block = ctypes.c_void_p()
        unref = functools.partial(lib.vmmem_block_unref, self._block)
        self._owner = _ext.borrow(0, 0, cpu(), False, None, unref)
        self._storage: weakref.ref[Storage] | None = None

    def storage(self) -> Storage:
        with _lock:
            return (self._storage and self._storage()) or self._new_storage()

    def _new_storage(self) -> Storage:
        place = lib.vmmem_block_device(self._block)
        device, data = Device(place.type, place.id), lib.vmmem_block_data(self._block)
        storage = _ext.borrow(data, self.identity.nbytes, device, False, self, None)
        _by_storage[weakref.ref(storage, _by_storage.pop)] = self
        if device.type == CUDA:
            _in_use.add(storage._keep_streams(_DeviceUse(self, device.id)))
        self._storage = weakref.ref(storage)  # Last, so that Ctrl-C leaves none half made.
        return storage


class _DeviceUse(BlockStreams):
    """The streams of a shared CUDA storage. Unmapping waits for no work, and work that finds its
    memory gone ruins the context. So the memory is kept until they are known to have finished."""

    __slots__ = ("memory",)

    def __init__(self, memory: SharedMemory, device_id: int) -> None:
        super().__init__(StreamRef(device_id, LEGACY), borrowed=True)
        self.memory = memory

    def __call__(self) -> None:
        if self not in _in_use:
            return
        try:
            self._finish()
        except DeviceError:
            # A free cannot report a failure, so it is tried twice. If a stream is capturing, both
            # tries fail, and the memory stays for the graph.
            with contextlib.suppress(DeviceError):
                self._finish()
        except KeyboardInterrupt:
            self()
            raise

    def _finish(self) -> None:
        for stream in filter(None, [self.allocation, *self.recorded.copy().values()]):
            stream.from_any_thread().synchronize()
        _in_use.discard(self)


# The weak references call `pop` themselves. Python code there could swallow a Ctrl-C.
_by_key: dict[bytes, weakref.ref[SharedMemory]] = {}
_by_storage: dict[weakref.ref[Storage], SharedMemory] = {}
_in_use: set[BlockStreams] = set()
_lock = threading.RLock()


def _after_fork_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    _in_use.clear()  # No device work runs here.


os.register_at_fork(after_in_child=_after_fork_in_child)


def memory_of(storage: Storage) -> SharedMemory | None:
    return _by_storage.get(weakref.ref(storage))


def find(identity: Identity) -> Storage | None:
    """The storage, if this process has the memory already."""
    reference = _by_key.get(identity.key)
    memory = reference and reference()
    return memory.storage() if memory else None


def _publish(memory: SharedMemory, identity: Identity, descriptor: int) -> Storage:
    importlib.import_module("vmmem.storage.sharing.messages")
    memory.identity, memory.descriptor = identity, descriptor
    with _lock:
        if (earlier := find(identity)) is not None:  # Another thread has received it too.
            return earlier
        _by_key[identity.key] = weakref.ref(memory, functools.partial(_by_key.pop, identity.key))
        return memory.storage()


def create(nbytes: int, device: Device) -> Storage:
    memory, shared = SharedMemory(), CShared()
    lib.vmmem_shared_create(CDevice(*device), nbytes, shared, memory._block)
    identity = Identity(os.urandom(_KEY_BYTES), nbytes, device.type, bytes(shared.device_uuid))
    return _publish(memory, identity, shared.descriptor)


def open_descriptor(identity: Identity, descriptor: int) -> Storage:
    """The descriptor stays the caller's."""
    memory = SharedMemory()
    shared = CShared(identity.nbytes, identity.device_type, descriptor, tuple(identity.device_uuid))
    lib.vmmem_shared_open(shared, memory._block)
    return _publish(memory, identity, shared.descriptor)
