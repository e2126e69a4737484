import asyncio
import contextvars
import ctypes
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import MIB, MallocBackend, run_python

import vmmem


def test_allocators_are_created_lazily():
    run_python("""
        import pytest
        m = vmmem.MemoryManager.global_instance()
        with pytest.raises(LookupError, match="cpu"):
            m.get_allocator("cpu")
        naive = m.get_or_create_allocator(vmmem.cpu(), vmmem.AllocatorType.NAIVE)
        assert m.get_allocator("cpu") is naive
        with pytest.raises(LookupError, match="pooled"):
            m.get_allocator("cpu", "pooled")
        pooled = vmmem.empty(4).storage.allocator
        assert isinstance(pooled, vmmem.PooledAllocator)
        assert m.get_allocator("cpu") is m.get_allocator("cpu", 2) is pooled
        assert m.get_allocator("cpu", "naive") is naive
    """)


def test_racing_threads_get_the_same_allocator():
    run_python("""
        import threading
        from concurrent.futures import ThreadPoolExecutor
        barrier = threading.Barrier(8)
        def get(_):
            barrier.wait()
            return vmmem.MemoryManager().get_or_create_allocator("cpu", "pooled")
        with ThreadPoolExecutor(8) as threads:
            found = list(threads.map(get, range(8)))
        assert all(allocator is found[0] for allocator in found)
    """)


def test_import_starts_no_thread_and_loads_no_extra():
    run_python("""
        before = os.listdir("/proc/self/task")
        for name in [name for name in sys.modules if name.startswith("vmmem")]:
            del sys.modules[name]
        import vmmem
        assert vmmem.zeros(2).numpy().tolist() == [0, 0]
        assert os.listdir("/proc/self/task") == before
        assert "ml_dtypes" not in sys.modules
        assert "libcuda" not in Path("/proc/self/maps").read_text()
    """)


def test_the_default_can_be_replaced(manager, allocator):
    earlier = vmmem.empty(10)
    manager.set_default_allocator(allocator)
    assert manager.get_allocator("cpu") is allocator
    assert manager.get_allocator("cpu", "pooled") is earlier.storage.allocator
    for device in (None, "cpu", "cpu:0", vmmem.cpu(), (1, 0)):
        assert vmmem.empty(10, device=device).storage.allocator is allocator


def test_a_former_default_dies(manager):
    private = vmmem.PooledAllocator("cpu")
    manager.set_default_allocator(private)
    vmmem.empty(MIB)
    gone = weakref.ref(private)
    del private
    assert gone() is not None
    manager.set_default_allocator(manager.get_or_create_allocator("cpu", "naive"))
    assert gone() is None
    assert vmmem.empty(1).storage.allocator.type == vmmem.AllocatorType.NAIVE


@pytest.mark.parametrize("set_from_c", [False, True])
def test_no_table_keeps_a_former_default(manager, set_from_c, no_gc):
    library, earlier = ctypes.CDLL(vmmem.library_path()), []
    for kind in [vmmem.PooledAllocator, vmmem.NaiveAllocator] * 50:  # addresses get reused
        private = kind("cpu", backend=(backend := MallocBackend()))
        if set_from_c:
            library.vmmem_manager_set_default(ctypes.c_void_p(private.handle))
        else:
            manager.set_default_allocator(private)
        assert vmmem.empty(1).storage.allocator is manager.get_allocator("cpu") is private
        assert [alive() for alive in earlier] == [None] * len(earlier)
        earlier = [weakref.ref(private), weakref.ref(backend)]


def test_python_follows_a_default_set_from_c(manager, allocator):
    vmmem.empty(1)
    library = ctypes.CDLL(vmmem.library_path())
    assert library.vmmem_manager_set_default(ctypes.c_void_p(allocator.handle)) == 0
    array = vmmem.empty(1)
    assert allocator.owns(array.data_ptr)


def source(device=None):
    return vmmem.empty(1, device=device).storage.allocator


def test_use_allocator_nests_and_stays_in_its_thread(allocator, pool):
    default = source()
    thread = ThreadPoolExecutor(1)
    thread.submit(source)  # starts it now: on free-threaded Python it would inherit the block
    with thread, vmmem.use_allocator(allocator):
        with vmmem.use_allocator(pool):
            assert source() is source("cpu:0") is pool
        assert source() is source(vmmem.cpu()) is allocator
        assert vmmem.array([1]).storage.allocator is allocator
        assert vmmem.empty(1, allocator=pool).storage.allocator is pool
        assert thread.submit(source).result() is default
    assert source() is default


def test_use_allocator_stays_in_its_task():
    async def task(allocator):
        with vmmem.use_allocator(allocator):
            await asyncio.sleep(0)
            return vmmem.empty(1).storage.allocator is allocator

    async def both():
        return await asyncio.gather(*(task(vmmem.NaiveAllocator("cpu")) for _ in range(2)))

    assert asyncio.run(both()) == [True, True]


def in_a_block(allocator):
    with vmmem.use_allocator(allocator):
        yield


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("elsewhere", [False, True])
def test_blocks_end_in_any_order_and_any_context(order, elsewhere):
    default, pools = source(), [vmmem.PooledAllocator("cpu") for _ in order]
    blocks = {index: in_a_block(pool) for index, pool in enumerate(pools)}
    for block in blocks.values():
        next(block)
    for index in order:
        close = blocks.pop(index).close
        contextvars.Context().run(close) if elsewhere else close()
        assert source() is source("cpu:0") is (pools[max(blocks)] if blocks else default)
    gone = [weakref.ref(pool) for pool in pools]
    del pools
    assert [pool() for pool in gone] == [None] * 3


def test_an_abandoned_async_generator_s_block_ends(pool):
    async def generate(closed):
        try:
            with vmmem.use_allocator(pool):
                yield source()
        finally:
            closed.set()

    async def consume():
        closed = asyncio.Event()
        async for inside in generate(closed):
            assert inside is pool
            break
        await closed.wait()
        return source()

    assert asyncio.run(consume()) is source()


def test_a_block_affects_only_its_own_device(pool):
    other, default = vmmem.NaiveAllocator("12:0", backend=MallocBackend()), source()
    with vmmem.use_allocator(other):
        assert source() is default
        with vmmem.use_allocator(pool):
            assert (source(), source("12:0")) == (pool, other)


def test_a_finished_block_leaves_no_context_variable(pool):
    context = contextvars.Context()  # any variable that is set slows NumPy's small operations
    context.run(list, in_a_block(pool))
    assert len(context) == 0


def test_devices():
    assert (vmmem.cpu(), vmmem.cuda(1), vmmem.pinned()) == ((1, 0), (2, 1), (3, 0))
    assert [str(d) for d in (vmmem.cpu(), vmmem.cuda(), vmmem.Device(12, 3))] == [
        "cpu",
        "cuda:0",
        "12:3",
    ]


@pytest.mark.parametrize("device", ["gpu", "cpu:1", "cuda:-1", "cuda:", "", "CPU", (0, 0), "7"])
def test_an_unknown_device_is_named(manager, device):
    for call in (manager.get_or_create_allocator, lambda device: vmmem.empty(1, device=device)):
        with pytest.raises(vmmem.InvalidValueError, match="device") as caught:
            call(device)
        assert repr(device) in str(caught.value)


def test_other_bad_arguments(manager, pool):
    with pytest.raises(vmmem.DeviceError, match="12:0"):
        vmmem.empty(1, device=vmmem.Device(12, 0))
    with pytest.raises(TypeError, match=r"device .* 3"):
        vmmem.empty(1, device=3)
    with pytest.raises(ValueError, match=r"type .*'arena'"):
        manager.get_or_create_allocator("cpu", "arena")
    with pytest.raises(TypeError, match=r"allocator .*'pooled'"):
        manager.set_default_allocator("pooled")
    with pytest.raises(TypeError, match=r"allocator .*'pooled'"):
        vmmem.empty(1, allocator="pooled")
    with pytest.raises(ValueError, match=r"cuda:0.*cpu"):
        vmmem.empty(1, device="cuda", allocator=pool)
