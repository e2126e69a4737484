"""One process makes some weights, and sends many views of them to each of four workers."""

import contextlib
import glob
import importlib.util
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import report
from process_status import proc_mib

import vmmem

MIB = 2**20
WORKERS = 4
SINGLE_MESSAGES = 200

# What the kernel calls vmmem's shared memory, and PyTorch's.
SHARED_NAMES = "/memfd:vmmem-shared", "/dev/shm/torch_"


def carve(storage: vmmem.Storage, count: int) -> list[Any]:
    np.asarray(storage.alloc_ndarray(0, storage.nbytes, "uint8")).fill(1)
    size = storage.nbytes // count
    return [storage.alloc_ndarray(index * size, size, "uint8") for index in range(count)]


def shared_views(nbytes: int, count: int) -> list[Any]:
    return carve(vmmem.Storage.shared(nbytes), count)


def plain_views(nbytes: int, count: int) -> list[Any]:
    return carve(vmmem.empty(nbytes, "uint8").storage, count)


def torch_views(nbytes: int, count: int) -> list[Any]:
    import torch

    whole = torch.empty(nbytes, dtype=torch.uint8).share_memory_().fill_(1)
    return list(whole.split(nbytes // count)[:count])


Maker = Callable[[int, int], list[Any]]


def prepare(make: Maker, control: Connection) -> None:
    """Loads the libraries, so that they do not count, and waits for the word to begin."""
    make(1, 1)
    control.send(None)
    control.recv()


def work(make: Maker, control: Connection, creator: Connection) -> None:
    prepare(make, control)
    views = creator.recv()
    creator.send(None)
    for _ in range(SINGLE_MESSAGES):
        creator.send(len(creator.recv().shape))
    control.send(all(np.asarray(view).all() for view in views))
    control.recv()


def seconds_to_send(value: object, worker: Connection) -> float:
    start = time.perf_counter()
    worker.send(value)
    worker.recv()
    return time.perf_counter() - start


def create(
    make: Maker, control: Connection, workers: list[Connection], nbytes: int, count: int
) -> None:
    prepare(make, control)
    views = make(nbytes, count)
    all_views = [seconds_to_send(views, worker) for worker in workers]
    one_view = [
        seconds_to_send(views[0], worker) for worker in workers for _ in range(SINGLE_MESSAGES)
    ]
    control.send((statistics.median(all_views), statistics.median(one_view)))
    control.recv()


def shared_files(pid: int | str) -> list[int]:
    """The inode of each descriptor of shared memory that the process has."""
    inodes = []
    for link in glob.glob(f"/proc/{pid}/fd/*"):
        with contextlib.suppress(OSError):  # It has just been closed.
            if os.readlink(link).startswith(SHARED_NAMES):
                inodes.append(os.stat(link).st_ino)
    return inodes


def shared_mib_of_the_machine() -> float:
    return int(Path("/proc/meminfo").read_text().split("Shmem:")[1].split()[0]) / 1024


def measure(make: Maker, nbytes: int, count: int, method: str = "spawn") -> report.Figures:
    context: Any = multiprocessing.get_context(method)
    controls, far_ends = zip(*(context.Pipe() for _ in range(1 + WORKERS)), strict=True)
    to_workers, to_creator = zip(*(context.Pipe() for _ in range(WORKERS)), strict=True)
    jobs: list[tuple[Any, tuple[Any, ...]]] = [(create, (far_ends[0], to_workers, nbytes, count))]
    jobs += [(work, ends) for ends in zip(far_ends[1:], to_creator, strict=True)]
    processes = [context.Process(target=job, args=(make, *rest), daemon=True) for job, rest in jobs]

    def reports() -> list[Any]:
        for control in controls:
            if not control.poll(300):
                raise TimeoutError("a process has failed")
        return [control.recv() for control in controls]

    def total_pss() -> float:
        return sum(proc_mib("smaps_rollup", "Pss", process.pid) for process in processes)

    for process in processes:
        process.start()
    reports()
    pss_before, machine_before = total_pss(), shared_mib_of_the_machine()
    for control in controls:
        control.send(None)
    (all_views, one_view), *correct = reports()
    assert all(correct)
    pss = total_pss() - pss_before
    files = [shared_files(process.pid) for process in processes]
    for process in processes:
        process.kill()
        process.join()
    return {
        "pss": pss,
        "descriptors": max(map(len, files)),
        "holders_left": sum(inode in files[0] for inode in shared_files("[0-9]*")),
        "left": max(shared_mib_of_the_machine() - machine_before, 0),
        "all_views": all_views * 1e3,
        "one_view": one_view * 1e6,
    }


def run(targets: report.Targets) -> None:
    nbytes, count = 256 * MIB, 10_000
    makers = {"Storage.shared": shared_views, "plain pickling": plain_views}
    if importlib.util.find_spec("torch"):
        makers["torch.multiprocessing"] = torch_views
    results = {name: measure(make, nbytes, count) for name, make in makers.items()}
    rows = {
        "growth of the five processes' PSS, MiB": "{pss:.0f}",
        "descriptors of shared memory in each": "{descriptors:.0f}",
        "shared memory left after kill -9, MiB": "{left:.1f}",
        "sending all the views to a worker, ms": "{all_views:.0f}",
        "sending one more view, us": "{one_view:.0f}",
    }
    report.table(
        f"{count:,} views of {nbytes // MIB} MiB, sent to {WORKERS} workers",
        ("", *results),
        [(row, *(cell.format(**one) for one in results.values())) for row, cell in rows.items()],
    )
    ours = results["Storage.shared"]
    # The margin is for the 50,000 array objects, and for what pickling them leaves in the heaps.
    targets.at_most("shared storage: copies in total PSS", ours["pss"] * MIB / nbytes, 1.2)
    targets.at_most("shared storage: descriptors in each process", ours["descriptors"], 1)
    targets.at_most("shared storage: descriptors left after kill -9", ours["holders_left"], 0)
    targets.at_most("shared storage: MiB left after kill -9", ours["left"], 1)
