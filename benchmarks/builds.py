"""The builds of vmmem that a benchmark measures."""

import ctypes
import subprocess
import sys
from typing import NamedTuple

import vmmem


class Build(NamedTuple):
    python: str
    include_dir: str
    library: str


def has_assertions(library: str) -> bool:
    function = getattr(ctypes.CDLL(library), "vmmem_assertions_enabled", None)
    if function is None:  # the library is older than its assertions
        return False
    function.restype = ctypes.c_bool
    return bool(function())


def release_build(python: str | None = None) -> Build:
    """The vmmem that an interpreter imports, by default this one. Exits if it has assertions on."""
    build = Build(sys.executable, vmmem.include_dir(), vmmem.library_path())
    if python:
        code = "import vmmem; print(vmmem.include_dir()); print(vmmem.library_path())"
        try:
            paths = subprocess.check_output([python, "-P", "-c", code], text=True)
        except (OSError, subprocess.CalledProcessError):
            sys.exit(f"error: {python} is not a Python that can import vmmem")
        build = Build(python, *paths.splitlines())
    if has_assertions(build.library):
        sys.exit(
            f"error: {build.library} has assertions on, which slow it down. "
            "Run `make build` in its checkout for a release build"
        )
    return build
