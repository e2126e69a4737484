"""Memory that is not written costs nothing, and huge pages are used only where they do no harm."""

import mmap
from pathlib import Path

import numpy as np
import pytest
from support import (
    KIB,
    MIB,
    PAGE,
    bytes_at,
    compile_c,
    filled,
    flags_at,
    holds,
    page_faults,
    raw_block,
    resident_bytes,
    run,
    run_python,
)

import vmmem
import vmmem.integrations.numpy
from vmmem.native.binding import lib

SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")
needs_huge_pages = pytest.mark.skipif(
    not SETTING.exists() or "[madvise]" not in SETTING.read_text() or mmap.PAGESIZE != 4 * KIB,
    reason="needs huge pages of 2 MiB that are given on request",
)


def resident(arrays):
    """Unlike resident_bytes, this leaves out the shared page of zeros that a read maps."""
    pages, exclusive = 0, 56
    with open("/proc/self/pagemap", "rb", buffering=0) as table:
        for array in arrays:
            table.seek(array.data_ptr // mmap.PAGESIZE * 8)
            entries = np.frombuffer(table.read((array.nbytes // mmap.PAGESIZE + 1) * 8), np.uint64)
            pages += int((entries >> exclusive & 1).sum())
    return pages * mmap.PAGESIZE


def is_advised(address):
    return "hg" in flags_at(address)


@pytest.mark.parametrize("size", [40_000, 256 * KIB, 300_001, MIB, 3 * MIB, 5 * MIB])
def test_zeros_stay_untouched_when_they_are_made_again(pool, size):
    for _ in range(3):
        arrays = [pool.empty(size, "uint8", zero=True) for _ in range(20 * MIB // size)]
        assert resident(arrays) == 0
        del arrays


@pytest.mark.parametrize("size", [9000, 70_001, MIB + 5, 5 * MIB])
def test_zeros_are_zero_whatever_was_left_behind(pool, size):
    random = np.random.default_rng(size)
    for turn in range(12):
        arrays = [pool.empty(size - turn, "uint8", zero=True) for _ in range(6)]
        for array in arrays:
            assert holds(array, 0)
            view = np.asarray(array)
            view[random.integers(0, len(view), 10 ** (turn % 4))] = view[0] = view[-1] = 255
        del arrays, array, view
        if turn % 5 == 4:
            pool.release()


def test_zeros_that_are_always_written_take_no_faults(pool):
    def work():
        for size in (20_000, 200_000, 3 * MIB):
            np.asarray(pool.empty(size, "uint8", zero=True)).fill(1)

    for _ in range(3):
        work()
    before = page_faults()
    work()
    assert page_faults() - before < 5


def test_memory_that_was_only_read_is_not_taken_for_dense(pool):
    for _ in range(3):
        assert holds(pool.empty(3 * MIB, "uint8", zero=True), 0)
    assert not is_advised(pool.empty(3 * MIB, "uint8").data_ptr)


def test_large_sparse_blocks_do_not_collect_each_other_s_pages(pool):
    for turn in range(40):
        address = raw_block(pool, 64 * MIB)
        bytes_at(address, 64 * MIB)[turn * 8 * KIB :: 512 * KIB] = 1
        assert resident_bytes(address + PAGE, 60 * MIB) <= 130 * mmap.PAGESIZE
        lib.vmmem_free(pool.handle, address)


@needs_huge_pages
@pytest.mark.parametrize("switch", [True, False])
def test_numpy_s_rule_and_switch_decide_for_its_arrays_and_ours(pool, switch):
    former = np._core.multiarray._set_madvise_hugepage(True)
    try:
        with vmmem.integrations.numpy.install(pool):
            np._core.multiarray._set_madvise_hugepage(switch)
            small, large = np.empty(4 * MIB - 1, np.uint8), np.zeros(8 * MIB, np.uint8)
        ours = pool.empty(8 * MIB, "uint8")
    finally:
        np._core.multiarray._set_madvise_hugepage(former)
    assert not is_advised(small.ctypes.data + 2 * MIB)
    for start in large.ctypes.data, ours.data_ptr:
        offsets = 0, 4 * MIB, 8 * MIB - 1
        assert [is_advised(start + offset) for offset in offsets] == [False, switch, False]


@needs_huge_pages
def test_from_c_only_a_flag_asks_for_huge_pages(pool):
    plain, dense = raw_block(pool, 8 * MIB), raw_block(pool, 8 * MIB, flags=2)
    assert (is_advised(plain + 4 * MIB), is_advised(dense + 4 * MIB)) == (False, True)
    for address in plain, dense:
        lib.vmmem_free(pool.handle, address)


@needs_huge_pages
def test_advice_does_not_outlive_its_block(pool):
    pool.empty(40 * MIB, "uint8")
    arrays = [pool.empty(size, "uint8") for size in [MIB, 300 * KIB] * 30]
    for array in arrays:
        np.asarray(array)[0] = 1
    assert pool.stats().page_moves > 0
    assert 0 < resident(arrays) <= 2 * mmap.PAGESIZE * len(arrays)


@needs_huge_pages
@pytest.mark.parametrize(("step", "promoted"), [(1, True), (8 * KIB, False)])
def test_only_dense_pages_become_huge_when_they_are_reused(pool, step, promoted):
    arrays = [pool.empty(256 * KIB, "uint8") for _ in range(32)]
    for array in arrays:
        np.asarray(array)[::step] = 1
    assert not is_advised(arrays[3].data_ptr)
    del arrays, array
    arrays = [pool.empty(256 * KIB, "uint8") for _ in range(32)]
    assert is_advised(arrays[3].data_ptr) == promoted


@needs_huge_pages
def test_promotions_wait_where_huge_pages_are_slow_to_get(tmp_path):
    program = compile_c("promotion_pace.c", tmp_path / "program")
    assert run(program, 200).stdout.split() == ["64", "64"]
    assert run(program, 5000).stdout.split() == ["7", "14"]


@needs_huge_pages
def test_huge_pages_return_after_a_fork():
    program = """
        pool = vmmem.PooledAllocator("cpu")
        array = np.asarray(filled(pool, 40 * MIB))
        had = huge_bytes()
        reader, writer = os.pipe()
        if os.fork() == 0:
            os.close(writer)
            os.read(reader, 1)
            os._exit(0)
        array.fill(2)
        os.close(writer)
        os.wait()
        split = huge_bytes()
        del array
        array = filled(pool, 40 * MIB)
        print(had // MIB, split // MIB, huge_bytes() // MIB)
    """
    had, split, again = map(int, run_python(program, {"OPENBLAS_NUM_THREADS": "1"}).split())
    if had - split < 30:
        pytest.skip("the system gave no huge pages, or did not split them")
    assert again >= had - 4


def test_holes_too_short_to_move_make_up_for_growth(pool):
    arrays = [filled(pool, MIB + 8) for _ in range(64)]
    start, kept = arrays[0].data_ptr, arrays[::2]
    del arrays
    large = filled(pool, 32 * MIB)
    assert resident_bytes(start, 64 * MIB) + large.nbytes <= 72 * MIB
    assert all(holds(array, 1) for array in kept)
