"""`vmmem run --trace`: stacks in an unmodified program, and what a kill leaves."""

import os
import signal
from pathlib import Path

import pytest
from support import MIB, command

from vmmem.lifetimes import load

UNMODIFIED = """\
import ctypes, zlib, numpy
def keep(): return ctypes.pythonapi.malloc(1_000_000)  # This call keeps the GIL.
kept = keep(), numpy.ones(250_000)
zlib.compress(b"")  # It takes a state of several blocks of 64 KiB or more, with no GIL.
libc, thread = ctypes.CDLL(None), ctypes.c_ulong()
libc.malloc(3_000_000)
libc.pthread_create(ctypes.byref(thread), None, libc.malloc, ctypes.c_size_t(4_000_000))
libc.pthread_join(thread, None)
"""


def test_blocks_from_malloc_from_a_hook_and_from_a_native_thread():
    Path("program.py").write_text(UNMODIFIED)
    assert command("run", "--trace", "run.csv", "--stacks", "program.py").returncode == 0
    assert sorted(os.listdir()) == ["program.py", "run.csv"]
    table, file = load("run.csv"), os.path.abspath("program.py")
    stacks = {round(buffer.size, -5): buffer.stack for buffer in table}
    assert stacks[1_000_000] == ((file, 2, "keep"), (file, 3, "<module>"))
    assert [frame.function for frame in stacks[2_000_000]] == ["ones", "<module>"]
    assert stacks[3_000_000] == ((file, 6, "<module>"),)
    assert [frame[:2] for frame in stacks[4_000_000]] == [("<native thread>", 0)]
    assert not [frame for stack in table.stacks for frame in stack if "vmmem/cli" in frame.file]


def test_what_a_program_still_holds_is_not_freed_by_python_s_shutdown():
    code = "import atexit, numpy; kept, list_ = numpy.ones(1001), [numpy.ones(1002)]; "
    code += "atexit.register(list_.clear)"
    assert command("run", "--trace", "run.csv", "-c", code).returncode == 0
    freed = {buffer.size: buffer.freed for buffer in load("run.csv")}
    assert (freed[8008], freed[8016]) == (False, True)


KILLED = """\
import ctypes, os, signal, sys
def leak(nbytes): return ctypes.CDLL(None).malloc(nbytes)
if child := os.fork():
    print(child, flush=True), os.wait()
kept = leak(2**24 if child else 2**23)
os.kill(os.getpid(), signal.SIGKILL) if child else ctypes.string_at(1)
"""


@pytest.mark.parametrize("suffix", ["csv", "csv.gz"])
def test_every_command_reads_what_a_kill_and_a_crash_leave(suffix):
    Path("program.py").write_text(KILLED)
    name = f"run.{suffix}"
    assert command("run", "--trace", name, "true").returncode == 0
    result = command("run", "--trace", name, "--stacks", "program.py")
    assert result.returncode == -signal.SIGKILL
    for path, size in (name, 16 * MIB), (f"run.{result.stdout.strip()}.{suffix}", 8 * MIB):
        table = load(path)
        last = table[-1]
        assert (table.coverage.ended, last.freed, last.stack[0].line) == (False, False, 2)
        assert last.size == size
    if suffix == "csv":
        assert "program.py:2" in command("report", name, "--text").stdout
        assert command("report", name).returncode == command("replay", name).returncode == 0
        planned = command("plan", name, "-o", "plan.csv")
        assert (planned.returncode, "unfinished" in planned.stderr) == (0, True)
        assert load("plan.csv").size.tolist() == load(name).size.tolist()

    assert command("run", "--trace", name, "true").returncode == 0
    assert (len(load(name)), os.path.exists(f"{name}.journal")) == (0, False)


@pytest.mark.sim
def test_a_killed_run_s_trace_of_a_device_replaces_an_earlier_one():
    code = "import os, sys, vmmem; vmmem.empty(int(sys.argv[1]), 'uint8', 'cuda'); "
    for size, ending in (100, ""), (200, "os.kill(os.getpid(), 9)"):
        command("run", "--cuda", "--trace", "run.csv", "--stacks", "-c", code + ending, size)
        (buffer,) = load("run.cuda0.csv")
        assert (buffer.size, buffer.stack) == (size, (("<string>", 1, "<module>"),))
