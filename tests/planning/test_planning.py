import itertools
import random

import numpy as np
import pytest
from model_traces import PLAN_TRACES, trace_name
from support import run_python, too_hard_to_plan

import vmmem
from vmmem.planning import Lifetime, Status, load, plan, validate


def overlap_in_time(a, b):
    return a.lower < b.upper and b.lower < a.upper


def clash(a, a_offset, b, b_offset):
    shared = min(a_offset + a.size, b_offset + b.size) - max(a_offset, b_offset)
    return overlap_in_time(a, b) and shared > 0


def fits_by_brute_force(buffers, capacity, placed=()):
    """Tries every offset for every buffer."""
    if not buffers:
        return True
    buffer, *rest = buffers
    every = range(0, capacity + 1, buffer.alignment) if buffer.offset is None else [buffer.offset]
    return any(
        fits_by_brute_force(rest, capacity, (*placed, (buffer, offset)))
        for offset in every
        if offset + buffer.size <= capacity
        and not any(clash(buffer, offset, *other) for other in placed)
    )


def small_case(seed, most=7):
    dice = random.Random(seed)
    scale, alignments = (
        dice.choice([1, 1, 2]),
        dice.choice([[1], [2], [1, 2, 4], [1, 3, 4], [2, 4]]),
    )
    buffers = []
    for index in range(dice.randint(1, most)):
        lower, alignment = dice.randrange(most), dice.choice(alignments)
        buffer = Lifetime(
            index, lower, lower + dice.randint(1, 4), scale * dice.randrange(5), alignment
        )
        offset = alignment * dice.randrange(4)
        fixed = [other for other in buffers if other.offset is not None]
        if dice.random() < 0.1 and not any(clash(buffer, offset, p, p.offset) for p in fixed):
            buffer = buffer._replace(offset=offset)
        buffers.append(buffer)
    return buffers


def pieces_of_a_rectangle(seed, pieces, height=256):
    """Cuts a rectangle up at random. The pieces can therefore fill its height exactly."""
    dice, cut = random.Random(seed), [(0, 1000, height)]
    while len(cut) < pieces:
        cut.sort(key=lambda piece: (piece[1] - piece[0]) * piece[2] * dice.random())
        lower, upper, size = cut.pop()
        if size > 1 and dice.random() < 0.5:
            part = dice.randrange(1, size)
            cut += [(lower, upper, part), (lower, upper, size - part)]
        else:
            middle = dice.randrange(lower + 1, upper)
            cut += [(lower, middle, size), (middle, upper, size)]
    return [Lifetime(index, *piece) for index, piece in enumerate(cut)]


def assert_valid(buffers, result):
    placed = [(buffer, result.offsets[buffer.id]) for buffer in buffers]
    assert not any(clash(*a, *b) for a, b in itertools.combinations(placed, 2))
    assert all(at >= 0 and at % b.alignment == 0 and b.offset in (None, at) for b, at in placed)
    assert result.lower_bound <= result.size == max(at + buffer.size for buffer, at in placed)


@pytest.mark.parametrize("batch", range(4))
def test_small_cases_against_brute_force(batch):
    above_the_bound = 0
    for seed in range(batch * 250, batch * 250 + 250):
        buffers = small_case(seed)
        best = plan(buffers, time_limit=None)
        assert_valid(buffers, best)
        assert best.optimal
        assert plan(buffers, best.size, None).status is Status.FITS
        if best.size:
            in_order = sorted(buffers, key=lambda buffer: (buffer.offset is None, -buffer.size))
            assert not fits_by_brute_force(in_order, best.size - 1), seed
            assert plan(buffers, best.size - 1, None).status is Status.CANNOT_FIT
        above_the_bound += best.size > best.lower_bound
    assert above_the_bound > 20


def test_what_is_proved_does_not_depend_on_the_direction_of_time():
    for seed in range(300):
        buffers = small_case(seed, most=30)
        mirrored = [b._replace(lower=50 - b.upper, upper=50 - b.lower) for b in buffers]
        assert plan(buffers, time_limit=None).size == plan(mirrored, time_limit=None).size, seed


@pytest.mark.parametrize("seed", range(8))
def test_the_search_finds_packings_with_no_waste(seed):
    buffers = pieces_of_a_rectangle(seed, 100)
    result = plan(buffers, time_limit=None)
    assert_valid(buffers, result)
    assert (result.size, result.lower_bound, result.optimal) == (256, 256, True)
    assert plan(buffers, time_limit=None).offsets == result.offsets


@pytest.mark.parametrize("path", PLAN_TRACES, ids=trace_name)
def test_a_model_is_packed_at_its_lower_bound(path):
    result = plan(path, time_limit=None, alignment=64)
    assert result.size == result.lower_bound == result.buffers.peak_live_bytes
    assert 0 <= result.size - load(path).peak_live_bytes < 64 * len(result.buffers)
    assert not (result.buffers.offset % 64).any()


def test_tiny_buffers_do_not_prevent_a_proof_of_optimality():
    """A loop over growing arrays, whose optimum is above the bound."""
    arrays, scalars = [], []
    for step in range(1, 30):
        arrays += [(("a", step), 8 * step, 8 * step + 13, 6250 * step)]
        arrays += [(("b", step), 8 * step + 6, 8 * step + 15, 2500 * step)]
        scalars += [(("s", step, k), 8 * step + k, 8 * step + k + 2, 1) for k in (1, 2)]
    alone, together = plan(arrays, time_limit=60), plan(arrays + scalars, time_limit=60)
    assert together.lower_bound < alone.size == together.size
    assert together.optimal


def test_running_out_of_time_is_not_a_proof():
    buffers, seen = too_hard_to_plan(), []
    result = plan(buffers, time_limit=0.3, progress=seen.append)
    assert_valid(buffers, result)
    assert (result.status, result.optimal) == (Status.FITS, False)
    assert all(now.size >= result.size and now.lower_bound == result.lower_bound for now in seen)
    assert plan(buffers, result.lower_bound, time_limit=0).status is Status.OUT_OF_TIME
    assert plan(buffers, result.lower_bound - 1, time_limit=0).status is Status.CANNOT_FIT


def test_with_no_time_even_a_dense_problem_gets_a_valid_plan():
    dice = random.Random(1)
    buffers = [
        (i, dice.randrange(900), 900 + dice.randrange(1, 900), dice.randrange(99), 4)
        for i in range(5000)
    ]
    buffers += [("fixed", 0, 2000, 8, 4, 400)]
    result = plan(buffers, time_limit=0)
    assert validate(buffers, list(result.offsets.values())) == result.size


def test_ctrl_c_ends_the_search():
    output = run_python("""
        import signal
        from vmmem.planning import plan
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threads = os.listdir("/proc/self/task")
        try:
            interrupt = lambda _: os.kill(os.getpid(), signal.SIGINT)
            plan(too_hard_to_plan(), time_limit=None, progress=interrupt)
        except KeyboardInterrupt:
            print("interrupted")
        import time
        while os.listdir("/proc/self/task") != threads:
            time.sleep(0.01)
    """)
    assert output == "interrupted\n"


def test_every_form_of_input(tmp_path):
    rows = [("a", 0, 2, 100), ("b", 1, 3, 50), ("c", 2, 4, 100)]
    dicts = [dict(zip(Lifetime._fields, row, strict=False), hint=7, gaps=[]) for row in rows]
    result = plan(iter(rows))
    assert (result.size, result.offsets) == (150, {"a": 0, "b": 100, "c": 0})
    assert plan(dicts).offsets == result.offsets
    result.save(tmp_path / "plan.csv.gz")
    assert plan(tmp_path / "plan.csv.gz").offsets == result.offsets
    assert (plan([]).size, plan([]).optimal) == (0, True)
    assert plan(rows, alignment=64).size == 192
    assert plan([("a", 0, 1, 100, 64)], capacity=100).fits


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"buffers": [("a", 2, 2, 1)]}, ValueError, r"buffers\[0\]: upper \(2\) is not above"),
        ({"buffers": [("a", 0, 1, 1), ("a", 0, 1, 1)]}, ValueError, "duplicate id 'a'"),
        ({"buffers": [("a", 0, 1, -1)]}, ValueError, "'a': size is negative"),
        ({"buffers": [("a", 0, 1, 1.5)]}, TypeError, "size must be an integer"),
        ({"buffers": [("a", 0, 1, 2**61), ("b", 0, 1, 2**61)]}, ValueError, "overflow"),
        ({"buffers": [("a", 0, 1)]}, TypeError, r"buffers\[0\] must be"),
        ({"buffers": 5}, TypeError, "iterable"),
        ({"buffers": [("a", 0, 1, 8, 4, 2)]}, ValueError, "not a multiple"),
        ({"buffers": [("a", 0, 1, 8, 1, 2)], "alignment": 4}, ValueError, "not a multiple"),
        (
            {"buffers": [("a", 0, 2, 8, 1, 0), ("b", 1, 2, 8, 1, 7)]},
            ValueError,
            "'a' .* 'b' .*overlap",
        ),
        ({"alignment": 0}, ValueError, "alignment"),
        ({"capacity": -1}, ValueError, "capacity"),
        ({"time_limit": float("nan")}, ValueError, "time_limit"),
        ({"time_limit": "1"}, TypeError, "time_limit"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message) as raised:
        plan(**{"buffers": [("a", 0, 1, 1)], **arguments})
    assert isinstance(raised.value, vmmem.Error)


def test_the_validator_agrees_with_comparing_every_pair():
    outcomes = set()
    for seed in range(1000):
        dice = random.Random(seed)
        buffers = [b._replace(alignment=1, offset=None) for b in small_case(seed)]
        placed = [(buffer, dice.randrange(12)) for buffer in buffers]
        clashes = any(clash(*a, *b) for a, b in itertools.combinations(placed, 2))
        outcomes.add(clashes)
        if clashes:
            with pytest.raises(ValueError, match="overlap"):
                validate(buffers, [offset for _, offset in placed])
        else:
            validate(buffers, [offset for _, offset in placed])
    assert outcomes == {True, False}


def test_the_validator_finds_one_overlap_among_thousands():
    dice = random.Random(0)
    buffers = [Lifetime(i, dice.randrange(50), dice.randrange(50, 100), 2) for i in range(4000)]
    offsets = [2 * index for index in range(4000)]
    assert validate(buffers, offsets) == 8000
    for existing in dice.sample(buffers, 20):
        extra = Lifetime("extra", existing.upper - 1, existing.upper, 1)
        with pytest.raises(ValueError, match=f"{existing.id} at offset"):
            validate([*buffers, extra], [*offsets, 2 * existing.id + 1])


@pytest.mark.parametrize(
    ("offset", "fault"), [(-4, "out of range"), (2, "alignment"), (4, "pinned"), (0.5, "integers")]
)
def test_the_validator_checks_each_offset(offset, fault):
    with pytest.raises(ValueError, match=fault):
        validate([Lifetime("a", 0, 1, 4, 4, 8)], [offset])


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_plan_hands_out_arrays_from_one_storage(device):
    pool = vmmem.PooledAllocator(device)
    result = plan([("x", 0, 2, 400), ("y", 1, 3, 40, 4096), ("z", 2, 3, 400)], alignment=64)
    memory = result.allocate(allocator=pool)
    x, y = memory.array("x", (10, 10)), memory.array("y", 5, "int64")
    x.copyfrom(np.ones((10, 10), np.float32))
    y.copyfrom(np.arange(5))
    assert x.numpy().sum() == 100
    assert (y.storage, y.offset, y.data_ptr % 4096) == (memory.storage, result.offsets["y"], 0)
    assert (pool.stats().allocs, pool.stats().live_bytes) == (1, result.size)
    with pytest.raises(ValueError, match="buffer 'y', of 64 bytes"):
        memory.array("y", 17)
    with pytest.raises(LookupError, match="no buffer 'w'"):
        memory.array("w", 1)
    with pytest.raises(ValueError, match="cannot fit"):
        plan([("x", 0, 1, 400)], capacity=399).allocate()
