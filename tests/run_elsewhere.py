"""Runs tests against other builds and environments than the editable install in .venv.

asan    the extension and the library, under AddressSanitizer and UBSan
wheel   built wheels, on the Pythons that are named, or on all that are supported. One release
        wheel serves those with a GIL, and the first of them gets the oldest NumPy that vmmem
        allows. Free-threaded Python gets a wheel of its own, with assertions on
"""

import functools
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent.resolve()
WORK = ROOT / "build/elsewhere"
PYTHONS = ("3.11", "3.12", "3.13", "3.14", "3.14t")
NEWEST_PYTHON = PYTHONS[-1].removesuffix("t")

# These build or drive native programs, and so do not depend on the Python or the extension.
NATIVE = [
    "release/test_packaging.py",
    "release/test_make_targets.py",
    "native/test_assertions.py",
    "native/test_cgroups.py",
    "native/test_faults.py",
    "native/test_layers.py",
    "allocators/test_concurrency.py",
    "release/test_generated_programs.py",
    "cuda/test_native.py",
    "preload/",
    "allocators/test_sparse_memory.py::test_promotions_wait",
]
# These measure or limit the whole process, or replace parts of it, which ASan also does.
NOT_UNDER_ASAN = [
    "allocators/test_environments.py",
    "allocators/test_full_system.py",
    "allocators/test_sparse_memory.py::test_zeros_that_are_always_written_take_no_faults",
    "allocators/test_sparse_memory.py::test_huge_pages_return_after_a_fork",
    "allocators/test_decay.py::test_the_pool_works_if_the_thread_cannot_start",
    "native/test_c_api.py",
    "allocators/test_debug_mode.py",
    "examples/test_gpt2.py",
    "hosts/test_budgets.py::test_many_requests_leave_nothing_behind",
    "allocators/test_field_reports.py::test_a_refusal_by_the_backend_is_survived",
    "allocators/test_field_reports.py::test_repeated_expressions_stop_faulting",
    "allocators/test_pool.py::test_a_warm_pool_takes_nothing_from_the_system",
    "allocators/test_pool.py::test_dead_pools_leave_no_mappings_behind",
    "storage/test_packed.py::test_conversion_needs_little_more_memory_than_its_result",
    "storage/test_shared_footprint.py",
    "cuda/test_simulator.py::test_a_whole_process_fails",
    "cli/test_run.py",
    "cli/test_run_children.py",
    "cli/test_run_reports.py",
    "cli/test_run_traces.py",
    # GCC 12's ASan does not hold its own malloc's locks across a fork. A child can therefore hang
    # on one that another thread of the parent had taken.
    "allocators/test_backends.py::test_threads_collection_and_fork",
]
# These test Python code that reads and writes text, where ASan has nothing to find.
TEXT_HANDLING = [
    "cli/test_command_line.py",
    "tracing/test_lifetime_files.py",
    "tracing/test_lifetime_tables.py",
    "tracing/test_report",
    "tracing/test_spreadsheet_text.py",
]
# These are long, and test what the C library does, so they are not repeated for each Python.
SLOW = [
    "planning/test_planning.py",
    "planning/test_gaps.py",
    "planning/test_large_problems.py",
    "allocators/test_environments.py",
    "allocators/test_full_system.py",
    "cuda/test_random.py",
    "native/test_c_api.py",
    "cli/test_run_reports.py",
]
# These are long too, but free-threaded Python has an extension of its own, so it runs them.
SLOW_WITH_A_GIL = [
    "allocators/test_model.py",
    "allocators/test_allocators.py::test_random_use",
    "storage/test_packed.py::test_conversion_needs_little_more_memory_than_its_result",
    "cuda/test_devices.py",
]
# These start hundreds of processes to test plain Python code, so of all the builds here only the
# newest Python with a GIL runs them.
PLAIN_PYTHON = ["cli/test_output_files.py", "fuzz/test_plain_rows.py"]
# The oldest Python and the free-threaded newest run most tests. Those in between therefore run
# only the tests of what touches the interpreter: its objects, frames, threads, forks and start-up.
IN_BETWEEN = PYTHONS[1:-1]
CLOSE_TO_THE_INTERPRETER = [
    "storage",
    "hosts",
    "allocators/test_backends.py",
    "allocators/test_debug_mode.py",
    "allocators/test_decay.py",
    "allocators/test_eviction.py",
    "cli/test_run.py",
    "cuda/test_gil.py",
    "release/test_public_api.py",
    "tracing/test_other_profilers.py",
    "tracing/test_stacks.py",
]


def call(*command, **options):
    subprocess.run([str(part) for part in command], check=True, **options)


def output(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def pip(python, *arguments, **options):
    call(sys.executable, "-m", "pip", "--python", python, "-q", *arguments, cwd=ROOT, **options)


def build_wheel(folder, *settings, assertions, python=sys.executable):
    shutil.rmtree(folder, ignore_errors=True)
    env = os.environ | {"VMMEM_ASSERTIONS": "ON" if assertions else "OFF"}
    pip(python, "wheel", "--no-deps", "-w", folder, *settings, ROOT, env=env)
    return next(folder.glob("vmmem-*.whl"))


def new_environment(python, folder):
    call(python, "-m", "venv", "--clear", "--without-pip", folder)
    return folder / "bin/python"


def run_tests(*python, left_out, only=(), env=None):
    picks = [f"tests/{name}" for name in only] + [f"--deselect=tests/{name}" for name in left_out]
    env = os.environ | {"VMMEM_TEST_BRIEFLY": "1"} | (env or {})
    call(*python, "-P", "-m", "pytest", "-q", "-n2", *picks, cwd=ROOT, env=env)


def asan():
    settings = "-Ccmake.define.VMMEM_SANITIZE=address,undefined", "-Cinstall.strip=false"
    wheel = build_wheel(WORK / "asan-wheel", *settings, assertions=True)
    python = new_environment(sys.executable, WORK / "asan")
    pip(python, "install", "--no-deps", wheel)
    # A path in a .pth file adds this environment's packages, without its editable install of vmmem.
    (site,) = (WORK / "asan").glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    # ASan wraps C++'s throw, which it looks up at start-up. Python does not load libstdc++ itself.
    runtimes = [output("cc", f"-print-file-name={name}") for name in ("libasan.so", "libstdc++.so")]
    env = {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
        "PYTHONMALLOC": "malloc",
    }
    command = "setarch", platform.machine(), "--addr-no-randomize", python
    run_tests(*command, left_out=NATIVE + NOT_UNDER_ASAN + PLAIN_PYTHON + TEXT_HANDLING, env=env)


def version_of(python):
    """Such as "3.14", or "3.14t" if it is free-threaded."""
    return output(python, "-c", "import sys; print('%d.%d' % sys.version_info[:2] + sys.abiflags)")


def find_python(version):
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    conda, number = WORK / f"python-{version}", version.removesuffix("t")
    candidates = [shutil.which(f"python{version}"), *pyenv.glob(f"versions/{number}.*/bin/python")]
    for candidate in filter(None, [*candidates, *conda.glob("bin/python")]):
        if version_of(candidate) == version:
            return candidate
    if not shutil.which("micromamba"):
        sys.exit(f"error: install python{version}, or micromamba to fetch it")
    package = f"python={number}" if version == number else f"python-freethreading={number}"
    call("micromamba", "create", "-qy", "-p", conda, "-c", "conda-forge", package)
    if (fetched := version_of(conda / "bin/python")) != version:
        sys.exit(f"error: conda-forge's {package} is Python {fetched}, not {version}")
    return conda / "bin/python"


def wheel(*versions):
    (declared,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    oldest = re.sub(">=", "==", declared)
    stable_abi_wheel = functools.cache(lambda: build_wheel(WORK / "wheel", assertions=False))
    for version in versions or PYTHONS:
        requirement = oldest if version == PYTHONS[0] else declared
        print(f"Python {version}, {requirement}", flush=True)
        python = new_environment(find_python(version), WORK / version)
        if version.endswith("t"):
            built = build_wheel(WORK / f"wheel-{version}", assertions=True, python=python)
            left_out = NATIVE + SLOW
        else:
            built, left_out = stable_abi_wheel(), NATIVE + SLOW + SLOW_WITH_A_GIL
        if version != NEWEST_PYTHON:
            left_out += PLAIN_PYTHON
        # Building a dependency from source would take minutes, and sometimes a Rust compiler.
        options = "--only-binary=:all:", "--no-compile"
        pip(python, "install", *options, built, requirement, "--group", "test")
        only = CLOSE_TO_THE_INTERPRETER + PLAIN_PYTHON if version in IN_BETWEEN else ()
        run_tests(python, left_out=left_out, only=only)


if __name__ == "__main__":
    {"asan": asan, "wheel": wheel}[sys.argv[1]](*sys.argv[2:])
