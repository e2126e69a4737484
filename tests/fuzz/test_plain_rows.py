"""Reading many rows at once must give what reading them one by one gives."""

import random
from collections import Counter

import pytest
from fuzz_targets import outcome_of_reading

from vmmem.lifetimes import Lifetime, Lifetimes, load, reading
from vmmem.lifetimes.building import TableBuilder

INFO = "vmmem_info version=2 start_us=5 missed=0 complete_from=0 ended=1"
TEXTS = ["", "x", " é ", "'=1", '"a,b;c|\t"', '"say ""a"""', '""', '""""', "\0", "\u2028\x0c"]
# For each column, cells that are right.
CELLS = {
    "lower": ["0", "7", '"3"', "00000000000000009"],
    "upper": ["10", "99999999", "100000000", "9999999999999999", "123456789012345678"],
    "size": ["0", "64", "1048576", "123456789012"],
    "alignment": ["", "1", "64"],
    "offset": ["", "128"],
    "label": TEXTS,
    "note": TEXTS,
    "hint": ["", "-1", "5"],
    "gaps": ["", "", "8-9", " 1-9@0:4 2-3"],
    "vmmem_escaped": ["", "yes", " YES"],
    "vmmem_freed": ["", "0", "1"],
    "vmmem_lower_us": ["", "12"],
    "vmmem_stack": ["1", "2"],
    "vmmem_frames": ["", "", "f:1:g"],
    INFO: [""],
}
ODD_CELLS = ["", " ", " 5", "5 ", "-5", "/", ":", "1.000", "64.0", '"1,000,448"', "\u0663", "0"]
ODD_CELLS += ["9" * 19, '"', 'a"b', ' "a"', '"a"b', '"a\nb"', '"\r\n\n"', "\r", "\n", ",", "x", "1"]


def random_file(dice):
    names = ["id", "lower", "upper", "size", *dice.sample(list(CELLS)[3:], dice.randrange(8))]
    dice.shuffle(names)
    ids = ["{}", '"{}"', "'{}", " {} "]
    rows = [
        [dice.choice(CELLS.get(name, ids)).replace("{}", str(index)) for name in names]
        for index in range(dice.randrange(1, 12))
    ]
    for _ in range(dice.choice([0, 1, 1, 2])):
        dice.choice(rows)[dice.randrange(len(names))] = dice.choice(ODD_CELLS)
    header = [name.replace("upper", dice.choice(["upper", "end"])) for name in names]
    delimiter, newline = dice.choice(",,;\t|"), dice.choice(["\n", "\n", "\r\n", "\r"])
    return newline.join(map(delimiter.join, [header, *rows])) + dice.choice([newline, ""])


@pytest.fixture
def slow_lines(monkeypatch):
    """The lines that have been read one by one."""
    lines, add_row = [], TableBuilder.add_row
    monkeypatch.setattr(
        TableBuilder, "add_row", lambda *given: (lines.append(given[1]), add_row(*given))
    )
    return lines


def test_both_ways_give_the_same_tables_and_errors(monkeypatch, slow_lines):
    dice, seen = random.Random(0), Counter()
    for _ in range(1000):
        data = random_file(dice).encode()
        monkeypatch.setattr(reading, "_BATCH_CHARACTERS", dice.choice([1, 50, 10_000]))
        slow_lines.clear()
        outcome = outcome_of_reading(data, one_by_one=False)
        seen["error" if isinstance(outcome, str) else "slow" if slow_lines else "fast"] += 1
        assert outcome == outcome_of_reading(data, one_by_one=True), data
    assert min(seen[kind] for kind in ("error", "slow", "fast")) > 100


def test_only_the_batch_with_an_odd_row_is_read_one_by_one(tmp_path, monkeypatch, slow_lines):
    labels = ["attention", 'f(1, "x")', "=é", ""] * 250
    labels[500] = "two\nlines"
    buffers = [Lifetime(str(i), i, 2**40, i, label=label) for i, label in enumerate(labels)]
    Lifetimes(buffers).save(tmp_path / "t.csv")
    monkeypatch.setattr(reading, "_BATCH_CHARACTERS", 500)
    assert list(load(tmp_path / "t.csv")) == buffers
    assert 502 in slow_lines
    assert len(slow_lines) < 25
