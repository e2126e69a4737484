"""Times vmmem on cuda:0. Each allocator has a process of its own, and they take turns.

models: a transformer's training step and generation loop, on one stream and on two, beside both of
PyTorch's allocators.

traces: the recorded traces, beside the driver's allocators, PyTorch's and CuPy's. Each is called
from Python, on the legacy default stream. Its first pass over a trace measures memory.

PyTorch and CuPy take part if CUDA builds of them are installed.
"""

import argparse
import contextlib
import importlib
import multiprocessing
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

from builds import release_build
from cuda.bindings import driver
from model_traces import MODEL_TRACES, trace_name
from report import medians, table

import vmmem
from vmmem import tracing

Calls = tuple[Callable[[int], Any], Callable[[Any], object]]
NAMES = ("vmmem", "cuMemAlloc", "cuMemAllocAsync", "PyTorch", "CuPy")
ROUNDS = 3

# cuMemAlloc asks the kernel for each block, and the longest trace has 46,740 of them. So that it
# does not take most of the run, a timed pass stops after this long.
SECONDS_FOR_A_PASS = 2


class OutOfTimeError(Exception):
    pass


def checked(results: tuple[Any, ...]) -> Any:
    status, *values = results
    if status:
        raise RuntimeError(repr(status))
    return values[0] if values else None


def drop(_block: object) -> None:
    """For allocators whose blocks are freed with their last reference."""


# ---- In an allocator's process ----

load = cache(tracing.load)


@cache
def calls_of(name: str) -> Calls:
    """Starts CUDA and the allocator's library, and returns its allocate and free."""
    checked(driver.cuInit(0))
    checked(driver.cuCtxSetCurrent(checked(driver.cuDevicePrimaryCtxRetain(0))))
    if name == "vmmem":
        return lambda size: vmmem.empty(size, "uint8", "cuda:0"), drop
    if name == "cuMemAlloc":
        return lambda size: checked(driver.cuMemAlloc(size)), driver.cuMemFree
    if name == "cuMemAllocAsync":
        pool = checked(driver.cuDeviceGetDefaultMemPool(0))
        threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        checked(driver.cuMemPoolSetAttribute(pool, threshold, driver.cuuint64_t(2**63)))
        return (
            lambda size: checked(driver.cuMemAllocAsync(size, 0)),
            lambda ptr: driver.cuMemFreeAsync(ptr, 0),
        )
    if name == "PyTorch":
        torch = importlib.import_module("torch")
        torch.cuda.init()
        return partial(torch.empty, dtype=torch.uint8, device="cuda:0"), drop
    return partial(importlib.import_module("cupy").empty, dtype="uint8"), drop


def memory_over_live(name: str, path: Path) -> float:
    """The most device memory taken in one pass, over the trace's peak live bytes.

    Asking the driver is slow, so it is asked only when the live bytes reach a new peak, which is
    when cuMemAlloc holds the most, and at the end, which is when a pool does.
    """
    trace, (allocate, free) = load(path), calls_of(name)
    free_bytes, live, peak = [checked(driver.cuMemGetInfo())], 0, 0

    def allocate_and_measure(size: int, _alignment: int) -> tuple[Any, int]:
        nonlocal live, peak
        block = allocate(max(size, 1))
        live += size
        if live > peak:
            peak = live
            free_bytes.append(checked(driver.cuMemGetInfo()))
        return block, size

    def free_and_count(held: tuple[Any, int]) -> None:
        nonlocal live
        free(held[0])
        live -= held[1]

    tracing.play(trace, allocate_and_measure, free_and_count)
    free_bytes.append(checked(driver.cuMemGetInfo()))
    return float(free_bytes[0] - min(free_bytes)) / peak


def microseconds_for_a_block(name: str, path: Path) -> float:
    trace, (allocate, free) = load(path), calls_of(name)
    checked(driver.cuCtxSynchronize())
    start, blocks = time.perf_counter(), 0

    def allocate_until_out_of_time(size: int, _alignment: int) -> Any:
        nonlocal blocks
        if blocks % 256 == 255 and time.perf_counter() - start > SECONDS_FOR_A_PASS:
            raise OutOfTimeError
        blocks += 1
        return allocate(max(size, 1))

    with contextlib.suppress(OutOfTimeError):
        tracing.play(trace, allocate_until_out_of_time, free)
    checked(driver.cuCtxSynchronize())
    return (time.perf_counter() - start) * 1e6 / blocks


def why_unusable(name: str) -> str:
    """Nothing, if the allocator works. This is text, since not every exception can be pickled."""
    try:
        allocate, free = calls_of(name)
        free(allocate(1))
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return ""


# ---- In the main process ----


def new_process() -> Executor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def reason_to_leave_out(name: str) -> str:
    with new_process() as process:
        return process.submit(why_unusable, name).result()


def usable_allocators() -> list[str]:
    names = []
    for name in NAMES:
        if not (reason := reason_to_leave_out(name)):
            names.append(name)
        elif name == "vmmem":
            sys.exit(f"error: vmmem cannot allocate on cuda:0: {reason}")
        else:
            print(f"{name} is left out: {reason}")
    return names


def measure(path: Path, names: Sequence[str]) -> list[str]:
    """One row. Only one process works at a time, because free memory is the whole device's."""
    with contextlib.ExitStack() as stack:
        processes = {name: stack.enter_context(new_process()) for name in names}

        def ask(function: Callable[[str, Path], float], name: str) -> float:
            return processes[name].submit(function, name, path).result()

        memory = {name: ask(memory_over_live, name) for name in names}
        passes = {name: partial(ask, microseconds_for_a_block, name) for name in names}
        times = medians(passes, ROUNDS)
    return [trace_name(path), *(f"{memory[name]:.2f}, {times[name]:.1f}" for name in names)]


def traces(card: str, dry_run: bool) -> None:
    names = usable_allocators()
    shortest, rows = min(MODEL_TRACES, key=lambda path: path.stat().st_size), []
    try:
        for path in [shortest] if dry_run else MODEL_TRACES:
            rows.append(measure(path, names))
            print(f"{card}: ran {', '.join(names)} on {trace_name(path)}", flush=True)
    finally:  # an interrupted run still shows the traces that it finished
        if not dry_run:
            title = "Device memory taken / peak live; us to allocate and free a block, once warm"
            table(title, ("trace", *names), rows)


def models(card: str, dry_run: bool) -> None:
    if reason := reason_to_leave_out("PyTorch"):
        print(f"The models are left out: {reason}")
    else:
        importlib.import_module("gpu_models").compare(card, dry_run)


PARTS = {"models": models, "traces": traces}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", choices=PARTS, action="append", help="may be repeated")
    parser.add_argument(
        "--dry-run", action="store_true", help="do a little of each part, and print no figures"
    )
    args = parser.parse_args()
    if not args.dry_run:
        release_build()
    if not vmmem.cuda_device_count():
        sys.exit("error: there is no CUDA device")
    card = checked(driver.cuDeviceGetName(100, 0)).split(b"\0")[0].decode()
    if card.startswith("Simulated") and not args.dry_run:
        sys.exit("error: the simulated driver's timings would mean nothing")
    for name in args.only or PARTS:
        PARTS[name](card, args.dry_run)


if __name__ == "__main__":
    main()
