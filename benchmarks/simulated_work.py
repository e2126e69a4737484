"""What bench_torch_cuda.py runs, each function in a process of its own."""

import contextlib
import itertools
import multiprocessing
import os
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import simulator
import torch
import torch_allocators
from cuda.bindings import driver
from report import medians
from torch_workloads import Round

import vmmem
from vmmem import tracing
from vmmem.lifetimes import Lifetimes

KIB, MIB = 2**10, 2**20
Allocate = Callable[[int], Any]


def _tensors_from(name: str) -> Allocate:
    torch_allocators.use(name)
    return partial(torch.empty, dtype=torch.uint8, device=torch.device("cuda", 0))


def _replay(trace: Lifetimes, allocate: Allocate) -> None:
    tracing.play(trace, lambda size, _alignment: allocate(size), lambda _block: None)


def _warm_calls(path: Path, allocate: Allocate) -> Counter[str]:
    """Driver calls in the second pass."""
    trace = tracing.load(path)
    _replay(trace, allocate)
    with simulator.counting_calls() as calls:
        _replay(trace, allocate)
    return Counter(calls)


def warm_calls(name: str, path: Path, on_side_stream: bool) -> Counter[str]:
    allocate = _tensors_from(name)
    with torch.cuda.stream(torch.cuda.Stream() if on_side_stream else None):
        return _warm_calls(path, allocate)


def _bare_stream() -> int:
    vmmem.cuda_device_count()
    driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
    return int(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)[1])


STREAM_KINDS: dict[str, Callable[[], object]] = {
    "no stream": lambda: None,
    "vmmem.Stream": vmmem.Stream,
    "bare handle": _bare_stream,
}


def _arrays_on(stream: object) -> Allocate:
    return lambda size: vmmem.empty(size, "uint8", "cuda:0", stream=stream)


def warm_calls_of_arrays(kind: str, path: Path) -> Counter[str]:
    return _warm_calls(path, _arrays_on(STREAM_KINDS[kind]()))


def _peak_reserved_bytes(name: str) -> int:
    """The allocator's own figure, which must cover what the driver has given out."""
    free, total = torch.cuda.mem_get_info()
    if (peak := torch_allocators.peak_reserved_bytes(name)) < total - free:
        raise RuntimeError(f"{name} reports a peak of {peak} bytes, but holds {total - free}")
    return peak


def reserved_for_trace(name: str, path: Path) -> int | None:
    """The peak over two passes, or None if the device is too small."""
    allocate, trace = _tensors_from(name), tracing.load(path)
    try:
        _replay(trace, allocate)
        _replay(trace, allocate)
    except torch.OutOfMemoryError:
        return None
    return _peak_reserved_bytes(name)


def run_workload(name: str, workload: Callable[[], Round]) -> tuple[int, Counter[str]]:
    """Peak reserved bytes, and the driver calls in the third round."""
    torch_allocators.use(name)
    one_round = workload()
    for _ in range(3):
        with simulator.counting_calls() as calls:
            one_round()
        torch.cuda.synchronize()
    return _peak_reserved_bytes(name), calls


def live_in_workload(workload: Callable[[], Round]) -> int:
    run_workload(torch_allocators.DEFAULT, workload)
    return int(torch.cuda.memory_stats()["requested_bytes.all.peak"])


def creates(name: str, blocks: int, size: int) -> int:
    allocate = _tensors_from(name)
    with simulator.counting_calls() as calls:
        _held = [allocate(size) for _ in range(blocks)]
    return int(calls["cuMemCreate"] + calls["cuMemAlloc"])


# ---- Sleep ----


def _gpt2_medium() -> list[Any]:
    """Its 355 million float32 parameters, in tensors of the published shapes."""
    layers, width, vocabulary, positions = 24, 1024, 50257, 1024
    norm: list[tuple[int, ...]] = [(width,), (width,)]
    shapes = [(vocabulary, width), (positions, width)] + norm * (2 * layers + 1)
    for inputs, outputs in [(1, 3), (1, 1), (1, 4), (4, 1)] * layers:
        shapes += [(inputs * width, outputs * width), (outputs * width,)]
    return [torch.empty(shape, device="cuda:0") for shape in shapes]


def sleep_and_wake(keep: bool) -> tuple[int, int, Counter[str], Counter[str]]:
    """The pool's bytes, those that the device gets back, and the driver calls of each step."""
    pool = vmmem.PooledAllocator("cuda:0")
    with vmmem.use_allocator(pool, hosts=True):
        _weights = _gpt2_medium()
    reserved, (free_awake, _) = pool.stats().reserved_bytes, torch.cuda.mem_get_info()
    with simulator.counting_calls() as sleeping:
        pool.sleep(keep)
    free_asleep, _ = torch.cuda.mem_get_info()
    with simulator.counting_calls() as waking:
        pool.wake()
    return reserved, free_asleep - free_awake, Counter(sleeping), Counter(waking)


# ---- Timing ----

Pair = Callable[[], object]
_prepared: list[Pair] = []


def _prepare(make_pair: Callable[[], Pair]) -> None:
    _prepared.append(make_pair())


def _microseconds() -> float:
    (pair,), calls = _prepared, 500
    start = time.thread_time()
    for _ in range(calls):
        pair()
    return (time.thread_time() - start) * 1e6 / calls


def times(contenders: dict[str, Callable[[], Pair]], rounds: int) -> dict[str, float]:
    """The median CPU time of each contender's pair, in us. Each has a process of its own. They take
    turns every few ms on one core, because a virtual machine's speed changes within a second."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    fork = multiprocessing.get_context("fork")
    with contextlib.ExitStack() as stack:
        turns = {}
        for name, make_pair in contenders.items():
            process = stack.enter_context(fork.Pool(1))
            process.apply(_prepare, [make_pair])
            turns[name] = partial(process.apply, _microseconds)
        return medians(turns, rounds)


def tensor(name: str, size: int) -> Pair:
    return partial(_tensors_from(name), size)


def tensor_of_trace(name: str, path: Path) -> Pair:
    """Each call makes the trace's next tensor, and drops those that die before the one after."""
    allocate, live = _tensors_from(name), {}
    steps: list[tuple[int, list[int]]] = []

    def add_step(size: int, _alignment: int) -> int:
        steps.append((size, []))
        return len(steps) - 1

    tracing.play(tracing.load(path), add_step, lambda index: steps[-1][1].append(index))
    turns = itertools.cycle(enumerate(steps))

    def pair() -> None:
        index, (size, dying) = next(turns)
        live[index] = allocate(size)
        for index in dying:
            del live[index]

    return pair


HOLE = 64 * KIB
_between_holes: list[Any] = []


def _make_holes(allocate: Allocate, count: int) -> None:
    _between_holes.extend(allocate(HOLE) for _ in range(2 * count))
    del _between_holes[::2]


def tensor_among_holes(name: str, holes: int) -> Pair:
    allocate = _tensors_from(name)
    streams = itertools.cycle([torch.cuda.Stream(), torch.cuda.Stream()])
    _make_holes(allocate, holes)

    def pair() -> None:
        torch.cuda.set_stream(next(streams))
        allocate(HOLE)

    return pair


def array_among_holes(kind: str, holes: int) -> Pair:
    turns = itertools.cycle([_arrays_on(STREAM_KINDS[kind]()) for _ in range(2)])
    _make_holes(_arrays_on(None), holes)
    return lambda: next(turns)(HOLE)
