"""A runtime memory manager for tensors."""

from vmmem import integrations as integrations
from vmmem import lifetimes as lifetimes
from vmmem import planning as planning
from vmmem import tracing as tracing
from vmmem.allocators import Allocator, AllocatorType, NaiveAllocator, PooledAllocator, Stats
from vmmem.backends import Backend, register_backend
from vmmem.buffers import Buffer
from vmmem.devices import (
    Device,
    MemoryInfo,
    cpu,
    cuda,
    cuda_device_count,
    cuda_enable_peer_access,
    cuda_memory_info,
    pinned,
)
from vmmem.dtypes import DataType
from vmmem.errors import (
    CorruptionError,
    DeviceError,
    Error,
    ExchangeError,
    HookError,
    InvalidIndexError,
    InvalidTypeError,
    InvalidValueError,
    NotFoundError,
    OutOfMemoryError,
)
from vmmem.graphs import GraphMemory
from vmmem.manager import MemoryManager, use_allocator
from vmmem.native._ext import empty, zeros
from vmmem.native.binding import include_dir, library_path, preload_path
from vmmem.native.binding import lib as _lib
from vmmem.out_of_memory import is_out_of_memory
from vmmem.storage.copies import array
from vmmem.storage.dlpack import from_dlpack
from vmmem.storage.ndarray import NDArray
from vmmem.storage.storage import Storage
from vmmem.storage.wiring import connect as _connect
from vmmem.streams import Stream
from vmmem.weights import load_safetensors

__version__: str = _lib.vmmem_version().decode()

__all__ = [
    "Allocator",
    "AllocatorType",
    "Backend",
    "Buffer",
    "CorruptionError",
    "DataType",
    "Device",
    "DeviceError",
    "Error",
    "ExchangeError",
    "GraphMemory",
    "HookError",
    "InvalidIndexError",
    "InvalidTypeError",
    "InvalidValueError",
    "MemoryInfo",
    "MemoryManager",
    "NDArray",
    "NaiveAllocator",
    "NotFoundError",
    "OutOfMemoryError",
    "PooledAllocator",
    "Stats",
    "Storage",
    "Stream",
    "array",
    "cpu",
    "cuda",
    "cuda_device_count",
    "cuda_enable_peer_access",
    "cuda_memory_info",
    "empty",
    "from_dlpack",
    "include_dir",
    "is_out_of_memory",
    "library_path",
    "load_safetensors",
    "pinned",
    "preload_path",
    "register_backend",
    "use_allocator",
    "zeros",
]

_connect()
