"""Installing the CUDA hook, and the basic hook that serves where the full one cannot be built."""

import os

import pytest
import simulator
import torch
import witness
from fresh_process import in_fresh_process
from torch_cases import MIB, empty, filled, install, keep_busy, values

import vmmem


def open_devices():
    states = map(witness.driver.cuDevicePrimaryCtxGetState, range(torch.cuda.device_count()))
    return [device for device, state in enumerate(states) if witness.ok(state)[1]]


@pytest.mark.sim
@in_fresh_process
def test_only_the_devices_in_use_are_opened():
    with simulator.counting_calls() as calls:
        repr(install())
    assert not calls
    assert not torch.cuda.is_initialized()
    torch.cuda.set_device(1)
    tensor = empty(100)
    torch.cuda.set_per_process_memory_fraction(0.5, 0)
    torch.cuda.memory._record_memory_history()
    torch.cuda.reset_peak_memory_stats(0)
    torch.cuda.memory_snapshot()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_allocated(0) == 0
    assert open_devices() == [1]
    assert vmmem.MemoryManager().get_allocator("cuda:1").owns(tensor.data_ptr())


@in_fresh_process
def test_a_child_that_is_forked_after_installing_can_use_cuda():
    hook = install()
    if not (child := os.fork()):
        try:
            tensor = empty(100)
            os._exit(0 if hook.allocator.owns(tensor.data_ptr()) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@in_fresh_process
def test_the_latest_allocator_serves_and_the_hook_stays():
    install()
    install(vmmem.PooledAllocator("cuda:0"))
    hook = install(vmmem.PooledAllocator("cuda:0", limit=16 * MIB))
    tensor = empty(100)
    assert hook.allocator.owns(tensor.data_ptr())
    with pytest.raises(torch.OutOfMemoryError, match="out of memory on cuda:0"):
        empty(17 * MIB)
    with pytest.raises(vmmem.HookError, match="cannot change its CUDA allocator"):
        hook.uninstall()
    assert hook.installed
    del tensor
    torch.cuda.empty_cache()
    assert hook.allocator.stats()[:3] == (0, 0, 0)


@in_fresh_process
def test_pytorch_cannot_be_hooked_once_it_has_used_cuda():
    empty(1)
    with pytest.raises(vmmem.HookError, match="already used CUDA"):
        install()


@in_fresh_process
def test_another_library_s_allocator_stays():
    pluggable = vmmem.integrations.torch._hooking._pluggable("cuda_alloc", "cuda_free")
    torch.cuda.change_current_allocator(pluggable)
    with pytest.raises(vmmem.HookError, match="another library has set"):
        install()


@in_fresh_process
def test_tensors_and_graphs_may_outlive_python():
    install()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = empty(MIB).zero_()
    torch.kept_until_exit = graph, result, torch.cuda.MemPool(), empty(100)
    assert torch.cuda.memory_allocated() > MIB


@pytest.mark.parametrize(
    ("obstacle", "advice"),
    [
        ("version", "upgrade it to 2.10"),
        ("headers", "headers of CUDA 99 were not found.*pip install"),
        ("backend", "already 'cudaMallocAsync'"),
    ],
)
@in_fresh_process
def test_the_basic_hook_says_what_is_missing_and_still_serves(obstacle, advice):
    bridge, pool = vmmem.integrations.torch, vmmem.PooledAllocator("cuda:0", limit=32 * MIB)
    bridge._shim.shim()
    if obstacle == "version":
        torch.__version__ = "2.9.1"
    elif obstacle == "headers":
        torch.version.cuda = "99.0"
    else:
        torch.cuda.get_allocator_backend = lambda: "cudaMallocAsync"
    with pytest.warns(RuntimeWarning, match=f"without memory statistics.*{advice}"):
        bridge.install(pool)

    side, tensor = torch.cuda.Stream(), filled(4 * MIB, 1)
    assert pool.owns(tensor.data_ptr())
    with torch.cuda.stream(side):
        keep_busy()
        copy = tensor.clone()
    tensor.record_stream(side)
    del tensor
    filled(4 * MIB, 2)
    side.synchronize()
    assert values(copy) == {1}
    with pytest.raises(torch.OutOfMemoryError, match="out of memory on cuda:0"):
        empty(32 * MIB)
    del copy
    torch.cuda.empty_cache()
    assert pool.stats()[:3] == (0, 0, 0)
