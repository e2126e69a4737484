"""GraphMemory, and what vmmem does during a stream capture."""

import contextlib
import copy
import gc
import pickle
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import witness
from support import KIB, MIB, TESTS
from witness import capturing, driver, ok, peek, queue_copy, queue_fill

import vmmem

SIZES = pytest.mark.parametrize("size", [KIB, 4 * MIB])


@pytest.fixture
def memory(gpu_pool):
    memory = vmmem.GraphMemory(gpu_pool)
    yield memory
    memory.release()


def new(pool, nbytes, stream=None):
    return pool.empty(nbytes, "uint8", stream=stream)


def capture_chain(pool, memory, stream, source, result):
    """A graph that copies `source` to `result` through three blocks, and those blocks' spans."""
    spans, latest = [], source
    with memory.use(stream), capturing(stream) as graph:
        for _ in range(3):
            following = new(pool, source.nbytes, stream)
            queue_copy(following, latest, stream)
            spans.append((following.data_ptr, following.data_ptr + following.nbytes))
            latest = following
        queue_copy(result, latest, stream)
        del latest, following
    return graph, spans


def assert_replays(graph, stream, source, result, value):
    queue_fill(source, value, stream)
    graph.launch(stream)
    assert (peek(result, stream) == value).all()


def lies_outside(array, spans):
    return all(
        array.data_ptr >= end or array.data_ptr + array.nbytes <= start for start, end in spans
    )


# Capturing and replaying


@SIZES
def test_blocks_are_reused_within_a_capture(gpu_pool, memory, streams, size):
    stream, addresses = streams[0], set()
    with memory.use(stream) as entered, capturing(stream):
        for _ in range(50):
            addresses.add(new(gpu_pool, size, stream).data_ptr)
    assert entered is memory
    assert len(addresses) == 1
    assert gpu_pool.used_memory == max(size, 2 * MIB)


@SIZES
@pytest.mark.parametrize("device_id", [0, pytest.param(2, marks=pytest.mark.sim, id="segments")])
def test_a_replay_survives_whatever_else_the_pool_does(size, device_id):
    pool = vmmem.PooledAllocator(vmmem.cuda(device_id), limit=64 * MIB)
    memory, stream, other = vmmem.GraphMemory(pool), *(vmmem.Stream(device_id) for _ in range(2))
    source, result = new(pool, size, stream), new(pool, size, stream)
    graph, spans = capture_chain(pool, memory, stream, source, result)
    assert_replays(graph, stream, source, result, 1)

    pool.release()
    pool.release(stream)
    pool.resize_cache(0)
    pool.compact()
    vmmem.MemoryManager().clear()
    others = []
    for user in stream, other, None:
        others += [new(pool, size, user) for _ in range(2)]
    with contextlib.suppress(vmmem.OutOfMemoryError):
        while True:
            others.append(new(pool, 2 * MIB, stream))
    witness.synchronize(device_id)
    for array in others:
        assert lies_outside(array, spans)
        queue_fill(array, 9, stream)
    assert_replays(graph, stream, source, result, 2)
    assert all((peek(array, stream) == 9).all() for array in others)

    pool.check()
    memory.release()
    del source, result, others, array
    pool.release()
    assert pool.stats()[:3] == (0, 0, 0)


def test_forks_and_joins(gpu_pool, memory, streams):
    main, side = streams
    result = new(gpu_pool, 2 * KIB, main)
    with memory.use(main), capturing(main) as graph:
        shared = new(gpu_pool, KIB, main)
        queue_fill(shared, 1, main)
        side.wait_for(main)
        shared.record_stream(side)
        own = new(gpu_pool, KIB, side)
        queue_copy(own, shared, side)
        queue_copy(result.view(KIB), own, side)
        in_use_on_the_side = {shared.data_ptr, own.data_ptr}
        del shared, own
        meanwhile = new(gpu_pool, KIB, main)
        assert meanwhile.data_ptr not in in_use_on_the_side
        queue_fill(meanwhile, 2, main)
        queue_copy(result.view(KIB, offset=KIB), meanwhile, main)
        del meanwhile
        main.wait_for(side)
    gpu_pool.release()
    for _ in range(2):
        queue_fill(result, 0, main)
        graph.launch(main)
        assert peek(result, main).tolist() == [1] * KIB + [2] * KIB


@pytest.mark.parametrize("side_first", [False, True])
def test_a_use_for_each_branch_keeps_them_apart(gpu_pool, memory, streams, side_first):
    main, side = streams
    first, second = (side, main) if side_first else (main, side)
    with memory.use(first), memory.use(second), capturing(main):
        side.wait_for(main)
        dropped_on_the_side = new(gpu_pool, KIB, side).data_ptr
        assert new(gpu_pool, KIB, main).data_ptr != dropped_on_the_side
        main.wait_for(side)


def test_another_thread_may_allocate_for_the_capture(gpu_pool, memory, streams):
    stream = streams[0]
    with ThreadPoolExecutor(1) as thread, memory.use(stream), capturing(stream) as graph:
        x = thread.submit(gpu_pool.empty, 8, "uint8", zero=True, stream=stream).result()
    queue_fill(x, 1, stream)
    graph.launch(stream)
    assert not peek(x, stream).any()


@pytest.mark.parametrize("spelling", ["handle", "bare", "per-thread"])
def test_every_spelling_of_the_stream(gpu_pool, memory, streams, spelling):
    bare = witness.new_bare_stream()
    stream = {"handle": streams[0].handle, "bare": bare, "per-thread": 2}[spelling]
    source, result = new(gpu_pool, KIB), new(gpu_pool, KIB)
    with witness.context():
        graph, spans = capture_chain(gpu_pool, memory, stream, source, result)
    ok(driver.cuStreamDestroy(bare))
    assert len(set(spans)) == 2
    gpu_pool.release()
    assert_replays(graph, streams[1], source, result, 3)


def test_graphs_share_one_memory_and_two_memories_share_nothing(gpu_pool, memory, streams):
    stream, apart = streams[0], vmmem.GraphMemory(gpu_pool)
    source, result = new(gpu_pool, 4 * MIB, stream), new(gpu_pool, 4 * MIB, stream)
    first, first_spans = capture_chain(gpu_pool, memory, stream, source, result)
    reserved = gpu_pool.used_memory
    second, second_spans = capture_chain(gpu_pool, memory, stream, source, result)
    assert (set(second_spans), gpu_pool.used_memory) == (set(first_spans), reserved)
    third, third_spans = capture_chain(gpu_pool, apart, stream, source, result)
    assert not set(third_spans) & set(first_spans)
    assert_replays(third, stream, source, result, 1)
    apart.release()
    gpu_pool.release()
    assert gpu_pool.used_memory == reserved
    for value, graph in enumerate([first, second, first], 2):
        assert_replays(graph, stream, source, result, value)


def test_two_captures_at_once_have_a_memory_each(gpu_pool, memory, streams):
    (first, second), other = streams, vmmem.GraphMemory(gpu_pool)
    with (
        memory.use(first),
        other.use(second),
        capturing(first, witness.RELAXED_CAPTURE),
        capturing(second, witness.RELAXED_CAPTURE),
    ):
        new(gpu_pool, 4 * MIB, first)
        new(gpu_pool, 6 * MIB, second)
    other.release()
    gpu_pool.release()
    assert gpu_pool.used_memory == 4 * MIB


def test_only_what_captures_is_served_from_the_memory(gpu_pool, memory, streams):
    stream, other = streams
    with memory.use(stream):
        new(gpu_pool, 4 * MIB, stream)
        with capturing(stream):
            new(gpu_pool, 4 * MIB, other)
            new(gpu_pool, 4 * MIB)
        new(gpu_pool, 4 * MIB, stream)
    gpu_pool.release()
    assert gpu_pool.used_memory == 0


def test_the_memory_counts_against_the_limit(gpu_pool, memory, streams):
    stream, gpu_pool.limit = streams[0], 16 * MIB
    new(gpu_pool, 16 * MIB, streams[1])
    streams[1].synchronize()
    with memory.use(stream), capturing(stream) as graph:
        queue_fill(new(gpu_pool, 12 * MIB, stream), 1, stream)
        with pytest.raises(vmmem.OutOfMemoryError):
            new(gpu_pool, 18 * MIB, stream)
    with pytest.raises(vmmem.OutOfMemoryError):
        new(gpu_pool, 6 * MIB, stream)
    with pytest.raises(ValueError, match="limit"):
        gpu_pool.limit = 8 * MIB
    graph.launch(stream)
    memory.release()
    assert new(gpu_pool, 16 * MIB, streams[1]).nbytes == gpu_pool.stats().peak_reserved_bytes


@SIZES
@pytest.mark.parametrize("relation", ["allocated on it", "recorded", "of the legacy stream"])
def test_an_earlier_block_that_is_dropped_in_a_capture_is_kept(
    gpu_pool, memory, streams, relation, size
):
    stream, other = streams
    source = new(gpu_pool, size, {"allocated on it": stream, "recorded": other}.get(relation))
    result, span = new(gpu_pool, size, stream), (source.data_ptr, source.data_ptr + size)
    queue_fill(source, 5, stream)
    stream.synchronize()
    with memory.use(stream), capturing(stream) as graph:
        result.copyfrom(source, stream=stream)
        del source
    gpu_pool.release()
    others = [gpu_pool.empty(size, "uint8", zero=True, stream=user) for user in (*streams, None)]
    assert all(lies_outside(array, [span]) for array in others)
    graph.launch(stream)
    assert (peek(result, stream) == 5).all()
    memory.release()
    del others, result
    gpu_pool.release()
    assert gpu_pool.stats()[:3] == (0, 0, 0)


def test_a_block_of_the_capture_that_is_dropped_later_is_kept(gpu_pool, memory, streams):
    stream = streams[0]
    with memory.use(stream), capturing(stream) as graph:
        x = gpu_pool.empty(4 * MIB, "uint8", zero=True, stream=stream)
    del x
    gpu_pool.release()
    other = new(gpu_pool, 4 * MIB, stream)
    queue_fill(other, 1, stream)
    graph.launch(stream)
    assert (peek(other, stream) == 1).all()


def test_zeros_and_copies_are_replayed(gpu_pool, memory, streams):
    stream = streams[0]
    source, result = (vmmem.zeros(size, "uint8", "pinned") for size in (4, 8))
    with vmmem.use_allocator(gpu_pool), memory.use(stream), capturing(stream) as graph:
        padded = vmmem.zeros(8, "uint8", "cuda", stream=stream)
        padded.view(4).copyfrom(source.copyto("cuda", stream=stream), stream=stream)
        padded.view(4, offset=2).copyfrom(padded.view(4), stream=stream)  # these overlap
        padded.copyto(result, stream=stream)
    gpu_pool.release()
    for first in 1, 5:
        source.copyfrom(range(first, first + 4))
        queue_fill(padded, 9, stream)
        graph.launch(stream)
        assert result.numpy().tolist() == [first, first + 1, *range(first, first + 4), 0, 0]


def test_a_pinned_block_that_is_dropped_in_a_capture_is_kept(gpu_pool, memory, streams):
    stream, pinned = streams[0], vmmem.PooledAllocator("pinned")
    with memory.use(stream), capturing(stream) as graph:
        source = pinned.empty(MIB, "uint8")
        np.asarray(source)[:] = 7
        result = new(gpu_pool, MIB, stream).copyfrom(source, stream=stream)
        del source
    pinned.release()
    other = pinned.empty(MIB, "uint8", zero=True)
    graph.launch(stream)
    assert (peek(result, stream) == 7).all()
    del other
    memory.release()
    pinned.release(stream)
    assert pinned.stats()[:3] == (0, 0, 0)


# Releasing


@SIZES
def test_release_waits_for_the_last_launch_and_leaves_live_blocks(gpu_pool, memory, streams, size):
    stream, other = streams
    with memory.use(stream), capturing(stream) as graph:
        kept, dropped = new(gpu_pool, size, stream), new(gpu_pool, size, stream)
        queue_fill(dropped, 3, stream)
        queue_copy(kept, dropped, stream)
        del dropped
    reserved = gpu_pool.used_memory
    graph.launch(other)
    memory.release()
    memory.release()
    later = gpu_pool.empty(size, "uint8", zero=True, stream=stream)
    stream.synchronize()
    witness.synchronize()
    assert gpu_pool.used_memory == reserved
    assert ((kept.numpy() == 3).all(), later.numpy().any()) == (True, False)
    del kept, later
    gpu_pool.release()
    assert gpu_pool.stats()[:3] == (0, 0, 0)


def test_a_release_leaves_another_memory_s_capture_intact(gpu_pool, memory, streams):
    stream, finished = streams[0], vmmem.GraphMemory(gpu_pool)
    with finished.use(stream), capturing(stream):
        new(gpu_pool, 4 * MIB, stream)
    with memory.use(stream), capturing(stream):
        finished.release()
    gpu_pool.release()
    assert gpu_pool.used_memory == 0


def test_a_memory_that_is_dropped_keeps_its_graphs_working(streams):
    stream, pool = streams[0], vmmem.PooledAllocator("cuda:0")
    memory = vmmem.GraphMemory(pool)
    source, result = (vmmem.empty(KIB, "uint8", "cuda", stream=stream) for _ in range(2))
    graph, _ = capture_chain(pool, memory, stream, source, result)
    with pytest.warns(ResourceWarning, match="GraphMemory on cuda:0.*without release"):
        del memory, pool
    vmmem.MemoryManager().clear()
    assert_replays(graph, stream, source, result, 1)


def test_a_memory_that_was_released_or_refused_gives_no_warning(gpu_pool, pool):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        memory = vmmem.GraphMemory(gpu_pool)
        memory.release()
        assert repr(memory) == "<GraphMemory on cuda:0, released>"
        del memory
        with pytest.raises(ValueError, match="pool"):
            vmmem.GraphMemory(pool)
        gc.collect()


@pytest.mark.parametrize("spelling", ["object", "handle"])
def test_a_use_keeps_its_stream_alive(memory, spelling):
    stream = vmmem.Stream()
    alive = weakref.ref(stream)
    with memory.use(stream if spelling == "object" else stream.handle):
        del stream
        assert alive() is not None
    assert alive() is None


def test_a_use_always_ends(gpu_pool, memory, streams):
    def assert_not_in_use():
        with capturing(streams[0]), pytest.raises(vmmem.DeviceError, match="capture"):
            new(gpu_pool, 1, streams[0])

    use = memory.use(streams[0])
    with contextlib.suppress(KeyError), use, use:
        raise KeyError
    assert_not_in_use()
    use.__enter__()
    del use
    assert_not_in_use()


def test_ctrl_c_leaves_no_begin_without_its_end(gpu_pool, streams, monkeypatch):
    monkeypatch.syspath_prepend(TESTS / "allocators")
    from test_interrupts import interrupt_everywhere

    memories = [vmmem.GraphMemory(gpu_pool)]

    def use_and_release():
        with memories[0].use(streams[0]):
            sys.getrecursionlimit()
        memories[0].release()

    for _ in interrupt_everywhere(use_and_release):
        memories[0].release()
        memories[0] = vmmem.GraphMemory(gpu_pool)
    memories[0].release()
    with capturing(streams[0]), pytest.raises(vmmem.DeviceError, match="capture"):
        new(gpu_pool, 1, streams[0])


# Refusals


def test_any_other_capture_is_still_refused(gpu_pool, memory, streams):
    stream, unrelated = streams

    def assert_refused(pool, on):
        with pytest.raises(vmmem.DeviceError, match="capture"):
            new(pool, 1, on)

    with capturing(stream):
        assert_refused(gpu_pool, stream)
    with memory.use(stream), capturing(stream, witness.RELAXED_CAPTURE):
        assert_refused(vmmem.PooledAllocator("cuda:0"), stream)
        with capturing(unrelated, witness.RELAXED_CAPTURE):
            assert_refused(gpu_pool, unrelated)
    with capturing(stream):
        assert_refused(gpu_pool, stream)


def test_bad_arguments(gpu_pool, memory, streams, two_devices):
    for allocator in vmmem.NaiveAllocator("cuda"), *map(vmmem.PooledAllocator, ["cpu", "pinned"]):
        with pytest.raises(vmmem.InvalidValueError, match="must be a pool of a CUDA device"):
            vmmem.GraphMemory(allocator)
    with pytest.raises(vmmem.InvalidTypeError, match="PooledAllocator, got 'cuda'"):
        vmmem.GraphMemory("cuda")
    for legacy in None, 0, 1:
        with pytest.raises(vmmem.InvalidValueError, match="legacy default stream"):
            memory.use(legacy)
    foreign = vmmem.Stream(1)
    for stream in foreign, foreign.handle:
        with pytest.raises(vmmem.InvalidValueError, match="of device cuda:1, not cuda:0"):
            memory.use(stream)
    with pytest.raises(vmmem.InvalidTypeError, match="stream must be"):
        memory.use("stream")
    for duplicate in copy.copy, copy.deepcopy, pickle.dumps:
        with pytest.raises(vmmem.InvalidTypeError, match="cannot be copied or pickled"):
            duplicate(memory)


def test_use_and_release_in_the_wrong_order(memory, streams):
    made_earlier = memory.use(streams[0])
    with memory.use(streams[0]), pytest.raises(vmmem.InvalidValueError, match="is open"):
        memory.release()
    memory.release()
    with pytest.raises(vmmem.InvalidValueError, match="was released"):
        memory.use(streams[0])
    with pytest.raises(vmmem.InvalidValueError, match="was released"), made_earlier:
        pass


IMPLICIT_WAITS = {
    "a queued copy": lambda x, other: vmmem.empty(8, "uint8", "pinned").copyfrom(x, stream=other),
    "a blocking copy": lambda x, other: x.numpy(),
    "an export": lambda x, other: x.__dlpack__(stream=other.handle),
    "an export to the legacy stream": lambda x, other: x.__dlpack__(),
    "an import": lambda x, other: vmmem.from_dlpack(x, stream=other),
}


def is_capturing(stream):
    with witness.context():
        return bool(ok(driver.cuStreamIsCapturing(stream.handle)))


@pytest.mark.parametrize("action", IMPLICIT_WAITS)
def test_an_implicit_wait_draws_no_stream_into_a_capture(gpu_pool, streams, action):
    captured, other = streams
    x = new(gpu_pool, 8, captured)
    with capturing(captured):
        with pytest.raises(vmmem.DeviceError, match="capture"):
            IMPLICIT_WAITS[action](x, other)
        assert not is_capturing(other)


def test_the_legacy_stream_is_no_part_of_the_capture_that_blocks_it(gpu_pool):
    blocking = witness.new_bare_stream(0)
    x = new(gpu_pool, 8, blocking)
    with witness.context(), capturing(blocking), pytest.raises(vmmem.DeviceError, match="capture"):
        x.__dlpack__()
    del x
    ok(driver.cuStreamDestroy(blocking))


def test_the_array_interface_draws_no_stream_into_a_capture(gpu_pool, streams):
    captured, other = streams
    x = new(gpu_pool, 8, other)
    x.record_stream(captured)
    with capturing(captured):
        with pytest.raises(vmmem.DeviceError, match="capture"):
            _ = x.__cuda_array_interface__
        assert not is_capturing(other)


def test_an_implicit_wait_within_a_capture_is_an_edge(gpu_pool, memory, streams):
    (main, side), result = streams, vmmem.zeros(8, "uint8", "pinned")
    with memory.use(main), capturing(main) as graph:
        side.wait_for(main)
        x = new(gpu_pool, 8, main)
        queue_fill(x, 4, main)
        x.copyto(result, stream=side)
        main.wait_for(side)
    graph.launch(main)
    assert peek(x, main).tolist() == np.asarray(result).tolist() == [4] * 8


def test_a_copy_of_pageable_memory_is_refused_before_it_is_captured(gpu_pool, streams):
    stream = streams[0]
    x = new(gpu_pool, 8, stream)
    with capturing(stream) as graph:
        for attempt in (
            lambda: x.copyfrom(np.zeros(8, np.uint8), stream=stream),
            lambda: x.copyto("cpu", stream=stream),
        ):
            with pytest.raises(vmmem.DeviceError, match="use pinned memory"):
                attempt()
    assert graph.node_count() == 0
