"""Devices, named by DLPack's codes."""

import ctypes
import re
from typing import NamedTuple, TypeAlias

from vmmem.errors import DeviceError, InvalidTypeError, InvalidValueError
from vmmem.native import _ext
from vmmem.native.binding import lib

CPU, CUDA, PINNED = 1, 2, 3
_NAMES = {CPU: "cpu", CUDA: "cuda", PINNED: "pinned"}
_CODES = {name: code for code, name in _NAMES.items()}
_INT32_END = 2**31


class Device(NamedTuple):
    """Where memory lives. Any ``device`` argument also takes a string such as ``"cuda:1"``."""

    type: int
    """DLPack's code: 1 for the CPU, 2 for CUDA, 3 for pinned host memory."""
    id: int = 0
    """The index among devices of that type."""

    def __str__(self) -> str:
        name = _NAMES.get(self.type, self.type)
        return str(name) if is_host(self) and self.id == 0 else f"{name}:{self.id}"


DeviceLike: TypeAlias = Device | tuple[int, int] | str


def cpu() -> Device:
    """Pageable host memory."""
    return Device(CPU, 0)


def cuda(id: int = 0) -> Device:
    """A CUDA device."""
    return as_device((CUDA, id))


def pinned() -> Device:
    """Page-locked host memory."""
    return Device(PINNED, 0)


def cuda_device_count() -> int:
    """The number of CUDA devices that this process can use: 0 if there is no driver."""
    count = ctypes.c_int()
    try:
        lib.vmmem_cuda_device_count(count)
    except DeviceError:
        return 0
    return count.value


class MemoryInfo(NamedTuple):
    """A CUDA device's memory, in bytes."""

    free: int
    """The driver's estimate. A pool's idle memory does not count as free."""
    total: int
    """The device's size."""


def cuda_memory_info(device: DeviceLike | int = 0) -> MemoryInfo:
    """A CUDA device's free and total memory."""
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    lib.vmmem_cuda_memory_info(as_cuda_device(device).id, free, total)
    return MemoryInfo(free.value, total.value)


def cuda_enable_peer_access(device: DeviceLike | int, peer: DeviceLike | int) -> None:
    """Let kernels on ``peer`` use the pooled memory of ``device``, if the hardware can.

    That covers present and future blocks. Devices that vmmem has used get it by themselves.
    """
    lib.vmmem_cuda_enable_peer_access(as_cuda_device(device).id, as_cuda_device(peer).id)


def as_cuda_device(value: DeviceLike | int) -> Device:
    device = cuda(value) if isinstance(value, int) else as_device(value)
    if device.type != CUDA:
        raise InvalidValueError(f"device must be a CUDA device, got {device}")
    return device


def is_host(device: Device) -> bool:
    return device.type in (CPU, PINNED)


def _parse(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([a-z]+|[0-9]{1,10}(?=:))(?::([0-9]{1,10}))?", text)
    if not match or not (match[1] in _CODES or match[1].isdigit()):
        raise InvalidValueError(
            f"unknown device {text!r}; expected 'cpu', 'pinned', 'cuda' or 'cuda:N'"
        )
    return _CODES.get(match[1]) or int(match[1]), int(match[2] or 0)


def as_device(value: object) -> Device:
    pair = _parse(value) if isinstance(value, str) else value
    if not isinstance(pair, tuple) or len(pair) != 2:
        raise InvalidTypeError(f"device must be a Device or a string such as 'cpu', got {value!r}")
    device = Device(_ext.as_size(pair[0], "device type"), _ext.as_size(pair[1], "device id"))
    if not 0 < device.type < _INT32_END or device.id >= _INT32_END:
        raise InvalidValueError(f"unknown device {value!r}: its type or id is out of range")
    if is_host(device) and device.id != 0:
        raise InvalidValueError(f"unknown device {value!r}: the id of host memory is always 0")
    return device
