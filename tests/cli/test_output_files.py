"""What the commands may replace, and what they do when an output cannot be written."""

import gzip
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support import TESTS, run

from vmmem.lifetimes import Lifetimes, load

TRACE = "id,lower,upper,size\na,0,2,64\nb,1,3,32\n"
PLAN = "id,lower,upper,size,offset\na,0,2,64,0\nb,1,3,32,64\n"
APP = "import numpy; numpy.ones(1000); print('ran')\n"

# Each command's line, and how its output begins.
WRITERS = {
    "run": ("vmmem run --trace {} quiet.py", "id,lower,upper,size,"),
    "plan": ("vmmem plan trace.csv -o {}", PLAN),
    "report": ("vmmem report trace.csv -o {}", "<!doctype html>"),
}


@pytest.fixture(autouse=True)
def _with_files(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    Path("trace.csv").write_text(TRACE)
    Path("plan.csv").write_text(PLAN)
    Path("app.py").write_text(APP)
    Path("quiet.py").write_text("import numpy; numpy.ones(1000)")


def shell(line, **options):
    script = f'vmmem() {{ "$0" -P -m vmmem "$@"; }}; set -o pipefail; {line}'
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    result = subprocess.run(
        ["bash", "-c", script, sys.executable], text=True, timeout=600, **options
    )
    assert "vmmem/cli" not in (result.stderr or "")
    return result


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused(line, message):
    before, result = files(), shell(line)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert files() == before


# ---- what may be replaced ----


@pytest.mark.parametrize(
    "line",
    [
        "vmmem plan plan.csv -o plan.csv",
        "vmmem plan plan.csv -o absent/../plan.csv",
        'vmmem plan symbolic -o "$PWD/plan.csv"',
        "vmmem plan plan.csv -o symbolic",
        "vmmem plan plan.csv -o hard",
        "vmmem plan /dev/stdin -o plan.csv < plan.csv",
        "vmmem plan plan.csv -o /dev/stdout >> plan.csv",
        "vmmem run --trace app.py app.py",
        "vmmem run --trace trace.csv app.py ./trace.csv",
        "vmmem run --trace trace.csv app.py --data=trace.csv",
        "vmmem run --trace trace.csv app.py -dtrace.csv",
        "vmmem run --trace trace.csv -m app --data plan.csv,trace.csv",
        "vmmem run --trace trace.csv app.py < trace.csv",
    ],
)
def test_no_command_replaces_its_input(line):
    os.symlink("plan.csv", "symbolic")
    os.link("plan.csv", "hard")
    assert_refused(line, "would replace")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("vmmem run --trace app.py data.csv", "app.py exists and is not a recorded trace"),
        ("vmmem run --trace data.csv app.py", "is not a recorded trace"),
        ("vmmem run --trace data.gz app.py", "is not a recorded trace"),
        ("vmmem run --trace plan.csv app.py", "is not a recorded trace"),
        ("vmmem run --trace __init__.py app.py", "is not a recorded trace"),
        ("vmmem run --trace absent/../data.csv app.py", "is not a recorded trace"),
        ("vmmem run --trace data.csv/ app.py", "Not a directory"),
        ("vmmem run --trace '' app.py", "is a folder"),
        ("vmmem plan plan.csv -o trace.csv", "is not a plan"),
        ("vmmem plan trace.csv -o app.py", "is not a plan"),
        ("vmmem plan trace.csv -o damaged.gz", "is not a plan"),
        ("vmmem plan trace.csv -o loop", "symbolic links"),
        ("vmmem plan trace.csv -o new/", "is a folder"),
        ("vmmem report trace.csv", "report.html exists and is not a vmmem report"),
        ("vmmem report trace.csv -o plan.csv", "is not a vmmem report"),
        ("vmmem run --trace /dev/fd/9 app.py", "not open for writing"),
        ("vmmem plan trace.csv -o /dev/stdin < data.csv", "not open for writing"),
    ],
)
def test_no_command_replaces_a_file_of_another_kind(line, message):
    Path("data.csv").write_text("id,start,end,size\ngene,1,5,4\n")
    Path("data.gz").write_bytes(gzip.compress(b"x,y\n1,2\n"))
    Path("damaged.gz").write_bytes(b"\x1f\x8b\x08" + b"\xff" * 50)
    Path("report.html").write_text('<!doctype html>\n<html lang="en">\n<title>Mine</title>')
    Path("__init__.py").touch()
    os.symlink("loop", "loop")
    assert_refused(line, message)


@pytest.mark.parametrize("name", ["out", "out.gz"])
@pytest.mark.parametrize("writer", WRITERS)
def test_an_empty_file_and_an_earlier_output_are_replaced(writer, name):
    Path(name).touch()
    for _ in range(2):
        os.utime(name, (0, 0))
        assert shell(WRITERS[writer][0].format(name)).returncode == 0
        assert os.path.getmtime(name) > 0


def test_outputs_with_optional_columns_are_recognised():
    Lifetimes([("a", 0, 1, 8, 64, None, "=x")]).save("labelled.csv")
    Path("stored.csv").write_bytes((TESTS / "data/plan-format-1.csv").read_bytes())
    line = "vmmem plan labelled.csv -o stored.csv && vmmem run --trace labelled.csv app.py"
    assert shell(line).returncode == 0
    assert load("stored.csv").labels == ["=x"]
    assert 8000 in load("labelled.csv").size


def test_a_file_that_the_program_writes_is_not_replaced_by_the_trace():
    Path("app.py").write_text("open('out', 'w').write('results')")
    result = shell("vmmem run --trace out app.py")
    assert (result.returncode, Path("out").read_text()) == (2, "results")
    assert "the trace was not saved" in result.stderr


# ---- descriptors and pipes ----


@pytest.mark.parametrize("writer", WRITERS)
def test_standard_output_is_appended_to(writer):
    line, start = WRITERS[writer]
    Path("log").write_text("earlier\n")
    assert shell(line.format("/dev/stdout") + " >> log").returncode == 0
    assert Path("log").read_text().startswith("earlier\n" + start)


@pytest.mark.parametrize(
    "output",
    [
        "/dev/stdout >&3",
        "/dev/stderr 2>&3",
        "/dev/fd/3",
        "/proc/self/fd/3",
        "/proc/thread-self/fd/3",
        "//dev/./fd/../fd/3",
        "link",
    ],
)
def test_a_descriptor_is_written_between_earlier_and_later_lines(output):
    os.symlink("/dev/fd/3", "link")
    shell(f"exec 3> log; echo earlier >&3; vmmem plan trace.csv -o {output}; echo later >&3")
    text = Path("log").read_text()
    assert text.startswith("earlier\n" + PLAN)
    assert text.endswith("\nlater\n")


def test_a_descriptor_of_another_process_is_appended_to():
    Path("log").write_text("earlier\n")
    with open("log", "a") as log:
        shell(f"vmmem plan trace.csv -o /proc/{os.getpid()}/fd/{log.fileno()}")
    assert Path("log").read_text() == "earlier\n" + PLAN


def test_pipes_and_sockets():
    assert shell("vmmem plan trace.csv -o /dev/stdout").stdout == PLAN
    assert shell("mkfifo fifo; cat fifo & vmmem plan trace.csv -o fifo; wait").stdout == PLAN
    ours, theirs = socket.socketpair()
    with ours, theirs:
        assert shell("vmmem plan trace.csv -o /dev/stdout", stdout=theirs).returncode == 0
        assert ours.recv(1000).decode() == PLAN


def test_a_pipe_that_does_not_block_gets_everything():
    program = """import os, vmmem
os.set_blocking(1, False)
vmmem.lifetimes.Lifetimes((i, 0, 1, 1, 1, None, "x" * 10**5) for i in range(100)).save("/dev/fd/1")
"""
    assert run(sys.executable, "-c", program).stdout.count("x") == 10**7


def test_saving_from_python_appends_after_what_was_printed():
    Path("app.py").write_text("""import vmmem
print("before")
vmmem.planning.plan(vmmem.lifetimes.load("trace.csv")).save("/dev/stdout")
print("after")
""")
    Path("log").write_text("earlier\n")
    shell('"$0" app.py >> log')
    assert Path("log").read_text() == f"earlier\nbefore\n{PLAN}after\n"


# ---- outputs that fail ----


@pytest.mark.parametrize("writer", WRITERS)
def test_a_failed_write_fails_the_command_and_keeps_the_earlier_output(writer):
    line = WRITERS[writer][0]
    full = shell(line.format("/dev/full"))
    assert full.returncode == 2
    assert "/dev/full: No space left on device" in full.stderr
    assert shell(line.format("out")).returncode == 0
    assert_refused("ulimit -f 0; " + line.format("out"), "out: File too large")


@pytest.mark.parametrize(
    ("ending", "status"), [("", 2), ("sys.exit()", 2), ("sys.exit(256)", 2), ("sys.exit(7)", 7)]
)
def test_the_program_ends_in_full_when_its_trace_is_lost(ending, status):
    Path("app.py").write_text(f"""import atexit, sys, threading
unflushed = open("results", "w")
atexit.register(unflushed.write, "handler")
threading.Thread(target=lambda: (threading.main_thread().join(), unflushed.write("thread"))).start()
{ending}
""")
    assert shell("vmmem run --trace /dev/full app.py").returncode == status
    assert Path("results").read_text() == "threadhandler"


@pytest.mark.parametrize(
    "words", ["plan trace.csv", "plan trace.csv --json", "replay trace.csv", "info", "--help"]
)
def test_a_standard_output_that_cannot_be_written_gets_one_line(words):
    reader, writer = os.pipe()
    os.close(reader)
    results = [shell(f"vmmem {words} {redirection}") for redirection in (">&-", "> /dev/full")]
    results.append(shell(f"vmmem {words}", stdout=writer))
    os.close(writer)
    assert [result.returncode for result in results] == [2, 2, 141]
    for result in results:
        (line,) = result.stderr.splitlines()
        assert "error: standard output: " in line


def test_a_standard_output_that_cannot_encode_an_id_gets_one_line():
    Path("trace.csv").write_text(TRACE + "é,0,1,1", "utf-8")
    result = shell("PYTHONIOENCODING=ascii vmmem plan trace.csv")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)


@pytest.mark.parametrize("writer", WRITERS)
def test_a_command_that_writes_a_file_needs_no_standard_streams(writer):
    line, start = WRITERS[writer]
    assert shell(line.format("out") + " <&- >&- 2>&-").returncode == 0
    assert Path("out").read_text().startswith(start)


@pytest.mark.parametrize("redirection", ["2>&-", "2> /dev/full"])
def test_a_standard_error_that_cannot_be_written_changes_nothing_else(redirection):
    planned, failed, traced = (
        shell(f"vmmem {words} {redirection}")
        for words in ("plan trace.csv", "plan absent.csv", "run --trace out app.py")
    )
    assert (planned.returncode, planned.stdout) == (0, PLAN)
    assert (failed.returncode, failed.stdout) == (2, "")
    assert (traced.returncode, traced.stdout) == (0, "ran\n")
    assert 8000 in load("out").size


# ---- a program that closes or reuses descriptors ----


@pytest.mark.parametrize(
    ("change", "is_reported"),
    [
        ("os.close(2); os.open('mine', os.O_WRONLY)", True),
        ("os.dup2(os.open('mine', os.O_WRONLY), 2)", True),
        ("sys.stderr.close()", True),
        ("os.closerange(2, 200); [os.open('mine', os.O_WRONLY) for _ in range(200)]", False),
    ],
)
def test_messages_stay_out_of_the_program_s_files(change, is_reported):
    Path("mine").touch()
    Path("onnxruntime.py").write_text("__version__ = '0.5'")
    Path("app.py").write_text(f"import os, sys; {change}; import onnxruntime")
    result = shell("vmmem run --trace out app.py")
    assert (result.returncode, Path("mine").read_text()) == (0, "")
    assert ("peak live" in result.stderr) == ("is not supported" in result.stderr) == is_reported


@pytest.mark.parametrize(("end", "status"), [(2, 0), (200, 2)])
def test_the_trace_stays_out_of_the_program_s_files(end, status):
    Path("mine").touch()
    Path("app.py").write_text(
        f"import os; os.closerange(1, {end}); [os.open('mine', os.O_WRONLY) for _ in range(200)]"
    )
    result = shell("vmmem run --trace /dev/stdout app.py")
    assert (result.returncode, Path("mine").read_text()) == (status, "")
    assert result.stdout.startswith("id,lower") == (status == 0)


def test_a_forked_child_holds_no_extra_descriptor():
    Path("app.py").write_text("""import os
os.wait() if os.fork() else print(os.listdir("/proc/self/fd"))
""")
    assert shell("vmmem run --trace /dev/stderr app.py").stdout == shell('"$0" app.py').stdout
