"""Short NumPy and PyTorch programs, in which a pool could do worse than the default allocator.

versus_default.py runs each in a fresh process. Figures for memory are MiB of growth in RSS.
"""

import os
import random
import resource
import statistics
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Barrier
from typing import Any

import numpy as np
from measured_process import MIB, MeasuredProcess, read_command_line
from process_status import proc_mib
from report import Figures

KIB = 2**10


def written_arrays(process: MeasuredProcess, nbytes: int, count: int) -> list[Any]:
    arrays = [np.ones(nbytes, np.uint8) for _ in range(count)]
    process.require_served(arrays[-1])
    return arrays


def stay_on_one_core() -> None:
    """Every allocator is timed on the same core, since one core may be busier than another."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


# ---- Memory that is barely touched ----


def untouched_zeros(process: MeasuredProcess, nbytes: int, count: int) -> Figures:
    figures = {}
    for name in "first", "again":
        arrays = [np.zeros(nbytes, np.uint8) for _ in range(count)]
        process.require_served(arrays[-1])
        figures[name] = process.peak_growth()
        del arrays
    return figures


def sparse_arrays(
    process: MeasuredProcess, nbytes: int, count: int, stop: int, step: int
) -> Figures:
    arrays = [np.empty(nbytes, np.uint8) for _ in range(count)]
    for array in arrays:
        array[:stop:step] = 1
    process.require_served(arrays[-1])
    return {"peak": process.peak_growth()}


def sparse_tensors(process: MeasuredProcess) -> Figures:
    """A language model's cache of keys and values, with room for 4,096 tokens and 32 in it."""
    import torch

    tensors = [torch.empty(12, 4096, 64) for _ in range(48)]
    for tensor in tensors:
        tensor[:, :32] = 1
    process.require_served(tensors[-1])
    return {"peak": process.peak_growth()}


# ---- Many threads ----


def light_threads(process: MeasuredProcess, threads: int, rounds: int) -> Figures:
    """Each thread has four written arrays of 64 B to 64 KiB, and keeps replacing the oldest."""
    everyone = Barrier(threads, timeout=120)

    def cycle_four_arrays(seed: int) -> None:
        sizes = random.Random(seed)
        arrays: list[Any] = [None] * 4
        everyone.wait()
        for index in range(rounds):
            arrays[index % 4] = None
            arrays[index % 4] = np.ones(int(64 * 1024 ** sizes.random()), np.uint8)
        # No thread ends early, since a later one could then reuse its memory.
        everyone.wait()
        process.require_served(arrays[0])

    start = time.perf_counter()
    with ThreadPoolExecutor(threads) as executor:
        list(executor.map(cycle_four_arrays, range(threads)))
    ms = (time.perf_counter() - start) * 1e3
    return {"peak": process.peak_growth(), "end": process.growth(), "ms": ms}


# ---- Memory that should go back ----


def survivors(
    process: MeasuredProcess, nbytes: int, count: int, one_in: int, idle_seconds: float | None
) -> Figures:
    """Drop most arrays. Then either release the idle memory, or wait for it to decay."""
    kept = written_arrays(process, nbytes, count)[::one_in]
    if idle_seconds is None:
        process.release()
    else:
        process.sleep(idle_seconds)
        process.trim_malloc()
    end = process.growth()
    if not all(array.min() == array.max() == 1 for array in kept):
        raise RuntimeError("a surviving array lost its contents")
    return {"end": end}


def spike(process: MeasuredProcess, nbytes: int, count: int, idle_seconds: float) -> Figures:
    written_arrays(process, nbytes, count)
    process.sleep(idle_seconds)
    return {"peak": process.peak_growth(), "end": process.growth()}


def steady_work(process: MeasuredProcess, pauses: list[float]) -> Figures:
    """Count page faults, once warm, while the same work is repeated after each pause."""

    def work() -> None:
        counts = {200: 200, 3000: 200, 24 * KIB: 200, 300_000: 40, 3 * MIB: 8, 40 * MIB: 1}
        arrays = [written_arrays(process, nbytes, count) for nbytes, count in counts.items()]
        del arrays

    def faults(who: int) -> int:
        usage = resource.getrusage(who)
        return usage.ru_minflt + usage.ru_majflt

    # The first calls of the measuring code cause faults too, so it is warmed up with the work.
    scopes = {"thread": resource.RUSAGE_THREAD, "process": resource.RUSAGE_SELF}
    for _ in range(4):
        process.sleep(0.05)
        work()
        before = {name: faults(who) for name, who in scopes.items()}
    for pause in pauses:
        process.sleep(pause)
        work()
    return {name: faults(who) - before[name] for name, who in scopes.items()}


# ---- Resizing ----


def resize_with_neighbour(
    process: MeasuredProcess, old_mib: int, new_mib: int, limit_mib: int | None
) -> Figures:
    if limit_mib is not None:
        process.pool.limit = limit_mib * MIB
    # Each row of 1 MiB has its own value, so that a page in the wrong place is noticed.
    array = np.empty((old_mib, MIB // 4), np.uint32)
    for index in range(old_mib):
        array[index] = index + 1
    (neighbour,) = written_arrays(process, 2 * MIB, 1)
    # The default maps each array by itself, downwards, so an earlier mapping is in the way there.
    if process.hooked and not 0 < neighbour.ctypes.data - array.ctypes.data < new_mib * MIB:
        raise RuntimeError("the neighbour is not in the way of the resize")

    start = time.perf_counter()
    try:
        array.resize((new_mib, MIB // 4), refcheck=False)
    except MemoryError:
        return {"succeeded": False}
    ms, peak = (time.perf_counter() - start) * 1e3, process.peak_growth()
    process.require_served(array)
    expected = [*range(1, old_mib + 1), *[0] * (new_mib - old_mib)]
    if not array.min(axis=1).tolist() == array.max(axis=1).tolist() == expected:
        raise RuntimeError("the resize lost the array's contents")
    return {"succeeded": True, "peak": peak, "ms": ms}


# ---- The speed of reading memory, which depends on where it was put ----


def arrays_in_step(process: MeasuredProcess, count: int, elements: int) -> Figures:
    """If the arrays all start on the same cache set, each one evicts the others' lines."""
    stay_on_one_core()
    arrays = [np.ones(elements, np.float32) for _ in range(count)]
    process.require_served(arrays[-1])
    subscripts = ",".join("i" * count) + "->i"
    calls = max(9, 1_000_000 // elements)
    seconds = timeit.repeat(lambda: np.einsum(subscripts, *arrays), number=1, repeat=calls)
    return {"ms": statistics.median(seconds) * 1e3}


def gather_after_fork(process: MeasuredProcess, nbytes: int) -> Figures:
    """Writing to a huge page that a child shares splits it, and small pages slow down a gather."""
    stay_on_one_core()
    array = np.ones(nbytes // 8)
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        os.close(writer)
        os.read(reader, 1)  # returns when the parent closes its end
        os._exit(0)
    array[:] = 2
    os.close(writer)
    os.waitpid(child, 0)
    del array

    array = np.ones(nbytes // 8)
    process.require_served(array)
    huge = proc_mib("smaps_rollup", "AnonHugePages")
    indices = np.random.default_rng(1).integers(0, len(array), 4_000_000)
    # The result is made beforehand, so that the time is the gather's and not an allocation's.
    result = np.ones(len(indices))
    gather = partial(np.take, array, indices, out=result, mode="clip")
    seconds = timeit.repeat(gather, number=1, repeat=7)
    return {"ms": statistics.median(seconds) * 1e3, "huge": huge}


CASES: list[Callable[..., Figures]] = [
    untouched_zeros,
    sparse_arrays,
    sparse_tensors,
    light_threads,
    survivors,
    spike,
    steady_work,
    resize_with_neighbour,
    arrays_in_step,
    gather_after_fork,
]


def main() -> None:
    hooked, job = read_command_line()
    case = {case.__name__: case for case in CASES}[job.pop("case")]
    process = MeasuredProcess(hooked, "torch" if case is sparse_tensors else "numpy")
    process.report(case(process, **job))


if __name__ == "__main__":
    main()
