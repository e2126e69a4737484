import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import MIB, PAGE, TESTS, command, resident_bytes, run, run_python

import vmmem
from vmmem.integrations.numpy import install

handler_name = np._core.multiarray.get_handler_name


def new_array_is_from(allocator):
    array = np.ones(10)
    return allocator.owns(array.ctypes.data)


def in_a_new_thread(function, *arguments):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


def test_arrays_come_from_the_allocator_until_the_block_ends(allocator):
    with np.errstate(over="raise"):
        with install(allocator):
            kept, empty = np.arange(1000), np.empty(0)
        assert np.geterr()["over"] == "raise"
    assert (handler_name(kept), handler_name()) == ("vmmem", "default_allocator")
    assert allocator.stats().live_blocks == 2
    kept.resize(100_000, refcheck=False)
    assert allocator.owns(kept.ctypes.data)
    assert kept.sum() == 499_500
    del kept, empty
    assert allocator.stats().live_blocks == 0


def test_zeros_are_zero_and_large_ones_stay_untouched(pool):
    with install(pool):
        for size in 100, 100_000, 3 * MIB, 64 * MIB:
            np.full(size, 255, np.uint8)
            zeros = np.zeros(size, np.uint8)
            assert size < 32 * MIB or resident_bytes(zeros.ctypes.data, size) < PAGE
            assert not zeros.any()


def test_numpy_s_reallocations_and_odd_frees(allocator):
    with install(allocator):
        assert np.fromstring(" ".join(map(str, range(50_000))), int, sep=" ")[-1] == 49_999
        assert np.fromiter(iter(range(300_000)), int).sum() == 299_999 * 150_000
        assert np.fromstring("", sep=" ").size == 0
        assert np.argsort([3, 1, 2]).tolist() == [1, 2, 0]
    assert allocator.stats().live_blocks == 0


def test_a_failed_resize_keeps_the_array(pool):
    pool.limit = 8 * MIB
    with install(pool):
        array = np.arange(100_000)
        with pytest.raises(MemoryError):
            array.resize(8 * MIB, refcheck=False)
    assert (array == np.arange(100_000)).all()


def test_which_threads_and_tasks_are_covered(pool):
    async def in_a_task():
        return new_array_is_from(pool)

    with install(pool) as hook:
        assert asyncio.run(in_a_task())
        inherits = bool(getattr(sys.flags, "thread_inherit_context", False))
        assert in_a_new_thread(new_array_is_from, pool) == inherits
        covered = ThreadPoolExecutor(1, initializer=hook.cover_thread)
        assert covered.submit(new_array_is_from, pool).result()

    def grow_an_array():
        array = np.zeros(5)
        array.resize(50_000, refcheck=False)
        return pool.owns(array.ctypes.data), array.sum()

    with covered:
        assert covered.submit(grow_an_array).result() == (False, 0)
    with pytest.raises(vmmem.HookError, match="uninstalled"):
        hook.cover_thread()


def test_new_threads_can_be_covered_beside_a_profiler(pool):
    def profiler(frame, event, argument):
        pass

    threading.setprofile(profiler)
    try:
        with install(pool, new_threads=True):
            assert in_a_new_thread(new_array_is_from, pool)
            assert in_a_new_thread(sys.getprofile) is profiler
        assert threading.getprofile() is profiler
    finally:
        threading.setprofile(None)


def test_a_profiler_that_is_set_later_leaves_new_threads_covered(pool):
    with install(pool, new_threads=True):
        threading.setprofile(lambda frame, event, argument: None)
        try:
            assert in_a_new_thread(new_array_is_from, pool)
        finally:
            threading.setprofile(None)


def test_all_threads():
    assert run(sys.executable, TESTS / "hosts/all_threads_cases.py").stdout == "passed\n"


def test_vmmem_run_binds_every_thread_when_a_worker_imports_numpy(tmp_path):
    program = """if True:
        from concurrent.futures import ThreadPoolExecutor
        def outcome():
            import numpy
            try:
                return numpy.empty(32 << 20, "uint8").size
            except MemoryError:
                return "refused"
        older, importer = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        older.submit(int).result()
        print(importer.submit(outcome).result(), older.submit(outcome).result(), outcome())
    """
    result = command("run", "--limit", "16MiB", "-c", program, cwd=tmp_path)
    assert result.stdout.split() == ["refused"] * 3
    assert "3 refused; numpy hooked" in result.stderr


def test_another_thread_can_uninstall(pool):
    hook = install(pool)
    in_a_new_thread(hook.uninstall)
    assert not new_array_is_from(pool)
    install(pool).uninstall()
    assert handler_name() == "default_allocator"


def test_only_cpu_memory_will_do():
    with pytest.raises(ValueError, match="allocator serves cuda:0"):
        install(vmmem.PooledAllocator("cuda"))


def test_arrays_may_live_until_the_interpreter_ends():
    run_python("""
        vmmem.integrations.numpy.install(vmmem.PooledAllocator("cpu"))
        sys.kept = cycle = [np.ones(MIB)]
        cycle.append(cycle)
        assert not {"torch", "onnxruntime", "tvm", "cupy"} & set(sys.modules)
    """)
