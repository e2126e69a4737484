"""The C tests, with the library compiled into them by clang, and by GCC for AArch64.

The AArch64 programs run under qemu-user. That checks the instruction set and the ABI, such as an
unsigned `char`, but not a real processor's weaker memory ordering, or pages larger than 4 KiB.
"""

import functools
import os
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
import simulator
from support import compile_c, library_sources, run
from test_faults import WRAPPED

import vmmem

pytestmark = pytest.mark.toolchains


class Toolchain(NamedTuple):
    cc: str
    cxx: str
    emulator: tuple[str, ...] = ()


TOOLCHAINS = {
    "clang": Toolchain("clang", "clang++"),
    "aarch64": Toolchain(
        "aarch64-linux-gnu-gcc",
        "aarch64-linux-gnu-g++",
        ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"),
    ),
}


def compile_library(compiler, folder):
    """Returns the flags and object files that put the library into a program."""
    flags = [part for part in library_sources() if not isinstance(part, Path)]
    common = ["-O2", "-g", "-Wall", "-Wextra", "-D_GNU_SOURCE", f"-I{vmmem.include_dir()}", *flags]
    common += ["-Werror"] if os.environ.get("VMMEM_WERROR") == "ON" else []
    sources = [part for part in library_sources() if isinstance(part, Path)]
    objects = [folder / f"{source.parent.name}-{source.stem}.o" for source in sources]
    for source, target in zip(sources, objects, strict=True):
        run(compiler, *common, "-c", source, "-o", target)
    return [*flags, *objects]


# xdist keeps a group on one worker, so each toolchain compiles the library once.
@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in TOOLCHAINS],
)
def execute(request, tmp_path_factory):
    """A function that builds a program of tests/native with one toolchain, and runs it."""
    toolchain, folder = TOOLCHAINS[request.param], tmp_path_factory.mktemp(request.param)
    tools = toolchain.cc, toolchain.cxx, *toolchain.emulator[:1]
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        pytest.fail(f"install {', '.join(missing)}; see docs/development.rst", pytrace=False)
    library = compile_library(toolchain.cc, folder)
    simulator.build(folder / "libcuda.so.1", toolchain.cc)

    @functools.cache
    def build(source, flags):
        compiler = toolchain.cxx if source.endswith(".cpp") else toolchain.cc
        program = folder / Path(source).stem
        return compile_c(source, program, *flags, *library, link=False, compiler=compiler)

    def execute(source, *arguments, flags=(), env=None):
        env = {"LD_LIBRARY_PATH": str(folder)} | (env or {})
        return run(*toolchain.emulator, build(source, flags), *arguments, env=env)

    return execute


@pytest.mark.parametrize("source", ["api.c", "backend.c", "stream_stress.c", "containers.cpp"])
def test_program(execute, source):
    assert execute(source).stderr == ""


@pytest.mark.parametrize("scenario", ["exchange", "orphans", "short-lived", "forks"])
def test_stress(execute, scenario):
    assert execute("stress.c", scenario).stderr == ""


@pytest.mark.parametrize(("bug", "words"), [("overrun", "overrun"), ("after-free", "after free")])
def test_debug_mode(execute, bug, words):
    assert words in execute("stray_access.c", bug, 4096, env={"VMMEM_DEBUG": "1"}).stderr


def test_check_notices_damage(execute):
    assert int(execute("damage.c").stdout) >= 32


@pytest.mark.parametrize(
    "call", ["mmap", "mremap", "mprotect", "madvise", "malloc", "malloc-with-cuda"]
)
def test_failing_system_calls(execute, call):
    flags = "-fno-builtin", *(f"-Wl,--wrap={name}" for name in WRAPPED.split())
    assert int(execute("faults.c", call, flags=flags, env={"VMMEM_HUGE_PAGES": "0"}).stdout) >= 5
