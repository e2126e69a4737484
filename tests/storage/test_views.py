"""Indexing, reshape and strided alloc_ndarray, with NumPy as the reference."""

import copy
import gc
import math
import pickle
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import vmmem
from vmmem.storage import copies

quickly = settings(max_examples=100, deadline=None, database=None)
shapes = npst.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=6)


def counting(shape, dtype="int32"):
    return vmmem.array(np.arange(math.prod(shape)).reshape(shape), dtype)


def assert_same_view(ours, expected):
    assert isinstance(ours, vmmem.NDArray)
    np.testing.assert_array_equal(np.asarray(ours), expected, strict=True)
    assert (ours.nbytes, ours.is_contiguous) == (expected.nbytes, expected.flags.c_contiguous)
    assert 0 <= ours.offset <= ours.storage.nbytes
    if expected.size:
        assert ours.data_ptr == expected.ctypes.data


def numpy_view(values, index):
    """An Ellipsis makes NumPy give a view where it would give a scalar."""
    items = index if isinstance(index, tuple) else (index,)
    return values[items if ... in items else (*items, ...)]


@quickly
@given(shapes, st.data())
def test_indexing_twice_matches_numpy(shape, data):
    ours = counting(shape)
    expected = np.asarray(ours)
    for _ in range(2):
        index = data.draw(npst.basic_indices(ours.shape, allow_newaxis=True))
        ours, expected = ours[index], numpy_view(expected, index)
        assert_same_view(ours, expected)


positions = st.integers(-7, 7) | st.sampled_from([2**63 - 1, -(2**63), 2**70, -(2**70)])
bounds = st.none() | positions
items = st.integers(-7, 7) | st.builds(slice, bounds, bounds, bounds) | st.sampled_from([None, ...])


@quickly
@given(shapes, st.lists(items, max_size=4).map(tuple))
def test_any_index_gives_numpys_view_or_numpys_error(shape, index):
    ours = counting(shape)
    try:
        expected = numpy_view(np.asarray(ours), index)
    except (IndexError, ValueError):
        with pytest.raises((IndexError, ValueError)) as caught:
            ours[index]
        assert isinstance(caught.value, vmmem.Error)
    else:
        assert_same_view(ours[index], expected)


@pytest.mark.parametrize(
    ("index", "error", "message"),
    [
        (3, IndexError, "index 3 is out of bounds for axis 0 with size 3"),
        ((0, -5), IndexError, "index -5 is out of bounds for axis 1 with size 4"),
        (2**70, IndexError, "out of bounds"),
        ((0, 0, 0), IndexError, "array is 2-dimensional, but 3 were indexed"),
        ((0,) * 1000, IndexError, "too many indices"),
        ((..., 0, ...), IndexError, "single ellipsis"),
        ((None,) * 63, IndexError, "65 dimensions"),
        (slice(None, None, 0), ValueError, "step cannot be zero"),
        (slice(1.0), TypeError, "slice indices must be integers"),
        *(
            (index, IndexError, "only integers, slices")
            for index in ([0], np.array([0]), (0, (1,)), True, np.True_, np.array(True), 1.0, "a")
        ),
    ],
)
def test_a_bad_index_is_explained(index, error, message):
    with pytest.raises(error, match=message) as caught:
        counting((3, 4))[index]
    assert isinstance(caught.value, vmmem.Error)


def test_anything_with_index_is_an_integer():
    x = counting((3, 4))
    assert x[np.int8(1), np.array(-1)].numpy() == 7
    assert x[np.uint64(1) :, : np.int16(1)].numpy().tolist() == [[4], [8]]


def test_the_most_dimensions():
    x = vmmem.zeros((1,) * 64)
    assert x[(None,) * 64 + (0,) * 64 + (...,)].shape == x.shape


def test_a_stride_that_leads_nowhere_is_row_major():
    x = counting((3, 4))
    assert x[:: -(2**62), None].strides == (4, 4, 1)
    assert x[::-1, :0].strides == (1, 1)
    assert x.storage.alloc_ndarray(0, (1, 2), "int32", (-(2**63), 3)).strides == (2, 3)


def test_length_iteration_and_truth():
    x = counting((3, 2))
    assert len(x) == 3
    assert [row.numpy().tolist() for row in x] == [[0, 1], [2, 3], [4, 5]]
    assert [row.offset for row in reversed(x)] == [16, 8, 0]
    assert list(x[:0]) == []
    for use in (len, iter, reversed):
        with pytest.raises(TypeError, match="no dimensions"):
            use(x[0, 0])
    with pytest.raises(TypeError):
        _ = 1 in x
    assert all([x, x[:0], x[0, 0]])


def test_a_view_keeps_the_block_and_its_flag(pool, no_gc):
    view = pool.empty((4, 4))[1:, ::-1].reshape(3, 2, 2)
    assert pool.stats().live_bytes == 64
    with pytest.raises(ValueError, match="1 view"):
        view.storage.detach()
    del view
    gc.collect()  # the traceback
    assert pool.stats().live_bytes == 0

    values = np.arange(4)
    storage = vmmem.Storage.from_pointer(values.ctypes.data, 32, "cpu", readonly=True)
    x = storage.alloc_ndarray(24, 4, "int64", -1)
    assert x[1:].readonly
    assert x.reshape(2, 2).readonly
    with pytest.raises(ValueError, match="read-only"):
        x[0] = 1


def test_lanes_belong_to_the_element():
    values = np.arange(24, dtype=np.int16).reshape(2, 4, 3)
    x = vmmem.array(values, "int16x3")
    np.testing.assert_array_equal(np.asarray(x[::-1, 1::2]), values[::-1, 1::2])
    np.testing.assert_array_equal(x.reshape(-1)[5].numpy(), values[1, 1])
    with pytest.raises(IndexError, match="too many"):
        x[0, 0, 0]
    pairs = vmmem.array(values[..., :2] % 16, "uint4x2")
    np.testing.assert_array_equal(pairs[:, ::-3].numpy(), values[:, ::-3, :2] % 16)


def test_a_packed_view_is_contiguous_and_starts_on_a_byte():
    x = counting((4, 3), "uint4")
    assert x[2].numpy().tolist() == [6, 7, 8]
    assert x.reshape(2, -1)[1, None, 2:5].numpy().tolist() == [[8, 9, 10]]
    assert x[1:1].shape == (0, 3)
    x[2] = [1, 1, 1]
    assert x[2:].numpy().tolist() == [[1, 1, 1], [9, 10, 11]]
    with pytest.raises(ValueError, match=r"must start on a byte.* element 3"):
        x[1]
    for make in (lambda: x[:, :2], lambda: x.storage.alloc_ndarray(0, 2, "uint4", 2)):
        with pytest.raises(ValueError, match="packed uint4 must be contiguous"):
            make()


@st.composite
def shapes_of_size(draw, size):
    if size == 0:
        return tuple(draw(st.permutations([0, *draw(st.lists(st.integers(0, 3), max_size=2))])))
    shape = []
    for _ in range(draw(st.integers(0, 4))):
        shape.append(draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0])))
        size //= shape[-1]
    return (*shape, size)


@quickly
@given(st.lists(st.sampled_from([1, 2, 4, 6]), max_size=4), st.data())
def test_reshape_works_exactly_when_numpy_needs_no_copy(shape, data):
    cuts = st.sampled_from(np.s_[:, :, :, ::2, ::-1, :3, :1, :0])
    ours = counting(shape)[tuple(data.draw(cuts) for _ in shape)]
    new_shape = data.draw(shapes_of_size(ours.size))
    expected = np.asarray(ours).reshape(new_shape)
    if ours.size and not np.shares_memory(expected, np.asarray(ours)):
        with pytest.raises(vmmem.InvalidValueError, match="would need a copy"):
            ours.reshape(new_shape)
    else:
        assert_same_view(ours.reshape(new_shape), expected)


def test_the_ways_to_give_a_new_shape():
    x = counting((3, 4))
    for shape in [(-1, 6), ((2, -1),), ([2, 6],), (np.int8(2), 6), (np.array([2, 6]),)]:
        assert x.reshape(*shape).shape == (2, 6)
    assert x[:1, :1].reshape(()).shape == ()
    assert x[:0].reshape(-1, 2).shape == (0, 2)
    repeated = x.storage.alloc_ndarray(0, (2, 3, 4), "int32", (0, 0, 1))
    assert repeated.reshape(6, 2, 2).strides == (0, 2, 1)


@pytest.mark.parametrize(
    ("size", "shape", "error"),
    [
        *((12, shape, ValueError) for shape in [(5,), (-1, 5), (-1, -1), (-3, -4), (2**62, 4, 3)]),
        *((0, shape, ValueError) for shape in [(0, -1), (0, 2**62, 2**62), (2**64,), (0,) * 65]),
        *((12, shape, TypeError) for shape in [(), (12.0,), ((3,), 4), (None,), (True, 12)]),
    ],
)
def test_a_bad_new_shape_is_refused(size, shape, error):
    with pytest.raises(error, match="shape") as caught:
        vmmem.empty(size).reshape(*shape)
    assert isinstance(caught.value, vmmem.Error)


strides = st.integers(-9, 9) | st.sampled_from([2**61, 2**62, -(2**62), 2**63 - 1, -(2**63)])


@quickly
@given(st.integers(0, 26), st.lists(st.tuples(st.integers(0, 5), strides), max_size=3))
def test_a_strided_view_is_accepted_exactly_if_its_elements_fit(first, dimensions):
    storage = counting((24,)).storage
    shape, steps = (tuple(dimension[part] for dimension in dimensions) for part in (0, 1))
    places = [first + sum(map(int.__mul__, index, steps)) for index in np.ndindex(shape)]
    if first <= 24 and all(0 <= place < 24 for place in places):
        view = storage.alloc_ndarray(4 * first, shape, "int32", strides=steps)
        assert (view.shape, view.numpy().ravel().tolist()) == (shape, places)
    else:
        with pytest.raises(vmmem.InvalidValueError, match="does not fit"):
            storage.alloc_ndarray(4 * first, shape, "int32", strides=steps)


def test_the_bounds_of_a_strided_view_are_exact(pool):
    storage = pool.storage(39)
    assert storage.alloc_ndarray(32, (2**40, 5), "int32", (0, -2)).nbytes == 20 * 2**40
    for offset, shape, steps, error, message in [
        (28, 5, -2, ValueError, "does not fit"),
        (4, 5, 2, ValueError, "does not fit"),
        (36, 5, 0, ValueError, "does not fit"),
        (0, (2, 2), (2**63 - 1, 2**63 - 1), ValueError, "does not fit"),
        (0, (2**40, 2**40), (0, 0), ValueError, "too large"),
        (0, 2, 2**63, ValueError, "strides .* too large"),
        (0, (2, 2), (1,), ValueError, "do not match a shape of 2"),
        (0, 2, (1.0,), TypeError, "strides must be"),
        (2, 2, 2, ValueError, "offset 2 is misaligned"),
    ]:
        with pytest.raises(error, match=message):
            storage.alloc_ndarray(offset, shape, "int32", steps)


def test_misalignment_is_blamed_on_its_cause():
    x = vmmem.zeros(64, "uint8")
    odd = vmmem.Storage.from_pointer(x.data_ptr + 1, 63, "cpu", owner=x)
    for make in (
        lambda: odd.alloc_ndarray(4, 2, "float32"),
        lambda: odd.alloc_ndarray(4, 2, "float32", 2),
        lambda: odd.alloc_ndarray(0, 8, "uint8").view(2, "float32"),
    ):
        with pytest.raises(ValueError, match=f"storage's address {odd.data_ptr:#x} is misaligned"):
            make()
    with pytest.raises(ValueError, match=f"array's address {x.data_ptr + 2:#x} is misaligned"):
        x[2:].view(2, "float32")
    assert odd.alloc_ndarray(3, 2, "float32").data_ptr == x.data_ptr + 4


def test_a_misaligned_import_can_be_indexed():
    values = np.zeros(17, np.uint8)[1:].view(np.int32)
    values[:] = range(4)
    assert vmmem.from_dlpack(values).reshape(2, 2)[:, 1].numpy().tolist() == [1, 3]


@pytest.mark.parametrize("dtype", ["int32", "bfloat16"])
@pytest.mark.parametrize("index", np.s_[1, ::-1, (..., slice(None, None, -1)), (0, None), :0])
def test_assignment_broadcasts_as_numpy_does(dtype, index):
    x = counting((3, 4), dtype)
    expected = x.numpy()
    for values in (
        7,
        [1, 2, 3, 4],
        np.arange(4).reshape(1, 1, 4),
        x[2],
        x[None, None, 1, 1],
        x[0, ::-1],
    ):
        expected[index] = values.numpy() if isinstance(values, vmmem.NDArray) else values
        x[index] = values
        np.testing.assert_array_equal(x.numpy(), expected)


def test_assignment_to_lanes_and_packed_values():
    x = vmmem.zeros((2, 2), "int8x3")
    x[0], x[1] = [1, 2, 3], 4
    x[:, 1] = x[0, 0]
    assert x.numpy().tolist() == [[[1, 2, 3]] * 2, [[4, 4, 4], [1, 2, 3]]]
    packed = counting((8,), "uint4")
    packed[:3], packed[4:7] = 9, packed[6]
    assert packed.numpy().tolist() == [9, 9, 9, 3, 6, 6, 6, 7]


def test_a_refused_assignment_changes_nothing():
    x = counting((3, 4))
    for values, error, message in [
        ([1, 2], ValueError, r"shape \(2,\)"),
        (x, ValueError, r"shape \(3, 4\)"),
        (x[:0], ValueError, r"shape \(0, 4\)"),
        (np.ones(3, np.int32), ValueError, r"shape \(3,\)"),
        (vmmem.zeros(4, "uint32"), ValueError, "dtype uint32"),
        (np.ones(4, np.float32), TypeError, "float32"),
        (1.5, TypeError, "float64"),
        (2**40, ValueError, "out of bounds"),
    ]:
        with pytest.raises(error, match=message):
            x[1] = values
    with pytest.raises(TypeError, match="delete"):
        del x[0]
    with pytest.raises(ValueError, match="shape"):
        x.copyfrom(x[0])
    assert x.numpy().ravel().tolist() == list(range(12))


def test_a_single_value_converts_to_a_number():
    digits = vmmem.array(list(b"12"), "uint8")
    assert (int(digits[0]), float(digits[1])) == (49, 50.0)
    assert complex(vmmem.array(1 + 2j)) == 1 + 2j
    assert (float(vmmem.array(1.5, "bfloat16")), int(vmmem.array(-2, "int4"))) == (1.5, -2)
    assert np.array(list(digits)).tolist() == [49, 50]
    assert vmmem.array(list(vmmem.array([True, False]))).numpy().tolist() == [True, False]
    for several in (digits, digits[:1], vmmem.zeros((), "int8x2")):
        with pytest.raises(vmmem.InvalidTypeError, match="not a single value"):
            int(several)


def test_an_array_is_not_taken_for_a_list():
    x = counting((2, 3))
    assert type(np.reshape(x, (3, 2))) is np.ndarray
    assert np.array([x, x[::-1]]).tolist() == [[[0, 1, 2], [3, 4, 5]], [[3, 4, 5], [0, 1, 2]]]
    elsewhere = vmmem.Storage.from_pointer(4096, 16, "12:1").alloc_ndarray(0, 4, "float32")
    for unreadable in (elsewhere[::2], vmmem.zeros(4, "int4")):
        for data in (unreadable, [unreadable, unreadable]):
            with pytest.raises(vmmem.ExchangeError):
                np.asarray(data)
    with pytest.raises(TypeError, match="shape"):
        vmmem.empty(x[0, :0])


@pytest.mark.parametrize("dtype", ["int32", "bfloat16"])
@pytest.mark.parametrize("index", np.s_[1, ::-1, (..., slice(3, 0, -2)), (1, 2, ...), 3:])
def test_a_view_can_be_shared_copied_and_pickled(dtype, index):
    x = counting((3, 4), dtype)
    view, expected = x[index], x.numpy()[index]
    for same in (
        view,
        view.copyto("cpu"),
        vmmem.array([view])[0],
        vmmem.from_dlpack(view.__dlpack__()),
        copy.deepcopy(view),
        pickle.loads(pickle.dumps(view, 5)),
    ):
        np.testing.assert_array_equal(same.numpy(), expected, strict=True)
    assert sys.getsizeof(view) - sys.getsizeof(x[:0]) == expected.nbytes
    if dtype == "int32":
        assert memoryview(view).tolist() == expected.tolist()
        assert bytes(view) == expected.tobytes()


@pytest.mark.parametrize("wrap", [np.asarray, vmmem.from_dlpack])
def test_a_small_copy_runs_no_python_code_of_the_general_one(monkeypatch, wrap):
    monkeypatch.delattr(copies, "_import_if_tensor")
    cache, keys = (
        vmmem.zeros((3, 5, 2, 4), "int32"),
        np.arange(1, 49, dtype=np.int32).reshape(3, 4, 4),
    )
    expected = cache.numpy()
    for position, part in enumerate(np.s_[:2, ::-2]):
        cache[::-1, position], expected[::-1, position] = wrap(keys[:, part]), keys[:, part]
    np.testing.assert_array_equal(cache, expected)
