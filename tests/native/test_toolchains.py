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
from support import GIB, MIB, ROOT, compile_c, library_files, library_flags, run
from test_faults import CASES, WRAPPED

import vmmem

pytestmark = pytest.mark.toolchains


class Toolchain(NamedTuple):
    cc: str
    cxx: str
    emulated: bool = False


# qemu 7 keeps a record of every page that was ever mapped, and by default never reuses an address.
# A program that makes thousands of pools would so fill the machine's memory with those records.
# -R gives the program a small address space, which is reused. The data limit is a second guard.
QEMU = "prlimit", f"--data={6 * GIB}", "qemu-aarch64", "-R", "8G", "-L", "/usr/aarch64-linux-gnu"
SIMULATED_DEVICE_BYTES = 256 * MIB  # so that its pools fit in that address space

TOOLCHAINS = {
    "clang": Toolchain("clang", "clang++"),
    "aarch64": Toolchain("aarch64-linux-gnu-gcc", "aarch64-linux-gnu-g++", emulated=True),
}

PRELOADED_SCENARIOS = {
    "malloc_contracts.c": ["every_function", "realloc_between_all_sizes", "errno_is_kept"],
    "malloc_moments.c": ["early_requests", "ending_threads", "cancellation"],
    "malloc_habits.c": ["guard_pages"],
}


def compile_library(compiler, folder):
    """Returns the flags and object files that put the library into a program."""
    flags = library_flags()
    common = ["-O2", "-g", "-Wall", "-Wextra", "-D_GNU_SOURCE", f"-I{vmmem.include_dir()}", *flags]
    common += ["-fPIC"]
    common += ["-Werror"] if os.environ.get("VMMEM_WERROR") == "ON" else []
    sources = library_files()
    objects = [folder / f"{source.parent.name}-{source.stem}.o" for source in sources]
    for source, target in zip(sources, objects, strict=True):
        run(compiler, *common, "-c", source, "-o", target)
    return [*flags, *objects]


@pytest.fixture(scope="module", params=TOOLCHAINS)
def toolchain(request):
    return TOOLCHAINS[request.param]


@pytest.fixture(scope="module")
def library(toolchain, tmp_path_factory):
    tools = [toolchain.cc, toolchain.cxx, *(["qemu-aarch64"] if toolchain.emulated else [])]
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        pytest.fail(f"install {', '.join(missing)}; see docs/development.rst", pytrace=False)
    return compile_library(toolchain.cc, tmp_path_factory.mktemp("library"))


@pytest.fixture(scope="module")
def execute(toolchain, library, tmp_path_factory):
    """A function that builds a program of tests/native with one toolchain, and runs it."""
    folder = tmp_path_factory.mktemp("programs")
    simulator.build(folder / "libcuda.so.1", toolchain.cc)

    @functools.cache
    def build(source, flags):
        compiler = toolchain.cxx if source.endswith(".cpp") else toolchain.cc
        program = folder / Path(source).stem
        return compile_c(source, program, *flags, *library, link=False, compiler=compiler)

    def execute(source, *arguments, flags=(), env=None):
        driver = {"LD_LIBRARY_PATH": str(folder), "CUDA_SIM_MEMORY": str(SIMULATED_DEVICE_BYTES)}
        launcher = QEMU if toolchain.emulated else ()
        return run(*launcher, build(source, flags), *arguments, env=driver | (env or {}))

    return execute


@pytest.mark.parametrize(
    "source",
    [
        "api.c",
        "stream_stress.c",
        "backend.c",
        "exempt.c",
        "defaults.c",
        "tight_limits.c",
        "released_program.c",
        "containers.cpp",
    ],
)
def test_program(execute, source):
    assert execute(source).stderr == ""


@pytest.mark.parametrize("scenario", ["exchange", "orphans", "short-lived", "forks", "decay"])
def test_stress(toolchain, execute, scenario):
    if toolchain.emulated and scenario == "short-lived":
        pytest.skip("it checks that RSS stays level, but qemu's own grows with each thread")
    flags = ("-DROUNDS_DIVISOR=5",) if toolchain.emulated else ()
    assert execute("stress.c", scenario, flags=flags).stderr == ""


@pytest.mark.parametrize(("bug", "words"), [("overrun", "overrun"), ("after-free", "after free")])
def test_debug_mode(execute, bug, words):
    assert words in execute("stray_access.c", bug, 4096, env={"VMMEM_DEBUG": "1"}).stderr


def test_the_preloaded_library(toolchain, library, tmp_path):
    def build(source, name, *flags):
        flags = "-fno-builtin", "-fPIC", *flags
        return compile_c(str(source), tmp_path / name, *flags, link=False, compiler=toolchain.cc)

    run(toolchain.cc, "-shared", "-pthread", *library, "-o", tmp_path / "libvmmem.so")
    first, *rest = sorted((ROOT / "vmmem/native/preload").glob("*.c"))
    flags = "-shared", "-fvisibility=hidden", *library_flags(), tmp_path / "libvmmem.so"
    preloaded = build(first, "libvmmem_malloc.so", *rest, *flags)
    setting = f"LD_PRELOAD={preloaded}"
    launcher = (*QEMU, "-E", setting) if toolchain.emulated else ("env", setting)
    for source, scenarios in PRELOADED_SCENARIOS.items():
        program = build(source, "program", "-O0")
        for scenario in scenarios:
            assert run(*launcher, program, scenario).stderr == ""


def test_check_notices_damage(execute):
    assert int(execute("damage.c").stdout) >= 32


@pytest.fixture
def faults(execute):
    """A function that runs one case of faults.c, and returns how many failures it tried."""
    flags = "-fno-builtin", *(f"-Wl,--wrap={name}" for name in WRAPPED)
    env = {"VMMEM_HUGE_PAGES": "0"}
    return lambda case: int(execute("faults.c", case, flags=flags, env=env).stdout)


# What happens after a failure hardly depends on the toolchain, so the long cases are not repeated.
@pytest.mark.parametrize("call", ["mremap", "mprotect", "pthread_create"])
def test_failing_system_calls(faults, call):
    assert faults(call) >= CASES[call]
