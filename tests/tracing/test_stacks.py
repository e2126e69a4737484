"""Stacks are read from the interpreter's own records, so each is compared with Python's account."""

import asyncio
import ctypes
import os
import re
import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import MIB, ROOT, compile_c, run, run_python

import vmmem
from vmmem.tracing import label, load, record

PACKAGE = os.path.dirname(vmmem.__file__) + os.sep


def stack_of_caller():
    frames, frame = [], sys._getframe(1)
    while frame:
        frames.append((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
        frame = frame.f_back
    # A stack leaves out vmmem's own frames. Every thread has one once new_threads=True was used.
    return tuple(frame for frame in frames if not frame[0].startswith(PACKAGE))


@pytest.fixture
def allocate(pool):
    """Allocates, and checks in the end that the trace has the stack that Python saw."""
    expected = {}

    def allocate():
        size = next(sizes)
        expected[size] = (pool.empty(size, "uint8"), stack_of_caller())[1]

    sizes = iter(range(1, 10**6))
    with record(pool, stacks=True) as trace:
        yield allocate
    assert expected
    assert {buffer.size: buffer.stack for buffer in trace} == {
        size: stack[:1024] for size, stack in expected.items()
    }


def test_the_table_of_layouts_has_this_python(tmp_path):
    include = sysconfig.get_path("include")
    flags = "-w", f"-I{include}", f"-I{include}/internal", f"-I{include}/internal/mimalloc"
    row = run(compile_c("python_layout.c", tmp_path / "layout", *flags, link=False)).stdout
    table = (ROOT / "vmmem/native/origins/python_layouts.h").read_text()
    assert f"{{{row}}}" in table.replace(" ", "")


def test_each_kind_of_frame(allocate):
    class Specialised:
        def __init__(self):
            allocate()

        def __del__(self):
            allocate()

    def generator():
        yield allocate()
        try:
            yield from (allocate() for _ in range(2))
        finally:
            allocate()

    async def coroutine():
        await asyncio.sleep(0)
        allocate()

    for _ in range(200):  # enough for the interpreter to call __init__ through a frame of its own
        Specialised()
    list(generator())
    unfinished = generator()
    next(unfinished), next(unfinished), unfinished.close()
    asyncio.run(coroutine())
    sorted(range(3), key=lambda _: [allocate() for _ in range(2)] and 0)


def test_lines_that_lie_far_apart_and_out_of_order(allocate):
    far = "\n" * 5000
    source = f"for _ in range(2):\n{far}    [allocate(),{far}allocate()][0] or allocate()\n"
    source += "".join(f"x = {index}; allocate()\n{' ' * index}\n" for index in range(300))
    exec(compile(source, "far.py", "exec"))


def test_code_that_takes_the_address_of_other_code(allocate):
    for index in range(300):
        exec(compile("\n" * (index % 3) + "allocate()", f"file{index % 7}.py", "exec"))


@pytest.mark.parametrize("name", ["é.py", "文件.py", "🙂.py", "bad\udcff.py", 'a,b;"c"\n=1.py'])
def test_any_character_in_a_name(allocate, pool, name, tmp_path):
    code = compile("def ñ(): allocate()\nñ()", name, "exec")
    with record(pool, stacks=True) as trace:
        exec(code, {"allocate": allocate})
    trace.save(tmp_path / "trace.csv")
    assert load(tmp_path / "trace.csv")[0].stack[1] == (name, 1, "ñ")


def test_a_very_long_name_keeps_its_end(pool):
    with record(pool, stacks=True) as trace:
        exec(compile("pool.empty(1)", "文" * 5000 + ".py", "exec"))
    assert trace.lifetimes[0].stack[0].file == "文" * 340 + ".py"


def test_a_stack_that_is_too_deep_loses_its_outermost_frames(allocate):
    def descend(depth):
        return descend(depth - 1) if depth else allocate()

    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(3000)
    try:
        descend(2000)
    finally:
        sys.setrecursionlimit(limit)


def test_each_thread_has_its_own_stack(allocate):
    together = threading.Barrier(4)

    def work(depth):
        if depth:
            return work(depth - 1)
        together.wait()
        return [allocate() for _ in range(300)]

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_call_that_has_released_the_gil(device):
    pool, library = vmmem.PooledAllocator(device), ctypes.CDLL(vmmem.library_path())
    ptr = ctypes.c_void_p()
    arguments = ctypes.c_void_p(pool.handle), *map(ctypes.c_size_t, (100, 64)), 0, None
    with record(pool, stacks=True) as trace:
        expected = (library.vmmem_alloc(*arguments, ctypes.byref(ptr)), stack_of_caller())[1]
    library.vmmem_free(arguments[0], ptr)
    assert [buffer.stack for buffer in trace] == [expected]


def test_the_line_is_the_user_s_and_not_vmmem_s(pool):
    with record(pool, stacks=True) as trace, record(pool) as plain:
        expected = (vmmem.array([1, 2], allocator=pool), pool.alloc(8), stack_of_caller())[1:]
    pool.free(expected[0])
    assert [buffer.stack for buffer in trace] == [expected[1]] * 2
    assert [buffer.stack for buffer in plain] == [()] * 2


def test_out_of_memory_names_the_lines_that_hold_it(pool):
    pool.limit = 16 * MIB
    with record(pool), record(pool, stacks=True), vmmem.integrations.numpy.install(pool):
        many, line = list(map(np.ones, [MIB // 8] * 6)), sys._getframe().f_lineno
        with label("weights"):
            large = pool.empty(4 * MIB, "uint8")
        pool.empty(3 * MIB, "uint8")
        with pytest.raises(vmmem.OutOfMemoryError) as raised:
            pool.empty(10 * MIB, "uint8")
    lines = [re.sub(r" \S*test_stacks.py", " here", text) for text in str(raised.value).split("\n")]
    lines = [" ".join(text.split()) for text in lines]
    function = "test_out_of_memory_names_the_lines_that_hold_it"
    assert f"4.0 MiB at {large.data_ptr:#x} here:{line + 2} in {function} (weights)" in lines
    assert lines[-3:] == [
        "lines that hold the most",
        f"6.0 MiB in {len(many)} blocks here:{line} in {function}",
        f"4.0 MiB in 1 block here:{line + 2} in {function}",
    ]


def test_a_summary_shows_no_control_character(pool):
    with record(pool, stacks=True):
        kept = eval(compile("pool.empty(1)", "\x1b[2J\x9b\udcff\n.py", "eval"))
        assert f"{kept.data_ptr:#x}  ?[2J??????.py:1 in <module>" in pool.summary()


def test_python_may_shut_down_while_daemon_threads_allocate():
    code = """
        import threading
        library, handle = ctypes.CDLL(vmmem.library_path()), ctypes.c_void_p()
        pool = vmmem.MemoryManager().get_or_create_allocator("cpu")
        lib.vmmem_journal_start(pool.handle, None, MIB, 1, handle)

        def allocate_for_ever(depth):
            while not depth:
                library.vmmem_raw_alloc(1, 0, ctypes.c_size_t(8), ctypes.c_size_t(8), None)
            allocate_for_ever(depth - 1)

        for _ in range(4):
            threading.Thread(target=allocate_for_ever, args=[500], daemon=True).start()
        wait_until(lambda: pool.stats().allocs > 100)
    """
    run_python(code)


def test_other_threads_stacks_are_not_read_once_python_is_ending():
    code = """
        import atexit, threading
        with vmmem.tracing.record(stacks=True) as trace:
            atexit._run_exitfuncs()
            thread = threading.Thread(target=lambda: vmmem.empty(1))
            thread.start(), thread.join(), vmmem.empty(1)
        print([len(buffer.stack) for buffer in trace])
    """
    assert run_python(code) == "[0, 1]\n"
