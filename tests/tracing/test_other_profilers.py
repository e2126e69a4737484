"""What tracemalloc and Memray see of vmmem's memory."""

import importlib
import sys
import tracemalloc

import numpy as np
import pytest
from support import MIB, run

import vmmem

DOMAIN = 0x766D656D


@pytest.fixture
def traced():
    def traced():
        snapshot = tracemalloc.take_snapshot().filter_traces(
            [tracemalloc.DomainFilter(True, DOMAIN)]
        )
        return sorted(trace.size for trace in snapshot.traces)

    tracemalloc.start()
    yield traced
    left = traced()
    tracemalloc.stop()
    assert left == []


def test_tracemalloc_has_an_array_s_size_and_line(traced, allocator):
    array, line = allocator.empty(100 * MIB, "uint8"), sys._getframe().f_lineno
    largest = tracemalloc.take_snapshot().statistics("lineno")[0]
    assert (largest.traceback[0].filename, largest.traceback[0].lineno) == (__file__, line)
    assert traced() == [array.nbytes]


def test_tracemalloc_counts_a_block_once_for_as_long_as_anything_holds_it(traced, pool):
    array = pool.empty(1000, "uint8")
    holders = [array[10:], array.storage, np.from_dlpack(array), memoryview(array)]
    holders.append(vmmem.from_dlpack(np.asarray(array)))
    del array
    for index in 4, 3, 1, 0, 0:
        assert traced() == [1000]
        del holders[index]
    assert traced() == []


def test_tracemalloc_follows_buffers_and_growth(traced, pool):
    freed, adopted = pool.alloc(10), pool.alloc(20)
    growing = pool.storage(30, max_nbytes=MIB)
    assert traced() == [10, 20, 30]
    pool.free(freed)
    growing.resize(4000)
    storage = vmmem.Storage(adopted)
    assert traced() == [storage.nbytes, 4000]


def test_tracemalloc_leaves_out_devices_and_does_not_count_numpy_twice(traced, pool):
    with vmmem.integrations.numpy.install(pool):
        kept = np.ones(100), vmmem.empty(5, "uint8", "cuda"), vmmem.empty(7, "uint8", "pinned")
    assert traced() == [kept[2].nbytes]


@pytest.mark.peers
def test_memray_counts_no_empty_addresses(tmp_path):
    code = "import vmmem, numpy; x = vmmem.zeros(100 * 2**20, 'uint8'); y = numpy.ones(2**22)"
    run(sys.executable, "-m", "memray", "run", "-o", tmp_path / "out.bin", "-c", code)
    blocks = importlib.import_module("memray").FileReader(tmp_path / "out.bin")
    sizes = [
        block.size
        for block in blocks.get_high_watermark_allocation_records()
        if block.stack_trace() and block.stack_trace()[0][0] in ("<module>", "ones")
    ]
    assert 32 * MIB <= sum(sizes) < 64 * MIB
