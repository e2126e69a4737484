import pickle

import ml_dtypes
import numpy as np
import pytest
from support import run_python

import vmmem
from vmmem.dtypes import SCALARS

NUMPY = [
    "bool",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "float16",
    "float32",
    "float64",
]
NUMPY += ["complex64", "complex128"]


@pytest.mark.parametrize("name", NUMPY)
def test_numpy_s_types_in_every_spelling(name):
    expected = np.dtype(name)
    for spelling in (name, expected, expected.type, expected.str, vmmem.DataType(name)):
        x = vmmem.zeros(3, spelling)
        assert x.dtype == name
        assert x.dtype == expected
        assert expected == x.dtype
        assert np.asarray(x).dtype == np.dtype(x.dtype) == expected
        assert x.nbytes == 3 * expected.itemsize


def test_torch_s_dtypes_are_known_by_name():
    def like_torch(name):
        return type("dtype", (), {"__module__": "torch", "__repr__": lambda _: f"torch.{name}"})()

    for name, expected in [("bfloat16", "bfloat16"), ("float4_e2m1fn_x2", "float4_e2m1fnx2")]:
        assert vmmem.empty(1, like_torch(name)).dtype == expected
        assert like_torch(name) == vmmem.DataType(expected) != like_torch("float16")
    for name in ("int4", "qint8"):
        with pytest.raises(vmmem.InvalidValueError, match=f"torch.{name} is not supported"):
            vmmem.empty(1, like_torch(name))


def test_data_type():
    dtype = vmmem.DataType("float32x4")
    assert (dtype.code, dtype.bits, dtype.lanes, dtype.scalar) == (2, 32, 4, "float32")
    assert {dtype: 1}["float32x4"] == 1
    assert dtype != np.float32
    assert dtype != np.dtype(object)
    assert pickle.loads(pickle.dumps(dtype)) == dtype
    assert [vmmem.DataType(t) for t in (float, int, "int8x1")] == ["float64", "int64", "int8"]
    assert vmmem.DataType(ml_dtypes.bfloat16) == np.dtype(ml_dtypes.bfloat16)


@pytest.mark.parametrize("name", sorted(SCALARS.keys() - set(NUMPY)))
def test_other_types_convert_through_ml_dtypes(name):
    scalar = getattr(ml_dtypes, name)
    bits = vmmem.DataType(name).bits
    patterns = np.arange(35) * 37 % 2**bits
    values = patterns.astype(f"uint{max(bits, 8)}").view(scalar).reshape(5, 7)
    x = vmmem.array(values)
    assert (x.dtype, x.nbytes) == (name, -(-35 * bits // 8))
    for result in (x.numpy(), x.copyto("cpu").numpy(), x.__array__(copy=True)):
        assert (result.dtype, result.shape) == (values.dtype, values.shape)
        assert result.tobytes() == values.tobytes()
    if bits >= 8:
        view = np.asarray(x)
        assert (view.dtype, view.ctypes.data) == (values.dtype, x.data_ptr)
    else:
        with pytest.raises(BufferError, match=r"packed; numpy\(\)"):
            np.asarray(x)


def test_packed_values_fill_the_lowest_bits_first():
    assert bytes(vmmem.array([1, 2, -1], "int4").view(2, "uint8")) == b"\x21\x0f"
    pairs = vmmem.array([[1, 2], [3, 4]], "uint4x2")
    assert (pairs.shape, bytes(pairs.view(2, "uint8"))) == ((2,), b"\x21\x43")
    assert pairs.numpy().tolist() == [[1, 2], [3, 4]]
    assert vmmem.empty((0, 3), "int4").numpy().shape == (0, 3)


@pytest.mark.parametrize("dtype", ["float32x4", "bfloat16x4"])
def test_lanes_are_a_last_axis(dtype):
    x = vmmem.array(np.arange(8).reshape(2, 4), dtype)
    assert (x.shape, x.strides) == ((2,), (1,))
    assert np.asarray(x).tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]
    with pytest.raises(ValueError, match="last axis of 4"):
        vmmem.array([1, 2, 3], dtype)


@pytest.mark.parametrize(
    "dtype",
    ["float33", "", "float32x0", "int8x65536", ">f4", "U3", "M8[s]", "i4,i4", "(2,)f4", object, 3],
)
def test_an_unknown_dtype_is_named(dtype):
    with pytest.raises((ValueError, TypeError), match="dtype") as caught:
        vmmem.empty(1, dtype)
    assert isinstance(caught.value, vmmem.Error)
    assert repr(dtype) in str(caught.value)


def test_without_ml_dtypes_only_conversion_is_missing():
    run_python("""
        import pickle, pytest
        sys.modules["ml_dtypes"] = None
        x = pickle.loads(pickle.dumps(vmmem.zeros(4, "bfloat16").copyto("cpu")))
        assert bytes(x.view(8, "uint8")) == bytes(8)
        for convert in (np.asarray, np.array, vmmem.NDArray.numpy):
            with pytest.raises(vmmem.ExchangeError, match="ml_dtypes"):
                convert(x)
    """)
