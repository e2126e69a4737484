"""What bench_torch_cuda.py runs, each function in a process of its own."""

import contextlib
import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import simulator
import torch
import torch_allocators
from cuda.bindings import driver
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


def _microseconds(pair: Callable[[], object]) -> float:
    """The thread's CPU time for one call, in the quickest of several batches."""
    batches, calls = [], 2000
    for _ in range(10):
        start = time.thread_time()
        for _ in range(calls):
            pair()
        batches.append(time.thread_time() - start)
    return min(batches) * 1e6 / calls


def time_of_empty(name: str, sizes: tuple[int, ...]) -> list[float]:
    allocate = _tensors_from(name)
    return [_microseconds(partial(allocate, size)) for size in sizes]


HOLE = 64 * KIB


@contextlib.contextmanager
def _holes(allocate: Allocate, count: int) -> Iterator[None]:
    blocks = [allocate(HOLE) for _ in range(2 * count)]
    del blocks[::2]
    yield


def time_of_tensors_among_holes(name: str, holes: int) -> float:
    allocate = _tensors_from(name)
    streams = itertools.cycle([torch.cuda.Stream(), torch.cuda.Stream()])

    def pair() -> None:
        torch.cuda.set_stream(next(streams))
        allocate(HOLE)

    with _holes(allocate, holes):
        return _microseconds(pair)


def time_of_arrays_among_holes(kind: str, holes: int) -> float:
    turns = itertools.cycle([_arrays_on(STREAM_KINDS[kind]()) for _ in range(2)])
    with _holes(_arrays_on(None), holes):
        return _microseconds(lambda: next(turns)(HOLE))
