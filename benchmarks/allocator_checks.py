"""Checks, from inside a measured process, that the intended allocator serves it.

A preload that fails only prints a warning, and the figures would then be glibc's under another
name. Nothing here imports vmmem, since that would change the process.
"""

import ctypes
import sys
from pathlib import Path

GLIBC = "libc.so.6"


def require_malloc_from(library: str) -> None:
    serving, wanted = (
        ctypes.cast(ctypes.CDLL(name).malloc, ctypes.c_void_p).value for name in (None, library)
    )
    if serving != wanted:
        raise RuntimeError(f"{library} was asked for, but is not what serves malloc")


def _pool_serves_a_large_malloc() -> bool:
    process = ctypes.CDLL(None)
    if not hasattr(process, "vmmem_exempt_size"):
        return False
    process.malloc.restype = ctypes.c_void_p
    process.vmmem_exempt_size.restype = ctypes.c_size_t
    block = ctypes.c_void_p(process.malloc(ctypes.c_size_t(2**20)))
    size = process.vmmem_exempt_size(block)
    process.free(block)
    return bool(size)


def require_whole_process(malloc: str, hooked: bool) -> None:
    """For a process that has imported NumPy. It allocates, so call it after taking the figures."""
    require_malloc_from(malloc)
    # vmmem's library passes on whatever the pool cannot serve, so its symbol alone proves little.
    if _pool_serves_a_large_malloc() != Path(malloc).name.startswith("libvmmem_malloc"):
        raise RuntimeError(f"{malloc} was asked for, but did not serve a large block")
    numpy = sys.modules["numpy"]
    handler = numpy._core.multiarray.get_handler_name(numpy.empty(2**20))
    if (handler == "vmmem") != hooked:
        raise RuntimeError(f"NumPy allocates from {handler}, which was not asked for")
    if malloc != GLIBC and (arrow := sys.modules.get("pyarrow")):
        backend = arrow.default_memory_pool().backend_name
        if backend != "system":
            raise RuntimeError(f"Arrow allocates from its own {backend}, and not from {malloc}")
