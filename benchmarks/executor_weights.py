"""Loads published models with vmmem, and with the safetensors library's NumPy and PyTorch loaders.

The files are in the page cache, so this measures the loaders and not the disk.
"""

import importlib
import importlib.util
import json
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import report
from process_status import proc_mib

import vmmem

# distilgpt2's file misaligns every tensor, and the other two align them all. The PyTorch loader
# maps such tensors as they lie, where vmmem and the NumPy loader copy them.
MODELS = ("distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2", "google-t5/t5-small")
PEERS = {"NumPy loader": "safetensors.numpy", "PyTorch loader": "safetensors.torch"}
LOADERS = ("vmmem", *PEERS)
ROUNDS, FRESH_ROUNDS = 7, 3

Weights = Mapping[str, Any]


def load_with_vmmem(path: str) -> Weights:
    """With a new pool, so that no round gains from the pages that an earlier one left idle."""
    return vmmem.load_safetensors(path, allocator=vmmem.PooledAllocator("cpu"))


def loader(name: str) -> Callable[[str], Weights]:
    return load_with_vmmem if name == "vmmem" else importlib.import_module(PEERS[name]).load_file


def bytes_of(tensor: Any) -> np.ndarray[Any, Any]:
    return np.asarray(tensor).reshape(-1).view(np.uint8)


def measure(name: str, path: str) -> report.Figures:
    load = loader(name)
    rss_before, start = proc_mib("status", "VmRSS"), time.perf_counter()
    weights = load(path)
    loaded, rss_loaded = time.perf_counter(), proc_mib("status", "VmRSS")
    for tensor in weights.values():
        bytes_of(tensor).max(initial=0)
    return {
        "load": (loaded - start) * 1000,
        "read": (time.perf_counter() - start) * 1000,
        "rss_loaded": rss_loaded - rss_before,
        "rss_read": proc_mib("status", "VmRSS") - rss_before,
    }


def measure_in_fresh_process(name: str, path: str) -> report.Figures:
    return dict(json.loads(subprocess.check_output([sys.executable, __file__, name, path])))


def in_turn(
    how: Callable[[str, str], report.Figures], path: str, rounds: int
) -> dict[str, report.Figures]:
    contenders = {name: partial(how, name, path) for name in LOADERS}
    return report.median_figures(report.alternate(contenders, rounds))


def count_differences(ours: Weights, theirs: Weights) -> int:
    def same(a: np.ndarray[Any, Any], b: np.ndarray[Any, Any]) -> bool:
        return (a.dtype, a.shape) == (b.dtype, b.shape) and np.array_equal(bytes_of(a), bytes_of(b))

    shared = ours.keys() & theirs.keys()
    unequal = sum(not same(np.asarray(ours[name]), np.asarray(theirs[name])) for name in shared)
    return len(ours.keys() ^ theirs.keys()) + unequal


def compare_results(work: str, path: str, targets: report.Targets) -> bool:
    """Returns whether every tensor is mapped."""
    ours = load_with_vmmem(path)
    differences = sum(count_differences(ours, loader(peer)(path)) for peer in PEERS)
    targets.at_most(f"{work}: tensors unlike the safetensors library's", differences, 0)
    return all(tensor.storage.allocator is None for tensor in ours.values())


def run(targets: report.Targets) -> None:
    for package in ("huggingface_hub", "safetensors", "torch"):
        if not importlib.util.find_spec(package):
            targets.unmeasured("load_safetensors", package)
            return
    from huggingface_hub import hf_hub_download

    repeated, first = {}, {}
    for model in MODELS:
        work, path = model.partition("/")[2], hf_hub_download(model, "model.safetensors")
        is_aligned = compare_results(work, path, targets)
        times = repeated[work] = in_turn(measure, path, ROUNDS)
        first[work] = in_turn(measure_in_fresh_process, path, FRESH_ROUNDS)
        for peer in PEERS:
            for key, what in ("load", "load"), ("read", "load and read"):
                ratio = times["vmmem"][key] / times[peer][key]
                targets.at_most(f"{work}: time to {what}, over the {peer}'s", ratio, 1)
        if is_aligned:
            targets.at_most(f"{work}: MiB of RSS before use", first[work]["vmmem"]["rss_loaded"], 8)

    milliseconds = "{load:.1f}, {read:.1f}"
    report.show("Weights: ms to load, and to load and read every byte", milliseconds, repeated)
    report.show("The same for a first call, in which vmmem imports its loader", milliseconds, first)
    report.show("MiB of RSS once loaded, and once read", "{rss_loaded:.1f}, {rss_read:.1f}", first)


if __name__ == "__main__":  # the child of measure_in_fresh_process
    print(json.dumps(measure(*sys.argv[1:])))
