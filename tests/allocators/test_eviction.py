"""The callback for a request that is about to run out of memory."""

import gc
import threading
import weakref

import numpy as np
import pytest
from support import GIB, MIB, holds

import vmmem


@pytest.fixture(
    params=[
        (vmmem.NaiveAllocator, "cpu"),
        (vmmem.PooledAllocator, "cpu"),
        pytest.param((vmmem.PooledAllocator, "cuda:0"), marks=pytest.mark.cuda),
    ],
    ids=["naive", "pooled", "cuda"],
)
def limited(request):
    kind, device = request.param
    allocator = kind(device, limit=8 * MIB)
    yield allocator
    allocator.check()


def evicting(held, asked):
    def evict(nbytes):
        asked.append(nbytes)
        return bool(held) and held.pop() is not None

    return evict


@pytest.mark.parametrize("how", ["empty", "storage"])
def test_it_evicts_until_the_request_fits(limited, how):
    held, asked = [limited.storage(2 * MIB) for _ in range(4)], []
    limited.on_out_of_memory = evicting(held, asked)
    block = limited.empty(MIB) if how == "empty" else limited.storage(4 * MIB)
    assert (asked, len(held), limited.refusals) == ([block.nbytes] * 2, 2, 0)


def test_false_lets_the_request_fail(limited):
    asked = []
    limited.on_out_of_memory = evicting([], asked)
    with pytest.raises(vmmem.OutOfMemoryError, match="exceeds the limit"):
        limited.storage(9 * MIB)
    assert (asked, limited.refusals) == ([9 * MIB], 1)


def test_it_may_raise_the_limit(limited):
    def relax(nbytes):
        limited.limit += nbytes
        return True

    limited.on_out_of_memory = relax
    assert limited.storage(10 * MIB).nbytes == 10 * MIB


def test_nothing_is_evicted_for_more_than_the_device_has(limited):
    limited.on_out_of_memory = lambda nbytes: pytest.fail("it was called")
    with pytest.raises(vmmem.OutOfMemoryError, match="more than the device has"):
        limited.storage(2**60)


class Undecided:
    def __bool__(self):
        raise LookupError("mine")


def raising(error):
    def callback(nbytes):
        raise error

    return callback


@pytest.mark.parametrize(
    ("callback", "error"),
    [
        (raising(LookupError("mine")), LookupError),
        (raising(MemoryError("mine")), MemoryError),
        (raising(KeyboardInterrupt("mine")), KeyboardInterrupt),
        (lambda nbytes: Undecided(), LookupError),
    ],
)
def test_its_exception_reaches_the_caller(limited, callback, error):
    limited.on_out_of_memory = callback
    for allocate in (limited.empty, limited.alloc):
        with pytest.raises(error, match="mine"):
            allocate(9 * MIB)
    assert limited.stats().live_blocks == 0


def test_it_does_not_recurse_but_another_allocator_s_runs(limited):
    spill, calls = vmmem.NaiveAllocator("cpu", limit=0), []

    def callback(name, target):
        calls.append(name)
        with pytest.raises(vmmem.OutOfMemoryError):
            target.storage(9 * MIB)

    limited.on_out_of_memory = lambda nbytes: callback("first", spill)
    spill.on_out_of_memory = lambda nbytes: callback("second", limited)
    with pytest.raises(vmmem.OutOfMemoryError):
        limited.storage(9 * MIB)
    assert calls == ["first", "second"]


def test_a_callback_that_frees_nothing_is_given_up_on(pool):
    pool.limit, asked = 0, []
    pool.on_out_of_memory = lambda nbytes: asked.append(nbytes) or True
    with pytest.raises(vmmem.OutOfMemoryError):
        pool.storage(1)
    assert len(asked) == 1000


def test_one_that_keeps_freeing_is_not():
    allocator = vmmem.NaiveAllocator("cpu", limit=1500)
    held = [allocator.storage(1) for _ in range(1500)]
    allocator.on_out_of_memory = evicting(held, [])
    assert allocator.storage(1500).nbytes == 1500


def test_it_may_wait_for_threads_that_use_the_allocator(limited):
    held, both_inside = [limited.storage(8 * MIB)], threading.Barrier(2, timeout=60)

    def callback(nbytes):
        both_inside.wait()
        held.clear()
        gc.collect()  # Without the GIL, the storage would last until the thread that made it runs.
        both_inside.wait()
        return limited.stats().live_bytes < 8 * MIB

    limited.on_out_of_memory = callback
    got = []
    threads = [
        threading.Thread(target=lambda: got.append(limited.storage(2 * MIB))) for _ in range(2)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(got) == 2


def test_growth_asks_for_what_it_adds_and_cannot_be_pulled_away(pool):
    pool.limit = 8 * MIB
    held, storage = [pool.storage(4 * MIB)], pool.storage(4 * MIB, max_nbytes=GIB)
    asked = []

    def callback(nbytes):
        for meddle in (storage.detach, lambda: storage.resize(0)):
            with pytest.raises(vmmem.InvalidValueError, match="middle of being resized"):
                meddle()
        assert storage.alloc_ndarray(0, 4 * MIB, "uint8").nbytes == storage.nbytes
        return evicting(held, asked)(nbytes)

    pool.on_out_of_memory = callback
    storage.resize(5 * MIB)
    assert asked == [MIB]


def test_it_serves_numpy_in_a_budget(pool):
    pool.limit = 8 * MIB
    with vmmem.use_allocator(pool, hosts=True):
        held = [np.ones(5 * MIB, np.uint8)]
        pool.on_out_of_memory = evicting(held, [])
        assert holds(np.full(5 * MIB, 2, np.uint8), 2)
    assert not held


def test_an_executor_whose_method_is_the_callback_is_collected():
    class Executor:
        def __init__(self):
            self.pool = vmmem.PooledAllocator("cpu")
            self.arrays = [self.pool.empty(1), self.pool.empty(9)[2:]]
            self.pool.on_out_of_memory = self.evict

        def evict(self, nbytes):
            return False

    pool = weakref.ref(Executor().pool)
    gc.collect()
    assert pool() is None


def test_setting_and_removing_it(pool):
    pool.limit = 0
    assert pool.on_out_of_memory is None
    pool.on_out_of_memory = callback = raising(LookupError())
    with pytest.raises(vmmem.InvalidTypeError, match="must be callable or None"):
        pool.on_out_of_memory = 3
    assert pool.on_out_of_memory is callback
    pool.on_out_of_memory = None
    with pytest.raises(vmmem.OutOfMemoryError):
        pool.storage(1)
