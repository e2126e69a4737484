"""Memory for CUDA graphs."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import NoReturn, Self

from vmmem.allocators import Allocator, PooledAllocator
from vmmem.devices import CUDA
from vmmem.errors import InvalidTypeError, InvalidValueError
from vmmem.native import _ext
from vmmem.streams import LEGACY, resolve_stream, with_owner


class GraphMemory(_ext.GraphMemoryBase):
    """The part of a CUDA pool that is set aside for some graphs: see :doc:`graphs`.

    It keeps every address that they use mapped, and away from other work, until :meth:`release`.
    If it is dropped before that, it keeps them for good, and gives a ``ResourceWarning``.
    """

    __slots__ = ("__weakref__",)

    def __new__(cls, pool: Allocator) -> Self:
        if not isinstance(pool, Allocator):
            raise InvalidTypeError(f"pool must be a vmmem.PooledAllocator, got {pool!r}")
        if not isinstance(pool, PooledAllocator) or pool.device.type != CUDA:
            raise InvalidValueError(f"pool must be a pool of a CUDA device, got {pool!r}")
        return super().__new__(cls, pool)

    def use(self, stream: object) -> AbstractContextManager[Self, None]:
        """Within a ``with`` block, serve ``stream`` from this memory while it captures.

        That covers the streams that are forked from it, in any thread. Begin and end the capture
        inside the block.
        """
        if self._released:
            raise InvalidValueError(f"cannot use {self!r}: it was released")
        resolved = resolve_stream(stream, self._pool.device)
        if resolved.handle == LEGACY:
            raise InvalidValueError(
                f"stream is {stream!r}, the legacy default stream, which CUDA cannot capture"
            )
        return self._use(resolved.handle, with_owner(resolved) or resolved)

    def release(self) -> None:
        """Give the memory back to the pool. Its graphs must not be launched again.

        It waits for the device, since their last launches may still be running. Live blocks stay
        valid. A second call does nothing.
        """
        self._release()

    def __repr__(self) -> str:
        return f"<GraphMemory on {self._pool.device}{', released' if self._released else ''}>"

    def __reduce__(self) -> NoReturn:
        raise InvalidTypeError(f"{self!r} cannot be copied or pickled")
