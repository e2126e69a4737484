"""Dask, like other tools, asks sys.getsizeof about a type that it does not know."""

import importlib
import sys

import numpy as np
import pytest
from support import KIB, MIB

import vmmem


@pytest.fixture(params=["sys", pytest.param("dask", marks=pytest.mark.peers)])
def sizeof(request):
    return (
        sys.getsizeof if request.param == "sys" else importlib.import_module("dask.sizeof").sizeof
    )


def test_arrays_and_storages_count_their_bytes(sizeof):
    array = vmmem.empty(25 * MIB, "float32")
    part = array.storage.alloc_ndarray(0, 2 * MIB, "int4")
    broadcast = vmmem.from_dlpack(np.ndarray((50, MIB), "uint8", bytearray(MIB), strides=(0, 1)))
    sizes = [sizeof(each) for each in (array, array.storage, part, broadcast)]
    assert sizes == pytest.approx([100 * MIB, 100 * MIB, MIB, MIB], abs=KIB)


def test_a_detached_storage_has_no_bytes(sizeof, pool):
    storage = pool.storage(MIB)
    pool.free(storage.detach())
    assert sizeof(storage) < KIB
