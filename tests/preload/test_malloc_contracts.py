"""What malloc and its family promise, in programs that know nothing of vmmem or Python."""

import os
import subprocess

import pytest
from support import GIB, run

import vmmem


@pytest.mark.parametrize(
    "scenario",
    [
        "every_function",
        "alignments",
        "overflow",
        "errno_is_kept",
        "calloc_on_used_memory",
        "realloc_between_all_sizes",
        "failed_realloc_keeps_the_block",
        "trim",
    ],
)
def test_contract(build, preloaded, next_malloc, scenario):
    preloaded(build("malloc_contracts.c"), scenario, next_malloc=next_malloc)


def test_odd_requests_end_as_they_do_without_the_library(build, preloaded, next_malloc):
    command = build("malloc_contracts.c"), "odd_requests"
    expected = preloaded(*command, next_malloc=next_malloc, ours=False)
    assert preloaded(*command, next_malloc=next_malloc) == expected


def test_new_and_delete(build, preloaded, next_malloc):
    """tcmalloc and jemalloc define operator new themselves, and it does not call malloc."""
    pooled = int(preloaded(build("malloc_new.cpp", "-std=c++17"), next_malloc=next_malloc))
    assert pooled < 5 if next_malloc else pooled == 5


def test_threads_at_random(build, preloaded, next_malloc):
    program = build("malloc_random.c", "-O2")
    assert int(preloaded(program, 1000, next_malloc=next_malloc, VMMEM_DECAY="0.05")) > 1000


def test_the_next_malloc_serves_in_debug_mode(build, preloaded, next_malloc):
    command = build("malloc_contracts.c"), "the_next_malloc_serves"
    preloaded(*command, next_malloc=next_malloc, VMMEM_DEBUG="1")


def test_the_next_malloc_serves_under_a_limit_on_addresses(build, preloaded, next_malloc):
    command = "prlimit", f"--as={GIB}", build("malloc_contracts.c"), "the_next_malloc_serves"
    preloaded(*command, next_malloc=next_malloc)


def test_a_bad_setting_is_reported_and_the_program_runs(build):
    env = {"LD_PRELOAD": vmmem.preload_path(), "VMMEM_DECAY": "soon"}
    result = run(build("malloc_contracts.c"), "the_next_malloc_serves", env=env)
    assert result.stderr.startswith("vmmem: malloc is not on the pool: VMMEM_DECAY must be")


def test_a_program_of_the_system_s():
    lines = [f"{number * 7919 % 100_003:06}\n" for number in range(100_000)]
    env = os.environ | {"LD_PRELOAD": vmmem.preload_path(), "LC_ALL": "C"}
    result = subprocess.run("sort", input="".join(lines), env=env, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("".join(sorted(lines)), "")


def test_the_library_needs_only_libvmmem_and_the_c_library():
    dynamic = run("readelf", "-d", vmmem.preload_path()).stdout.splitlines()
    needed = [line.split("[")[1] for line in dynamic if "(NEEDED)" in line]
    of_glibc = "libc.", "libdl.", "libpthread.", "ld-"
    assert [name for name in needed if not name.startswith(of_glibc)] == ["libvmmem.so.0]"]
