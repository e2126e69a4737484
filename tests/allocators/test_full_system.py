"""A container or a machine that is nearly full, in files that the tests write."""

import textwrap

import fake_system
import pytest
from support import MallocBackend, command, compile_c, run_python

import vmmem

PROLOGUE = """
import pytest
from fake_system import MARGIN, leave_free, write_file
leave_free(900 * MIB)
"""


@pytest.fixture(scope="module")
def shim(tmp_path_factory):
    output = tmp_path_factory.mktemp("shim") / "fake_system.so"
    return str(compile_c("fake_system.c", output, "-shared", "-fPIC", "-ldl", link=False))


@pytest.fixture
def on_fake_system(shim, tmp_path):
    def run(code, bound="v2"):
        env = {"LD_PRELOAD": shim, "FAKE_SYSTEM": str(tmp_path), "BOUND": bound}
        return run_python(PROLOGUE + textwrap.dedent(code), env)

    return run


@pytest.mark.parametrize("bound", fake_system.BOUNDS)
def test_the_automatic_limit_follows_what_others_use(on_fake_system, bound):
    program = """
        pool = vmmem.PooledAllocator("cpu", limit="auto")
        kept = filled(pool, 20 * MIB, 7)
        leave_free(MARGIN + 30 * MIB)
        with pytest.raises(vmmem.OutOfMemoryError, match="limit auto.*nearly full"):
            pool.empty(40 * MIB, "uint8")
        assert holds(filled(pool, 20 * MIB), 1) and holds(kept, 7)

        leave_free(MIB, cache=MARGIN + 50 * MIB)
        assert holds(filled(pool, 40 * MIB), 1)
        leave_free(0)
        pool.limit = None
        assert holds(filled(pool, 60 * MIB), 1)
        pool.check()
    """
    on_fake_system(program, bound)


def test_blocks_that_are_not_yet_written_count_as_taken(on_fake_system):
    on_fake_system("""
        pool = vmmem.PooledAllocator("cpu", limit="auto")
        leave_free(MARGIN + 100 * MIB)
        first = pool.empty(60 * MIB, "uint8")
        with pytest.raises(MemoryError):
            pool.empty(60 * MIB, "uint8")
        np.asarray(first).fill(1)  # The files now say that it is counted, and that 100 MiB remain.
        pool.empty(60 * MIB, "uint8")
    """)


def test_memory_is_reused_when_full_until_it_has_gone_back(on_fake_system):
    on_fake_system("""
        pool = vmmem.PooledAllocator("cpu", limit="auto", decay=None)
        filled(pool, 40 * MIB)
        leave_free(0)
        filled(pool, 30 * MIB)
        pool.release()
        with pytest.raises(MemoryError):
            filled(pool, 30 * MIB)
    """)


def test_a_resize_is_charged_only_for_its_growth(on_fake_system):
    on_fake_system("""
        import vmmem.integrations.numpy
        with vmmem.integrations.numpy.install(vmmem.PooledAllocator("cpu", limit="auto")):
            array, neighbour = np.ones(60 * MIB, np.uint8), np.ones(2 * MIB, np.uint8)
            leave_free(MARGIN + 20 * MIB)
            array.resize(70 * MIB, refcheck=False)
            with pytest.raises(MemoryError):
                array.resize(100 * MIB, refcheck=False)
        assert len(array) == 70 * MIB and holds(array[: 60 * MIB], 1)
    """)


@pytest.mark.parametrize("bound", fake_system.BOUNDS)
def test_idle_memory_goes_back_when_the_system_fills_up(on_fake_system, bound):
    program = """
        pool = vmmem.PooledAllocator("cpu", decay=3600)
        keeper = vmmem.PooledAllocator("cpu", decay=None)
        leave_free(MIB, cache=500 * MIB)
        filled(pool, 20 * MIB), filled(keeper, 20 * MIB)
        time.sleep(0.25)
        assert pool.used_memory == 20 * MIB
        leave_free(MARGIN + MIB)
        wait_until(lambda: pool.used_memory == 0)
        assert keeper.used_memory == 20 * MIB
    """
    on_fake_system(program, bound)


@pytest.mark.parametrize(
    ("size", "mode", "for_numpy", "for_malloc"),
    [
        (2**21, "always [madvise] never", True, False),
        (2**21, "[always] madvise never", True, True),
        (2**21, "always madvise [never]", False, False),
        (2**29, "[always] madvise never", False, False),
    ],
)
def test_huge_pages_follow_the_system_s_setting(on_fake_system, size, mode, for_numpy, for_malloc):
    on_fake_system(f"""
        write_file("sys/kernel/mm/transparent_hugepage/hpage_pmd_size", {size})
        write_file("sys/kernel/mm/transparent_hugepage/enabled", "{mode}")
        pool = vmmem.PooledAllocator("cpu")
        addresses = pool.alloc(8 * MIB).data, raw_block(pool, 8 * MIB)
        assert ["hg" in flags_at(at + 4 * MIB) for at in addresses] == [{for_numpy}, {for_malloc}]
    """)


def test_the_automatic_limit_reads_back_and_is_replaced(pool):
    pool.limit = "8MiB"
    pool.limit = "auto"
    assert pool.limit == "auto"
    assert "limit auto" in pool.summary()
    pool.empty(16 * 2**20, "uint8")
    pool.limit = 2**30
    assert pool.limit == 2**30


def test_only_a_pool_of_the_cpu_s_own_memory_has_an_automatic_limit():
    for make in (
        lambda: vmmem.NaiveAllocator("cpu", limit="auto"),
        lambda: vmmem.PooledAllocator("cpu", backend=MallocBackend(), limit="auto"),
    ):
        with pytest.raises(vmmem.InvalidValueError, match="only for a pool of the CPU"):
            make()


def test_the_command_takes_an_automatic_limit(tmp_path):
    script = tmp_path / "app.py"
    script.write_text("import vmmem; print(vmmem.MemoryManager().get_allocator('cpu').limit)")
    assert command("run", "--limit", "auto", script).stdout == "auto\n"
