"""Dropping things in a host function, where no CUDA call is allowed. On the simulated driver any
such call is a violation, which fails the test."""

import sysconfig
import threading

import pytest
import simulator
import witness
from busy_blocks import assert_keeps_its_contents
from support import MIB, run_python
from witness import driver, launch_host_function, ok, queue_fill

import vmmem


def drop_in_host_function(held, stream):
    launch_host_function(stream, held.clear)
    with witness.context(witness.device_of(stream)):
        ok(driver.cuStreamSynchronize(witness.handle_of(stream)))
    assert not held


@pytest.mark.parametrize("kind", ["legacy", "object", "recorded"])
def test_a_block_is_reclaimed_but_not_too_soon(gpu_allocator, kind):
    worker, dropper, later = (vmmem.Stream(gpu_allocator.device) for _ in range(3))
    held = [gpu_allocator.empty(4 * MIB, "uint8", stream=worker if kind == "object" else None)]
    if kind == "recorded":
        held[0].record_stream(worker)
    queue_fill(held[0], 1, None if kind == "legacy" else worker)
    drop_in_host_function(held, dropper)
    assert gpu_allocator.stats().live_blocks == 0
    assert_keeps_its_contents(gpu_allocator.empty(4 * MIB, "uint8", stream=later), later)
    gpu_allocator.release()
    assert gpu_allocator.stats()[:3] == (0, 0, 0)


@pytest.mark.parametrize("device", ["cuda", "pinned"])
@pytest.mark.parametrize("reclaim", ["release", "out of memory"])
def test_a_bare_handle_is_not_used_after_such_a_free(streams, device, reclaim):
    pool, bare = vmmem.PooledAllocator(device, limit=4 * MIB), witness.new_bare_stream()
    held = [pool.empty(4 * MIB, "uint8", stream=bare)]
    queue_fill(held[0], 1, bare)
    drop_in_host_function(held, streams[0])
    ok(driver.cuStreamDestroy(bare))
    if reclaim == "release":
        assert pool.release() == 4 * MIB
    assert_keeps_its_contents(pool.empty(4 * MIB, "uint8", stream=streams[1]), streams[1])


@pytest.mark.sim
@pytest.mark.skipif(
    bool(sysconfig.get_config_var("Py_GIL_DISABLED")),
    reason="the thread that made an object frees it",
)
def test_reclaiming_it_does_not_break_a_capture(gpu_pool, streams):
    bare = witness.new_bare_stream()
    held = [gpu_pool.empty(4 * MIB, "uint8", stream=bare)]
    drop_in_host_function(held, bare)
    ok(driver.cuStreamDestroy(bare))
    with witness.capturing(streams[0]):
        assert gpu_pool.release() == 0
    assert gpu_pool.release() == 4 * MIB


@pytest.mark.sim
def test_the_last_references_to_a_pool_and_its_stream(streams):
    vmmem.MemoryManager().clear()
    before = simulator.live()
    held = [vmmem.PooledAllocator("cuda").empty(MIB, stream=vmmem.Stream()), vmmem.Stream()]
    drop_in_host_function(held, streams[0])
    vmmem.MemoryManager().clear()
    assert simulator.live() == before


def test_an_ordinary_thread_frees_at_once():
    allocator = vmmem.NaiveAllocator("cuda")
    before, held = vmmem.cuda_memory_info().free, [allocator.empty(256 * MIB, "uint8")]
    witness.synchronize()
    thread = threading.Thread(target=held.clear)
    thread.start()
    thread.join()
    assert simulator.ON_GPU or vmmem.cuda_memory_info().free == before


def test_the_pool_s_lock_is_not_needed_while_the_driver_waits_under_it():
    code = """
        import faulthandler, witness
        faulthandler.dump_traceback_later(20, exit=True)
        pool, stream = vmmem.PooledAllocator("cuda"), vmmem.Stream()
        held = [pool.empty(MIB)]
        witness.launch_host_function(stream, held.clear)
        grown = pool.empty(8 * MIB)
        stream.synchronize()
        assert not held and pool.stats().live_blocks == 1
    """
    run_python(code, {"CUDA_SIM_SYNCHRONIZE": "1"})
