"""Has the CUDA driver copy between two arrays that share no byte, in order with their streams."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

from vmmem.devices import CPU, CUDA
from vmmem.errors import DeviceError
from vmmem.native.binding import CDevice, lib
from vmmem.storage import ordering, row_plans
from vmmem.storage.host_views import element_bytes
from vmmem.streams import StreamRef

if TYPE_CHECKING:
    from vmmem.storage.ndarray import NDArray


def plan(target: NDArray, src: NDArray) -> row_plans.Plan:
    """For arrays that have elements, and whose elements are whole bytes."""
    found = row_plans.plan(target.shape, target.strides, src.strides, element_bytes(target))
    devices = target.device, src.device
    between_devices = devices[0] != devices[1] and devices[0].type == devices[1].type == CUDA
    return found.row_by_row() if between_devices else found  # as the library would copy them


def _queue(target: NDArray, src: NDArray, stream: StreamRef) -> None:
    target_device, src_device = CDevice(*target.device), CDevice(*src.device)
    if target.is_contiguous and src.is_contiguous:
        lib.vmmem_cuda_copy(
            *(target_device, target.data_ptr),
            *(src_device, src.data_ptr),
            *(src.nbytes, stream.device_id, stream.handle),
        )
        return
    found = plan(target, src)
    for target_offset, src_offset in found.offsets():
        lib.vmmem_cuda_copy_rows(
            *(target_device, target.data_ptr + target_offset, found.rows.target),
            *(src_device, src.data_ptr + src_offset, found.rows.src),
            *(found.width, found.rows.extent, stream.device_id, stream.handle),
        )


def copy(target: NDArray, src: NDArray, stream: StreamRef, blocking: bool) -> None:
    # A blocking copy comes after the work of every stream that uses either array. A queued copy
    # waits only for the two allocation streams, so that it can run beside other work.
    streams_of = ordering.all_streams if blocking else ordering.allocation_streams
    pageable = CPU in (target.device.type, src.device.type)
    if pageable and stream.is_capturing():  # before the graph gets an address that will not last
        raise DeviceError(
            "cannot copy to or from pageable memory during a stream capture; use pinned memory"
        )
    # Pageable memory has no streams, so nothing would delay its reuse until a queued copy ends.
    waits = blocking or pageable
    for array in (target, src):
        ordering.make_wait(stream, streams_of(array.storage))
        if not waits:
            ordering.record(array.storage, stream)
    try:
        _queue(target, src, stream)
    except BaseException:  # earlier calls may have been queued
        if waits:
            with contextlib.suppress(DeviceError):
                _wait(target, src, stream)
        raise
    if waits:
        _wait(target, src, stream)


def _wait(target: NDArray, src: NDArray, stream: StreamRef) -> None:
    try:
        stream.synchronize()
    except DeviceError:  # the copy may still be running
        for array in (target, src):
            if array.device.type != CPU:
                ordering.record(array.storage, stream)
        raise
