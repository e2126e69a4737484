"""Copies to and from device arrays that are not contiguous."""

import math
import pickle
import random
import tracemalloc

import numpy as np
import pytest
import simulator
import witness
from support import GIB, MIB

import vmmem
from vmmem.native.binding import CDevice, lib
from vmmem.storage import row_plans, transfers

INVALID_VALUE = 1


def counting(shape, device="cuda"):
    values = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    return vmmem.array(values, device=device), values


def transposed(x):
    return x.storage.alloc_ndarray(x.offset, x.shape[::-1], x.dtype, x.strides[::-1])


def copy_calls(calls):
    return {name: count for name, count in calls.items() if name.startswith("cuMemcpy")}


def random_view(dice, memory, mirror, shape, dtype, may_repeat):
    """A view of `memory`, and the same of its NumPy mirror, with a last axis of bytes."""
    size, strides, step = dtype.bits * dtype.lanes // 8, [0] * len(shape), dice.choice([1, 1, 2])
    order = (
        range(len(shape))[::-1]
        if dice.random() < 0.6
        else dice.sample(range(len(shape)), k=len(shape))
    )
    for dim in order:
        strides[dim] = step * dice.choice([1, 1, 1, -1])
        step *= shape[dim] + dice.choice([0, 0, 1])
        if may_repeat and dice.random() < 0.15:
            strides[dim] = dice.choice([0, 1])
    lowest = sum(
        (extent - 1) * min(stride, 0) for extent, stride in zip(shape, strides, strict=True)
    )
    offset = (dice.randrange(8) - lowest) * size
    in_bytes = (*(stride * size for stride in strides), 1)
    return (
        memory.storage.alloc_ndarray(offset, shape, dtype, strides),
        np.ndarray((*shape, size), np.uint8, mirror, offset, in_bytes),
    )


@pytest.mark.parametrize("route", ["direct", "through the host"])
@pytest.mark.parametrize(
    "devices", ["cuda cuda", "cuda", "cuda cpu", "pinned cuda", "cuda pinned", "cuda:1 cuda:0"]
)
def test_a_random_copy_changes_the_elements_and_nothing_else(request, monkeypatch, route, devices):
    """With one device named, both views are of one block, and most pairs overlap."""
    if "cuda:1" in devices:
        request.getfixturevalue("two_devices")
    monkeypatch.setattr(row_plans, "host_cost", lambda _: 2**60 if route == "direct" else -(2**60))
    monkeypatch.setattr(transfers, "_STAGING_BYTES", 100)
    blocks = [vmmem.empty(2048, "uint8", device) for device in devices.split()]
    stream = vmmem.Stream()
    for seed in range(40):
        dice, noise = random.Random(seed), np.random.default_rng(seed)
        mirrors = [noise.integers(0, 256, 2048, np.uint8) for _ in blocks]
        for block, mirror in zip(blocks, mirrors, strict=True):
            block.copyfrom(mirror)
        shape = tuple(dice.randint(1, 4) for _ in range(dice.randint(1, 3)))
        dtype = vmmem.DataType(dice.choice(["uint8", "int32", "bfloat16x3", "int4x2"]))
        target, expected = random_view(dice, blocks[0], mirrors[0], shape, dtype, False)
        src, values = random_view(dice, blocks[-1], mirrors[-1], shape, dtype, True)
        expected[...] = values.copy()
        target.copyfrom(src, stream=dice.choice([None, stream]))
        for block, mirror in zip(blocks, mirrors, strict=True):
            assert block.numpy().tobytes() == mirror.tobytes(), f"seed {seed}"


@pytest.mark.parametrize(
    "index",
    np.s_[1, ::-1, ::2, (..., 1), (1, 2, 3), :0, (slice(1, 3), None, slice(None, None, -2))],
)
def test_every_way_to_read_and_write_a_view(index):
    x, values = counting((4, 5, 6))
    view, expected = x[index], values[index]
    for copy in (
        view,
        view.copyto("cuda"),
        view.copyto("pinned"),
        vmmem.array(view, "int64"),
        pickle.loads(pickle.dumps(view)),
        vmmem.from_dlpack(view.__dlpack__()),
    ):
        result = copy.numpy()
        assert (result.tolist(), result.flags.c_contiguous) == (expected.tolist(), True)
    row = np.arange(expected.shape[-1]) if expected.ndim else 3
    for given in (-expected, 7, row, vmmem.array(row, "int32", "cuda")):
        x[index] = given
        values[index] = given.numpy() if isinstance(given, vmmem.NDArray) else given
        np.testing.assert_array_equal(x.numpy(), values)


def test_a_target_that_repeats_an_element_gets_the_last_value():
    x = vmmem.zeros(4, "int32", "cuda")
    x.storage.alloc_ndarray(4, (3, 2), "int32", (0, 1)).copyfrom(counting((3, 2))[0])
    assert x.numpy().tolist() == [0, 4, 5, 0]


def test_the_cuda_array_interface_of_a_view():
    x = vmmem.empty((4, 6), "int16x2", "cuda")
    described = x[1::2, ::-3].__cuda_array_interface__
    assert (described["shape"], described["strides"]) == ((2, 2, 2), (48, -12, 2))
    assert described["data"] == (x.data_ptr + 44, False)
    assert int(counting((3, 4))[0][2, 1]) == 9


@pytest.mark.sim
@pytest.mark.parametrize("source", ["cuda", "pinned", "the same cache"])
def test_a_token_s_keys_are_written_by_one_queued_call(streams, source):
    cache, expected = counting((2, 12, 50, 64))
    keys = cache[:, :, 3] if "cache" in source else vmmem.array(expected[:, :, 3], device=source)
    with simulator.counting_calls() as calls, simulator.counting_waits() as waits:
        cache[:, :, 7].copyfrom(keys, stream=streams[0])
    assert (copy_calls(calls), waits["waits"]) == ({"cuMemcpy2DAsync": 1}, 0)
    del keys
    expected[:, :, 7] = expected[:, :, 3]
    np.testing.assert_array_equal(cache.numpy(), expected)


@pytest.mark.sim
@pytest.mark.parametrize("device", ["cuda:0", "cuda:1", "pinned"])
@pytest.mark.parametrize(
    "rearrange",
    [
        transposed,
        lambda x: x[::-1],
        lambda x: x[:, ::-1],
        lambda x: x.storage.alloc_ndarray(0, x.shape, x.dtype, (0, 0)),
        lambda x: x.storage.alloc_ndarray(0, x.shape, x.dtype, (0, 1)),
    ],
    ids=["transposed", "rows reversed", "columns reversed", "one value", "one row"],
)
def test_no_layout_takes_a_call_for_each_row(streams, rearrange, device):
    (x, values), target = counting((64, 64)), vmmem.empty((64, 64), "int32", device)
    with simulator.counting_calls() as calls:
        target.copyfrom(rearrange(x), stream=streams[0])
    assert sum(copy_calls(calls).values()) <= 2
    np.testing.assert_array_equal(target.numpy(), rearrange(vmmem.array(values)))


@pytest.mark.sim
def test_overlapping_windows_take_a_call_for_each_column():
    x, values = counting((1001,))
    with simulator.counting_calls() as calls:
        windows = x.storage.alloc_ndarray(0, (500, 3), "int32", (2, 1)).numpy()
    assert sum(copy_calls(calls).values()) == 3
    assert windows.tolist() == np.lib.stride_tricks.sliding_window_view(values, 3)[::2].tolist()


def test_a_copy_through_the_host_follows_the_work_on_its_stream(streams):
    x, target = vmmem.zeros((64, 64), "uint8", "cuda"), vmmem.zeros((64, 64), "uint8", "cuda")
    witness.queue_fill(x, 5, streams[0])
    assert (target.copyfrom(transposed(x), stream=streams[0]).numpy() == 5).all()


def test_host_memory_is_bounded_by_the_view_and_by_the_piece(monkeypatch, gpu_pool):
    monkeypatch.setattr(transfers, "_STAGING_BYTES", MIB // 8)
    x = gpu_pool.empty((64, MIB // 16), "uint8")
    tracemalloc.start()
    try:
        x[...] = 3
        assert x[:, 5:7].numpy().tolist() == [[3, 3]] * 64
        x.reshape(-1, 16)[:] = np.arange(16, dtype=np.uint8)
        assert tracemalloc.get_traced_memory()[1] < MIB
    finally:
        tracemalloc.stop()
    assert (x.numpy().reshape(-1, 16) == np.arange(16)).all()


def test_a_graph_captures_a_strided_copy(streams):
    (x, values), (target, _) = counting((48, 48)), counting((48, 48))
    long = vmmem.empty(2000, "int32", "cuda")
    with witness.capturing(streams[0]) as graph:
        target.copyfrom(x[::-1], stream=streams[0])
        with pytest.raises(vmmem.DeviceError, match="2000 driver calls"):
            long.copyfrom(x.reshape(-1)[1999::-1], stream=streams[0])
    graph.launch(streams[0])
    np.testing.assert_array_equal(target.numpy(), values[::-1])
    graph.destroy()


@pytest.mark.sim
def test_the_rows_that_were_queued_end_before_a_failed_copy_does():
    x, host = vmmem.zeros((2, 3, 4), "int32", "cuda"), vmmem.array(np.ones((2, 2, 2), np.int32))
    with simulator.settings(pageable_late=1):
        with simulator.failing("cuMemcpy2DAsync_v2", nth=2), pytest.raises(vmmem.DeviceError):
            x[:, :2, :2].copyfrom(host)
        host.copyfrom(np.full((2, 2, 2), 9))
        assert x.numpy().max() == 1


def copy_rows(target, target_pitch, src, src_pitch, width, rows):
    lib.vmmem_cuda_copy_rows(
        *(CDevice(*target.device), target.data_ptr, target_pitch),
        *(CDevice(*src.device), src.data_ptr, src_pitch),
        *(width, rows, 0, None),
    )
    witness.synchronize()


@pytest.mark.parametrize("devices", ["cuda cuda", "cpu cuda", "cuda pinned", "cuda:1 cuda:0"])
def test_the_library_copies_rows(request, devices):
    if "cuda:1" in devices:
        request.getfixturevalue("two_devices")
    to, source = devices.split()
    (src, values), target = counting((3, 5), source), vmmem.zeros((3, 4), "int32", to)
    copy_rows(target, 16, src, 20, 0, 3)
    copy_rows(target, 16, src, 20, 8, 0)
    with pytest.raises(ValueError, match="pitches 16 and 20 must be at least the width 17"):
        copy_rows(target, 16, src, 20, 17, 1)
    assert not target.numpy().any()
    copy_rows(target, 16, src, 20, 8, 3)
    np.testing.assert_array_equal(target.numpy(), values[:, :4] * [1, 1, 0, 0])


@pytest.mark.sim
def test_rows_are_copied_singly_if_the_driver_cannot_take_their_pitch():
    x, values = counting((3, 5))
    with simulator.failing("cuMemcpy2DAsync_v2", result=INVALID_VALUE) as refused:
        np.testing.assert_array_equal(x[:, 1:3].copyto("cuda").numpy(), values[:, 1:3])
    assert refused == [True]

    far_apart = vmmem.NaiveAllocator("cuda").storage(2 * GIB + 4)
    ends = far_apart.alloc_ndarray(0, 2, "int32", GIB // 2)
    assert ends.copyfrom([5, 6]).numpy().tolist() == [5, 6]


@pytest.mark.sim
def test_the_simulated_driver_reports_rows_that_overlap():
    x, _ = counting((4, 4))
    copy_rows(x[:, 2:], 16, x, 16, 8, 4)
    assert simulator.take_violations() == 0
    copy_rows(x[1:], 16, x, 16, 8, 3)
    assert simulator.take_violations() == 1
