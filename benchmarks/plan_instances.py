"""Generates large problems for the planner. The same arguments always give the same problem."""

from collections.abc import Callable
from functools import partial

import numpy as np

from vmmem.lifetimes import Lifetimes
from vmmem.lifetimes.table import NO_OFFSET, Column

Draw = Callable[[np.random.Generator, int], Column]


def table_of(
    lower: Column,
    upper: Column,
    size: Column,
    alignment: Column | int = 1,
    offset: Column | int = NO_OFFSET,
) -> Lifetimes:
    columns = [c.copy() for c in np.broadcast_arrays(lower, upper, size, alignment, offset)]
    return Lifetimes._from_columns(list(range(len(size))), [""] * len(size), columns)


def uniform(most: int) -> Draw:
    return lambda dice, count: dice.integers(1, most + 1, count)


def log_uniform(most: int) -> Draw:
    return lambda dice, count: (most ** dice.random(count)).astype(np.int64)


def random_buffers(count: int, lengths: Draw, sizes: Draw) -> Lifetimes:
    """One buffer starts at each step on average, so the mean length is the number live at once."""
    dice = np.random.default_rng(0)
    lower = dice.integers(0, count, count)
    return table_of(lower, lower + lengths(dice, count), sizes(dice, count))


def constrained(buffers: Lifetimes) -> Lifetimes:
    """Adds mixed alignments, and fixes one buffer in a thousand, each in a place of its own."""
    dice = np.random.default_rng(1)
    alignment = dice.choice([1, 16, 64, 256], len(buffers))
    offset = np.full(len(buffers), NO_OFFSET)
    free_from = 0
    for index in np.argsort(buffers.lower)[::1000]:
        if buffers.lower[index] >= free_from:
            offset[index] = 256 * dice.integers(buffers.size.max() // 16)
            free_from = buffers.upper[index]
    return table_of(buffers.lower, buffers.upper, buffers.size, alignment, offset)


def with_gaps(buffers: Lifetimes) -> Lifetimes:
    """Three buffers in ten rest for most of their lives. Half of those still use a quarter."""
    dice = np.random.default_rng(5)
    lengths = buffers.upper - buffers.lower
    chosen = np.flatnonzero((lengths >= 4) & (dice.random(len(buffers)) < 0.3))
    before, after = 1 + (0.3 * dice.random((2, len(chosen))) * lengths[chosen]).astype(np.int64)
    window = np.where(dice.random(len(chosen)) < 0.5, buffers.size[chosen] // 4, 0)
    lower, upper = buffers.lower[chosen] + before, buffers.upper[chosen] - after
    gaps = np.stack([chosen, lower, upper, np.zeros_like(window), window], axis=1)
    return buffers._with(gaps=gaps[lower < upper])


def random_families(count: int) -> dict[str, Callable[[], Lifetimes]]:
    return {
        "short lives": partial(random_buffers, count, uniform(40), uniform(2**16)),
        "medium lives": partial(random_buffers, count, uniform(2000), uniform(2**16)),
        "mixed lives": partial(random_buffers, count, log_uniform(count // 10), log_uniform(2**24)),
        "long lives": partial(random_buffers, count, uniform(count // 2), uniform(2**20)),
    }


def training_graph(layers: int, micro_batches: int) -> Lifetimes:
    """Activations wait for the backward pass, and gradients for the optimiser at the end."""
    dice = np.random.default_rng(2)
    shapes = 4 * np.outer([1, 3, 16, 64, 512], [64, 768, 1024, 3072, 4096]).ravel()
    rows: list[tuple[int, int, int]] = []
    to_the_end: list[tuple[int, int]] = []
    now = 0

    def compute(operations: int) -> None:
        nonlocal now
        for size in dice.choice(shapes, operations).tolist():
            now += 1
            rows.append((now, now + 1 + int(dice.pareto(0.9) * 2) % 2000, size))

    for batch in range(micro_batches):
        saved = []
        for size in dice.choice(shapes, 4 * layers).tolist():
            compute(2)
            saved.append((now, size))
        while saved:
            compute(3)
            start, size = saved.pop(-min(len(saved), int(dice.integers(1, 12))))
            rows.append((start, now, size))
            if dice.random() < (0.1 if batch else 0.5):
                to_the_end.append((now, size))
    for index in dice.permutation(len(to_the_end)).tolist():
        compute(2)
        rows.append((to_the_end[index][0], now, to_the_end[index][1]))
    return table_of(*np.array(rows).T)


def malloc_trace(count: int) -> Lifetimes:
    """Mostly small blocks that die young. Some die together when their phase of work ends."""
    dice = np.random.default_rng(3)
    lower = np.arange(count)
    phase_ends = np.append(np.sort(dice.integers(0, count, 40)), count)
    with_phase = phase_ends[np.searchsorted(phase_ends, lower, "right")] + uniform(500)(dice, count)
    young = lower + 1 + np.minimum(5 * dice.pareto(0.6, count), count).astype(np.int64)
    size = 16 * (1 + np.minimum(2 * dice.pareto(1.1, count), 2**14).astype(np.int64))
    return table_of(lower, np.where(dice.random(count) < 0.1, with_phase, young), size)


def tiled(buffers: Lifetimes, copies: int, overlap: float) -> Lifetimes:
    """Copies in a row. Each shares the fraction `overlap` of its time with the next."""
    shifts = np.arange(copies)[:, None] * int(buffers.upper.max() * (1 - overlap))
    lower, upper = ((times + shifts).ravel() for times in (buffers.lower, buffers.upper))
    return table_of(lower, upper, np.tile(buffers.size, copies))
