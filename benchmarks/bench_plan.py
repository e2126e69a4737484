"""Measures the planner, and what recording costs. Run it on an idle machine."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

from builds import release_build
from model_traces import MODEL_TRACES, PLAN_TRACES, trace_name
from report import Targets, medians, table

import vmmem
from vmmem.lifetimes import Lifetimes, load
from vmmem.planning import plan

MIB = 2**20
ROUNDS = 5
HEADER = "buffers", "first plan / bound", "size / bound", "seconds"


def seconds_for(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def measure(path: Path, capacity: int | None, alignment: int) -> tuple[list[str], float, float]:
    """A table row, the plan's size over the capacity or lower bound, and the seconds for a call."""
    work = partial(plan, path, capacity, 30, alignment=alignment)
    result, first = work(), plan(path, 2**60, alignment=alignment)
    seconds = statistics.median(seconds_for(work) for _ in range(ROUNDS))
    ratios = (f"{size / result.lower_bound:.4f}" for size in (first.size, result.size))
    row = [trace_name(path), f"{len(result.buffers):,}", *ratios, f"{seconds:.3f}"]
    return row, result.size / (capacity or result.lower_bound), seconds


def models(targets: Targets) -> None:
    rows = []
    for path in PLAN_TRACES + MODEL_TRACES:
        row, ratio, seconds = measure(path, None, 64)
        rows.append(row)
        if path in PLAN_TRACES:
            targets.at_most(f"{row[0]}: size over the bound", ratio, 1)
            targets.at_most(f"{row[0]}: seconds", seconds, 2)
    table("Traces, at 64-byte alignment", ("trace", *HEADER), rows)


def instances(folder: Path | None, targets: Targets) -> None:
    paths = sorted(folder.glob("*.*.csv")) if folder else []
    if not paths:
        targets.unmeasured("hard instances", "--instances")
        return
    rows, ratios, times = zip(*(measure(p, int(p.suffixes[0][1:]), 1) for p in paths), strict=True)
    table("Hard instances, to fit their capacity", ("instance", *HEADER), rows)
    targets.at_most("hard instances: the worst size over its capacity", max(ratios), 1)
    targets.at_most("hard instances: seconds in all", sum(times), 23.5)


def in_a_row(buffers: Lifetimes, copies: int) -> Lifetimes:
    length = int(buffers.upper.max())
    return Lifetimes(
        ((copy, b.id), b.lower + copy * length, b.upper + copy * length, b.size)
        for copy in range(copies)
        for b in buffers
    )


def long_trace(targets: Targets) -> None:
    (path,) = (path for path in MODEL_TRACES if trace_name(path) == "gpt2-generate")
    words = [
        "-P",
        "-m",
        "vmmem",
        "plan",
        str(path),
        "--alignment",
        "64",
        "--time-limit",
        "9",
        "--json",
    ]
    start, pipe = time.perf_counter(), subprocess.PIPE
    with subprocess.Popen(
        [sys.executable, *words], stdout=pipe, stderr=subprocess.DEVNULL
    ) as process:
        assert process.stdout
        result, usage = json.load(process.stdout), os.wait4(process.pid, 0)[2]
    name = "vmmem plan gpt2-generate"
    targets.at_most(f"{name}: seconds", time.perf_counter() - start, 10)
    targets.at_most(f"{name}: peak RSS, MiB", usage.ru_maxrss / 1024, 500)
    targets.at_most(f"{name}: size over the bound", result["size"] / result["lower_bound"], 1.01)

    first_plans = {
        str(copies): partial(plan, in_a_row(load(path), copies), 2**60, alignment=64)
        for copies in (1, 10)
    }
    seconds = medians(
        {name: partial(seconds_for, work) for name, work in first_plans.items()}, ROUNDS
    )
    rows = [[copies, f"{value:.2f}"] for copies, value in seconds.items()]
    table("The first valid plan for gpt2-generate", ("copies", "seconds"), rows)
    targets.at_most("ten copies: time over one's", seconds["10"] / seconds["1"], 15)


def recording() -> None:
    pool, calls = vmmem.PooledAllocator("cpu"), 20_000
    scope = {"empty": vmmem.empty, "pool": pool}
    off = partial(timeit.Timer("empty(1024, allocator=pool)", globals=scope).timeit, calls)
    never = vmmem.PooledAllocator("cpu")

    def on() -> float:
        with vmmem.tracing.record(pool):
            return off()

    timer = timeit.Timer("empty(1024, allocator=pool)", globals=scope | {"pool": never})
    times = medians(
        {"never recorded": partial(timer.timeit, calls), "on": on, "off again": off}, 51
    )
    rows = [[name, f"{seconds / calls * 1e9:.0f}"] for name, seconds in times.items()]
    table("vmmem.empty, made and dropped", ("recording", "ns"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--instances", type=Path, metavar="FOLDER", help="of NAME.CAPACITY.csv files"
    )
    args, targets = parser.parse_args(), Targets()
    release_build()
    # This comes first, while our RSS is low: a child process inherits its parent's peak RSS.
    long_trace(targets)
    models(targets)
    instances(args.instances, targets)
    recording()
    targets.show()


if __name__ == "__main__":
    main()
