"""Device memory straight from the driver, for the tests of the simulated driver itself."""

import contextlib
import dataclasses

import pytest
import simulator
import witness
from witness import driver, ok

import vmmem

PAGE, DIRT = 2**21, 0xCD
READ, READ_WRITE, NO_ACCESS = 1, 3, 0


@pytest.fixture(autouse=True)
def current_context():
    with witness.context():
        yield


def assert_refused(results, error):
    assert results[0].name == f"CUDA_ERROR_{error}"


def assert_violation(results, error=None):
    assert results[0] != driver.CUresult.CUDA_SUCCESS
    if error:
        assert_refused(results, error)
    assert simulator.take_violations() == 1


@dataclasses.dataclass
class Memory:
    """Enough of an array for the functions of `witness`."""

    data_ptr: int
    nbytes: int = 8
    device: vmmem.Device = vmmem.cuda(0)  # noqa: RUF009

    def value(self, stream=None):
        (value,) = set(witness.peek(self, stream).tolist())
        return value


def allocated(device_id=0):
    with witness.context(device_id):
        return Memory(int(ok(driver.cuMemAlloc(8))), device=vmmem.cuda(device_id))


def properties(device_id=0, rdma=False):
    result = driver.CUmemAllocationProp()
    result.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    result.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    result.location.id = device_id
    result.allocFlags.gpuDirectRDMACapable = rdma
    return result


def set_access(address, device_id, flags=READ_WRITE, size=PAGE):
    access = driver.CUmemAccessDesc()
    access.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    access.location.id = device_id
    access.flags = driver.CUmemAccess_flags(flags)
    return driver.cuMemSetAccess(address, size, [access], 1)


def mapped(address=None):
    """The start of a page of cuda:0, which only that device may use."""
    address = address or int(ok(driver.cuMemAddressReserve(PAGE, 0, 0, 0)))
    handle = ok(driver.cuMemCreate(PAGE, properties(), 0))
    ok(driver.cuMemMap(address, PAGE, 0, handle, 0))
    ok(driver.cuMemRelease(handle))
    ok(set_access(address, 0))
    return Memory(address)


def recorded_event(stream):
    event = ok(driver.cuEventCreate(0))
    ok(driver.cuEventRecord(event, stream))
    return event


@contextlib.contextmanager
def peer_access(device_id, peer_id):
    with witness.context(peer_id) as peer, witness.context(device_id):
        ok(driver.cuCtxEnablePeerAccess(peer, 0))
        try:
            yield
        finally:
            ok(driver.cuCtxDisablePeerAccess(peer))
