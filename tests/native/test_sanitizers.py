"""The native tests, with the library compiled into them under each sanitizer."""

import functools
import os
import platform
import subprocess

import pytest
import simulator
from support import MIB, compile_c, library_files, library_flags, run

pytestmark = pytest.mark.sanitizers

ADDRESS, THREAD = "address,undefined", "thread"
# Older sanitizer runtimes cannot cope with the address randomisation of newer kernels.
FIXED_LAYOUT = "setarch", platform.machine(), "--addr-no-randomize"
OPTIONS = {"ASAN_OPTIONS": "allocator_may_return_null=1", "TSAN_OPTIONS": "halt_on_error=1"}


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    def flags(sanitizer):
        return f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "-O1"

    @functools.cache
    def library(sanitizer):
        """Compiled once for each sanitizer, into one object file."""
        first, *rest = library_files()
        options = library_flags()
        output = tmp_path_factory.mktemp("library") / "library.o"
        return compile_c(str(first), output, *rest, *options, *flags(sanitizer), "-r", link=False)

    @functools.cache
    def build(source, sanitizer, *more):
        program = tmp_path_factory.mktemp("build") / "program"
        return compile_c(source, program, *flags(sanitizer), library(sanitizer), *more, link=False)

    return build


@pytest.mark.parametrize("sanitizer", [ADDRESS, THREAD])
@pytest.mark.parametrize("scenario", ["exchange", "orphans", "short-lived", "decay"])
def test_stress(build, sanitizer, scenario):
    assert run(*FIXED_LAYOUT, build("stress.c", sanitizer), scenario, env=OPTIONS).stderr == ""


@pytest.mark.parametrize("sanitizer", [ADDRESS, THREAD])
@pytest.mark.parametrize("source", ["stream_stress.c", "defaults.c", "tight_limits.c"])
def test_other_programs_with_threads(build, sanitizer, source):
    assert run(*FIXED_LAYOUT, build(source, sanitizer), env=OPTIONS).stderr == ""


@pytest.mark.parametrize("source", ["api.c", "backend.c", "exempt.c"])
def test_contracts(build, source):
    assert run(*FIXED_LAYOUT, build(source, ADDRESS), env=OPTIONS).stderr == ""


@pytest.fixture
def run_beside_the_driver(build, tmp_path):
    # The simulated driver never frees a stream's record, since queued work may point to it.
    (tmp_path / "leaks").write_text("leak:cuStreamCreate\n")
    leaks = {"LSAN_OPTIONS": f"suppressions={tmp_path}/leaks:print_suppressions=0"}
    driver = "-isystem", simulator.cuda_include_dir(), simulator.LIBRARY
    return lambda *how: run(*FIXED_LAYOUT, build(*how, *driver), env=OPTIONS | leaks)


@pytest.mark.parametrize("source", ["graphs.c", "stream_flags.c"])
def test_contracts_beside_the_driver(run_beside_the_driver, source):
    assert run_beside_the_driver(source, ADDRESS).stderr == ""


@pytest.mark.parametrize("sanitizer", [ADDRESS, THREAD])
def test_shared_memory_as_each_call_fails(run_beside_the_driver, sanitizer):
    failing = "malloc", "memfd_create", "fcntl", "fstat", "mmap", "fallocate"
    result = run_beside_the_driver("shared.c", sanitizer, *(f"-Wl,--wrap={f}" for f in failing))
    assert result.stderr == ""
    assert int(result.stdout) >= 20


@pytest.mark.parametrize("bug", ["overrun", "after-free"])
@pytest.mark.parametrize("size", [100, 4096, 100_000, 4 * MIB - 8])
def test_asan_catches_an_embedder_s_bug_inside_the_pool(build, bug, size):
    command = [*FIXED_LAYOUT, build("stray_access.c", ADDRESS), bug, str(size)]
    result = subprocess.run(command, env=os.environ | OPTIONS, capture_output=True, text=True)
    assert result.stdout == "fine so far\n"
    assert "AddressSanitizer: use-after-poison" in result.stderr
