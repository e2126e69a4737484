"""What the planner is compared with: OmniMalloc, and a best fit in time order."""

import bisect
import importlib.util
import multiprocessing
import resource
import time
from multiprocessing.connection import Connection
from typing import NamedTuple

from vmmem.lifetimes import Lifetimes
from vmmem.planning import validate

# The first is a portfolio of greedy orders, and takes no time limit. The others are searches.
OMNIMALLOC_ALLOCATORS = "omni", "supermalloc", "telamalloc"
PEER_MEMORY = 3 * 2**30


class Result(NamedTuple):
    size: int
    cpu_seconds: float
    allocator: str


def best_fit_size(buffers: Lifetimes) -> int:
    """Puts each buffer at the bottom of the smallest hole that it fits, or else on top.

    It ignores gaps, alignments and fixed offsets.
    """
    endless = 2**63
    holes = [(endless, 0)]  # each one's size and start, in order
    ends, starts = {0: endless}, {endless: 0}
    sizes, offsets = buffers.size.tolist(), [0] * len(buffers)

    def add_hole(start: int, end: int) -> None:
        if start < end:
            bisect.insort(holes, (end - start, start))
            ends[start], starts[end] = end, start

    def take_hole(start: int, end: int) -> tuple[int, int]:
        del holes[bisect.bisect_left(holes, (end - start, start))], ends[start], starts[end]
        return start, end

    for index, is_start in zip(*(column.tolist() for column in buffers.events()), strict=True):
        if is_start:
            start = offsets[index] = holes[bisect.bisect_left(holes, (sizes[index], 0))][1]
            add_hole(start + sizes[index], take_hole(start, ends[start])[1])
        else:
            start, end = offsets[index], offsets[index] + sizes[index]
            start = take_hole(starts[start], start)[0] if start in starts else start
            add_hole(start, take_hole(end, ends[end])[1] if end in ends else end)
    return validate(buffers, offsets)


def has_omnimalloc() -> bool:
    return importlib.util.find_spec("omnimalloc") is not None


def _run_omnimalloc(buffers: Lifetimes, name: str, seconds: float, results: Connection) -> None:
    import omnimalloc
    from omnimalloc.allocators import BaseAllocator
    from omnimalloc.common.parallel import set_max_threads

    most_seconds = int(2 * seconds) + 2
    resource.setrlimit(resource.RLIMIT_CPU, (most_seconds, most_seconds))
    resource.setrlimit(resource.RLIMIT_AS, (PEER_MEMORY, PEER_MEMORY))
    set_max_threads(1)  # so that its time limit is one of CPU time, as ours is
    allocator = BaseAllocator.registry()[name](**({} if name == "omni" else {"timeout": seconds}))
    allocations = tuple(
        omnimalloc.Allocation(id=index, size=buffer.size, start=buffer.lower, end=buffer.upper)
        for index, buffer in enumerate(buffers)
    )
    pool, start = omnimalloc.Pool(id="pool", allocations=allocations), time.process_time()
    try:
        placed = omnimalloc.allocate(pool, allocator=allocator).allocations
    except MemoryError:
        return
    spent = time.process_time() - start
    offsets = [each.offset for each in sorted(placed, key=lambda each: each.id)]
    results.send(Result(validate(buffers, offsets), spent, name))


def best_of_omnimalloc(buffers: Lifetimes, seconds: float) -> Result | None:
    """Gives each allocator the whole time. One is left out if it takes twice that, or 3 GiB."""
    found: list[Result] = []
    context = multiprocessing.get_context("fork")
    for name in OMNIMALLOC_ALLOCATORS:
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=_run_omnimalloc, args=(buffers, name, seconds, sender))
        process.start()
        process.join()
        if process.exitcode == 1:
            raise RuntimeError(f"OmniMalloc's {name} failed")
        if receiver.poll():
            found.append(receiver.recv())
        if found and found[-1].size == buffers.peak_live_bytes:
            break
    return min(found, default=None)
