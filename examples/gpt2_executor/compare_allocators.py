"""Serves requests one after another with each allocator, and measures that."""

import itertools
import sys
import time
import tracemalloc
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import vmmem

from .checkpoints import Checkpoint
from .measuring import in_fresh_process, page_faults
from .memory import Memory, Tensor
from .model import GPT2, Piece
from .workloads import Request

ALLOCATORS = ("pooled", "planned", "naive", "numpy")


def new_cache(model: GPT2, memory: Memory, length: int) -> list[Tensor]:
    layers, _, heads, head_width = model.config.token_shape()
    return list(memory.empty(layers, 2, heads, length, head_width))


def generate(model: GPT2, memory: Memory, request: Request) -> list[int]:
    length = len(request.prompt) + request.reply_length
    cache = new_cache(model, memory, length)
    reply = [model.next_token(Piece(request.prompt, 0, cache))]
    for position in range(len(request.prompt), length - 1):
        reply.append(model.next_token(Piece(reply[-1:], position, cache)))
    return reply


def plan_activations(model: GPT2, allocator: vmmem.Allocator, largest: Piece) -> None:
    """Every step makes the same tensors in the same order, so the largest step's plan suits all."""
    with vmmem.tracing.record(allocator) as trace:
        model.next_token(largest)
    plan = vmmem.planning.plan(trace, alignment=64)
    memory, names = plan.allocate(allocator=allocator), itertools.cycle(plan.offsets)
    model.empty = lambda *shape: np.asarray(memory.array(next(names), shape, "float32"))


def largest_piece(model: GPT2, memory: Memory, requests: list[Request]) -> Piece:
    """As many tokens as the longest prompt, which look back as far as any token will."""
    count = max(len(request.prompt) for request in requests)
    start = max(request.reply_length for request in requests)
    cache = new_cache(model, memory, start + count)
    for layer in cache:
        layer.fill(0)
    return Piece([0] * count, start, cache)


class Result(NamedTuple):
    replies: list[list[int]]
    seconds: float
    page_faults: int
    allocations: int | None
    peak_live: int
    peak_reserved: int


def serve(kind: str, checkpoint: Checkpoint, requests: list[Request]) -> Result:
    """Serve the requests once to warm up, and again to measure."""
    memory = Memory("pooled" if kind == "planned" else kind)
    # The weights are copied, so that the allocator holds all of the model's memory.
    model = GPT2(checkpoint.config, memory.carve(checkpoint.config.weight_shapes()), memory.empty)
    for name, values in checkpoint.load_weights().items():
        model.weights[name][...] = values
    if memory.allocator and kind == "planned":
        plan_activations(model, memory.allocator, largest_piece(model, memory, requests))
        memory.allocator.release()
        memory.allocator.reset_peaks()

    tracemalloc.start()  # NumPy keeps no counters, so its peak is traced during the warm-up
    for request in requests:
        generate(model, memory, request)
    live = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    allocations = memory.allocator.stats().allocs if memory.allocator else 0
    faults, start = page_faults(), time.perf_counter()
    replies = [generate(model, memory, request) for request in requests]
    seconds, faults = time.perf_counter() - start, page_faults() - faults

    if memory.allocator is None:
        live += sum(weight.nbytes for weight in model.weights.values())
        return Result(replies, seconds, faults, None, live, live)
    stats = memory.allocator.stats()
    peaks = stats.peak_live_bytes, stats.peak_reserved_bytes
    return Result(replies, seconds, faults, stats.allocs - allocations, *peaks)


def compare_allocators(
    kinds: tuple[str, ...],
    checkpoint: Checkpoint,
    requests: list[Request],
    decode: Callable[[list[int]], str],
) -> None:
    results = {kind: in_fresh_process(serve, kind, checkpoint, requests) for kind in kinds}
    lengths = sorted(len(request.prompt) for request in requests)
    print(f"{len(lengths)} request(s) of {lengths[0]} to {lengths[-1]} tokens, once warm:\n")
    print("allocator  time (s)  page faults  allocations  peak live (bytes)  peak reserved (bytes)")
    for kind, (_, seconds, faults, allocations, live, reserved) in results.items():
        count = "-" if allocations is None else f"{allocations:,}"
        print(f"{kind:9} {seconds:9.3f} {faults:12,} {count:>12} {live:18,} {reserved:22,}")
    if {"naive", "numpy"} & set(kinds):
        print("\nFor naive and numpy, reserved leaves out whatever malloc holds back.")
    print()
    for kind, result in results.items():
        print(f"{kind} continues: {decode(result.replies[0])!r}")
    if any(result.replies != results[kinds[0]].replies for result in results.values()):
        sys.exit("error: the allocators' outputs differ")
