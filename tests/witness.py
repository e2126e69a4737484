"""Reads and writes device memory through NVIDIA's own bindings, to check vmmem independently."""

import contextlib

import numpy as np
from cuda.bindings import driver

GLOBAL_CAPTURE = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL


def ok(results):
    status, *values = results
    assert status == driver.CUresult.CUDA_SUCCESS
    return values[0] if len(values) == 1 else values


@contextlib.contextmanager
def context(device_id=0):
    ok(driver.cuInit(0))
    primary = ok(driver.cuDevicePrimaryCtxRetain(device_id))
    ok(driver.cuCtxPushCurrent(primary))
    try:
        yield primary
    finally:
        ok(driver.cuCtxPopCurrent())


def current_context():
    return int(ok(driver.cuCtxGetCurrent()))


def handle_of(stream):
    return getattr(stream, "handle", stream or 0)


def queue_fill(array, value, stream):
    with context(array.device.id):
        ok(driver.cuMemsetD8Async(array.data_ptr, value, array.nbytes, handle_of(stream)))


def synchronize(device_id=0):
    with context(device_id):
        ok(driver.cuCtxSynchronize())


def peek(array, stream=None):
    """The array's bytes, as work queued on one stream sees them."""
    result = np.empty(array.nbytes, np.uint8)
    with context(array.device.id):
        ok(driver.cuMemcpyDtoHAsync(result, array.data_ptr, array.nbytes, handle_of(stream)))
        ok(driver.cuStreamSynchronize(handle_of(stream)))
    return result


def new_bare_stream(flags=1):
    with context():
        return ok(driver.cuStreamCreate(flags))


@contextlib.contextmanager
def capturing(stream):
    """Fails unless the capture is still intact at the end."""
    with context():
        ok(driver.cuStreamBeginCapture(handle_of(stream), GLOBAL_CAPTURE))
    try:
        yield
    finally:
        with context():
            ok(driver.cuGraphDestroy(ok(driver.cuStreamEndCapture(handle_of(stream)))))
