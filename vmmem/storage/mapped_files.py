"""Storages that map a file."""

from __future__ import annotations

import ctypes
import errno
import functools
import io
import itertools
import mmap
import os
import stat
from ctypes import c_int, c_int64, c_size_t, c_ssize_t, c_void_p
from typing import TYPE_CHECKING, Literal, SupportsIndex, TypeAlias

from vmmem.devices import cpu
from vmmem.errors import InvalidTypeError, InvalidValueError, OutOfMemoryError
from vmmem.native import _ext

if TYPE_CHECKING:
    from vmmem.storage.storage import Storage

FilePath: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Mode: TypeAlias = Literal["r", "c", "r+"]

# Before Python 3.13, each object of the mmap module keeps a descriptor open, so libc is used.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = c_void_p, c_size_t, c_int, c_int, c_int, c_int64
_libc.mmap.restype = c_ssize_t
_libc.munmap.argtypes = c_void_p, c_size_t
_MAP_FAILED = -1

# Without this flag, Linux refuses a private mapping of a file that is larger than its memory.
_MAP_NORESERVE: int = getattr(mmap, "MAP_NORESERVE", 0x4000)
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_COPY_ON_WRITE = _READ_WRITE, mmap.MAP_PRIVATE | _MAP_NORESERVE

# For each mode, the protection and flags to try, in order. PyTorch writes to arrays that are marked
# read-only, so "r" is copy-on-write too, to keep that from ending the process. Strict overcommit
# and `ulimit -d` count such a mapping as memory, and may leave room only for a read-only one.
_WAYS_TO_MAP = {
    "r": [_COPY_ON_WRITE, (mmap.PROT_READ, mmap.MAP_PRIVATE)],
    "c": [_COPY_ON_WRITE],
    "r+": [(_READ_WRITE, mmap.MAP_SHARED)],
}

_OTHER_KINDS = {stat.S_IFDIR: "a folder", stat.S_IFIFO: "a pipe", stat.S_IFSOCK: "a socket"}


def as_path(path: FilePath) -> str:
    try:
        encoded = os.fsencode(path)
    except TypeError:
        raise InvalidTypeError(f"path must be a string or a path, got {path!r:.200}") from None
    except UnicodeError:
        encoded = None
    if encoded is None or b"\0" in encoded:
        raise InvalidValueError(f"path {path!r:.200} has a character that no file's name can have")
    return os.fsdecode(encoded)


def open_regular_file(path: str, *, writable: bool = False) -> io.FileIO:
    """The kind is checked first, because opening a pipe or a device can wait for ever."""
    kind = stat.S_IFMT(os.stat(path).st_mode)
    if kind != stat.S_IFREG:
        raise InvalidValueError(
            f"{path!r} is {_OTHER_KINDS.get(kind, 'a device')}, not a regular file"
        )
    return io.FileIO(path, "r+" if writable else "r")


def _call_mmap(
    file: io.FileIO, start: int, length: int, protection: int, flags: int
) -> tuple[int, object]:
    """Return the address or _MAP_FAILED, and an object whose death ends the mapping.

    Ctrl-C strikes only in Python code. So that it cannot leak the mapping, the owner is made first,
    and built-in iterators both store the address and unmap it, with no Python code in between.
    """
    addresses: list[int] = []
    unmap = functools.partial(next, map(_libc.munmap, addresses, [length]))
    owner = _ext.borrow(0, 0, cpu(), True, None, unmap)
    arguments = None, length, protection, flags, file.fileno(), start
    addresses.extend(itertools.starmap(_libc.mmap, [arguments]))
    return addresses.pop() if addresses[0] == _MAP_FAILED else addresses[0], owner


def map_range(file: io.FileIO, offset: int, nbytes: int, mode: Mode) -> Storage:
    """Map bytes that the file is known to have. The mapping outlives the open file."""
    readonly = mode == "r"
    if not nbytes:  # which mmap refuses
        return _ext.borrow(0, 0, cpu(), readonly, None, None)
    lead = offset % mmap.PAGESIZE
    for protection, flags in _WAYS_TO_MAP[mode]:
        address, owner = _call_mmap(file, offset - lead, lead + nbytes, protection, flags)
        if address != _MAP_FAILED:
            return _ext.borrow(address + lead, nbytes, cpu(), readonly, owner, None)
        if (code := ctypes.get_errno()) != errno.ENOMEM:
            raise OSError(code, f"cannot map the file: {os.strerror(code)}", file.name)
    raise OutOfMemoryError(
        f"cannot map {nbytes:,} bytes of {file.name!r}: the process is at a limit on its "
        "addresses, its data or its number of mappings"
    )


def from_file(
    path: FilePath,
    offset: SupportsIndex = 0,
    nbytes: SupportsIndex | None = None,
    *,
    mode: Mode = "r",
) -> Storage:
    """Map ``nbytes`` of a file from any ``offset``, or else all the rest of it.

    As in ``numpy.memmap``, mode ``"r"`` is read-only, ``"c"`` keeps writes in this process, and
    ``"r+"`` writes to the file. The file's size is never changed, and no descriptor stays open.
    The file must not shrink while it is mapped: see :doc:`weights`.
    """
    name, start = as_path(path), _ext.as_size(offset, "offset")
    wanted = None if nbytes is None else _ext.as_size(nbytes, "nbytes")
    if not isinstance(mode, str) or mode not in _WAYS_TO_MAP:
        error = InvalidValueError if isinstance(mode, str) else InvalidTypeError
        raise error(f"mode must be 'r', 'c' or 'r+', got {mode!r}")
    with open_regular_file(name, writable=mode == "r+") as file:
        size = os.fstat(file.fileno()).st_size
        if start + (wanted or 0) > size:
            part = f"{wanted:,} bytes " if wanted else ""
            raise InvalidValueError(
                f"cannot map {part}from offset {start:,} of {name!r}, which has {size:,} bytes"
            )
        return map_range(file, start, size - start if wanted is None else wanted, mode)
