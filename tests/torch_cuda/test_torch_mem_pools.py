"""torch.cuda.MemPool: plain, over a user's allocator, and over vmmem's."""

import ctypes
import threading

import pytest
import torch
import witness
from fresh_process import in_fresh_process
from torch_cases import (
    MIB,
    allow,
    check_accounts,
    empty,
    filled,
    install,
    keep_busy,
    live_blocks,
    overlap,
    span,
    values,
    with_both_allocators,
)

import vmmem


class DriverAllocator:
    """A user's pluggable allocator, which lists its segments."""

    def __init__(self):
        self.segments = {}
        sizes = ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p
        self.functions = (
            ctypes.CFUNCTYPE(ctypes.c_void_p, *sizes)(self.alloc),
            ctypes.CFUNCTYPE(None, ctypes.c_void_p, *sizes)(self.free),
        )
        addresses = (ctypes.cast(function, ctypes.c_void_p).value for function in self.functions)
        self.pluggable = torch._C._cuda_customAllocator(*addresses)

    def alloc(self, nbytes, device, stream):
        with witness.context(device):
            status, ptr = witness.driver.cuMemAlloc(nbytes)
        if status:
            return None
        self.segments[int(ptr)] = nbytes
        return int(ptr)

    def free(self, ptr, nbytes, device, stream):
        with witness.context(device):
            witness.ok(witness.driver.cuMemFree(ptr))
        del self.segments[ptr]


@pytest.mark.parametrize("no_split", [False, True])
@with_both_allocators
def test_a_plain_pool_keeps_its_memory_apart(no_split):
    pool, elsewhere = torch.cuda.MemPool(no_split=no_split), []
    counts = [pool.use_count()]
    with torch.cuda.use_mem_pool(pool):
        counts.append(pool.use_count())
        kept, place = filled(100, 1), span(empty(16 * MIB))
        thread = threading.Thread(target=lambda: elsewhere.append(empty(16 * MIB)))
        thread.start()
        thread.join()
    torch.cuda.empty_cache()
    assert not overlap(place, span(elsewhere.pop()))
    assert live_blocks(pool.snapshot()) == [span(kept)]
    with torch.cuda.use_mem_pool(pool):
        assert overlap(place, span(empty(16 * MIB)))
    del pool
    assert values(kept) == {1}
    del kept
    torch.cuda.empty_cache()
    return counts, torch.cuda.memory_reserved()


@with_both_allocators
def test_the_innermost_pool_serves():
    outer, inner = torch.cuda.MemPool(), torch.cuda.MemPool(no_split=True)
    with torch.cuda.use_mem_pool(outer):
        with torch.cuda.use_mem_pool(inner):
            first = empty(100)
        second = empty(200)
    assert live_blocks(inner.snapshot()) == [span(first)]
    assert live_blocks(outer.snapshot()) == [span(second)]


@with_both_allocators
def test_pools_that_come_and_go_leave_nothing_behind():
    for _ in range(20):
        pool = torch.cuda.MemPool()
        with torch.cuda.use_mem_pool(pool):
            empty(16 * MIB).zero_()
        del pool
    assert torch.cuda.max_memory_reserved() <= 32 * MIB


@with_both_allocators
def test_a_pool_over_a_user_s_allocator():
    source, side = DriverAllocator(), torch.cuda.Stream()
    torch.cuda.memory._record_memory_history(context=None)
    pool, _ordinary = torch.cuda.MemPool(source.pluggable), empty(32 * MIB)
    with torch.cuda.use_mem_pool(pool):
        small, large = filled(100, 1), filled(16 * MIB, 2)
        with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
            empty(2**45)
    assert all(any(overlap(span(t), s) for s in source.segments.items()) for t in (small, large))
    check_accounts()
    seen = [torch.cuda.memory_allocated(), torch.cuda.memory_reserved()]
    with torch.cuda.stream(side):
        keep_busy()
        copy = large.clone()
    large.record_stream(side)
    del small, large
    with torch.cuda.use_mem_pool(pool):
        filled(16 * MIB, 3)
    side.synchronize()
    assert values(copy) == {2}
    del pool
    torch.cuda.empty_cache()
    events = torch.cuda.memory._snapshot()["device_traces"][0]
    seen += [(e["action"], e["size"]) for e in events if e["action"] in ("alloc", "oom")]
    return seen, source.segments, torch.cuda.memory_stats()["num_ooms"]


@pytest.mark.parametrize("plain", [True, False])
@with_both_allocators
def test_a_pool_lends_its_idle_memory_when_the_rest_is_full(plain):
    source = DriverAllocator()
    pool = torch.cuda.MemPool(None if plain else source.pluggable, use_on_oom=True)
    with torch.cuda.use_mem_pool(pool):
        empty(32 * MIB)
    _ordinary = empty(32 * MIB)
    allow(65 * MIB if plain else 33 * MIB)
    borrowed = empty(32 * MIB)
    assert live_blocks(pool.snapshot()) == [span(borrowed)]
    with pytest.raises(torch.OutOfMemoryError):
        empty(32 * MIB)
    del borrowed, pool


@pytest.mark.sim
@in_fresh_process(env={"CUDA_SIM_MEMORY": 128 * MIB})
def test_each_allocator_s_idle_memory_goes_to_the_other():
    install()
    empty(100 * MIB)
    pool = torch.cuda.MemPool(no_split=True)
    with torch.cuda.use_mem_pool(pool):
        tensor = empty(100 * MIB)
    del pool, tensor
    empty(100 * MIB)
    assert torch.cuda.memory_stats()["num_alloc_retries"] == 2


@in_fresh_process
def test_allocating_at_an_address_in_a_pool():
    install()
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        _before, storage = empty(MIB), empty(MIB).untyped_storage()
        address = storage.data_ptr()
        storage.resize_(0)
        storage._resize_with_addr_(MIB, address)
    assert (address, MIB) in live_blocks(pool.snapshot())
    address = empty(MIB).data_ptr()
    with pytest.raises(RuntimeError, match="only in a private pool"):
        empty(0).untyped_storage()._resize_with_addr_(MIB, address)


@pytest.mark.parametrize("kind", ["PooledAllocator", "NaiveAllocator"])
@with_both_allocators
def test_each_mem_pool_has_its_own_allocator(kind):
    streams = torch.cuda.Stream(), torch.cuda.Stream()
    ones = filled(16 * MIB, 1)
    for allocator in [getattr(vmmem, kind)("cuda:0", limit=24 * MIB) for _ in range(2)]:
        pool = vmmem.integrations.torch.mem_pool(allocator)
        with torch.cuda.use_mem_pool(pool), torch.cuda.stream(streams[0]):
            keep_busy()
            busy = ones.clone()
            with pytest.raises(torch.OutOfMemoryError):
                empty(16 * MIB)
        assert allocator.owns(busy.data_ptr())
        check_accounts()
        del busy, pool
        assert allocator.stats().live_blocks == 0

        pool = vmmem.integrations.torch.mem_pool(allocator)
        with torch.cuda.use_mem_pool(pool), torch.cuda.stream(streams[1]):
            tensor = filled(16 * MIB, 2)
        torch.cuda.synchronize()
        assert values(tensor) == {2}
        del tensor, pool


@pytest.mark.parametrize("kind", ["PooledAllocator", "NaiveAllocator"])
@with_both_allocators
def test_a_graph_captured_into_mem_pool(kind):
    allocator = getattr(vmmem, kind)("cuda:0")
    pool, graph = vmmem.integrations.torch.mem_pool(allocator), torch.cuda.CUDAGraph()
    source = filled(4 * MIB, 1)
    with torch.cuda.graph(graph, pool=pool.id):
        result = source.clone().clone()
    assert allocator.owns(result.data_ptr())
    allocator.release()
    graph.replay()
    assert values(result) == {1}
    graph.replay()
    del graph, result, pool
    torch.cuda.empty_cache()
    allocator.release()
    assert allocator.stats().reserved_bytes == 0


@in_fresh_process
def test_a_mem_pool_over_the_hook_s_own_allocator_is_counted_once():
    allocator = install().allocator
    pool, ordinary = vmmem.integrations.torch.mem_pool(), empty(4 * MIB)
    with torch.cuda.use_mem_pool(pool):
        pooled = empty(4 * MIB)
    check_accounts()
    assert torch.cuda.memory_reserved() == allocator.stats().reserved_bytes
    assert live_blocks(torch.cuda.memory_snapshot()) == sorted([span(ordinary), span(pooled)])
