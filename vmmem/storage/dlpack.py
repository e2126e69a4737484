"""DLPack's Python protocol, as producer and as consumer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeGuard

from vmmem.devices import CPU, CUDA, PINNED, Device, as_device, cpu, is_host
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
    from vmmem.storage.storage import Storage

_VERSION = (1, 3)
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


def order_consumer(storage: Storage, consumer: StreamRef | None) -> None:
    """Make the consumer's stream wait for the work that is queued on the storage."""
    if consumer is None:
        return
    ordering.make_wait(consumer, ordering.all_streams(storage))
    # Record the stream only if vmmem can keep it alive. Its owner may destroy any other stream
    # before the memory is freed.
    if (kept := with_owner(consumer)) is not None:
        ordering.record(storage, kept)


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
    order_consumer(array.storage, consumer)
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


def import_device(pair: tuple[int, int], stream: object) -> Device:
    device = _device_for_managed(pair[1], stream) if pair[0] == _CUDA_MANAGED else Device(*pair)
    try:
        return as_device((device.type, 0) if is_host(device) else device)
    except InvalidValueError as cause:
        raise ExchangeError(f"the DLPack tensor has an unknown device {pair}") from cause


def _share(array: NDArray, consumer: StreamRef | None) -> NDArray:
    storage = array.storage
    order_consumer(storage, consumer)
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
    device = import_device(_ext.capsule_device(capsule), stream)
    consumer = _consumer_stream(stream, device)
    return _ext.import_capsule(capsule, device, consumer and BlockStreams(consumer, borrowed=True))
