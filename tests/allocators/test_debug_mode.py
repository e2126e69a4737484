import re
import sys
import textwrap

import pytest
from support import MIB, TESTS, compile_c, run

KINDS = pytest.mark.parametrize("kind", ["NaiveAllocator", "PooledAllocator"])


@pytest.fixture
def debug(tmp_path):
    """Runs code in debug mode, from line 2 of a script, and returns its stderr."""

    def debug(code):
        script = tmp_path / "script.py"
        script.write_text("import pytest; from support import *\n" + textwrap.dedent(code).lstrip())
        return run(
            sys.executable, script, env={"VMMEM_DEBUG": "1", "PYTHONPATH": str(TESTS)}
        ).stderr

    return debug


@KINDS
def test_a_correct_program_sees_patterns_exact_counters_and_no_report(debug, kind):
    report = debug(f"""
        allocator = vmmem.{kind}("cpu", limit=16 * MIB)
        x = allocator.empty(100, "uint8", alignment=4096)
        address = x.data_ptr
        assert holds(x, 0xCD) and address % 4096 == 0
        assert allocator.base_ptr(address + 99) == address and not allocator.owns(address + 100)
        assert holds(allocator.empty(5 * MIB, "uint8", zero=True), 0)
        assert allocator.stats().live_bytes == 100
        del x
        assert holds(bytes_at(address, 100), 0xDD) and not allocator.owns(address)
        for _ in range(10):
            filled(allocator, 10 * MIB)
        allocator.check()
        assert allocator.release() > 0 and allocator.used_memory == 0
        kept_in_a_global = allocator.empty(0), np.from_dlpack(vmmem.zeros(3))
        assert vmmem.array([1, 2], device="cuda").copyto("pinned").numpy().tolist() == [1, 2]
    """)
    assert report == ""


@KINDS
@pytest.mark.parametrize(("offset", "kind_of_bug"), [(100, "overrun"), (-1, "underrun")])
def test_a_stray_write_names_the_line_that_made_the_block(debug, kind, offset, kind_of_bug):
    report = debug(f"""
        allocator = vmmem.{kind}("cpu")
        x = allocator.empty(25)
        bytes_at(x.data_ptr + {offset}, 1)[0] = 0
        del x
        with pytest.raises(vmmem.CorruptionError, match="{kind_of_bug}"):
            allocator.check()
    """)
    expected = rf"vmmem: {kind_of_bug} at offset {offset} of the block of 100 bytes .*script.py:3 "
    assert re.fullmatch(expected + r"in <module>\n", report)


def test_an_explicit_free_raises_and_still_frees(debug):
    report = debug("""
        pool = vmmem.PooledAllocator("cpu")
        buffer = pool.alloc(64)
        bytes_at(buffer.data, 65)[:] = 0
        with pytest.raises(vmmem.CorruptionError, match="overrun at offset 64"):
            pool.free(buffer)
        assert pool.stats().live_blocks == 0
    """)
    assert report.count("\n") == 1


@pytest.mark.parametrize("size", [10, 100 * MIB])
def test_a_write_after_free_is_found_by_exit(debug, size):
    report = debug(f"""
        address = vmmem.empty({size}, "uint8").data_ptr
        bytes_at(address, 10)[7] = 1
    """)
    assert re.fullmatch(r"vmmem: write after free at offset 7 .*script.py:2 in <module>\n", report)


def test_leaks_are_listed_by_line(debug):
    report = debug("""
        def load(allocator):
            return allocator.alloc(1000)
        for _ in range(3):
            load(vmmem.MemoryManager().get_or_create_allocator("cpu"))
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(vmmem.zeros(4, device="cuda")))
    """)
    assert re.sub(r"at \S+script", "at script", report).splitlines() == [
        "vmmem: leaked 3000 bytes in 3 block(s) on cpu, allocated at script.py:3 in load",
        "vmmem: leaked 16 bytes in 1 block(s) on cuda:0, allocated at script.py:6 in <module>",
    ]


def test_a_leak_under_a_hook_has_the_user_s_line_and_label(debug):
    report = debug("""
        with vmmem.integrations.numpy.install(), vmmem.tracing.label("cache"):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(np.ones(125)))
    """)
    assert re.fullmatch(r"vmmem: leaked 1000 bytes .*script.py:3 in <module> \(cache\)\n", report)


@pytest.mark.parametrize(("bug", "words"), [("overrun", "overrun"), ("after-free", "after free")])
def test_a_c_program_needs_no_rebuild(tmp_path, bug, words):
    program = compile_c("stray_access.c", tmp_path / "program")
    assert words in run(program, bug, 4096, env={"VMMEM_DEBUG": "1"}).stderr
    assert run(program, bug, 100).stderr == ""


def test_no_report_lands_in_a_file_that_took_the_place_of_stderr(debug, tmp_path):
    data = tmp_path / "data"
    debug(f"""
        os.close(2)
        assert os.open({str(data)!r}, os.O_WRONLY | os.O_CREAT) == 2
        x = vmmem.empty(8, "uint8")
        ctypes.memset(x.data_ptr, 0, 9)
        del x
        leaked = vmmem.PooledAllocator("cpu").alloc(1000)
    """)
    assert data.read_text() == ""
