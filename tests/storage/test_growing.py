"""Storages that grow in place, on the CPU and on a device."""

import os
import pickle
import threading

import numpy as np
import pytest
from support import (
    GIB,
    KIB,
    MIB,
    PAGE,
    MallocBackend,
    filled,
    holds,
    page_faults,
    resident_bytes,
    run_python,
    wait_until,
)

import vmmem


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def any_pool(request):
    pool = vmmem.PooledAllocator(request.param)
    yield pool
    pool.check()


def bytes_of(storage, start=0):
    return storage.alloc_ndarray(start, storage.nbytes - start, "uint8")


def grow(storage, nbytes, value):
    start = storage.nbytes
    storage.resize(nbytes)
    bytes_of(storage, start).copyfrom(np.full(nbytes - start, value, np.uint8))


def test_the_address_and_earlier_views_stay(any_pool):
    storage = any_pool.storage(0, max_nbytes="64MiB")
    address, views = storage.data_ptr, []
    for value, nbytes in enumerate([1, 100, PAGE, PAGE + 1, 19 * MIB], 1):
        start = storage.nbytes
        grow(storage, nbytes, value)
        views.append(bytes_of(storage, start))
        any_pool.check()
        assert any_pool.base_ptr(address + nbytes - 1) == address
        assert not any_pool.owns(address + nbytes)
    assert (storage.data_ptr, storage.max_nbytes) == (address, 64 * MIB)
    assert all(holds(view, value) for value, view in enumerate(views, 1))


def test_only_the_present_size_is_charged(any_pool):
    any_pool.limit = 6 * MIB
    storage = any_pool.storage(0, max_nbytes=1024 * GIB)
    for nbytes, pages in [(0, 0), (1, 1), (PAGE, 1), (PAGE + 1, 2), (3 * PAGE, 3), (5, 1), (0, 0)]:
        storage.resize(nbytes)
        any_pool.release()
        stats = any_pool.stats()
        assert (stats.live_bytes, stats.reserved_bytes) == (nbytes, pages * PAGE)
        assert (stats.allocs, stats.frees, stats.pending_bytes) == (1, 0, 0)


def test_a_refused_growth_changes_nothing(any_pool):
    any_pool.limit = 8 * MIB
    other, storage = any_pool.storage(3 * MIB), any_pool.storage(0, max_nbytes=GIB)
    grow(storage, MIB, 7)
    with pytest.raises(vmmem.OutOfMemoryError, match="would exceed the limit"):
        storage.resize(5 * MIB)
    with pytest.raises(vmmem.OutOfMemoryError):
        any_pool.storage(5 * MIB, max_nbytes=GIB)
    assert (storage.nbytes, any_pool.stats().live_blocks) == (MIB, 2)
    del other
    storage.resize(8 * MIB)
    assert holds(storage.alloc_ndarray(0, MIB, "uint8"), 7)


def test_it_takes_idle_pages_and_returns_them(any_pool):
    filled(any_pool, 12 * MIB - 4 * KIB)
    first, second = (any_pool.storage(0, max_nbytes=GIB) for _ in range(2))
    first.resize(12 * MIB)
    assert any_pool.used_memory == 12 * MIB
    any_pool.limit = 12 * MIB
    first.resize(4 * MIB)
    second.resize(4 * MIB)
    assert holds(filled(any_pool, 4 * MIB, 3), 3)


def test_a_new_storage_finds_the_pages_of_an_earlier_one(pool):
    def converse():
        storage = pool.storage(0, max_nbytes=36 * MIB)
        for nbytes in range(MIB, 12 * MIB, MIB):
            storage.resize(nbytes)
            np.asarray(bytes_of(storage, nbytes - MIB)).fill(1)

    for _ in range(3):
        converse()
    before, faults = pool.stats(), page_faults()
    converse()
    assert page_faults() - faults < 100
    assert pool.stats()[-2:] == before[-2:]


@pytest.mark.parametrize("holder", [lambda x: x, memoryview, np.from_dlpack, lambda x: x[:0]])
def test_shrinking_is_refused_while_anything_uses_the_storage(pool, holder):
    storage = pool.storage(100, max_nbytes=200)
    held = holder(bytes_of(storage))
    with pytest.raises(vmmem.InvalidValueError, match="cannot shrink a storage that has"):
        storage.resize(99)
    storage.resize(200)
    del held
    storage.resize(nbytes=10)
    with pytest.raises(vmmem.InvalidValueError):
        storage.alloc_ndarray(0, 11, "uint8")


def test_whatever_a_zeroed_storage_grows_by_is_zero(any_pool):
    filled(any_pool, 8 * MIB, 0xFF)
    storage = any_pool.storage(3 * MIB, zero=True, max_nbytes=GIB)
    assert holds(bytes_of(storage), 0)
    bytes_of(storage).copyfrom(np.full(3 * MIB, 9, np.uint8))
    storage.resize(5)
    storage = vmmem.Storage(storage.detach())
    storage.resize(11 * MIB)
    assert holds(bytes_of(storage, 5), 0)
    assert holds(storage.alloc_ndarray(0, 5, "uint8"), 9)


def test_unwritten_bytes_are_not_resident(pool):
    storage = pool.storage(0, max_nbytes=GIB)
    grow(storage, 100 * KIB, 1)
    storage.resize(64 * MIB)
    assert resident_bytes(storage.data_ptr, 64 * MIB) < MIB


def test_what_it_gave_up_decays(pool):
    pool.decay = 0
    storage = pool.storage(0, max_nbytes=GIB)
    grow(storage, 32 * MIB, 1)
    storage.resize(100 * KIB)
    wait_until(lambda: resident_bytes(storage.data_ptr, 32 * MIB) < MIB)
    assert holds(bytes_of(storage), 1)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_has_the_contents_and_can_grow_them(pool):
    storage = pool.storage(0, max_nbytes=GIB)
    grow(storage, 8 * MIB, 4)
    storage.resize(3 * MIB)
    if not (child := os.fork()):
        try:
            grow(storage, 9 * MIB, 4)
            pool.check()
            os._exit(int(not holds(bytes_of(storage), 4)))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_alignment_pickling_and_recording(pool):
    with vmmem.tracing.record(pool) as trace:
        storage = pool.storage(10, 64 * MIB, max_nbytes=30)
        grow(storage, 20, 1)
    assert storage.data_ptr % (64 * MIB) == 0
    assert [buffer.size for buffer in trace] == [10, 20]
    copy = pickle.loads(pickle.dumps(storage))
    assert (copy.nbytes, copy.max_nbytes) == (20, 20)


def test_bad_sizes(pool):
    with pytest.raises(vmmem.InvalidValueError, match="max_nbytes 9 is less than nbytes 10"):
        pool.storage(10, max_nbytes=9)
    for bad in (-1, 2**63 - 1, "much"):
        with pytest.raises(vmmem.InvalidValueError, match="max_nbytes"):
            pool.storage(0, max_nbytes=bad)
    storage = pool.storage(1, max_nbytes=10)
    with pytest.raises(vmmem.InvalidValueError, match="11 is more than max_nbytes, which is 10"):
        storage.resize(11)
    with pytest.raises(vmmem.InvalidValueError, match="nbytes"):
        storage.resize(-1)
    with pytest.raises(vmmem.InvalidTypeError, match="nbytes"):
        storage.resize(1.5)
    pool.free(storage.detach())
    with pytest.raises(vmmem.InvalidValueError, match="detached"):
        storage.resize(2)


def test_what_cannot_grow_says_so(pool):
    with pytest.raises(vmmem.InvalidValueError, match="a naive allocator cannot grow a block"):
        vmmem.NaiveAllocator("cpu").storage(1, max_nbytes=2)
    with pytest.raises(vmmem.InvalidValueError, match="needs virtual memory"):
        vmmem.PooledAllocator("cpu", backend=MallocBackend()).storage(1, max_nbytes=2)
    for fixed in (pool.storage(8), vmmem.from_dlpack(np.ones(1)).storage):
        assert fixed.max_nbytes == 8
        with pytest.raises(vmmem.InvalidValueError, match="not allocated from a pool with a max"):
            fixed.resize(4)


def test_a_view_never_outlasts_a_shrink_on_another_thread(any_pool):
    storage, done = any_pool.storage(0, max_nbytes=GIB), threading.Event()

    def resize():
        while not done.is_set():
            for nbytes in (5 * MIB, 0):
                try:
                    storage.resize(nbytes)
                except vmmem.InvalidValueError:
                    done.wait(1e-5)

    thread = threading.Thread(target=resize)
    thread.start()
    try:
        seen = 0
        while seen < 20:
            try:
                view = storage.alloc_ndarray(4 * MIB, 8, "uint8")
            except vmmem.InvalidValueError:
                done.wait(1e-5)
                continue
            done.wait(1e-4)
            assert any_pool.owns(view.data_ptr)
            del view
            seen += 1
    finally:
        done.set()
        thread.join()


def test_debug_mode_moves_the_rear_guard():
    program = """
        pool = vmmem.PooledAllocator("cpu")
        storage = pool.storage(10, max_nbytes=PAGE)
        assert storage.max_nbytes == PAGE
        for nbytes in (PAGE, 5, 70):
            storage.resize(nbytes)
            assert bytes_at(storage.data_ptr, nbytes)[-1] == 0xCD
            bytes_at(storage.data_ptr + 5, nbytes - 5)[:] = 1
            pool.check()
        pool.sleep(keep=False)
        pool.wake()
        pool.check()
        bytes_at(storage.data_ptr, 71)[70] = 1
        os.close(2)
        try:
            storage.resize(100)
            pool.check()
        except vmmem.CorruptionError as error:
            print(error)
    """
    assert "overrun at offset 70" in run_python(program, {"VMMEM_DEBUG": "1"})
