"""PyTorch and CuPy on a GPU, each case in a new process. If either is missing, its cases fail."""

import pytest
import simulator
from support import run_python

pytestmark = pytest.mark.skipif(not simulator.ON_GPU, reason="needs a GPU (make test-gpu)")


def test_pytorch_s_pluggable_allocator():
    run_python("""
        import pytest, torch
        pool = vmmem.PooledAllocator("cuda:0", limit=512 * MIB)
        hook = vmmem.integrations.torch.install(pool)
        values, side = torch.arange(MIB), torch.cuda.Stream()
        x = values.cuda()
        assert pool.owns(x.data_ptr())
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(10**8)
            doubled = x * 2
        x.record_stream(side)
        del x
        torch.zeros(MIB, dtype=torch.int64, device="cuda")
        side.synchronize()
        assert torch.equal(doubled.cpu(), values * 2)
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(GIB, device="cuda")
        with pytest.raises(vmmem.HookError):
            hook.uninstall()
        del doubled
        torch.cuda.empty_cache()
        assert pool.stats().reserved_bytes == 0
    """)


def test_pytorch_s_mem_pool():
    run_python("""
        import pytest, torch
        pool = vmmem.PooledAllocator("cuda:0", limit=128 * MIB)
        mem_pool = vmmem.integrations.torch.mem_pool(pool)
        with torch.cuda.use_mem_pool(mem_pool):
            x = torch.ones(MIB, device="cuda")
            with pytest.raises(torch.OutOfMemoryError):
                torch.empty(GIB, device="cuda")
        assert pool.owns(x.data_ptr()) and x.sum().item() == MIB
    """)


def test_borrowing_from_pytorch():
    run_python("""
        import torch
        side = torch.cuda.Stream()
        with torch.cuda.stream(side), vmmem.integrations.torch.scratch("cuda:0") as scratch:
            x = scratch.empty(MIB, zero=True)
            assert x.in_same_stream(side.cuda_stream) and not x.numpy().any()
            assert torch.cuda.memory_allocated() >= 4 * MIB
            x.record_stream(None)
        assert torch.cuda.memory_allocated() == 0
        with vmmem.integrations.torch.scratch("pinned") as scratch:
            assert torch.from_numpy(np.asarray(scratch.empty(MIB))).is_pinned()
        for device in "cuda:0", "pinned":
            vmmem.integrations.torch.backend(device).empty_cache()
        assert torch.cuda.memory_reserved() == 0
    """)


def test_cupy():
    run_python("""
        import cupy, pytest
        pool = vmmem.PooledAllocator("cuda:0", limit=128 * MIB)
        pinned = vmmem.PooledAllocator("pinned")
        values, install = np.arange(MIB), vmmem.integrations.cupy.install
        with install(pool), install(pinned), cupy.cuda.Stream(non_blocking=True):
            x = cupy.asarray(values)
            with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
                cupy.empty(GIB)
            assert pool.owns(x.data.ptr) and (x.copy().get() == values).all()
        assert pinned.stats().allocs > 1
    """)
