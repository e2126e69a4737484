"""What an executor pays for each view, and for passing an array to a compiled function."""

import importlib
import importlib.util
import timeit
from functools import partial
from typing import Any

import numpy as np
import report

import vmmem

CACHE_SHAPE = (12, 1024, 64)  # GPT-2's heads, positions and features
CALLS = 20_000
ROUNDS = 11

VIEWS = ["x[3]", "x[:, 7]", "x[:, :300]", "x[2:, ::2, None]", "x.reshape(-1, 64)", "len(x)"]
WRITES = ["x[:, 7] = keys"]


def nanoseconds(statement: str, names: dict[str, Any]) -> float:
    return timeit.timeit(statement, globals=names, number=CALLS) / CALLS * 1e9


def compare(statement: str, contenders: dict[str, dict[str, Any]]) -> tuple[list[str], float]:
    """A row of the table, and the first contender's time over the second's."""
    timers = {name: partial(nanoseconds, statement, names) for name, names in contenders.items()}
    ours, theirs = report.medians(timers, ROUNDS).values()
    return [statement, f"{ours:.0f}", f"{theirs:.0f}"], ours / theirs


def beside_numpy(targets: report.Targets) -> None:
    keys = np.ones(CACHE_SHAPE[::2], np.float32)
    contenders: dict[str, dict[str, Any]] = {
        "vmmem": {"x": vmmem.zeros(CACHE_SHAPE), "keys": keys},
        "NumPy": {"x": np.zeros(CACHE_SHAPE, np.float32), "keys": keys},
    }
    results = {statement: compare(statement, contenders) for statement in VIEWS + WRITES}
    rows = [row for row, _ in results.values()]
    report.table("Views of a cache: ns for each", ("work", *contenders), rows)
    slowest = max(results[statement][1] for statement in VIEWS)
    targets.at_most("the slowest view: time over NumPy's", slowest, 1.25)


def beside_torch(targets: report.Targets) -> None:
    work = "a tvm-ffi call: time over that with a PyTorch tensor"
    if not all(map(importlib.util.find_spec, ("torch", "tvm_ffi"))):
        targets.unmeasured(work, "PyTorch and tvm-ffi")
        return
    torch, ffi = map(importlib.import_module, ("torch", "tvm_ffi"))
    functions = {name: ffi.get_global_func(f"testing.{name}") for name in ("nop", "echo")}
    contenders = {
        "vmmem": {"x": vmmem.zeros(CACHE_SHAPE), **functions},
        "PyTorch": {"x": torch.zeros(CACHE_SHAPE), **functions},
    }
    results = [compare(call, contenders) for call in ("nop(x)", "nop(x, x, x)", "echo(x)")]
    title = "Calls through tvm-ffi, where echo returns its argument: ns for each"
    report.table(title, ("work", *contenders), [row for row, _ in results])
    targets.at_most(work, max(ratio for _, ratio in results), 1.0)


def run(targets: report.Targets) -> None:
    beside_numpy(targets)
    beside_torch(targets)
