"""Where the exceptions of a Python backend go."""

import ctypes
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from support import MIB, MallocBackend, libc, run_python

import vmmem

ERRORS = pytest.mark.parametrize("error", [OSError, MemoryError, KeyboardInterrupt])


class Aligned(MallocBackend):
    """vmmem frees a misaligned block and asks again, which would add calls to these tests."""

    def alloc(self, device, nbytes, alignment, stream):
        ptr = ctypes.c_void_p()
        libc.posix_memalign(ctypes.byref(ptr), ctypes.c_size_t(alignment), ctypes.c_size_t(nbytes))
        self.blocks[ptr.value] = device, nbytes
        return ptr.value


class Faulty(Aligned):
    """Raises `errors[name]` from each method of that name. An event is reached once waited for."""

    def __init__(self):
        super().__init__()
        self.errors, self.calls = {}, []

    def enter(self, name):
        self.calls.append(name)
        if name in self.errors:
            raise self.errors[name]

    def alloc(self, *arguments):
        self.enter("alloc")
        return super().alloc(*arguments)

    def free(self, *arguments):
        super().free(*arguments)
        self.enter("free")

    def record_event(self, device, stream):
        self.enter("record_event")
        return SimpleNamespace(
            query=lambda: self.enter("query"), synchronize=lambda: self.enter("synchronize")
        )


@pytest.fixture
def backend():
    backend = Faulty()
    yield backend
    backend.errors.clear()


@pytest.fixture
def unraisable(monkeypatch):
    seen = []
    monkeypatch.setattr(sys, "unraisablehook", lambda event: seen.append(event.exc_type))
    return seen


def with_a_pending_block(kind, backend):
    allocator = kind("12:0", backend=backend, limit=4 * MIB)
    allocator.empty(4 * MIB, "uint8", stream=5)
    assert allocator.stats().pending_bytes == 4 * MIB
    return allocator


CALLS = {
    "compact": lambda allocator: allocator.compact(),
    "resize_cache": lambda allocator: allocator.resize_cache(0),
    "clear": lambda allocator: vmmem.MemoryManager().clear(),
    "release": lambda allocator: allocator.release(),
    "limit": lambda allocator: setattr(allocator, "limit", MIB),
    "alloc": lambda allocator: allocator.alloc(4 * MIB),
    "empty": lambda allocator: allocator.empty(4 * MIB, "uint8"),
}


@ERRORS
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    ("kind", "method"),
    [
        (vmmem.PooledAllocator, "synchronize"),
        (vmmem.NaiveAllocator, "synchronize"),
        (vmmem.NaiveAllocator, "free"),
    ],
)
def test_an_exception_reaches_the_caller_and_no_later_one(backend, kind, method, call, error):
    allocator = with_a_pending_block(kind, backend)
    backend.errors[method] = raised = error()
    with pytest.raises(error) as caught:
        CALLS[call](allocator)
    assert caught.value is raised
    backend.errors.clear()
    with pytest.raises(vmmem.OutOfMemoryError) as caught:
        allocator.alloc(5 * MIB)
    assert caught.value.__cause__ is None
    allocator.release()
    assert (allocator.stats()[:3], backend.blocks) == ((0, 0, 0), {})


@ERRORS
def test_stats_raises_what_an_event_raised(backend, error):
    pool = with_a_pending_block(vmmem.PooledAllocator, backend)
    backend.errors["query"] = error
    with pytest.raises(error):
        pool.stats()
    backend.errors.clear()


@ERRORS
def test_free_raises_once_and_the_buffer_counts_as_freed(backend, error):
    pool = vmmem.PooledAllocator("12:0", backend=backend)
    buffer = pool.alloc(100, stream=5)
    backend.errors["record_event"] = error
    with pytest.raises(error):
        pool.free(buffer)
    backend.errors.clear()
    with pytest.raises(ValueError, match="already freed"):
        pool.free(buffer)


def test_release_recovers_a_block_whose_event_could_not_be_recorded(backend, unraisable):
    pool = vmmem.PooledAllocator("12:0", backend=backend)
    backend.errors["record_event"] = OSError
    pool.empty(100, stream=5)
    backend.errors.clear()
    pool.release()
    assert (unraisable, pool.stats()[:3]) == ([OSError], (0, 0, 0))


def test_after_ctrl_c_a_call_waits_for_nothing_more(backend):
    pools = [with_a_pending_block(vmmem.PooledAllocator, backend) for _ in range(3)]
    backend.errors["synchronize"] = KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt):
        vmmem.MemoryManager().clear()
    backend.errors.clear()
    assert backend.calls.count("synchronize") == 1
    assert [pool.release() for pool in pools] == [4 * MIB] * 3


@pytest.mark.parametrize(
    ("errors", "raised", "context", "reported"),
    [
        ([OSError, OSError, OSError], OSError, type(None), []),
        ([OSError, KeyError, OSError], OSError, type(None), [KeyError]),
        ([OSError, KeyboardInterrupt, KeyError], KeyboardInterrupt, OSError, [KeyError]),
    ],
)
def test_several_exceptions_in_one_call(unraisable, errors, raised, context, reported):
    class Failing(Aligned):
        def free(self, *arguments):
            super().free(*arguments)
            raise next(remaining)

    backend, remaining = Failing(), iter(errors)
    pool = vmmem.PooledAllocator("12:0", backend=backend)
    arrays = [pool.empty(40 * MIB, "uint8") for _ in errors]
    del arrays
    with pytest.raises(raised) as caught:
        pool.release()
    assert (type(caught.value.__context__), unraisable, backend.blocks) == (context, reported, {})


def test_a_backend_s_own_calls_keep_their_exceptions(backend, unraisable):
    inner = vmmem.NaiveAllocator("cpu", backend=Faulty(), limit=0)

    class Forgiving(Aligned):
        def alloc(self, *arguments):
            with pytest.raises(vmmem.OutOfMemoryError):
                inner.alloc(1)
            dropped.clear()
            return super().alloc(*arguments)

    dropped = [vmmem.NaiveAllocator("cpu", backend=backend).empty(1)]
    backend.errors["free"] = OSError
    assert vmmem.NaiveAllocator("cpu", backend=Forgiving()).storage(64).nbytes == 64
    assert unraisable == [OSError]


def test_under_a_hook_an_exception_is_reported_and_not_kept(backend, unraisable):
    naive = vmmem.NaiveAllocator("cpu", backend=backend)
    with vmmem.integrations.numpy.install(naive):
        backend.errors["alloc"] = OSError
        with pytest.raises(MemoryError):
            np.empty(1000)
        backend.errors["alloc"] = MemoryError("from the backend")
        with pytest.raises(MemoryError):
            np.empty(1000)
    with pytest.raises(vmmem.OutOfMemoryError) as caught:
        vmmem.NaiveAllocator("cpu", limit=0).alloc(1)
    assert (unraisable, caught.value.__cause__) == ([OSError], None)


def test_a_backend_that_comes_back_through_a_hook_is_an_error():
    run_python("""
        import faulthandler, pytest
        faulthandler.dump_traceback_later(60, exit=True)
        class UsesNumPy(MallocBackend):
            def alloc(self, *arguments):
                np.empty(8 * MIB)
                return super().alloc(*arguments)
        pool = vmmem.PooledAllocator("cpu", backend=UsesNumPy())
        pool.empty(1, "uint8")  # so that install() finds room
        with vmmem.integrations.numpy.install(pool), pytest.raises(vmmem.DeviceError) as caught:
            pool.alloc(16 * MIB)
        assert isinstance(caught.value.__cause__, MemoryError)
    """)


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("holder", [lambda x: x, lambda x: x.storage, lambda x: x.__dlpack__()])
def test_with_no_caller_an_interrupt_still_stops_the_program(error, holder):
    class Interrupted(Aligned):
        def free(self, *arguments):
            super().free(*arguments)
            raise error

    def drop_and_go_on():
        held.clear()
        for _ in range(2):
            pass

    backend = Interrupted()
    naive = vmmem.NaiveAllocator("cpu", backend=backend)
    held = [holder(naive.empty(10)) for _ in range(3)]
    with pytest.raises(error):
        drop_and_go_on()
    assert backend.blocks == {}


def test_an_interrupt_in_a_deleter_on_another_thread_stops_the_main_one():
    run_python("""
        import _thread, faulthandler, time
        faulthandler.dump_traceback_later(60, exit=True)
        def deleter(ptr):
            raise KeyboardInterrupt
        held = [vmmem.Storage.from_pointer(64, 0, "cpu", deleter=deleter)]
        try:
            _thread.start_new_thread(held.clear, ())  # Thread.start() is not safe to interrupt
            while True:
                time.sleep(0.01)
        except KeyboardInterrupt:
            pass
    """)
