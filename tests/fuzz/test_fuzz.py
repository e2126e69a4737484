"""A short, seeded run of each fuzz target. `make fuzz` runs them long, guided by coverage."""

import random

import pytest
from fuzz_targets import TARGETS

import vmmem


@pytest.mark.parametrize("name", TARGETS)
def test_target(name):
    generator = random.Random(0)
    for _ in range(5000):
        data = generator.randbytes(generator.choice([1, 2, 3, 5, 26, 26]))
        TARGETS[name](data)


def test_an_empty_packed_array_that_could_not_be_unpacked():
    TARGETS["dlpack"](bytes.fromhex("fe0800ffff0a0100000039"))
    with pytest.raises(vmmem.InvalidValueError, match="too large"):
        vmmem.empty((0, 2**62), "int4x2")
    with pytest.raises(vmmem.ExchangeError, match="one dimension too many"):
        vmmem.empty((1,) * 64, "int4x3").numpy()
