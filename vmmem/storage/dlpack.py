"""DLPack's Python protocol, as producer and as consumer."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, TypeGuard

from vmmem.devices import CPU, CUDA, PINNED, Device, as_device, cpu, is_host
from vmmem.dtypes import DataType, from_code
from vmmem.errors import ExchangeError, InvalidTypeError, InvalidValueError
from vmmem.native import _ext
from vmmem.storage import ordering
from vmmem.streams import (
    BlockStreams,
    StreamRef,
    device_id_of,
    refuse_stream,
    resolve_stream,
    with_owner,
)

if TYPE_CHECKING:
    from vmmem.storage.ndarray import NDArray

_VERSION = (1, 3)
_SIZE_END = 2**63
_CUDA_MANAGED = 13

# PyTorch's methods that test for a lazy operation, and that apply it.
_LAZY_OPERATIONS = {"is_neg": "resolve_neg", "is_conj": "resolve_conj"}


def is_ndarray(value: object) -> TypeGuard[NDArray]:
    return isinstance(value, _ext.NDArrayBase)


def _accepts_versioned(max_version: Any) -> bool:
    try:
        return max_version is not None and bool(max_version[0] >= 1)
    except (TypeError, LookupError):
        raise InvalidTypeError(f"max_version must be (major, minor), got {max_version!r}") from None


def exported_device(array: NDArray) -> Device:
    """The device that a consumer is told of, unless it asks for another. Few accept pinned."""
    return cpu() if array.device.type == PINNED else array.device


def _destination(array: NDArray, dl_device: object) -> Device:
    source = array.device
    if dl_device is None:
        return exported_device(array)
    if dl_device == source or (dl_device == cpu() and source.type in (CUDA, PINNED)):
        return as_device(dl_device)
    raise ExchangeError(f"cannot export {array!r} to dl_device {dl_device!r}")


def _consumer_stream(stream: object, device: Device) -> StreamRef | None:
    """The stream that a DLPack ``stream`` argument names, or None if it asks for no ordering."""
    if device.type != CUDA:
        refuse_stream(stream, device)
        return None
    if isinstance(stream, int) and stream == 0:
        raise InvalidValueError("stream is 0, which DLPack forbids; 1 is the legacy default stream")
    return None if isinstance(stream, int) and stream == -1 else resolve_stream(stream, device)


def _order_consumer(array: NDArray, consumer: StreamRef | None) -> None:
    """Make the consumer's stream wait for the work that is queued on the array."""
    if consumer is None:
        return
    ordering.make_wait(consumer, ordering.all_streams(array.storage))
    # Record the stream only if vmmem can keep it alive. Its owner may destroy any other stream
    # before the memory is freed.
    if (kept := with_owner(consumer)) is not None:
        ordering.record(array.storage, kept)


def export(
    array: NDArray, stream: object, max_version: object, dl_device: object, copy: bool | None
) -> object:
    versioned = _accepts_versioned(max_version)
    device = _destination(array, dl_device)
    consumer = _consumer_stream(stream, device)

    must_copy = None
    if array.device.type == CUDA and device.type == CPU:
        must_copy = "it is not in host memory"
    elif any(stride < 0 for stride in array.strides):
        must_copy = "it has a negative stride"  # on which PyTorch aborts the process
    if must_copy and copy is not None and not copy:
        raise ExchangeError(f"cannot export {array!r} without a copy: {must_copy}")
    copied = bool(copy or must_copy)
    if array.readonly and not versioned and not copied:
        raise ExchangeError(
            f"cannot export {array!r} in a legacy capsule, which cannot mark it read-only"
        )
    if copied:
        array = array.copyto(device)
    if array.device.type == PINNED:
        ordering.wait_on_host(array.storage)
    _order_consumer(array, consumer)
    return _ext.export_capsule(array, device, versioned, copied)


def lazy_operations(tensor: object) -> list[str]:
    """The methods to call on a PyTorch tensor before its memory holds its values.

    ``z.conj()`` and ``z.conj().imag`` share the memory of ``z``, and only set a flag that changes
    the sign. DLPack has no such flag, and PyTorch exports a negated tensor without it.
    """
    return [
        resolve
        for test, resolve in _LAZY_OPERATIONS.items()
        if hasattr(tensor, resolve) and getattr(tensor, test)()
    ]


def declared_device(producer: Any) -> Device:
    declares = hasattr(producer, "__dlpack_device__")
    return Device(*producer.__dlpack_device__()) if declares else cpu()


def _device_for_managed(device_id: int, stream: object) -> Device:
    """Any device can use managed memory, so it counts as that of the stream that is to use it."""
    unordered = isinstance(stream, int) and stream == -1
    owner = None if unordered else device_id_of(stream)
    return Device(CUDA, device_id if owner is None else owner)


def _request_capsule(producer: Any, stream: object) -> object:
    for resolve in lazy_operations(producer):
        raise ExchangeError(
            "cannot share a tensor that is lazily negated or conjugated, because its memory holds "
            f"other values; call its {resolve}() first, or copy it with vmmem.array"
        )
    device = declared_device(producer)
    if is_managed := device.type == _CUDA_MANAGED:
        device = _device_for_managed(device.id, stream)
    consumer = _consumer_stream(stream, device)
    # Naming no stream means the legacy one too. NumPy can hold managed memory, and refuses any.
    names_stream = device.type == CUDA and not (is_managed and stream is None)
    arguments = {"stream": consumer.handle if consumer else stream} if names_stream else {}
    try:
        return producer.__dlpack__(max_version=_VERSION, **arguments)
    except TypeError:
        return producer.__dlpack__(**arguments)


def _normal_strides(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    """Use row-major strides where the producer gave none, or where they do not matter.

    A producer may leave any number as the stride of an empty tensor, or of a dimension of one.
    """
    empty = 0 in shape
    return tuple(
        strides[dim]
        if strides and extent > 1 and not empty
        else math.prod(max(inner, 1) for inner in shape[dim + 1 :])
        for dim, extent in enumerate(shape)
    )


def _byte_bounds(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: DataType
) -> tuple[int, int]:
    """The range of bytes that the elements span, as offsets from the first element."""
    bits = dtype.bits * dtype.lanes
    unpacked_bytes = math.prod(filter(None, shape)) * dtype.lanes * max(dtype.bits // 8, 1)
    if min(shape, default=0) < 0 or unpacked_bytes >= _SIZE_END:
        raise ExchangeError(f"the DLPack tensor's shape {shape} is negative or too large")
    if bits % 8 and strides != _normal_strides(shape, ()):
        raise ExchangeError(f"a DLPack tensor of packed {dtype} cannot have strides {strides}")
    if 0 in shape:
        return 0, 0
    spans = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    lowest = sum(span for span in spans if span < 0)
    highest = sum(span for span in spans if span > 0)
    return lowest * bits // 8, ((highest + 1) * bits + 7) // 8


def _import_device(pair: tuple[int, int], stream: object) -> Device:
    device = _device_for_managed(pair[1], stream) if pair[0] == _CUDA_MANAGED else Device(*pair)
    try:
        return as_device((device.type, 0) if is_host(device) else device)
    except InvalidValueError as cause:
        raise ExchangeError(f"the DLPack tensor has an unknown device {pair}") from cause


def _share(array: NDArray, consumer: StreamRef | None) -> NDArray:
    _order_consumer(array, consumer)
    storage = array.storage
    if consumer is not None and with_owner(consumer) is None:
        # A bare handle need only outlive the new array, so that alone may remember it.
        # Its owner is a view, which keeps the storage from shrinking or being detached.
        whole = storage.alloc_ndarray(0, storage.nbytes, "uint8")
        storage = _ext.borrow(
            whole.data_ptr, whole.nbytes, whole.device, whole.readonly, whole, None
        )
        storage._keep_streams(BlockStreams(consumer, borrowed=True))
    return _ext.strided_view(storage, array.offset, array.shape, array.strides, array.dtype)


def from_dlpack(obj: object, *, stream: object = None) -> NDArray:
    """Share the memory of an object that has ``__dlpack__``, or of a DLPack capsule.

    Strides and the read-only flag are kept. A capsule that is refused is left unconsumed.

    CUDA memory, managed or not, is made ready for work on ``stream``, by default the legacy one.
    Its owner gets it back only when that work has finished, so dropping the array may wait.
    ``stream=-1`` leaves both to you.
    """
    if is_ndarray(obj):
        return _share(obj, _consumer_stream(stream, obj.device))
    capsule = _request_capsule(obj, stream) if hasattr(obj, "__dlpack__") else obj
    data, byte_offset, place, code, shape, strides, padded = _ext.inspect_capsule(capsule)

    device, dtype = _import_device(place, stream), from_code(*code)
    if padded and dtype.bits < 8:
        raise ExchangeError(f"the DLPack tensor pads each {dtype} to a byte; only packed is known")
    strides = _normal_strides(shape, strides)
    low, high = _byte_bounds(shape, strides, dtype)
    first = data + byte_offset
    if high > low and not (data and first + low > 0 and first + high < _SIZE_END):
        raise ExchangeError(
            f"the DLPack tensor at {first:#x}, with shape {shape} and strides {strides}, "
            "does not lie in the address space"
        )
    allocation_stream = _consumer_stream(stream, device)
    storage = _ext.consume_capsule(capsule, first + low, high - low, device)
    if allocation_stream is not None:
        storage._keep_streams(BlockStreams(allocation_stream, borrowed=True))
    return _ext.strided_view(storage, -low, shape, strides, dtype)
