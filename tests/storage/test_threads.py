"""Threads that share arrays, views and exports. The races are real only without the GIL."""

import contextlib
import os
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import EventfulBackend, MallocBackend, run_python

import vmmem
from vmmem.native import _ext

FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
THREADS = 4
ROUNDS = 50_000 if FREE_THREADED else 1000


def together(*functions):
    """Runs each function in a thread of its own, and returns their results."""
    start, cores = threading.Barrier(len(functions)), sorted(os.sched_getaffinity(0))

    def run(index):
        # Left to itself, a busy system runs short-lived threads one after another on one core.
        os.sched_setaffinity(0, {cores[index % len(cores)]})
        start.wait()
        return functions[index]()

    with ThreadPoolExecutor(len(functions)) as threads:
        return list(threads.map(run, range(len(functions))))


def race(items, *functions):
    """Calls all the functions on each item at about the same time. Gives each item's results.

    Each thread takes the item that is furthest along, so that none can run ahead of the others.
    """
    results, front = [{} for _ in items], [0]

    def runner(name, function):
        def run():
            index = -1
            while (index := max(index + 1, front[0])) < len(items):
                front[0] = index
                results[index][name] = function(items[index])

        return run

    together(*(runner(name, function) for name, function in enumerate(functions)))
    return [list(result.values()) for result in results]


def unless_refused(function):
    def call(item):
        with contextlib.suppress(vmmem.InvalidValueError):
            return function(item)

    return call


def winners(results):
    return [result for result in results if result is not None]


@pytest.mark.skipif(not FREE_THREADED, reason="needs free-threaded Python")
def test_the_gil_stays_off(monkeypatch):
    monkeypatch.delitem(os.environ, "PYTHON_GIL", raising=False)
    run_python("""
        with vmmem.integrations.numpy.install():
            vmmem.from_dlpack(np.ones(3)).numpy()
        assert not sys._is_gil_enabled()
    """)


def test_each_thread_gets_the_dtype_that_it_asked_for():
    def allocate(dtype):
        return lambda: {vmmem.empty(1, dtype=dtype).nbytes for _ in range(10 * ROUNDS)}

    dtypes = "int8", np.dtype("int16"), np.float32, vmmem.DataType("int64")
    assert together(*map(allocate, dtypes)) == [{1}, {2}, {4}, {8}]


def test_an_array_gets_one_storage(allocator):
    arrays = [allocator.empty(4) for _ in range(ROUNDS)]
    found = race(arrays, *[lambda x: x.storage, lambda x: x.view(2).storage] * 2)
    assert all(set(storages) == {x.storage} for x, storages in zip(arrays, found, strict=True))
    del arrays, found
    assert allocator.stats().live_blocks == 0


def test_views_and_exports_of_one_array_are_counted(pool):
    array = pool.empty(64, "int32").copyfrom(np.arange(64))
    storage = array.storage

    def share(times, make):
        return lambda: {len(make(array)) for _ in range(times)}

    lengths = together(
        *[share(10 * ROUNDS, lambda x: memoryview(x.view(64)))] * 2,
        *[share(10 * ROUNDS, memoryview)] * 2,
        share(ROUNDS, np.from_dlpack),
    )
    assert lengths == [{64}] * 5
    array._drop_memory(vmmem.Storage.from_pointer(0, 0, "cpu"))  # only if it has no buffer export
    pool.free(storage.detach())  # only if it has no view or export


def test_a_storage_is_either_detached_or_viewed(allocator):
    storages = [allocator.storage(64) for _ in range(ROUNDS)]
    view = unless_refused(lambda storage: storage.alloc_ndarray(0, 64, "uint8"))
    detach = unless_refused(vmmem.Storage.detach)
    for results in race(storages, view, detach, detach, view):
        kinds = [type(result) for result in winners(results)]
        assert kinds == [vmmem.Buffer] or set(kinds) == {vmmem.NDArray}
        if kinds == [vmmem.Buffer]:
            allocator.free(*winners(results))


def test_a_buffer_has_one_next_owner(allocator):
    buffers = [allocator.alloc(64) for _ in range(ROUNDS)]
    free = unless_refused(lambda buffer: allocator.free(buffer) or "freed")
    results = race(buffers, *[free, unless_refused(vmmem.Storage)] * 2)
    assert {len(winners(result)) for result in results} == {1}
    del results
    assert allocator.stats().live_blocks == 0


def test_a_capsule_is_consumed_once(pool):
    capsules = [pool.empty(4).__dlpack__() for _ in range(ROUNDS)]
    consume = unless_refused(lambda capsule: vmmem.from_dlpack(capsule).shape)
    # from_dlpack's last step alone, which is short enough for two threads to meet in it.
    finish = unless_refused(lambda capsule: _ext.import_capsule(capsule, (1, 0), None).shape)
    assert all(winners(found) == [(4,)] for found in race(capsules, finish, finish, consume))
    assert pool.stats().live_blocks == 0


@pytest.mark.parametrize(
    "share",
    [
        memoryview,
        np.from_dlpack,
        vmmem.from_dlpack,
        lambda x: x.view((2, 3)),
        lambda x: x[::-1],
        lambda x: x.reshape(2, 3),
    ],
)
def test_what_escapes_from_a_scratch_array_as_it_ends_is_whole_or_empty(allocator, share):
    """The scratch blocks of the PyTorch integration end their arrays in this way."""
    nothing = vmmem.Storage.from_pointer(0, 0, "cpu")
    arrays = [allocator.empty((2, 3)) for _ in range(ROUNDS)]
    escape = unless_refused(share)
    for results in race(arrays, escape, lambda x: x._drop_memory(nothing), escape):
        for escaped in map(np.asarray, winners(results)):
            assert escaped.size == 0 or allocator.owns(escaped.ctypes.data)
            assert escaped.shape in ((0,), (2, 3))


def test_streams_that_are_recorded_together_are_all_kept():
    pool = vmmem.PooledAllocator("12:0", backend=EventfulBackend())
    storages = [pool.storage(64) for _ in range(ROUNDS)]

    def record(stream):
        return lambda storage: storage.record_stream(stream) or (0, stream)

    for storage, recorded in zip(storages, race(storages, *map(record, (5, 6, 7))), strict=True):
        assert set(storage._streams.recorded) == set(recorded)


def test_the_default_can_be_replaced_while_threads_allocate(manager):
    def replace():
        for _ in range(ROUNDS // 10):
            manager.set_default_allocator(vmmem.NaiveAllocator("cpu"))

    def allocate():
        arrays = (vmmem.empty(1) for _ in range(ROUNDS))
        return all(x.storage.allocator.owns(x.data_ptr) for x in arrays)

    assert together(replace, replace, allocate, allocate)[2:] == [True, True]


def test_each_thread_gets_its_own_backend_exception():
    class Failing(MallocBackend):
        def alloc(self, *arguments):
            raise OSError(threading.get_ident())

    naive = vmmem.NaiveAllocator("cpu", backend=Failing())

    def allocate():
        for _ in range(ROUNDS // 10):
            with pytest.raises(OSError, match=str(threading.get_ident())):
                naive.empty(1)

    together(*[allocate] * THREADS)


def test_numpy_hooks_come_and_go_in_several_threads(pool):
    profiler = threading.getprofile()

    def hook_and_allocate():
        for _ in range(ROUNDS // 100):
            with vmmem.integrations.numpy.install(pool, new_threads=True):
                array = np.ones(100)
            assert pool.owns(array.ctypes.data)

    together(*[hook_and_allocate] * THREADS)
    assert (threading.getprofile(), pool.stats().live_blocks) == (profiler, 0)
