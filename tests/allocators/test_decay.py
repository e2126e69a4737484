"""Idle memory goes back by itself, on a thread that exists only while it is needed."""

import math
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import (
    KIB,
    MIB,
    PAGE,
    MallocBackend,
    filled,
    holds,
    resident_bytes,
    run_python,
    wait_until,
)

import vmmem


def test_only_pageable_host_memory_decays_unless_asked():
    assert vmmem.PooledAllocator("cpu").decay == 5
    assert vmmem.PooledAllocator("cpu", decay=None).decay is None
    assert vmmem.PooledAllocator("cpu", decay=0.5).decay == 0.5
    assert vmmem.PooledAllocator("cpu", backend=MallocBackend()).decay is None
    assert vmmem.NaiveAllocator("cpu").decay is None


@pytest.mark.parametrize("value", [-1, -0.5, math.nan, math.inf, 10**400, "5", True, [1]])
def test_a_bad_decay_changes_nothing(pool, value):
    with pytest.raises(vmmem.Error, match="decay must"):
        pool.decay = value
    assert pool.decay == 5


def test_what_cannot_decay_says_why():
    with pytest.raises(vmmem.InvalidValueError, match="your own backend"):
        vmmem.PooledAllocator("cpu", backend=MallocBackend(), decay=1)
    with pytest.raises(vmmem.InvalidValueError, match="naive"):
        vmmem.NaiveAllocator("cpu").decay = 1


@pytest.mark.parametrize("size", [3000, 200 * KIB, 24 * MIB])
def test_a_spike_goes_back_and_no_sooner_than_the_decay(pool, size):
    pool.decay = 0.2
    arrays = [filled(pool, size) for _ in range(24 * MIB // size)]
    reserved, start = pool.used_memory, time.monotonic()
    del arrays
    wait_until(lambda: pool.used_memory < reserved)
    assert time.monotonic() - start >= 0.2
    wait_until(lambda: pool.used_memory == 0)


def test_old_memory_goes_while_newer_memory_is_kept_in_use(pool):
    pool.decay = 0.1
    filled(pool, 40 * MIB)
    wait_until(lambda: holds(filled(pool, 4 * MIB), 1) and pool.used_memory <= 6 * MIB)


def test_memory_that_is_idle_already_obeys_a_new_decay(pool):
    pool.decay = None
    filled(pool, 20 * MIB)
    pool.decay = 0
    wait_until(lambda: pool.used_memory == 0)


def test_switching_decay_off_keeps_what_is_idle(pool):
    pool.decay = 3600
    filled(pool, 20 * MIB)
    pool.decay = None
    other = vmmem.PooledAllocator("cpu", decay=0.1)
    filled(other, 20 * MIB)
    wait_until(lambda: other.used_memory == 0)
    assert pool.used_memory == 20 * MIB


def test_an_idle_thread_s_cache_is_taken_back(pool):
    pool.decay = 0.05

    def churn():
        return len([filled(pool, size) for size in range(KIB, 64 * KIB, 200)])

    with ThreadPoolExecutor(1) as thread:
        for _ in range(2):
            thread.submit(churn).result()
            wait_until(lambda: pool.used_memory == 0)


def test_frees_that_a_cache_serves_count_towards_starting_the_thread():
    program = """
        pool = vmmem.MemoryManager().get_or_create_allocator("cpu")
        arrays = [vmmem.empty(500, "uint8") for _ in range(12 * MIB // 500)]
        for _ in range(2):
            del arrays
            wait_until(lambda: pool.used_memory == 0 and not decay_threads())
            arrays = [vmmem.empty(500, "uint8") for _ in range(12 * MIB // 500)]
    """
    run_python(program, {"VMMEM_DECAY": "0"})


@pytest.mark.parametrize("how", ["release", "decay"])
@pytest.mark.parametrize("size", [5000, 24 * KIB, 100_000])
def test_the_free_parts_of_pages_go_back(pool, size, how):
    count = 24 * MIB // size
    for _ in range(2):  # In the second round the pages are huge.
        arrays = None
        arrays = [filled(pool, size, 1 + index % 255) for index in range(count)]
    start = min(array.data_ptr for array in arrays)
    kept = arrays[::20]
    assert resident_bytes(start, 20 * MIB) > 16 * MIB
    del arrays
    if how == "release":
        pool.release()
    else:
        pool.decay = 0
    wait_until(lambda: resident_bytes(start, 20 * MIB) < 3 * MIB)
    assert pool.used_memory >= 22 * MIB
    again = [filled(pool, size, 0) for _ in range(count)]
    assert all(holds(array, 1 + 20 * index % 255) for index, array in enumerate(kept))
    assert all(holds(array, 0) for array in again)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "device", ["cuda:0", "pinned", pytest.param("cuda:2", marks=pytest.mark.sim)]
)
def test_device_memory_decays_if_asked(device):
    pool, stream = (
        vmmem.PooledAllocator(device),
        vmmem.Stream(vmmem.cuda(2 if device == "cuda:2" else 0)),
    )
    assert pool.decay is None
    pool.decay = 0.02
    pool.empty(20 * MIB, "uint8", zero=True, stream=stream)
    stream.synchronize()
    wait_until(lambda: pool.used_memory == 0)
    pool.check()


def test_the_thread_exists_only_while_there_is_idle_memory():
    run_python(
        """
        import signal
        arrays = [vmmem.empty(100) for _ in range(1000)] + [vmmem.empty(40 * MIB, "uint8")]
        del arrays[:1000]
        assert len(os.listdir("/proc/self/task")) == 1
        del arrays
        wait_until(decay_threads)
        status = (decay_threads()[0] / "status").read_text()
        blocked = int(status.split("SigBlk:")[1].split()[0], 16)
        assert all(blocked >> number - 1 & 1 for number in (signal.SIGINT, signal.SIGTERM))
        assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
        vmmem.MemoryManager().clear()
        wait_until(lambda: not decay_threads())
    """,
        {"VMMEM_DECAY": "3600", "OPENBLAS_NUM_THREADS": "1"},
    )


def test_a_fork_gives_no_warning_and_decay_goes_on_in_both_processes():
    program = """
        import warnings
        warnings.simplefilter("always")
        # Some Pythons count threads after the hooks. This one gives a thread time to start.
        os.register_at_fork(after_in_parent=lambda: [time.sleep(0.001) for _ in range(3)])
        pool = vmmem.PooledAllocator("cpu", decay=3600)
        filled(pool, 20 * MIB)
        for _ in range(10):
            wait_until(decay_threads)
            if os.fork() == 0:
                assert not decay_threads()
                pool.decay = 0
                filled(pool, 20 * MIB)
                wait_until(lambda: pool.used_memory == 0)
                os._exit(0)
            assert os.wait()[1] == 0
        wait_until(decay_threads)
        assert pool.used_memory == 20 * MIB
    """
    run_python(program, {"OPENBLAS_NUM_THREADS": "1"})


def test_the_pool_works_if_the_thread_cannot_start():
    run_python("""
        pool = vmmem.PooledAllocator("cpu", decay=0)
        array = filled(pool, 20 * MIB)
        limits = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (process_bytes("VmSize") + MIB // 2, limits[1]))
        del array
        time.sleep(0.1)
        assert holds(filled(pool, 20 * MIB), 1) and not decay_threads()
        assert pool.used_memory == 20 * MIB
        resource.setrlimit(resource.RLIMIT_AS, limits)
        wait_until(lambda: pool.empty(20 * MIB, "uint8") and decay_threads())
        wait_until(lambda: pool.used_memory == 0)
    """)


SHOW_SETTINGS = """
import vmmem
pool = vmmem.MemoryManager().get_or_create_allocator("cpu")
print(pool.decay, pool.cache_limit, vmmem.PooledAllocator("cpu").decay)
"""


@pytest.mark.parametrize(
    ("decay", "cache_limit", "expected"),
    [("0.25", "1.5KiB", "0.25 1536"), ("None", "0", "None 0"), ("", "none", "5.0 None")],
)
def test_the_environment_sets_up_the_default_pool_alone(decay, cache_limit, expected):
    env = {"VMMEM_DECAY": decay, "VMMEM_CACHE_LIMIT": cache_limit}
    assert run_python(SHOW_SETTINGS, env) == f"{expected} 5.0\n"


@pytest.mark.parametrize(
    ("name", "text"), [("VMMEM_DECAY", "-1"), ("VMMEM_DECAY", "5m"), ("VMMEM_CACHE_LIMIT", "lots")]
)
def test_a_bad_variable_is_named(name, text):
    command = [sys.executable, "-P", "-c", SHOW_SETTINGS]
    result = subprocess.run(command, env=os.environ | {name: text}, capture_output=True, text=True)
    assert f"InvalidValueError: {name} must be" in result.stderr
    assert f"got '{text}'" in result.stderr


def test_no_page_is_overlooked_when_its_only_block_is_at_its_start(pool):
    """The address map is searched in strides of about 16 MiB, and one may begin after the block."""
    size = 96 * KIB
    blocks = [filled(pool, size, 1) for _ in range(128 * MIB // size)]
    kept = {}
    for block in sorted(blocks, key=lambda block: block.data_ptr):
        kept.setdefault(block.data_ptr // PAGE * PAGE, block)
    del blocks, block
    pool.release()
    assert len(kept) >= 64
    assert max(resident_bytes(page, PAGE) for page in kept) <= 2 * size
    assert all(holds(block, 1) for block in kept.values())
