"""The conformance suite: what holds for every allocator, on every backend."""

import copy
import random
import re

import numpy as np
import pytest
from support import KIB, MIB, EventfulBackend, MallocBackend, bytes_at, filled, holds, read, write

import vmmem

SIZES = [0, 1, 63, 64, 65, 4 * KIB, 5000, 64 * KIB, 64 * KIB + 1, MIB, 2 * MIB + 1, 35 * MIB]
BACKENDS = [
    pytest.param(("cpu", None), id="cpu"),
    pytest.param(("cuda:0", None), id="cuda", marks=pytest.mark.cuda),
    pytest.param(("cuda:2", None), id="cuda segments", marks=[pytest.mark.cuda, pytest.mark.sim]),
    pytest.param(("pinned", None), id="pinned", marks=pytest.mark.cuda),
    pytest.param(("cpu", MallocBackend), id="python"),
    pytest.param(("12:1", EventfulBackend), id="python with events"),
]


@pytest.fixture(params=BACKENDS)
def place(request):
    device, backend_class = request.param
    return {"device": device, "backend": backend_class and backend_class()}


@pytest.fixture(params=[vmmem.NaiveAllocator, vmmem.PooledAllocator], ids=["naive", "pooled"])
def allocator(request, place):
    allocator = request.param(**place)
    yield allocator
    allocator.check()


def can_zero(allocator):
    return allocator.device.type != 12


@pytest.mark.parametrize("nbytes", SIZES)
def test_a_block_is_counted_and_found(allocator, nbytes):
    buffer = allocator.alloc(nbytes)
    assert (buffer.size, buffer.device, buffer.data % 64) == (nbytes, allocator.device, 0)
    stats = allocator.stats()
    assert (stats.live_bytes, stats.live_blocks, stats.allocs) == (nbytes, 1, 1)
    assert allocator.used_memory == stats.reserved_bytes >= nbytes

    last = buffer.data + max(nbytes, 1) - 1
    for address in (buffer.data, buffer.data + nbytes // 2, last):
        assert allocator.owns(address)
        assert allocator.base_ptr(address) == buffer.data
    for address in (buffer.data - 1, last + 1):
        assert allocator.base_ptr(address) is None

    allocator.free(buffer)
    assert not allocator.owns(buffer.data)
    stats = allocator.stats()
    assert (stats.live_bytes, stats.frees, stats.peak_live_bytes) == (0, 1, nbytes)


def test_any_address_may_be_asked_about(allocator, pool):
    own, other = allocator.empty(100), pool.empty(100)
    for address in (0, -1, 1, 2**47, 2**64 - 1, 2**64 + own.data_ptr, id(pool), other.data_ptr):
        assert not allocator.owns(address)
    with pytest.raises(TypeError, match=r"ptr.*'x'"):
        allocator.owns("x")


@pytest.mark.parametrize("alignment", [1, 128, 2048, 4 * KIB, 64 * KIB, 2 * MIB, 8 * MIB])
def test_alignment(allocator, alignment):
    arrays = [allocator.empty(n, "uint8", alignment=alignment) for n in SIZES for _ in range(3)]
    minimum = 256 if allocator.device == vmmem.cuda(allocator.device.id) else 64
    assert all(array.data_ptr % max(alignment, minimum) == 0 for array in arrays)
    assert len({array.data_ptr for array in arrays}) == len(arrays)


@pytest.mark.parametrize("nbytes", SIZES[1:])
def test_zeroed_blocks_after_dirty_ones(allocator, nbytes):
    if not can_zero(allocator):
        with pytest.raises(vmmem.DeviceError, match=r"cannot zero .*12:1"):
            allocator.alloc(nbytes, zero=True)
        assert allocator.stats().allocs == 0
        return
    neighbours = []
    for _ in range(3):
        filled(allocator, nbytes + 3 * MIB, 0xFF)
        filled(allocator, nbytes, 0xFF)
        assert holds(allocator.empty(nbytes, "uint8", zero=True), 0)
        neighbours.append(filled(allocator, MIB + 4 * KIB, 7))
    assert all(holds(neighbour, 7) for neighbour in neighbours)


@pytest.mark.parametrize("seed", range(2))
def test_random_use_keeps_contents_and_exact_counters(allocator, seed):
    generator, live, peak = random.Random(seed), [], 0
    for step in range(2000):
        if live and generator.random() < len(live) / 150:
            buffer, mark = live.pop(generator.randrange(len(live)))
            assert (read(buffer.device, buffer.data, buffer.size) == mark).all()
            allocator.free(buffer)
        else:
            nbytes, zero = (
                int(2 ** generator.uniform(0, 22.5)),
                generator.random() < 0.2 and can_zero(allocator),
            )
            buffer = allocator.alloc(nbytes, 2 ** generator.randrange(14), zero=zero)
            assert not zero or not read(buffer.device, buffer.data, nbytes).any()
            write(buffer.device, buffer.data, np.full(nbytes, step % 255 + 1, np.uint8))
            live.append((buffer, step % 255 + 1))
        peak = max(peak, sum(buffer.size for buffer, _ in live))
        if step % 100 == 0:
            generator.choice([allocator.release, allocator.compact, allocator.stats])()
            allocator.check()
    assert allocator.stats().peak_live_bytes == peak
    for buffer, _ in live:
        allocator.free(buffer)
    allocator.release()
    assert allocator.stats()[:3] == (0, 0, 0)


def test_naive_reserves_exactly_what_is_live(place):
    naive = vmmem.NaiveAllocator(**place)
    arrays = [naive.empty(n, "uint8") for n in (0, 1, 1001)]
    assert (naive.used_memory, naive.stats().backend_allocs) == (1002, 3)
    arrays.pop()
    naive.compact()  # waits for a device
    assert (naive.used_memory, naive.release(), naive.compact()) == (1, 0, 0)


def test_reset_peaks(allocator):
    kept = allocator.empty(100, "uint8")
    allocator.empty(10 * MIB, "uint8")
    allocator.release()
    allocator.reset_peaks()
    stats = allocator.stats()
    assert (stats.peak_live_bytes, stats.peak_reserved_bytes) == (kept.nbytes, stats.reserved_bytes)


def test_out_of_memory_reports_the_figures(allocator):
    allocator.limit = 8 * MIB
    kept = filled(allocator, 6 * MIB)
    with pytest.raises(vmmem.OutOfMemoryError) as caught:
        allocator.alloc(4 * MIB)
    assert isinstance(caught.value, MemoryError)
    figures = f"requested {4 * MIB} .*live {6 * MIB} .*reserved {6 * MIB} .*limit {8 * MIB} "
    assert re.search(figures, str(caught.value))
    assert holds(filled(allocator, 2 * MIB, 2), 2)
    assert holds(kept, 1)
    assert allocator.stats().peak_reserved_bytes == 8 * MIB


@pytest.mark.parametrize("nbytes", [2**45, 2**63 - 1])
def test_more_than_the_machine_has_is_refused(allocator, nbytes):
    with pytest.raises(MemoryError, match=f"requested {nbytes} .*limit none"):
        allocator.alloc(nbytes)


def test_the_limit_can_change_but_not_below_what_is_live(allocator):
    assert allocator.limit is None
    kept = allocator.empty(4 * MIB, "uint8")
    allocator.empty(20 * MIB, "uint8")
    before = allocator.stats()
    with pytest.raises(ValueError, match=f"limit {MIB} .*live {kept.nbytes}"):
        allocator.limit = MIB
    assert (allocator.limit, allocator.stats()) == (None, before)
    allocator.limit = 4 * MIB
    assert allocator.used_memory == allocator.limit == 4 * MIB
    allocator.limit = None
    allocator.empty(20 * MIB, "uint8")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"nbytes": -1}, ValueError, "nbytes .*-1"),
        ({"nbytes": 2**64 + 8}, ValueError, f"nbytes {2**64 + 8}"),
        ({"nbytes": 8.0}, TypeError, "nbytes .*8.0"),
        ({"nbytes": 8, "alignment": 48}, ValueError, "alignment .*48"),
        ({"nbytes": 8, "alignment": 0}, ValueError, "alignment .*0"),
        ({"nbytes": 8, "alignment": -64}, ValueError, "alignment .*-64"),
        ({"nbytes": 8, "alignment": 2**62}, MemoryError, f"alignment {2**62}"),
        ({"nbytes": 8, "type_hint": "float33"}, ValueError, "dtype 'float33'"),
        ({"nbytes": 8, "stream": -7}, ValueError, "stream .*-7"),
        ({"nbytes": 8, "stream": "fast"}, TypeError, "stream .*fast"),
    ],
)
def test_bad_requests_change_nothing(allocator, arguments, error, message):
    allocator.empty(2)  # so that a thread cache could serve the request
    before = allocator.stats()
    for call in (allocator.alloc, allocator.storage):
        with pytest.raises(error, match=message) as caught:
            call(**arguments)
        assert isinstance(caught.value, vmmem.Error)
    assert allocator.stats() == before


def test_a_buffer_is_freed_once_even_after_its_address_is_reused(allocator):
    buffer = allocator.alloc(100)
    allocator.free(buffer)
    successor = allocator.empty(25)
    for call in (allocator.free, vmmem.Storage):
        with pytest.raises(ValueError, match=f"buffer .*{buffer.data:#x}.* already freed"):
            call(buffer)
    assert allocator.owns(successor.data_ptr)


def test_a_buffer_returns_only_to_its_allocator(allocator, pool):
    buffer = allocator.alloc(100)
    with pytest.raises(ValueError, match=r"buffer .*another allocator"):
        pool.free(buffer)
    with pytest.raises(TypeError, match=f"buffer .*{buffer.data}"):
        allocator.free(buffer.data)
    with pytest.raises(TypeError, match="one owner"):
        copy.copy(buffer)
    allocator.free(buffer)


def test_the_cpu_has_no_streams(pool):
    x = pool.empty(1)
    assert (x.stream, x.in_same_stream(None)) == (None, True)
    for call in (
        x.record_stream,
        pool.release,
        lambda s: pool.empty(1, stream=s),
        lambda s: x.copyfrom(x, stream=s),
    ):
        with pytest.raises(ValueError, match=r"stream is .*7.*no streams"):
            call(7)


def test_a_dropped_buffer_outlives_its_allocator():
    address = vmmem.PooledAllocator("cpu").alloc(np.int64(100), zero=True).data
    assert not bytes_at(address, 100).any()


def test_subclassing_points_to_backends():
    with pytest.raises(TypeError, match="backend"):
        type("Mine", (vmmem.PooledAllocator,), {})
    with pytest.raises(TypeError, match="NaiveAllocator"):
        vmmem.Allocator()
