import ctypes
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import MIB, run_python

import vmmem
from vmmem.lifetimes import Lifetime
from vmmem.native.binding import call_for_pointer, lib
from vmmem.tracing import label, load, record, replay


@pytest.mark.parametrize("kind", [vmmem.NaiveAllocator, vmmem.PooledAllocator])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_trace_has_each_buffer_s_lifetime(kind, device, tmp_path):
    allocator = kind(device)
    older = allocator.empty(64, "uint8")
    allocator.empty(64, "uint8")  # into the thread's cache
    with record(allocator) as trace:
        first = allocator.empty(64, "uint8")
        del older
        with label("encoder"), label("attention"):
            kept = [allocator.empty(3 * MIB, "uint8", alignment=4096, zero=True)]
        del first
        assert len(trace) == 2
        kept.append(allocator.empty(0))
        allocator.empty(64, "uint8")
    allocator.empty(1)
    trace.save(tmp_path / "trace.csv")
    assert (
        list(trace)
        == list(load(tmp_path / "trace.csv"))
        == [
            Lifetime("0", 0, 2, 64),
            Lifetime("1", 1, 6, 3 * MIB, 4096, label="encoder/attention"),
            Lifetime("2", 3, 6, 0),
            Lifetime("3", 4, 5, 64),
        ]
    )
    allocator.check()


def test_calls_from_c_are_recorded_with_reallocations(manager, pool):
    manager.set_default_allocator(pool)
    raw = ctypes.CDLL(vmmem.library_path())
    raw.vmmem_raw_alloc.restype = ctypes.c_void_p
    with record() as trace:
        ptr = raw.vmmem_raw_alloc(1, 0, ctypes.c_size_t(10), ctypes.c_size_t(8), None)
        for size in 2 * MIB, 5 * MIB:
            ptr = call_for_pointer(lib.vmmem_realloc, pool.handle, ptr, size)
        for _ in range(2):  # the second is refused
            raw.vmmem_raw_free(ctypes.c_void_p(ptr))
    assert [buffer[1:4] for buffer in trace] == [(0, 2, 10), (1, 3, 2 * MIB), (4, 5, 5 * MIB)]


def test_every_thread_is_recorded_with_its_own_label(pool):
    def work(size):
        with label(f"size {size}"):
            for _ in range(2000):
                pool.free(pool.alloc(size))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(1, 5)))  # so that each has a warm cache
        with record(pool) as trace:
            list(threads.map(work, range(1, 5)))
    assert len(trace) == 8000
    assert all(buffer.label == f"size {buffer.size}" for buffer in trace)
    assert trace.lifetimes.upper.max() == 15_999
    assert trace.lifetimes.peak_live_bytes <= 10


def test_labels_may_end_in_any_order(pool):
    def region(name):
        with label(name):
            yield

    with record(pool) as trace:
        first, second = region("first"), region("second")
        for step in first, second, first, second:
            next(step, None)
            pool.empty(1)
    assert trace.lifetimes.labels == ["first", "first/second", "second", ""]
    for name, error in (5, TypeError), ("a\0", ValueError):
        with pytest.raises(error, match="name"), label(name):
            pass


def test_recordings_may_overlap_and_end_in_any_order(pool):
    first, second = record(pool), record(pool)
    early = first.__enter__()
    pool.empty(1, "uint8")
    late = second.__enter__()
    pool.empty(2, "uint8")
    first.__exit__(None, None, None)
    pool.empty(3, "uint8")
    second.__exit__(None, None, None)
    assert [[buffer.size for buffer in trace] for trace in (early, late)] == [[1, 2], [2, 3]]


def test_a_recording_survives_an_error(pool):
    pool.limit = 2 * MIB
    with record(pool) as trace, pytest.raises(MemoryError):
        pool.empty(MIB)
    assert list(trace) == []
    with pytest.raises(ValueError, match="max_bytes"), record(pool, max_bytes=1):
        pass


def test_debug_mode_records_the_requested_sizes():
    code = """
        with vmmem.tracing.record() as trace:
            x = vmmem.empty(25)
            print("100 B at" in x.storage.allocator.summary())
            del x
        print([buffer[1:4] for buffer in trace])
    """
    assert run_python(code, {"VMMEM_DEBUG": "1"}) == "True\n[(0, 1, 100)]\n"


def test_a_replay_reserves_what_the_program_did(allocator):
    dice, arrays = random.Random(0), {}
    with record(allocator) as trace:
        for _ in range(500):
            arrays[dice.randrange(20)] = allocator.empty(dice.randrange(MIB, 9 * MIB), "uint8")
    result, stats = replay(trace, allocator.type), allocator.stats()
    assert result.fits
    assert result.peak_live_bytes == stats.peak_live_bytes
    assert result.peak_reserved_bytes == result.reserved_bytes.max() == stats.peak_reserved_bytes
    vmmem.planning.validate(trace, result.addresses)


def test_a_replay_names_the_buffer_that_does_not_fit():
    buffers = [("a", 0, 2, 3 * MIB), ("b", 2, 4, 3 * MIB), ("c", 3, 4, 2 * MIB), ("d", 5, 6, 1)]
    assert replay(buffers, limit=6 * MIB).fits
    result = replay(buffers, limit=4 * MIB)
    assert (result.fits, result.failed.id, len(result.reserved_bytes)) == (False, "c", 3)
    assert "largest blocks" in result.error


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("kind", [vmmem.NaiveAllocator, vmmem.PooledAllocator])
def test_out_of_memory_carries_the_summary(kind, device):
    allocator = kind(device, limit=16 * MIB)
    allocator.empty(100)
    with record(allocator):
        with label("weights\nand more"):
            largest = allocator.empty(8 * MIB, "uint8")
        others = [allocator.empty(size, "uint8") for size in range(1, 101)]
        with pytest.raises(vmmem.OutOfMemoryError) as raised:
            allocator.empty(10 * MIB, "uint8")
        assert raised.value.summary == allocator.summary()
    first, _, _, *rest = (" ".join(line.split()) for line in raised.value.summary.splitlines())
    assert first == f"{allocator.type.name.lower()} allocator on {allocator.device}, limit 16.0 MiB"
    assert rest[:5] == [
        "4.9 KiB in 100 blocks of up to 64.0 KiB",
        "8.0 MiB in 1 block of up to 64.0 MiB",
        "largest blocks",
        f"8.0 MiB at {largest.data_ptr:#x} weights",
        f"100 B at {others[-1].data_ptr:#x}",
    ]


def test_a_summary_is_cut_to_its_buffer(pool):
    text = ctypes.create_string_buffer(b"#" * 20)
    lib.vmmem_allocator_summary(pool.handle, text, 10)
    assert text.raw[:12] == b"pooled al\0##"
