"""Which streams use a storage, and ordering other work after them."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from typing import TYPE_CHECKING

from vmmem.devices import CUDA, PINNED
from vmmem.errors import DeviceError, InvalidValueError
from vmmem.native.binding import call_for_pointer, lib
from vmmem.streams import LEGACY, BlockStreams, StreamRef, resolve_stream, with_owner

if TYPE_CHECKING:
    from vmmem.storage.storage import Storage


def allocation_streams(storage: Storage) -> list[StreamRef]:
    """The allocation stream, in a list that is empty if there is none.

    Work of the block's previous owner may still be queued on it.
    """
    streams = storage._streams
    if streams and streams.allocation:
        return [streams.allocation]
    if storage.device.type != CUDA:
        return []
    # With no stream named, a backend may have chosen one.
    allocator = storage.allocator
    chosen = allocator and call_for_pointer(
        lib.vmmem_get_stream, allocator.handle, storage.data_ptr
    )
    return [StreamRef(storage.device.id, chosen or LEGACY)]


def all_streams(storage: Storage) -> list[StreamRef]:
    streams = storage._streams
    return [*allocation_streams(storage), *(streams.recorded.copy().values() if streams else ())]


def make_wait(waiter: StreamRef, streams: Iterable[StreamRef]) -> None:
    """Unlike Stream.wait_for, this never draws ``waiter`` into a capture. The user did not ask for
    the wait, and so would not know that work on it no longer runs, or that it must be joined."""
    for stream in map(StreamRef.from_any_thread, streams):
        if stream[:2] == waiter[:2]:
            continue
        if stream.is_capturing() and (waiter.handle == LEGACY or not waiter.is_capturing()):
            raise DeviceError(
                f"cannot wait for stream {stream.handle:#x} during a stream capture, because "
                f"stream {waiter.handle:#x} is no part of it"
            )
        waiter.wait_for(stream)


def wait_on_host(storage: Storage) -> None:
    for stream in all_streams(storage):
        stream.from_any_thread().synchronize()


def _has_cuda_streams(storage: Storage) -> bool:
    return storage.device.type in (CUDA, PINNED)


def record(storage: Storage, stream: StreamRef) -> None:
    allocator = storage.allocator
    if allocator is None and not _has_cuda_streams(storage):
        raise InvalidValueError(
            f"stream is {stream.owner!r}, but borrowed memory on {storage.device} has no streams"
        )
    streams = storage._streams or storage._keep_streams(BlockStreams(None, allocator is None))
    # The stream is kept alive before the library learns of it, in case Ctrl-C comes in between.
    key, kept = stream[:2], with_owner(stream)
    is_new = key not in streams.recorded
    known = streams.recorded.setdefault(key, kept or stream)
    # An object that keeps a handle valid replaces the bare handle, but never the other way round.
    if kept is not None and with_owner(known) is None:
        streams.recorded[key] = kept
    if allocator is not None:
        try:
            lib.vmmem_record_peer_stream(allocator.handle, storage.data_ptr, *key)
        except Exception:
            if is_new:
                streams.recorded.pop(key, None)
            raise


def erase(storage: Storage, stream: StreamRef) -> None:
    if storage.allocator is not None:
        lib.vmmem_erase_stream(storage.allocator.handle, storage.data_ptr, stream.handle)
    if streams := storage._streams:
        streams.recorded.pop(stream[:2], None)


def is_allocation_stream(storage: Storage, given: object) -> bool:
    stream, allocated_on = resolve_stream(given, storage.device), allocation_streams(storage)
    if not allocated_on:
        return given is None
    if storage.allocator is None or not _has_cuda_streams(storage):
        return stream[:2] == allocated_on[0][:2]
    same = ctypes.c_bool()
    lib.vmmem_in_same_stream(storage.allocator.handle, storage.data_ptr, stream.handle, same)
    return same.value
