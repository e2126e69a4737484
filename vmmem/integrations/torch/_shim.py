"""Compiles the two C++ libraries against the installed PyTorch, once for each version."""

import ctypes
import fcntl
import functools
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from vmmem.errors import HookError
from vmmem.integrations import _hooks
from vmmem.native.binding import include_dir, library_path

torch = _hooks.import_host("torch")

_SOURCES = Path(__file__).parent


def require_supported() -> None:
    _hooks.require_version("PyTorch", torch.__version__, "2.6", "3")


def _torch_folder() -> Path:
    return Path(torch.__file__).parent


def _cache_folder() -> Path:
    if chosen := os.environ.get("VMMEM_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "vmmem")


def _folders_with_cuda_headers() -> Iterator[Path]:
    """Those of the wheels that PyTorch depends on, then conda's, then a toolkit's."""
    for packages in _torch_folder().parent, *map(Path, sys.path):
        yield from sorted(packages.glob("nvidia/*/include"))
    yield from sorted(Path(sys.prefix).glob("targets/*/include"))
    for toolkit in (
        os.environ.get("CUDA_HOME"),
        os.environ.get("CUDA_PATH"),
        "/usr/local/cuda",
        "/usr",
    ):
        if toolkit:
            yield Path(toolkit, "include")


def _cuda_headers() -> Path:
    major = int(torch.version.cuda.partition(".")[0])
    for folder in _folders_with_cuda_headers():
        header = folder / "cuda_runtime_api.h"
        text = header.read_text(errors="replace") if header.is_file() else ""
        version = re.search(r"#define\s+CUDART_VERSION\s+(\d+)", text)
        if version and int(version[1]) // 1000 == major:
            return folder
    wheel = f"nvidia-cuda-runtime=={major}.*" if major > 12 else f"nvidia-cuda-runtime-cu{major}"
    raise HookError(
        f"the headers of CUDA {major} were not found: run `pip install '{wheel}'`, or name a "
        "toolkit in the variable CUDA_HOME"
    )


def cuda_options() -> list[str]:
    """What the compiler needs for code that uses PyTorch's CUDA allocator."""
    headers = ["-isystem", str(_cuda_headers()), "-idirafter", str(_SOURCES / "allocator")]
    return [*headers, f"{_torch_folder()}/lib/libc10_cuda.so", "-ldl"]


def compile_library(sources: list[Path], options: list[str], target: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not compiler or not shutil.which(compiler[0]):
        raise HookError(
            f"hooking PyTorch needs a C++20 compiler once, and {shlex.join(compiler)} was not "
            "found: install g++ or clang++, or name one in the variable CXX"
        )
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        # PyTorch's headers take most of the time, so the sources are compiled as one.
        whole, built = Path(folder, "whole.cpp"), Path(folder, target.name)
        whole.write_bytes(b"".join(b'#include "%s"\n' % bytes(source) for source in sources))
        command = [*compiler, "-std=c++20", "-O2", "-shared", "-fPIC", "-fvisibility=hidden"]
        command += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
        command += ["-isystem", f"{_torch_folder()}/include", f"-I{include_dir()}", str(whole)]
        # These libraries are loaded before the result is, so it needs no path to them.
        command += [*options, f"{_torch_folder()}/lib/libc10.so", library_path(), "-o", str(built)]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            raise HookError(
                f"the hook did not compile against PyTorch {torch.__version__}:\n"
                f"{shlex.join(command)}\n{result.stderr[-2000:]}"
            )
        built.replace(target)


def _built(name: str, options: Callable[[], list[str]]) -> Path:
    """The library whose sources are in the folder ``name``, from the cache if it is there."""
    sources = sorted((_SOURCES / name).glob("*.cpp"))
    headers = [*sorted((_SOURCES / name).rglob("*.h")), _SOURCES / "common.h"]
    build = torch.__version__, torch.version.git_version, torch.compiled_with_cxx11_abi()
    digest = hashlib.sha256(f"{build} {torch.version.cuda} {platform.libc_ver()}".encode())
    for path in *sources, *headers, Path(include_dir(), "vmmem.h"):
        digest.update(path.read_bytes())
    stem = f"torch-{torch.__version__}-{name}-{platform.machine()}-{digest.hexdigest()[:16]}"
    target = _cache_folder() / f"{stem}.so"
    if target.exists():
        return target
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not target.exists():
                compile_library(sources, options(), target)
    except OSError as error:
        raise HookError(
            f"cannot build the PyTorch hook in {target.parent}: {error}. "
            "Name a writable folder in the variable VMMEM_CACHE_DIR"
        ) from error
    return target


def _load(path: Path, kind: type[ctypes.CDLL]) -> ctypes.CDLL:
    try:
        return kind(str(path))
    except OSError as error:
        raise HookError(
            f"cannot load the PyTorch hook: {error}. Delete {path} to rebuild it"
        ) from error


def shim_path() -> Path:
    return _built("shim", list)


@functools.cache
def shim() -> ctypes.CDLL:
    """The CPU's hook, the basic CUDA hook and ``mem_pool``. It needs no CUDA header."""
    library = _load(shim_path(), ctypes.CDLL)
    library.vmmem_torch_cpu_select.argtypes = [ctypes.c_void_p] * 3
    for name in ("cuda_select", "pool_slot"):
        getattr(library, f"vmmem_torch_{name}").argtypes = [ctypes.c_void_p]
    return library


@functools.cache
def full_allocator() -> ctypes.CDLL:
    """The replacement for PyTorch's CUDA allocator. Its calls keep the GIL."""
    if _hooks.release_numbers(torch.__version__) < [2, 10]:
        raise HookError(f"PyTorch is {torch.__version__}: upgrade it to 2.10 or later")
    library = _load(_built("allocator", cuda_options), ctypes.PyDLL)
    library.vmmem_torch_allocator_install.argtypes = [ctypes.c_void_p]
    library.vmmem_torch_allocator_install.restype = ctypes.c_bool
    return library


@functools.cache
def full_allocator_without_gil() -> ctypes.CDLL:
    """For its calls that may wait for the device, and so for a host function that needs the GIL."""
    library = ctypes.CDLL(full_allocator()._name)
    library.vmmem_torch_budget_keep.argtypes = [ctypes.c_void_p] * 2
    library.vmmem_torch_budget_keep.restype = ctypes.c_void_p
    library.vmmem_torch_budget_drop.argtypes = [ctypes.c_void_p]
    library.vmmem_torch_budget_drop.restype = None
    return library
