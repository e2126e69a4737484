"""Print versions, devices, and what the system offers the pool."""

import argparse
import importlib.metadata
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import vmmem
from vmmem.native.binding import lib
from vmmem.sizes import format_size

_MIB = 2**20
_HOSTS = re.compile(r"numpy|torch|onnxruntime(-\w+)?|apache-tvm(-ffi)?|cupy(-cuda\w+)?")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def _page_moving() -> str:
    pool = vmmem.PooledAllocator("cpu")
    # The second block keeps the freed one's hole from growing, so the third cannot use it.
    freed, _neighbour = pool.storage(16 * _MIB), pool.storage(2 * _MIB)
    del freed
    pool.storage(32 * _MIB)
    if pool.stats().page_moves:
        return "available"
    reason = re.search("page moving is off: (.*)", pool.summary())
    return f"not available ({reason[1]})" if reason else "not available"


def _huge_kib() -> int:
    found = re.search(r"AnonHugePages: *(\d+)", Path("/proc/self/smaps_rollup").read_text())
    return int(found[1]) if found else 0


def _huge_pages() -> str:
    before, array = _huge_kib(), vmmem.PooledAllocator("cpu").empty(8 * _MIB, "uint8")
    np.asarray(array).fill(1)
    return "available" if _huge_kib() > before else "not available"


def _devices() -> Iterator[tuple[str, str]]:
    yield "cpu", format_size(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    count = vmmem.cuda_device_count()
    if not count:
        yield "cuda", f"none ({lib.vmmem_last_error().decode(errors='replace')})"
    for device in map(vmmem.cuda, range(count)):
        try:
            free, total = vmmem.cuda_memory_info(device)
            yield str(device), f"{format_size(total)}, of which {format_size(free)} is free"
        except vmmem.Error as error:
            yield str(device), f"unusable ({error})"


def _facts() -> Iterator[tuple[str, str]]:
    yield "vmmem", f"{vmmem.__version__} ({vmmem.library_path()})"
    yield "Python", platform.python_version()
    yield "system", platform.platform()
    installed = {package.name: package.version for package in importlib.metadata.distributions()}
    yield from sorted(item for item in installed.items() if _HOSTS.fullmatch(item[0] or ""))
    yield from _devices()
    for name, probe in ("page moving", _page_moving), ("huge pages", _huge_pages):
        try:
            yield name, probe()
        except (OSError, MemoryError) as error:
            yield name, f"unknown ({error})"


def execute(args: argparse.Namespace) -> int:
    for name, value in _facts():
        print(f"{name:15} {value}")
    return 0
