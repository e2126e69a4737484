"""What a journal keeps of a long run, and what is left of it after a kill or damage."""

import contextlib
import gzip
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support import KIB, MIB, TESTS, run_python

import vmmem
from vmmem.lifetimes import journal_tables
from vmmem.lifetimes.journal_names import NOTE
from vmmem.native.binding import call_for_pointer, lib
from vmmem.tracing import label, load, record


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def everything_about(buffers):
    return [(*b, b.freed, b.stack, b.lower_time, b.upper_time) for b in buffers]


def test_wall_time_and_the_blocks_that_were_never_freed(pool):
    with record(pool) as trace:
        moments = [time.time()]
        first, kept = pool.empty(1), pool.empty(2)
        for step in range(2):
            time.sleep(0.005)
            moments.append(time.time())
            time.sleep(0.005)
            first = None if step == 0 else first
    moments.append(time.time())
    freed, live = trace
    assert (freed.freed, live.freed, live.upper, live.size) == (True, False, 3, kept.nbytes)
    assert moments[0] - 0.001 < freed.lower_time <= live.lower_time < moments[1]
    assert moments[1] < freed.upper_time < moments[2] < live.upper_time < moments[3] + 0.001


@pytest.mark.parametrize(("seed", "room"), [(0, 1), (1, 7), (2, 100), (3, 1023), (4, 1500)])
def test_a_long_run_keeps_its_peak_and_its_latest_events(pool, seed, room, monkeypatch):
    monkeypatch.setattr(journal_tables, "_SAMPLES_IN_A_PART", 8)
    dice, arrays = random.Random(seed), {}
    spike = dice.randrange(1000, 4000)

    def work():
        with record(pool) as whole, record(pool, max_bytes=64 * room, stacks=True) as trace:
            for step in range(6000):
                size = dice.randrange(1000) * (50 if spike < step < spike + 30 else 1)
                with label(f"step {step}"):
                    arrays[int(dice.paretovariate(0.5)) % 1500] = pool.empty(size, "uint8")
        return whole.lifetimes, trace

    with pytest.warns(RuntimeWarning, match="keeps the peak"):
        whole, trace = work()
    peak = int(whole.live_bytes().argmax())
    latest = np.sort(whole.upper[whole.freed])[-room]
    expected = [b for b in whole if b.upper >= latest or b.lower <= peak < b.upper]
    assert list(trace) == expected
    assert trace.lifetimes.peak_live_bytes == whole.peak_live_bytes
    assert trace.missed == 2 * (len(whole) - len(expected)) > 0
    start = trace.lifetimes.coverage.complete_from
    assert [b for b in whole if b.upper > start] == [b for b in trace if b.upper > start]
    trace.save("trace.csv.gz")
    assert everything_about(load("trace.csv.gz")) == everything_about(trace)
    assert load("trace.csv.gz").coverage == trace.lifetimes.coverage


def test_a_recording_that_just_fits_misses_nothing(pool, recwarn):
    with record(pool, max_bytes=KIB) as trace:
        for _ in range(16):
            pool.empty(1)
    assert (len(trace), trace.missed, len(recwarn)) == (16, 0, 0)


def test_the_file_s_pages_do_not_stay_in_memory():
    code = """
        pool = vmmem.PooledAllocator("cpu")
        with vmmem.tracing.record(pool) as trace:
            before = process_bytes("RssFile") + process_bytes("RssShmem")
            for _ in range(400_000):
                pool.empty(1)
            print((process_bytes("RssFile") + process_bytes("RssShmem") - before) // MIB)
    """
    assert int(run_python(code)) < 12  # of the 24 MiB that were written


# ---- a path ----


def test_a_trace_with_a_path_can_be_read_there_at_any_time(pool):
    Path("trace.csv").write_text("id,lower,upper,size\nearlier,0,1,1\n")
    with record(pool, path="trace.csv", stacks=True) as trace:
        assert len(load("trace.csv")) == 0
        kept = pool.empty(3, "uint8")
        for name in "trace.csv", "trace.csv.journal":
            assert [(b.size, b.freed) for b in load(name)] == [(kept.nbytes, False)]
            assert not load(name).coverage.ended
    assert os.listdir() == ["trace.csv"]
    assert everything_about(load("trace.csv")) == everything_about(trace)
    assert load("trace.csv").coverage.ended


def test_a_stored_journal_of_a_killed_process_still_loads():
    Path("t.csv").write_text("vmmem trace, version 2: unfinished\n")
    stored = (TESTS / "data/journal-format-1.gz").read_bytes()
    Path("t.csv.journal").write_bytes(gzip.decompress(stored))
    kept, dropped = trace = load("t.csv")
    assert not trace.coverage.ended
    assert (kept.size, kept.alignment, kept.label, kept.freed) == (4096, 256, "weights", False)
    assert kept.stack == (("<stdin>", 6, "main"), ("<stdin>", 9, "<module>"))
    assert (dropped.lower, dropped.upper, dropped.size, dropped.freed) == (1, 2, 100, True)
    assert (dropped.lower_time, dropped.upper_time) == (1798622085.100014, 1798622085.100015)


def test_a_c_program_s_journal_and_note(pool):
    journal = call_for_pointer(lib.vmmem_journal_start, pool.handle, b"trace.csv", MIB, 0x2)
    assert os.listdir() == []
    pool.empty(3, "uint8")
    lib.vmmem_journal_end(journal)
    assert Path("trace.csv").read_text() == NOTE
    assert (load("trace.csv").size.tolist(), load("trace.csv").coverage.ended) == ([3], True)

    Path("trace.csv").write_text("id,lower,upper,size\nearlier,0,1,1\n")
    with pytest.warns(RuntimeWarning, match="did not replace trace.csv"):
        assert load("trace.csv").ids == ["earlier"]
    Path("trace.csv").write_text(NOTE)
    os.unlink("trace.csv.journal")
    with pytest.raises(vmmem.InvalidValueError, match=r"trace.csv.journal, is missing"):
        load("trace.csv")


def test_a_file_of_the_user_s_is_not_taken_for_a_journal(pool):
    Path("trace.csv.journal").write_text("dear diary")
    with pytest.raises(ValueError, match="is not a journal"), record(pool, path="trace.csv"):
        pass
    with pytest.raises(ValueError, match="File exists"):
        call_for_pointer(lib.vmmem_journal_start, pool.handle, b"trace.csv", MIB, 0)
    assert {path.name: path.read_text() for path in Path().iterdir()} == {
        "trace.csv.journal": "dear diary"
    }


# ---- kills ----

# Each block's size follows from its number, so any trace of this program can be checked.
CHURN = """
import collections, itertools, vmmem
pool, live = vmmem.PooledAllocator("cpu"), collections.deque(maxlen=50)
with vmmem.tracing.record(pool, path="trace.csv", max_bytes=64 * 3000, stacks=True):
    for number in itertools.count():
        live.append(pool.empty(10**6 if number == 5000 else number % 997, "uint8"))
        if number == 20_000:
            print(flush=True)
"""


def check_churn(table):
    numbers = np.array(table.ids, np.int64)
    assert (table.size == np.where(numbers == 5000, 10**6, numbers % 997)).all()
    assert table.peak_live_bytes > 10**6
    assert np.count_nonzero(~table.freed) in (50, 51)
    latest = numbers[table.upper > table.coverage.complete_from]
    assert (np.diff(latest) == 1).all()
    assert {table.stacks[number] for number in table.stack_numbers} == {
        (("<string>", 6, "<module>"),)
    }
    return len(latest)


def test_a_process_may_stop_between_any_two_stores():
    with subprocess.Popen([sys.executable, "-c", CHURN], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            for _ in range(100):  # A stopped process has left just what a killed one would.
                process.send_signal(signal.SIGSTOP)
                os.waitpid(process.pid, os.WUNTRACED)
                assert check_churn(load("trace.csv")) >= 3000
                process.send_signal(signal.SIGCONT)
                time.sleep(0.001)
            for _ in range(20):
                check_churn(load("trace.csv"))
        finally:
            process.kill()
    assert check_churn(load("trace.csv")) >= 3000


def test_a_damaged_journal_gives_an_error_or_true_blocks(pool):
    with record(pool, path="trace.csv", stacks=True), label("name"):
        kept = [pool.empty(size, "uint8") for size in range(1500)][::2]
        intact = Path("trace.csv.journal").read_bytes()
    true, dice = {(b.id, b.lower, b.size) for b in load("trace.csv")}, random.Random(len(kept))
    written = np.flatnonzero(np.frombuffer(intact, np.uint8))
    for trial in range(150):
        damaged = bytearray(intact[: dice.randrange(len(intact))] if trial % 3 == 0 else intact)
        for place in [dice.randrange(16, 80), *dice.choices(written, k=20)][trial % 2 :]:
            damaged[place : place + 1] = dice.randbytes(1)
        Path("damaged").write_bytes(damaged)
        with contextlib.suppress(vmmem.InvalidValueError):
            table = load("damaged")
            assert set(zip(table.ids, table.lower, table.size, strict=True)) <= true
            assert (table.upper > table.lower).all()


# ---- what the program does meanwhile ----


def test_a_forked_child_has_a_trace_of_its_own(tmp_path):
    code = f"""
        with vmmem.tracing.record(path={str(tmp_path / "trace.csv")!r}) as trace:
            before = vmmem.empty(1, "uint8")
            if not (child := os.fork()):
                del before
                print(len(trace), end=" ")
                vmmem.empty(2, "uint8")
            else:
                os.wait()
                vmmem.empty(3, "uint8")
        print([(buffer.size, buffer.freed) for buffer in trace])
    """
    assert run_python(code) == "0 [(2, True)]\n[(1, False), (3, True)]\n"
    assert load("trace.csv").size.tolist() == [1, 3]


def test_the_program_may_close_the_journal_s_descriptor(tmp_path):
    code = f"""
        os.chdir({str(tmp_path)!r})
        with vmmem.tracing.record(path="trace.csv"):
            os.closerange(3, 200)
            mine = [os.open("mine", os.O_RDWR | os.O_CREAT) for _ in range(200)]
            for _ in range(5000):
                vmmem.empty(1)
        print(len(list(map(os.fstat, mine))))
    """
    assert run_python(code) == "200\n"
    assert (len(load("trace.csv")), os.path.getsize("mine")) == (5000, 0)


def test_a_file_that_cannot_grow_never_stops_the_program():
    code = """
        import warnings
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, -1))
        for keep in False, True:
            with warnings.catch_warnings(record=True) as heard, vmmem.tracing.record() as trace:
                kept = [(vmmem.empty(1), None)[not keep] for _ in range(10_000)]
            print(len(trace), trace.missed, str(heard[0].message)[:20])
    """
    assert run_python(code).splitlines() == [
        "3070 13860 the trace is full, s",
        "3069 6931 the trace ends early",
    ]


def test_small_traces_keep_no_descriptor(pool):
    before, traces = len(os.listdir("/proc/self/fd")), []
    for size in range(50):
        with record(pool) as trace:
            pool.empty(size, "uint8")
        traces.append(trace)
    assert len(os.listdir("/proc/self/fd")) <= before
    assert [buffer.size for trace in traces for buffer in trace] == list(range(50))
