import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import MIB, run_python

import vmmem

pytestmark = pytest.mark.peers


@pytest.fixture
def bridge():
    return vmmem.integrations.torch


def test_onednn_s_blocks_cross_an_install_and_an_uninstall():
    run_python("""
        import torch
        pool, install = vmmem.PooledAllocator("cpu"), vmmem.integrations.torch.install
        earlier = torch.ones(300, 300).to_mkldnn()
        with install(pool):
            during = torch.ones(300, 300).to_mkldnn()
            del earlier
        later = torch.ones(300, 300).to_mkldnn()
        with install(vmmem.NaiveAllocator("cpu")):
            assert pool.stats().live_blocks == 1 and during.to_dense().sum() == 90_000
            del during, later
        assert pool.stats().live_blocks == 0
        install()
        sys.kept = torch.ones(MIB)
    """)


def test_the_profiler_still_sees_memory(torch, bridge, pool):
    cpu = [torch.profiler.ProfilerActivity.CPU]
    with (
        bridge.install(pool),
        torch.profiler.profile(activities=cpu, profile_memory=True) as profile,
    ):
        tensor = torch.empty(12345, dtype=torch.uint8)
        assert pool.owns(tensor.data_ptr())
        del tensor
    assert [event.cpu_memory_usage for event in profile.events()] == [12345, -12345]


def test_tensors_can_be_empty_resized_and_lazily_cloned(torch, bridge, pool):
    with bridge.install(pool):
        tensor = torch.empty(0).resize_(1000).fill_(3)
        copy = tensor._lazy_clone().add_(1)
    assert pool.owns(tensor.data_ptr())
    assert (tensor.sum(), copy.sum()) == (3000, 4000)


@pytest.mark.parametrize("switch", ["0", "1"])
def test_tensors_get_huge_pages_only_if_pytorch_would_ask(switch):
    program = """
        import torch
        ordinary = torch.empty(16 * MIB, dtype=torch.uint8)
        with vmmem.integrations.torch.install():
            ours = torch.empty(16 * MIB, dtype=torch.uint8)
        print(*("hg" in flags_at(tensor.data_ptr() + 8 * MIB) for tensor in (ordinary, ours)))
    """
    if "[madvise]" not in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text():
        pytest.skip("needs huge pages that are given on request")
    expected = [str(switch == "1")] * 2
    assert run_python(program, {"THP_MEM_ALLOC_ENABLE": switch}).split() == expected


def test_an_install_that_has_no_effect_says_so():
    output = run_python("""
        import torch
        c10 = ctypes.CDLL(f"{os.path.dirname(torch.__file__)}/lib/libc10.so")
        get, put = c10._ZN3c1015GetCPUAllocatorEv, c10._ZN3c1015SetCPUAllocatorEPNS_9AllocatorEh
        get.restype = ctypes.c_void_p
        put(ctypes.c_void_p(get()), 200)  # another library's, at a higher priority
        try:
            vmmem.integrations.torch.install()
        except vmmem.HookError as error:
            print(error)
    """)
    assert "another library has set its allocator" in output


def test_processes_that_start_together_compile_once(tmp_path, monkeypatch):
    compiler = tmp_path / "counting compiler"
    compiler.write_text(f'#!/bin/sh\necho once >> "{tmp_path}/calls"\nexec c++ "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", f"'{compiler}' -Wall -Wextra -Werror")
    monkeypatch.setenv("VMMEM_CACHE_DIR", str(tmp_path / "new cache"))
    program = [sys.executable, "-P", "-c", "import vmmem; vmmem.integrations.torch.install()"]
    assert [process.wait() for process in [subprocess.Popen(program) for _ in range(3)]] == [0] * 3
    assert (tmp_path / "calls").read_text() == "once\n"


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("CXX", "no-such-compiler", "needs a C\\+\\+20 compiler.*no-such-compiler"),
        ("CXX", "false", "did not compile against PyTorch 2"),
        ("VMMEM_CACHE_DIR", "/dev/null/cache", "writable folder"),
    ],
)
def test_a_shim_that_cannot_be_built(bridge, tmp_path, monkeypatch, variable, value, message):
    monkeypatch.setenv("VMMEM_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv(variable, value)
    with pytest.raises(vmmem.HookError, match=message):
        bridge._shim.shim_path()
    assert not list(tmp_path.glob("*.so"))


# ---- Borrowing ----


def test_a_borrowing_allocator_takes_tensors(bridge, pool):
    backend = bridge.backend("cpu")
    allocator = vmmem.NaiveAllocator("cpu", backend=backend)
    with bridge.install(pool):  # to count what PyTorch hands out
        array = allocator.empty(1000, zero=True, alignment=4096)
    assert pool.owns(array.data_ptr)
    assert not np.asarray(array).any()
    del array
    backend.empty_cache()
    assert pool.stats().live_blocks == 0
    with pytest.raises(vmmem.OutOfMemoryError):
        allocator.empty(2**45, "uint8")


def test_pytorch_can_run_on_a_pool_that_borrows_from_it(torch, bridge):
    pool = vmmem.PooledAllocator("cpu", backend=bridge.backend("cpu"))
    with bridge.install(pool):
        tensor = torch.ones(MIB)
    assert pool.owns(tensor.data_ptr())


def test_scratch_memory_is_returned_even_if_names_remain(torch, bridge):
    def operator():
        with bridge.scratch("cpu") as scratch:
            kept.extend([scratch, scratch.empty((10, 10), zero=True)])
            assert scratch.allocator.owns(scratch.alloc(MIB))
            assert torch.from_dlpack(kept[1]).sum() == 0
            raise KeyError

    kept = []
    with pytest.raises(KeyError):
        operator()
    scratch, array = kept
    assert scratch.allocator.stats().live_blocks == 0
    assert np.asarray(array).shape == (0,)
    with pytest.raises(ValueError, match="has ended"):
        scratch.empty(1)


@pytest.mark.parametrize("export", ["view", "buffer", "dlpack"])
def test_what_escapes_from_scratch_stays_valid(torch, bridge, export, no_gc):
    share = {"view": lambda x: x.view((2, 3)), "buffer": np.asarray, "dlpack": torch.from_dlpack}
    with bridge.scratch() as scratch:
        escaped = share[export](scratch.empty((2, 3)).copyfrom(np.ones((2, 3), np.float32)))
    assert scratch.allocator.stats().live_blocks == 1
    assert np.from_dlpack(escaped).tolist() == [[1] * 3] * 2
    del escaped
    assert scratch.allocator.stats().live_blocks == 0


def test_a_build_without_cuda_says_so(torch, bridge, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    for call in lambda: bridge.install(device="cuda"), bridge.mem_pool:
        with pytest.raises(vmmem.HookError, match="no CUDA device"):
            call()
    for device in "cuda", "pinned":
        with pytest.raises(vmmem.DeviceError, match="cannot allocate on"):
            bridge.backend(device)
    with pytest.raises(ValueError, match="not pinned"):
        bridge.install(device="pinned")
