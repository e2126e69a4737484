"""CuPy's hooks."""

import contextlib
import importlib
import os
import textwrap

import pytest
import stand_ins
import witness
from summaries import summaries
from support import MIB, TESTS, command, run_python

import vmmem

pytestmark = pytest.mark.peers


def as_array(ptr, nbytes):
    return vmmem.Storage.from_pointer(ptr, nbytes, "cuda:0").alloc_ndarray(0, nbytes, "uint8")


@pytest.fixture
def cupy(monkeypatch):
    """The real CuPy, with its calls into the CUDA runtime replaced: that needs a real driver."""
    cupy = importlib.import_module("cupy")
    monkeypatch.setattr(cupy.cuda, "get_current_stream", lambda: cupy.cuda.Stream.null)
    monkeypatch.setattr(cupy.cuda.runtime, "getDevice", lambda: 0)
    monkeypatch.setattr(cupy.cuda, "Device", contextlib.nullcontext)
    return cupy


@pytest.mark.sim
def test_device_memory(cupy, gpu_pool, streams, monkeypatch, manager):
    own, gpu_pool.limit = cupy.cuda.get_allocator(), 8 * MIB
    with vmmem.integrations.cupy.install(gpu_pool):
        array, nothing = cupy.empty(1000, "float32"), cupy.cuda.alloc(0)
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match="8,388,608"):
            cupy.cuda.alloc(9 * MIB)
        monkeypatch.setattr(cupy.cuda, "get_current_stream", lambda: streams[0])
        on_a_stream = cupy.cuda.alloc(100)
        monkeypatch.setattr(cupy.cuda, "get_current_stream", lambda: cupy.cuda.Stream.null)
        monkeypatch.setattr(cupy.cuda.runtime, "getDevice", lambda: 1)
        elsewhere = cupy.cuda.alloc(100)
    assert cupy.cuda.get_allocator() == own
    assert gpu_pool.owns(array.data.ptr)
    assert gpu_pool.stats().live_bytes == 4100
    assert elsewhere.device_id == 1
    assert manager.get_allocator("cuda:1").owns(elsewhere.ptr)
    witness.queue_fill(as_array(on_a_stream.ptr, 100), 1, streams[0])
    busy = on_a_stream.ptr
    del array, nothing, on_a_stream
    assert gpu_pool.stats().live_blocks == 0
    assert gpu_pool.empty(100, "uint8", stream=streams[1]).data_ptr != busy


@pytest.mark.sim
def test_pinned_memory(cupy):
    pool = vmmem.PooledAllocator("pinned")
    with vmmem.integrations.cupy.install(pool):
        memory = cupy.cuda.alloc_pinned_memory(100)
    memoryview(memory).cast("B")[:] = bytes(100)
    assert pool.stats().live_bytes == 100
    del memory
    assert pool.stats().live_bytes == 0
    with pytest.raises(ValueError, match="CUDA or pinned"):
        vmmem.integrations.cupy.install(device="cpu")


@pytest.mark.sim
@pytest.mark.parametrize("kind", [vmmem.PooledAllocator, vmmem.NaiveAllocator])
@pytest.mark.parametrize("device", ["cuda:0", "pinned"])
def test_blocks_are_aligned_as_in_cupy_s_own_pool(cupy, kind, device):
    allocate = cupy.cuda.alloc_pinned_memory if device == "pinned" else cupy.cuda.alloc
    with vmmem.integrations.cupy.install(kind(device)):
        blocks = [allocate(nbytes) for nbytes in (1, 1, 256, 257, 700, 70_000, 3 * MIB + 1, 1)]
    assert {block.ptr % 512 for block in blocks} == {0}


@pytest.mark.sim
def test_a_hook_on_the_default_follows_it_and_nests(cupy, gpu_pool, manager):
    usual, install = manager.get_or_create_allocator("cuda:0"), vmmem.integrations.cupy.install
    with install() as outer:
        with install(gpu_pool):
            inside = cupy.cuda.alloc(1)
        outside = cupy.cuda.alloc(1)
        assert (gpu_pool.owns(inside.ptr), usual.owns(outside.ptr)) == (True, True)
        manager.set_default_allocator(gpu_pool)
        later, served_by = cupy.cuda.alloc(1), outer.allocator
        manager.set_default_allocator(usual)
    assert (gpu_pool.owns(later.ptr), served_by) == (True, gpu_pool)
    with pytest.raises(vmmem.DeviceError, match="cuda:9"):
        install(device="cuda:9")


@pytest.mark.sim
def test_a_budget_comes_before_the_hook(cupy, gpu_pool):
    budget = vmmem.PooledAllocator("cuda:0")
    with vmmem.integrations.cupy.install(gpu_pool):
        with vmmem.use_allocator(budget, hosts=True), vmmem.use_allocator(gpu_pool):
            inside = cupy.cuda.alloc(1)
        with vmmem.use_allocator(budget):
            outside = cupy.cuda.alloc(1)
    assert (budget.owns(inside.ptr), gpu_pool.owns(outside.ptr)) == (True, True)


@pytest.mark.sim
def test_only_devices_in_use_are_opened():
    run_python("""
        import cupy, pytest, simulator
        cupy.cuda.get_current_stream = lambda: cupy.cuda.Stream.null
        cupy.cuda.runtime.getDevice = lambda: 1
        with simulator.counting_calls() as calls:
            for device in None, "cuda", "pinned":
                repr(vmmem.integrations.cupy.install(device=device))
        assert not calls
        with simulator.counting_calls() as calls:
            memory = cupy.cuda.alloc(100)
        assert calls["cuDevicePrimaryCtxRetain"] == 1
        assert vmmem.MemoryManager().get_allocator("cuda:1").owns(memory.ptr)
    """)


STARTING = "import stand_ins; stand_ins.redirect_cupy(); import cupy\n"


def run_with_cupy(code):
    """In a new process, with nothing mocked: on the stand-in runtime, or on a GPU."""
    run_python(STARTING + textwrap.dedent(code), env=stand_ins.environment())


def test_arrays_go_to_the_device_and_back():
    run_with_cupy("""
        import pytest, simulator
        pool = vmmem.PooledAllocator("cuda:0", limit=128 * MIB)
        pinned = vmmem.PooledAllocator("pinned")
        values, install = np.arange(MIB), vmmem.integrations.cupy.install
        with install(pool), install(pinned), cupy.cuda.Stream(non_blocking=True):
            x = cupy.asarray(values)
            with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
                cupy.empty(GIB)
            assert pool.owns(x.data.ptr) and (x.get() == values).all()
            assert not simulator.ON_GPU or ((x * 2).get() == values * 2).all()
        assert pinned.stats().allocs > 1
    """)


def test_streams_host_functions_and_graphs():
    run_with_cupy("""
        import simulator, warnings
        pool, runtime = vmmem.PooledAllocator("cuda:0"), cupy.cuda.runtime
        vmmem.integrations.cupy.install(pool)

        if not simulator.ON_GPU:
            cupy.empty(MIB)
            with simulator.counting_calls() as calls:
                cupy.cuda.alloc(MIB)
            assert set(calls) <= {"cuCtxGetDevice", "cuCtxGetCurrent"}, calls  # CuPy's own

        # An array may outlive a stream that CuPy does not own.
        handle = runtime.streamCreateWithFlags(1)
        with warnings.catch_warnings(action="ignore"), cupy.cuda.ExternalStream(handle):
            x = cupy.zeros(MIB)
        runtime.streamDestroy(handle)
        del x

        # The array holds the last reference to its stream, and a host function drops it.
        with cupy.cuda.Stream(non_blocking=True):
            held = [cupy.zeros(MIB)]
        stream = cupy.cuda.Stream(non_blocking=True)
        stream.launch_host_func(list.clear, held)
        stream.synchronize()
        pool.release()
        assert pool.stats()[:3] == (0, 0, 0)

        memory, no_memory = vmmem.GraphMemory(pool), contextlib.nullcontext()
        for use in memory.use(stream), no_memory:
            with stream:
                result = cupy.zeros(MIB, "uint8")
                with use:
                    stream.begin_capture()
                    scratch = cupy.empty_like(result)
                    assert pool.owns(scratch.data.ptr) == (use is not no_memory)
                    scratch.data.memset_async(5, MIB)
                    result.data.copy_from_device_async(scratch.data, MIB)
                    del scratch
                    graph = stream.end_capture()
                pool.release()
                other = cupy.zeros(MIB, "uint8")
                graph.launch()
                assert (result.get() == 5).all() and not other.get().any()
            memory.release()
    """)


@pytest.mark.usefixtures("two_devices")
def test_under_vmmem_run():
    program = STARTING + textwrap.dedent("""
        with cupy.cuda.Device(1):
            x = cupy.zeros(6 * 2**20, "uint8")
            try:
                cupy.empty(2**30, "uint8")
            except cupy.cuda.memory.OutOfMemoryError:
                print("refused", x.get().any())
    """)
    variables = os.environ | stand_ins.environment() | {"PYTHONPATH": str(TESTS)}
    result = command("run", "--cuda", "--limit", "64MiB", "-c", program, env=variables)
    (summary,) = (found for found in summaries(result.stderr).values() if "cupy" in found.hosts)
    assert (result.stdout, result.returncode) == ("refused False\n", 0)
    assert summary.hosts.endswith("torch on CUDA not imported, cupy hooked")
    assert {name: (on.live, on.refused) for name, on in summary.devices.items()} == {
        "cuda:1": (6, 1)
    }
