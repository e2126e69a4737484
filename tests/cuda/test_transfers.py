"""Copies, fills and exchange."""

import itertools
import pickle
import weakref

import numpy as np
import pytest
import simulator
import witness
from cuda import core
from dlpack_structs import contents
from support import MIB
from witness import driver, ok, peek, queue_fill

import vmmem
from vmmem.integrations.cuda_core import MemoryResource

VALUES = np.arange(24, dtype=np.float32).reshape(4, 6)
DEVICES = ["cpu", "pinned", "cuda:0", "cuda:1"]


@pytest.fixture(params=[False, True], ids=["staged", "late"])
def _pageable_copies(request):
    vmmem.cuda_device_count()
    if not simulator.ON_GPU:
        simulator.library().cuSimSetPageableLate(request.param)
    yield
    if not simulator.ON_GPU:
        simulator.library().cuSimSetPageableLate(False)


@pytest.mark.usefixtures("_pageable_copies")
@pytest.mark.parametrize(("source", "target"), list(itertools.product(DEVICES, repeat=2)))
def test_copies_between_any_two_devices(request, source, target):
    if "cuda:1" in (source, target):
        request.getfixturevalue("two_devices")
    gpus = [device for device in (source, target) if "cuda" in device]
    for stream in [None, *map(vmmem.Stream, gpus)]:
        result = vmmem.array(VALUES, device=source).copyto(target, stream=stream)
        overwriting = vmmem.array(-VALUES, device=source)
        assert str(result.device) == target
        np.testing.assert_array_equal(result.numpy(), VALUES)
        np.testing.assert_array_equal(overwriting.numpy(), -VALUES)


@pytest.mark.sim
def test_a_copy_with_a_stream_is_only_queued(streams):
    x, host = vmmem.array(VALUES, device="cuda"), vmmem.zeros((4, 6), device="pinned")
    x.copyto(host, stream=streams[0])
    assert not np.asarray(host).any()
    streams[0].synchronize()
    np.testing.assert_array_equal(np.asarray(host), VALUES)


def test_a_queued_copy_follows_the_allocation_s_own_stream(gpu_pool, streams):
    queue_fill(gpu_pool.empty(64, "uint8", stream=streams[0]), 1, streams[0])
    x = gpu_pool.empty(64, "uint8", stream=streams[0])
    x.copyfrom(vmmem.zeros(64, "uint8", "pinned"), stream=streams[1])
    streams[1].synchronize()
    assert not x.numpy().any()


def test_zeros(gpu_pool, streams):
    for stream in (None, streams[0]):
        queue_fill(gpu_pool.empty(MIB, stream=stream), 1, stream)
        x = gpu_pool.empty(MIB, zero=True, stream=stream)
        assert not peek(x, stream or streams[1]).any()


def test_dtypes_and_pickling():
    for values, dtype in [
        ([1.5, -2], "bfloat16"),
        ([1, -2, 3], "int4"),
        ([], "int8"),
        (3, "int64"),
    ]:
        x = pickle.loads(pickle.dumps(vmmem.array(values, dtype, "cuda"), 5))
        assert (x.device, x.dtype, x.numpy().tolist()) == (vmmem.cuda(), dtype, values)


def test_a_copy_that_ends_within_a_byte_follows_the_work_on_its_stream(streams):
    x, src = vmmem.zeros(4, "uint4", "cuda"), vmmem.array([1, 2, 3], "uint4", "pinned")
    queue_fill(x, 0x99, streams[0])
    x.view(3).copyfrom(src, stream=streams[0])
    assert peek(x, streams[0]).tolist() == [0x21, 0x93]


@pytest.mark.sim
def test_a_packed_copy_to_a_new_array_is_only_queued(streams):
    x = vmmem.array([1, 2, 3], "uint4", "pinned")
    with simulator.counting_calls() as calls:
        result = x.copyto("cuda", stream=streams[0])
    assert "cuStreamSynchronize" not in calls
    assert result.numpy().tolist() == [1, 2, 3]


def transposed(x):
    capsule = x.__dlpack__(max_version=(1, 0))
    struct = contents(capsule)
    for values in (struct.shape, struct.strides):
        values[0], values[1] = values[1], values[0]
    return vmmem.from_dlpack(capsule)


def test_strided_arrays():
    x = vmmem.array(VALUES[::-1].T, device="cuda").copyfrom(vmmem.from_dlpack(VALUES.T))
    view = transposed(x)
    assert view.__cuda_array_interface__["strides"] == (4, 16)
    behind = np.zeros((4, 6), np.float32)
    x.copyto(vmmem.from_dlpack(behind.T))
    for result in (view.numpy(), view.copyto("cuda").numpy(), behind):
        np.testing.assert_array_equal(result, VALUES)
    view.copyfrom(-VALUES)
    np.testing.assert_array_equal(x.numpy(), -VALUES.T)


@pytest.mark.parametrize("consumer", ["ours", "bare", None, 1, 2])
def test_an_export_orders_the_consumer_after_every_stream(gpu_pool, streams, consumer):
    ours, bare = vmmem.Stream(), witness.new_bare_stream()
    handle = {"ours": ours.handle, "bare": int(bare)}.get(consumer, consumer)
    x = gpu_pool.empty(8, "uint8", stream=streams[0])
    x.record_stream(streams[1])
    for half, stream in enumerate(streams):
        queue_fill(x.view(4, offset=4 * half), half + 1, stream)
    capsule = x.__dlpack__(stream=handle)
    assert peek(x, handle).tolist() == [1] * 4 + [2] * 4
    ok(driver.cuStreamDestroy(bare))  # so the deleter must not touch it
    del x, capsule
    assert gpu_pool.stats().live_blocks == 0


@pytest.mark.sim
@pytest.mark.parametrize("legacy", [False, True])
def test_an_export_records_a_consumer_that_will_still_exist(gpu_pool, streams, legacy):
    consumer = 1 if legacy else streams[1].handle
    x = gpu_pool.empty(8, "uint8", stream=streams[0])
    x.__dlpack__(stream=consumer)
    queue_fill(x, 1, consumer)
    del x
    assert gpu_pool.stats().pending_bytes == 8


def test_export_arguments():
    x = vmmem.array(VALUES, device="cuda")
    assert x.__dlpack_device__() == (2, 0)
    np.testing.assert_array_equal(vmmem.from_dlpack(x.__dlpack__(dl_device=(1, 0))), VALUES)
    with pytest.raises(BufferError, match="without a copy"):
        x.__dlpack__(dl_device=(1, 0), copy=False)
    with pytest.raises(ValueError, match="stream is 0"):
        x.__dlpack__(stream=0)
    copy = vmmem.from_dlpack(x.__dlpack__(copy=True))
    assert copy.data_ptr != x.data_ptr
    np.testing.assert_array_equal(copy.numpy(), VALUES)


def test_pinned_memory_is_exported_as_host_memory_once_it_is_ready(streams):
    host = vmmem.array(VALUES, device="cuda").copyto("pinned", stream=streams[0])
    shared = np.from_dlpack(host)
    np.testing.assert_array_equal(shared, VALUES)
    assert (shared.ctypes.data, host.__dlpack_device__()) == (host.data_ptr, (1, 0))
    assert vmmem.from_dlpack(host.__dlpack__()).device == vmmem.cpu()
    assert vmmem.from_dlpack(host.__dlpack__(dl_device=(3, 0))).device == vmmem.pinned()


class Producer:
    """Another library's array. It may call its memory managed."""

    def __init__(self, array, place=(2, 0)):
        self.array, self.place, self.asked = array, place, []

    def __dlpack__(self, stream=None, **_options):
        self.asked.append(stream)
        capsule = self.array.__dlpack__(stream=stream, max_version=(1, 0))
        contents(capsule).device_type, contents(capsule).device_id = self.place
        return capsule

    def __dlpack_device__(self):
        return self.place


@pytest.mark.parametrize("own_stream", [False, True])
def test_an_import_names_its_stream_and_is_kept_until_its_copies_end(gpu_pool, streams, own_stream):
    stream = vmmem.Stream() if own_stream else None
    producer = Producer(gpu_pool.empty(8, "uint8", stream=streams[0]))
    queue_fill(producer.array, 5, streams[0])
    imported = vmmem.from_dlpack(producer, stream=stream)
    assert producer.asked == [stream.handle if own_stream else 1]
    assert imported.in_same_stream(stream)
    host = imported.copyto("pinned", stream=streams[1])
    del producer, imported
    queue_fill(gpu_pool.empty(8, "uint8", stream=streams[0]), 6, streams[0])
    streams[0].synchronize()
    assert host.numpy().tolist() == [5] * 8


SOURCES = {
    "array": lambda x: x,
    "capsule": lambda x: x.__dlpack__(stream=-1),
    "producer": lambda x: Producer(x),
    "managed": lambda x: Producer(x, (13, 0)),
    "borrowed": lambda x: vmmem.from_dlpack(x.__dlpack__(stream=-1), stream=-1),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("spelling", ["object", "handle", "bare", "legacy", "per-thread"])
def test_an_import_goes_back_only_after_the_work_on_its_stream(gpu_pool, streams, source, spelling):
    own, user = streams
    bare = witness.new_bare_stream()
    stream = {"object": user, "handle": user.handle, "bare": int(bare), "per-thread": 2}.get(
        spelling
    )
    imported = vmmem.from_dlpack(SOURCES[source](gpu_pool.empty(64, stream=own)), stream=stream)
    queue_fill(imported, 7, stream)
    del imported
    ok(driver.cuStreamDestroy(bare))
    zeros = gpu_pool.empty(64, zero=True, stream=own)
    own.synchronize()
    witness.synchronize()
    assert not zeros.numpy().any()


@pytest.mark.sim
@pytest.mark.parametrize("foreign", [False, True])
def test_a_queued_copy_does_not_involve_the_legacy_stream(gpu_pool, streams, foreign):
    stream, unrelated = streams[0], gpu_pool.empty(4)
    source, target = (gpu_pool.empty(4, zero=True, stream=stream) for _ in range(2))
    queue_fill(unrelated, 1, None)
    target.copyfrom(Producer(source) if foreign else source, stream=stream)
    del source
    assert not peek(target, stream).any()
    assert gpu_pool.stats().pending_bytes == 0
    with witness.context():
        assert driver.cuStreamQuery(0) == (driver.CUresult.CUDA_ERROR_NOT_READY,)


def test_a_bare_handle_need_only_outlive_the_import(gpu_pool):
    x, bare = vmmem.array(VALUES, allocator=gpu_pool), witness.new_bare_stream()
    row = vmmem.from_dlpack(x.view(6, offset=24), stream=bare)
    assert (row.data_ptr, row.offset) == (x.data_ptr + 24, 24)
    queue_fill(row, 0, bare)
    storage = x.storage
    del x
    with pytest.raises(ValueError, match="1 view"):
        storage.detach()
    del row
    ok(driver.cuStreamDestroy(bare))
    assert storage.alloc_ndarray(0, 4, "float32", 6).numpy().tolist() == [0, 0, 12, 18]


@pytest.mark.sim
def test_an_import_with_no_ordering_makes_no_driver_call(gpu_pool):
    x = gpu_pool.empty(4)
    with simulator.counting_calls() as calls:
        vmmem.from_dlpack(Producer(x), stream=-1)
    assert not calls


@pytest.mark.parametrize("named", [False, True])
def test_managed_memory_is_ordered_and_readable(gpu_pool, streams, named):
    stream = streams[1] if named else None
    producer = Producer(gpu_pool.empty(8, "uint8", stream=streams[0]), (13, 0))
    queue_fill(producer.array, 5, streams[0])
    imported = vmmem.from_dlpack(producer, stream=stream)
    assert (imported.device, producer.asked) == (vmmem.cuda(0), [stream and stream.handle])
    assert imported.numpy().tolist() == vmmem.array(producer).numpy().tolist() == [5] * 8
    imported.copyfrom(np.arange(8, dtype=np.uint8))
    assert producer.array.numpy().tolist() == list(range(8))


def test_managed_memory_counts_as_that_of_its_stream_s_device(two_devices):
    stream = vmmem.Stream(1)
    producer = Producer(vmmem.array(VALUES, device="cuda:1"), (13, 0))
    imported = vmmem.from_dlpack(producer, stream=stream)
    assert (imported.device, imported.stream) == (vmmem.cuda(1), stream)
    np.testing.assert_array_equal(imported.numpy(), VALUES)


@pytest.mark.skipif(np.__version__.startswith("2.0."), reason="it takes only legacy capsules")
def test_managed_memory_that_numpy_holds():
    host = vmmem.array(VALUES, device="pinned")  # both sides can use it, as they can managed memory
    held = np.from_dlpack(Producer(host, (13, 0)))
    assert held.__dlpack_device__() == (13, 0)
    np.testing.assert_array_equal(vmmem.from_dlpack(held).numpy(), VALUES)


def test_cuda_array_interface(gpu_pool, streams):
    x = gpu_pool.empty((2, 3), "int16", stream=streams[0])
    x.record_stream(streams[1])
    queue_fill(x, 1, streams[1])
    assert x.__cuda_array_interface__ == {
        "version": 3,
        "shape": (2, 3),
        "typestr": "<i2",
        "data": (x.data_ptr, False),
        "strides": None,
        "stream": streams[0].handle,
    }
    assert (peek(x, streams[0]) == 1).all()
    empty = gpu_pool.empty(0).__cuda_array_interface__
    assert (empty["data"], empty["stream"]) == ((0, False), 1)
    for other in (vmmem.empty(1), gpu_pool.empty(1, "bfloat16")):
        assert not hasattr(other, "__cuda_array_interface__")


def test_cuda_core_streams_and_memory_resource(gpu_pool):
    with witness.context():
        device = core.Device(0)
        device.set_current()
        first, second = device.create_stream(), device.create_stream()
        resource = MemoryResource(allocator=gpu_pool)
        buffer = resource.allocate(64, stream=first)
        assert (buffer.device_id, buffer.is_host_accessible, buffer.size) == (0, False, 64)
        buffer.fill(7, stream=first)
        view = vmmem.Storage.from_pointer(int(buffer.handle), 64, "cuda").alloc_ndarray(
            0, 64, "uint8"
        )
        assert (view.copyto("cpu", stream=first).numpy() == 7).all()

        buffer.fill(8, stream=second)
        buffer.close(second)
        assert gpu_pool.stats().live_blocks == 0
        assert simulator.ON_GPU or gpu_pool.stats().pending_bytes == 64

        x, alive = gpu_pool.empty(4, stream=first), weakref.ref(first)
        del first, buffer
        assert x.stream is alive() is not None
    assert MemoryResource("pinned").is_host_accessible
    with pytest.raises(ValueError, match="cpu"):
        MemoryResource("cpu")
