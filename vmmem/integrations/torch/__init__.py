"""PyTorch's tensors from vmmem's allocators, and vmmem's arrays from PyTorch's."""

from vmmem.integrations.torch._borrowing import Scratch, TorchBackend, backend, scratch
from vmmem.integrations.torch._hooking import install, mem_pool

__all__ = ["Scratch", "TorchBackend", "backend", "install", "mem_pool", "scratch"]
