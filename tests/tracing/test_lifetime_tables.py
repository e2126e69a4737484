"""The table of buffers: gaps, and what a recording adds."""

import copy
import pickle
import random

import numpy as np
import pytest

import vmmem
from vmmem.lifetimes import Lifetime, Lifetimes, load
from vmmem.lifetimes.stacks import Frame
from vmmem.lifetimes.table import NO_TIME, Coverage

STACK = (Frame("model.py", 7, "forward"), Frame("<string>", 1, "<module>"))
SEEN = {"stack": STACK, "freed": False, "lower_time": 1798611442.000001, "upper_time": 1798611443.5}
RECORDED = Lifetime("a", 0, 2, 8, **SEEN)


def seen(buffer):
    return {name: getattr(buffer, name) for name in SEEN}


def test_a_lifetime_is_still_a_tuple_of_nine():
    assert RECORDED == Lifetime("a", 0, 2, 8) == ("a", 0, 2, 8, 1, None, "", None, ())
    assert len(RECORDED._asdict()) == len(Lifetime._fields) == 9
    assert seen(Lifetime._make(RECORDED)) == seen(Lifetime("a", 0, 2, 8)) != SEEN
    for name in "size", "freed", "other":
        with pytest.raises(AttributeError):
            setattr(RECORDED, name, 1)
    with pytest.raises(AttributeError):
        del RECORDED.freed


def test_the_attributes_survive_every_copy():
    table = Lifetimes([("b", 0, 1, 1), RECORDED])
    copies = [
        RECORDED._replace(size=9),
        copy.copy(RECORDED),
        copy.deepcopy(RECORDED),
        *(pickle.loads(pickle.dumps(RECORDED, protocol)) for protocol in range(6)),
        Lifetimes([RECORDED._asdict() | SEEN])[0],
        Lifetimes(list(table))[-1],
        pickle.loads(pickle.dumps(table))[1],
        vmmem.planning.plan(table, alignment=64).buffers[1],
    ]
    assert [seen(buffer) for buffer in copies] == [SEEN] * len(copies)
    assert seen(RECORDED._replace(freed=True)) == SEEN | {"freed": True}
    assert (table.stacks, table.stack_numbers.tolist()) == ([(), STACK], [0, 1])
    assert table.lower_time.tolist() == [NO_TIME, 1798611442000001]
    assert Lifetimes(table._with(coverage=Coverage(4, 1, False))).coverage == (4, 1, False)


def test_a_table_from_an_earlier_pickle_gets_the_defaults():
    table = Lifetimes([("a", 0, 1, 1)])
    for name in table._EXTRAS:
        delattr(table, name)
    assert list(pickle.loads(pickle.dumps(table))) == [Lifetime("a", 0, 1, 1)]


@pytest.mark.parametrize(
    "wrong",
    [
        {"stack": "model.py"},
        {"stack": [("model.py", "7", "f")]},
        {"freed": "no"},
        {"lower_time": "noon"},
        {"upper_time": -1},
        {"upper_time": float("nan")},
        {"lower_time": 1798611442000001},
    ],
)
def test_a_wrong_attribute_is_named(wrong):
    with pytest.raises(vmmem.Error, match=f"buffer 'a': {next(iter(wrong))} "):
        Lifetimes([Lifetime("a", 0, 1, 1, **wrong)])


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ([(3, 4), [5, 6, (0, 2)], (7, 8, 1, 3)], ((3, 4), (5, 6, (0, 2)), (7, 8, (1, 3)))),
        ("5-6@0:2 3-4", ((3, 4), (5, 6, (0, 2)))),
        (["3-4", (5, 6, None)], ((3, 4), (5, 6))),
        (np.array([[3, 4]]), ((3, 4),)),
        (None, ()),
        ([(-5, 3), (4, 4), (9, 2**70)], ((2, 3), (9, 10))),
        ([(3, 4, 2**70, 2**71), (2**70, 2**71), (5, 6, -2, 1)], ((5, 6, (0, 1)),)),
        ("3-4@2:99 4-5@0:8 5-6@20:30 6-7@5:5", ((3, 4, (2, 8)), (6, 7))),
        ("2-8 3-5@1:2 4-6@4:5", ((2, 3), (3, 4, (1, 2)), (4, 5, (1, 5)), (5, 6, (4, 5)), (6, 8))),
    ],
)
def test_gaps_are_normalised_and_saved(tmp_path, given, kept):
    table = Lifetimes([("x", 0, 1, 1), Lifetime("a", 2, 10, 8, gaps=given), ("y", 0, 1, 1)])
    table.save(tmp_path / "t.csv")
    for again in table, Lifetimes(list(table)), load(tmp_path / "t.csv"):
        assert [buffer.gaps for buffer in again] == [(), kept, ()]
        assert again[-2].gaps == kept


@pytest.mark.parametrize("given", [7, (3, 4), [range(3, 5)], [(3.5, 4)], "soon", [(4, 3)], [{}]])
def test_gaps_of_no_known_form_count_as_occupied(given):
    with pytest.warns(RuntimeWarning, match="buffer 'a': its gaps count as occupied"):
        assert Lifetimes([Lifetime("a", 2, 10, 8, gaps=given)])[0].gaps == ()


def test_no_byte_is_unused_unless_every_gap_over_it_says_so():
    rng = random.Random(0)
    for _ in range(300):
        given = [
            (*sorted(rng.choices(range(12), k=2)), *sorted(rng.choices(range(8), k=2)))
            for _ in range(rng.randrange(6))
        ]
        rows = Lifetimes([Lifetime("a", 2, 10, 8, gaps=given)]).gaps[:, 1:].tolist()
        assert rows == sorted(rows)
        for step in range(12):
            windows = [range(a, b) for lower, upper, a, b in given if lower <= step < upper]
            used = [byte for window in windows for byte in window]
            found = [(a, b) for lower, upper, a, b in rows if lower <= step < upper]
            hull = (min(used), max(used) + 1) if used else (0, 0)
            assert found == ([hull] if windows and 2 <= step < 10 else [])


def test_gap_ends_are_inclusive_with_an_end_column(tmp_path):
    (tmp_path / "t.csv").write_text("id,start,end,size,gaps\na,0,9,8,1-1 4-5@0:2\n")
    assert load(tmp_path / "t.csv").gaps.tolist() == [[0, 1, 2, 0, 0], [0, 4, 6, 0, 2]]


@pytest.mark.parametrize("first", [0, 2**62])
def test_events_and_live_bytes(first):
    steps = [first + step for step in range(4)]
    table = Lifetimes(
        [
            Lifetime("a", steps[0], steps[3], 2, gaps=[steps[1:3]]),
            ("b", steps[2], steps[3], 4),
            ("c", steps[1], steps[2], 8),
        ]
    )
    for _ in range(2):
        (buffers, starts), live = table.events(), table.live_bytes()
        assert (buffers.tolist(), starts.tolist()) == ([0, 2, 2, 1, 0, 1], [1, 1, 0, 1, 0, 0])
        assert (live.tolist(), table.peak_live_bytes) == ([2, 10, 2, 6, 4, 0], 10)
        buffers[:] = starts[:] = live[:] = 0  # The caller owns these arrays.
