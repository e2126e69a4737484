"""Storages that map a file."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Literal, SupportsIndex

import numpy as np

from vmmem.devices import cpu
from vmmem.native import _ext

if TYPE_CHECKING:
    from vmmem.storage.storage import Storage


def from_file(
    path: str | os.PathLike[str],
    offset: SupportsIndex = 0,
    nbytes: SupportsIndex | None = None,
    *,
    mode: Literal["r", "c", "r+"] = "r",
) -> Storage:
    """Map a file, or a part of one."""
    shape = None if nbytes is None else _ext.as_size(nbytes, "nbytes")
    mapped = np.memmap(path, np.uint8, mode, _ext.as_size(offset, "offset"), shape)
    return _ext.borrow(mapped.ctypes.data, mapped.nbytes, cpu(), mode == "r", mapped, None)
