import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import MIB, command, run, too_hard_to_plan

import vmmem
from vmmem.lifetimes import Lifetimes
from vmmem.sizes import parse_size

TRACE = 'Buffers\nnote;Size;start;end;id\n"x; y";3145728;0;1;a\n;100;1;2;b\n;3145728;2;3;c\n'


@pytest.fixture(autouse=True)
def _with_a_trace():
    Path("trace.csv").write_text(TRACE)


def test_sizes():
    texts = "0", "4096", "512MiB", "1.5 gib", "4G", "2kB", "7B"
    assert list(map(parse_size, texts)) == [0, 4096, 2**29, 3 * 2**29, 2**32, 2000, 7]
    for text in "", "-1", "1.5", "4 GiBs", "1e9", "1,024", "99999999TiB":
        with pytest.raises(vmmem.InvalidValueError):
            parse_size(text)


def test_info():
    lines = run(Path(sys.executable).with_name("vmmem"), "info").stdout.splitlines()
    facts = {line[:15].strip(): line[16:] for line in lines}
    assert facts["vmmem"].startswith(vmmem.__version__)
    assert {"Python", "numpy", "cpu", "cuda:0", "page moving"} <= set(facts)
    without = command("info", env=os.environ | {"VMMEM_HUGE_PAGES": "0"}).stdout
    always = "[always]" in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text()
    assert always or "huge pages      not available" in without


# ---- replay, report and plan ----


def test_replay():
    fits = command("replay", "trace.csv", "--allocator", "naive", "--limit", "4MiB")
    assert fits.returncode == 0
    assert "peak reserved  3,145,828 bytes" in fits.stdout
    refused = command("replay", "trace.csv", "--limit", "3MiB")
    assert refused.returncode == 1
    assert "does not fit: there is no room for buffer 'a'" in refused.stdout
    assert "(6.0 MiB) with no limit" in refused.stdout


def test_plan_repeats_the_rows_with_offsets():
    rows = "note,Size,start,end,id,offset\n"
    rows += "x; y,3145728,0,1,a,0\n,100,1,2,b,3145728\n,3145728,2,3,c,0\n"
    assert command("plan", "trace.csv").stdout == rows
    result = command(
        "plan", "trace.csv", "--capacity", "4MiB", "--alignment", "64", "-o", "out.csv", "--json"
    )
    assert (result.returncode, Path("out.csv").read_text()) == (0, rows)
    assert json.loads(result.stdout) == {
        "capacity": 4 * MIB,
        "status": "fits",
        "fits": True,
        "size": 3 * MIB + 128,
        "lower_bound": 3 * MIB + 128,
        "optimal": True,
        "offsets": {"a": 0, "b": 3 * MIB, "c": 0},
    }
    assert command("plan", "/dev/stdin", input=rows).stdout == rows


def test_a_plan_that_does_not_fit_writes_nothing():
    hard = Lifetimes(too_hard_to_plan())
    hard.save("hard.csv")
    never = command("plan", "trace.csv", "--capacity", "3MiB", "-o", "out.csv")
    late = command(
        "plan", "hard.csv", "--capacity", hard.peak_live_bytes, "--time-limit", 0, "-o", "out.csv"
    )
    assert (never.returncode, late.returncode) == (1, 3)
    assert "cannot fit" in never.stderr
    assert "ran out of time" in late.stderr
    assert not Path("out.csv").exists()


def test_plan_shows_progress_on_a_terminal_and_stops_at_ctrl_c():
    Lifetimes(too_hard_to_plan()).save("hard.csv")
    ours, theirs = pty.openpty()
    words = [
        sys.executable,
        "-m",
        "vmmem",
        "plan",
        "hard.csv",
        "--time-limit",
        "inf",
        "-o",
        "out.csv",
    ]
    with subprocess.Popen(
        words, stderr=theirs, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        os.close(theirs)
        first = os.read(ours, 1000)
        process.send_signal(signal.SIGINT)
    os.close(ours)
    assert b"over the lower bound" in first
    assert process.returncode == 130
    assert not Path("out.csv").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("plan bad.csv", "bad.csv, line 6: size '-1' is negative"),
        ("replay bad.csv", "bad.csv, line 6"),
        ("report bad.csv", "bad.csv, line 6"),
        ("replay absent.csv", "absent.csv: No such file"),
        ("plan .", "Is a directory"),
        ("plan trace.csv --capacity lots", "'lots' is not a size"),
        ("plan trace.csv --alignment 0", "at least 1"),
        ("plan trace.csv --time-limit nan", "not a number of seconds"),
        ("plan trace.csv -o absent/out.csv", "its folder is missing"),
        ("report trace.csv -o trace.csv", "would replace the trace"),
        ("run", "name a script"),
        ("run absent.py", "absent.py: No such file"),
        ("run -c", "name a script"),
        ("run .", "a folder with no __main__.py"),
        ("run --limit 1MiB trace.csv", "below the pool's page"),
        ("run --cache-limit lots true", "'lots' is not a size"),
        ("run --decay soon true", "not a number of seconds"),
        ("run --decay inf true", "say none"),
        ("run --stats trace.csv true", "is not a file from --stats"),
        ("run --stats absent/stats true", "its folder is missing"),
        ("run --stats out --trace out true", "need a file each"),
        ("run --stacks true", "--stacks needs --trace"),
        ("run --trace out --trace-memory 1 true", "must be at least"),
    ],
)
def test_bad_input(words, message):
    Path("bad.csv").write_text(TRACE + ";-1;0;1;d")
    result = command(*words.split())
    assert result.returncode == 2
    assert message in result.stderr
    assert sorted(os.listdir()) == ["bad.csv", "trace.csv"]
