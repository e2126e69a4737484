"""``vmmem report --text``, and the rules that it shares with the page."""

import io
import os
import sys
import time
from pathlib import Path

import pytest
from support import MIB

import vmmem
from vmmem import cli
from vmmem.lifetimes import Lifetime, Lifetimes
from vmmem.lifetimes.stacks import NATIVE_THREAD, Frame
from vmmem.lifetimes.table import Coverage
from vmmem.tracing.libraries import is_library_file
from vmmem.tracing.reporting import layout, source

LINEAR = Frame("/env/lib/python3.12/site-packages/torch/nn/linear.py", 134, "forward")
RUNPY = Frame("<frozen runpy>", 88, "_run_code")
YEAR_2100 = 4_102_444_800


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("app.py").write_text("kept = load()\n\tout = model(x)\ntrain()\n")


def line(number, function="main"):
    return Frame(os.path.abspath("app.py"), number, function)


def timed(name, lower, upper, size, *stack, began=YEAR_2100, **more):
    """A buffer in a trace whose steps are a second apart."""
    times = {"lower_time": began + lower, "upper_time": began + upper}
    return Lifetime(name, lower, upper, size, stack=stack, **times, **more)


def training():
    return [
        timed("kept", 0, 7, 3 * MIB, line(1), RUNPY, freed=False),
        timed("first", 1, 4, 4 * MIB, LINEAR, line(2, "step"), line(3), RUNPY, label="forward"),
        timed("second", 2, 5, MIB, line(2, "step"), line(3), RUNPY),
        timed("scratch", 3, 6, 2 * MIB, Frame(NATIVE_THREAD, 0, "worker")),
    ]


@pytest.fixture
def report(capsys):
    def report(buffers, *options, status=0):
        Lifetimes.of(buffers).save("trace.csv")
        assert cli.main(["report", "trace.csv", *options]) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return report


def test_the_peak_and_the_end_are_printed_by_line(report, monkeypatch):
    monkeypatch.setattr(layout, "replay", None)
    assert report(training(), "--text") == (
        "Live at the peak: 10.0 MiB in 4 blocks (step 3, 3.000 s in, 2100-01-01 00:00:03.000 UTC)\n"
        "        Size   Share  Blocks  Line\n"
        "     5.0 MiB   50.0%       2  app.py:2 in step\n"
        "                                out = model(x)\n"
        "                                - 4.0 MiB through torch/nn/linear.py:134 in forward\n"
        "                                - labels: forward\n"
        "     3.0 MiB   30.0%       1  app.py:1 in main\n"
        "                                kept = load()\n"
        "     2.0 MiB   20.0%       1  native thread worker\n"
        "\n"
        "Live at the end: 3.0 MiB in 1 block (step 7, 7.000 s in, 2100-01-01 00:00:07.000 UTC)\n"
        "        Size   Share  Blocks  Line\n"
        "     3.0 MiB  100.0%       1  app.py:1 in main\n"
        "                                kept = load()\n"
    )
    assert sorted(os.listdir()) == ["app.py", "trace.csv"]


def test_text_and_a_page_can_be_had_at_once_and_without_source(report):
    text = report(training(), "--text", "--no-source", "-o", "out.html")
    for output in text, Path("out.html").read_text():
        assert "app.py:2 in step" in output
        assert "model(x)" not in output


def test_the_lines_that_are_not_printed_are_summed(report):
    last = report(training(), "--text", "--lines", "1", "--at", "peak").splitlines()[-1]
    assert last == "     5.0 MiB   50.0%       2  (2 more lines)"


def test_other_moments_are_named_by_step_or_by_seconds(report):
    text = report(training(), "--text", "--at", "4", "--at", "1.5s", "--at", "7")
    assert [heading.split(" (")[0] for heading in text.splitlines() if heading[:4] == "Live"] == [
        "Live at step 4: 6.0 MiB in 3 blocks",
        "Live at 1.5 s: 7.0 MiB in 2 blocks",
        "Live at step 7: 3.0 MiB in 1 block",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--text --at 8", "the trace ends at step 7"),
        (f"--text --at {10**30}", "the trace ends at step 7"),
        ("--text --at 9s", "the trace lasts 7.000000 s"),
        ("--at 3", "need --text"),
        ("--lines 3", "need --text"),
    ],
)
def test_a_moment_that_cannot_be_shown_is_refused(report, options, message):
    assert message in report(training(), *options.split(), status=2)


@pytest.mark.parametrize("option", ["--at=soon", "--at=-1", "--at=nans", "--lines=0"])
def test_a_malformed_option_is_refused(report, capsys, option):
    with pytest.raises(SystemExit):
        report(training(), "--text", option)
    assert " is not " in capsys.readouterr().err


def test_what_the_recording_lacks_is_said_and_never_summed(report):
    buffers = [timed("peak", 5, 9, 9 * MIB, line(1)), timed("late", 90, 99, MIB, line(2))]
    table = Lifetimes(buffers)._with(coverage=Coverage(70, 80, ended=False))
    text = report(table, "--text", "--at", "5", "--at", "85")
    assert text.startswith("The trace is unfinished")
    assert "missed 70 allocations and frees before step 80" in " ".join(text.split())
    assert "Live at step 5: 9.0 MiB" in text
    assert "Live at step 85: 0 B" in text
    for when in "6", "79", "2s":
        assert "every step from 80 on" in report(table, "--text", "--at", when, status=2)


def test_a_trace_without_stacks_is_grouped_by_label(report):
    buffers = [Lifetime("a", 2, 5, 300, label="x"), ("b", 3, 5, 100)]
    text = report(buffers, "--text")
    assert "300 B   75.0%       1  x\n       100 B   25.0%       1  (no label)\n" in text
    assert "Its last step ends 2 blocks of 400 B" in text
    assert "--stacks" in text
    assert "stacks=True" in text
    assert "no wall times" in report(buffers, "--text", "--at", "1s", status=2)
    assert "begins at step 2" in report(buffers, "--text", "--at", "1", status=2)
    assert report([], "--text").count("0 B in 0 blocks") == 2


def test_a_stack_of_only_library_frames_counts_for_its_innermost(report):
    text = report([timed("a", 0, 1, 2, LINEAR, RUNPY), timed("b", 0, 1, 1)], "--text")
    assert "1  torch/nn/linear.py:134 in forward\n         1 B   33.3%       1  (no stack)" in text


def test_a_report_and_a_summary_agree_on_which_files_are_a_library_s(pool):
    def summary_names_the_caller(file):
        with vmmem.tracing.record(pool, stacks=True):
            kept = eval(compile("pool.empty(1)", file, "eval"), {"pool": pool})
            return f"{kept.data_ptr:#x}  {file}:1" not in pool.summary()

    libraries = ["/e/site-packages/a.py", "/usr/dist-packages/a.py", "/usr/lib/python311.zip/a.py"]
    libraries += ["/usr/lib64/python3.12/os.py", "<frozen os>"]
    own = ["/home/my-site-packages/a.py", "/lib/python/a.py", "<string>", "/a/<frozen b.py"]
    assert list(filter(is_library_file, libraries + own)) == libraries
    assert list(filter(summary_names_the_caller, libraries + own)) == libraries


def test_nothing_in_a_trace_can_act_on_the_terminal(report, monkeypatch):
    hostile = "é\x1b[2J\x9b\r\n\u202e\u2028\udc80"
    Path("app.py").write_text("x = 'é\x1b[2J\x9b\u202e\x0c'", "utf-8")
    buffers = [
        timed("a", 0, 1, 2, Frame(f"/e/site-packages/{hostile}", 1, hostile), line(1)),
        timed("b", 0, 1, 1, Frame(f"/{hostile}\0.py", 1, hostile * 1000), label=hostile),
    ]
    text = report(buffers, "--text")
    assert text.replace("\n", "").isprintable()
    assert r"labels: é\x1b[2J\x9b\r\n\u202e\u2028\udc80" in text
    assert r"x = 'é\x1b[2J\x9b\u202e\x0c'" in text
    assert len(text) < 2000

    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    report(buffers, "--text")
    assert rb"labels: \xe9\x1b" in sys.stdout.buffer.getvalue()


def test_only_modest_python_files_are_read(report):
    Path("notes.txt").write_text("secret")
    os.symlink("notes.txt", "link.py")
    Path("large.py").write_text("secret\n" + "#" * source.LARGEST_FILE)
    Path("relative.py").write_text("secret")
    Path("latin.py").write_bytes(b"# coding: latin-1\n# caf\xe9")
    Path("odd.py").write_text("# secret, coding: rot13")
    os.mkfifo("pipe.py")
    os.mkdir("folder.py")
    os.symlink("app.py", "alias.py")
    files = [*map(os.path.abspath, [*os.listdir(), "absent.py"]), "relative.py"]
    files.remove(os.path.abspath("relative.py"))
    buffers = [timed(file, 0, 1, 1, Frame(file, 1, "f")) for file in files]
    buffers.append(timed("latin", 0, 1, 1, Frame(os.path.abspath("latin.py"), 2, "f")))
    text = report([*buffers, timed("beyond", 0, 1, 1, line(99))], "--text", "--lines", "99")
    assert "secret" not in text
    assert text.count("kept = load()") == 2
    assert "# café" in text


@pytest.mark.parametrize("keeps_its_mtime", [False, True])
def test_a_file_that_changed_after_the_trace_began_is_not_quoted(report, keeps_its_mtime):
    if keeps_its_mtime:
        os.utime("app.py", (0, 0))
    text = report([timed("a", 0, 99, 1, line(1), began=time.time() - 9)], "--text")
    assert "kept = load()" not in text
    assert "1 file that changed after the trace began: app.py" in text
