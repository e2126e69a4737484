"""Serves the same conversations under the same limit with each kind of cache, and measures that."""

import statistics
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import vmmem

from .caches import Cache, ConcatenatedCache, FullLengthCache, GrowingCache, Ledger
from .checkpoints import Checkpoint
from .measuring import in_fresh_process, page_faults, peak_rss, reset_peak_rss
from .memory import Memory
from .model import GPT2
from .scheduler import Conversation, Scheduler
from .workloads import Request

CACHES = ("full-length", "concatenated", "growing")
MIB = 2**20


class MeasuredScheduler(Scheduler):
    """Counts a layer's bytes as copied whenever growing leaves it at another address."""

    copied_bytes = 0

    def grow(self, conversation: Conversation) -> None:
        before = extents(conversation.cache)
        super().grow(conversation)
        # A cache that has only just been made, or was evicted, has nothing to compare.
        for (old, nbytes), (new, _) in zip(before, extents(conversation.cache), strict=False):
            self.copied_bytes += nbytes if new != old else 0


def extents(cache: Cache | None) -> list[tuple[int, int]]:
    return [(layer.ctypes.data, layer.nbytes) for layer in cache.layers] if cache else []


def scheduler_for(kind: str, model: GPT2, limit: int) -> MeasuredScheduler:
    if kind == "growing":
        pool = vmmem.PooledAllocator("cpu", limit=limit)
        scheduler = MeasuredScheduler(model, lambda: GrowingCache(model.config, pool))
        pool.on_out_of_memory = scheduler.evict_for
    else:
        ledger = Ledger(limit)
        numpy_cache = FullLengthCache if kind == "full-length" else ConcatenatedCache
        scheduler = MeasuredScheduler(model, lambda: numpy_cache(model.config, ledger))
        ledger.on_out_of_memory = scheduler.evict_for
    return scheduler


class Result(NamedTuple):
    replies: list[list[int]]
    at_once: list[int]
    evictions: int
    copied_bytes: int
    peak_rss: int
    added_rss: int
    page_faults: int
    seconds: float


def serve(kind: str, checkpoint: Checkpoint, requests: list[Request], limit: int) -> Result:
    activations = Memory("pooled" if kind == "growing" else "numpy")  # outside the limit
    model = GPT2(checkpoint.config, checkpoint.load_weights(), activations.empty)
    for weight in model.weights.values():
        weight.max()  # A mapped weight is not resident until it is read.
    scheduler = scheduler_for(kind, model, limit)

    reset_peak_rss()
    rss, faults, start = peak_rss(), page_faults(), time.perf_counter()
    try:
        replies, at_once = scheduler.serve(requests)
    except MemoryError as error:
        raise MemoryError(f"--limit is too small for one {kind} cache: {error}") from None
    seconds, faults, peak = time.perf_counter() - start, page_faults() - faults, peak_rss()
    counts = scheduler.evictions, scheduler.copied_bytes
    return Result(replies, at_once, *counts, peak, peak - rss, faults, seconds)


def compare_caches(
    kinds: tuple[str, ...],
    checkpoint: Checkpoint,
    requests: list[Request],
    limit: int,
    decode: Callable[[list[int]], str],
) -> None:
    lengths = sorted(len(prompt) + reply_length for prompt, reply_length in requests)
    print(
        f"{len(lengths)} conversation(s) of {lengths[0]} to {lengths[-1]} tokens, where the model "
        f"allows {checkpoint.config.n_positions}, with {limit / MIB:g} MiB for caches:\n\n"
        "                 at once                                 RSS (MiB)\n"
        "cache         most   mean  evictions   bytes copied    peak  added  page faults  time (s)",
        flush=True,
    )
    replies = {}
    for kind in kinds:
        result = in_fresh_process(serve, kind, checkpoint, requests, limit)
        replies[kind] = result.replies
        print(
            f"{kind:12} {max(result.at_once):5} {statistics.mean(result.at_once):6.1f} "
            f"{result.evictions:10,} {result.copied_bytes:14,} {result.peak_rss / MIB:7.0f} "
            f"{result.added_rss / MIB:6.0f} {result.page_faults:12,} {result.seconds:9.2f}",
            flush=True,
        )
    print("\nWith growing caches the memory is vmmem's. With the others it is plain NumPy's.")
    print("Added RSS is the peak, less the RSS once the model was loaded.\n")
    for kind in kinds:
        print(f"{kind} continues: {decode(replies[kind][0][:12])!r}")
    if any(replies[kind] != replies[kinds[0]] for kind in kinds):
        sys.exit("error: the caches' outputs differ")
    if len(kinds) > 1:
        print(f"All {sum(map(len, replies[kinds[0]])):,} new tokens are the same with each cache.")
