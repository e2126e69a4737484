"""The pool in processes and on kernels that are less than ideal."""

import os
import re
import resource

import pytest
from support import command, compile_c, run_python

FRAGMENT = """
pool = vmmem.PooledAllocator("cpu")
kept = [on_whole_pages(pool, 4 * MIB, 9) for _ in range(16)][1::2]
large = on_whole_pages(pool, 32 * MIB, 3)
assert pool.used_memory <= 68 * MIB
assert holds(large, 3) and all(holds(array, 9) for array in kept)
del large
assert holds(pool.empty(32 * MIB, "uint8", zero=True), 0)
assert holds(pool.empty(9 * MIB, "uint8", zero=True), 0)
pool.check()
"""


@pytest.fixture(scope="module")
def failing_mremap(tmp_path_factory):
    output = tmp_path_factory.mktemp("shim") / "failing_mremap.so"
    return str(compile_c("failing_mremap.c", output, "-shared", "-fPIC", link=False))


@pytest.mark.parametrize("failure", ["unsupported", "refused", "unmaps", "stranger", "elsewhere"])
def test_when_moving_fails_pages_are_swapped_instead(failing_mremap, failure):
    epilogue = """
assert pool.stats().page_moves == pool.compact() == 0
del kept
pool.release()
assert pool.used_memory == 0
del pool
stranger = ctypes.c_void_p.in_dll(libc, "stranger").value
assert bool(stranger) == (os.environ["MREMAP_FAILURE"] == "stranger")
assert not stranger or holds(bytes_at(stranger, PAGE), 0x5A)
"""
    run_python(FRAGMENT + epilogue, {"LD_PRELOAD": failing_mremap, "MREMAP_FAILURE": failure})


@pytest.mark.parametrize(
    ("failure", "reason"),
    [("elsewhere", "replaces mremap"), ("unsupported", "replaces mremap"), ("refused", "failed")],
)
def test_the_summary_and_info_say_why_moving_is_off(failing_mremap, failure, reason):
    env = {"LD_PRELOAD": failing_mremap, "MREMAP_FAILURE": failure}
    summary = run_python(FRAGMENT + "print(pool.summary())", env)
    assert re.search(f"page moving is off: .*{reason}", summary)
    info = command("info", env=os.environ | env).stdout
    assert re.search(f"page moving +not available .*{reason}", info)


def test_the_summary_is_silent_while_pages_move():
    run_python(FRAGMENT + "assert pool.stats().page_moves and 'moving' not in pool.summary()")


def test_memory_that_moved_to_the_wrong_address_is_freed(failing_mremap):
    program = """
pool = vmmem.PooledAllocator("cpu")
kept = [on_whole_pages(pool, 4 * MIB, 9) for _ in range(16)][1::2]
large = pool.empty(32 * MIB, "uint8")
stray = ctypes.c_void_p.in_dll(libc, "stray").value
assert stray and resident_bytes(stray, PAGE) < PAGE
"""
    run_python(program, {"LD_PRELOAD": failing_mremap, "MREMAP_FAILURE": "elsewhere"})


@pytest.mark.parametrize("failure", ["unsupported", "refused", "unmaps", "stranger", "elsewhere"])
@pytest.mark.parametrize("moves_that_work", ["0", "3"])
def test_when_moving_fails_a_resize_keeps_its_contents(failing_mremap, failure, moves_that_work):
    program = """
import vmmem.integrations.numpy
pool = vmmem.PooledAllocator("cpu")
expected = np.arange(3 * MIB)
with vmmem.integrations.numpy.install(pool):
    array, neighbour = expected.copy(), np.ones(MIB)
    array.resize(4 * MIB, refcheck=False)
assert ctypes.c_int.in_dll(libc, "refusals").value > 0
assert np.array_equal(array[: 3 * MIB], expected) and holds(array[3 * MIB :], 0)
pool.check()
"""
    settings = {"MREMAP_FAILURE": failure, "MREMAP_SUCCESSES": moves_that_work}
    run_python(program, {"LD_PRELOAD": failing_mremap, **settings})


def test_a_kernel_that_cannot_move_across_two_mappings(failing_mremap):
    split_every_page = """
pool = vmmem.PooledAllocator("cpu")
arrays = [on_whole_pages(pool, 4 * MIB, 9) for _ in range(16)]
for address in range(arrays[0].data_ptr, arrays[8].data_ptr, PAGE):
    assert libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(MIB), mmap.MADV_DONTDUMP) == 0
del arrays[::2]
large = on_whole_pages(pool, 32 * MIB, 3)
assert pool.used_memory <= 68 * MIB and holds(large, 3) and all(holds(x, 9) for x in arrays)
assert ctypes.c_int.in_dll(libc, "refusals").value > 0
pool.check()
"""
    run_python(split_every_page, {"LD_PRELOAD": failing_mremap, "MREMAP_FAILURE": "across"})


def test_a_limited_address_space_is_left_for_others():
    limit = "resource.setrlimit(resource.RLIMIT_AS, (process_bytes('VmSize') + 512 * MIB,) * 2)"
    epilogue = """
import pytest
assert np.ones(200 * MIB, np.uint8).all()
with pytest.raises(vmmem.OutOfMemoryError, match="system refused"):
    pool.alloc(600 * MIB)
for size in (100, 200, 300):
    filled(pool, size * MIB)
filled(vmmem.NaiveAllocator("cpu"), 300 * MIB)  # only fits once the pool has let go
pool.check()
"""
    run_python(limit + FRAGMENT + epilogue)


@pytest.mark.skipif(
    os.geteuid() != 0 and resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] != resource.RLIM_INFINITY,
    reason="needs the right to lock memory",
)
@pytest.mark.parametrize("order", ["before", "after"])
def test_locked_memory(order):
    lock = """
warm = vmmem.empty(MIB) if os.environ["ORDER"] == "after" else None
if libc.mlockall(3) != 0:
    print("refused")
    sys.exit()
start = process_bytes("VmRSS")
assert start < 2 * GIB
"""
    epilogue = """
assert "moving is off: the memory is locked" in pool.summary()
assert all("lo" in flags_at(array.data_ptr) for array in kept)
assert process_bytes("VmRSS") - start < 90 * MIB
pool.release()
assert process_bytes("VmRSS") - start < 50 * MIB
"""
    if run_python(lock + FRAGMENT + epilogue, {"ORDER": order}):
        pytest.skip("this system refuses mlockall")


def test_without_huge_pages():
    disable = "assert libc.prctl(41, 1, 0, 0, 0) == 0  # PR_SET_THP_DISABLE"
    run_python(disable + FRAGMENT + "assert pool.stats().page_moves > 0")


def test_a_forked_child_gets_live_blocks_and_no_idle_pages():
    run_python("""
        import warnings
        from concurrent.futures import ThreadPoolExecutor
        warnings.simplefilter("ignore", DeprecationWarning)
        pool = vmmem.PooledAllocator("cpu")
        other_thread = ThreadPoolExecutor(1)
        other_thread.submit(lambda: pool.empty(10).nbytes).result()
        filled(pool, 64 * MIB)

        def in_child(work):
            if os.fork() == 0:
                try:
                    work()
                    os._exit(0)
                finally:
                    os._exit(1)
            assert os.wait()[1] == 0

        def first():
            assert pool.used_memory == 4 * MIB and holds(kept, 5)
            np.asarray(kept).fill(6)
            assert holds(filled(pool, 20 * MIB, 7), 7) and holds(filled(pool, 40, 8), 8)
            pool.check()

        def second():
            assert holds(reused, 4)

        kept = on_whole_pages(pool, 4 * MIB, 5)
        in_child(first)
        assert holds(kept, 5)
        reused = filled(pool, 60 * MIB, 4)  # on pages that the first child did not get
        in_child(second)
        pool.check()
    """)


def test_the_parent_stays_warm_while_a_child_lives():
    run_python("""
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        pool = vmmem.PooledAllocator("cpu")
        filled(pool, 128 * MIB)
        reader, writer = os.pipe()
        if os.fork() == 0:
            os.close(writer)
            os.read(reader, 1)
            os._exit(0)
        view = np.asarray(pool.empty(128 * MIB, "uint8"))
        view[:1].fill(2)
        before = page_faults()
        view.fill(2)
        assert page_faults() - before < 32
        os.close(writer)
        os.wait()
    """)
