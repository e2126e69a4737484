"""Version 3 of ``__cuda_array_interface__``."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from vmmem.devices import CUDA
from vmmem.dtypes import SCALARS, numpy_scalar
from vmmem.storage import ordering
from vmmem.storage.host_views import numpy_shape

if TYPE_CHECKING:
    from vmmem.storage.ndarray import NDArray


def describe(array: NDArray) -> dict[str, Any]:
    # Consumers probe with hasattr, so a refusal must be an AttributeError.
    if array.device.type != CUDA:
        raise AttributeError(f"{array!r} has no __cuda_array_interface__: it is not on a device")
    if not SCALARS[array.dtype.scalar].format:
        raise AttributeError(f"__cuda_array_interface__ cannot express {array.dtype}; use DLPack")

    scalar, lanes = numpy_scalar(array.dtype), array.dtype.lanes
    strides = [stride * lanes * scalar.itemsize for stride in array.strides]
    if lanes > 1:
        strides.append(scalar.itemsize)
    # The interface can name only one stream, so the allocation stream waits for the others.
    stream, *others = ordering.all_streams(array.storage)
    stream = stream.from_any_thread()
    ordering.make_wait(stream, others)
    return {
        "version": 3,
        "shape": numpy_shape(array),
        "typestr": scalar.str,
        "data": (array.data_ptr if array.nbytes else 0, array.readonly),
        "strides": None if array.is_contiguous else tuple(strides),
        "stream": stream.handle,
    }
