"""How the simulated driver shares memory with other devices and processes."""

import ctypes
import subprocess
import sys

import pytest
import simulator
import witness
from bare_driver import (
    NO_ACCESS,
    READ,
    allocated,
    assert_refused,
    assert_violation,
    current_context,  # noqa: F401
    mapped,
    peer_access,
    set_access,
)
from witness import driver, new_bare_stream, ok

pytestmark = pytest.mark.sim


def filled(x):
    witness.queue_fill(x, 7, None)
    witness.synchronize()
    return x


def assert_no_access(x, device_id):
    target = allocated(device_id).data_ptr
    reading = witness.launch_copy_kernel(target, x.data_ptr, 8, device_id)
    assert_violation(reading, "ILLEGAL_ADDRESS")


def test_an_allocation_is_open_to_the_peer_that_enabled_access():
    x = filled(allocated())
    with peer_access(0, 1):
        assert_no_access(x, 1)
    with peer_access(1, 0):
        assert witness.read_by_kernel(x, 1).tolist() == [7] * 8
        assert_no_access(x, 2)
    assert_no_access(x, 1)


def test_a_mapping_is_open_only_as_far_as_it_was_granted():
    x = filled(mapped())
    with peer_access(1, 0):
        assert_no_access(x, 1)
    ok(set_access(x.data_ptr, 1, READ))
    assert witness.read_by_kernel(x, 1).tolist() == [7] * 8
    with witness.context(1):
        assert_violation(driver.cuMemsetD8(x.data_ptr, 0, 8), "ILLEGAL_ADDRESS")
    ok(set_access(x.data_ptr, 1, NO_ACCESS))
    assert_no_access(x, 1)


def test_enabling_twice_and_disabling_twice_are_refused():
    with witness.context(1) as peer, witness.context(0):
        with peer_access(0, 1):
            assert_refused(driver.cuCtxEnablePeerAccess(peer, 0), "PEER_ACCESS_ALREADY_ENABLED")
        assert_refused(driver.cuCtxDisablePeerAccess(peer), "PEER_ACCESS_NOT_ENABLED")


def test_devices_that_cannot_be_peers_can_still_copy():
    x, page, y = filled(allocated()), filled(mapped()), allocated(1)
    assert [ok(driver.cuDeviceCanAccessPeer(0, peer)) for peer in range(3)] == [0, 1, 1]
    with simulator.settings(no_peer=0b10), witness.context(0) as owner, witness.context(1) as user:
        assert [ok(driver.cuDeviceCanAccessPeer(0, peer)) for peer in range(3)] == [0, 0, 1]
        assert_refused(driver.cuCtxEnablePeerAccess(owner, 0), "PEER_ACCESS_UNSUPPORTED")
        assert_violation(set_access(page.data_ptr, 1), "INVALID_DEVICE")

        ok(driver.cuMemcpyAsync(y.data_ptr, x.data_ptr, 4, 0))
        assert_violation(driver.cuMemcpyAsync(y.data_ptr + 4, page.data_ptr, 4, 0))
        ok(driver.cuMemcpyPeerAsync(y.data_ptr + 4, user, page.data_ptr, owner, 4, 0))
        assert y.value() == 7


def test_mapped_memory_has_no_ipc_handle_and_a_process_cannot_open_its_own():
    assert_refused(driver.cuIpcGetMemHandle(mapped().data_ptr), "INVALID_VALUE")
    handle = ok(driver.cuIpcGetMemHandle(allocated().data_ptr))
    assert_refused(driver.cuIpcOpenMemHandle(handle, 1), "INVALID_CONTEXT")


# It uses ctypes rather than NVIDIA's bindings, which take long to import.
IMPORTER = """
import ctypes, sys

cuda = ctypes.CDLL("libcuda.so.1")
Handle = type("Handle", (ctypes.Structure,), {"_fields_": [("bytes", ctypes.c_char * 64)]})
memory, event = (Handle.from_buffer_copy(bytes.fromhex(text)) for text in sys.argv[1:])
context, ptr, again, opened = (ctypes.c_void_p() for _ in range(4))
eight, seen = ctypes.c_size_t(8), (ctypes.c_uint8 * 8)()
assert not any([
    cuda.cuInit(0),
    cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0),
    cuda.cuCtxSetCurrent(context),
    cuda.cuIpcOpenMemHandle_v2(ctypes.byref(ptr), memory, 1),
    cuda.cuIpcOpenMemHandle_v2(ctypes.byref(again), memory, 1),
    ptr.value - again.value,
    cuda.cuIpcCloseMemHandle(again),
    cuda.cuIpcOpenEventHandle(ctypes.byref(opened), event),
    cuda.cuStreamWaitEvent(None, opened, 0),
    cuda.cuMemcpyDtoH_v2(seen, ptr, eight),
    cuda.cuMemsetD8_v2(ptr, 9, eight),
    cuda.cuCtxSynchronize(),
])
print(list(seen), flush=True)
input()
cuda.cuMemcpyDtoH_v2(seen, ptr, eight)
assert cuda.cuIpcCloseMemHandle(ptr) == 0
"""


def test_two_processes_share_an_allocation_until_its_owner_frees_it():
    x, stream = filled(allocated()), new_bare_stream()
    flags = (
        driver.CUevent_flags.CU_EVENT_INTERPROCESS | driver.CUevent_flags.CU_EVENT_DISABLE_TIMING
    )
    event = ok(driver.cuEventCreate(flags))
    handles = ok(driver.cuIpcGetMemHandle(x.data_ptr)), ok(driver.cuIpcGetEventHandle(event))
    ok(driver.cuMemsetD8Async(x.data_ptr, 8, 4, stream))
    ok(driver.cuEventRecord(event, stream))

    texts = [ctypes.string_at(handle.getPtr(), 64).hex() for handle in handles]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", IMPORTER, *texts], text=True, **pipes) as importer:
        assert importer.stdout.readline() == "[8, 8, 8, 8, 7, 7, 7, 7]\n"
        assert x.value() == 9
        ok(driver.cuMemFree(x.data_ptr))
        _, errors = importer.communicate("\n")
    assert importer.returncode == 70
    assert errors.endswith("has freed it\n")
