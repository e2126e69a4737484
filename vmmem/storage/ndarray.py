"""The array type."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NoReturn, Self, SupportsIndex, final

import numpy as np

from vmmem.devices import DeviceLike, as_device
from vmmem.errors import InvalidTypeError
from vmmem.native import _ext
from vmmem.storage import conversion, copies, cuda_interface, dlpack, host_views, pickling


@final
class NDArray(_ext.NDArrayBase):
    """A typed, shaped view of a :class:`Storage`. It does no arithmetic.

    Hand it to a library that does, with no copy: ``np.asarray(x)``, ``memoryview(x)`` or any
    ``from_dlpack(x)``. ``sys.getsizeof``, and so Dask, counts its bytes.

    Indexing it as in NumPy gives a view, and ``x[index] = values`` copies; see :doc:`/views`. It
    is always true in a condition.
    """

    __slots__ = ()

    empty = staticmethod(_ext.empty)

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        raise InvalidTypeError(
            "an NDArray comes from vmmem.empty, zeros, array or from_dlpack, "
            "or from Storage.alloc_ndarray"
        )

    def __init_subclass__(cls) -> NoReturn:
        raise InvalidTypeError("NDArray cannot be subclassed")

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    def __iter__(self) -> Iterator[NDArray]:
        return map(self.__getitem__, range(len(self)))

    def __reversed__(self) -> Iterator[NDArray]:
        return map(self.__getitem__, reversed(range(len(self))))

    # Python would otherwise compare the value with each view, and always answer False.
    __contains__ = None

    def __setitem__(self, index: _ext.Index, values: object) -> None:
        copies.copy_into(self[index], values, None, broadcast=True)

    def __delitem__(self, index: _ext.Index) -> NoReturn:
        raise InvalidTypeError("cannot delete the elements of an array")

    # Without these, Python would read the array's bytes as the text of a number.
    def __int__(self) -> int:
        return int(conversion.to_number(self))

    def __float__(self) -> float:
        return float(conversion.to_number(self))

    def __complex__(self) -> complex:
        return complex(conversion.to_number(self))

    def copyfrom(self, src: object, *, stream: object = None) -> Self:
        """Overwrite this array with another of the same shape, and return it.

        An NDArray must have the same dtype. Other data is converted, unless that would change its
        kind, as from float to integer. The two may overlap: the result is as if ``src`` had been
        copied first.

        With ``stream``, a copy between CUDA and pinned memory is only queued, and the stream is
        recorded on both arrays. Every other copy has finished when the call returns, and so has
        one of packed values that end within a byte. A copy that the strides would split into many
        driver calls or very short rows, such as a transpose, goes through the host and waits too.
        """
        copies.copy_into(self, src, stream)
        return self

    def copyto(self, target: NDArray | DeviceLike, *, stream: object = None) -> NDArray:
        """Copy to an array, or to a new contiguous one on a device, and return that."""
        if not isinstance(target, NDArray):
            if not isinstance(target, str | tuple):
                raise InvalidTypeError(f"target must be an NDArray or a device, got {target!r}")
            return copies.copy_to_new(self, as_device(target), stream)
        return target.copyfrom(self, stream=stream)

    def numpy(self) -> np.ndarray[Any, Any]:
        """A copy in NumPy, as in TVM. Lanes become a last axis, and packed types are unpacked."""
        return conversion.to_numpy(self)

    @property
    def stream(self) -> object:
        """The storage's :attr:`~Storage.stream`."""
        return self.storage.stream

    def in_same_stream(self, stream: object) -> bool:
        """As :meth:`Storage.in_same_stream`."""
        return self.storage.in_same_stream(stream)

    def record_stream(self, stream: object) -> None:
        """As :meth:`Storage.record_stream`; it covers the whole storage."""
        self.storage.record_stream(stream)

    def erase_stream(self, stream: object) -> None:
        """As :meth:`Storage.erase_stream`."""
        self.storage.erase_stream(stream)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return cuda_interface.describe(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if copy:
            return np.asarray(self.numpy(), dtype)
        return np.asarray(host_views.typed_view(self), dtype, copy=copy)

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        return dlpack.export(self, stream, max_version, dl_device, copy)

    __dlpack_c_exchange_api__ = _ext.exchange_table()

    def __dlpack_device__(self) -> tuple[int, int]:
        device = dlpack.exported_device(self)
        return device.type, device.id

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return pickling.reduce(self, int(protocol))

    def __sizeof__(self) -> int:
        # Dask decides when to spill by this. A broadcast view has more values than memory.
        return super().__sizeof__() + min(self.nbytes, self.storage.nbytes)

    def __repr__(self) -> str:
        # Never the contents: they may be uninitialised, huge, or on a device.
        fields = [f"shape={self.shape}", f"dtype='{self.dtype}'", f"device='{self.device}'"]
        if not self.is_contiguous:
            fields.append(f"strides={self.strides}")
        if self.offset:
            fields.append(f"offset={self.offset}")
        if self.readonly:
            fields.append("readonly=True")
        return f"NDArray({', '.join(fields)}, data_ptr={self.data_ptr:#x})"
