"""Measures host libraries with and without vmmem under them. Run it on an idle machine."""

import argparse
import contextlib
import ctypes.util
import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from builds import release_build
from report import Targets, alternate, table

from vmmem.sizes import format_size

MIB = 2**20
TCMALLOC = ctypes.util.find_library("tcmalloc_minimal")


class Figures(NamedTuple):
    seconds: float
    growth: float


@contextlib.contextmanager
def worker(work: str, allocator: str) -> Iterator[Callable[[int], dict[str, float]]]:
    command = [sys.executable, str(Path(__file__).with_name("host_workloads.py")), work, allocator]
    preload = {"LD_PRELOAD": str(TCMALLOC)} if allocator == "tcmalloc" else {}
    environment = os.environ | {"TVM_NUM_THREADS": "1"} | preload
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment) as process:

        def one_pass(argument: int) -> dict[str, float]:
            assert process.stdin
            assert process.stdout
            print(argument, file=process.stdin, flush=True)
            if not (line := process.stdout.readline()):
                sys.exit(f"error: {work} under {allocator} failed")
            return dict(json.loads(line))

        yield one_pass


def measure(
    work: str,
    allocators: Sequence[str],
    processes: int,
    rounds: int,
    arguments: Sequence[int] = (0,),
) -> dict[int, dict[str, Figures]]:
    """Each allocator has a process. After a pass to warm up, they take turns."""
    samples: dict[tuple[int, str], list[dict[str, float]]] = defaultdict(list)
    for _ in range(processes):
        with contextlib.ExitStack() as stack:
            workers = {name: stack.enter_context(worker(work, name)) for name in allocators}
            for argument in arguments:
                passes = {name: partial(ask, argument) for name, ask in workers.items()}
                runs = alternate(passes, 1 + rounds)
                if len({run["checksum"] for some in runs.values() for run in some}) != 1:
                    sys.exit(f"error: the results of {work} differ between allocators")
                for name in allocators:
                    samples[argument, name] += runs[name][1:]

    def median_of(runs: list[dict[str, float]]) -> Figures:
        return Figures(*(statistics.median(run[key] for run in runs) for key in Figures._fields))

    return {a: {name: median_of(samples[a, name]) for name in allocators} for a in arguments}


def compare(
    work: str, allocators: Sequence[str], processes: int, rounds: int
) -> dict[str, Figures]:
    (figures,) = measure(work, allocators, processes, rounds).values()
    rows = [
        [name, f"{f.growth / MIB:.0f}", f"{f.seconds * 1e3:.0f}"] for name, f in figures.items()
    ]
    table(work, ("allocator", "peak RSS growth, MiB", "ms for a pass"), rows)
    return figures


def pytorch(work: str, targets: Targets) -> None:
    figures = compare(work, ["vmmem", "default", *(["tcmalloc"] if TCMALLOC else [])], 2, 4)
    ours, default = figures["vmmem"], figures["default"]
    targets.at_most(f"{work}: RSS growth over the default's", ours.growth / default.growth, 0.7)
    targets.at_least(f"{work}: speed over the default's", default.seconds / ours.seconds, 1.1)
    versus = f"{work}: time over tcmalloc's"
    if TCMALLOC:
        targets.at_most(versus, ours.seconds / figures["tcmalloc"].seconds, 1)
    else:
        targets.unmeasured(versus, "tcmalloc")


def onnx_runtime(work: str, targets: Targets) -> None:
    ours, arena = compare(work, ["vmmem", "arena"], 3, 5).values()
    targets.at_most(f"{work}: RSS growth over the arena's", ours.growth / arena.growth, 1)
    targets.at_most(f"{work}: time over the arena's", ours.seconds / arena.seconds, 1.03)


def tvm(work: str, targets: Targets) -> None:
    ours, pooled, naive = compare(work, ["vmmem", "pooled", "naive"], 3, 7).values()
    targets.at_most(f"{work}: RSS growth over its pool's", ours.growth / pooled.growth, 0.05)
    targets.at_most(f"{work}: time over its pool's", ours.seconds / pooled.seconds, 1)
    targets.at_most(f"{work}: time over its naive allocator's", ours.seconds / naive.seconds, 1)


def numpy(work: str, targets: Targets) -> None:
    figures = measure(work, ["vmmem", "default"], 7, 7, [4**power for power in range(3, 14)])
    speeds = {size: f["default"].seconds / f["vmmem"].seconds for size, f in figures.items()}
    rows = [[format_size(size), f"{speed:.2f}"] for size, speed in speeds.items()]
    table("numpy: (a*b + c*a) * (b - c)", ("operand", "speed over the default's"), rows)
    for size in 16, 64:
        targets.at_least(f"{work}: speed at {size} MiB", speeds[size * MIB], 1.3)
    targets.at_most(f"{work}: time at its worst size", 1 / min(speeds.values()), 1.05)


def main() -> None:
    parts = {"resnet": pytorch, "minilm": pytorch, "onnxruntime": onnx_runtime}
    parts |= {"tvm": tvm, "numpy": numpy}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, action="append", help="may be repeated")
    args, targets = parser.parse_args(), Targets()
    release_build()
    # Every allocator runs on the same core, since one core may be busier than another.
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    for work in args.only or parts:
        parts[work](work, targets)
    targets.show()


if __name__ == "__main__":
    main()
