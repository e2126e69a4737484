"""Times training and generation on cuda:0, with each allocator that PyTorch can have."""

import contextlib
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial

import torch
import torch_allocators
import torch_workloads
from report import medians, table
from torch_allocators import NAMES
from torch_workloads import Round

Workload = Callable[[], Round]

MIB = 2**20
ROUNDS = 5
STEPS = len(torch_workloads.LENGTHS)
TOKENS = len(torch_workloads.PROMPTS) * torch_workloads.NEW_TOKENS

# Each workload, and how many steps or tokens are in one round of it.
WORKLOADS: dict[str, tuple[Workload, int]] = {
    "training step": (torch_workloads.training, STEPS),
    "training step, two streams": (torch_workloads.training_with_prefetch, STEPS),
    "generated token": (torch_workloads.generation, TOKENS),
    "generated token, two streams": (torch_workloads.generation_on_two_streams, 2 * TOKENS),
}


@cache
def _prepared(name: str, workload: Workload) -> Round:
    torch_allocators.use(name)
    return workload()


def _milliseconds_for_a_round(name: str, workload: Workload) -> float:
    one_round = _prepared(name, workload)
    torch.cuda.synchronize()
    start = time.perf_counter()
    one_round()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3


def _measure(workload: Workload, units: int, rounds: int) -> list[str]:
    """A cell for each allocator. Each has a process of its own, and they take turns."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo"])  # optimisers import the second
    with contextlib.ExitStack() as stack:
        processes = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in NAMES}

        def one_round(name: str) -> float:
            return processes[name].submit(_milliseconds_for_a_round, name, workload).result()

        first = {name: one_round(name) for name in NAMES}
        warm = medians({name: partial(one_round, name) for name in NAMES}, rounds)
        cells = []
        for name, process in processes.items():
            peak = process.submit(torch_allocators.peak_reserved_bytes, name).result()
            cells.append(f"{first[name] / units:.2f}, {warm[name] / units:.2f}, {peak / MIB:.0f}")
        return cells


def compare(card: str, dry_run: bool) -> None:
    rows = []
    try:
        for label, (workload, units) in WORKLOADS.items():
            rows.append([label, *_measure(workload, units, 1 if dry_run else ROUNDS)])
            print(f"{card}: ran PyTorch with {', '.join(NAMES)} on a {label}", flush=True)
    finally:  # an interrupted run still shows the work that it finished
        if not dry_run:
            title = "A transformer: ms in the first round; ms once warm; peak reserved MiB"
            table(title, ("work", *NAMES), rows)
