import gc
import weakref

import numpy as np
import pytest
from support import holds, run_python

import vmmem


def test_views_share_and_keep_their_storage(allocator, no_gc):
    storage = vmmem.Storage(allocator.alloc(256, zero=True))
    assert (storage.nbytes, storage.device, storage.allocator) == (256, vmmem.cpu(), allocator)
    whole = storage.alloc_ndarray(0, 64, "int32")
    part = storage.alloc_ndarray(offset=64, shape=(2, 4), dtype="int32")
    assert (part.storage, part.offset, part.data_ptr) == (storage, 64, storage.data_ptr + 64)
    np.asarray(part).fill(7)
    assert np.flatnonzero(whole).tolist() == list(range(16, 24))

    gone = weakref.ref(storage)
    del storage, whole
    assert gone() is part.storage
    del part
    assert gone() is None
    assert allocator.stats().live_blocks == 0


@pytest.mark.parametrize("share", [np.asarray, memoryview, np.from_dlpack, vmmem.from_dlpack])
def test_an_export_keeps_the_block_until_it_goes(allocator, no_gc, share):
    shared = share(allocator.empty(100))
    assert allocator.stats().live_bytes == 400
    del shared
    assert allocator.stats().live_bytes == 0


def test_a_taken_buffer_is_no_longer_the_caller_s(allocator):
    buffer = allocator.alloc(8)
    storage = vmmem.Storage(buffer)
    for call in (allocator.free, vmmem.Storage):
        with pytest.raises(ValueError, match=r"buffer .*taken by a Storage"):
            call(buffer)
    assert allocator.owns(storage.data_ptr)


def test_views_at_the_edges(allocator):
    storage = allocator.storage(100)
    assert storage.alloc_ndarray(96, (), "float32").nbytes == 4
    assert storage.alloc_ndarray(100, (0, 5), "float32").nbytes == 0
    assert allocator.storage(0).alloc_ndarray(0, 0, "int64").shape == (0,)
    with pytest.raises(ValueError, match="offset 104"):
        storage.alloc_ndarray(104, 0, "float32")
    with pytest.raises(ValueError, match="offset 2 is misaligned for float32"):
        storage.alloc_ndarray(2, 1, "float32")


def test_detach(allocator):
    storage = allocator.storage(64)
    address = storage.data_ptr
    for hold in (lambda view: view, np.from_dlpack):
        held = hold(storage.alloc_ndarray(0, 4, "float32"))
        with pytest.raises(ValueError, match="cannot detach"):
            storage.detach()
        del held

    buffer = storage.detach()
    assert (buffer.data, buffer.size, repr(storage)) == (address, 64, "Storage(detached)")
    for use in (storage.detach, lambda: storage.alloc_ndarray(0, 0, "int8")):
        with pytest.raises(ValueError, match="detached"):
            use()
    storage = None
    assert allocator.owns(address)
    vmmem.Storage(buffer)
    assert not allocator.owns(address)


def test_from_pointer_holds_the_owner_until_after_the_deleter(no_gc):
    owner, calls = np.full(16, 3, np.float32), []
    address, alive = owner.ctypes.data, weakref.ref(owner)
    storage = vmmem.Storage.from_pointer(
        address, 64, "cpu", owner=owner, deleter=lambda ptr: calls.append((ptr, alive() is None))
    )
    assert storage.allocator is None
    with pytest.raises(ValueError, match="borrowed"):
        storage.detach()
    exported = np.from_dlpack(storage.alloc_ndarray(0, 16, "float32"))
    del owner, storage
    assert holds(exported, 3)
    assert not calls
    del exported
    assert (calls, alive()) == ([(address, False)], None)


def test_an_owner_that_holds_its_own_view_is_collected_after_the_last_export():
    class Owner:
        pass

    owner = Owner()
    owner.memory = np.ones(4, np.int8)
    storage = vmmem.Storage.from_pointer(owner.memory.ctypes.data, 4, "cpu", owner=owner)
    owner.view = storage.alloc_ndarray(0, 4, "int8")
    exported, memory = np.from_dlpack(owner.view), weakref.ref(owner.memory)
    del owner, storage
    gc.collect()
    assert memory() is not None
    del exported
    gc.collect()
    assert memory() is None


def test_read_only_storage():
    owner = np.zeros(4, np.int32)
    storage = vmmem.Storage.from_pointer(owner.ctypes.data, 16, "cpu", owner=owner, readonly=True)
    view = storage.alloc_ndarray(0, 4, "int32").view((2, 2))
    assert view.readonly
    assert not np.asarray(view).flags.writeable
    with pytest.raises(ValueError, match="read-only"):
        view.copyfrom([[1, 2], [3, 4]])


@pytest.mark.parametrize(
    ("ptr", "nbytes", "name"), [(0, 8, "ptr"), (-8, 8, "ptr"), (64, -1, "nbytes")]
)
def test_a_refused_pointer_is_not_deleted(ptr, nbytes, name):
    calls = []
    with pytest.raises(ValueError, match=name):
        vmmem.Storage.from_pointer(ptr, nbytes, "cpu", deleter=calls.append)
    assert not calls


def test_a_deleter_s_exception_is_reported_and_disturbs_no_other():
    run_python("""
        seen = []
        sys.unraisablehook = lambda event: seen.append(event.exc_type)
        try:
            [vmmem.Storage.from_pointer(64, 0, "cpu", deleter=lambda ptr: 1 / 0), {}["key"]]
        except KeyError:
            seen.append(KeyError)
        assert seen == [ZeroDivisionError, KeyError]
    """)
