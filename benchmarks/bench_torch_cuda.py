"""PyTorch's CUDA build on the simulated driver: vmmem beside both of PyTorch's own allocators.

Counts of calls and bytes do not depend on the machine. The times are of the host's code alone,
since kernels do nothing and the simulated driver's calls cost what they happen to.
"""

import argparse
import operator
import os
from collections import Counter
from collections.abc import Callable
from functools import partial, reduce
from pathlib import Path

import simulated_work as work
import torch_workloads
from builds import release_build
from fresh_process import call
from model_traces import MODEL_TRACES, trace_name
from report import Targets, table
from torch_allocators import DEFAULT, EXPANDABLE, NAMES, VMMEM

from vmmem import tracing

KIB, MIB, GIB = 2**10, 2**20, 2**30
PAGE = 2 * MIB
ROUNDS = 501

# The smallest device for each trace when every page has a handle of its own, and so can be moved.
# Larger handles must not cost more than 2% beyond these.
MIB_WITH_A_HANDLE_FOR_EACH_PAGE = {
    "bert-dynamic": 182,
    "distilbert-train": 1058,
    "gpt2-generate": 212,
    "resnet50-dynamic": 180,
    "resnet50-static": 48,
}

WORKLOADS = [
    torch_workloads.training,
    torch_workloads.training_at_one_length,
    torch_workloads.training_with_prefetch,
    torch_workloads.training_with_empty_cache,
    torch_workloads.generation,
    torch_workloads.generation_on_two_streams,
    torch_workloads.pipeline,
    torch_workloads.training_in_graphs,
]

with_room = partial(call, env={"CUDA_SIM_MEMORY": 32 * GIB, "CUDA_SIM_MAPS_IN_CAPTURE": 1})


def allocators_calls(made: dict[str, Counter[str]]) -> dict[str, int]:
    """Leaves out the calls that are made whichever allocator serves, which are PyTorch's own. Its
    device guard calls cuDevicePrimaryCtxGetState twice for each tensor, for example."""
    common = reduce(operator.and_, made.values())
    return {name: (counts - common).total() for name, counts in made.items()}


def calls(targets: Targets) -> None:
    rows, array_rows = [], []
    for path in MODEL_TRACES:
        for on_side_stream, stream in enumerate(("default stream", "side stream")):
            label = f"{trace_name(path)}, {stream}"
            made = {name: with_room(work.warm_calls, name, path, on_side_stream) for name in NAMES}
            counts = allocators_calls(made)
            rows.append([label, *map(str, counts.values())])
            targets.at_most(f"{label}: driver calls once warm", counts[VMMEM], 0)
        results = [with_room(work.warm_calls_of_arrays, kind, path) for kind in work.STREAM_KINDS]
        blocks = len(tracing.load(path))
        array_rows.append([trace_name(path), *(f"{made.total() / blocks:.3f}" for made in results)])
    table("torch.empty: the allocator's driver calls in the second pass", ("trace", *NAMES), rows)
    title = "vmmem.empty: driver calls for each block in the second pass"
    table(title, ("trace", *work.STREAM_KINDS), array_rows)


def reserved(targets: Targets) -> None:
    rows = []
    for path in MODEL_TRACES:
        label, live = trace_name(path), tracing.load(path).peak_live_bytes
        peaks = {name: with_room(work.reserved_for_trace, name, path) for name in NAMES}
        rows.append([label, f"{live / MIB:.0f}", *(f"{peaks[n] / live:.2f}" for n in NAMES)])
        ratio = peaks[VMMEM] / peaks[EXPANDABLE]
        targets.at_most(f"{label}: reserved over expandable's", ratio, 1)
    table("With room to spare: peak reserved / peak live", ("trace", "live MiB", *NAMES), rows)


def workloads(targets: Targets) -> None:
    rows = []
    for workload in WORKLOADS:
        label = workload.__name__.replace("_", " ")
        live = with_room(work.live_in_workload, workload)
        results = {name: with_room(work.run_workload, name, workload) for name in NAMES}
        counts = allocators_calls({name: made for name, (_, made) in results.items()})
        cells = (f"{results[name][0] / live:.2f}, {counts[name]}" for name in NAMES)
        rows.append([label, f"{live / MIB:.0f}", *cells])
        ratio = results[VMMEM][0] / results[EXPANDABLE][0]
        targets.at_most(f"{label}: reserved over expandable's", ratio, 1)
    title = "Peak reserved / peak live; the allocator's driver calls in the third round"
    table(title, ("work", "live MiB", *NAMES), rows)


def smallest_device(name: str, path: Path, live: int) -> int:
    """In bytes, by bisection. That assumes that what fits one device fits any larger one."""
    too_few, enough = (live - 1) // PAGE, with_room(work.reserved_for_trace, name, path) // PAGE
    while enough - too_few > 1:
        pages = (too_few + enough) // 2
        if call(work.reserved_for_trace, name, path, env={"CUDA_SIM_MEMORY": pages * PAGE}):
            enough = pages
        else:
            too_few = pages
    return int(enough * PAGE)


def smallest(targets: Targets) -> None:
    rows = []
    for path in MODEL_TRACES:
        label, live = trace_name(path), tracing.load(path).peak_live_bytes
        sizes = {name: smallest_device(name, path, live) for name in NAMES}
        rows.append([label, *(f"{size // MIB}, {size / live:.2f}" for size in sizes.values())])
        ratio = sizes[VMMEM] / MIB / MIB_WITH_A_HANDLE_FOR_EACH_PAGE[label]
        targets.at_most(f"{label}: smallest device over that with 2 MiB handles", ratio, 1.02)
    table("The smallest device that fits: MiB; over peak live", ("trace", *NAMES), rows)


def creates(targets: Targets) -> None:
    label, blocks, size = "8 GiB in blocks of 128 MiB", 64, 128 * MIB
    counts = {name: with_room(work.creates, name, blocks, size) for name in NAMES}
    table(
        "cuMemCreate or cuMemAlloc calls", ("work", *NAMES), [[label, *map(str, counts.values())]]
    )
    targets.at_most(f"{label}: creates for each page", counts[VMMEM] * PAGE / (blocks * size), 0.25)


def sleep(targets: Targets) -> None:
    rows, steps = [], {}
    for keep in True, False:
        label = f"keep={keep}"
        held, freed, steps[f"sleep, {label}"], steps[f"wake, {label}"] = with_room(
            work.sleep_and_wake, keep
        )
        rows.append([label, str(held // MIB), str(freed // MIB), f"{freed / held:.1%}"])
        targets.at_least(f"sleep, {label}: share of the pool that is free", freed / held, 0.98)
    title = "GPT-2 medium's weights in a budget, put to sleep"
    table(title, ("work", "pool MiB", "freed MiB", "share"), rows)
    names = sorted(reduce(operator.or_, steps.values()))
    rows = [[name, *(str(made[name]) for made in steps.values())] for name in names]
    rows.append(["all", *(str(made.total()) for made in steps.values())])
    table("Driver calls", ("call", *steps), rows)


def empty(targets: Targets) -> None:
    sizes = {"4 B": 4, "64 KiB": 64 * KIB, "4 MiB": 4 * MIB, "256 MiB": 256 * MIB}
    cases = {label: partial(work.tensor, size=size) for label, size in sizes.items()}
    cases |= {trace_name(path): partial(work.tensor_of_trace, path=path) for path in MODEL_TRACES}
    rows = []
    for label, case in cases.items():
        contenders = {name: partial(case, name) for name in NAMES}
        times = with_room(work.times, contenders, ROUNDS)
        rows.append([label, *(f"{time:.2f}" for time in times.values())])
        ratio = times[VMMEM] / times[DEFAULT]
        targets.at_most(f"torch.empty of {label}: time over the default's", ratio, 1)
    table("torch.empty, made and dropped: us of CPU time", ("work", *NAMES), rows)


def holes(targets: Targets) -> None:
    few, many = 100, 10_000
    cases = {f"torch.empty, {name}": partial(work.tensor_among_holes, name) for name in NAMES}
    for kind in "vmmem.Stream", "bare handle":
        cases[f"vmmem.empty, {kind}"] = partial(work.array_among_holes, kind)
    rows = []
    for label, case in cases.items():
        contenders = {str(count): partial(case, count) for count in (few, many)}
        times = with_room(work.times, contenders, ROUNDS)
        rows.append([label, *(f"{time:.2f}" for time in times.values())])
        if "vmmem" in label:
            ratio = times[str(many)] / times[str(few)]
            targets.at_most(f"{label}: time among {many:,} holes over {few}", ratio, 1.5)
    title = "A pair on two streams in turn: us of CPU time"
    table(title, ("work", f"{few} holes", f"{many:,} holes"), rows)


PARTS: dict[str, Callable[[Targets], None]] = {
    part.__name__: part
    for part in (calls, reserved, workloads, smallest, creates, sleep, empty, holes)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", choices=PARTS, action="append", help="may be repeated; the last two are timed"
    )
    args = parser.parse_args()
    release_build()
    os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"  # PyTorch warns each time that memory runs out
    targets = Targets()
    for name in args.only or PARTS:
        PARTS[name](targets)
    targets.show()


if __name__ == "__main__":
    main()
