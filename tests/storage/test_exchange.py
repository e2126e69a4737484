"""The buffer protocol and DLPack, against NumPy and against handmade capsules."""

import hashlib
import io

import numpy as np
import pytest
from dlpack_structs import NAME, Deleter, Handmade, capsule_name, contents

import vmmem

VALUES = np.arange(24, dtype=np.int32).reshape(4, 6)


def test_buffer_protocol():
    x = vmmem.array(VALUES)
    view = memoryview(x)
    assert (view.shape, view.strides, view.format, view.readonly) == ((4, 6), (24, 4), "i", False)
    assert hashlib.sha1(x).digest() == hashlib.sha1(VALUES).digest()
    assert io.BytesIO(bytes(96)).readinto(x) == 96
    assert not x.numpy().any()
    assert memoryview(vmmem.array(5))[()] == 5


def test_buffer_refusals():
    transposed = vmmem.from_dlpack(VALUES.T)
    assert memoryview(transposed).tolist() == VALUES.T.tolist()
    with pytest.raises(BufferError, match="not contiguous"):
        hashlib.sha1(transposed)
    with pytest.raises(BufferError, match=r"bfloat16.*no format"):
        memoryview(vmmem.empty(1, "bfloat16"))
    frozen = vmmem.Storage.from_pointer(VALUES.ctypes.data, 4, "cpu", readonly=True)
    with pytest.raises(TypeError, match="read-write"):
        io.BytesIO(b"1234").readinto(frozen.alloc_ndarray(0, 4, "uint8"))


def test_memory_of_another_device_is_never_read():
    x = vmmem.Storage.from_pointer(4096, 16, vmmem.Device(12, 1)).alloc_ndarray(0, 4, "float32")
    assert x.__dlpack_device__() == (12, 1)
    for read in (memoryview, np.asarray, vmmem.NDArray.numpy, vmmem.empty(4).copyfrom):
        with pytest.raises(vmmem.Error, match="12:1"):
            read(x)


@pytest.mark.parametrize(
    "source",
    [VALUES, VALUES.T, VALUES[1:, ::2], VALUES[::-1, ::-3], VALUES[:0], VALUES[1, 2, ...]],
    ids=["whole", "transposed", "gaps", "reversed", "empty", "scalar"],
)
def test_imports_share(source):
    x = vmmem.from_dlpack(source)
    np.testing.assert_array_equal(np.asarray(x), source, strict=True)
    assert not source.size or x.data_ptr == source.ctypes.data
    assert x.offset == x.data_ptr - x.storage.data_ptr >= 0


def test_what_an_export_holds():
    x = vmmem.array(VALUES).view((2, 3), offset=8)
    capsule = x.__dlpack__(max_version=(1, 0))
    struct = contents(capsule)
    assert (struct.major, struct.flags, struct.data, struct.byte_offset) == (1, 0, x.data_ptr, 0)
    assert (struct.shape[:2], struct.strides[:2]) == ([2, 3], [3, 1])

    capsule = x.__dlpack__(max_version=(9, 0), copy=True, dl_device=(1, 0))
    assert contents(capsule).flags == 2
    assert contents(capsule).data != x.data_ptr
    capsule = vmmem.empty(0).__dlpack__(max_version=(1, 0))
    assert contents(capsule).data is None
    assert capsule_name(x.__dlpack__(max_version=(0, 8))) == b"dltensor"


def test_export_refusals():
    x = vmmem.from_dlpack(VALUES[::-1])
    with pytest.raises(BufferError, match="negative stride"):
        x.__dlpack__(copy=False)
    with pytest.raises(BufferError, match="dl_device"):
        x.__dlpack__(dl_device=(12, 0))
    with pytest.raises(ValueError, match="stream"):
        x.__dlpack__(stream=1)
    with pytest.raises(TypeError, match="max_version"):
        x.__dlpack__(max_version=1)
    with pytest.raises(TypeError, match=r"obj .*\[1\]"):
        vmmem.from_dlpack([1])


def test_a_capsule_that_its_consumer_rejects_is_freed(pool):
    with pytest.raises((RuntimeError, BufferError)):
        np.from_dlpack(pool.empty(4, "int4"))
    assert pool.stats().live_blocks == 0


def test_null_strides_byte_offset_and_a_null_deleter():
    made = Handmade((2, 3), byte_offset=8)
    x = vmmem.from_dlpack(made.capsule)
    assert (x.numpy().tolist(), made.deletions) == ([[2, 3, 4], [5, 6, 7]], [])
    del x
    assert len(made.deletions) == 1

    made = Handmade((1, 2), (-(2**62), 1), deleter=Deleter())
    shared = np.from_dlpack(vmmem.from_dlpack(made.capsule))
    assert (shared.tolist(), shared.ctypes.data) == ([[0, 1]], made.struct.data)
    del shared


@pytest.mark.parametrize(
    "fields",
    [
        {"major": 2},
        {"ndim": -1},
        {"ndim": 65},
        {"shape": None, "ndim": 1},
        {"shape": (-1, 4)},
        {"shape": (2**40, 2**40), "strides": (0, 0)},
        {"strides": (2**62, 1)},
        {"strides": (-(2**60), 1)},
        {"data": None},
        {"byte_offset": 2**64 - 8},
        {"code": 3},
        {"bits": 24},
        {"lanes": 0},
        {"bits": 4, "flags": 4},
        {"bits": 4, "strides": (1, 4)},
        {"device_type": 0},
    ],
    ids=str,
)
def test_an_odd_tensor_is_refused_and_left_unconsumed(fields):
    made = Handmade(**fields)
    with pytest.raises(vmmem.ExchangeError, match="DLPack"):
        vmmem.from_dlpack(made.capsule)
    assert (capsule_name(made.capsule), made.deletions) == (NAME, [])
