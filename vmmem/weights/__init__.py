"""Loads a model's weights from safetensors files."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vmmem.allocators import Allocator
    from vmmem.devices import DeviceLike
    from vmmem.storage.mapped_files import FilePath
    from vmmem.storage.ndarray import NDArray


def load_safetensors(
    path: FilePath, device: DeviceLike = "cpu", *, allocator: Allocator | None = None
) -> dict[str, NDArray]:
    """Load a safetensors file, or a sharded model by its index, whose name ends in ``.json``.

    On the CPU the tensors are mapped, and writing to one never changes the file. Only those that
    the file misaligns are copied, to memory from ``allocator``. On CUDA and in pinned memory, all
    are views of one storage from ``allocator``, and are complete when the call returns. Without an
    allocator, one is chosen as in :func:`empty`.

    A damaged file raises :class:`InvalidValueError` before any tensor is allocated. See
    :doc:`weights`.
    """
    # A program that loads no weights should not wait for the JSON parser to be imported.
    from vmmem.weights import loading

    return loading.load(path, device, allocator)
