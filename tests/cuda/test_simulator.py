"""The simulated driver is as strict as it claims, when driven by NVIDIA's bindings."""

import ctypes
import re
import signal
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import simulator
import witness
from bare_driver import (
    DIRT,
    PAGE,
    Memory,
    allocated,
    assert_refused,
    assert_violation,
    current_context,  # noqa: F401
    mapped,
    properties,
    recorded_event,
    set_access,
)
from support import TESTS, run
from witness import driver, new_bare_stream, ok

pytestmark = pytest.mark.sim
Attribute, Pointer = driver.CUdevice_attribute, driver.CUpointer_attribute


def test_memory_is_dirty_and_a_missing_wait_gives_wrong_data():
    ptr, result = ok(driver.cuMemAlloc(8)), np.zeros(8, np.uint8)
    assert int(ptr) % 512 == 256
    stream, event = new_bare_stream(), ok(driver.cuEventCreate(0))
    ok(driver.cuMemsetD8Async(ptr, 7, 8, stream))
    ok(driver.cuEventRecord(event, stream))
    ok(driver.cuMemcpyDtoH(result, ptr, 8))
    assert result.tolist() == [DIRT] * 8
    assert_violation(driver.cuMemFree(ptr))

    ok(driver.cuStreamWaitEvent(0, event, 0))
    ok(driver.cuMemcpyDtoH(result, ptr, 8))
    assert result.tolist() == [7] * 8
    with witness.context(1):
        assert_violation(driver.cuMemFree(ptr))
        assert_violation(driver.cuEventRecord(event, 0))
    ok(driver.cuMemFree(ptr))
    ok(driver.cuStreamDestroy(stream))
    assert_violation(driver.cuStreamQuery(stream))


def test_mapping_rules():
    base = int(ok(driver.cuMemAddressReserve(4 * PAGE, 0, 0, 0)))
    handle = ok(driver.cuMemCreate(2 * PAGE, properties(), 0))

    assert_violation(driver.cuMemCreate(PAGE + 4096, properties(), 0))
    assert_violation(driver.cuMemMap(base, PAGE, 0, handle, 0))
    assert_violation(driver.cuMemMap(base + 3 * PAGE, 2 * PAGE, 0, handle, 0))
    ok(driver.cuMemMap(base, 2 * PAGE, 0, handle, 0))
    assert_violation(driver.cuMemMap(base + PAGE, 2 * PAGE, 0, handle, 0))
    assert_violation(driver.cuMemsetD8(base, 1, 8))
    ok(set_access(base, 0, size=2 * PAGE))
    ok(driver.cuMemsetD8(base, 1, 8))
    assert_violation(driver.cuMemUnmap(base, 2 * PAGE))
    ok(driver.cuStreamSynchronize(0))
    assert_violation(driver.cuMemUnmap(base, PAGE))
    assert_violation(driver.cuMemAddressFree(base, 4 * PAGE))
    ok(driver.cuMemRelease(handle))
    assert_violation(driver.cuMemRelease(handle))
    ok(driver.cuMemUnmap(base, 2 * PAGE))
    ok(driver.cuMemAddressFree(base, 4 * PAGE))


def test_the_legacy_stream_and_blocking_streams_take_turns():
    x, y, z = allocated(), allocated(), allocated()
    first, second = new_bare_stream(0), new_bare_stream(0)
    witness.queue_fill(x, 1, first)
    witness.queue_copy(y, x, None)
    witness.queue_copy(z, y, second)
    assert z.value(second) == 1


@pytest.mark.parametrize(
    ("ask", "seen"), [(driver.cuStreamQuery, DIRT), (recorded_event, 1)], ids=["query", "event"]
)
def test_an_event_on_the_legacy_stream_orders_blocking_streams_but_a_query_does_not(ask, seen):
    x, first, second = allocated(), new_bare_stream(0), new_bare_stream(0)
    witness.queue_fill(x, 1, first)
    ask(0)
    assert x.value(second) == seen
    witness.synchronize()


def test_a_query_of_the_legacy_stream_answers_for_blocking_streams_only():
    x, blocking, other = allocated(), new_bare_stream(0), new_bare_stream()
    witness.synchronize()
    witness.queue_fill(x, 1, other)
    ok(driver.cuStreamQuery(0))
    witness.queue_fill(x, 2, blocking)
    assert_refused(driver.cuStreamQuery(0), "NOT_READY")
    with simulator.settings(polls=1):
        ok(driver.cuStreamQuery(0))
    assert x.value(new_bare_stream()) == 2
    witness.synchronize()


SYNCHRONIZING_CALLS = {
    "cuMemAlloc": lambda: lambda: driver.cuMemAlloc(8),
    "cuMemFree": lambda: partial(driver.cuMemFree, allocated().data_ptr),
    "cuMemFreeHost": lambda: partial(driver.cuMemFreeHost, ok(driver.cuMemAllocHost(8))),
    "cuMemUnmap": lambda: partial(driver.cuMemUnmap, mapped().data_ptr, PAGE),
    "cuMemSetAccess": lambda: partial(set_access, mapped().data_ptr, 1),
}


@pytest.mark.parametrize("synchronize", [0, 1])
@pytest.mark.parametrize("name", SYNCHRONIZING_CALLS)
def test_calls_that_may_synchronise_do_so_if_asked(name, synchronize):
    x, call = allocated(), SYNCHRONIZING_CALLS[name]()
    witness.queue_fill(x, 1, new_bare_stream())
    with simulator.settings(synchronize=synchronize), simulator.counting_waits() as waits:
        ok(call())
    assert waits["waits"] == waits["blocked"] == synchronize
    assert x.value() == (1 if synchronize else DIRT)
    witness.synchronize()


def test_synchronising_does_not_excuse_a_free_under_queued_work():
    x = mapped()
    witness.queue_fill(x, 1, new_bare_stream())
    with simulator.settings(synchronize=1):
        assert_violation(driver.cuMemUnmap(x.data_ptr, PAGE))


def test_a_wait_blocks_only_on_unfinished_work():
    x, stream = allocated(), new_bare_stream()
    witness.queue_fill(x, 1, stream)
    with simulator.counting_waits() as waits:
        driver.cuStreamQuery(stream)
        ok(driver.cuStreamSynchronize(stream))
        ok(driver.cuEventSynchronize(recorded_event(stream)))
    assert waits == {"waits": 2, "blocked": 1}


def test_a_primary_context_is_active_while_it_is_retained():
    with simulator.settings(devices=8):
        assert ok(driver.cuDevicePrimaryCtxGetState(7)) == [0, 0]
        ok(driver.cuDevicePrimaryCtxRetain(7))
        assert ok(driver.cuDevicePrimaryCtxGetState(7)) == [0, 1]
        ok(driver.cuDevicePrimaryCtxRelease(7))
        assert ok(driver.cuDevicePrimaryCtxGetState(7)) == [0, 0]


def attribute_of_two_devices(name):
    attribute = getattr(Attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return [ok(driver.cuDeviceGetAttribute(attribute, device)) for device in (0, 1)]


def test_a_device_can_be_integrated():
    with simulator.settings(integrated=0b10):
        assert attribute_of_two_devices("INTEGRATED") == [0, 1]


@pytest.mark.parametrize(
    ("setting", "reported", "error"),
    [({"no_rdma": 0b01}, [0, 1], "INVALID_DEVICE"), ({"rdma_error": 999}, [1, 1], "UNKNOWN")],
)
def test_memory_for_rdma_can_be_refused(setting, reported, error):
    ok(driver.cuMemRelease(ok(driver.cuMemCreate(PAGE, properties(rdma=True), 0))))
    with simulator.settings(**setting):
        assert attribute_of_two_devices("GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED") == reported
        assert_refused(driver.cuMemCreate(PAGE, properties(rdma=True), 0), error)
        ok(driver.cuMemRelease(ok(driver.cuMemCreate(PAGE, properties(), 0))))


@pytest.mark.parametrize(("mode", "reserving"), [(1, "ERROR_NOT_SUPPORTED"), (2, "SUCCESS")])
def test_virtual_memory_can_be_reported_and_yet_refused(mode, reserving):
    with simulator.settings(vmm_refused=mode):
        assert attribute_of_two_devices("VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED") == [1, 1]
        assert driver.cuMemAddressReserve(PAGE, 0, 0, 0)[0].name == f"CUDA_{reserving}"
        assert_refused(driver.cuMemCreate(PAGE, properties(), 0), "NOT_SUPPORTED")


def test_the_host_and_every_device_share_managed_memory_in_stream_order():
    x, stream = Memory(int(ok(driver.cuMemAllocManaged(8, 1)))), new_bare_stream()
    ctypes.memset(x.data_ptr, 1, 8)
    assert witness.read_by_kernel(x, 1).tolist() == [1] * 8
    witness.queue_fill(x, 2, stream)
    assert ctypes.string_at(x.data_ptr, 1) == b"\1"
    assert_violation(driver.cuMemFree(x.data_ptr))
    ok(driver.cuStreamSynchronize(stream))
    assert ctypes.string_at(x.data_ptr, 1) == b"\2"

    is_managed = partial(driver.cuPointerGetAttribute, Pointer.CU_POINTER_ATTRIBUTE_IS_MANAGED)
    assert ok(is_managed(x.data_ptr + 1))
    assert not ok(is_managed(allocated().data_ptr))
    ok(driver.cuMemFree(x.data_ptr))
    assert_refused(is_managed(x.data_ptr), "INVALID_VALUE")


def test_a_blank_kernel_keeps_its_stream_busy():
    module, stream = ok(driver.cuModuleLoadData(b"any")), new_bare_stream()
    assert_refused(driver.cuModuleGetFunction(module, b"softmax"), "NOT_FOUND")
    with simulator.settings(blank_kernels=1):
        kernel = ok(driver.cuModuleGetFunction(module, b"softmax"))
    ok(driver.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, 0, 0))
    assert_refused(driver.cuStreamQuery(stream), "NOT_READY")
    witness.synchronize()


def entry_point(name):
    return ok(driver.cuGetProcAddress(name.encode(), 13000, 0))[0]


def test_every_exported_call_can_be_looked_up():
    symbols = run("nm", "--dynamic", "--defined-only", simulator.LIBRARY).stdout.split()
    names = {re.sub(r"_v\d$", "", name) for name in symbols if re.match("cu(?!Sim)", name)}
    missing = {name for name in names if entry_point(name) == entry_point("cuNothing")}
    assert missing == {"cuGetExportTable"}


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("x = vmmem.empty(1, device='cuda'); ctypes.string_at(x.data_ptr, 1)", -signal.SIGSEGV),
        ("driver.cuInit(0); driver.cuMemAlloc(8)", 70),
    ],
    ids=["host read", "no context"],
)
def test_a_whole_process_fails(code, status):
    program = f"import ctypes, vmmem; from witness import driver; {code}"
    assert subprocess.run([sys.executable, "-c", program], cwd=TESTS).returncode == status
