"""The benchmarks' generated programs are repeatable, run on both allocators, and check bytes."""

import os
import sys
from dataclasses import replace

import numpy as np
import pytest
from bench_programs import measure
from contenders import DEFAULT, Contender
from program_generator import TOTAL_ARRAYS, TOTAL_BYTES, Phase, Program, generate
from program_runner import CheckedArray, WrongBytes
from support import KIB, MIB, ROOT, run

SMALL = Phase(
    seed=1,
    threads=2,
    turns=2,
    arrays_per_turn=4,
    smallest=KIB,
    largest=MIB,
    creation="zeros",
    access="read, then written",
    share=0.5,
    period=64 * KIB,
    lifetime="random",
    resize=2.0,
    survivors=4,
)

needs_glibc_malloc = pytest.mark.skipif(
    "asan" in os.environ.get("LD_PRELOAD", ""), reason="ASan replaces the default allocator"
)


def test_a_seed_gives_the_same_program_in_every_process():
    programs = [generate(seed) for seed in range(1, 9)]
    command = sys.executable, ROOT / "benchmarks/bench_programs.py", "--show", "1-8"
    shown = run(*command, env={"PYTHONHASHSEED": "random"}).stdout
    assert shown == "\n\n".join(map(str, programs)) + "\n"
    assert programs == [generate(seed) for seed in range(1, 9)]
    assert len({program.phases for program in programs}) == len(programs)


def test_programs_stay_within_their_bounds():
    for seed in range(20):
        phases = generate(seed).phases
        assert 0 < sum(phase.total_bytes() for phase in phases) <= TOTAL_BYTES
        assert 0 < sum(phase.arrays for phase in phases) <= TOTAL_ARRAYS


@needs_glibc_malloc
def test_a_small_program_runs_on_both_allocators():
    dense = replace(SMALL, threads=1, smallest=4 * MIB, largest=4 * MIB, share=1, survivors=None)
    dense = replace(dense, creation="empty", access="written", lifetime="batch", resize=0.6)
    figures = measure(Program(0, False, (SMALL, dense)), [Contender("vmmem"), DEFAULT])
    # The second phase has 16 MiB written and live at once, and none of it survives.
    for name in "vmmem", "default":
        assert figures[name]["peak"] > 14
        assert figures[name]["end"] < figures[name]["peak"]


@pytest.mark.parametrize("offset", [0, 40 * KIB, 200 * KIB], ids=["written", "zero", "added"])
def test_a_wrong_byte_is_noticed(offset):
    checked = CheckedArray(SMALL, 0, 128 * KIB)
    checked.resize(2.0)
    checked.check_everything()
    checked.array[offset] ^= 0x80
    with pytest.raises(WrongBytes):
        checked.check_everything()


def test_new_zeros_that_are_not_zero_are_noticed(monkeypatch):
    monkeypatch.setattr(np, "zeros", np.ones)
    with pytest.raises(WrongBytes):
        CheckedArray(SMALL, 0, KIB)
