"""Builds the stand-ins for NVIDIA's libraries, with which PyTorch's CUDA build and CuPy run on the
simulated driver. cuda/stand_ins/README.md says what they do."""

import ctypes
import fcntl
import functools
import importlib.metadata
import importlib.util
import mmap
import os
import platform
import subprocess
from pathlib import Path
from typing import NamedTuple

import simulator

SOURCES = Path(__file__).parent / "cuda/stand_ins"
BUILT = Path(__file__).parent.parent / "build/cuda-stand-ins"


class StandIn(NamedTuple):
    soname: str
    sources: str
    # The package of the real library. Whatever that exports and the sources lack gives `failure`.
    package: str | None = None
    failure: int = 0


# Each failure is the library's own code for "not supported".
STAND_INS = [
    StandIn("libcudart.so.13", "runtime/*.c", "nvidia-cuda-runtime", 801),
    StandIn("libcublas.so.13", "cublas.c", "nvidia-cublas", 15),
    StandIn("libcublasLt.so.13", "cublas_lt.c", "nvidia-cublas", 15),
    StandIn("libcudnn.so.9", "cudnn.c", "nvidia-cudnn-cu13", 3000),
    StandIn("libnvidia-ml.so.1", "nvml.c"),
]


def _real_library(stand_in):
    files = importlib.metadata.files(stand_in.package)
    return Path(next(file for file in files if file.name == stand_in.soname).locate())


def _functions_of(library, *options):
    """The offset of each function that nm lists."""
    listing = subprocess.check_output(["nm", "--defined-only", *options, library], text=True)
    symbols = map(str.split, listing.splitlines())
    return {name.split("@")[0]: int(offset, 16) for offset, kind, name in symbols if kind in "Tt"}


def _functions_without_bodies(stand_in):
    """C source that defines every function of the real library, as one that fails."""
    names = _functions_of(_real_library(stand_in), "--dynamic")
    lines = [f"WITHOUT_BODY({name}, {stand_in.failure})" for name in names]
    return "\n".join(['#include "stand_in.h"', *lines, ""])


def _compile(stand_in, target):
    command = [os.environ.get("CC", "cc"), "-O2", "-Wall", "-Wextra", "-Wno-unused-parameter"]
    command += ["-Werror"] if os.environ.get("VMMEM_WERROR") == "ON" else []
    command += [f"-I{SOURCES}/include", "-isystem", simulator.cuda_include_dir()]
    command += ["-shared", "-fPIC", "-pthread", *SOURCES.glob(stand_in.sources)]
    if stand_in.package:
        generated = target.with_name(f"{target.name}.c")
        generated.write_text(_functions_without_bodies(stand_in))
        command += [generated, "-isystem", _real_library(stand_in).parent.parent / "include"]
        # NVIDIA's libraries give each symbol their own name as its version.
        command += ["-Wl,--default-symver"]
    unfinished = target.with_name(f"{target.name}.new")
    command += [f"-Wl,-soname,{stand_in.soname}", simulator.LIBRARY, "-o", unfinished]
    subprocess.run(command, check=True)
    unfinished.replace(target)


@functools.cache
def build():
    """The stand-ins for the libraries that are installed, each built for the installed version."""
    simulator.build()
    newest = max(source.stat().st_mtime for source in [Path(__file__), *SOURCES.rglob("*")])
    libraries = []
    for stand_in in STAND_INS:
        try:
            version = importlib.metadata.version(stand_in.package or "nvidia-cuda-runtime")
        except importlib.metadata.PackageNotFoundError:
            continue
        target = BUILT / version / stand_in.soname
        target.parent.mkdir(parents=True, exist_ok=True)
        with (BUILT / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not target.exists() or target.stat().st_mtime < newest:
                _compile(stand_in, target)
        libraries.append(target)
    return libraries


def environment():
    """The variables with which a new process gets the stand-ins and the simulated driver. On a GPU
    there are none."""
    if simulator.ON_GPU:
        return {}
    # PyTorch's libraries name the folder of the real ones, which only preloading overrides.
    preloaded = [*map(str, build()), os.environ.get("LD_PRELOAD")]
    search_path = [str(simulator.LIBRARY.parent), os.environ.get("LD_LIBRARY_PATH")]
    return {
        "LD_PRELOAD": " ".join(filter(None, preloaded)),
        "LD_LIBRARY_PATH": ":".join(filter(None, search_path)),
        "CUDA_SIM_BLANK_KERNELS": "1",
    }


def redirect_cupy():
    """Makes CuPy use the stand-in runtime. Call it before importing CuPy, in a process that was
    started with `environment()`. On a GPU it does nothing.

    Preloading is not enough, because CuPy calls a copy of NVIDIA's runtime that is linked
    statically: into CuPy itself up to 14.2, and into cuda-bindings from 14.3.
    """
    if simulator.ON_GPU:
        return
    runtime = ctypes.CDLL("libcudart.so.13", os.RTLD_NOLOAD)
    major, minor, *_ = importlib.metadata.version("cupy-cuda13x").split(".")
    if (int(major), int(minor)) >= (14, 3):
        _redirect_cuda_bindings(runtime)
    else:
        _redirect_runtime_inside_cupy(runtime)


def _redirect_cuda_bindings(runtime):
    """Changes the table from which Cython modules take those functions when they are imported."""
    set_pointer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(
        ("PyCapsule_SetPointer", ctypes.pythonapi)
    )
    for name, capsule in importlib.import_module("cuda.bindings.cyruntime").__pyx_capi__.items():
        if name.startswith("cuda") and hasattr(runtime, name):
            set_pointer(capsule, _address_of(runtime[name]))


def _redirect_runtime_inside_cupy(runtime):
    """Replaces the start of each function, in this process's memory, with a jump to `runtime`."""
    assert platform.machine() == "x86_64", "the jump is written in x86-64 code"
    (package,) = importlib.util.find_spec("cupy_backends").submodule_search_locations
    (module,) = Path(package, "cuda/api").glob("runtime.*.so")
    offsets = _functions_of(module)
    base = _address_of(ctypes.CDLL(str(module)).PyInit_runtime) - offsets["PyInit_runtime"]
    for name, offset in offsets.items():
        if name.startswith("cuda") and hasattr(runtime, name):
            _write_jump(base + offset, _address_of(runtime[name]))


def _address_of(function):
    return ctypes.cast(function, ctypes.c_void_p).value


def _write_jump(source, target):
    jump = b"\xff\x25\0\0\0\0" + target.to_bytes(8, "little")  # jmp [rip], and then the address
    page = source - source % mmap.PAGESIZE
    pages = ctypes.c_void_p(page), ctypes.c_size_t(source + len(jump) - page)
    protection = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
    assert ctypes.CDLL(None).mprotect(*pages, protection) == 0
    ctypes.memmove(source, jump, len(jump))
