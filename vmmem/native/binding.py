"""The ctypes binding of ``vmmem.h``.

A call through ``lib`` raises if it returns a failing status, or if a Python backend raised during
it; see extension/calls.h. The extension itself makes the calls that create allocators and blocks
for users, so that Ctrl-C cannot lose their results.
"""

import ctypes
import functools
import os
from ctypes import POINTER, c_bool, c_char_p, c_double, c_int, c_size_t, c_uint, c_void_p
from typing import Any

from vmmem.native import _ext

UNLIMITED = 2**64 - 1
NO_DECAY = -1.0
SUMMARY_BYTES = 2 * 1280  # with room for the lines that stacks add
DEFAULT_TYPE = 0
ZERO, TRANSIENT_STREAM = 0x1, 0x200
JOURNAL_STACKS = 0x1


class CDevice(ctypes.Structure):
    _fields_ = (("type", ctypes.c_int32), ("id", ctypes.c_int32))


class CShared(ctypes.Structure):
    _fields_ = (
        ("nbytes", c_size_t),
        ("device_type", ctypes.c_int32),
        ("descriptor", c_int),
        ("device_uuid", ctypes.c_ubyte * 16),
    )


# vmmem_stats is ten counters in a row; vmmem.Stats names them.
CStats = ctypes.c_uint64 * 10

_STATUS = "status"
_OUT_POINTER = POINTER(c_void_p)

# For each function, named without its prefix: the result's type, then the arguments' types.
_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "version": (c_char_p,),
    "last_error": (c_char_p,),
    "debug_enabled": (c_bool,),
    "parse_size": (_STATUS, c_char_p, POINTER(c_size_t)),
    "manager_set_default": (_STATUS, c_void_p),
    "manager_is_default": (c_bool, c_void_p),
    "manager_clear": (c_size_t,),
    "allocator_keep_handle": (None, c_void_p),
    "allocator_get_type": (c_int, c_void_p),
    "alloc": (_STATUS, c_void_p, c_size_t, c_size_t, c_uint, c_void_p, _OUT_POINTER),
    "free": (_STATUS, c_void_p, c_void_p),
    "realloc": (_STATUS, c_void_p, c_void_p, c_size_t, _OUT_POINTER),
    "allocator_base_ptr": (c_void_p, c_void_p, c_void_p),
    "allocator_owns": (c_bool, c_void_p, c_void_p),
    "allocator_stats": (None, c_void_p, POINTER(CStats)),
    "allocator_refusals": (ctypes.c_uint64, c_void_p),
    "allocator_reset_peaks": (None, c_void_p),
    "allocator_get_limit": (c_size_t, c_void_p),
    "allocator_set_limit": (_STATUS, c_void_p, c_size_t),
    "allocator_has_auto_limit": (c_bool, c_void_p),
    "allocator_set_auto_limit": (_STATUS, c_void_p),
    "allocator_get_decay": (c_double, c_void_p),
    "allocator_set_decay": (_STATUS, c_void_p, c_double),
    "allocator_get_cache_limit": (c_size_t, c_void_p),
    "allocator_resize_cache": (c_size_t, c_void_p, c_size_t),
    "allocator_release": (_STATUS, c_void_p, c_void_p, POINTER(c_size_t)),
    "allocator_compact": (c_size_t, c_void_p),
    "allocator_sleep": (_STATUS, c_void_p, c_bool),
    "allocator_wake": (_STATUS, c_void_p),
    "check_awake": (_STATUS, CDevice, c_void_p),
    "allocator_check": (_STATUS, c_void_p),
    "allocator_summary": (None, c_void_p, c_char_p, c_size_t),
    "journal_start": (_STATUS, c_void_p, c_char_p, c_size_t, c_uint, _OUT_POINTER),
    "journal_open": (c_int, c_void_p, POINTER(c_int)),
    "journal_end": (None, c_void_p),
    "stacks_available": (c_bool,),
    "stacks_hide": (_STATUS, c_char_p),
    "stacks_end": (None,),
    "set_label": (_STATUS, c_char_p),
    "record_peer_stream": (_STATUS, c_void_p, c_void_p, c_int, c_void_p),
    "get_stream": (_STATUS, c_void_p, c_void_p, _OUT_POINTER),
    "erase_stream": (_STATUS, c_void_p, c_void_p, c_void_p),
    "in_same_stream": (_STATUS, c_void_p, c_void_p, c_void_p, POINTER(c_bool)),
    "shared_create": (_STATUS, CDevice, c_size_t, POINTER(CShared), _OUT_POINTER),
    "shared_open": (_STATUS, POINTER(CShared), _OUT_POINTER),
    "block_data": (c_void_p, c_void_p),
    "block_device": (CDevice, c_void_p),
    "block_unref": (None, c_void_p),
    "cuda_device_count": (_STATUS, POINTER(c_int)),
    "cuda_memory_info": (_STATUS, c_int, POINTER(c_size_t), POINTER(c_size_t)),
    "cuda_enable_peer_access": (_STATUS, c_int, c_int),
    "cuda_stream_create": (_STATUS, c_int, _OUT_POINTER),
    "cuda_stream_destroy": (None, c_int, c_void_p),
    "cuda_stream_device": (_STATUS, c_void_p, POINTER(c_int)),
    "cuda_stream_synchronize": (_STATUS, c_int, c_void_p),
    "cuda_stream_is_capturing": (_STATUS, c_int, c_void_p, POINTER(c_bool)),
    "cuda_stream_wait": (_STATUS, c_int, c_void_p, c_int, c_void_p),
    "cuda_copy": (_STATUS, CDevice, c_void_p, CDevice, c_void_p, c_size_t, c_int, c_void_p),
    "cuda_copy_rows": (
        _STATUS,
        *(CDevice, c_void_p, c_size_t) * 2,
        *(c_size_t, c_size_t, c_int, c_void_p),
    ),
}


def _load(path: str) -> ctypes.CDLL:
    library = ctypes.CDLL(path)
    for name, (result, *arguments) in _PROTOTYPES.items():
        function = getattr(library, f"vmmem_{name}")
        function.argtypes = arguments
        function.restype = c_int if result is _STATUS else result
        checked = functools.partial(_ext.call_library, function, result is _STATUS)
        setattr(library, f"vmmem_{name}", checked)
    return library


_LIBRARY_PATH = os.path.abspath(_ext.loaded_library())
lib = _load(_ext.loaded_library())


def call_for_pointer(function: Any, *arguments: object) -> int:
    """Call a function whose last parameter receives a pointer, and return that."""
    result = c_void_p()
    function(*arguments, ctypes.byref(result))
    return result.value or 0


def library_path() -> str:
    """The path of the loaded ``libvmmem``. Its folder serves as a ``CMAKE_PREFIX_PATH``."""
    return _LIBRARY_PATH


def private_library(name: str) -> str:
    """The path of a library that is installed beside the extension."""
    return os.path.join(os.path.dirname(_ext.__file__), f"libvmmem_{name}.so")


def preload_path() -> str:
    """The path of ``libvmmem_malloc.so``, for ``LD_PRELOAD``: see :doc:`preload`."""
    return private_library("malloc")


def include_dir() -> str:
    """The folder that holds ``vmmem.h``."""
    return os.path.join(os.path.dirname(os.path.abspath(__file__)), "include")
