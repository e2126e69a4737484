"""Measures the planner. Run it on an idle machine."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import plan_instances as instances
from builds import release_build
from model_traces import MODEL_TRACES, PLAN_TRACES, trace_name
from plan_peers import best_fit_size, best_of_omnimalloc, has_omnimalloc
from report import Targets, medians, table

from vmmem.lifetimes import Lifetimes, load
from vmmem.planning import plan

ROUNDS = 5
LIMIT = 10
PARTS = "traces", "hard", "large", "generated", "million"
Makers = dict[str, Callable[[], Lifetimes]]

TIME_ONE_INSTANCE = """
import sys, time
from vmmem.planning import plan
plan([("warm", 0, 1, 1)])
start = time.process_time()
fits = plan(sys.argv[1], int(sys.argv[2]), 30).fits
print(time.process_time() - start if fits else "inf")
"""


def cpu_seconds_for(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def excess(size: int, bound: int) -> str:
    return f"{size / bound - 1:.2%}"


def load_trace(name: str) -> Lifetimes:
    return load(next(path for path in MODEL_TRACES if trace_name(path) == name))


def models(targets: Targets) -> None:
    rows = []
    for path in PLAN_TRACES + MODEL_TRACES:
        name, work = trace_name(path), partial(plan, path, None, 30, alignment=64)
        result, seconds = work(), medians({name: partial(cpu_seconds_for, work)}, ROUNDS)[name]
        over = excess(result.size, result.lower_bound)
        rows.append([name, f"{len(result.buffers):,}", over, f"{seconds:.3f}"])
        if path in PLAN_TRACES:
            targets.at_most(f"{name}: size over the bound", result.size / result.lower_bound, 1)
            targets.at_most(f"{name}: seconds", seconds, 2)
    table("Traces, at 64-byte alignment", ("trace", "buffers", "over the bound", "CPU s"), rows)


def seconds_to_fit(python: str, path: Path) -> float:
    capacity = path.suffixes[0][1:]
    # OpenBLAS's threads spin for a while after NumPy is imported, which would count as CPU time.
    env = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    command = [python, "-P", "-c", TIME_ONE_INSTANCE, str(path), capacity]
    return float(subprocess.check_output(command, env=env))


def hard(folder: Path | None, baseline: str | None, targets: Targets) -> None:
    paths = sorted(folder.glob("*.*.csv")) if folder else []
    if not paths:
        targets.unmeasured("hard instances", "--instances")
        return
    pythons = {"vmmem": sys.executable} | ({"baseline": baseline} if baseline else {})
    times = [
        medians({name: partial(seconds_to_fit, pythons[name], path) for name in pythons}, ROUNDS)
        for path in paths
    ]
    rows = [
        [trace_name(path), f"{len(load(path)):,}", *(f"{value:.3f}" for value in row.values())]
        for path, row in zip(paths, times, strict=True)
    ]
    table("Hard instances: CPU seconds to fit", ("instance", "buffers", *pythons), rows)
    total = {name: sum(row[name] for row in times) for name in pythons}
    targets.at_most("hard instances: seconds in all", total["vmmem"], 23.5)
    name = "hard instances: time over the baseline's"
    if baseline:
        targets.at_most(name, total["vmmem"] / total["baseline"], 1.05)
    else:
        targets.unmeasured(name, "--baseline")


def beside_omnimalloc(title: str, makers: Makers, targets: Targets) -> None:
    rows = []
    for name, make in makers.items():
        buffers, start = make(), time.process_time()
        ours = plan(buffers, time_limit=LIMIT)
        seconds, bound = time.process_time() - start, ours.lower_bound
        rows.append([name, f"{len(buffers):,}", excess(ours.size, bound), f"{seconds:.2f}"])
        # OmniMalloc knows no gaps, and no alignment for each buffer.
        is_plain = not len(buffers.gaps) and buffers.alignment.max() == 1
        if is_plain and not has_omnimalloc():
            targets.unmeasured(f"{name} beside OmniMalloc", "omnimalloc")
        elif is_plain and (peer := best_of_omnimalloc(buffers, LIMIT)):
            rows[-1] += [excess(peer.size, bound), f"{peer.cpu_seconds:.2f}", peer.allocator]
            targets.at_most(f"{name}: size, % of OmniMalloc's", 100 * ours.size / peer.size, 100)
    header = "instance", "buffers", "vmmem", "CPU s", "OmniMalloc", "CPU s", "allocator"
    rows = [row + [""] * (len(header) - len(row)) for row in rows]
    table(f"{title}: size over the bound, with a limit of {LIMIT} s", header, rows)


def large(paths: Sequence[Path], targets: Targets) -> None:
    files = [file for path in paths for file in sorted(path.glob("*.csv*")) or [path]]
    if files:
        makers: Makers = {trace_name(file): partial(load, file) for file in files}
        beside_omnimalloc("Large instances", makers, targets)
    else:
        targets.unmeasured("large instances", "--large")


def generated(targets: Targets) -> None:
    families = instances.random_families(20_000)
    training = partial(instances.training_graph, layers=200, micro_batches=4)
    makers: Makers = families | {
        "training": training,
        "malloc": partial(instances.malloc_trace, 50_000),
        "eight ResNets at once": lambda: instances.tiled(load_trace("resnet50-dynamic"), 8, 0.93),
        "medium lives, aligned and fixed": lambda: instances.constrained(
            families["medium lives"]()
        ),
        "medium lives, with gaps": lambda: instances.with_gaps(families["medium lives"]()),
        "training, with gaps": lambda: instances.with_gaps(training()),
    }
    beside_omnimalloc("Generated instances", makers, targets)


def million(targets: Targets) -> None:
    rows = []
    for name, make in instances.random_families(1_000_000).items():
        buffers = make()
        best_fit, bound = best_fit_size(buffers), buffers.peak_live_bytes
        rows.append([name, excess(best_fit, bound)])
        for limit, most_seconds in (1, 1.5), (LIMIT, 15):
            start = time.perf_counter()
            size = plan(buffers, time_limit=limit).size
            seconds, work = time.perf_counter() - start, f"a million, {name}, {limit} s"
            rows[-1] += [excess(size, bound), f"{seconds:.1f}"]
            targets.at_most(f"{work}: seconds", seconds, most_seconds)
            targets.at_most(f"{work}: size, % of a best fit's", 100 * size / best_fit, 100)
    header = "instance", "best fit", "limit 1 s", "seconds", f"limit {LIMIT} s", "seconds"
    table("A million random buffers: size over the bound", header, rows)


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
        str(copies): partial(plan, instances.tiled(load(path), copies, 0), 2**60, alignment=64)
        for copies in (1, 10)
    }
    seconds = medians(
        {name: partial(cpu_seconds_for, work) for name, work in first_plans.items()}, ROUNDS
    )
    rows = [[copies, f"{value:.2f}"] for copies, value in seconds.items()]
    table("The first valid plan for gpt2-generate", ("copies", "seconds"), rows)
    targets.at_most("ten copies: time over one's", seconds["10"] / seconds["1"], 15)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--instances", type=Path, metavar="FOLDER", help="of hard NAME.CAPACITY.csv files")
    add("--baseline", metavar="PYTHON", help="with another vmmem, to time on the hard files")
    add("--large", type=Path, nargs="+", default=[], metavar="PATH", help="files, or their folder")
    add("--only", choices=PARTS, action="append", help="may be repeated")
    args, targets = parser.parse_args(), Targets()
    release_build()
    if args.baseline:
        release_build(args.baseline)
    parts = args.only or PARTS
    if "traces" in parts:
        # This comes first, while our RSS is low: a child process inherits its parent's peak RSS.
        long_trace(targets)
        models(targets)
    if "hard" in parts:
        hard(args.instances, args.baseline, targets)
    if "large" in parts:
        large(args.large, targets)
    if "generated" in parts:
        generated(targets)
    if "million" in parts:
        million(targets)
    targets.show()


if __name__ == "__main__":
    main()
