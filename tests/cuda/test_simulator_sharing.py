"""How the simulated driver shares memory with other devices and processes."""

import ctypes
import os
import subprocess
import sys

import pytest
import simulator
import witness
from bare_driver import (
    NO_ACCESS,
    PAGE,
    READ,
    Memory,
    allocated,
    assert_refused,
    assert_violation,
    current_context,  # noqa: F401
    mapped,
    peer_access,
    properties,
    set_access,
)
from shared_holdings import holdings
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


HANDLE_TYPES = driver.CUmemAllocationHandleType
DESCRIPTOR = HANDLE_TYPES.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


def create_handle(device_id=0, handle_type=DESCRIPTOR):
    wanted = properties(device_id)
    wanted.requestedHandleTypes = handle_type
    return driver.cuMemCreate(PAGE, wanted, 0)


def map_and_release(handle):
    address = int(ok(driver.cuMemAddressReserve(PAGE, 0, 0, 0)))
    ok(driver.cuMemMap(address, PAGE, 0, handle, 0))
    ok(driver.cuMemRelease(handle))
    return Memory(address)


def test_a_descriptor_alone_keeps_exported_memory():
    before, handle = holdings(), ok(create_handle())
    first, second = (ok(driver.cuMemExportToShareableHandle(handle, DESCRIPTOR, 0)) for _ in "12")
    assert first != second
    assert os.get_inheritable(second)
    os.close(first)
    x = map_and_release(handle)
    ok(set_access(x.data_ptr, 0))
    ok(driver.cuMemUnmap(filled(x).data_ptr, PAGE))

    handles = [ok(driver.cuMemImportFromShareableHandle(second, DESCRIPTOR)) for _ in "12"]
    os.close(second)
    assert int(handles[0]) != int(handles[1])
    y, z = map(map_and_release, handles)
    assert_no_access(y, 0)
    for imported in y, z:
        ok(set_access(imported.data_ptr, 0))
    assert y.value() == 7
    witness.queue_fill(y, 9, None)
    assert z.value() == 9

    for imported in y, z:
        ok(driver.cuMemUnmap(imported.data_ptr, PAGE))
    assert holdings() == before


def test_what_cannot_be_exported_or_imported():
    plain = ok(create_handle(handle_type=HANDLE_TYPES.CU_MEM_HANDLE_TYPE_NONE))
    assert_violation(driver.cuMemExportToShareableHandle(plain, DESCRIPTOR, 0), "INVALID_VALUE")
    handle = ok(create_handle())
    assert_violation(driver.cuMemExportToShareableHandle(handle, DESCRIPTOR, 1))
    descriptor = ok(driver.cuMemExportToShareableHandle(handle, DESCRIPTOR, 0))
    imported = ok(driver.cuMemImportFromShareableHandle(descriptor, DESCRIPTOR))
    assert_violation(driver.cuMemExportToShareableHandle(imported, DESCRIPTOR, 0))
    for released in plain, handle, imported:
        ok(driver.cuMemRelease(released))
    assert_violation(driver.cuMemExportToShareableHandle(handle, DESCRIPTOR, 0))

    with simulator.settings(hidden_devices=1):
        refusal = driver.cuMemImportFromShareableHandle(descriptor, DESCRIPTOR)
        assert_refused(refusal, "NOT_SUPPORTED")
    os.close(descriptor)
    assert_violation(driver.cuMemImportFromShareableHandle(descriptor, DESCRIPTOR))
    with open(__file__) as other:
        assert_violation(driver.cuMemImportFromShareableHandle(other.fileno(), DESCRIPTOR))


def test_a_device_says_whether_it_can_export():
    attributes = driver.CUdevice_attribute
    exports = attributes.CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED
    with simulator.settings(no_export=0b10):
        assert [ok(driver.cuDeviceGetAttribute(exports, index)) for index in range(3)] == [1, 0, 0]
        assert_refused(create_handle(1), "NOT_SUPPORTED")
    assert_refused(create_handle(0, HANDLE_TYPES.CU_MEM_HANDLE_TYPE_FABRIC), "NOT_SUPPORTED")


def test_a_device_keeps_its_uuid_under_another_number():
    first, second = (ok(driver.cuDeviceGetUuid(index)).bytes for index in range(2))
    with simulator.settings(hidden_devices=1):
        assert ok(driver.cuDeviceGetUuid(0)).bytes == second != first
