"""The Python side of DLPack's C exchange table; see native/extension/dlpack_table.c.

A consumer of the table names no stream. It asks the producer for the *work stream*, and runs its
kernels there. That answer then holds for all the arguments of a call, whichever library they are
from. vmmem has no current stream of its own, so it names the one that the call would have used
anyway, and makes that stream wait for each array's other streams.
"""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Any

from vmmem.devices import CUDA, PINNED, Device
from vmmem.dtypes import from_code
from vmmem.native import _ext
from vmmem.storage import dlpack, ordering
from vmmem.streams import LEGACY, PER_THREAD, BlockStreams, StreamRef

if TYPE_CHECKING:
    from vmmem.storage.ndarray import NDArray
    from vmmem.storage.storage import Storage


def _torch_handle(device_id: int) -> int:
    """PyTorch's current stream, or 0 if that is the default one or PyTorch does not use CUDA."""
    cuda = sys.modules.get("torch.cuda")
    if cuda is None or not getattr(cuda, "_initialized", False):
        return 0
    handle: int = sys.modules["torch._C"]._cuda_getCurrentRawStream(device_id)
    return handle


@functools.cache
def _ffi_device(ffi: Any, device_type: int, device_id: int) -> object:
    return ffi.Device(device_type, device_id)


def work_stream(device_type: int, device_id: int) -> int:
    """PyTorch's current stream, or else tvm-ffi's, or else 0 for the legacy default stream."""
    if device_type == CUDA and (handle := _torch_handle(device_id)):
        return handle
    ffi = sys.modules.get("tvm_ffi")
    return ffi.get_raw_stream(_ffi_device(ffi, device_type, device_id)) if ffi else 0


def _is_kept_by_torch(stream: StreamRef) -> bool:
    """PyTorch never destroys a stream of its own. For any other, its id is the handle itself."""
    if _torch_handle(stream.device_id) != stream.handle:
        return False
    current = sys.modules["torch.cuda"].current_stream(stream.device_id)
    return bool(current.stream_id != stream.handle)


def order_work_stream(storage: Storage, device_type: int, device_id: int, handle: int) -> None:
    if device_type == PINNED:  # the consumer is told that it is CPU memory
        ordering.wait_on_host(storage)
        return
    key = device_id, handle or LEGACY
    if handle != PER_THREAD and {used[:2] for used in ordering.all_streams(storage)} == {key}:
        return
    consumer = StreamRef(*key)
    dlpack.order_consumer(storage, consumer)
    if _is_kept_by_torch(consumer):
        ordering.record(storage, consumer)


class _ResultStreams(BlockStreams):
    """A result's owner allocated it on the work stream, and can take it back while work is queued
    there. Waiting for that stream would make each call block as its result is dropped."""

    __slots__ = ()

    def __call__(self) -> None:
        self.allocation = None
        super().__call__()


def place_result(device_type: int, device_id: int) -> tuple[Device, BlockStreams | None]:
    device = dlpack.import_device((device_type, device_id), None)
    if device.type != CUDA:
        return device, None
    stream = StreamRef(device.id, work_stream(*device) or LEGACY)
    return device, _ResultStreams(stream, borrowed=True)


def allocate_result(
    shape: tuple[int, ...], code: tuple[int, int, int], place: tuple[int, int]
) -> NDArray:
    device = dlpack.import_device(place, None)
    handle = work_stream(*device) if device.type == CUDA else 0
    return _ext.empty(shape, from_code(*code), device, stream=handle or None)
