"""Memory for weights and activations."""

import math

import numpy as np
from numpy.typing import NDArray

import vmmem

Tensor = NDArray[np.float32]
Shape = tuple[int, ...]


class Memory:
    """Where the executor's tensors come from: a vmmem allocator, or else NumPy."""

    def __init__(self, kind: str) -> None:
        manager = vmmem.MemoryManager.global_instance()
        self.allocator = None if kind == "numpy" else manager.get_or_create_allocator("cpu", kind)

    def empty(self, *shape: int) -> Tensor:
        if self.allocator is None:
            return np.empty(shape, np.float32)
        return np.asarray(vmmem.empty(shape, "float32", allocator=self.allocator))

    def carve(self, shapes: dict[str, Shape]) -> dict[str, Tensor]:
        """Lay tensors side by side in one Storage, which lives as long as any of them."""
        if self.allocator is None:
            return {name: self.empty(*shape) for name, shape in shapes.items()}
        offsets, end = {}, 0
        for name, shape in shapes.items():
            offsets[name] = end
            end += (4 * math.prod(shape) + 63) // 64 * 64
        storage = self.allocator.storage(end)
        return {
            name: np.asarray(storage.alloc_ndarray(offsets[name], shape, "float32"))
            for name, shape in shapes.items()
        }
