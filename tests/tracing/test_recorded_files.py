"""Version 2 of the format: times, stacks and coverage."""

import csv
import gzip
import random
import tracemalloc

import pytest
from support import TESTS, command

import vmmem
from vmmem.cli import outputs
from vmmem.lifetimes import Lifetime, Lifetimes, load
from vmmem.lifetimes.rows import is_formula
from vmmem.lifetimes.saving import Layout, save_parts
from vmmem.lifetimes.stacks import NATIVE_THREAD, Frame
from vmmem.lifetimes.table import NO_TIME, Coverage

STORED = TESTS / "data/trace-format-2.csv"
START = 1798611442.25
STEP = (Frame("/app/net.py", 7, "forward"), Frame("<string>", 1, "f"), Frame("/app/net.py", 9, "g"))
WORKER = (Frame(NATIVE_THREAD, 0, "pool 1, idle"),)
BUFFERS = [
    Lifetime("0", 0, 3, 4096, stack=STEP, lower_time=START, upper_time=START + 0.5),
    Lifetime("1", 1, 9, 100, 4096, stack=WORKER, freed=False, lower_time=START + 0.25),
    Lifetime("2", 6, 8, 64, label="=x", stack=STEP, lower_time=START + 1, upper_time=START + 2),
    Lifetime("3", 7, 9, 8, freed=False, lower_time=START + 1.5, upper_time=START + 3),
]
TABLE = Lifetimes(BUFFERS)._with(coverage=Coverage(missed=2, complete_from=6, ended=False))


def contents(table):
    rows = [(*b, b.stack, b.freed, b.lower_time, b.upper_time) for b in table]
    return sorted(rows), table.coverage


@pytest.fixture
def path(tmp_path):
    return tmp_path / "t.csv"


def test_a_stored_trace_keeps_opening_and_is_what_we_write(path):
    assert contents(load(STORED)) == contents(TABLE)
    TABLE.save(path)
    assert path.read_text() == STORED.read_text()


def test_columns_of_a_users_own_are_still_ignored(path):
    path.write_text("id,lower,upper,size,stack,freed,time,frames,info\na,0,1,8,x,no,noon,y,z\n")
    assert contents(load(path)) == contents(Lifetimes([("a", 0, 1, 8)]))


@pytest.mark.parametrize(
    "table",
    [
        Lifetimes()._with(coverage=Coverage(ended=False)),
        Lifetimes([("a", 0, 1, 8)])._with(coverage=Coverage(missed=4)),
        Lifetimes([Lifetime("a", 0, 1, 8, freed=False)]),
        Lifetimes([Lifetime("a", 0, 1, 8, upper_time=0)]),
        Lifetimes([Lifetime("a", 0, 1, 8, stack=STEP)]),
        TABLE,
    ],
)
def test_each_new_fact_is_saved_and_recognised_as_a_trace(tmp_path, table):
    for path in tmp_path / "t.csv", tmp_path / "t.csv.gz":
        table.save(path)
        assert contents(load(path)) == contents(table)
        outputs.check(str(path), outputs.TRACE)


def test_an_unfinished_trace_may_be_replaced_but_a_plan_may_not(path):
    path.write_bytes(b"vmmem trace, version 2: unfinished\n\0\xff")
    outputs.check(str(path), outputs.TRACE)
    vmmem.planning.plan(TABLE).save(path)
    with pytest.raises(vmmem.InvalidValueError, match="is not a recorded trace"):
        outputs.check(str(path), outputs.TRACE)


def test_frames_of_any_text_need_no_quotes_and_are_no_formulas(path):
    names = ["", " ", "-c", "=A1", "+", "@x", "#1", "12", "a,b;c\t'\"", "%41|:", "\0\r\n", " x "]
    names += ["é\uff1d", "\udcff", "\ud83d\ude00"]
    stacks = [(Frame(a, -1, b), Frame(b, 2**40, a), Frame(a, 3, a)) for a in names for b in names]
    Lifetimes(Lifetime(i, 0, 1, 1, stack=stack) for i, stack in enumerate(stacks)).save(path)
    assert [buffer.stack for buffer in load(path)] == stacks
    for line in path.read_text("ascii").splitlines():
        assert len(cells := line.split(",")) == 7
        assert not any(map(is_formula, cells))
        assert not set(line) & set("\"';\t")


def test_deep_stacks_fit_the_csv_module(path):
    deep = tuple(Frame(f"/{'lib/' * 100}{i % 50}.py", i, f"function_{i}") for i in range(1024))
    too_long = tuple(Frame(f"/{'lib/' * 100}{i}.py", i, "f") for i in range(1024))
    stacks = deep, too_long, (Frame("x" * 2**18, 1, "f"),)
    Lifetimes(Lifetime(i, 0, 1, 1, stack=stack) for i, stack in enumerate(stacks)).save(path)
    with path.open(newline="") as file:
        assert len(list(csv.reader(file))) == 4
    whole, cut, huge = (buffer.stack for buffer in load(path))
    kept = len(cut) // 2
    middle = Frame("<frames left out>", 0, f"{1024 - 2 * kept} frames")
    assert (whole, cut) == (deep, (*too_long[:kept], middle, *too_long[-kept:]))
    assert kept > 100
    assert [frame.file for frame in huge] == ["<frames left out>"]


def test_rows_can_be_sorted_and_deleted(path):
    header, *rows = STORED.read_text().splitlines(keepends=True)
    for seed in range(5):
        path.write_text("".join([header, *random.Random(seed).sample(rows, len(rows))]))
        assert contents(load(path)) == contents(TABLE)
    path.write_text("".join([header, *rows[2:]]))
    table = load(path)
    assert [buffer.stack for buffer in table] == [(Frame("<deleted row>", 0, "stack 1"),), ()]
    assert (table[0].lower_time, table.coverage) == (START + 1, TABLE.coverage)


def test_without_the_info_column_times_are_unknown(path):
    path.write_text("".join(line.rpartition(",")[0] + "\n" for line in STORED.open()))
    table = load(path)
    assert (set(table.lower_time), table[2].stack, table[3].freed) == ({NO_TIME}, STEP, False)


def test_stacks_are_distinct_whatever_their_numbers(path):
    path.write_text(
        "id,lower,upper,size,vmmem_stack,vmmem_frames\n"
        f"a,0,1,1,{2**62},f:1:g\nb,0,1,1,7,f:1:g\nc,0,1,1,7,f:1:g\nd,0,1,1,,\n"
    )
    table = load(path)
    assert (table.stacks, table.stack_numbers.tolist()) == ([(), (("f", 1, "g"),)], [1, 1, 1, 0])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version=2", "version=3", "line 1: .* version 3 of the format.*upgrade vmmem"),
        (" missed=2", "", "line 1: .*has lost its missed="),
        ("vmmem_info version=2 start_us", "Vmmem Info Version=2 Start Us", "line 1: .*lost its"),
        ("ended=0", "ended=2", "line 1: ended '2' is neither"),
        ("vmmem_freed", "vmmem_info version=2", "line 1: .*has lost its"),
        ("start_us=", "start_us=99", "line 2: vmmem_lower_us is after year 9999"),
        (",,0,250000", ",,2,250000", "line 3: vmmem_freed is neither 1 nor 0"),
        ("#1:9", "#3:9", "line 2: frame '#3:9:g' is not of the form"),
        (":7:", ":x:", "line 2: frame '/app/net.py:x:forward' is not of the form"),
        ("%2C", "%FF", "line 3: frame .* is not of the form"),
        (",/app", ",=app", "line 2: vmmem_frames '=app.* looks like a formula"),
        (",2,<native", ",1,<native", "line 3: an earlier row gives other frames for stack 1"),
        (",2,<native", ",0,<native", "line 3: vmmem_frames needs a vmmem_stack"),
    ],
)
def test_what_is_wrong_is_named(path, old, new, message):
    path.write_text(STORED.read_text().replace(old, new))
    with pytest.raises(vmmem.InvalidValueError, match=f"t.csv, {message}"):
        load(path)


def test_the_commands_take_version_2(path):
    assert command("plan", STORED, "-o", path).returncode == 0
    planned = load(path)
    assert (planned.offset >= 0).all()
    assert contents(planned._with(offset=TABLE.offset)) == contents(TABLE)
    (note,) = [line for line in command("replay", path).stdout.splitlines() if "note" in line]
    assert "is unfinished" in note
    assert "missed 2 allocations and frees before step 6" in note


def test_parts_are_saved_one_at_a_time(tmp_path):
    def parts(count):
        yield Lifetimes()._with(coverage=TABLE.coverage)
        template = Lifetimes(BUFFERS[i % 4]._replace(id=i) for i in range(400))
        for part in range(count):
            table = template._with(coverage=TABLE.coverage, lower_time=template.lower_time + part)
            table.ids = [f"{part}.{i}" for i in range(400)]
            yield table

    def peak_of_saving(count):
        tracemalloc.start()
        try:
            save_parts(tmp_path / "t.csv.gz", parts(count), Layout.of(TABLE))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert 1.5 * peak_of_saving(4) > peak_of_saving(40)
    table = load(tmp_path / "t.csv.gz")
    assert (len(table), table.stacks, table.coverage) == (16_000, TABLE.stacks, TABLE.coverage)
    assert table.lower_time[-400] == START * 1e6 + 39
    assert gzip.decompress((tmp_path / "t.csv.gz").read_bytes()).count(b"forward") == 1
