"""NumPy views of arrays in host memory, whatever their dtype."""

from __future__ import annotations

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from vmmem.dtypes import SCALARS, numpy_scalar
from vmmem.errors import ExchangeError
from vmmem.native import _ext

if TYPE_CHECKING:
    from vmmem.storage.ndarray import NDArray

_MAX_DIMS = 64


def address_of(values: np.ndarray[Any, Any]) -> int:
    """``values.ctypes.data`` imports a module, which fails once the interpreter is exiting."""
    return int(values.__array_interface__["data"][0])


def element_bytes(array: NDArray) -> int:
    """For an array that has elements, and whose elements are whole bytes."""
    return array.nbytes // array.size


def addresses_of(array: NDArray) -> np.ndarray[Any, Any]:
    """A NumPy array at the same addresses, to ask NumPy about overlap. It must never be read,
    because the memory may be a device's."""
    size = element_bytes(array)
    interface = {
        "version": 3,
        "data": (array.data_ptr, True),
        "typestr": f"|V{size}",
        "shape": array.shape,
        "strides": tuple(stride * size for stride in array.strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _view_as(array: NDArray, dtype: str) -> np.ndarray[Any, Any]:
    same = _ext.strided_view(array.storage, array.offset, array.shape, array.strides, dtype)
    return np.asarray(memoryview(same))


def raw_view(array: NDArray) -> np.ndarray[Any, Any]:
    """View the array's bits through a dtype that NumPy has, even without ml_dtypes.

    The view's shape may differ from the array's, but depends only on its shape and dtype.
    """
    dtype = array.dtype
    if SCALARS[dtype.scalar].format:
        return np.asarray(memoryview(array))
    if dtype.bits >= 8:
        return _view_as(array, f"uint{dtype.bits}x{dtype.lanes}")
    whole_bytes, leftover_bits = divmod(dtype.bits * dtype.lanes, 8)
    if not leftover_bits:
        return _view_as(array, f"uint8x{whole_bytes}")
    return np.asarray(memoryview(array.view(array.nbytes, "uint8")))


def typed_view(array: NDArray) -> np.ndarray[Any, Any]:
    """View the array's values. Lanes become a last axis."""
    if array.dtype.bits < 8:
        raise ExchangeError(
            f"NumPy cannot view {array!r}, because {array.dtype} is packed; "
            "numpy() makes an unpacked copy"
        )
    return raw_view(array).view(numpy_scalar(array.dtype))


def numpy_shape(array: NDArray) -> tuple[int, ...]:
    lanes = array.dtype.lanes
    if lanes > 1 and array.ndim == _MAX_DIMS:
        raise ExchangeError(f"NumPy cannot hold {array!r}: its lanes are one dimension too many")
    return array.shape if lanes == 1 else (*array.shape, lanes)
