"""Gaps and their windows, judged by a model that lists every byte that is used at every step."""

import itertools
import random

import pytest

from vmmem.planning import Lifetime, Status, plan, validate

ROW = 64  # A buffer's bytes at step s are the bits from s * ROW up.


def used_bytes(buffer):
    windows = {}
    for lower, upper, *window in buffer.gaps:
        windows |= dict.fromkeys(range(lower, upper), window[0] if window else (0, 0))
    return sum(
        1 << step * ROW + byte
        for step in range(buffer.lower, buffer.upper)
        for byte in range(*windows.get(step, (0, buffer.size)))
    )


def clashes(buffers, offsets):
    masks = [used_bytes(buffer) << offset for buffer, offset in zip(buffers, offsets, strict=True)]
    return any(a & b for a, b in itertools.combinations(masks, 2))


def fits_by_brute_force(buffers, capacity):
    def extend(choices, taken):
        left = sorted(([mask for mask in masks if not mask & taken] for masks in choices), key=len)
        return not left or any(extend(left[1:], mask) for mask in left[0])

    def places(buffer):
        mask, every = used_bytes(buffer), range(0, capacity - buffer.size + 1, buffer.alignment)
        return list({mask << offset for offset in every if buffer.offset in (None, offset)})

    return extend([places(buffer) for buffer in buffers], 0)


def small_case(seed, most=6):
    dice = random.Random(seed)
    scale, alignments = dice.choice([1, 1, 2]), dice.choice([[1], [1], [2], [1, 2, 3]])
    buffers = []
    for index in range(dice.randint(2, most)):
        lower, size, alignment = dice.randrange(4), dice.randint(1, 4), dice.choice(alignments)
        upper = lower + dice.randint(1, 5)
        gaps = []
        for gap in itertools.pairwise(sorted({dice.randint(lower, upper) for _ in range(4)})):
            start = dice.randrange(size)
            window = scale * start, scale * dice.randint(start + 1, size)
            gaps += dice.choice([[], [gap], [(*gap, window)], [(*gap, window)]])
        buffer = Lifetime(index, lower, upper, scale * size, alignment, gaps=gaps)
        fixed = [other for other in buffers if other.offset is not None]
        fixed.append(buffer._replace(offset=alignment * dice.randrange(4)))
        may_fix = dice.random() < 0.15 and not clashes(fixed, [other.offset for other in fixed])
        buffers.append(fixed[-1] if may_fix else buffer)
    return buffers


def test_a_buffer_fits_in_the_gap_of_another(tmp_path):
    path = tmp_path / "gaps.csv"
    path.write_text("id,lower,upper,size,gaps\na,0,3,2,1-2\nb,1,2,2,\n")
    result = plan(path, capacity=2)
    assert (result.status, result.size, result.lower_bound) == (Status.FITS, 2, 2)
    result.save(tmp_path / "plan.csv")
    assert plan(tmp_path / "plan.csv").offsets == result.offsets == {"a": 0, "b": 0}


def test_a_window_stays_in_use():
    buffers = [Lifetime("a", 0, 3, 4, gaps=[(1, 2, (1, 2))]), Lifetime("b", 1, 2, 2)]
    assert plan(buffers).offsets == {"a": 0, "b": 2}
    result = plan([buffers[0], Lifetime("b", 1, 2, 3)])
    assert (result.size, result.lower_bound, result.optimal) == (5, 4, True)


def test_a_buffer_that_is_never_used_still_lies_within_the_plan():
    buffers = [Lifetime("a", 0, 3, 9, gaps=[(0, 3)]), Lifetime("b", 1, 2, 2)]
    result = plan(buffers)
    assert (result.size, result.lower_bound, result.optimal) == (9, 9, True)
    assert plan(buffers, capacity=8).status is Status.CANNOT_FIT


def test_small_cases_against_brute_force():
    above_the_bound = under_the_peak = 0
    for seed in range(600):
        buffers = small_case(seed)
        best = plan(buffers, time_limit=None)
        assert not clashes(buffers, best.offsets.values()), seed
        assert best.optimal, seed
        assert best.lower_bound <= best.size, seed
        assert not fits_by_brute_force(buffers, best.size - 1), seed
        assert plan(buffers, best.size, None).status is Status.FITS, seed
        assert plan(buffers, best.size - 1, None).status is Status.CANNOT_FIT, seed
        above_the_bound += best.size > best.lower_bound
        under_the_peak += best.size < best.buffers.peak_live_bytes
    assert above_the_bound > 50
    assert under_the_peak > 50


def test_the_validator_agrees_with_the_model():
    outcomes = set()
    for seed in range(600):
        dice = random.Random(seed)
        buffers = [b._replace(alignment=1, offset=None) for b in small_case(seed)]
        offsets = [dice.randrange(8) for _ in buffers]
        outcomes.add(wrong := clashes(buffers, offsets))
        if wrong:
            with pytest.raises(ValueError, match="overlap"):
                validate(buffers, offsets)
        else:
            validate(buffers, offsets)
    assert outcomes == {True, False}
