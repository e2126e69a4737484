"""The simulated driver's host functions."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import simulator
import witness
from bare_driver import (
    DIRT,
    PAGE,
    allocated,
    assert_refused,
    assert_violation,
    current_context,  # noqa: F401
    mapped,
)
from support import run_python
from witness import driver, launch_host_function, new_bare_stream, ok

pytestmark = pytest.mark.sim
PATIENCE = 60


def native_stack():
    libc, frames = ctypes.CDLL(None), (ctypes.c_void_p * 256)()
    libc.backtrace_symbols.restype = ctypes.POINTER(ctypes.c_char_p)
    count = libc.backtrace(frames, len(frames))
    return b"\n".join(libc.backtrace_symbols(frames, count)[:count])


def test_a_host_function_runs_on_a_thread_of_the_driver():
    stream, seen = new_bare_stream(), []
    launch_host_function(stream, lambda: seen.extend([threading.get_ident(), native_stack()]))
    ok(driver.cuStreamSynchronize(stream))
    assert seen[0] != threading.get_ident()
    assert b"libcuda.so.1" in seen[1]


def test_a_host_function_may_not_call_the_driver():
    stream, results = new_bare_stream(), []
    launch_host_function(stream, lambda: results.append(driver.cuCtxGetCurrent()))
    ok(driver.cuStreamSynchronize(stream))
    assert_violation(results[0], "NOT_PERMITTED")


def test_a_running_host_function_holds_up_its_stream_and_no_other_call():
    x, stream = allocated(), new_bare_stream()
    entered, leave = threading.Event(), threading.Event()
    launch_host_function(stream, lambda: (entered.set(), leave.wait(PATIENCE)))
    witness.queue_fill(x, 1, stream)
    with ThreadPoolExecutor(2) as threads:
        waits = [threads.submit(driver.cuStreamSynchronize, stream) for _ in range(2)]
        assert entered.wait(PATIENCE)
        with simulator.settings(polls=1):
            assert_refused(driver.cuStreamQuery(stream), "NOT_READY")
        assert x.value() == DIRT
        assert not any(wait.done() for wait in waits)
        leave.set()
        for wait in waits:
            ok(wait.result())
    assert x.value() == 1


def test_a_call_that_synchronises_waits_for_host_functions():
    x, calls = mapped(), []
    launch_host_function(new_bare_stream(), lambda: calls.append("called"))
    with simulator.settings(synchronize=1):
        ok(driver.cuMemUnmap(x.data_ptr, PAGE))
    assert calls == ["called"]


def test_a_process_forks_and_ends_while_a_host_function_runs():
    code = """
        import ctypes, os

        cuda, libc = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL(None)
        context = ctypes.c_void_p()
        cuda.cuInit(0)
        cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        cuda.cuCtxSetCurrent(context)
        cuda.cuLaunchHostFunc(None, libc.pause, None)
        threads = len(os.listdir("/proc/self/task"))
        assert cuda.cuStreamQuery(None) == 600  # not ready
        assert len(os.listdir("/proc/self/task")) == threads + 1
        if libc.fork() == 0:
            libc.exit(cuda.cuCtxSynchronize())
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 3  # not initialised
    """
    run_python(code, {"CUDA_SIM_POLLS": "1"})
