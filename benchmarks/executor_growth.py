"""Times Storage.resize on the CPU, for each place that a step's memory can come from."""

import statistics
import time
from collections.abc import Callable

import numpy as np
import report

import vmmem

PAGE, PAGES, ROUNDS = 2 * 2**20, 32, 15
TOKEN = 36 * 1024  # distilgpt2's keys and values


def new_storage(pool: vmmem.Allocator) -> vmmem.Storage:
    return pool.storage(0, max_nbytes=PAGES * PAGE)


def grow_by_pages(storage: vmmem.Storage) -> float:
    """The median microseconds of a step. Each page is then written, as a cache's would be."""
    steps = []
    for start in range(0, PAGES * PAGE, PAGE):
        before = time.perf_counter()
        storage.resize(start + PAGE)
        steps.append(time.perf_counter() - before)
        np.asarray(storage.alloc_ndarray(start, PAGE, "uint8")).fill(1)
    return statistics.median(steps) * 1e6


def within_a_page() -> Callable[[], float]:
    storage, sizes = new_storage(vmmem.PooledAllocator("cpu")), range(TOKEN, PAGE, TOKEN)

    def measure() -> float:
        seconds = 0.0
        for _ in range(100):
            storage.resize(1)
            before = time.perf_counter()
            for nbytes in sizes:
                storage.resize(nbytes)
            seconds += time.perf_counter() - before
        return seconds / (100 * len(sizes)) * 1e6

    return measure


def from_an_earlier_storage(*, moves: bool) -> Callable[[], float]:
    pool = vmmem.PooledAllocator("cpu", decay=None)
    storages = [new_storage(pool) for _ in range(1 + moves)]
    grow_by_pages(storages[0])

    def measure() -> float:
        storages[0].resize(0)
        storages.reverse()
        before = pool.stats().page_moves
        microseconds = grow_by_pages(storages[0])
        assert pool.stats().page_moves - before == moves * PAGES
        return microseconds

    return measure


def from_freed_arrays() -> float:
    """Arrays this small have no huge pages, so the pool reviews each page as it reuses it."""
    pool = vmmem.PooledAllocator("cpu", decay=None)
    arrays = [pool.empty(PAGE, "uint8", alignment=4096) for _ in range(PAGES)]
    while arrays:
        np.asarray(arrays.pop()).fill(1)
    microseconds = grow_by_pages(new_storage(pool))
    assert pool.stats().page_moves == PAGES
    return microseconds


def run(targets: report.Targets) -> None:
    idle = {
        "An idle page that is in place": from_an_earlier_storage(moves=False),
        "An idle page of another storage's": from_an_earlier_storage(moves=True),
        "An idle page of small arrays'": from_freed_arrays,
    }
    steps = {
        "No new page": within_a_page(),
        **idle,
        "A fresh page": lambda: grow_by_pages(new_storage(vmmem.PooledAllocator("cpu"))),
    }
    times = report.medians(steps, ROUNDS)
    rows = [(step, f"{microseconds:.2f}") for step, microseconds in times.items()]
    report.table("Growing a storage", ("the step takes", "µs"), rows)
    targets.at_most("growing with no new page, µs", times["No new page"], 1)
    for step in idle:
        targets.at_most(f"growing by {step.lower()}, µs", times[step], 30)
