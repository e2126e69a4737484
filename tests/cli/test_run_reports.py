"""What `vmmem run` reports while a process runs, and however it ends."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from summaries import summaries
from support import MIB, command, wait_until

from vmmem.lifetimes import load

WAITING = """import signal, sys
kept = bytearray(40 * 2**20)
{}
print("ready", flush=True)
sys.stdin.read()
print("went on")
"""


@contextlib.contextmanager
def started(*words):
    """Yields once the program is ready, and then waits for it. Its errors go to a file."""
    with (
        open("stderr", "w") as stderr,
        subprocess.Popen(
            [sys.executable, *words],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process,
    ):
        assert process.stdout.readline() == "ready\n"
        yield process


def under_run(*words):
    return started("-P", "-m", "vmmem", "run", *words)


def outcome_of_signal(starting, number):
    with starting as process:
        process.send_signal(number)
        return process.communicate()[0], process.returncode


@pytest.mark.parametrize(
    ("number", "handling"),
    [
        (signal.SIGTERM, ""),
        (signal.SIGHUP, ""),
        (signal.SIGINT, ""),
        (signal.SIGTERM, "signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))"),
        (signal.SIGTERM, "signal.signal(signal.SIGTERM, signal.SIG_IGN)"),
        (  # as uvicorn does
            signal.SIGTERM,
            "old = signal.signal(15, lambda *_: (signal.signal(15, old), signal.raise_signal(15)))",
        ),
    ],
)
def test_a_signal_has_its_usual_effect_and_leaves_a_summary_and_a_trace(number, handling):
    code = WAITING.format(handling)
    plain = outcome_of_signal(started("-c", code), number)
    assert outcome_of_signal(under_run("--trace", "run.csv", "-c", code), number) == plain
    (summary,) = summaries(Path("stderr").read_text()).values()
    assert summary.rss >= 40 <= summary.live
    assert max(load("run.csv").size) > 40 * MIB


def test_a_signal_in_the_middle_of_the_pool_s_work_leaves_a_summary():
    code = """import ctypes, threading
libc = ctypes.CDLL(None)
libc.calloc.restype = ctypes.c_void_p
def churn():
    while True:
        libc.free(ctypes.c_void_p(libc.calloc(1, 2**24))), libc.malloc_trim(0)
threading.Thread(target=churn).start()
print("ready", flush=True)
churn()
"""
    for _ in range(3):
        assert outcome_of_signal(under_run("-c", code), signal.SIGTERM) == ("", -signal.SIGTERM)
        assert len(summaries(Path("stderr").read_text())) == 1


def test_os_exit_leaves_a_summary_and_a_trace():
    result = command("run", "--trace", "run.csv", "-c", "import os; bytearray(2**24); os._exit(4)")
    assert (result.returncode, len(summaries(result.stderr))) == (4, 1)
    assert max(load("run.csv").size) > 16 * MIB


def stats_lines():
    text = Path("stats").read_text() if Path("stats").exists() else ""
    return [json.loads(line) for line in text.splitlines()]


def test_stats_has_lines_for_each_process_while_it_waits_and_at_its_end():
    preparation = """import contextlib, numpy, os
with contextlib.suppress(MemoryError):
    numpy.empty(2**30)
if child := os.fork():
    bytearray(30 * 2**20)
else:
    more = bytearray(10 * 2**20)
    sys.stdin.read(), os._exit(0)
import atexit; atexit.register(os.wait)"""
    options = "--stats", "stats", "--limit", "32MiB", "--decay", "none"
    with under_run(*options, "-c", WAITING.format(preparation)) as process:
        wait_until(lambda: len({line["pid"] for line in stats_lines()}) == 2)
        latest = {line["pid"]: line for line in stats_lines()}
        process.communicate()
    parent, (child,) = latest.pop(process.pid), latest.values()
    assert (parent["live_bytes"] // MIB, child["live_bytes"] // MIB) == (40, 50)
    assert (parent["refusals"], child["refusals"]) == (1, 0)
    assert parent["idle_bytes"] == parent["reserved_bytes"] - parent["live_bytes"] >= 30 * MIB
    assert parent["rss_bytes"] > 70 * MIB
    final = [line["pid"] for line in stats_lines() if line["final"]]
    assert final == [child["pid"], parent["pid"]]


def test_stats_is_appended_to_and_stays_json_whatever_the_program_is_called():
    code = r"""import os
open("/proc/self/comm", "wb", buffering=0).write(b'a"\\\x1b\xff')
os.chdir("/"), bytearray(2**20)
"""
    for _ in range(2):
        assert command("run", "--stats", "stats", "-c", code).returncode == 0
    assert [line["name"] for line in stats_lines() if line["final"]] == ["a????"] * 2


def test_stats_can_go_to_standard_output():
    result = command("run", "--stats", "/dev/stdout", "-c", "bytearray(2**20)")
    assert json.loads(result.stdout.splitlines()[-1])["final"]


def test_the_lines_that_children_held_leave_no_file():
    os.mkdir("temporary")
    env = os.environ | {"TMPDIR": "temporary"}
    result = command("run", "sh", "-c", "echo | sort -S 1M 2> /dev/null; true", env=env)
    assert [summary.name for summary in summaries(result.stderr).values()] == ["sort"]
    assert os.listdir("temporary") == []
