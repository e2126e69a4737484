"""Helpers that several test files share."""

import contextlib
import ctypes
import mmap
import os
import resource
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import vmmem
from vmmem.native.binding import call_for_pointer, lib

KIB, MIB, GIB = 2**10, 2**20, 2**30
PAGE = 2 * MIB
TESTS = Path(__file__).parent
ROOT = TESTS.parent

libc = ctypes.CDLL(None, use_errno=True)
libc.malloc.restype = ctypes.c_void_p


def bytes_at(address, nbytes):
    return np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(address))


def write(device, address, values):
    if device.type == vmmem.cuda().type:
        _array_at(device, address, len(values)).copyfrom(values)
    else:
        bytes_at(address, len(values))[:] = values


def read(device, address, nbytes):
    on_gpu = device.type == vmmem.cuda().type
    return _array_at(device, address, nbytes).numpy() if on_gpu else bytes_at(address, nbytes)


def _array_at(device, address, nbytes):
    return vmmem.Storage.from_pointer(address, nbytes, device).alloc_ndarray(0, nbytes, "uint8")


def filled(allocator, nbytes, value=1, alignment=64):
    array = allocator.empty(nbytes, "uint8", alignment=alignment)
    write(array.device, array.data_ptr, np.broadcast_to(np.uint8(value), nbytes))
    return array


def on_whole_pages(allocator, nbytes, value=1):
    """With no offset in its span, a block of whole pages shares none with its neighbours."""
    return filled(allocator, nbytes, value, alignment=4 * KIB)


def raw_block(allocator, nbytes, flags=0):
    """The address of a block made as a C program would make it."""
    return call_for_pointer(lib.vmmem_alloc, allocator.handle, nbytes, 64, flags, None)


def holds(array, value):
    ours = isinstance(array, vmmem.NDArray) and array.dtype == "uint8"
    view = read(array.device, array.data_ptr, array.nbytes) if ours else np.asarray(array)
    return view.min() == view.max() == value


class MallocBackend:
    """A Python backend that checks what it is given back. It ignores alignment, as it may."""

    def __init__(self):
        self.blocks = {}

    def alloc(self, device, nbytes, alignment, stream):
        ptr = libc.malloc(ctypes.c_size_t(nbytes))
        if ptr:
            self.blocks[ptr] = device, nbytes
        return ptr

    def free(self, device, ptr, nbytes, stream):
        assert self.blocks.pop(ptr) == (device, nbytes)
        libc.free(ctypes.c_void_p(ptr))


class EventfulBackend(MallocBackend):
    """An event is complete unless its stream is in `busy`. Waiting for it takes the stream out."""

    def __init__(self):
        super().__init__()
        self.busy = set()

    def record_event(self, device, stream):
        return SimpleNamespace(
            query=lambda: stream not in self.busy, synchronize=lambda: self.busy.discard(stream)
        )


def resident_bytes(address, nbytes):
    start = address - address % mmap.PAGESIZE
    pages = -(-(address + nbytes - start) // mmap.PAGESIZE)
    flags = (ctypes.c_uint8 * pages)()
    if libc.mincore(ctypes.c_void_p(start), ctypes.c_size_t(pages * mmap.PAGESIZE), flags) != 0:
        return 0  # no longer mapped
    return sum(flag & 1 for flag in flags) * mmap.PAGESIZE


def huge_bytes():
    rollup = Path("/proc/self/smaps_rollup").read_text()
    return int(rollup.split("AnonHugePages:")[1].split()[0]) * KIB


def decay_threads():
    names = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # it has just ended
            names.append(((task / "comm").read_text(), task))
    return [task for name, task in names if name == "vmmem-decay\n"]


def wait_until(condition):
    """The deadline only keeps a broken test from hanging."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def page_faults():
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt


def process_bytes(field):
    status = Path("/proc/self/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) * KIB


def mappings():
    """(start, end, flags) of each of the process's mappings."""
    found = []
    for line in Path("/proc/self/smaps").read_text().splitlines():
        first, *rest = line.split()
        if not first.endswith(":"):
            bounds = [int(bound, 16) for bound in first.split("-")]
        elif first == "VmFlags:":
            found.append((*bounds, rest))
    return found


def flags_at(address):
    return next(flags for start, end, flags in mappings() if start <= address < end)


def too_hard_to_plan():
    """Buffers whose best plan is far above their lower bound, and too many to search in full."""
    sizes = np.random.default_rng(0).integers(1, 200, 400).tolist()
    return [
        vmmem.lifetimes.Lifetime(index, index // 20, index // 20 + 5, size, (7, 11, 64)[index % 3])
        for index, size in enumerate(sizes)
    ]


def run(*command, env=None, **options):
    """Run a command that must succeed, and return its result."""
    result = subprocess.run(
        [str(part) for part in command],
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=600,
        **options,
    )
    assert result.returncode == 0, f"status {result.returncode}\n{result.stdout}\n{result.stderr}"
    return result


def run_python(code, env=None):
    """Run code in a new interpreter, with this module's names. It must leave stderr empty."""
    program = "from support import *\n" + textwrap.dedent(code)
    result = run(sys.executable, "-c", program, env=env, cwd=TESTS)
    assert result.stderr == ""
    return result.stdout


def copy_checkout(target):
    """A copy of the source tree, without its history or anything that was built."""
    ignored = shutil.ignore_patterns(".git", ".venv", "build", "dist", "__pycache__", ".*_cache")
    return shutil.copytree(ROOT, target, ignore=ignored)


def layers():
    """The library's folders, as one list for each level, from the lowest."""
    lines = (ROOT / "vmmem/native/layers.txt").read_text().splitlines()
    return [line.split() for line in lines if line and not line.startswith("#")]


def library_files(native=ROOT / "vmmem/native"):
    folders = [folder for level in layers() for folder in level]
    return [file for folder in folders for file in sorted((native / folder).glob("*.c"))]


def library_flags(native=ROOT / "vmmem/native"):
    return [f"-I{native}", '-DVMMEM_VERSION="0"', "-DVMMEM_ASSERTIONS"]


def library_sources(native=ROOT / "vmmem/native"):
    """The flags and files that compile the library, with assertions, into a test program."""
    return [*library_flags(native), *library_files(native)]


def compile_c(source, output, *flags, link=True, compiler=None):
    """Build a file of tests/native. With `link`, it uses the library that Python has loaded."""
    compiler = compiler or (
        os.environ.get("CXX", "c++") if source.endswith(".cpp") else os.environ.get("CC", "cc")
    )
    library = Path(vmmem.library_path())
    linking = [library, f"-Wl,-rpath,{library.parent}"] if link else []
    run(
        *(compiler, "-O2", "-g", "-Wall", "-Wextra", "-D_GNU_SOURCE", "-pthread"),
        *(["-Werror"] if os.environ.get("VMMEM_WERROR") == "ON" else []),
        *(f"-I{vmmem.include_dir()}", TESTS / "native" / source, "-o", output, *linking, *flags),
    )
    return output


def command(*arguments, **options):
    """Run `vmmem`, which may fail, but never with a traceback of its own."""
    words = [sys.executable, "-P", "-m", "vmmem", *map(str, arguments)]
    result = subprocess.run(words, capture_output=True, text=True, timeout=600, **options)
    assert "vmmem/cli" not in result.stderr
    return result
