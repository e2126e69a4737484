"""Stream-ordered reuse. Tests that name a GitHub thread restate a fault reported there."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import simulator
import witness
from busy_blocks import assert_keeps_its_contents, drop_busy
from support import KIB, MIB
from witness import driver, ok, queue_fill

import vmmem

SIZES = pytest.mark.parametrize("size", [KIB, 8 * MIB])


def test_every_spelling_of_a_stream(gpu_pool):
    class Wrapper:
        def __cuda_stream__(self):
            return 0, ours.handle

    ours, other = vmmem.Stream("cuda:0"), vmmem.Stream(0)
    spellings = [ours, Wrapper(), driver.CUstream(ours.handle), ours.handle]
    for given in spellings:
        x = gpu_pool.empty(4, stream=given).view(2)
        assert all(x.in_same_stream(spelling) for spelling in spellings)
        assert not x.in_same_stream(other)
        assert not x.storage.in_same_stream(None)
    assert x.stream is ours
    default = gpu_pool.empty(4)
    assert default.stream is None
    assert all(default.in_same_stream(legacy) for legacy in (None, 0, 1))


def test_a_stream_of_another_device_is_refused(gpu_pool, two_devices):
    foreign, x = vmmem.Stream(1), gpu_pool.empty(4)
    before = gpu_pool.stats()
    for stream in (foreign, foreign.handle):
        for call in (
            x.record_stream,
            gpu_pool.release,
            lambda s: gpu_pool.alloc(1, stream=s),
            lambda s: x.copyfrom(x, stream=s),
        ):
            with pytest.raises(ValueError, match="of device cuda:1, not cuda:0"):
                call(stream)
    assert gpu_pool.stats() == before


@pytest.mark.sim
@SIZES
def test_a_stream_reuses_its_own_frees_at_once(gpu_pool, streams, size):
    address = [drop_busy(gpu_pool, size, streams[0]) for _ in range(2)][1]
    drop_busy(gpu_pool, size, streams[1])
    with simulator.counting_calls() as calls:
        x = gpu_pool.empty(size, "uint8", stream=streams[0])
        assert x.data_ptr == address
        del x
    assert calls == {"cuStreamIsCapturing": 2}


@SIZES
@pytest.mark.parametrize("recorded", [False, True])
def test_another_stream_never_gets_a_busy_block(gpu_allocator, size, recorded):
    """dmlc/dgl 4470"""
    first, second = (vmmem.Stream(gpu_allocator.device) for _ in range(2))
    drop_busy(gpu_allocator, size, *((second, first) if recorded else (first,)))
    assert_keeps_its_contents(gpu_allocator.empty(size, "uint8", stream=second), second)


@SIZES
def test_a_recycled_handle_is_another_stream(gpu_pool, size):
    """rapidsai/rmm 649"""
    old = witness.new_bare_stream()
    drop_busy(gpu_pool, size, int(old))
    ok(driver.cuStreamDestroy(old))
    new = witness.new_bare_stream()
    assert simulator.ON_GPU or int(new) == int(old)
    assert_keeps_its_contents(gpu_pool.empty(size, "uint8", stream=new), new)
    ok(driver.cuStreamDestroy(new))


@pytest.mark.parametrize("holder", ["array", "export", "buffer", "detached"])
def test_a_stream_lives_as_long_as_a_block_needs_it(gpu_pool, no_gc, holder):
    """pytorch/pytorch 66941"""
    own, user = vmmem.Stream(), vmmem.Stream()
    alive = weakref.WeakSet([own, user])
    held = vmmem.Storage(gpu_pool.alloc(64, stream=own))
    held.alloc_ndarray(8, 2, "int8").record_stream(user)
    held.record_stream(user.handle)
    if holder in ("buffer", "detached"):
        held = held.detach()
        held = vmmem.Storage(held) if holder == "detached" else held
    elif holder == "export":
        held = held.alloc_ndarray(0, 4, "int8").__dlpack__(stream=-1)
    del own, user
    gc.collect()
    assert len(alive) == 2
    if holder == "buffer":
        gpu_pool.free(held)
    del held
    assert (len(alive), gpu_pool.stats().live_blocks) == (0, 0)


@pytest.mark.sim
def test_erase_stream(gpu_pool, streams):
    busy = gpu_pool.empty(4, stream=streams[1])
    queue_fill(busy, 1, streams[1])
    x = gpu_pool.empty(MIB, stream=streams[0])
    x.record_stream(streams[1])
    for stream in streams:
        x.erase_stream(stream)
    assert x.in_same_stream(streams[0])
    del x
    assert gpu_pool.stats().pending_bytes == 0


@pytest.mark.sim
def test_pending_bytes_are_reported_and_awaited(gpu_allocator):
    """dev-discuss.pytorch.org topic 1486"""
    gpu_allocator.limit, slow, pending = 64 * MIB, vmmem.Stream(gpu_allocator.device), set()
    for _ in range(100):
        address = drop_busy(gpu_allocator, 8 * MIB, None, slow)
        stats = gpu_allocator.stats()
        assert (stats.live_bytes, gpu_allocator.owns(address)) == (0, False)
        pending.add(stats.pending_bytes)
    assert (max(pending), stats.peak_live_bytes) == (64 * MIB, 8 * MIB)
    slow.synchronize()
    assert gpu_allocator.stats().pending_bytes == 0


def test_two_users_take_turns_at_most_of_the_limit(gpu_pool, streams):
    """dmlc/dgl 3957"""
    gpu_pool.limit = 100 * MIB
    for stream in streams * 3:
        drop_busy(gpu_pool, 70 * MIB, stream)
    assert gpu_pool.stats().peak_reserved_bytes <= 100 * MIB


def test_finished_streams_strand_nothing(gpu_pool):
    for _ in range(200):
        stream = vmmem.Stream()
        for size in (8 * MIB, KIB):
            drop_busy(gpu_pool, size, stream)
        stream.synchronize()
    assert gpu_pool.used_memory == 10 * MIB


@pytest.mark.sim
def test_release_waits_for_the_stream_that_it_names(gpu_pool, streams):
    for stream, size in zip(streams, (4 * MIB, 6 * MIB), strict=True):
        drop_busy(gpu_pool, size, stream)
    assert gpu_pool.release(streams[0]) == 4 * MIB
    assert driver.cuStreamQuery(streams[1].handle) == (driver.CUresult.CUDA_ERROR_NOT_READY,)
    assert gpu_pool.release() == 6 * MIB


@pytest.mark.sim
def test_a_cache_limit_never_unmaps_busy_pages(streams):
    pool = vmmem.PooledAllocator("cuda", cache_limit=0)
    drop_busy(pool, 8 * MIB, streams[0])
    assert pool.used_memory == 8 * MIB
    streams[0].synchronize()
    pool.empty(1, stream=streams[1])
    assert pool.used_memory == 0


def test_the_per_thread_stream_of_another_thread(gpu_pool):
    def make():
        x = gpu_pool.empty(MIB, "uint8", stream=2)
        queue_fill(x, 1, 2)
        return x

    with ThreadPoolExecutor(1) as thread:
        x = thread.submit(make).result()
        assert not x.in_same_stream(2)
        assert (x.numpy() == 1).all()
        x = thread.submit(make).result()
        del x
        assert_keeps_its_contents(gpu_pool.empty(MIB, "uint8", stream=2), 2)


def test_capture_is_refused_and_survives(gpu_allocator):
    """pytorch/pytorch 159594"""
    captured, other = (vmmem.Stream(gpu_allocator.device) for _ in range(2))
    gpu_allocator.limit = 16 * MIB
    used = gpu_allocator.empty(4 * MIB, "uint8", stream=captured)
    address = used.data_ptr
    drop_busy(gpu_allocator, 4 * MIB, captured, other)
    with witness.capturing(captured):
        queue_fill(used, 1, captured)
        for call in (
            lambda s: gpu_allocator.alloc(1, stream=s),
            gpu_allocator.release,
            vmmem.Stream.synchronize,
        ):
            with pytest.raises(vmmem.DeviceError, match="capture"):
                call(captured)
        with pytest.raises(vmmem.DeviceError, match="capture"):
            used.numpy()
        del used
        assert gpu_allocator.empty(4 * MIB, "uint8", stream=other).data_ptr != address
        with pytest.raises(vmmem.OutOfMemoryError, match="pending"):
            gpu_allocator.alloc(14 * MIB, stream=other)

    gpu_allocator.release()
    assert gpu_allocator.stats().pending_bytes == 4 * MIB
    assert gpu_allocator.release(captured) == 4 * MIB


@pytest.mark.parametrize("spelling", ["object", "handle", "per-thread"])
def test_a_copy_can_be_captured(gpu_pool, spelling):
    owner = vmmem.Stream()
    stream = {"object": owner, "handle": owner.handle, "per-thread": 2}[spelling]
    pinned = vmmem.PooledAllocator("pinned")
    source, own, other = pinned.empty(4), gpu_pool.empty(4, stream=stream), gpu_pool.empty(4)
    with witness.context(), witness.capturing(stream):
        assert own.in_same_stream(stream)
        for target in (own, other):
            target.copyfrom(source, stream=stream)
        del source, own, other, target
    for allocator, nbytes in ((gpu_pool, 32), (pinned, 16)):
        allocator.release()
        assert allocator.stats().pending_bytes == nbytes
        with witness.context():
            allocator.release(stream)
        assert allocator.used_memory == 0


def test_the_legacy_stream_during_a_blocking_capture(gpu_pool):
    blocking, x, kept = witness.new_bare_stream(0), gpu_pool.empty(MIB), gpu_pool.empty(1)
    with witness.capturing(blocking):
        with pytest.raises(vmmem.DeviceError, match="capture"):
            kept.numpy()
        address = x.data_ptr
        del x
        assert gpu_pool.empty(MIB).data_ptr == address
        assert gpu_pool.release() == 0
    assert gpu_pool.release() == 4 * MIB
    ok(driver.cuStreamDestroy(blocking))


def test_pinned_memory_is_not_rounded_to_a_power_of_two():
    """pytorch/pytorch 150517"""
    pool = vmmem.PooledAllocator("pinned")
    address = pool.empty(65 * MIB, "uint8").data_ptr
    assert pool.used_memory <= 1.04 * 65 * MIB
    assert pool.empty(65 * MIB, "uint8").data_ptr == address


def test_pinned_blocks_wait_for_their_copies(streams):
    """pytorch/pytorch 134332"""
    pool = vmmem.PooledAllocator("pinned")
    sources = [vmmem.array(np.full(MIB, n, np.float32), allocator=pool) for n in range(10)]
    first = sources[3].copyto("cuda", stream=streams[0])
    del sources
    source = vmmem.array(np.full(MIB, 7, np.float32), allocator=pool)
    second = source.copyto("cuda", stream=streams[0])
    del source
    overwriting = [vmmem.array(np.zeros(MIB, np.float32), allocator=pool) for _ in range(12)]
    del overwriting
    pool.release()
    assert pool.used_memory == 0
    assert (first.numpy() == 3).all()
    assert (second.numpy() == 7).all()


def test_a_python_backend_on_cuda_gets_cuda_s_events(streams):
    class Plain:
        def alloc(self, device, nbytes, alignment, stream):
            with witness.context(device.id):
                return int(ok(driver.cuMemAlloc(nbytes)))

        def free(self, device, ptr, nbytes, stream):
            with witness.context(device.id):
                ok(driver.cuMemFree(ptr))

    pool = vmmem.PooledAllocator("cuda:0", backend=Plain())
    assert drop_busy(pool, MIB, streams[0]) == drop_busy(pool, MIB, streams[0])
    assert_keeps_its_contents(pool.empty(MIB, "uint8", stream=streams[1]), streams[1])
    assert not pool.empty(MIB, zero=True).numpy().any()
