"""Reads arrays, buffers and Python's numbers as NumPy arrays, checking that they suit a dtype."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from vmmem.devices import CUDA
from vmmem.dtypes import DataType, numpy_name, numpy_scalar
from vmmem.errors import Error, InvalidTypeError, InvalidValueError
from vmmem.storage import packing, transfers
from vmmem.storage.dlpack import is_ndarray
from vmmem.storage.host_views import numpy_shape, raw_view, typed_view

if TYPE_CHECKING:
    from vmmem.storage.ndarray import NDArray

# The kinds of number. A copy may convert to the same kind or to a later one.
_BOOL, _INTEGER, _FLOAT, _COMPLEX, _NOT_A_NUMBER = range(5)
_KINDS = {"b": _BOOL, "i": _INTEGER, "u": _INTEGER, "f": _FLOAT, "c": _COMPLEX}

_PYTHON_NUMBERS = frozenset([bool, int, float, complex])
_ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__array_struct__")


def _unpacked(array: NDArray) -> np.ndarray[Any, Any]:
    scalar, shape = numpy_scalar(array.dtype), numpy_shape(array)
    result = np.empty(math.prod(shape), np.uint8)
    if array.device.type != CUDA and array.is_contiguous:
        packed = raw_view(transfers.readable_on_host(array)).reshape(-1)
    else:  # the end of the result serves as the staging area
        packed = result[len(result) - array.nbytes :]
        transfers.copy_bytes(transfers.borrow_like(array, packed), array, None)
    packing.unpack(packed, array.dtype.bits, result)
    return result.view(scalar).reshape(shape)


def _view_or_copy(array: NDArray) -> np.ndarray[Any, Any]:
    if array.dtype.bits < 8:
        return _unpacked(array)
    return typed_view(transfers.readable_on_host(array))


def to_numpy(array: NDArray) -> np.ndarray[Any, Any]:
    """A contiguous copy."""
    values = _view_or_copy(array)
    is_copy = array.dtype.bits < 8 or (array.device.type == CUDA and values.flags.c_contiguous)
    return values if is_copy else values.copy()


def to_number(array: NDArray) -> Any:
    """The value of an array with no dimensions, as one of Python's numbers."""
    if numpy_shape(array):
        raise InvalidTypeError(f"cannot convert {array!r} to a number: it is not a single value")
    return _view_or_copy(array).item()


def _replace_ndarrays(data: Any) -> Any:
    """Turn NDArrays into NumPy arrays, inside lists and tuples too.

    NumPy cannot read one that is packed or on a device. In a list it would even misread a bool with
    no dimensions, because every array is true.
    """
    if is_ndarray(data):
        return _view_or_copy(data)
    if isinstance(data, list | tuple) and not _PYTHON_NUMBERS.issuperset(map(type, data)):
        return [_replace_ndarrays(item) for item in data]
    return data


def _kind_of(dtype: np.dtype[Any]) -> int:
    if dtype.kind != "V":
        return _KINDS.get(dtype.kind, _NOT_A_NUMBER)
    name = numpy_name(dtype)  # most of ml_dtypes' types have the kind "V", as raw bytes do
    return _INTEGER if "int" in name else _FLOAT if "float" in name else _NOT_A_NUMBER


def _has_own_dtype(data: Any) -> bool:
    """True for arrays and buffers; false for Python's numbers, and sequences of anything."""
    if any(hasattr(data, protocol) for protocol in _ARRAY_PROTOCOLS):
        return True
    try:
        memoryview(data).release()
    except TypeError:
        return False
    return True


def _each_item_suits(data: Any, kind: int) -> bool:
    """Whether no item is of a later kind. The dtype that NumPy infers for them all may be later.

    It infers float64 for ``[2**63, 1]`` and object for ``[2**64, 1]``, though both hold integers.
    """
    if isinstance(data, int):
        return kind >= (_BOOL if isinstance(data, bool) else _INTEGER)
    values = np.asarray(data)
    if values.ndim and not _has_own_dtype(data):
        return all(_each_item_suits(item, kind) for item in data)
    return _kind_of(values.dtype) <= kind


def _convert_items(data: Any, dtype: DataType) -> np.ndarray[Any, Any]:
    """Convert item by item, and refuse integers that are out of range."""
    scalar = numpy_scalar(dtype)
    if dtype.bits >= 8 or _kind_of(scalar) != _INTEGER:
        return np.asarray(data, scalar)
    # NumPy checks the range for its own types, but ml_dtypes wraps around.
    values = np.asarray(data, np.int64)
    lowest = 0 if dtype.startswith("u") else -(2 ** (dtype.bits - 1))
    for wrong in values[(values < lowest) | (values >= lowest + 2**dtype.bits)][:1]:
        raise OverflowError(f"integer {int(wrong)} out of bounds for {dtype.scalar}")
    return values


@contextlib.contextmanager
def _naming_the_argument(name: str, data: object) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except (TypeError, ValueError, OverflowError, RecursionError) as cause:
        error = InvalidTypeError if isinstance(cause, TypeError) else InvalidValueError
        raise error(f"cannot read {name} {data!r:.100} as an array: {cause}") from cause


def read_data(data: object, dtype: DataType | None) -> np.ndarray[Any, Any]:
    """The values for a new array, which may be of any kind.

    The result may share memory with ``data``, and may still need a cast to ``dtype``.
    """
    with _naming_the_argument("data", data):
        plain = _replace_ndarrays(data)
        if dtype is None:
            return np.asarray(plain)
        if _has_own_dtype(plain):
            values = np.asarray(plain)
            is_numeric = _kind_of(values.dtype) != _NOT_A_NUMBER
            if is_numeric and np.can_cast(values.dtype, numpy_scalar(dtype), "unsafe"):
                return values
        return _convert_items(plain, dtype)


def read_source(src: object, dtype: DataType) -> np.ndarray[Any, Any]:
    """As :func:`read_data`, but for ``copyfrom``, which refuses a later kind than the dtype's."""
    scalar = numpy_scalar(dtype)
    with _naming_the_argument("src", src):
        plain = _replace_ndarrays(src)
        values = np.asarray(plain)
        if values.dtype == scalar:
            return values
        given, wanted = _kind_of(values.dtype), _kind_of(scalar)
        suits = given <= wanted or (not values.size and given != _NOT_A_NUMBER)
        if _has_own_dtype(plain):
            if suits:
                return values
        elif suits or _each_item_suits(plain, wanted):
            return _convert_items(plain, dtype)
    raise InvalidTypeError(
        f"cannot copy src of dtype {numpy_name(values.dtype)} to an array of dtype {dtype}"
    )
