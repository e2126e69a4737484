"""Compiles shim.cpp against the installed PyTorch, once for each version."""

import ctypes
import fcntl
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from vmmem.errors import HookError
from vmmem.integrations import _hooks
from vmmem.native.binding import include_dir, library_path

torch = _hooks.import_host("torch")

_SOURCE = Path(__file__).with_name("shim.cpp")


def require_supported() -> None:
    _hooks.require_version("PyTorch", torch.__version__, "2.6", "3")


def _cache_folder() -> Path:
    if chosen := os.environ.get("VMMEM_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "vmmem")


def _compile(target: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not compiler or not shutil.which(compiler[0]):
        raise HookError(
            f"hooking PyTorch needs a C++20 compiler once, and {shlex.join(compiler)} was not "
            "found: install g++ or clang++, or name one in the variable CXX"
        )
    torch_folder = Path(torch.__file__).parent
    # Both libraries are loaded before the shim is, so it needs no path to them.
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        built = Path(folder, target.name)
        command = [*compiler, "-std=c++20", "-O2", "-shared", "-fPIC", "-fvisibility=hidden"]
        command += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
        command += ["-isystem", f"{torch_folder}/include", f"-I{include_dir()}", str(_SOURCE)]
        command += [f"{torch_folder}/lib/libc10.so", library_path(), "-o", str(built)]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            raise HookError(
                f"the hook did not compile against PyTorch {torch.__version__}:\n"
                f"{shlex.join(command)}\n{result.stderr[-2000:]}"
            )
        built.replace(target)


def shim_path() -> Path:
    build = torch.__version__, torch.version.git_version, torch.compiled_with_cxx11_abi()
    sources = _SOURCE.read_bytes() + Path(include_dir(), "vmmem.h").read_bytes()
    digest = hashlib.sha256(f"{build} {platform.libc_ver()}".encode() + sources).hexdigest()[:16]
    target = _cache_folder() / f"torch-{torch.__version__}-{platform.machine()}-{digest}.so"
    if target.exists():
        return target
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not target.exists():
                _compile(target)
    except OSError as error:
        raise HookError(
            f"cannot build the PyTorch hook in {target.parent}: {error}. "
            "Name a writable folder in the variable VMMEM_CACHE_DIR"
        ) from error
    return target


@functools.cache
def shim() -> ctypes.CDLL:
    path = shim_path()
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise HookError(
            f"cannot load the PyTorch hook: {error}. Delete {path} to rebuild it"
        ) from error
    library.vmmem_torch_cpu_select.argtypes = [ctypes.c_void_p] * 3
    for name in ("cuda_select", "pool_slot"):
        getattr(library, f"vmmem_torch_{name}").argtypes = [ctypes.c_void_p]
    return library
