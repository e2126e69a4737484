"""Faults that users of similar libraries reported. Each test names its GitHub thread."""

import gc
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from dlpack_structs import Legacy
from support import KIB, MIB, PAGE, compile_c, filled, holds, page_faults, run_python

import vmmem


def test_ever_changing_sizes_do_not_pile_up(pool):
    """apache/tvm 7763"""
    for size in random.Random(0).sample(range(MIB, 32 * MIB), 2000):
        pool.empty(size, "uint8")
    assert pool.stats().peak_reserved_bytes <= 32 * MIB + PAGE


def test_clearing_the_manager_spares_what_is_live(manager):
    """apache/tvm 16066"""
    pool = manager.get_or_create_allocator("cpu", "pooled")
    manager.clear()
    before = pool.stats()
    survivor, *others = (filled(pool, 2 * MIB, 5) for _ in range(51))
    del others
    assert manager.clear() >= 98 * MIB
    assert pool.stats().live_bytes == before.live_bytes + survivor.nbytes
    assert holds(survivor, 5)
    assert holds(filled(pool, MIB), 1)
    assert manager.get_allocator("cpu") is pool


@pytest.mark.parametrize("kind", ["NaiveAllocator", "PooledAllocator"])
def test_a_refusal_by_the_backend_is_survived(kind):
    """apache/tvm 16905"""
    run_python(f"""
        import pytest
        allocator = vmmem.{kind}("cpu")
        kept = filled(allocator, 2 * MIB)
        resource.setrlimit(resource.RLIMIT_DATA, (process_bytes("VmData") + 64 * MIB,) * 2)
        before = allocator.stats()
        with pytest.raises(vmmem.OutOfMemoryError):
            allocator.alloc(256 * MIB)
        assert allocator.stats() == before
        assert holds(filled(allocator, KIB), 1)
        allocator.check()
    """)


@pytest.mark.parametrize(("offset", "need"), [(0, 101), (100, 4)])
def test_views_are_checked_against_the_requested_size(allocator, offset, need):
    """apache/tvm 17322"""
    with pytest.raises(ValueError, match=f"offset {offset} needs {need} bytes.* size is 100 "):
        allocator.storage(100).alloc_ndarray(offset, need, "uint8")


def test_overflowing_shapes_and_offsets(allocator):
    """apache/tvm 20269"""
    storage = allocator.storage(100)
    for shape in [(-2, -3), (2**32, 2**32), (2**62,)]:
        with pytest.raises(ValueError, match="shape"):
            allocator.empty(shape, "float32")
        with pytest.raises(ValueError, match="shape"):
            storage.alloc_ndarray(0, shape, "float32")
    for offset in (-16, 2**63 - 8, 2**64 - 16):
        with pytest.raises(ValueError, match=f"offset.* {offset}"):
            storage.alloc_ndarray(offset, 8, "float32")
    assert allocator.stats().allocs == 1


def test_exit_with_arrays_everywhere():
    """apache/tvm 6938"""
    for _ in range(3):
        run_python("""
            import threading
            kept = vmmem.empty(MIB), np.from_dlpack(vmmem.NaiveAllocator("cpu").empty(4))
            cycle = [vmmem.PooledAllocator("cpu").empty(10)]
            cycle.append(cycle)
            started = threading.Event()
            def allocate(zeros=vmmem.zeros):
                while True:
                    zeros(100), zeros(MIB)
                    started.set()
            threading.Thread(target=allocate, daemon=True).start()
            started.wait()
        """)


def test_imports_need_no_alignment():
    """apache/tvm 12586"""
    values = np.arange(64, dtype=np.float32)
    for start in range(32):
        x = vmmem.from_dlpack(values[start:])
        assert (x.data_ptr, x.numpy()[0]) == (values[start:].ctypes.data, start)


def test_an_allocator_outlives_its_last_reference(allocator, no_gc):
    """rapidsai/rmm 943"""
    private = type(allocator)("cpu")
    array, alive = filled(private, MIB, 3), weakref.ref(private)
    exported = np.from_dlpack(filled(private, 100, 4))
    del private
    assert alive().stats().live_blocks == 2
    del array
    assert alive() is None
    assert holds(exported, 4)


def test_cycles_collection_and_release_across_threads(allocator):
    """cupy/cupy 2074"""
    done = threading.Event()

    def allocate(mark):
        generator, kept = random.Random(mark), []
        for _ in range(1500):
            cycle = [filled(allocator, int(2 ** generator.uniform(0, 19)), mark)]
            cycle.append(cycle)
            kept.append(cycle)
            if len(kept) > 20:
                assert holds(kept.pop(0)[0], mark)

    def release():
        while not done.wait(0.001):
            allocator.release()

    thresholds = gc.get_threshold()
    gc.set_threshold(10, 2, 2)
    with ThreadPoolExecutor(5) as threads:
        releaser = threads.submit(release)
        try:
            list(threads.map(allocate, range(1, 5)))
        finally:
            done.set()
            gc.set_threshold(*thresholds)
        releaser.result()
    gc.collect()
    assert allocator.stats().live_bytes == 0


def test_deleters_on_a_native_thread_and_at_exit(tmp_path):
    """numpy/numpy 22507"""
    helper = compile_c("foreign_calls.c", tmp_path / "calls.so", "-shared", "-fPIC", link=False)
    output = run_python(f"""
        from dlpack_structs import *
        def hand_over(call, array):
            capsule = array.__dlpack__(max_version=(1, 0))
            struct = contents(capsule)
            rename_capsule(capsule, USED_NAME)
            pending.append(lambda: call(struct.deleter, ctypes.byref(struct)))
        def borrowed():
            storage = vmmem.Storage.from_pointer(64, 0, "cpu", deleter=deleted.append)
            return storage.alloc_ndarray(0, 0, "int8")

        pool, pending, deleted = vmmem.PooledAllocator("cpu"), [], []
        holding_gil, releasing_gil = ctypes.PyDLL("{helper}"), ctypes.CDLL("{helper}")
        hand_over(holding_gil.call_on_thread, pool.empty(10))
        hand_over(releasing_gil.call_on_thread, borrowed())
        hand_over(releasing_gil.call_at_exit, pool.empty(MIB))
        hand_over(releasing_gil.call_at_exit, borrowed())
        for call in pending:
            call()
        assert (pool.stats().live_blocks, deleted) == (1, [64])
    """)
    assert output == "2 calls at exit\n"


@pytest.mark.parametrize("version", [None, (1, 0)])
def test_each_capsule_is_released_once(pool, version):
    """pytorch/pytorch 9260"""
    pool.empty(4).__dlpack__(max_version=version)
    assert pool.stats().frees == 1
    capsule = pool.empty(4).__dlpack__(max_version=version)
    x = vmmem.from_dlpack(capsule)
    with pytest.raises(ValueError, match="already consumed"):
        vmmem.from_dlpack(capsule)
    del capsule
    assert pool.stats().frees == 1
    del x
    assert pool.stats().frees == 2


def test_the_read_only_flag_survives():
    """numpy/numpy 28599"""
    writable, frozen = np.zeros(4), np.zeros(4)
    frozen.flags.writeable = False
    assert not vmmem.from_dlpack(writable).readonly
    assert not vmmem.from_dlpack(Legacy(writable)).readonly
    assert np.shares_memory(np.from_dlpack(Legacy(vmmem.from_dlpack(writable))), writable)
    if np.lib.NumpyVersion(np.__version__) < "2.2.5":
        pytest.skip("this NumPy has the reported fault itself")
    assert np.from_dlpack(vmmem.from_dlpack(writable)).flags.writeable
    x = vmmem.from_dlpack(frozen)
    assert x.readonly
    assert not np.from_dlpack(x).flags.writeable
    with pytest.raises(BufferError, match="read-only"):
        x.__dlpack__()
    assert not vmmem.from_dlpack(x.__dlpack__(copy=True)).readonly


def test_repeated_expressions_stop_faulting(pool):
    """numpy/numpy 8783"""

    def new():
        return np.asarray(pool.empty(16 * MIB, "float32"))

    def evaluate():
        return np.add(np.multiply(a, b, out=new()), c, out=new())[-1]

    a, b, c = (np.positive(value, out=new()) for value in (2, 3, 4))
    evaluate()
    before = page_faults()
    assert [evaluate() for _ in range(3)] == [10] * 3
    assert page_faults() - before < 20


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="the kernel has no huge pages"
)
@pytest.mark.parametrize("switch", ["1", "0"])
def test_huge_page_advice_stays_on_our_own_ranges(switch):
    """numpy/numpy 31590"""
    code = f"""
        def advised():
            return {{start for start, _, flags in mappings() if "hg" in flags}}
        before = advised()
        pool, naive = vmmem.PooledAllocator("cpu"), vmmem.NaiveAllocator("cpu")
        ours, mallocs = filled(pool, 64 * MIB), filled(naive, 64 * MIB)
        assert ("hg" in flags_at(ours.data_ptr + 32 * MIB)) == {switch == "1"}
        assert "hg" not in flags_at(mallocs.data_ptr)
        del ours, mallocs
        pool.release()
        assert advised() == before
    """
    run_python(code, {"VMMEM_HUGE_PAGES": switch})


def test_small_blocks_are_aligned_for_jax(pool):
    """jax-ml/jax 29810; test_peers.py hands them to JAX itself."""
    assert all(pool.empty(size, "int8").data_ptr % 64 == 0 for size in range(1, 70 * KIB, 331))
