"""Builds, loads and controls the simulated CUDA driver. As a script, it builds it."""

import collections
import contextlib
import ctypes
import functools
import importlib.metadata
import os
import re
import subprocess
from pathlib import Path

SOURCES = Path(__file__).parent / "cuda/sim"
LIBRARY = Path(__file__).parent.parent / "build/cuda-sim/libcuda.so.1"
ON_GPU = os.environ.get("VMMEM_TEST_GPU") == "1"

# The third device has no virtual memory, so its pools take segments.
SETTINGS = {"CUDA_SIM_DEVICES": "3", "CUDA_SIM_NO_VMM": "4"}
RESOURCES = ["allocations", "pinned", "reservations", "handles", "mappings", "streams"]
OUT_OF_MEMORY, UNKNOWN = 2, 999


def cuda_include_dir():
    files = importlib.metadata.files("nvidia-cuda-runtime")
    return Path(next(file for file in files if file.name == "cuda.h").locate()).parent


def build(target=LIBRARY, compiler=None):
    newest = max(source.stat().st_mtime for source in SOURCES.iterdir())
    if target.exists() and target.stat().st_mtime >= newest:
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    command = [
        compiler or os.environ.get("CC", "cc"),
        "-O3",
        "-g",
        "-Wall",
        "-Wextra",
        "-D_GNU_SOURCE",
    ]
    command += ["-Werror"] if os.environ.get("VMMEM_WERROR") == "ON" else []
    command += ["-shared", "-fPIC", "-pthread", "-isystem", cuda_include_dir(), "-o", target]
    command += [f"-Wl,-soname,libcuda.so.1,-Bsymbolic,--version-script={SOURCES}/exports.map"]
    subprocess.run([*command, *SOURCES.glob("*.c")], check=True)


def install():
    """From here on, this process and its children find the simulator as the driver."""
    build()
    search_path = [str(LIBRARY.parent), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    os.environ.update(SETTINGS, LD_LIBRARY_PATH=":".join(search_path))
    library()


@functools.cache
def library():
    loaded = ctypes.CDLL(str(LIBRARY))
    loaded.cuSimCallName.restype = ctypes.c_char_p
    loaded.cuSimFail.argtypes = ctypes.c_char_p, ctypes.c_long, ctypes.c_long, ctypes.c_int
    loaded.cuSimExchangeSetting.restype = ctypes.c_bool
    loaded.cuSimHostWaits.argtypes = (ctypes.c_bool,)
    loaded.cuSimHostWaits.restype = ctypes.c_long
    return loaded


def device_name():
    """The name of cuda:0, from whichever driver is loaded, real or simulated."""
    name = ctypes.create_string_buffer(100)
    ctypes.CDLL("libcuda.so.1").cuDeviceGetName(name, len(name), 0)
    return name.value.decode()


def take_violations():
    return 0 if ON_GPU else library().cuSimTakeViolations()


def live():
    """Counts the driver's resources. Events are left out, because vmmem keeps a few for reuse."""
    return {name: library().cuSimLive(index) for index, name in enumerate(RESOURCES)}


def _call_totals():
    totals, index = collections.Counter(), 0
    while name := library().cuSimCallName(index):
        totals[re.sub(r"_v\d$", "", name.decode())] += library().cuSimCallCount(index)
        index += 1
    return totals


@contextlib.contextmanager
def counting_calls():
    """Yields a Counter of driver calls, which is filled in when the `with` statement ends."""
    before, calls = _call_totals(), collections.Counter()
    yield calls
    calls.update(_call_totals() - before)


def _wait_totals():
    count = library().cuSimHostWaits
    return collections.Counter(waits=count(False), blocked=count(True))


@contextlib.contextmanager
def counting_waits():
    """As counting_calls. "waits" counts the calls that wait on the host, and "blocked" those of
    them that found unfinished work."""
    before, waits = _wait_totals(), collections.Counter()
    yield waits
    waits.update(_wait_totals() - before)


def _exchange_setting(name, value):
    slot = ctypes.c_size_t(value)
    if not library().cuSimExchangeSetting(f"CUDA_SIM_{name.upper()}".encode(), ctypes.byref(slot)):
        raise TypeError(f"the simulated driver has no setting {name!r}")
    return slot.value


@contextlib.contextmanager
def settings(**values):
    """Changes settings for a while: `synchronize=1` stands for CUDA_SIM_SYNCHRONIZE=1. What vmmem
    asks only once, such as a device's attributes, needs the variable and a new process instead."""
    library().cuInit(0)
    with contextlib.ExitStack() as undo:
        for name, value in values.items():
            undo.callback(_exchange_setting, name, _exchange_setting(name, value))
        yield


@contextlib.contextmanager
def failing(name="", nth=1, times=1, result=UNKNOWN):
    """Makes driver calls fail. Yields a list that ends up as [True] if one did, else [False]."""
    library().cuSimFail(name.encode(), nth, times, result)
    happened = []
    try:
        yield happened
    finally:
        happened.append(library().cuSimFail(b"", 0, 0, 0) < times)


if __name__ == "__main__":
    build()
