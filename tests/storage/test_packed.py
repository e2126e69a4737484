"""Types of under 8 bits."""

import random

import ml_dtypes
import numpy as np
import pytest
from dlpack_structs import Handmade
from support import MIB, run_python

import vmmem
from vmmem.dtypes import SCALARS

PACKED = [name for name, scalar in SCALARS.items() if scalar.bits < 8]
DEVICES = ["cpu", *(pytest.param(name, marks=pytest.mark.cuda) for name in ("pinned", "cuda"))]


def bits_of(raw):
    return np.unpackbits(raw, bitorder="little")


def values_in(bits, dtype):
    """The values that a row of bits holds, with one byte for each."""
    rows = bits.reshape(-1, dtype.bits)
    patterns = np.packbits(rows, axis=1, bitorder="little").reshape(-1)
    return patterns.view(getattr(ml_dtypes, dtype.scalar))


@pytest.mark.parametrize("device", DEVICES)
def test_a_copy_changes_only_the_bits_of_its_target(device):
    for seed in range(600):
        dice = random.Random(seed)
        dtype = vmmem.DataType(f"{dice.choice(PACKED)}x{dice.choice([1, 1, 2, 3])}")
        count = dice.randrange(12)
        width = count * dtype.lanes * dtype.bits
        to, start = dice.randrange(4), dice.randrange(4)
        before = np.frombuffer(dice.randbytes(32), np.uint8)
        memory = vmmem.array(before, device=device)

        expected = bits_of(before)
        moved = expected[8 * start :][:width].copy()
        expected[8 * to :][:width] = moved
        view = memory.view(count, dtype, start)
        values = values_in(moved, dtype).reshape(view.numpy().shape)
        assert view.numpy().tobytes() == values.tobytes(), seed

        sources = [view, view.copyto("cpu"), values, values[::-1].copy()[::-1]]
        src = dice.choice([*sources, values.tolist()] if count else sources)
        stream = vmmem.Stream() if device != "cpu" and dice.random() < 0.5 else None
        memory.view(count, dtype, to).copyfrom(src, stream=stream)
        assert bits_of(memory.numpy()).tolist() == expected.tolist(), seed


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["uint1", "int2", "int4", "float6_e2m3fn"])
def test_arrays_of_several_pieces(name, device):
    dtype, shape = vmmem.DataType(name), (1001, 801)
    bits = np.random.default_rng(0).integers(0, 2, 1001 * 801 * dtype.bits, np.uint8)
    values = values_in(bits, dtype).reshape(shape)
    for data in (values, np.asfortranarray(values), values.astype(np.float32)):
        x = vmmem.array(data, dtype, device)
        packed = x.view(x.nbytes, "uint8").numpy()
        assert np.array_equal(packed, np.packbits(bits, bitorder="little"))
        assert x.numpy().tobytes() == values.tobytes()


def test_strided_elements_of_whole_bytes():
    memory = np.full(5, 0xFF, np.uint8)
    made = Handmade((3,), (2,), data=memory.ctypes.data, code=1, bits=4, lanes=2)
    x = vmmem.from_dlpack(made.capsule).copyfrom([[1, 2], [3, 4], [5, 6]])
    assert memory.tolist() == [0x21, 0xFF, 0x43, 0xFF, 0x65]
    assert x.numpy().tolist() == [[1, 2], [3, 4], [5, 6]]
    del x


@pytest.mark.parametrize("name", [name for name in SCALARS if "int" in name])
def test_an_integer_out_of_range_is_refused(name):
    bits = SCALARS[name].bits
    lowest = 0 if name.startswith("u") else -(2 ** (bits - 1))
    highest = lowest + 2**bits - 1
    x = vmmem.array([lowest, highest], name)
    for wrong in (lowest - 1, highest + 1, highest + 256, -(2**70)):
        for data in ([0, wrong], (wrong, 0), range(wrong, wrong + 2), wrong):
            with pytest.raises(vmmem.InvalidValueError, match="data"):
                vmmem.array(data, name)
            with pytest.raises(vmmem.InvalidValueError, match="cannot read src"):
                x.view(np.shape(data)).copyfrom(data)
        with pytest.raises(vmmem.InvalidValueError, match="data"):
            vmmem.array(np.array([[wrong, 0.0]], object), f"{name}x2")
    assert x.numpy().tolist() == [lowest, highest]


def test_an_array_is_cast_as_numpy_casts_it():
    for name, expected in [("int8", -123), ("int4", 5)]:
        assert vmmem.array(np.array([133]), name).numpy().tolist() == [expected]
        assert vmmem.empty(1, name).copyfrom(np.array([133])).numpy().tolist() == [expected]


@pytest.mark.parametrize(
    ("statement", "result_mib"),
    [
        ("packed.numpy()", 64),
        ("vmmem.array(values, 'int4')", 32),
        ("packed.copyfrom(values)", 0),
        ("packed.view((8192, 8192)).copyfrom(values.reshape(8192, 8192).T)", 0),
    ],
)
def test_conversion_needs_little_more_memory_than_its_result(statement, result_mib):
    growth = run_python(f"""
        values = np.ones(64 * MIB, np.int8)
        packed = vmmem.empty(64 * MIB, "int4")
        np.asarray(packed.view(32 * MIB, "uint8"))[:] = 1
        before = process_bytes("VmRSS")
        {statement}
        print(process_bytes("VmHWM") - before)
    """)
    assert int(growth) < (result_mib + 12) * MIB
