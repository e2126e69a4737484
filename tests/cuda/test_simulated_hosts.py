"""PyTorch's and CuPy's GPU hooks, on the simulated driver. test_real_hosts.py is for a GPU."""

import contextlib
import importlib

import pytest
import witness
from support import MIB

import vmmem

pytestmark = [pytest.mark.peers, pytest.mark.sim]


@pytest.fixture
def simulated(monkeypatch, tmp_path):
    return importlib.import_module("simulated_torch").SimulatedTorch(monkeypatch, tmp_path)


def on_stream(torch, stream):
    return torch.cuda.stream(torch.cuda.ExternalStream(stream.handle))


def as_array(ptr, nbytes):
    return vmmem.Storage.from_pointer(ptr, nbytes, "cuda:0").alloc_ndarray(0, nbytes, "uint8")


def test_pytorch_s_pluggable_allocator(torch, simulated, gpu_pool, streams, manager):
    gpu_pool.limit = 16 * MIB
    hook, (first, other) = vmmem.integrations.torch.install(gpu_pool), streams
    nothing = [torch.empty(0, device="cuda:0") for _ in range(2)]
    assert len({None, *(tensor.data_ptr() for tensor in nothing)}) == 3
    elsewhere = torch.empty(5, device="cuda:1")
    assert manager.get_allocator("cuda:1").owns(elsewhere.data_ptr())

    with on_stream(torch, first):
        busy = torch.empty(4 * MIB, device="cuda:0")
        busy.record_stream(torch.cuda.ExternalStream(other.handle))
        witness.queue_fill(as_array(busy.data_ptr(), 4 * MIB), 1, other)
        del busy
        tensor = torch.empty(4 * MIB, device="cuda:0")
    witness.queue_fill(as_array(tensor.data_ptr(), 4 * MIB), 2, first)
    first.synchronize()
    witness.synchronize()
    assert (witness.peek(as_array(tensor.data_ptr(), 4 * MIB)) == 2).all()

    with pytest.raises(torch.OutOfMemoryError, match="out of memory on cuda:0"):
        torch.empty(15 * MIB, device="cuda:0")
    with (
        witness.capturing(first),
        on_stream(torch, first),
        pytest.raises(RuntimeError, match="captur"),
    ):
        torch.empty(1, device="cuda:0")
    with pytest.raises(vmmem.HookError, match="cannot change its CUDA allocator"):
        hook.uninstall()
    assert hook.installed
    del tensor, nothing
    torch.cuda.empty_cache()
    assert gpu_pool.stats()[:3] == (0, 0, 0)


def test_pytorch_cannot_be_hooked_once_it_has_used_cuda(torch, simulated):
    torch.empty(1, device="cuda:0")
    with pytest.raises(vmmem.HookError, match="already used CUDA"):
        vmmem.integrations.torch.install(device="cuda")


def test_each_mem_pool_has_its_own_allocator(torch, simulated, streams):
    allocators = [vmmem.PooledAllocator("cuda:0", limit=8 * MIB) for _ in range(2)]
    for allocator in allocators:
        with torch.cuda.use_mem_pool(vmmem.integrations.torch.mem_pool(allocator)):
            with on_stream(torch, streams[0]):
                busy = torch.empty(6 * MIB, device="cuda:0")
            assert allocator.owns(busy.data_ptr())
            with pytest.raises(torch.OutOfMemoryError):
                torch.empty(4 * MIB, device="cuda:0")
            witness.queue_fill(as_array(busy.data_ptr(), 6 * MIB), 1, streams[0])
            del busy
            with on_stream(torch, streams[1]):
                tensor = torch.empty(6 * MIB, device="cuda:0")
        witness.queue_fill(as_array(tensor.data_ptr(), 6 * MIB), 2, streams[1])
        streams[1].synchronize()
        witness.synchronize()
        assert (witness.peek(as_array(tensor.data_ptr(), 6 * MIB)) == 2).all()
        del tensor
        assert allocator.stats().live_blocks == 0


def test_borrowing_follows_pytorch_s_streams(torch, simulated, streams):
    backend, (current, other) = vmmem.integrations.torch.backend("cuda:0"), streams
    allocator = vmmem.NaiveAllocator("cuda:0", backend=backend)
    with on_stream(torch, current):
        x, named = allocator.empty(100), allocator.empty(100, stream=other)
        with pytest.raises(vmmem.OutOfMemoryError):
            allocator.empty(100 * MIB)
    assert x.in_same_stream(current)
    x.record_stream(other)
    del x, named
    backend.empty_cache()
    assert simulated.allocator.calls == [
        ("allocate", current.handle),
        ("allocate", other.handle),
        *[("allocate", current.handle)] * 2,  # the refused request, and its second try
        ("record", other.handle),
        ("free", current.handle),
        ("free", other.handle),
        ("empty_cache",),
    ]


def test_borrowed_pinned_memory_goes_back_only_after_its_copies(simulated, streams):
    backend = vmmem.integrations.torch.backend("pinned")
    allocator = vmmem.NaiveAllocator("pinned", backend=backend)
    allocator.empty(MIB, zero=True).copyto("cuda:0", stream=streams[0])
    assert simulated.allocator.storages
    allocator.release()
    backend.empty_cache()
    assert not simulated.allocator.storages
    assert simulated.allocator.calls[-1] == ("empty_host_cache",)


@pytest.fixture
def cupy(monkeypatch):
    """The real CuPy, with its calls into the CUDA runtime replaced: that needs a real driver."""
    cupy = importlib.import_module("cupy")
    monkeypatch.setattr(cupy.cuda, "get_current_stream", lambda: cupy.cuda.Stream.null)
    monkeypatch.setattr(cupy.cuda.runtime, "getDevice", lambda: 0)
    monkeypatch.setattr(cupy.cuda, "Device", contextlib.nullcontext)
    return cupy


def test_cupy_s_device_memory(cupy, gpu_pool, streams, monkeypatch, manager, no_gc):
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


def test_cupy_s_pinned_memory(cupy, no_gc):
    pool = vmmem.PooledAllocator("pinned")
    with vmmem.integrations.cupy.install(pool):
        memory = cupy.cuda.alloc_pinned_memory(100)
    memoryview(memory).cast("B")[:] = bytes(100)
    assert pool.stats().live_bytes == 100
    del memory
    assert pool.stats().live_bytes == 0
    with pytest.raises(ValueError, match="CUDA or pinned"):
        vmmem.integrations.cupy.install(device="cpu")
