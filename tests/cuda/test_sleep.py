"""Putting a device's pool to sleep, and waking it."""

import numpy as np
import pytest
import simulator
import witness
from support import GIB, KIB, MIB, PAGE, filled, holds
from witness import peek, queue_fill

import vmmem

SIZES = 100, 40 * KIB, 300 * KIB, 3 * MIB, 37 * MIB


def fill_pool(pool, sizes=SIZES):
    """Arrays of every kind, with holes between them. Each is filled with its number."""
    arrays = [filled(pool, size, number) for number, size in enumerate(sizes * 2, 1)]
    growable = pool.storage(3 * MIB, max_nbytes=GIB).alloc_ndarray(0, 3 * MIB, "uint8")
    growable.copyfrom(np.full(3 * MIB, 99, np.uint8))
    return {**dict(list(enumerate(arrays, 1))[::2]), 99: growable}


def all_intact(arrays):
    return all(holds(array, number) for number, array in arrays.items())


def free_bytes():
    return vmmem.cuda_memory_info().free


def test_the_memory_goes_and_the_contents_come_back(gpu_pool):
    arrays = fill_pool(gpu_pool)
    before, free = gpu_pool.stats(), free_bytes()
    for _ in range(2):
        gpu_pool.sleep()
        gpu_pool.check()
    assert gpu_pool.asleep
    assert "asleep" in gpu_pool.summary()
    assert (gpu_pool.used_memory, gpu_pool.stats().live_bytes) == (0, before.live_bytes)
    assert free_bytes() - free >= 0.98 * before.reserved_bytes
    for _ in range(2):
        gpu_pool.wake()
    assert not gpu_pool.asleep
    assert all_intact(arrays)
    assert holds(filled(gpu_pool, 5 * MIB, 8), 8)


def test_it_waits_for_work_on_any_stream(gpu_pool, streams):
    array = filled(gpu_pool, 3 * MIB)
    queue_fill(array, 5, streams[0])
    gpu_pool.sleep()
    gpu_pool.wake()
    assert (peek(array, streams[1]) == 5).all()


def test_it_waits_for_a_peer_s_recorded_stream(gpu_pool, two_devices):
    source = filled(vmmem.NaiveAllocator("cuda:1"), 3 * MIB, 4)
    array = filled(gpu_pool, 3 * MIB).copyfrom(source, stream=vmmem.Stream(1))
    gpu_pool.sleep()
    gpu_pool.wake()
    assert holds(array, 4)


@pytest.mark.parametrize("keep", [True, False])
def test_a_graph_replays_after_waking(gpu_pool, streams, keep):
    stream, memory = streams[0], vmmem.GraphMemory(gpu_pool)
    result = gpu_pool.empty(3 * MIB, "uint8", stream=stream)
    with memory.use(stream), witness.capturing(stream) as graph:
        scratch = gpu_pool.empty(3 * MIB, "uint8", stream=stream)
        queue_fill(scratch, 7, stream)
        witness.queue_copy(result, scratch, stream)
        del scratch
    gpu_pool.sleep(keep)
    assert gpu_pool.used_memory == 0
    gpu_pool.wake()
    graph.launch(stream)
    assert (peek(result, stream) == 7).all()
    graph.destroy()
    memory.release()


def test_a_capture_refuses_sleep_and_stays_intact(gpu_pool, streams):
    array = filled(gpu_pool, MIB, 2)
    with witness.capturing(streams[0]) as graph:  # noqa: SIM117
        with pytest.raises(vmmem.DeviceError, match="during a stream capture"):
            gpu_pool.sleep()
    graph.destroy()
    assert holds(array, 2)


def test_what_is_freed_meanwhile_needs_no_memory_again(gpu_pool):
    arrays = fill_pool(gpu_pool)
    gpu_pool.sleep()
    del arrays[5], arrays[1]
    growable = arrays.pop(99).storage
    growable.resize(MIB)
    assert (gpu_pool.compact(), gpu_pool.release()) == (0, 0)
    gpu_pool.check()
    gpu_pool.limit = 12 * MIB
    gpu_pool.wake()
    assert all_intact(arrays)
    assert holds(growable.alloc_ndarray(0, MIB, "uint8"), 99)


def test_a_pool_may_die_in_its_sleep():
    pool, free = vmmem.PooledAllocator("cuda:0"), free_bytes()
    arrays = fill_pool(pool)
    pool.sleep()
    del pool, arrays
    assert free_bytes() >= free - PAGE


@pytest.mark.parametrize("cause", ["limit", pytest.param("device", marks=pytest.mark.sim)])
def test_a_wake_that_does_not_fit_changes_nothing(gpu_pool, cause):
    arrays = fill_pool(gpu_pool)
    gpu_pool.sleep()
    vmmem.MemoryManager().clear()
    if cause == "limit":
        gpu_pool.limit = 20 * MIB
    rival = vmmem.NaiveAllocator("cuda:0").storage(
        free_bytes() - 20 * MIB if cause == "device" else 0
    )
    free = free_bytes()
    with pytest.raises(vmmem.OutOfMemoryError, match="asleep"):
        gpu_pool.wake()
    assert (gpu_pool.asleep, gpu_pool.used_memory, free_bytes()) == (True, 0, free)
    gpu_pool.limit = None
    del rival
    gpu_pool.wake()
    assert all_intact(arrays)


@pytest.mark.sim
def test_the_callback_can_make_room_by_putting_another_pool_to_sleep(gpu_pool):
    arrays = fill_pool(gpu_pool)
    gpu_pool.sleep()
    vmmem.MemoryManager().clear()
    other = vmmem.PooledAllocator("cuda:0")
    cache = other.storage(free_bytes() - 20 * MIB)
    gpu_pool.on_out_of_memory = lambda nbytes: other.sleep(keep=False) or True
    gpu_pool.wake()
    assert cache.allocator.asleep
    assert all_intact(arrays)


@pytest.mark.sim
def test_waking_makes_bundles_again(gpu_pool):
    weights = gpu_pool.storage(256 * MIB)
    gpu_pool.sleep(keep=False)
    with simulator.counting_calls() as calls:
        gpu_pool.wake()
    assert calls["cuMemCreate"] < 256 * MIB / PAGE / 2
    assert not calls["cuMemcpyAsync"]
    del weights
    assert gpu_pool.release() == 256 * MIB


@pytest.mark.sim
@pytest.mark.parametrize(("name", "times"), [("", 1), ("cuMemUnmap", 2), ("cuMemUnmap", 99)])
def test_every_driver_call_of_a_sleep_and_a_wake_may_fail(gpu_pool, name, times):
    gpu_pool.release()
    free = free_bytes()
    arrays = {1: filled(gpu_pool, 100, 1), 2: filled(gpu_pool, PAGE + 1, 2)}
    for nth in range(1, 1000):
        with simulator.failing(name, nth, times) as happened:
            for step, asleep_before in ((gpu_pool.sleep, False), (gpu_pool.wake, True)):
                try:
                    step()
                except vmmem.DeviceError:
                    assert gpu_pool.asleep == asleep_before
                    break
        gpu_pool.check()
        gpu_pool.wake()
        assert all_intact(arrays)
        if not happened[0]:
            break
    assert (2 if name else 30) < nth < 999
    arrays.clear()
    gpu_pool.release()
    assert free_bytes() == free
