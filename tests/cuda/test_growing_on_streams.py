"""A growable storage's pages go to others only after the work on its streams."""

import pytest
import simulator
import witness
from busy_blocks import assert_keeps_its_contents
from support import GIB, MIB, PAGE
from witness import peek, queue_fill

import vmmem


def bytes_of(storage):
    return storage.alloc_ndarray(0, storage.nbytes, "uint8")


@pytest.mark.parametrize("busy", ["own", "recorded", "legacy"])
@pytest.mark.parametrize("how", ["shrink", "drop", "shrink and drop"])
def test_queued_work_cannot_reach_the_next_owner(gpu_pool, streams, busy, how):
    gpu_pool.limit = 8 * MIB
    own = None if busy == "legacy" else streams[0]
    storage = gpu_pool.storage(8 * MIB, max_nbytes=GIB, stream=own)
    user = vmmem.Stream() if busy == "recorded" else own
    storage.record_stream(user)
    queue_fill(bytes_of(storage), 1, user)
    if "shrink" in how:
        storage.resize(PAGE)
    if "drop" in how:
        del storage
    gpu_pool.check()
    other = gpu_pool.storage(6 * MIB, max_nbytes=GIB, stream=streams[1])
    assert_keeps_its_contents(bytes_of(other), streams[1])


@pytest.mark.sim
def test_shrinking_does_not_wait_and_growing_back_keeps_the_pages(gpu_pool, streams):
    storage = gpu_pool.storage(8 * MIB, max_nbytes=GIB, stream=streams[0])
    queue_fill(bytes_of(storage), 1, streams[0])
    with simulator.counting_waits() as waits:
        storage.resize(MIB)
        assert gpu_pool.stats().pending_bytes == 7 * MIB
        with simulator.counting_calls() as calls:
            storage.resize(5 * MIB)
    assert not any(waits.values())
    assert not calls
    assert gpu_pool.stats().pending_bytes == 3 * MIB
    assert gpu_pool.release() == PAGE
    assert gpu_pool.stats().pending_bytes == 0
    assert (peek(bytes_of(storage)) == 1).all()


@pytest.mark.sim
def test_a_step_within_a_page_calls_nothing(gpu_pool, streams):
    storage = gpu_pool.storage(1, max_nbytes=GIB, stream=streams[0])
    with simulator.counting_calls() as calls:
        for nbytes in (100, PAGE, 7):
            storage.resize(nbytes)
    assert not calls


def test_a_graph_still_works_after_the_storage_has_grown(gpu_pool, streams):
    storage = gpu_pool.storage(MIB, max_nbytes=GIB, stream=streams[0])
    with witness.capturing(streams[0]) as graph:
        queue_fill(bytes_of(storage), 6, streams[0])
        storage.resize(5 * MIB)
    storage.resize(9 * MIB)
    graph.launch(streams[0])
    assert (peek(bytes_of(storage), streams[0])[:MIB] == 6).all()
    graph.destroy()


def test_what_a_capture_forbids(gpu_pool, streams):
    zeroed = gpu_pool.storage(1, max_nbytes=GIB, zero=True, stream=streams[0])
    with witness.capturing(streams[0]) as graph:
        with pytest.raises(vmmem.DeviceError, match="cannot make a growable block on stream"):
            gpu_pool.storage(1, max_nbytes=2, stream=streams[0])
        with pytest.raises(vmmem.DeviceError, match="cannot grow a zeroed block"):
            zeroed.resize(2)
    assert zeroed.nbytes == 1
    graph.destroy()


def test_pages_given_up_in_a_capture_last_as_long_as_the_graph_memory(gpu_pool, streams):
    storage = gpu_pool.storage(4 * MIB, max_nbytes=GIB, stream=streams[0])
    memory = vmmem.GraphMemory(gpu_pool)
    with memory.use(streams[0]), witness.capturing(streams[0]) as graph:
        queue_fill(bytes_of(storage), 6, streams[0])
        storage.resize(0)
    assert gpu_pool.release() == 0
    graph.launch(streams[0])
    graph.destroy()
    memory.release()
    assert gpu_pool.release() == 4 * MIB


@pytest.mark.sim
@pytest.mark.parametrize("device", ["pinned", "cuda:2"])
def test_a_pool_without_virtual_memory_says_so(device):
    pool = vmmem.PooledAllocator(device)
    with pytest.raises(vmmem.InvalidValueError, match="needs virtual memory"):
        pool.storage(1, max_nbytes=2)
    with pytest.raises(vmmem.InvalidValueError, match="needs virtual memory"):
        pool.sleep()


@pytest.mark.sim
def test_every_driver_call_of_a_resize_may_fail(streams):
    free = vmmem.cuda_memory_info().free
    for nth in range(1, 1000):
        pool = vmmem.PooledAllocator("cuda:0")
        pool.empty(PAGE, "uint8")
        storage = pool.storage(MIB, max_nbytes=GIB, zero=True, stream=streams[0])
        queue_fill(bytes_of(storage), 3, streams[0])
        with simulator.failing(nth=nth) as happened:
            for nbytes in (5 * MIB, MIB, 7 * MIB):
                former = storage.nbytes
                try:
                    storage.resize(nbytes)
                except vmmem.DeviceError:
                    assert storage.nbytes == former
        pool.check()
        contents = peek(bytes_of(storage), streams[0])
        assert (contents[:MIB] == 3).all()
        assert not contents[MIB:].any()
        del storage
        pool.release()
        assert pool.used_memory == 0
        if not happened[0]:
            break
    assert 30 < nth < 999
    assert vmmem.cuda_memory_info().free == free
