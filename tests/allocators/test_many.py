"""Thousands of segments, and thousands of pools. benchmarks/scaling.c times these."""

import threading

from support import KIB, MIB, MallocBackend, filled, holds

import vmmem


def test_only_empty_segments_are_given_back_and_the_oldest_first():
    backend = MallocBackend()
    pool = vmmem.PooledAllocator("12:0", backend=backend)
    halves = [pool.empty(MIB - 4 * KIB, "uint8") for _ in range(400)]
    kept = dict(enumerate(halves[::2]))
    del halves
    assert (pool.resize_cache(0), len(backend.blocks)) == (0, 200)
    assert all(pool.owns(array.data_ptr + 5) for array in kept.values())

    pool.resize_cache(None)
    addresses = {index: kept.pop(index).data_ptr for index in (150, 7, 90)}
    idle = pool.used_memory - len(kept) * MIB
    assert pool.resize_cache(idle - MIB) == 2 * MIB
    remaining = [
        index
        for index, address in addresses.items()
        if any(0 <= address - ptr < nbytes for ptr, (_, nbytes) in backend.blocks.items())
    ]
    assert remaining == [7, 90]
    pool.check()


def test_a_thread_switches_among_many_pools_while_another_drops_them():
    pools = [vmmem.PooledAllocator("cpu") for _ in range(150)]
    used, replaced, results = threading.Event(), threading.Event(), []

    def use_every_pool():
        arrays = [filled(pool, 100, index) for index, pool in enumerate(pools)]
        results.append(all(holds(array, index) for index, array in enumerate(arrays)))
        results.append(all(pool.stats().live_bytes == 100 for pool in pools))

    def work():
        use_every_pool()
        used.set()
        replaced.wait()
        use_every_pool()

    thread = threading.Thread(target=work)
    thread.start()
    used.wait()
    for index in range(0, len(pools), 2):  # A new pool often has the address of the dropped one.
        pools[index] = None
        pools[index] = vmmem.PooledAllocator("cpu")
    replaced.set()
    thread.join()
    assert results == [True] * 4
    for pool in pools:
        pool.check()
        assert pool.stats().live_bytes == 0
