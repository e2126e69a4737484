"""Gives a model's tensors their memory: a mapping on the CPU, and one storage elsewhere."""

import traceback
from collections.abc import Callable, Iterable

from vmmem.allocators import Allocator
from vmmem.devices import CPU, CUDA, PINNED, DeviceLike
from vmmem.errors import DeviceError
from vmmem.manager import choose_allocator
from vmmem.storage.mapped_files import FilePath, as_path, map_range
from vmmem.storage.ndarray import NDArray
from vmmem.storage.storage import Storage
from vmmem.weights.header import Tensor, element_alignment
from vmmem.weights.shards import Shard, find_shards, read_into
from vmmem.weights.uploading import Uploader

# What cudaMalloc gives, and so the most that kernels assume.
TENSOR_ALIGNMENT = 256


def load(path: FilePath, device: DeviceLike, allocator: Allocator | None) -> dict[str, NDArray]:
    name, source = as_path(path), choose_allocator(device, allocator)
    if source.device.type not in (CPU, CUDA, PINNED):
        raise DeviceError(f"cannot load weights to device {source.device}: vmmem cannot reach it")
    place = _map_or_copy if source.device.type == CPU else _read_into_one_storage
    try:
        return place(find_shards(name), source)
    except BaseException as error:
        # The traceback's variables would keep a half-loaded model alive for as long as the error
        # is: while a handler tries again, or for ever in a notebook.
        traceback.clear_frames(error.__traceback__)
        raise


def _bytes_of(storage: Storage) -> memoryview:
    return memoryview(storage.alloc_ndarray(0, storage.nbytes, "uint8"))


def _map_or_copy(shards: list[Shard], allocator: Allocator) -> dict[str, NDArray]:
    """Each copy is a block of its own, so that dropping a tensor frees its memory."""
    arrays = {}
    for shard in shards:
        with shard.opened() as file:
            mapping = None
            for tensor in shard.tensors:
                if tensor.start % element_alignment(tensor.dtype):
                    storage, offset = allocator.storage(tensor.nbytes), 0
                    read_into(_bytes_of(storage), file, tensor)
                else:
                    if mapping is None:
                        mapping = map_range(file, 0, shard.size, "c")
                    storage, offset = mapping, tensor.start
                arrays[tensor.name] = storage.alloc_ndarray(offset, tensor.shape, tensor.dtype)
    return arrays


def _padded_size(tensor: Tensor) -> int:
    return tensor.nbytes + -tensor.nbytes % TENSOR_ALIGNMENT


def _read_into_one_storage(shards: list[Shard], allocator: Allocator) -> dict[str, NDArray]:
    tensors = [tensor for shard in shards for tensor in shard.tensors]
    storage = allocator.storage(sum(map(_padded_size, tensors)), TENSOR_ALIGNMENT)
    if allocator.device.type == CUDA:
        uploader = Uploader(storage)
        _read_in_order(shards, uploader.next_bytes)
        uploader.finish()
    else:
        _read_in_order(shards, _consecutive_parts(_bytes_of(storage)))
    arrays, offset = {}, 0
    for tensor in tensors:
        arrays[tensor.name] = storage.alloc_ndarray(offset, tensor.shape, tensor.dtype)
        offset += _padded_size(tensor)
    return arrays


def _consecutive_parts(rest: memoryview) -> Callable[[int], list[memoryview]]:
    def next_bytes(nbytes: int) -> list[memoryview]:
        nonlocal rest
        part, rest = rest[:nbytes], rest[nbytes:]
        return [part]

    return next_bytes


def _read_in_order(shards: list[Shard], next_bytes: Callable[[int], Iterable[memoryview]]) -> None:
    for shard in shards:
        with shard.opened() as file:
            for tensor in shard.tensors:
                done = 0
                for piece in next_bytes(tensor.nbytes):
                    read_into(piece, file, tensor, done)
                    done += len(piece)
                # Saving the storage must not reveal what its memory held before.
                for piece in next_bytes(_padded_size(tensor) - tensor.nbytes):
                    piece[:] = bytes(len(piece))
