"""The owner of one block."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, SupportsIndex, final

from vmmem.buffers import Buffer
from vmmem.devices import DeviceLike, as_device
from vmmem.errors import InvalidTypeError, InvalidValueError
from vmmem.native import _ext
from vmmem.storage import mapped_files, ordering, pickling
from vmmem.storage.sharing import memory as sharing
from vmmem.streams import resolve_stream


@final
class Storage(_ext.StorageBase):
    """Takes ownership of a :class:`Buffer`, and carves arrays from it.

    The block returns to the allocator that made it as soon as the storage, its views and their
    exports are all gone. The garbage collector plays no part.
    """

    __slots__ = ()

    if TYPE_CHECKING:

        def __new__(cls, buffer: Buffer) -> Storage: ...

    else:
        __new__ = staticmethod(_ext.storage_from_buffer)

    def __init_subclass__(cls) -> None:
        raise InvalidTypeError("Storage cannot be subclassed")

    @staticmethod
    def from_pointer(
        ptr: SupportsIndex,
        nbytes: SupportsIndex,
        device: DeviceLike,
        *,
        owner: object = None,
        deleter: Callable[[int], object] | None = None,
        readonly: bool = False,
    ) -> Storage:
        """Borrow memory at a raw address. Nothing checks that the memory is really there.

        ``owner`` is kept alive while the memory is in use. When that ends, ``deleter(ptr)`` is
        called once, unless the interpreter is already shutting down.
        """
        if deleter is not None and not callable(deleter):
            raise InvalidTypeError(f"deleter must be callable, got {deleter!r}")
        address, size = _ext.as_size(ptr, "ptr"), _ext.as_size(nbytes, "nbytes")
        return _ext.borrow(address, size, as_device(device), readonly, owner, deleter)

    from_file = staticmethod(mapped_files.from_file)

    @staticmethod
    def shared(nbytes: SupportsIndex, device: DeviceLike = "cpu") -> Storage:
        """New memory that :mod:`multiprocessing` passes, with its views, without a copy.

        It reads as zero, and lasts until every process has dropped it or ended. No allocator owns
        it, so no limit counts it. See :doc:`sharing`.
        """
        return sharing.create(_ext.as_size(nbytes, "nbytes"), as_device(device))

    def detach(self) -> Buffer:
        """Give ownership back as a :class:`Buffer`, and leave this storage unusable.

        It is refused while there are views or exports, and for borrowed memory.
        """
        # Ctrl-C cannot lose the block in these steps; native/extension/buffer.c explains why.
        buffer = _ext.blank_buffer()
        buffer._take_block_of = self
        return buffer

    @property
    def stream(self) -> object:
        """The stream that the memory was allocated on, as it was given; None if none was."""
        streams = self._streams
        return streams.allocation.owner if streams and streams.allocation else None

    def in_same_stream(self, stream: object) -> bool:
        """Whether the memory was allocated on ``stream``, however that is spelled."""
        return ordering.is_allocation_stream(self, stream)

    def record_stream(self, stream: object) -> None:
        """Declare that ``stream`` uses this memory too.

        When the memory is dropped, it is not reused until the stream has finished the work queued
        on it by then. A stream object is kept alive; with an integer handle, that is up to you.
        """
        ordering.record(self, resolve_stream(stream, self.device))

    def erase_stream(self, stream: object) -> None:
        """Undo :meth:`record_stream`. The allocation stream cannot be erased."""
        ordering.erase(self, resolve_stream(stream, self.device))

    def __sizeof__(self) -> int:
        try:
            return super().__sizeof__() + self.nbytes
        except InvalidValueError:  # it was detached
            return super().__sizeof__()

    def __repr__(self) -> str:
        try:
            place = f"nbytes={self.nbytes}, data_ptr={self.data_ptr:#x}, device='{self.device}'"
        except InvalidValueError:
            return "Storage(detached)"
        unowned = "shared" if sharing.memory_of(self) else "borrowed"
        source = self.allocator.type.name.lower() if self.allocator else unowned
        return f"Storage({place}, {source})"

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.restore_storage, (self.alloc_ndarray(0, self.nbytes, "uint8"),)
