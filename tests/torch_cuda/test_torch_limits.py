"""The memory fraction, running out of memory, and cuDNN's benchmark."""

import pytest
import torch
from fresh_process import COMPUTES_VALUES, in_fresh_process
from torch_cases import MIB, allow, check_accounts, empty, hooked, install, with_both_allocators

import vmmem


def fits(nbytes):
    try:
        empty(nbytes)
    except torch.OutOfMemoryError:
        return False
    return True


@with_both_allocators
def test_the_fraction_bounds_the_device():
    fractions = [torch.cuda.get_per_process_memory_fraction()]
    allow(65 * MIB)
    fractions.append(torch.cuda.get_per_process_memory_fraction())
    assert [fits(64 * MIB), fits(66 * MIB)] == [True, False]
    torch.cuda.set_per_process_memory_fraction(0.0)
    torch.cuda.empty_cache()
    assert not fits(1)
    torch.cuda.set_per_process_memory_fraction(1.0)
    assert fits(128 * MIB)
    return fractions


@with_both_allocators
def test_a_fraction_below_present_use_stops_growth():
    first, second = empty(64 * MIB), empty(64 * MIB)
    allow(33 * MIB)
    assert not fits(16 * MIB)
    del first
    torch.cuda.empty_cache()
    assert not fits(16 * MIB)
    del second
    torch.cuda.empty_cache()
    assert [fits(32 * MIB), fits(64 * MIB)] == [True, False]


@in_fresh_process
def test_a_fraction_never_raises_the_allocator_s_own_limit():
    pool = vmmem.PooledAllocator("cuda:0", limit=64 * MIB)
    install(pool)
    allow(128 * MIB)
    assert not fits(66 * MIB)
    allow(33 * MIB)
    assert not fits(34 * MIB)
    torch.cuda.set_per_process_memory_fraction(1.0)
    assert pool.limit == 64 * MIB


@with_both_allocators
def test_the_fraction_of_pytorch_s_settings():
    torch._C._accelerator_setAllocatorSettings("per_process_memory_fraction:0.125")
    eighth = torch.cuda.mem_get_info()[1] // 8
    return torch.cuda.get_per_process_memory_fraction(), fits(eighth + 2 * MIB), fits(eighth // 2)


@with_both_allocators
def test_running_out_is_reported_counted_and_survived():
    seen = []
    _kept = empty(32 * MIB)
    allow(65 * MIB)
    torch.cuda.memory._record_memory_history(context=None)

    def observe(device, size, allowed, free):
        seen.append((device, size, allowed // MIB, torch.cuda.memory_allocated()))
        check_accounts()

    torch._C._cuda_attach_out_of_memory_observer(observe)
    message = r"^CUDA out of memory\. Tried to allocate 64\.00 MiB\. GPU 0 .* 65\.00 MiB allowed"
    with pytest.raises(torch.OutOfMemoryError, match=message) as caught:
        empty(64 * MIB)
    assert ("out of memory on cuda:0" in str(caught.value)) == hooked()
    with pytest.raises(torch.OutOfMemoryError, match="more than 1EB"):
        empty(2**62)
    assert fits(16 * MIB)
    stats, events = torch.cuda.memory_stats(), torch.cuda.memory._snapshot()["device_traces"][0]
    sizes = [event["size"] for event in events if event["action"] == "oom"]
    return seen, sizes, stats["num_ooms"], stats["num_alloc_retries"]


@in_fresh_process
def test_holes_between_live_tensors_serve_a_large_one():
    install()
    allow(65 * MIB)
    tensors = [empty(4 * MIB) for _ in range(16)]
    del tensors[::2]
    assert fits(32 * MIB)
    check_accounts()


@pytest.mark.parametrize("room", [7 * MIB, 512 * MIB])
@with_both_allocators
def test_cudnn_s_benchmark_finds_a_workspace_that_fits(room):
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    layer, images = torch.nn.Conv2d(8, 8, 3), torch.randn(4, 8, 32, 32)
    expected = layer(images).detach()
    layer, images = layer.cuda(), images.cuda()
    allow(room)
    result = layer(images)
    result.sum().backward()
    if COMPUTES_VALUES:
        torch.testing.assert_close(result.cpu(), expected, atol=1e-3, rtol=1e-3)
    assert layer.weight.grad.shape == layer.weight.shape
    assert torch.cuda.max_memory_reserved() <= room
