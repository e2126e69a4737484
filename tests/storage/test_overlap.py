"""A copy gives the same result as if its source had been copied first."""

import math
import random
import tracemalloc

import numpy as np
import pytest
from dlpack_structs import Handmade
from support import MIB, bytes_at

import vmmem

NBYTES = 256
DTYPES = ["int8", "uint8", "int16", "int32", "int64", "float32", "float64"]
ROUTES = ["ndarray", "tensor", "numpy", "buffer", "list"]

# Where the memory is, and the device names by which a view may know it.
PLACES = [
    pytest.param("cpu", ["cpu"], id="cpu"),
    pytest.param("pinned", ["cpu", "pinned", "cuda"], id="pinned", marks=pytest.mark.cuda),
    pytest.param("cuda", ["cuda"], id="cuda", marks=pytest.mark.cuda),
]


class Tensor:
    """Another library's tensor."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class Layout:
    """A random place for an array within NBYTES. Its strides are in elements."""

    def __init__(self, dice, shape, dtype, contiguous, may_repeat):
        self.shape, self.dtype = shape, np.dtype(dtype)
        while True:
            if contiguous:
                self.strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
            else:
                self.strides = [dice.randint(-6, 6) for _ in shape]
            starts = [self.dtype.itemsize * np.dot(at, self.strides) for at in np.ndindex(shape)]
            room = NBYTES - self.dtype.itemsize - (max(starts) - min(starts))
            if room >= 0 and (may_repeat or len(set(starts)) == len(starts)):
                break
        self.offset = int(dice.randint(0, min(room, 24)) - min(starts))
        if dice.random() < 0.8:
            self.offset -= self.offset % self.dtype.itemsize

    def in_numpy(self, memory):
        strides = [stride * self.dtype.itemsize for stride in self.strides]
        return np.ndarray(self.shape, self.dtype, memory, self.offset, strides)

    def in_vmmem(self, memory, device):
        dtype = vmmem.DataType(self.dtype)
        self.producer = Handmade(
            self.shape,
            self.strides,
            data=memory.data_ptr + self.offset,
            device_type=getattr(vmmem, device)().type,
            code=dtype.code,
            bits=dtype.bits,
        )
        return vmmem.from_dlpack(self.producer.capsule)


def copy_within(memory, names, dice):
    """One random copy. Returns whether its two sides shared a byte."""
    target_name, src_name = dice.choice(names), dice.choice(names)
    route = dice.choice(ROUTES[:2] if memory.device == vmmem.cuda() else ROUTES)
    shape = dice.choice([(), (7,), (12,), (3, 4), (1, 5), (2, 3, 2)])
    src_dtype = dice.choice(DTYPES)
    allowed = [name for name in DTYPES if "float" in name or "int" in src_dtype]
    dtype = src_dtype if route == "ndarray" or dice.random() < 0.4 else dice.choice(allowed)
    target = Layout(dice, shape, dtype, dice.random() < 0.4, False)
    src = Layout(dice, shape, src_dtype, dice.random() < 0.4, True)

    # No byte is above 63, so that every float is finite, in float32 too.
    expected = np.array([dice.randrange(64) for _ in range(NBYTES)], np.uint8)
    memory.copyfrom(expected)
    target.in_numpy(expected)[...] = src.in_numpy(expected).copy()

    if route in ("ndarray", "tensor"):
        given = src.in_vmmem(memory, src_name)
        given = given if route == "ndarray" else Tensor(given)
    else:
        given = src.in_numpy(bytes_at(memory.data_ptr, NBYTES))
        if route == "buffer":
            given = memoryview(given)
        elif route == "list" and len(shape) > 1:
            given = list(given)
    stream = vmmem.Stream() if target_name == "cuda" and dice.random() < 0.5 else None
    view = target.in_vmmem(memory, target_name).copyfrom(given, stream=stream)
    del view, given  # which waits for a queued copy, and calls the producers' deleters
    assert memory.numpy().tolist() == expected.tolist()
    return np.shares_memory(target.in_numpy(expected), src.in_numpy(expected))


@pytest.mark.parametrize(("place", "names"), PLACES)
def test_random_copies_within_one_block(place, names):
    memory, overlapping = vmmem.empty(NBYTES, "uint8", place), 0
    for seed in range(1500):
        try:
            overlapping += copy_within(memory, names, random.Random(seed))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert 500 < overlapping < 1400


def test_spreading_and_widening_in_place():
    b = np.arange(12)
    vmmem.from_dlpack(b[::2]).copyfrom(vmmem.from_dlpack(b[:6]))
    assert b[::2].tolist() == [0, 1, 2, 3, 4, 5]

    x = vmmem.array(np.arange(8, dtype=np.int16))
    assert x.view(4, "int32").copyfrom(np.asarray(x)[:4]).numpy().tolist() == [0, 1, 2, 3]


def test_packing_in_place():
    values = np.random.default_rng(0).integers(0, 16, MIB, np.uint8)
    x = vmmem.array(values)
    packed = x.view(MIB, "uint4", MIB // 2).copyfrom(np.asarray(x))
    assert np.array_equal(packed.numpy(), values)


@pytest.mark.parametrize(
    ("target", "src"),
    [
        pytest.param(np.s_[:512], np.s_[512:], id="apart"),
        pytest.param(np.s_[:, :1024], np.s_[:, 1024:], id="side by side"),
        pytest.param(np.s_[:, ::2], np.s_[::-1, 1::2], id="interleaved"),
        pytest.param(np.s_[1:], np.s_[:-1], id="shifted"),
    ],
)
def test_the_source_is_copied_first_only_if_it_must_be(target, src):
    matrix = np.arange(1024 * 2048, dtype=np.int32).reshape(1024, 2048)
    for wrap in (np.asarray, vmmem.from_dlpack):
        expected = matrix[src].copy()
        assert peak_bytes(vmmem.from_dlpack(matrix[target]).copyfrom, wrap(matrix[src])) < MIB
        assert np.array_equal(matrix[target], expected)
        matrix += 1


def test_converting_a_tensor_needs_no_temporary_copy():
    src, target = vmmem.array(np.arange(MIB)), vmmem.empty(MIB, "float64")
    assert peak_bytes(target.copyfrom, Tensor(src)) < MIB
    assert np.array_equal(target, src)


def peak_bytes(function, argument):
    """NumPy reports its arrays to tracemalloc."""
    tracemalloc.start()
    try:
        function(argument)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
