"""Backends that fail or misbehave, and what the allocators make of them."""

import sys

import pytest
from support import KIB, MIB, EventfulBackend, MallocBackend, run_python

import vmmem

KINDS = pytest.mark.parametrize("kind", [vmmem.NaiveAllocator, vmmem.PooledAllocator])


class Scripted:
    """Returns the given addresses in turn."""

    def __init__(self, *addresses):
        self.addresses, self.freed = list(addresses), []

    def alloc(self, device, nbytes, alignment, stream):
        return self.addresses.pop(0)

    def free(self, device, ptr, nbytes, stream):
        self.freed.append(ptr)


@KINDS
@pytest.mark.parametrize("shift", [0, MIB, -MIB])
def test_memory_that_overlaps_earlier_memory_is_refused(kind, shift):
    backend = Scripted(64 * MIB, 64 * MIB + shift, 128 * MIB)
    allocator = kind("12:0", backend=backend)
    first = allocator.empty(4 * MIB, "uint8")
    with pytest.raises(vmmem.DeviceError, match="overlaps"):
        allocator.empty(4 * MIB, "uint8")
    assert backend.freed == []
    second = allocator.empty(4 * MIB, "uint8")
    assert (first.data_ptr, second.data_ptr) == (64 * MIB, 128 * MIB)
    allocator.check()


def test_a_pool_refuses_an_address_that_it_holds_idle():
    pool = vmmem.PooledAllocator("12:0", backend=Scripted(64 * MIB, 64 * MIB))
    pool.empty(100)
    with pytest.raises(vmmem.DeviceError, match="overlaps"):
        pool.empty(4 * MIB, "uint8")
    pool.check()


class FailsToRecord(EventfulBackend):
    failures = 1

    def record_event(self, device, stream):
        if self.failures:
            self.failures -= 1
            raise OSError("no event")
        return super().record_event(device, stream)


@KINDS
@pytest.mark.parametrize("recover", ["release", "out of memory"])
def test_a_block_whose_event_failed_is_recovered(kind, recover, monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", lambda event: None)
    backend = FailsToRecord()
    allocator = kind("12:0", backend=backend, limit=4 * MIB)
    backend.busy.add(10)
    allocator.empty(4 * MIB, "uint8", stream=10)
    assert (backend.failures, allocator.stats().pending_bytes) == (0, 4 * MIB)
    if recover == "release":
        assert allocator.release() == 4 * MIB
    else:
        allocator.empty(4 * MIB, "uint8", stream=20)
    assert (backend.busy, allocator.stats().pending_bytes) == (set(), 0)


def test_a_block_stays_pending_while_its_event_keeps_failing(monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", lambda event: None)
    backend = FailsToRecord()
    backend.failures = 2
    naive = vmmem.NaiveAllocator("12:0", backend=backend)
    naive.empty(KIB, "uint8", stream=10)
    with pytest.raises(OSError, match="no event"):
        naive.release()
    assert backend.blocks
    assert naive.release() == KIB
    assert not backend.blocks


@KINDS
def test_a_backend_that_uses_numpy_under_the_hook_on_its_own_allocator(kind):
    run_python(f"""
        import faulthandler, pytest
        faulthandler.dump_traceback_later(60, exit=True)
        class UsesNumPy(MallocBackend):
            active = True
            def alloc(self, device, nbytes, alignment, stream):
                if self.active:
                    np.empty(nbytes, np.uint8)
                return super().alloc(device, nbytes, alignment, stream)
        backend = UsesNumPy()
        allocator = vmmem.{kind.__name__}("cpu", backend=backend)
        message = "allocates from the allocator that it serves"
        with pytest.raises(vmmem.DeviceError, match=message):
            vmmem.integrations.numpy.install(allocator)
        backend.active = False
        with vmmem.integrations.numpy.install(allocator):
            backend.active = True
            with pytest.raises(MemoryError):
                np.empty(MIB)
            with pytest.raises(vmmem.DeviceError, match=message):
                allocator.empty(MIB)
        assert allocator.empty(MIB).nbytes == 4 * MIB
    """)


def test_a_backend_may_be_entered_again_a_few_times():
    class KeepsAHeader(MallocBackend):
        def alloc(self, device, nbytes, alignment, stream):
            if nbytes > KIB:
                naive.empty(8)
            return super().alloc(device, nbytes, alignment, stream)

    naive = vmmem.NaiveAllocator("cpu", backend=KeepsAHeader())
    assert naive.empty(MIB, "uint8").nbytes == MIB


def test_two_slabs_of_one_class_made_at_once_are_both_freed():
    class Overtaken(MallocBackend):
        """While the first call waits for its segment, another takes a block of the same size."""

        waiting = True

        def alloc(self, *arguments):
            if self.waiting:
                self.waiting = False
                arrays.append(pool.empty(8))
            return super().alloc(*arguments)

    arrays, backend = [], Overtaken()
    pool = vmmem.PooledAllocator("cpu", backend=backend)
    arrays.append(pool.empty(8))
    pool.check()
    arrays.clear()
    pool.release()
    assert not backend.blocks
