"""Reads and writes device memory through NVIDIA's own bindings, to check vmmem independently."""

import contextlib
import ctypes
import functools
import itertools

import numpy as np
from cuda.bindings import driver

GLOBAL_CAPTURE = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
RELAXED_CAPTURE = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED

# The simulated driver has a stand-in for this kernel, and a real one compiles it.
COPY_BYTES = b"""
.version 7.0
.target sm_75
.address_size 64
.visible .entry copy_bytes(.param .u64 source, .param .u64 target, .param .u32 count) {
    .reg .pred %outside;
    .reg .u16 %byte;
    .reg .u32 %block, %width, %thread, %index, %limit;
    .reg .u64 %offset, %from, %to;
    mov.u32 %block, %ctaid.x;
    mov.u32 %width, %ntid.x;
    mov.u32 %thread, %tid.x;
    mad.lo.u32 %index, %block, %width, %thread;
    ld.param.u32 %limit, [count];
    setp.ge.u32 %outside, %index, %limit;
    @%outside ret;
    cvt.u64.u32 %offset, %index;
    ld.param.u64 %from, [source];
    ld.param.u64 %to, [target];
    add.u64 %from, %from, %offset;
    add.u64 %to, %to, %offset;
    ld.u8 %byte, [%from];
    st.u8 [%to], %byte;
    ret;
}
\0"""


def ok(results):
    status, *values = results
    assert status == driver.CUresult.CUDA_SUCCESS, status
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


def new_bare_stream(flags=1, device_id=0):
    with context(device_id):
        return ok(driver.cuStreamCreate(flags))


def device_of(stream):
    """The device of a vmmem.Stream. Bare handles and the legacy stream are taken to be cuda:0's."""
    return stream.device.id if hasattr(stream, "device") else 0


def queue_wait(stream, other):
    """Makes `stream` wait for `other`'s work. In a capture, that is a fork or a join."""
    with context(device_of(other)):
        event = ok(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        ok(driver.cuEventRecord(event, handle_of(other)))
        with context(device_of(stream)):
            ok(driver.cuStreamWaitEvent(handle_of(stream), event, 0))
        ok(driver.cuEventDestroy(event))


def queue_copy(target, source, stream):
    with context(device_of(stream)):
        ok(driver.cuMemcpyAsync(target.data_ptr, source.data_ptr, source.nbytes, handle_of(stream)))


# Kernels


@functools.cache
def load_copy_kernel(device_id):
    with context(device_id):
        module = ok(driver.cuModuleLoadData(COPY_BYTES))
        return ok(driver.cuModuleGetFunction(module, b"copy_bytes"))


def launch_copy_kernel(target_ptr, source_ptr, nbytes, device_id, stream=None):
    """Returns the driver's status. Unlike a copy, a kernel needs access to a peer's memory."""
    values = int(source_ptr), int(target_ptr), nbytes
    types = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int
    shape = -(-nbytes // 256), 1, 1, 256, 1, 1
    kernel = load_copy_kernel(device_id)
    with context(device_id):
        return driver.cuLaunchKernel(kernel, *shape, 0, handle_of(stream), (values, types), 0)


def can_be_peers(device_id, other_id):
    return bool(ok(driver.cuDeviceCanAccessPeer(device_id, other_id)))


def read_by_kernel(array, device_id, stream=None):
    """The array's bytes, as a kernel on that device and stream sees them."""
    with context(device_id):
        pinned = ok(driver.cuMemAllocHost(array.nbytes))
        try:
            ok(launch_copy_kernel(pinned, array.data_ptr, array.nbytes, device_id, stream))
            ok(driver.cuStreamSynchronize(handle_of(stream)))
            return np.frombuffer(ctypes.string_at(pinned, array.nbytes), np.uint8)
        finally:
            ok(driver.cuMemFreeHost(pinned))


# Host functions

_host_functions, _keys = {}, itertools.count(1)


@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def _call_host_function(key):
    function, in_graph = _host_functions[key]
    if not in_graph:
        del _host_functions[key]
    function()


def launch_host_function(stream, function):
    """Queues `function()`, for the driver's thread to call. The simulated driver calls it only once
    something waits for it. Unless it was captured, that thread also drops the reference to it."""
    key, address = next(_keys), ctypes.cast(_call_host_function, ctypes.c_void_p).value
    with context(device_of(stream)):
        _host_functions[key] = function, bool(ok(driver.cuStreamIsCapturing(handle_of(stream))))
        ok(driver.cuLaunchHostFunc(handle_of(stream), driver.CUhostFn(address), key))


# Graphs


class Graph:
    """What `capturing` captured. It can be launched once the `with` statement has ended."""

    def __init__(self, device_id):
        self.device_id, self.handle, self.executable = device_id, None, None

    def launch(self, stream=None):
        with context(self.device_id):
            if self.executable is None:
                self.executable = ok(driver.cuGraphInstantiate(self.handle, 0))
            ok(driver.cuGraphLaunch(self.executable, handle_of(stream)))

    def node_count(self):
        return ok(driver.cuGraphGetNodes(self.handle))[1]

    def destroy(self):
        """Launches that are under way still finish."""
        if self.executable is not None:
            ok(driver.cuGraphExecDestroy(self.executable))
        ok(driver.cuGraphDestroy(self.handle))


@contextlib.contextmanager
def capturing(stream, mode=GLOBAL_CAPTURE):
    """Yields a Graph. Fails unless the capture is still intact at the end."""
    graph = Graph(device_of(stream))
    with context(graph.device_id):
        ok(driver.cuStreamBeginCapture(handle_of(stream), mode))
    try:
        yield graph
    finally:
        with context(graph.device_id):
            graph.handle = ok(driver.cuStreamEndCapture(handle_of(stream)))
