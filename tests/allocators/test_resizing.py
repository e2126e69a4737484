"""vmmem_realloc in a pool."""

import mmap

import numpy as np
import pytest
from support import KIB, MIB, PAGE, bytes_at, filled, holds, raw_block, resident_bytes

import vmmem
from vmmem.native.binding import call_for_pointer, lib


def resize(pool, address, nbytes):
    return call_for_pointer(lib.vmmem_realloc, pool.handle, address, nbytes)


def pattern(nbytes):
    return np.arange(nbytes // 4, dtype=np.uint32).view(np.uint8)


@pytest.mark.parametrize("before", [0, MIB, 2 * MIB - 4 * KIB, 3 * MIB + 100])
@pytest.mark.parametrize("size", [6 * MIB, 9 * MIB + 4000])
def test_pages_move_and_neighbours_stay(pool, before, size):
    left = filled(pool, before, 3) if before else None
    address = raw_block(pool, size)
    right = filled(pool, MIB, 4)
    bytes_at(address, size)[:] = pattern(size)
    reserved = pool.used_memory
    moved = resize(pool, address, size + 4 * MIB)
    assert moved != address
    assert not pool.owns(address)
    assert pool.stats().page_moves >= size // PAGE - 1
    assert pool.stats().peak_reserved_bytes <= reserved + 4 * MIB + 2 * PAGE
    assert np.array_equal(bytes_at(moved, size), pattern(size))
    bytes_at(moved, size + 4 * MIB).fill(9)
    assert holds(right, 4)
    assert left is None or holds(left, 3)
    pool.check()
    lib.vmmem_free(pool.handle, moved)


def test_a_limit_needs_room_only_for_the_growth(pool):
    pool.limit = 60 * MIB
    address, _neighbour = raw_block(pool, 40 * MIB), filled(pool, 2 * MIB)
    bytes_at(address, 40 * MIB)[:] = pattern(40 * MIB)
    with pytest.raises(vmmem.OutOfMemoryError):
        resize(pool, address, 59 * MIB)
    address = resize(pool, address, 58 * MIB)
    assert np.array_equal(bytes_at(address, 40 * MIB), pattern(40 * MIB))
    lib.vmmem_free(pool.handle, address)


def test_blocks_that_grow_in_turn_over_idle_memory(pool):
    filled(pool, 60 * MIB, 0xEE)
    random = np.random.default_rng(0)
    blocks = [(raw_block(pool, 4), 0) for _ in range(3)]
    for _ in range(40):
        address, size = blocks.pop(0)
        wanted = max(4, size + 4 * int(random.integers(-100_000, 400_000)))
        address, kept = resize(pool, address, wanted), min(size, wanted)
        assert np.array_equal(bytes_at(address, wanted)[:kept], pattern(kept))
        bytes_at(address, wanted)[:] = pattern(wanted)
        blocks.append((address, wanted))
        pool.check()
    assert pool.stats().page_moves > 0
    for address, _ in blocks:
        lib.vmmem_free(pool.handle, address)


def test_a_sparse_block_stays_sparse_when_its_pages_move(pool):
    address, _neighbour = raw_block(pool, 20 * MIB), filled(pool, MIB)
    bytes_at(address, 20 * MIB)[::MIB] = 1
    address = resize(pool, address, 30 * MIB)
    assert resident_bytes(address, 30 * MIB) <= 22 * mmap.PAGESIZE
    assert bytes_at(address, 20 * MIB).sum() == 20
    lib.vmmem_free(pool.handle, address)


def test_a_recording_follows_a_block_that_moves(pool):
    with vmmem.tracing.record(pool) as trace:
        address, _neighbour = raw_block(pool, 8 * MIB), pool.storage(MIB)
        lib.vmmem_free(pool.handle, resize(pool, address, 12 * MIB))
    first, neighbour, moved = trace
    assert (first.size, neighbour.size, moved.size) == (8 * MIB, MIB, 12 * MIB)
    assert first.upper <= moved.lower
