"""CUDA streams, and the ``stream`` arguments."""

from __future__ import annotations

import contextlib
import ctypes
import weakref
from typing import Any, NamedTuple, NoReturn

from vmmem.devices import CUDA, PINNED, Device, DeviceLike, as_cuda_device
from vmmem.errors import DeviceError, InvalidTypeError, InvalidValueError
from vmmem.native import _ext
from vmmem.native.binding import lib

LEGACY, PER_THREAD = 1, 2

_live_streams: weakref.WeakValueDictionary[int, Stream] = weakref.WeakValueDictionary()


class Stream(_ext.StreamBase):
    """A new CUDA stream, which does not synchronise with the legacy default stream.

    It is destroyed with its last reference; arrays that use it hold one. Any ``stream`` argument
    also takes an object with ``__cuda_stream__``, a ``CUstream`` or an integer handle.
    """

    __slots__ = ("__weakref__",)

    def __init__(self, device: DeviceLike | int = 0) -> None:
        self._create(as_cuda_device(device).id)
        _live_streams[self.handle] = self

    @property
    def device(self) -> Device:
        """The stream's device."""
        return Device(CUDA, self._device_id)

    @property
    def handle(self) -> int:
        """The ``CUstream``, as an integer. It is valid while this object lives."""
        if not self._handle:
            raise InvalidValueError("the stream was never initialised")
        return self._handle

    def synchronize(self) -> None:
        """Wait for the work that is queued on the stream."""
        resolve_stream(self, self.device).synchronize()

    def wait_for(self, other: object) -> None:
        """Make later work on this stream wait for the work now queued on another.

        If ``other`` is capturing, the wait becomes a part of its graph: this stream is forked from
        it, or joins it. A stream that is capturing cannot wait for one that is not, so nothing is
        then done.
        """
        bare_default = other is None or _handle_of(other) <= PER_THREAD
        producer = resolve_stream(other, self.device if bare_default else Device(PINNED))
        resolve_stream(self, self.device).wait_for(producer)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def __repr__(self) -> str:
        return f"Stream(device='{self.device}', handle={self._handle:#x})"

    def __reduce__(self) -> NoReturn:
        raise InvalidTypeError(f"{self!r} cannot be copied or pickled")


class StreamRef(NamedTuple):
    """A stream, and whatever keeps its handle valid."""

    device_id: int
    handle: int
    owner: object = None

    def synchronize(self) -> None:
        lib.vmmem_cuda_stream_synchronize(self.device_id, self.handle)

    def is_capturing(self) -> bool:
        capturing = ctypes.c_bool()
        lib.vmmem_cuda_stream_is_capturing(self.device_id, self.handle, capturing)
        return capturing.value

    def wait_for(self, other: StreamRef) -> None:
        lib.vmmem_cuda_stream_wait(self.device_id, self.handle, other.device_id, other.handle)

    def from_any_thread(self) -> StreamRef:
        """A stream that any thread can wait on in place of this one.

        The handle PER_THREAD names a different stream in each thread, so a stored one is of no use
        to another thread. The legacy stream serves instead, since it waits for all of those.
        """
        return StreamRef(self.device_id, LEGACY) if self.handle == PER_THREAD else self


def _handle_of(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        described = stream.__cuda_stream__()
        if not (isinstance(described, tuple) and len(described) == 2 and described[0] == 0):
            raise InvalidValueError(f"stream {stream!r} gave {described!r}, not (0, handle)")
        stream = described[1]
    elif type(stream).__name__ == "CUstream":  # older releases have no __index__
        stream = int(stream)
    elif not hasattr(stream, "__index__"):
        raise InvalidTypeError(
            f"stream must be a Stream, have __cuda_stream__ or be an integer, got {stream!r}"
        )
    return _ext.as_size(stream, "stream")


def _ask_device_id(handle: int) -> int:
    found = ctypes.c_int()
    lib.vmmem_cuda_stream_device(handle, found)
    return found.value


def device_id_of(stream: object) -> int | None:
    """The device of a ``stream`` argument, or None for a default stream, which each device has."""
    if isinstance(stream, Stream):
        return stream.device.id
    handle = 0 if stream is None else _handle_of(stream)
    return _ask_device_id(handle) if handle > PER_THREAD else None


def resolve_stream(stream: object, device: Device) -> StreamRef:
    """Check a ``stream`` argument for memory on a device. Any stream will do for pinned memory."""
    handle = 0 if stream is None else _handle_of(stream)
    if device.type not in (CUDA, PINNED):
        return StreamRef(device.id, handle, stream)
    device_id = device.id
    if isinstance(stream, Stream):
        device_id = stream.device.id
    elif device.type == PINNED or handle > PER_THREAD:
        device_id = _ask_device_id(handle)
    if device.type == CUDA and device_id != device.id:
        raise InvalidValueError(f"stream {stream!r} is of device cuda:{device_id}, not {device}")
    return StreamRef(device_id, handle or LEGACY, stream)


def refuse_stream(stream: object, device: Device) -> None:
    if stream is not None:
        raise InvalidValueError(f"stream is {stream!r}, but device {device} has no streams")


def with_owner(stream: StreamRef) -> StreamRef | None:
    """The stream in a form that stays valid for as long as it is kept, or None if there is none.

    That is so for the legacy stream, a stream object, and the handle of a live vmmem.Stream.
    """
    only_wraps_a_handle = type(stream.owner).__name__ in ("CUstream", "ExternalStream")
    is_object = hasattr(stream.owner, "__cuda_stream__") and not only_wraps_a_handle
    if stream.handle == LEGACY or is_object:
        return stream
    ours = _live_streams.get(stream.handle)
    return None if ours is None else stream._replace(owner=ours)


class BlockStreams:
    """The streams that use one block. The block keeps this alive, and calls it when freed."""

    __slots__ = ("allocation", "borrowed", "recorded")

    def __init__(self, allocation: StreamRef | None, borrowed: bool = False) -> None:
        self.allocation = allocation and (with_owner(allocation) or allocation)
        self.borrowed = borrowed
        self.recorded: dict[tuple[int, int], StreamRef] = {}

    def __call__(self) -> None:
        # An allocator keeps a freed block pending until its streams have finished. Borrowed memory
        # has no allocator, so the wait is here, before the memory goes back to its owner.
        if not self.borrowed:
            return
        for stream in filter(None, [self.allocation, *self.recorded.copy().values()]):
            with contextlib.suppress(DeviceError):  # as in a forked child, where nothing runs
                stream.from_any_thread().synchronize()
