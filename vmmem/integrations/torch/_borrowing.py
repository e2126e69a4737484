"""vmmem's arrays from PyTorch's allocators."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, SupportsIndex

from vmmem.allocators import Allocator, NaiveAllocator
from vmmem.devices import CPU, CUDA, PINNED, Device, DeviceLike, as_device
from vmmem.dtypes import DTypeLike
from vmmem.errors import DeviceError, InvalidValueError
from vmmem.integrations.torch._shim import torch
from vmmem.storage.ndarray import NDArray
from vmmem.storage.storage import Storage
from vmmem.streams import LEGACY


class TorchBackend:
    """A :class:`~vmmem.Backend` whose blocks are tensors. :func:`backend` makes one."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._tensors: dict[int, Any] = {}

    def _new_tensor(self, nbytes: int, stream: int | None) -> Any:
        pinned = self._device.type == PINNED
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=pinned)

    def alloc(self, device: Device, nbytes: int, alignment: int, stream: int | None) -> int:
        if device != self._device:
            raise InvalidValueError(f"this backend serves {self._device}, not {device}")
        try:
            tensor = self._new_tensor(nbytes, stream)
        except RuntimeError as error:
            # Only some of PyTorch's allocators have an error class for this.
            if not any(words in str(error) for words in ("out of memory", "allocate memory")):
                raise
            raise MemoryError(str(error)) from error
        ptr = int(tensor.data_ptr())
        self._tensors[ptr] = tensor
        return ptr

    def free(self, device: Device, ptr: int, nbytes: int, stream: int | None) -> None:
        del self._tensors[ptr]

    def empty_cache(self) -> None:
        """Have PyTorch give back its idle memory of this kind. On the CPU it keeps none."""
        if self._device.type == CUDA:
            torch.cuda.empty_cache()
        elif self._device.type == PINNED:
            torch._C._host_emptyCache()


def _torch_stream(device: Device, handle: int | None) -> Any:
    if not handle or handle == LEGACY:
        return torch.cuda.default_stream(device.id)
    if (current := torch.cuda.current_stream(device.id)).cuda_stream == handle:
        return current  # an allocator can do better for a stream that it knows to be PyTorch's
    return torch.cuda.ExternalStream(handle, device.id)


class _CudaBackend(TorchBackend):
    def _new_tensor(self, nbytes: int, stream: int | None) -> Any:
        with torch.cuda.stream(_torch_stream(self._device, stream)):
            return torch.empty(nbytes, dtype=torch.uint8, device=str(self._device))

    def current_stream(self, device: Device) -> int:
        return int(torch.cuda.current_stream(device.id).cuda_stream)

    def record_stream(self, device: Device, ptr: int, stream: int | None) -> None:
        self._tensors[ptr].record_stream(_torch_stream(device, stream))


def backend(device: DeviceLike) -> TorchBackend:
    """Borrow from PyTorch's CPU, CUDA or pinned allocator. Give it to a ``NaiveAllocator``.

    On CUDA, an allocation with no ``stream`` is made on PyTorch's current one, and
    ``record_stream`` is passed on to PyTorch.
    """
    place = as_device(device)
    if place.type not in (CPU, CUDA, PINNED):
        raise InvalidValueError(f"device must be the CPU, CUDA or pinned, got {place}")
    if place.type != CPU and not torch.cuda.is_available():
        raise DeviceError(f"PyTorch {torch.__version__} cannot allocate on {place}")
    return (_CudaBackend if place.type == CUDA else TorchBackend)(place)


class Scratch:
    """Memory for the length of a :func:`scratch` block."""

    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        self._storages: list[Storage] = []
        self._arrays: list[NDArray] = []
        self._open = True

    @property
    def allocator(self) -> Allocator:
        """The naive allocator that borrows from PyTorch. There is one for each device."""
        return self._allocator

    def _source(self) -> Allocator:
        if not self._open:
            raise InvalidValueError("this scratch block has ended")
        return self._allocator

    def alloc(self, nbytes: SupportsIndex, *, zero: bool = False) -> int:
        """The address of a block, for a native kernel."""
        self._storages.append(storage := self._source().storage(nbytes, zero=zero))
        return storage.data_ptr

    def empty(
        self,
        shape: SupportsIndex | Sequence[SupportsIndex],
        dtype: DTypeLike = "float32",
        *,
        zero: bool = False,
    ) -> NDArray:
        """An array, which is left with no elements when the block ends."""
        self._arrays.append(array := self._source().empty(shape, dtype, zero=zero))
        return array

    def _end(self) -> None:
        self._open = False
        nothing = Storage.from_pointer(0, 0, self._allocator.device)
        while self._arrays:
            self._arrays.pop()._drop_memory(nothing)
        self._storages.clear()


_scratch_allocators: dict[Device, Allocator] = {}


def _scratch_allocator(device: Device) -> Allocator:
    if device not in _scratch_allocators:  # of racing threads, the first one's allocator stays
        _scratch_allocators.setdefault(device, NaiveAllocator(device, backend=backend(device)))
    return _scratch_allocators[device]


@contextlib.contextmanager
def scratch(device: DeviceLike = "cpu") -> Iterator[Scratch]:
    """Borrow memory from PyTorch for one operator, and return it when the ``with`` block ends.

    A view or an export that outlives the block stays valid, and holds its memory until it is gone.
    """
    memory = Scratch(_scratch_allocator(as_device(device)))
    try:
        yield memory
    finally:
        memory._end()
