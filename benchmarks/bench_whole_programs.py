"""Measures unmodified programs under `vmmem run` and under its peers. Run it on an idle machine."""

import argparse
import contextlib
import ctypes.util
import math
import os
import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import preload_costs
import service_load
from builds import release_build
from contenders import Contender, Job
from report import Figures, Targets, alternate, median_figures, show, table
from whole_programs import PROGRAMS

import vmmem

PARTS = "programs", "service", "malloc", "start-up"
PEERS = "glibc", "tcmalloc", "jemalloc"
OURS = "vmmem-run"
ON_REQUEST = "hosts-only", "preload"

THROUGH_MALLOC = {"ARROW_DEFAULT_MEMORY_POOL": "system", "ONNX_ARENA": "off"}
"""Arrow and ONNX Runtime have allocators of their own, which `vmmem run` replaces. A preloaded
malloc would never see that memory without these settings."""

ONE_THREAD = {
    "OPENCV_FOR_THREADS_NUM": "1",
    "ARROW_IO_THREADS": "1",
    "JAX_PLATFORMS": "cpu",
}


def available_contenders() -> dict[str, Contender]:
    vmmem_run = str(Path(sys.executable).with_name("vmmem")), "run"
    libraries = {
        "tcmalloc": ctypes.util.find_library("tcmalloc_minimal"),
        "jemalloc": ctypes.util.find_library("jemalloc"),
        "preload": vmmem.preload_path(),
    }
    contenders = [
        Contender("glibc", hooked=False),
        Contender(OURS, malloc=vmmem.preload_path(), launcher=vmmem_run),
        Contender("hosts-only", launcher=(*vmmem_run, "--hosts-only")),
        *(
            Contender(name, hooked=False, malloc=library, environment=THROUGH_MALLOC)
            for name, library in libraries.items()
            if library
        ),
    ]
    return {each.name: each for each in contenders}


@contextlib.contextmanager
def on_one_core() -> Iterator[None]:
    """One core may be busier than another, and XLA starts a thread for each core that it sees."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def compare(
    work: str, runs: Mapping[str, Callable[[], Figures]], rounds: int
) -> dict[str, Figures]:
    """The median figures of each contender. Exits unless all of them computed the same result."""
    print(f"Running {work}", file=sys.stderr)
    samples = alternate(runs, rounds)
    results = {name: [run["result"] for run in some] for name, some in samples.items()}
    first, *others = (result for some in results.values() for result in some)
    # Vector code may add in another order when a buffer has another alignment.
    if not all(math.isclose(first, other, rel_tol=1e-6) for other in others):
        sys.exit(f"error: the results of {work} differ: {results}")
    return median_figures(samples)


def can_judge(work: str, contenders: Sequence[Contender], targets: Targets) -> bool:
    names = {each.name for each in contenders}
    if missing := [name for name in (*PEERS, OURS) if name not in names]:
        targets.unmeasured(work, ", ".join(missing))
    return not missing


def over_the_best_peer(row: Mapping[str, Figures], figure: str) -> float:
    return row[OURS][figure] / min(row[peer][figure] for peer in PEERS)


def programs(
    names: Sequence[str], contenders: Sequence[Contender], rounds: int, targets: Targets
) -> None:
    results = {}
    for name in names:
        job = Job("whole_program_runner.py", {"module": PROGRAMS[name]}, environment=ONE_THREAD)
        results[name] = compare(name, {c.name: partial(c.run, job) for c in contenders}, rounds)
    show("Programs: RSS after the imports, MiB", "{after_imports:.0f}", results)
    title = "Programs: peak RSS growth, MiB; CPU seconds of the last two of three runs"
    show(title, "{growth:.0f}, {seconds:.2f}", results)
    if not can_judge("programs", contenders, targets):
        return

    growth = {name: over_the_best_peer(row, "growth") for name, row in results.items()}
    for name, ratio in growth.items():
        targets.at_most(f"{name}: RSS growth over the best peer's", ratio, 1.05)
    seconds = {
        name: geometric_mean(row[name]["seconds"] for row in results.values())
        for name in (*PEERS, OURS)
    }
    mean = f"geometric mean of {len(results)}"
    targets.at_most(f"{mean}: RSS growth over the best peer's", geometric_mean(growth.values()), 1)
    targets.at_least(f"{mean}: speed over glibc's", seconds["glibc"] / seconds[OURS], 1.3)
    targets.at_most(f"{mean}: time over tcmalloc's", seconds[OURS] / seconds["tcmalloc"], 1.03)


def set_for_a_service(contender: Contender) -> Contender:
    """Without its background thread, jemalloc returns memory only while it is being called."""
    if contender.name != "jemalloc":
        return contender
    environment = {**contender.environment, "MALLOC_CONF": "background_thread:true"}
    return replace(contender, environment=environment)


def service(contenders: Sequence[Contender], rounds: int, targets: Targets) -> None:
    model = service_load.model_environment()
    runs = {c.name: partial(service_load.measure, set_for_a_service(c), model) for c in contenders}
    row = compare("the service", runs, rounds)
    lines = {
        "warm RSS, MiB": "{warm:.0f}",
        "peak RSS, MiB": "{peak:.0f}",
        "RSS after the spike, MiB": "{later:.0f}",
        "seconds after the spike": "{seconds_later:.1f}",
        "page faults": "{faults:,.0f}",
        "of those, in start-up": "{start_up_faults:,.0f}",
    }
    rows = [[line, *(cell.format(**f) for f in row.values())] for line, cell in lines.items()]
    table("The service, summed over its processes", ("figure", *row), rows)
    if not can_judge("service", contenders, targets):
        return

    ours = row[OURS]
    targets.at_most("service: peak RSS over the best peer's", over_the_best_peer(row, "peak"), 1.05)
    targets.at_most("service: RSS after the spike over warm", ours["later"] / ours["warm"], 1.15)
    fewer_faults = row["jemalloc"]["faults"] / ours["faults"]
    targets.at_least("service: jemalloc's page faults over ours", fewer_faults, 10)
    serving = {name: each["faults"] - each["start_up_faults"] for name, each in row.items()}
    targets.at_least("service: the same after start-up", serving["jemalloc"] / serving[OURS], 10)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_list = partial(parser.add_argument, nargs="+", action="extend")
    add_list("--only", choices=PARTS, help="the parts to run (default: all)")
    add_list("--programs", choices=PROGRAMS, help="the programs to run (default: all)")
    add_list(
        "--contenders",
        choices=(*PEERS, OURS, *ON_REQUEST),
        help="for the programs and the service (default: the first four). hosts-only is "
        "`vmmem run --hosts-only`, and preload is LD_PRELOAD of vmmem's library alone",
    )
    parser.add_argument(
        "--rounds", type=int, default=3, help="turns that each contender takes (default: 3)"
    )
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    return args


def main() -> None:
    args, targets = parse_arguments(), Targets()
    release_build()
    # These signals would otherwise end the benchmark at once, and leave a server running.
    for number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.default_int_handler)
    available, contenders = available_contenders(), []
    for name in args.contenders or (*PEERS, OURS):
        if name in available:
            contenders.append(available[name])
        else:
            print(f"{name} is left out: it is not installed")

    wanted = args.only or PARTS
    with on_one_core():
        if "programs" in wanted:
            programs(args.programs or list(PROGRAMS), contenders, args.rounds, targets)
        if "malloc" in wanted:
            preload_costs.small_blocks(vmmem.preload_path(), args.rounds, targets)
        if "start-up" in wanted:
            preload_costs.start_up(available["glibc"], available[OURS], args.rounds, targets)
    if "service" in wanted:
        service(contenders, args.rounds, targets)
    targets.show()


if __name__ == "__main__":
    main()
