"""The three allocators that can serve PyTorch's CUDA tensors, for a process that is to use one."""

import importlib
import os

import torch

import vmmem

VMMEM, DEFAULT, EXPANDABLE = NAMES = "vmmem", "default", "expandable"


def _pool() -> vmmem.Allocator:
    return vmmem.MemoryManager().get_or_create_allocator("cuda:0")


def use(name: str) -> None:
    """Call it before anything uses CUDA. Raises unless that allocator then serves a tensor."""
    os.environ.pop("PYTORCH_ALLOC_CONF", None)
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"expandable_segments:{name == EXPANDABLE}"
    if name == VMMEM:
        importlib.import_module("vmmem.integrations.torch").install(device="cuda")
    if (serving := _serving(torch.empty(1, device="cuda:0"))) != name:
        raise RuntimeError(f"the allocator {name} was asked for, but {serving} served a tensor")
    torch.cuda.empty_cache()


def _serving(tensor: torch.Tensor) -> str:
    if _pool().owns(tensor.data_ptr()):
        return VMMEM
    if (backend := torch.cuda.get_allocator_backend()) != "native":
        return str(backend)
    (segment,) = torch.cuda.memory_snapshot()
    return EXPANDABLE if segment["is_expandable"] else DEFAULT


def peak_reserved_bytes(name: str) -> int:
    if name == VMMEM:
        return _pool().stats().peak_reserved_bytes
    return int(torch.cuda.max_memory_reserved())
