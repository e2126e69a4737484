"""install(all_threads=True) changes NumPy's default handler for good, so test_numpy_hook.py runs
these cases in a process of their own."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context

import numpy as np

import vmmem
from vmmem.integrations.numpy import install

handler_name = np._core.multiarray.get_handler_name


def new_array_is_from(allocator):
    array = np.ones(10)
    return allocator.owns(array.ctypes.data)


def it_reaches_running_threads_and_every_context(allocator):
    context = Context()
    with ThreadPoolExecutor(1) as running:
        earlier = [running.submit(np.arange, size).result() for size in range(1, 100_000, 5000)]
        with ThreadPoolExecutor(1) as installer:
            hook = installer.submit(install, allocator, all_threads=True).result()
        with hook:
            assert running.submit(new_array_is_from, allocator).result()
            assert context.run(new_array_is_from, allocator)
            assert context.run(handler_name) == "vmmem"
            for array in earlier:
                array.resize(200_000, refcheck=False)
                assert not allocator.owns(array.ctypes.data)
            del earlier, array
            kept = context.run(np.arange, 1000)
        assert not running.submit(new_array_is_from, allocator).result()
    assert context.run(handler_name) == "default_allocator"
    kept.resize(100_000, refcheck=False)
    assert (allocator.owns(kept.ctypes.data), kept.sum()) == (True, 499_500)
    del kept
    assert allocator.stats().live_blocks == 0


def it_gives_way_to_a_thread_s_own_hook_and_to_a_later_one():
    first, second, own = (vmmem.PooledAllocator("cpu") for _ in range(3))
    context = Context()
    own_hook = context.run(install, own)
    with install(first, all_threads=True):
        with install(second, all_threads=True):
            assert Context().run(new_array_is_from, second)
            assert context.run(new_array_is_from, own)
        own_hook.uninstall()
        assert context.run(new_array_is_from, first)
        with contextlib.suppress(MemoryError):
            install(vmmem.NaiveAllocator("cpu", limit=0), all_threads=True)
        assert Context().run(new_array_is_from, first)


def it_covers_a_thread_that_starts_under_a_profiler(pool):
    with install(pool, all_threads=True), ThreadPoolExecutor(1) as thread:
        threading.setprofile(lambda frame, event, argument: None)
        assert thread.submit(new_array_is_from, pool).result()


if __name__ == "__main__":
    for kind in vmmem.PooledAllocator, vmmem.NaiveAllocator:
        it_reaches_running_threads_and_every_context(kind("cpu"))
    it_gives_way_to_a_thread_s_own_hook_and_to_a_later_one()
    it_covers_a_thread_that_starts_under_a_profiler(vmmem.PooledAllocator("cpu"))
    print("passed")
