"""Backends written in Python. The conformance suite runs over them too."""

import gc
import weakref

import pytest
from support import KIB, MIB, EventfulBackend, MallocBackend, run_python

import vmmem

KINDS = pytest.mark.parametrize("kind", [vmmem.NaiveAllocator, vmmem.PooledAllocator])


class Offsets:
    """A device whose addresses mean nothing to the host, and are the same on each device."""

    def __init__(self):
        self.next, self.calls = {}, []

    def alloc(self, device, nbytes, alignment, stream):
        self.calls.append(("alloc", device, nbytes, stream))
        ptr = self.next.get(device, 2 * MIB)
        self.next[device] = ptr + -(-nbytes // MIB) * MIB
        return ptr

    def free(self, device, ptr, nbytes, stream):
        self.calls.append(("free", device, nbytes, stream))


def test_a_registered_type_gets_the_whole_manager(manager):
    backend = Offsets()
    vmmem.register_backend(14, backend)
    first, second = (vmmem.empty(10, device=vmmem.Device(14, id)) for id in (0, 1))
    assert first.data_ptr == second.data_ptr
    del first
    assert manager.get_allocator("14:0").stats().live_bytes == 0
    assert manager.get_allocator("14:1").owns(second.data_ptr)

    backend.calls.clear()
    manager.get_or_create_allocator("14:0", "naive").empty(100, "uint8", stream=55)
    assert backend.calls == [("alloc", (14, 0), 100, 55), ("free", (14, 0), 100, 55)]
    with pytest.raises(ValueError, match="no events"):
        second.record_stream(55)
    for taken in (14, 1, 2):
        with pytest.raises(ValueError, match=f"device_type {taken} already"):
            vmmem.register_backend(taken, backend)


def test_a_backend_needs_its_methods():
    with pytest.raises(TypeError, match=r"backend .*alloc and free.*'text'"):
        vmmem.PooledAllocator("cpu", backend="text")


def test_a_pool_calls_its_backend_rarely_and_returns_what_it_outgrows():
    backend = Offsets()
    pool = vmmem.PooledAllocator("12:0", backend=backend)
    for _ in range(100):
        _ = pool.empty(100), pool.empty(MIB)
    assert len(backend.calls) == pool.stats().backend_allocs == 2
    del _
    for size in range(5, 200):
        pool.empty(size * MIB, "uint8")
    assert pool.stats().peak_reserved_bytes <= 1.6 * 200 * MIB


def test_a_limit_below_a_page_works_on_segments():
    pool = vmmem.PooledAllocator("12:0", backend=Offsets(), limit=256 * KIB)
    arrays = [pool.empty(size, "uint8") for size in (100, 128 * KIB)]
    assert pool.used_memory <= 256 * KIB
    assert all(pool.owns(array.data_ptr) for array in arrays)


@KINDS
def test_the_backend_lives_until_its_memory_is_back(kind, no_gc):
    backend = MallocBackend()
    blocks, alive = backend.blocks, weakref.ref(backend)
    capsule = kind("cpu", backend=backend).empty(100).__dlpack__()
    del backend
    assert blocks
    del capsule
    assert (blocks, alive()) == ({}, None)


@KINDS
@pytest.mark.parametrize("error", [OSError("device on fire"), KeyboardInterrupt()])
def test_an_exception_in_alloc_reaches_the_caller(kind, error):
    class Failing(MallocBackend):
        def alloc(self, *arguments):
            raise error

    allocator = kind("cpu", backend=Failing())
    for call in (allocator.alloc, allocator.empty):
        with pytest.raises(type(error)) as caught:
            call(100)
        assert caught.value is error
    assert allocator.stats() == (0,) * 10


@KINDS
def test_a_memory_error_releases_idle_memory_and_retries(kind):
    class Small(MallocBackend):
        def alloc(self, device, nbytes, *rest):
            if nbytes + sum(size for _, size in self.blocks.values()) > 11 * MIB:
                raise MemoryError("full")
            return super().alloc(device, nbytes, *rest)

    allocator = kind("cpu", backend=Small())
    for size in (2, 6, 10):
        allocator.empty(size * MIB, "uint8")
    with pytest.raises(vmmem.OutOfMemoryError) as caught:
        allocator.alloc(12 * MIB)
    assert str(caught.value.__cause__) == "full"


@pytest.mark.parametrize(
    ("result", "error"),
    [("0x10", TypeError), (-1, ValueError), (0, MemoryError), (2**60, RuntimeError)],
)
def test_a_bad_address_is_an_error(result, error):
    backend = Offsets()
    backend.alloc = lambda *arguments: result
    with pytest.raises(error):
        vmmem.PooledAllocator("12:0", backend=backend).alloc(8)


def test_a_backend_that_repeats_an_address_is_caught():
    backend = Offsets()
    backend.alloc = lambda *arguments: 4096
    naive = vmmem.NaiveAllocator("12:0", backend=backend)
    kept = naive.empty(8)
    with pytest.raises(vmmem.DeviceError, match="overlaps"):
        naive.empty(8)
    assert naive.owns(kept.data_ptr)


def test_an_exception_in_free_reaches_the_caller_or_is_reported():
    run_python("""
        import pytest
        class Failing:
            def alloc(self, *arguments, addresses=iter(range(GIB, 9 * GIB, GIB))):
                return next(addresses)
            def free(self, *arguments):
                raise OSError("stuck")
        naive = vmmem.NaiveAllocator("cpu", backend=Failing())
        pool = vmmem.PooledAllocator("cpu", backend=Failing())
        pool.empty(1)
        for call in (lambda: naive.free(naive.alloc(8)), pool.release):
            with pytest.raises(OSError, match="stuck"):
                call()
        seen = []
        sys.unraisablehook = lambda event: seen.append(event.exc_type)
        with pytest.raises(KeyError):
            [naive.empty(1), {}["dropped while unwinding"]]
        assert seen == [OSError]
    """)


@KINDS
def test_events_give_stream_safety(kind):
    backend = EventfulBackend()
    allocator = kind("12:0", backend=backend, limit=8 * MIB)
    x = allocator.empty(4 * MIB, "uint8", stream=10)
    x.record_stream(20)
    assert (x.stream, x.in_same_stream(10), x.in_same_stream(20)) == (10, True, False)
    backend.busy.add(20)
    address = x.data_ptr
    del x
    other = allocator.empty(4 * MIB, "uint8", stream=10)
    assert (other.data_ptr != address, allocator.stats().pending_bytes) == (True, 4 * MIB)
    assert backend.busy == {20}
    allocator.empty(4 * MIB, "uint8")  # only fits once stream 20 has been waited for
    assert (backend.busy, allocator.stats().pending_bytes) == (set(), 0)


def test_a_backend_may_use_vmmem_itself(pool):
    class Nested:
        def __init__(self):
            self.buffers = {}

        def alloc(self, device, nbytes, alignment, stream):
            outer.stats()
            gc.collect()
            buffer = pool.alloc(nbytes, alignment)
            self.buffers[buffer.data] = buffer
            return buffer.data

        def free(self, device, ptr, nbytes, stream):
            pool.free(self.buffers.pop(ptr))

    outer = vmmem.PooledAllocator("cpu", backend=Nested())
    for size in range(1, 5):
        cycle = [outer.empty(size * MIB)]
        cycle.append(cycle)
    del cycle
    gc.collect()
    outer.release()
    assert pool.stats().live_bytes == 0


def test_threads_collection_and_fork_cannot_deadlock_on_the_gil():
    run_python("""
        import faulthandler, gc, threading, time, warnings
        faulthandler.dump_traceback_later(120, exit=True)
        warnings.simplefilter("ignore", DeprecationWarning)
        gc.set_threshold(5)
        class Slow(EventfulBackend):
            def alloc(self, *arguments):
                time.sleep(0.0002)
                return super().alloc(*arguments)
        allocators = [vmmem.NaiveAllocator("12:0", backend=Slow()),
                      vmmem.PooledAllocator("12:0", backend=Slow(), cache_limit=0)]
        def work():
            for round in range(300):
                cycle = [allocators[round % 2].empty(MIB // 2, stream=5).__dlpack__()]
                cycle.append(cycle)
        threads = [threading.Thread(target=work) for _ in range(4)]
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            vmmem.MemoryManager().clear()
            if os.fork() == 0:
                os._exit(0)
            os.wait()
        gc.collect()
        assert [allocator.stats()[:3] for allocator in allocators] == [(0, 0, 0)] * 2
        live_at_exit = [allocator.empty(10) for allocator in allocators]
    """)


class Hosted(Offsets):
    """A backend with streams of its own, as a framework's allocator has."""

    stream = 70

    def current_stream(self, device):
        return self.stream

    def record_stream(self, device, ptr, stream):
        if stream == 13:
            raise KeyError(stream)
        self.calls.append(("record", device, ptr, stream))


def test_a_backend_with_streams_of_its_own_is_told_about_them():
    backend = Hosted()
    allocator = vmmem.NaiveAllocator("12:0", backend=backend)
    x = allocator.empty(100, "uint8")
    x.record_stream(71)
    with pytest.raises(KeyError):
        x.record_stream(13)
    ptr, backend.stream = x.data_ptr, "text"
    del x
    allocator.empty(5, "uint8", stream=72)
    with pytest.raises(TypeError, match="current stream"):
        allocator.empty(1)
    assert [(call, *rest) for call, _, *rest in backend.calls] == [
        ("alloc", 100, 70),
        ("record", ptr, 71),
        ("free", 100, 70),
        ("alloc", 5, 72),
        ("free", 5, 72),
    ]
