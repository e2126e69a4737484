"""Describes a program's use of memory, from nothing but a seed. program_runner.py runs it.

A program has at most three phases, and all the arrays of a phase are used in the same way. So when
an allocator does badly on one, there are few possible causes.
"""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeVar

T = TypeVar("T")
KIB, MIB = 2**10, 2**20

TOTAL_BYTES = 1024 * MIB
"""The most that a program allocates in all. This bounds its RSS even if nothing is reused."""
TOTAL_ARRAYS = 40_000
"""The most arrays that a program makes. With its bytes, this bounds its time."""
SIZE_RANGES = (8, 16 * KIB), (16 * KIB, MIB), (256 * KIB, 8 * MIB), (8 * MIB, 256 * MIB)
"""Where a phase's largest size lies. Most are above 16 KiB, since only those can be sparse."""

Creation = Literal["empty", "zeros"]
Access = Literal["untouched", "read", "written", "read, then written"]
Lifetime = Literal["batch", "queue", "random"]

_LIFETIMES = {
    "batch": "a turn begins by dropping all of the thread's arrays",
    "queue": "each new array replaces the thread's oldest",
    "random": "each new array replaces one of the thread's, at random",
}


class Draws:
    """Random choices. They use only Random.random, which is the same in every Python version."""

    def __init__(self, seed: int) -> None:
        self._fraction = random.Random(seed).random

    def below(self, count: int) -> int:
        return int(self._fraction() * count)

    def choice(self, options: Sequence[T]) -> T:
        return options[self.below(len(options))]

    def log_uniform(self, low: int, high: int) -> int:
        """Every doubling between the two bounds is equally likely."""
        return round(low * math.pow(high / low, self._fraction()))


@dataclass(frozen=True)
class Phase:
    """Threads take turns, one at a time, so that every allocator gets the same order of calls."""

    seed: int
    """Decides the size of each array, and which ones the lifetime "random" replaces."""
    threads: int
    """With one, the main thread works. Otherwise the threads start and end with the phase."""
    turns: int
    arrays_per_turn: int
    """This is also how many arrays each thread keeps live."""
    smallest: int
    largest: int
    creation: Creation
    access: Access
    share: float
    """How much of each period is accessed, from its start. It is always at least one byte."""
    period: int | None
    """In bytes. None makes the whole array one period."""
    lifetime: Lifetime
    resize: float | None
    """At the end of a turn, its arrays are resized by this factor."""
    survivors: int | None
    """One array in this many lives until the program ends. The rest end with the phase."""

    @property
    def arrays(self) -> int:
        return self.threads * self.turns * self.arrays_per_turn

    def sizes(self) -> list[int]:
        draws = Draws(self.seed)
        return [draws.log_uniform(self.smallest, self.largest) for _ in range(self.arrays)]

    def total_bytes(self) -> int:
        """A resize counts as a new array, since an allocator may make one."""
        return round(sum(self.sizes()) * (1 + (self.resize or 0)))

    def __str__(self) -> str:
        who = "the main thread takes" if self.threads == 1 else f"{self.threads} threads each take"
        sizes = " to ".join(f"{size:,}" for size in sorted({self.smallest, self.largest}))
        access: str = self.access
        if access != "untouched":
            part = f"the first {self.share:.1%}" if self.share else "the first byte"
            where = f"every {self.period // KIB:,} KiB" if self.period else "each array"
            access += ": all of each array" if self.share == 1 else f": {part} of {where}"
        lines = [
            f"{who} {self.turns} turn(s) of {self.arrays_per_turn:,} array(s)",
            f"np.{self.creation} of {sizes} bytes, {self.total_bytes() / MIB:.0f} MiB in all",
            access,
        ]
        if self.turns > 1:
            lines.append(_LIFETIMES[self.lifetime])
        if self.resize:
            lines.append(f"a turn ends by resizing its arrays to {self.resize} times their size")
        if self.survivors:
            lines.append(f"one array in {self.survivors} survives the phase")
        return "\n    ".join(lines)


@dataclass(frozen=True)
class Program:
    seed: int
    numpy_huge_pages: bool
    phases: tuple[Phase, ...]

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        """The reverse of dataclasses.asdict."""
        phases = tuple(Phase(**phase) for phase in fields["phases"])
        return cls(fields["seed"], fields["numpy_huge_pages"], phases)

    def __str__(self) -> str:
        switch = "on" if self.numpy_huge_pages else "off"
        phases = (f"  phase {number}: {phase}" for number, phase in enumerate(self.phases, 1))
        return "\n".join([f"seed {self.seed}, with NumPy's huge pages {switch}", *phases])


def _draw_phase(draws: Draws, sizes: tuple[int, int], most_bytes: int, most_arrays: int) -> Phase:
    largest = draws.log_uniform(*sizes)
    if draws.below(4) == 0:  # Real sizes are often powers of two, where allocators change method.
        largest = 1 << largest.bit_length() - 1
    smallest = max(1, largest // draws.choice((1, 1, 2, 16, 1000)))
    threads, turns = draws.choice((1, 1, 1, 1, 2, 8, 64)), draws.choice((1, 2, 3, 8))
    resize = draws.choice((None,) * 8 + (0.1, 0.6, 1.1, 2.0))

    mean_size = sum(draws.log_uniform(smallest, largest) for _ in range(100)) / 100
    wanted_bytes = draws.log_uniform(most_bytes // 4, most_bytes) / (1 + (resize or 0))
    arrays = min(most_arrays, int(wanted_bytes / mean_size))
    share = draws.choice((0, 0.01, 0.1, 0.5, 1, 1, 1))
    periods = [period for period in (64 * KIB, 512 * KIB, 2 * MIB, 8 * MIB) if period < largest]
    creations: Sequence[Creation] = "empty", "zeros"
    accesses: Sequence[Access] = "untouched", "read", "read, then written", *("written",) * 5
    lifetimes: Sequence[Lifetime] = "batch", "queue", "random"
    return Phase(
        seed=draws.below(2**32),
        threads=threads,
        turns=turns,
        arrays_per_turn=arrays // (threads * turns),
        smallest=smallest,
        largest=largest,
        creation=draws.choice(creations),
        access=draws.choice(accesses),
        share=share,
        period=draws.choice([None, None, *periods]) if share < 1 else None,
        lifetime=draws.choice(lifetimes),
        resize=resize,
        survivors=draws.choice((None, None, 4, 50)),
    )


def generate(seed: int) -> Program:
    draws = Draws(seed)
    numpy_huge_pages, count = draws.choice((True, False)), draws.choice((1, 2, 2, 3))
    most_bytes = TOTAL_BYTES // count
    phases: list[Phase] = []
    for _ in range(count):
        # A draw can ask for more threads and turns than the phase has bytes for, and is then
        # repeated. The range of sizes stays, or large arrays would be rare.
        sizes = draws.choice(SIZE_RANGES)
        while True:
            phase = _draw_phase(draws, sizes, most_bytes, TOTAL_ARRAYS // count)
            if 0 < phase.total_bytes() <= most_bytes:
                break
        phases.append(phase)
    return Program(seed, numpy_huge_pages, tuple(phases))
