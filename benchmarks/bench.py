"""Measures vmmem beside its peers, and says which targets hold. Run it on an idle machine."""

import argparse
import importlib
import math
import os
import statistics
import subprocess
import timeit
from dataclasses import replace
from functools import partial
from pathlib import Path

import bench_programs
import numpy as np
import peers
import versus_default
from builds import Build, release_build
from contenders import DEFAULT, Contender
from model_traces import MODEL_TRACES, trace_name
from peers import Peer
from report import Targets, alternate, medians, table

from vmmem.tracing import load

KIB, MIB = 2**10, 2**20
TCMALLOC = ("tcmalloc", "tcmalloc unaligned")
BASELINE = "baseline"
"""The name of a second build of vmmem, given with --baseline."""


def traces(available: dict[str, Peer], paths: list[Path], targets: Targets) -> None:
    chosen = {name: peer for name, peer in available.items() if name != "tcmalloc unaligned"}
    times: dict[str, list[float]] = {name: [] for name in chosen}
    rows = []
    for path in paths:
        trace = load(path)
        (blocks, starts), live = trace.events(), trace.peak_live_bytes
        # For workloads.c, a free has its size negated.
        events = np.column_stack(
            [blocks, np.maximum(trace.size[blocks], 1) * np.where(starts, 1, -1)]
        )
        replay = {
            name: partial(peer.run, "trace", len(events), data=events.tobytes())
            for name, peer in chosen.items()
        }
        row = [trace_name(path), f"{live / MIB:.0f}"]
        for name, runs in alternate(replay, 9).items():
            rss, first_ms, ms, faults = (
                statistics.median(run[key] for run in runs)
                for key in ("rss", "first_ms", "ms", "faults")
            )
            times[name].append(ms)
            row.append(f"{rss / live:.2f}, {first_ms:.0f}, {ms:.0f}, {faults:.0f}")
            if name == "vmmem":
                targets.at_most(f"{row[0]}: RSS growth, MiB", rss / MIB, 1.05 * live / MIB + 8)
        rows.append(row)
    title = "Traces: peak RSS growth / peak live; first pass's ms; second pass's ms and page faults"
    table(title, ("trace", "live MiB", *chosen), rows)

    mean = statistics.geometric_mean
    work = "second pass: speed over tcmalloc's"
    if "tcmalloc" in times:
        targets.at_least(work, mean(times["tcmalloc"]) / mean(times["vmmem"]), 1.3)
    else:
        targets.unmeasured(work, "tcmalloc")
    work = "second pass: time over each trace's best of mimalloc 3 and tuned glibc"
    if "mimalloc 3" in times:
        best = mean(map(min, times["mimalloc 3"], times["tuned glibc"]))
        targets.at_most(work, mean(times["vmmem"]) / best, 1.1)
    else:
        targets.unmeasured(work, "mimalloc 3")


def nanoseconds(peer: Peer, *arguments: object) -> float:
    return peer.run(*arguments)["ns"]


def calls(available: dict[str, Peer], targets: Targets) -> None:
    if not all(name in available for name in TCMALLOC):
        targets.unmeasured("calls from C", "tcmalloc")
        return
    chosen = {name: available[name] for name in ("vmmem", BASELINE, *TCMALLOC) if name in available}
    workloads: dict[str, tuple[int, *tuple[object, ...]]] = {
        "repeat 256 B": (41, "repeat", 256, 2_000_000),
        "repeat 4 KiB": (41, "repeat", 4 * KIB, 2_000_000),
        "repeat 1 MiB": (41, "repeat", MIB, 200_000),
        "repeat 32 MiB": (41, "repeat", 32 * MIB, 200_000),
        "random among 1,000": (41, "churn", 1, 1000, 64 * KIB, 1_000_000),
        "random among 1,000,000": (7, "churn", 1, 1_000_000, 64 * KIB, 2_000_000),
    }
    rows = []
    for work, (rounds, *arguments) in workloads.items():
        ns = medians({n: partial(nanoseconds, p, *arguments) for n, p in chosen.items()}, rounds)
        rows.append([work, *(f"{value:.1f}" for value in ns.values())])
        targets.at_most(f"{work}: time over tcmalloc's", ns["vmmem"] / ns["tcmalloc"], 2)
    table("From C: ns for one allocation and one free", ("work", *chosen), rows)

    names = [name for name in ("vmmem", BASELINE, "tcmalloc") if name in chosen]
    runs = {
        f"{name} {threads}": partial(
            nanoseconds, chosen[name], "churn", threads, 1000, 4 * KIB, 2**22
        )
        for name in names
        for threads in (1, 2)
    }
    ns = medians(runs, 41)
    scaling = {name: ns[f"{name} 1"] / ns[f"{name} 2"] for name in names}
    rows = [[name, f"{scaling[name]:.2f}"] for name in names]
    table("Two threads on blocks up to 4 KiB", ("allocator", "throughput over one's"), rows)
    targets.at_least(
        "two threads: scaling over tcmalloc's", scaling["vmmem"] / scaling["tcmalloc"], 0.85
    )


def nanoseconds_if_it_works(peer: Peer, *arguments: object) -> float:
    """Infinite if the run fails, as that of an older baseline may. Its error has been printed."""
    try:
        return nanoseconds(peer, *arguments)
    except subprocess.CalledProcessError:
        return math.inf


def scaling(builds: list[Peer]) -> None:
    """Each work is measured where it is easy, and at a count or a limit that could hurt."""
    programs = [replace(peer, source="scaling.c") for peer in builds]
    programs = [program for program in programs if program.build()]
    workloads = {
        "one block of up to 63 KiB, limit {} MiB": ("limit", 1024, 4),
        "the same on 8 threads, limit {} MiB": ("limit-threads", 1024, 2),
        "over the cache limit, {} segments": ("segments", 40, 4000),
        "owns, {} segments": ("owns", 40, 4000),
        "40 pools in turn, of {}": ("some-pools", 40, 4000),
        "all {} pools in turn": ("pools", 4000),
    }
    rows = []
    for title, (work, *numbers) in workloads.items():
        for number in numbers:
            runs = {p.name: partial(nanoseconds_if_it_works, p, work, number) for p in programs}
            rows.append([title.format(number), *(f"{ns:.0f}" for ns in medians(runs, 11).values())])
    table("Limits and large counts: ns", ("work", *(p.name for p in programs)), rows)


SETUP = """
import numpy as np, vmmem
f32, buffer, storage = np.dtype("float32"), bytearray(2**20), vmmem.empty(2**20, "uint8").storage
"""
TIME_ONE_CALL = """
import statistics, sys, timeit
print(statistics.median(timeit.repeat(sys.argv[1], number=20_000, repeat=21, globals=globals())))
"""


def python_calls_of_each_build(builds: dict[str, Build], statements: list[str]) -> None:
    """A process can import only one vmmem, so each measurement takes a new process."""

    def measure(build: Build, statement: str) -> float:
        command = [build.python, "-P", "-c", SETUP + TIME_ONE_CALL, statement]
        return float(subprocess.check_output(command)) / 20_000 * 1e9

    rows = []
    for statement in statements:
        ns = medians({name: partial(measure, b, statement) for name, b in builds.items()}, 21)
        rows.append([statement, *(f"{value:.1f}" for value in ns.values())])
    table("From Python, by build: ns", ("call", *builds), rows)


def python_calls(builds: dict[str, Build], targets: Targets) -> None:
    scope: dict[str, object] = {}
    exec(SETUP, scope)
    pairs = {
        "empty": ('vmmem.empty((64, 64), "float32")', "np.empty((64, 64), f32)"),
        "alloc_ndarray": (
            'storage.alloc_ndarray(64, (64, 64), "float32")',
            "np.ndarray((64, 64), f32, buffer, 64)",
        ),
    }
    statements = [statement for pair in pairs.values() for statement in pair]
    others = {"torch": "torch.empty((64, 64))", "tvm": 'tvm.runtime.empty((64, 64), "float32")'}
    for module, statement in others.items():
        try:
            scope[module] = importlib.import_module(module)
            statements.append(statement)
        except ImportError:
            print(f"{module} is left out: it is not installed")

    timers = {s: partial(timeit.Timer(s, globals=scope).timeit, 20_000) for s in statements}
    ns = {statement: seconds / 20_000 * 1e9 for statement, seconds in medians(timers, 51).items()}
    table("From Python: made and dropped", ("call", "ns"), [[s, f"{ns[s]:.0f}"] for s in ns])
    for work, (ours, numpy) in pairs.items():
        targets.at_most(f"{work}: time over NumPy's", ns[ours] / ns[numpy], 0.5)
    if BASELINE in builds:
        python_calls_of_each_build(builds, [ours for ours, _ in pairs.values()])


IMPORT = """
import os, time, numpy
threads, start = os.listdir("/proc/self/task"), time.perf_counter()
import vmmem
print((time.perf_counter() - start) * 1e3)
assert os.listdir("/proc/self/task") == threads and "libcuda" not in open("/proc/self/maps").read()
"""


def import_time(builds: dict[str, Build], targets: Targets) -> None:
    environment = os.environ | peers.WITH_BYTECODE

    def measure(build: Build) -> float:
        return float(subprocess.check_output([build.python, "-P", "-c", IMPORT], env=environment))

    runs = alternate({name: partial(measure, build) for name, build in builds.items()}, 22)
    ms = {name: statistics.median(times[1:]) for name, times in runs.items()}
    table("import vmmem", ("build", "ms beyond NumPy's"), [[n, f"{ms[n]:.1f}"] for n in ms])
    targets.at_most("import vmmem: ms beyond NumPy's", ms["vmmem"], 25)


def main() -> None:
    parts: tuple[str, ...] = ("traces", "calls", "scaling", "python", "import")
    parts += ("sparse", "threads", "idle", "resize", "access", "programs")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, action="append", help="may be repeated")
    parser.add_argument("--trace", type=Path, action="append", help="replay this file instead")
    parser.add_argument(
        "--baseline",
        metavar="PYTHON",
        help="also measure the vmmem that this interpreter imports, in turn with ours",
    )
    args = parser.parse_args()
    wanted, targets = args.only or parts, Targets()
    builds = {"vmmem": release_build()}
    if args.baseline:
        builds[BASELINE] = release_build(args.baseline)
    available = peers.available(builds)
    if "traces" in wanted:
        traces(available, args.trace or MODEL_TRACES, targets)
    if "calls" in wanted:
        calls(available, targets)
    if "scaling" in wanted:
        scaling([available[name] for name in builds])
    if "python" in wanted:
        python_calls(builds, targets)
    if "import" in wanted:
        import_time(builds, targets)
    contenders = [*(Contender(name, build.python) for name, build in builds.items()), DEFAULT]
    if "sparse" in wanted:
        versus_default.untouched_zeros(contenders, targets)
        versus_default.sparse_writes(contenders, targets)
    if "threads" in wanted:
        versus_default.threads_from_c(available, list(builds), targets)
        versus_default.threads_from_numpy(contenders, targets)
    if "idle" in wanted:
        versus_default.survivors(contenders, targets)
        versus_default.spikes(contenders, targets)
        versus_default.steady_work(contenders, targets)
    if "resize" in wanted:
        versus_default.resize(contenders, targets)
    if "access" in wanted:
        versus_default.arrays_in_step(contenders, targets)
        versus_default.gather_after_fork(contenders, targets)
    if "programs" in wanted:
        bench_programs.compare(contenders, bench_programs.FIXED_SEEDS, targets)
    targets.show()


if __name__ == "__main__":
    main()
