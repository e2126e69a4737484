"""How streams share a pool's memory, and what that costs in driver calls."""

import pytest
import simulator
import witness
from busy_blocks import assert_keeps_its_contents, drop_busy
from support import KIB, MIB
from witness import driver, ok, queue_fill

import vmmem

pytestmark = pytest.mark.sim
NOT_READY = (driver.CUresult.CUDA_ERROR_NOT_READY,)


def busy_stream(scratch):
    stream = vmmem.Stream()
    queue_fill(scratch, 1, stream)
    return stream


@pytest.fixture
def scratch():
    yield vmmem.NaiveAllocator("cuda").empty(1, "uint8")
    witness.synchronize()


@pytest.mark.parametrize("size", [0, KIB, 8 * MIB])
def test_a_warm_pair_on_the_legacy_stream_calls_nothing(gpu_pool, size):
    gpu_pool.empty(size, "uint8")
    with simulator.counting_calls() as calls:
        gpu_pool.empty(size, "uint8")
        gpu_pool.stats()
    assert not calls


def test_a_bare_handle_keeps_one_event_however_many_blocks_it_frees(gpu_pool):
    stream = witness.new_bare_stream()
    with simulator.counting_calls() as calls:
        for _ in range(500):
            drop_busy(gpu_pool, KIB, stream)
    assert calls["cuEventCreate"] <= 2
    ok(driver.cuStreamDestroy(stream))


@pytest.mark.parametrize("allocates", [False, True])
def test_the_legacy_stream_s_frees_order_no_other_streams(gpu_pool, scratch, allocates):
    first, second = (witness.new_bare_stream(0) for _ in range(2))
    x = gpu_pool.empty(MIB)
    queue_fill(scratch, 1, first)
    del x
    if allocates:
        gpu_pool.empty(MIB, stream=second)
    queue_fill(scratch, 2, second)
    ok(driver.cuStreamSynchronize(second))
    assert driver.cuStreamQuery(first) == NOT_READY
    for stream in (first, second):
        ok(driver.cuStreamDestroy(stream))


@pytest.mark.parametrize("small", [256, 100 * KIB, MIB, 3 * MIB])
@pytest.mark.parametrize("dropped", [False, True])
def test_a_busy_stream_takes_only_what_it_uses(gpu_pool, scratch, small, dropped):
    first, second = vmmem.Stream(), busy_stream(scratch)
    gpu_pool.empty(512 * MIB, "uint8", stream=first)
    held = [gpu_pool.empty(small, "uint8", stream=second)]
    if dropped:
        held.clear()
    gpu_pool.empty(512 * MIB, "uint8", stream=first)
    assert gpu_pool.used_memory <= 514 * MIB + small


def test_a_busy_stream_s_memory_is_shared_once_the_work_on_it_has_ended(gpu_pool, scratch, streams):
    address = drop_busy(gpu_pool, 8 * MIB, streams[0])
    kept = gpu_pool.empty(8 * MIB, "uint8", stream=streams[1])
    streams[0].synchronize()
    queue_fill(scratch, 1, streams[0])
    assert kept.data_ptr != address == gpu_pool.empty(8 * MIB, "uint8", stream=streams[1]).data_ptr


@pytest.mark.parametrize("sizes", [[KIB], [MIB], [KIB, MIB], [2 * MIB]])
def test_many_busy_streams_hold_at_most_a_page_each(gpu_pool, sizes):
    streams = [vmmem.Stream() for _ in range(256)]
    for stream in streams:
        for size in sizes:
            drop_busy(gpu_pool, size, stream)
    assert gpu_pool.used_memory <= 256 * 2 * MIB


def test_an_allocation_asks_few_of_many_busy_streams(gpu_pool):
    streams = [vmmem.Stream() for _ in range(1000)]
    for stream in streams:
        drop_busy(gpu_pool, KIB, stream)
    rich = streams[500]
    address = drop_busy(gpu_pool, 64 * MIB, rich)
    rich.synchronize()
    with simulator.counting_calls() as calls:
        assert gpu_pool.empty(64 * MIB, "uint8", stream=streams[0]).data_ptr == address
    assert calls.total() < 80


def test_finished_streams_are_destroyed_while_idle_memory_suffices(gpu_pool):
    small = [gpu_pool.empty(512 * KIB, "uint8") for _ in range(100)]
    del small
    before = simulator.live()["streams"]
    for _ in range(300):
        gpu_pool.empty(KIB, stream=vmmem.Stream())
    assert simulator.live()["streams"] <= before + 1


@pytest.mark.parametrize("own_side", ["left", "right"])
def test_a_block_spans_the_stream_s_hole_and_a_shared_one(gpu_pool, streams, own_side):
    left, right, fence = (gpu_pool.empty(8 * MIB, "uint8", stream=streams[0]) for _ in range(3))
    start, own = left.data_ptr, [left if own_side == "left" else right]
    del left, right
    gpu_pool.empty(1, stream=streams[1])  # which settles the first stream's arena
    queue_fill(own.pop(), 1, streams[0])
    both = gpu_pool.empty(15 * MIB, "uint8", stream=streams[0])
    assert start <= both.data_ptr < fence.data_ptr
    assert gpu_pool.used_memory == 26 * MIB
    assert_keeps_its_contents(both, streams[0])


def test_a_block_is_packed_against_the_one_before_a_shared_hole(gpu_pool, streams):
    _first, shared, own, _fence = (
        gpu_pool.empty(size * MIB, "uint8", stream=streams[0]) for size in (3, 4, 8, 1)
    )
    start = shared.data_ptr
    del shared
    gpu_pool.release(streams[0])
    del own
    assert gpu_pool.empty(6 * MIB, "uint8", stream=streams[0]).data_ptr == start


def test_a_closer_fit_in_the_shared_arena_spares_the_stream_s_large_hole(gpu_pool, streams):
    shared, _fence, own, _last = (
        gpu_pool.empty(size * MIB, "uint8", stream=streams[0]) for size in (1, 1, 8, 1)
    )
    start = shared.data_ptr
    del shared
    gpu_pool.release(streams[0])
    del own
    assert gpu_pool.empty(MIB, "uint8", stream=streams[0]).data_ptr == start


@pytest.mark.parametrize("step", [20 * KIB, MIB])
def test_busy_streams_that_grow_in_turn_need_what_they_would_alone(scratch, step):
    def reserved(count):
        pool = vmmem.PooledAllocator("cuda")
        caches = {busy_stream(scratch): None for _ in range(count)}
        for length in range(1, 50):
            for stream in caches:
                caches[stream] = pool.empty(length * step, "uint8", stream=stream)
        pool.check()
        return pool.used_memory

    assert reserved(3) <= 3 * (reserved(1) + 2 * MIB)


def test_a_stream_finds_the_idle_pages_of_another_s_range(gpu_pool, scratch):
    first, second = busy_stream(scratch), busy_stream(scratch)
    large, kept = (
        gpu_pool.empty(n * MIB, "uint8", stream=s) for n, s in [(64, first), (4, second)]
    )
    del large
    witness.synchronize()
    gpu_pool.empty(64 * MIB, "uint8", stream=vmmem.Stream())
    assert gpu_pool.used_memory == 64 * MIB + kept.nbytes
