"""DLPack's C exchange table, called as a consumer calls it. test_peers.py has the real tvm-ffi."""

import ctypes
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import simulator
from dlpack_structs import Handmade, Table
from witness import driver, new_bare_stream, ok, peek, queue_fill

import vmmem

VALUES = np.arange(24, dtype=np.int32).reshape(4, 6)
READ_ONLY, IS_COPIED = 1, 2
table = Table.of(vmmem.NDArray)


def delete(tensor):
    tensor.deleter(ctypes.addressof(tensor))


def test_an_array_goes_out_and_comes_back(pool, no_gc):
    assert (table.major, table.older, table.work_stream(vmmem.cpu())) == (1, None, 0)
    view = vmmem.array(VALUES, allocator=pool)[1:, ::2]
    tensor = table.take(view)
    assert (tensor.data, tensor.flags, tensor.device_type) == (view.data_ptr, 0, 1)
    assert (tensor.shape[:2], tensor.strides[:2]) == ([3, 3], [6, 2])
    del view
    back = table.give(tensor)
    np.testing.assert_array_equal(back, VALUES[1:, ::2])
    assert pool.stats().live_blocks == 1
    del back
    assert pool.stats().live_blocks == 0
    with pytest.raises(vmmem.InvalidTypeError, match="expected an NDArray"):
        table.take(VALUES)


def test_negative_strides_go_out_as_a_copy():
    tensor = table.take(vmmem.array(VALUES)[::-1])
    assert (tensor.flags, tensor.strides[:2]) == (IS_COPIED, [6, 1])
    np.testing.assert_array_equal(table.give(tensor), VALUES[::-1])


def test_read_only_memory_stays_so_if_the_consumer_drops_the_flag():
    x = vmmem.array(VALUES)
    frozen = vmmem.Storage.from_pointer(x[1].data_ptr, 24, "cpu", readonly=True)
    tensor = table.take(frozen.alloc_ndarray(0, 2, "int32"))
    assert tensor.flags == READ_ONLY
    tensor.flags, tensor.byte_offset = 0, 16
    back = table.give(tensor)
    assert back.readonly
    assert not any(table.give(table.take(beside)).readonly for beside in (x[0, 5], x[2]))
    del back
    assert not table.give(table.take(x[1])).readonly


@pytest.mark.parametrize("fields", [{"major": 2}, {"ndim": 65}, {"code": 3}, {"device_type": 0}])
def test_a_refused_tensor_stays_with_the_caller(fields):
    made = Handmade(**fields)
    with pytest.raises(vmmem.ExchangeError, match="DLPack"):
        table.give(made.struct)
    assert made.deletions == []


def test_a_consumer_allocates_as_empty_does():
    pool = vmmem.PooledAllocator("cpu", limit="4MiB")
    with vmmem.use_allocator(pool):
        result = table.give(table.new(Handmade((2, 3)).struct))
        for made, error in [
            (Handmade((2**20, 8)), "MemoryError: vmmem: "),
            (Handmade((-1,)), "RuntimeError: vmmem: shape must not be negative"),
            (Handmade(ndim=-1), "RuntimeError: vmmem: the DLPack tensor has ndim -1"),
            (Handmade(bits=24), "RuntimeError: vmmem: unknown DLPack dtype"),
        ]:
            assert table.new(made.struct).startswith(error)
    assert (result.shape, result.dtype, pool.stats().live_bytes) == ((2, 3), "int32", 24)


@pytest.fixture
def choose_stream(monkeypatch):
    """Stands in for the two libraries that have a current stream."""

    def choose(library, handle):
        modules = {"tvm_ffi": None, "torch.cuda": None}
        if library == "tvm_ffi":
            modules["tvm_ffi"] = type(
                "ffi", (), {"Device": slice, "get_raw_stream": lambda _: handle}
            )
        else:
            current = SimpleNamespace(stream_id=handle if library == "torch, external" else 3)
            cuda = SimpleNamespace(_initialized=True, current_stream=lambda _: current)
            core = SimpleNamespace(_cuda_getCurrentRawStream=lambda _: handle)
            modules |= {"torch.cuda": cuda, "torch._C": core}
        for name, module in modules.items():
            monkeypatch.setitem(sys.modules, name, module)

    return choose


@pytest.mark.cuda
@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("library", ["tvm_ffi", "torch", None])
def test_the_work_stream_follows_an_array_s_work_and_is_recorded(choose_stream, library, named):
    own, ours = vmmem.Stream() if named else None, vmmem.Stream()
    handle = {"tvm_ffi": ours.handle, "torch": int(new_bare_stream()), None: 0}[library]
    choose_stream(library or "tvm_ffi", handle)
    x = vmmem.empty(8, "uint8", "cuda", stream=own)
    queue_fill(x, 1, own)
    delete(table.take(x))
    assert table.work_stream(x.device) == handle
    assert peek(x, handle).tolist() == [1] * 8
    queue_fill(x, 2, handle)
    assert x.numpy().tolist() == [2] * 8
    del x
    if library == "torch":
        ok(driver.cuStreamDestroy(handle))


@pytest.mark.cuda
@pytest.mark.parametrize("library", ["tvm_ffi", "torch, external"])
def test_a_stream_that_may_be_destroyed_is_not_recorded(choose_stream, library):
    bare, x = new_bare_stream(), vmmem.zeros(8, "uint8", "cuda")
    choose_stream(library, int(bare))
    delete(table.take(x))
    ok(driver.cuStreamDestroy(bare))
    assert not x.numpy().any()


@pytest.mark.cuda
@pytest.mark.sim
@pytest.mark.parametrize("named", [False, True])
def test_an_array_of_the_work_stream_costs_no_driver_call(choose_stream, no_gc, named):
    stream = vmmem.Stream() if named else None
    choose_stream("tvm_ffi", stream.handle if named else 0)
    x = vmmem.empty(8, "uint8", "cuda", stream=stream)
    with simulator.counting_calls() as calls:
        table.give(table.take(x))
    assert not calls


@pytest.mark.cuda
def test_a_result_is_read_after_the_work_that_makes_it(choose_stream):
    stream = vmmem.Stream()
    choose_stream("tvm_ffi", stream.handle)
    result = table.give(table.new(Handmade((2,), device_type=2).struct))
    queue_fill(result, 1, stream)
    assert result.stream is stream
    assert result.numpy().tolist() == [0x01010101] * 2


@pytest.mark.cuda
def test_pinned_memory_goes_out_as_host_memory_once_it_is_ready():
    host = vmmem.array(VALUES, device="cuda").copyto("pinned", stream=vmmem.Stream())
    back = table.give(table.take(host))
    assert (back.device, back.data_ptr) == (vmmem.cpu(), host.data_ptr)
    np.testing.assert_array_equal(back, VALUES)
