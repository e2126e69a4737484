"""Pickling of arrays and storages.

Stored pickles refer to this module's ``restore`` functions, so those must keep their names and
arguments. Format 1 is ``restore(1, shape, dtype, device, payload)``. The dtype and the device are
strings, and the payload is the elements' bytes in row-major, little-endian order.
"""

from __future__ import annotations

import pickle
from typing import TYPE_CHECKING, Any

import numpy as np

from vmmem.devices import as_device, cpu
from vmmem.errors import InvalidValueError
from vmmem.native import _ext
from vmmem.storage import transfers
from vmmem.storage.host_views import address_of

if TYPE_CHECKING:
    from vmmem.storage.ndarray import NDArray
    from vmmem.storage.storage import Storage

_FORMAT = 1
_ALIGNMENT = 64


def reduce(array: NDArray, protocol: int) -> tuple[Any, ...]:
    plain = array if array.is_contiguous and array.device == cpu() else array.copyto(cpu())
    transfers.prepare_host_access([plain], None)
    raw = plain.view(plain.nbytes, "uint8")
    payload = pickle.PickleBuffer(raw) if protocol >= 5 else bytes(memoryview(raw))
    return restore, (_FORMAT, array.shape, str(array.dtype), str(array.device), payload)


def restore(version: int, *fields: Any) -> NDArray:
    if version != _FORMAT:
        raise InvalidValueError(
            f"the pickled array has format {version!r}; upgrade vmmem to load it"
        )
    shape, dtype, device, payload = fields
    raw = np.frombuffer(payload, np.uint8)

    # Like NumPy, share a buffer that was passed out of band, but only if it is writable and
    # aligned as a new array would be.
    in_band = isinstance(payload, bytes | bytearray)
    aligned = address_of(raw) % _ALIGNMENT == 0
    usable = raw.flags.writeable and aligned and as_device(device) == cpu()
    if usable and not in_band:
        storage = transfers.borrow(raw)
    else:
        storage = _ext.empty(raw.nbytes, "uint8", device).copyfrom(raw).storage
    array = storage.alloc_ndarray(0, shape, dtype)
    if array.nbytes != raw.nbytes:
        raise InvalidValueError(f"the pickled array has {raw.nbytes} bytes, not {array.nbytes}")
    return array


def restore_storage(contents: NDArray) -> Storage:
    # Under copy.copy, `contents` is a view of the original storage, so it has to be copied.
    return contents.copyto(contents.device).storage
