"""Each of vmmem's safeguards is taken out of the native source in turn, and a test must then fail.

That shows that the test needs the safeguard, and that the simulated driver notices its loss."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from typing import NamedTuple

import pytest
from support import ROOT, TESTS, library_files, library_flags, run

import vmmem

pytestmark = [pytest.mark.sim, pytest.mark.sanitizers]
COMPILE = "cc", "-fPIC", "-D_GNU_SOURCE", "-fvisibility=hidden"


class Mutant(NamedTuple):
    file: str
    honest: str
    faulty: str
    symptom: str


MUTANTS = {
    "events are ignored": Mutant(
        "streams/stream_states.c",
        "reached = status == VMMEM_OK && reached;",
        "reached = true;",
        "a block lost its contents",
    ),
    "a capturing stream waits for nothing": Mutant(
        "backends/cuda_streams.c",
        "if (waiters_capture && capture != waiters_capture)",
        "if (waiters_capture)",
        "a forked stream has work that was not joined",
    ),
    "graph memory is not kept": Mutant(
        "streams/graph_memory.c",
        "        if (may_still_run(memory))\n",
        "        if (settle(memory), may_still_run(memory))\n",
        "is not mapped|has been freed since|work is still pending|a block lost its contents",
    ),
    "only the owner has access": Mutant(
        "backends/cuda_peers.c",
        "set_access(address, size, owner | device->peers);",
        "set_access(address, size, owner);",
        "has no access to",
    ),
    "host functions go unnoticed": Mutant(
        "backends/host_functions.c",
        "if (code_range_has(driver_code, frames[count]))",
        "if (false)",
        "a host function made this call",
    ),
}


def mutated_copy(folder, file, honest, faulty):
    native = shutil.copytree(ROOT / "vmmem/native", folder / "native")
    text = (native / file).read_text()
    assert text.count(honest) == 1
    (native / file).write_text(text.replace(honest, faulty))
    return native


def flags_for(native):
    return [*library_flags(native), f"-I{native}/include"]


def run_failing(*arguments, **variables):
    """Returns what Python printed."""
    result = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | {"PYTHONPATH": str(TESTS), **variables},
        cwd=TESTS / "cuda",
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    assert result.returncode != 0, result.stdout
    return result.stdout


@pytest.fixture(scope="module")
def honest_objects(tmp_path_factory):
    """The library's objects, by the names of their sources."""
    native, folder = ROOT / "vmmem/native", tmp_path_factory.mktemp("objects")
    objects = {}
    for index, source in enumerate(library_files(native)):
        objects[str(source.relative_to(native))] = output = folder / f"{index}.o"
        run(*COMPILE, *flags_for(native), "-c", source, "-o", output)
    return objects


@pytest.mark.parametrize("name", MUTANTS)
def test_the_random_test_fails_if(name, honest_objects, tmp_path):
    mutant, library = MUTANTS[name], tmp_path / "libvmmem.so.0"
    native = mutated_copy(tmp_path, mutant.file, mutant.honest, mutant.faulty)
    parts = (honest_objects | {mutant.file: native / mutant.file}).values()
    run(*COMPILE, *flags_for(native), *parts, "-shared", "-Wl,-soname,libvmmem.so.0", "-o", library)
    output = run_failing("random_streams.py", "5000", "0", LD_PRELOAD=str(library))
    assert re.search(mutant.symptom, output)


# The watchdog starts only as the case does, which takes a few hundredths of a second if it ends.
WITH_MUTANT_EXTENSION = """
import faulthandler, importlib.util, sys

spec = importlib.util.spec_from_file_location("vmmem.native._ext", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
import gil_cases

faulthandler.dump_traceback_later(2, exit=True)
gil_cases.run(gil_cases.CASES["drop a storage"])
"""


def test_a_test_hangs_if_a_free_waits_for_the_pool_with_the_gil_held(tmp_path):
    honest = "{current_call, release_gil ? PyEval_SaveThread() : NULL}"
    native = mutated_copy(tmp_path, "extension/calls.h", honest, "{current_call, NULL}")
    extension, library = tmp_path / "_ext.so", vmmem.library_path()
    run(
        *(*COMPILE, *flags_for(native), f"-I{sysconfig.get_path('include')}", "-shared"),
        *(*native.glob("extension/*.c"), library, f"-Wl,-rpath,{os.path.dirname(library)}"),
        *("-o", extension),
    )
    output = run_failing("-c", WITH_MUTANT_EXTENSION, extension)
    assert "Timeout" in output
    assert "in host_function" in output
