"""Runs other projects' tests with and without vmmem. Each test must end the same way both times.

numpy       NumPy's tests of multiarray, under vmmem's handler for NumPy
preloaded   those, and CPython's tests of memory, threads and processes, under libvmmem_malloc.so.
            Name some of the suites to run only those
"""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import vmmem

WORK = Path(__file__).parent.parent.resolve() / "build/outcomes"

# Runs a module as -m would, and then writes down how many blocks the CPU pool gave this process.
# It does not import vmmem, which would change what is being tested.
RUN_AND_COUNT = """
import ctypes, os, runpy, sys

def count_blocks():
    process, pool, stats = ctypes.CDLL(None), ctypes.c_void_p(), (ctypes.c_uint64 * 32)()
    if not hasattr(process, "vmmem_manager_get_or_create"):
        return 0
    cpu, pooled = ctypes.c_uint64.from_buffer((ctypes.c_int32 * 2)(1, 0)), 2
    process.vmmem_manager_get_or_create(cpu, pooled, ctypes.byref(pool))
    process.vmmem_allocator_stats(pool, stats)
    return stats[ALLOCS]

pid, count_file, module = os.getpid(), sys.argv.pop(1), sys.argv.pop(1)
try:
    runpy.run_module(module, run_name="__main__", alter_sys=True)
finally:
    if os.getpid() == pid:
        with open(count_file, "w") as file:
            print(count_blocks(), file=file)
""".replace("ALLOCS", str(vmmem.Stats._fields.index("allocs")))


REGRTEST = "test", "--verbose", "--timeout=900"


class Suite(NamedTuple):
    arguments: tuple[str, ...]
    """A module and its arguments. The last takes the name of a JUnit report."""
    fewest_passes: int
    files: tuple[tuple[str, str], ...] = ()
    """The name and text of each file that it needs in the working folder."""


def of_cpython(name, fewest_passes):
    return Suite((*REGRTEST, name, "--junit-xml"), fewest_passes)


def of_multiprocessing(method):
    """Some installations of Python have these tests, but lack the modules that start them."""
    name = f"multiprocessing_with_{method}"
    text = (
        "from test._test_multiprocessing import install_tests_in_module_dict\n"
        f"install_tests_in_module_dict(globals(), {method!r})\n"
    )
    arguments = *REGRTEST, f"--testdir={WORK}", name, "--junit-xml"
    return Suite(arguments, 250, files=((f"{name}.py", text),))


PYTEST = "pytest", "-q", "-c", os.devnull, f"--rootdir={WORK}", "--disable-warnings"
SUITES = {
    "bytes": of_cpython("test_bytes", 200),
    "mmap": of_cpython("test_mmap", 25),
    "threading": of_cpython("test_threading", 150),
    "subprocess": of_cpython("test_subprocess", 250),
    "fork": of_multiprocessing("fork"),
    "spawn": of_multiprocessing("spawn"),
    "forkserver": of_multiprocessing("forkserver"),
    "numpy": Suite((*PYTEST, "--pyargs", "numpy._core.tests.test_multiarray", "--junitxml"), 1000),
}


def outcome_of(case):
    endings = {part.tag for part in case} & {"skipped", "failure", "error"}
    return " and ".join(sorted(endings)) or "passed"


def run_suite(name, setting, launcher=(), env=None):
    """Returns a count of each (test, outcome), and the number of blocks that the pool served."""
    WORK.mkdir(parents=True, exist_ok=True)
    for file, text in SUITES[name].files:
        (WORK / file).write_text(text)
    report, count, log = (WORK / f"{name}-{setting}.{kind}" for kind in ("xml", "count", "log"))
    report.unlink(missing_ok=True)
    count.unlink(missing_ok=True)
    command = [
        sys.executable,
        *launcher,
        "-c",
        RUN_AND_COUNT,
        count,
        *SUITES[name].arguments,
        report,
    ]
    # Without the first variable, one of NumPy's tests takes 18 GB.
    env = {"NPY_AVAILABLE_MEM": "4GB"} | os.environ | (env or {})
    with log.open("w") as output:
        subprocess.run(
            command, cwd=WORK, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
    if not report.exists() or not count.exists():
        sys.exit(f"error: the tests did not finish; see {log}")
    outcomes = Counter(
        (f"{case.get('classname', '')}.{case.get('name')}".lstrip("."), outcome_of(case))
        for case in ElementTree.parse(report).iter("testcase")
    )
    return outcomes, int(count.read_text())


def compare(name, setting, **how):
    """Prints what it finds, and returns whether all is well."""
    plain, _ = run_suite(name, "plain")
    ours, blocks = run_suite(name, setting, **how)
    totals = Counter(outcome for _, outcome in ours.elements())
    summary = ", ".join(f"{count} {outcome}" for outcome, count in totals.most_common())
    print(f"{name}, {setting}: {summary}; the pool served {blocks} blocks")
    problems = [f"{test}: {outcome} only without vmmem" for test, outcome in sorted(plain - ours)]
    problems += [f"{test}: {outcome} only with vmmem" for test, outcome in sorted(ours - plain)]
    if totals["passed"] < SUITES[name].fewest_passes:
        problems.append(f"at least {SUITES[name].fewest_passes} tests should pass")
    if not blocks:
        problems.append("the pool was not used")
    print("\n".join(f"  {line}" for line in problems or ["the same as without vmmem"]), flush=True)
    return not problems


def numpy():
    return compare("numpy", "hooked", launcher=("-m", "vmmem", "run", "--hosts-only"))


def preloaded(*names):
    if unknown := set(names) - set(SUITES):
        sys.exit(f"error: the suites are {', '.join(SUITES)}; got {', '.join(sorted(unknown))}")
    env = {"LD_PRELOAD": vmmem.preload_path()}
    results = [compare(name, "preloaded", env=env) for name in names or SUITES]
    return all(results)


if __name__ == "__main__":
    if not {"numpy": numpy, "preloaded": preloaded}[sys.argv[1]](*sys.argv[2:]):
        sys.exit(f"error: see the logs in {WORK}")
