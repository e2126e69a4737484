"""The pool's policy."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import (
    KIB,
    MIB,
    PAGE,
    filled,
    holds,
    mappings,
    on_whole_pages,
    page_faults,
    resident_bytes,
)

import vmmem


def checkerboard(pool, count=8, size=4 * MIB):
    """Returns live blocks that have idle holes between them."""
    filled(pool, 2 * count * size)  # so that the pages are promoted now, and not after they move
    return [on_whole_pages(pool, size, 9) for _ in range(2 * count)][1::2]


def test_idle_pages_move_to_a_block_that_fits_no_hole(pool):
    kept = checkerboard(pool)
    before = pool.used_memory
    large = pool.empty(32 * MIB, "uint8", alignment=4 * KIB)
    assert pool.used_memory <= before + 2 * PAGE
    assert pool.stats().page_moves >= 14
    assert resident_bytes(large.data_ptr, large.nbytes) >= 14 * PAGE
    np.asarray(large).fill(1)
    assert all(holds(array, 9) for array in kept)


def test_a_limit_can_be_used_to_the_last_page(pool):
    pool.limit = 64 * MIB
    kept = [filled(pool, 4 * MIB, 9) for _ in range(16)][1::2]
    assert holds(filled(pool, 32 * MIB), 1)
    assert all(holds(array, 9) for array in kept)
    assert pool.stats().peak_reserved_bytes == 64 * MIB


def test_at_the_limit_small_blocks_share_a_large_one_s_page(pool):
    pool.limit = 4 * MIB
    arrays = [filled(pool, size) for size in (4 * MIB - 80 * KIB, 100, 12 * KIB)]
    assert all(holds(array, 1) for array in arrays)


def test_free_neighbours_coalesce(pool):
    arrays = [pool.empty(3 * MIB, "uint8") for _ in range(4)]
    start = arrays[0].data_ptr
    arrays[0] = arrays[2] = None
    arrays[1] = None
    assert pool.empty(9 * MIB, "uint8").data_ptr == start


def test_release_returns_memory_and_merges_mappings(pool):
    kept = checkerboard(pool)
    large = on_whole_pages(pool, 32 * MIB)
    start, end, reserved = large.data_ptr, large.data_ptr + large.nbytes, pool.used_memory
    del large
    assert pool.release() == reserved - 32 * MIB
    assert pool.used_memory == sum(array.nbytes for array in kept)
    assert resident_bytes(start, end - start) == 0
    assert sum(low < end and high > start for low, high, _ in mappings()) == 1
    assert pool.release() == 0


def test_compact_gathers_idle_pages(pool):
    kept = checkerboard(pool)
    assert pool.compact() == 32 * MIB
    assert pool.compact() == 0
    before = pool.stats()
    assert holds(on_whole_pages(pool, 32 * MIB, 3), 3)
    after = pool.stats()
    assert (after.page_moves, after.backend_allocs) == (before.page_moves, before.backend_allocs)
    assert all(holds(array, 9) for array in kept)


def test_the_least_recently_used_pages_go_first(pool):
    arrays = [on_whole_pages(pool, 4 * MIB) for _ in range(4)]
    addresses = [array.data_ptr for array in arrays]
    for index in (2, 0, 3, 1):
        arrays[index] = None
    assert pool.resize_cache(8 * MIB) == 8 * MIB
    assert [resident_bytes(address, 4 * MIB) // MIB for address in addresses] == [0, 4, 0, 4]


@pytest.mark.parametrize("cache_limit", [0, 6 * MIB])
def test_the_cache_limit_holds_after_each_free(cache_limit):
    pool = vmmem.PooledAllocator("cpu", cache_limit=cache_limit)
    assert pool.cache_limit == cache_limit
    filled(pool, 20 * MIB)
    assert pool.used_memory == cache_limit
    pool.resize_cache(None)
    filled(pool, 20 * MIB)
    assert (pool.cache_limit, pool.used_memory) == (None, 20 * MIB)


def test_with_no_cache_small_blocks_leave_nothing_behind():
    pool = vmmem.PooledAllocator("cpu", cache_limit=0)
    for size in (8, 5000, 60_000):
        filled(pool, size)
    assert pool.used_memory == 0


def test_fresh_zeroed_pages_stay_untouched(pool):
    array = pool.empty(8 * MIB, "uint8", zero=True)
    assert resident_bytes(array.data_ptr, array.nbytes) == 0


def test_a_huge_zeroed_block_trades_idle_pages_for_fresh_ones(pool):
    filled(pool, 48 * MIB, 0xFF)
    array = pool.empty(64 * MIB, "uint8", zero=True)
    assert resident_bytes(array.data_ptr, array.nbytes) == 0
    assert pool.stats().peak_reserved_bytes == 64 * MIB
    assert holds(array, 0)


def test_small_survivors_do_not_pin_large_blocks_pages(pool):
    pairs = [(filled(pool, 4 * MIB), filled(pool, size)) for size in [8, 100 * KIB] * 10]
    survivors = [small for _, small in pairs]
    del pairs
    pool.release()
    assert pool.used_memory == PAGE
    assert all(holds(array, 1) for array in survivors)


@pytest.mark.parametrize("size", [100, 1100, 4200, 33_000, 66_000, MIB + 1])
def test_many_blocks_of_an_awkward_size_waste_little(pool, size):
    arrays = [pool.empty(size, "uint8") for _ in range(min(100_000, 256 * MIB // size))]
    rounded = -(-size // 64) * 64
    assert pool.used_memory <= 1.07 * rounded * len(arrays) + 2 * PAGE


def test_every_small_size_finds_its_own_start(pool):
    for size in range(64, 64 * KIB + 1, 448):
        for array in [pool.empty(size, "uint8") for _ in range(5)]:
            assert pool.base_ptr(array.data_ptr + size - 1) == array.data_ptr


def test_a_warm_pool_takes_nothing_from_the_system(pool):
    def work():
        for size in (3, 17, 5, 40, 11):
            _ = [filled(pool, size * MIB // part) for part in (1, 2, 300, 70_000)]

    work()
    work()
    before, faults = pool.stats(), page_faults()
    work()
    assert page_faults() - faults < 20
    assert pool.stats().backend_allocs == before.backend_allocs


def test_release_and_the_limit_reach_other_threads_caches(pool):
    with ThreadPoolExecutor(1) as thread:
        thread.submit(lambda: pool.empty(10).nbytes).result()
        assert pool.release() == PAGE
        thread.submit(lambda: pool.empty(10).nbytes).result()
        pool.limit = PAGE
        assert pool.empty(PAGE, "uint8").nbytes == PAGE


def test_counters_add_up_across_threads(pool):
    arrays = []
    threads = [
        threading.Thread(target=lambda: arrays.extend(pool.empty(25) for _ in range(1000)))
        for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    del arrays[1000:]
    stats = pool.stats()
    assert (stats.allocs, stats.frees, stats.live_bytes) == (4000, 3000, 100_000)


def test_many_threads_share_a_bounded_amount_of_cache(pool):
    everyone = threading.Barrier(48)

    def use_every_size(_):
        everyone.wait()
        for size in range(64, 64 * KIB, 200):
            pool.empty(size, "uint8")
        everyone.wait()
        return pool.used_memory

    with ThreadPoolExecutor(48) as threads:
        assert max(threads.map(use_every_size, range(48))) <= 48 * MIB
    pool.resize_cache(0)
    assert pool.used_memory == 0


@pytest.mark.parametrize("size", [4 * KIB, 20_000, 64 * KIB, 80_000, 128 * KIB, MIB, 4 * MIB])
def test_blocks_start_on_different_cache_sets(pool, size):
    arrays = [pool.empty(size, "uint8") for _ in range(24)]
    sets = [array.data_ptr % (4 * KIB) // 64 for array in arrays]
    assert len(set(sets)) >= 12
    assert max(map(sets.count, sets)) <= 4
    for array in arrays:
        assert pool.base_ptr(array.data_ptr + size - 1) == array.data_ptr
        assert pool.base_ptr(array.data_ptr - 1) != array.data_ptr


@pytest.mark.parametrize("alignment", [128, 512, 4 * KIB])
def test_a_larger_alignment_leaves_fewer_cache_sets(pool, alignment):
    arrays = [pool.empty(MIB, "uint8", alignment=alignment) for _ in range(100)]
    offsets = {array.data_ptr % (4 * KIB) for array in arrays}
    assert offsets <= set(range(0, 4 * KIB, alignment))
    assert len(offsets) >= 2 * KIB / alignment


@pytest.mark.parametrize("size", [4 * KIB, 64 * KIB, 128 * KIB, 2 * MIB])
def test_blocks_that_add_up_to_the_limit_fit_it(pool, size):
    pool.limit = 8 * MIB
    arrays = [pool.empty(size, "uint8") for _ in range(8 * MIB // size)]
    assert pool.stats().live_bytes == size * len(arrays) == pool.limit


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [("4096", 4096), ("1.5GiB", 3 * 2**29), (" 2 mb ", 2_000_000), ("0.1k", 102), ("1T", 2**40)],
)
def test_limits_may_be_text(text, nbytes):
    pool = vmmem.PooledAllocator("cpu", limit=text, cache_limit=text)
    assert pool.limit == pool.cache_limit == vmmem.NaiveAllocator("cpu", limit=text).limit == nbytes


@pytest.mark.parametrize("text", ["", "1.5", "-1", "1e9", "5 apples", "1\0GiB", "\u0661", "9" * 20])
def test_a_bad_size_names_the_argument(pool, text):
    with pytest.raises(vmmem.InvalidValueError, match=r"^limit: '.*' is "):
        pool.limit = text
    assert pool.limit is None


def test_dead_pools_leave_no_mappings_behind():
    def use_pools(count):
        for _ in range(count):
            pool = vmmem.PooledAllocator("cpu")
            _ = pool.empty(10), pool.empty(MIB)

    use_pools(5)
    before = len(mappings())
    use_pools(300)
    assert len(mappings()) <= before + 8
