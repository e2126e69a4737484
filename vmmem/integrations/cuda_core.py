"""A vmmem allocator as a ``cuda.core`` memory resource. It needs the ``cuda`` extra."""

from typing import Any

try:
    import cuda.core
except ImportError as error:
    raise ImportError("this module needs cuda.core: install vmmem with its [cuda] extra") from error

from vmmem.allocators import Allocator
from vmmem.devices import CUDA, PINNED, DeviceLike
from vmmem.errors import InvalidValueError
from vmmem.integrations._hooks import release_numbers
from vmmem.manager import choose_allocator
from vmmem.storage.storage import Storage

# Earlier releases cannot wrap a pointer together with its stream, which allocate() needs.
if release_numbers(cuda.core.__version__) < [1, 2]:
    raise ImportError(
        f"this module needs cuda-core 1.2 or later, but {cuda.core.__version__} is installed: "
        "run `pip install --upgrade cuda-core`"
    )


def _as_stream(stream: Any) -> object:
    """cuda.core may pass a graph builder in place of its stream."""
    return stream if hasattr(stream, "__cuda_stream__") else getattr(stream, "stream", stream)


class MemoryResource(cuda.core.MemoryResource):  # type: ignore[misc]
    """Serves ``cuda.core`` from an allocator of CUDA or pinned memory.

    With no ``allocator``, that is the default of ``device``, which in turn defaults to ``cuda:0``.
    """

    def __init__(
        self, device: DeviceLike | None = None, *, allocator: Allocator | None = None
    ) -> None:
        self.allocator = choose_allocator(device or (None if allocator else "cuda"), allocator)
        if self.allocator.device.type not in (CUDA, PINNED):
            raise InvalidValueError(f"device must be CUDA or pinned, got {self.allocator.device}")
        self._storages: dict[int, Storage] = {}

    def allocate(self, size: int, *, stream: Any = None) -> Any:
        """A ``cuda.core.Buffer`` that is ready for work on ``stream``."""
        storage = self.allocator.storage(size, stream=_as_stream(stream))
        buffer = cuda.core.Buffer.from_handle(storage.data_ptr, size, mr=self, stream=stream)
        self._storages[storage.data_ptr] = storage
        return buffer

    def deallocate(self, ptr: Any, size: int, *, stream: Any = None) -> None:
        """Free a buffer, once ``stream`` and the allocation stream are done with it."""
        storage = self._storages.get(int(ptr))
        if storage is None:
            raise InvalidValueError(f"ptr {int(ptr):#x} is not a live buffer of this resource")
        if stream is not None:
            storage.record_stream(_as_stream(stream))
        del self._storages[int(ptr)]

    @property
    def is_device_accessible(self) -> bool:
        return True

    @property
    def is_host_accessible(self) -> bool:
        return self.allocator.device.type == PINNED

    @property
    def is_managed(self) -> bool:
        return False

    @property
    def device_id(self) -> int:
        return -1 if self.is_host_accessible else self.allocator.device.id
