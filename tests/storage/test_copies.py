import collections
import copy
import io
import pickle

import numpy as np
import pytest
from support import TESTS

import vmmem

VALUES = np.arange(24, dtype=np.float32).reshape(4, 6)


@pytest.mark.parametrize(
    "data",
    [VALUES, VALUES.T, VALUES[::-1, ::2], VALUES[:0], VALUES.astype(">f4"), [[1, 2]], 2.5, True],
)
def test_array_copies_what_numpy_reads(data):
    x = vmmem.array(data)
    assert x.is_contiguous
    assert x.dtype == np.asarray(data).dtype.name
    assert x.shape == np.shape(data)
    np.testing.assert_array_equal(x, data)
    assert not np.shares_memory(x, data)


def test_array_converts(pool):
    x = vmmem.array(vmmem.array([1.5, 2.5]), "int8", allocator=pool)
    assert (x.numpy().tolist(), x.storage.allocator) == ([1, 2], pool)
    for data in ([[1], [2, 3]], ["a"], [None]):
        with pytest.raises(vmmem.InvalidValueError):
            vmmem.array(data)


def test_copies_in_each_direction():
    x = vmmem.empty((4, 6))
    assert x.copyfrom(VALUES.astype(np.float64)) is x
    behind = np.zeros((6, 4), np.float32)
    strided = vmmem.from_dlpack(behind.T)
    assert x.copyto(strided) is strided
    for result in (behind.T, strided.copyto(vmmem.cpu()), x.numpy()):
        np.testing.assert_array_equal(result, VALUES)
    assert not np.shares_memory(x.numpy(), x)


@pytest.mark.parametrize(
    ("src", "dtype"),
    [
        ([2**63 + 1, 1], "uint64"),
        (((2**64 - 1,), (True,)), "uint64"),
        ([np.uint64(2**63 + 1), np.int8(1)], "uint64"),
        ([np.array([2**63 + 1], np.uint64), [1]], "uint64"),
        (range(2**63 - 1, 2**63 + 2), "uint64"),
        (collections.deque([2**63 + 1, 1]), "uint64"),
        (2**64 - 1, "uint64"),
        ([np.uint64(2**62 + 1), -1], "int64"),
        ([np.uint64(7), -1], "int4"),
        ([2**64, -1, 0.5], "float32"),
        (2**100, "complex128"),
    ],
    ids=str,
)
def test_integers_that_fit_are_copied_exactly(src, dtype):
    expected = np.array(src, object).tolist()
    assert vmmem.empty(np.shape(src), dtype).copyfrom(src).numpy().tolist() == expected
    assert vmmem.array(src, dtype).numpy().tolist() == expected


@pytest.mark.parametrize(
    ("src", "error"),
    [
        ([2**63, -1], vmmem.InvalidValueError),
        ([2**64, 1], vmmem.InvalidValueError),
        (range(-1, 1), vmmem.InvalidValueError),
        ([2**63, 1.0], vmmem.InvalidTypeError),
        ([2**64, None], vmmem.InvalidTypeError),
        ([2**64, "1"], vmmem.InvalidTypeError),
        (np.array([1, 2], object), vmmem.InvalidTypeError),
    ],
    ids=str,
)
def test_large_integers_excuse_no_other_fault(src, error):
    with pytest.raises(error, match="src"):
        vmmem.empty(2, "uint64").copyfrom(src)


@pytest.mark.parametrize("dtype", ["uint8", "float32", "bfloat16", "uint4"])
def test_a_list_of_arrays_is_read_by_value(dtype):
    """The byte 49 is also the text "1"."""
    value = 9 if dtype == "uint4" else 49
    for item in (value, [value, 0]):
        items = [(vmmem.array(item, dtype),)]
        assert vmmem.array(items).numpy().tolist() == [[item]]
        assert vmmem.empty(np.shape([[item]])).copyfrom(items).numpy().tolist() == [[item]]


def test_a_list_that_holds_itself_is_refused():
    endless = []
    endless.append(endless)
    with pytest.raises(vmmem.InvalidValueError, match="data"):
        vmmem.array(endless)


@pytest.mark.parametrize(
    ("src", "error", "message"),
    [
        (np.ones((3, 2), np.int8), ValueError, r"src of shape \(3, 2\) .* \(2, 3\)"),
        (np.ones(3, np.int8), ValueError, r"src of shape \(3,\)"),
        (1, ValueError, r"src of shape \(\)"),
        (vmmem.zeros(6, "int8"), ValueError, r"src of shape \(6,\)"),
        (vmmem.zeros((2, 3), "uint8"), ValueError, "src of dtype uint8"),
        (np.ones((2, 3)), TypeError, "src of dtype float64"),
        ([[1, 2, 3], [4, 5, 600]], ValueError, "src .*600"),
        ("text", TypeError, "src"),
    ],
)
def test_a_refused_copy_writes_nothing(src, error, message):
    x = vmmem.zeros((2, 3), "int8")
    with pytest.raises(error, match=message):
        x.copyfrom(src)
    assert not x.numpy().any()


def samples():
    return [
        vmmem.array(VALUES),
        vmmem.array(VALUES).view(5, offset=8),
        vmmem.from_dlpack(VALUES[::-1, ::2]),
        vmmem.array(7, "uint64"),
        vmmem.empty((0, 2), "bool"),
        vmmem.array([1.5, -2], "bfloat16"),
        vmmem.array([1, -2, 3], "int4"),
        vmmem.array([[1, 2]], "float16x2"),
    ]


def assert_same(restored, original):
    assert (restored.shape, restored.dtype) == (original.shape, original.dtype)
    assert restored.numpy().tobytes() == original.numpy().tobytes()


@pytest.mark.parametrize("protocol", range(6))
def test_pickle(protocol):
    for x in samples():
        restored = pickle.loads(pickle.dumps(x, protocol))
        assert_same(restored, x)
        assert (restored.data_ptr % 64, restored.readonly) == (0, False)


def test_pickle_out_of_band():
    x, buffers = vmmem.array(np.arange(100_000)), []
    data = pickle.dumps(x, 5, buffer_callback=buffers.append)
    assert len(data) < 200
    assert pickle.loads(data, buffers=buffers).data_ptr == x.data_ptr
    assert_same(pickle.loads(data, buffers=[bytes(buffers[0])]), x)
    for damaged in (bytes(buffers[0])[:-8], bytes(buffers[0]) + b"?"):
        with pytest.raises(ValueError, match="bytes"):
            pickle.loads(data, buffers=[damaged])


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_copy_module(duplicate):
    x = vmmem.array(VALUES)
    array, storage = duplicate(x), duplicate(x.storage)
    assert len({x.data_ptr, array.data_ptr, storage.data_ptr}) == 3
    assert_same(array, x)
    assert_same(storage.alloc_ndarray(0, x.shape, x.dtype), x)


def test_pickles_of_format_1_still_load():
    stored = io.BytesIO((TESTS / "data/arrays-format-1.pickle").read_bytes())
    for _protocol in (2, 5):
        arrays, storage = pickle.load(stored)
        for restored, original in zip(arrays, samples(), strict=True):
            assert_same(restored, original)
        assert bytes(storage.alloc_ndarray(0, 3, "uint8")) == b"abc"


def test_a_later_format_is_refused():
    restore, (_, *fields) = vmmem.zeros(1).__reduce_ex__(4)
    with pytest.raises(ValueError, match="format 2"):
        restore(2, *fields)
