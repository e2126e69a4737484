"""The allocators."""

from __future__ import annotations

import ctypes
import enum
import numbers
import operator
import sys
from types import EllipsisType
from typing import TYPE_CHECKING, Literal, NamedTuple, NoReturn, Self, SupportsIndex, cast

from vmmem.backends import Backend, describe_backend
from vmmem.buffers import Buffer
from vmmem.devices import DeviceLike, as_device
from vmmem.dtypes import DataType, DTypeLike
from vmmem.errors import InvalidTypeError, InvalidValueError
from vmmem.native import _ext
from vmmem.native.binding import NO_DECAY, SUMMARY_BYTES, UNLIMITED, ZERO, CStats, lib
from vmmem.sizes import parse_size
from vmmem.streams import BlockStreams, resolve_stream

if TYPE_CHECKING:
    from vmmem.storage.storage import Storage


class AllocatorType(enum.IntEnum):
    """The kinds of allocator, with TVM's codes. ``"naive"`` and ``"pooled"`` work too."""

    NAIVE = 1
    POOLED = 2


def as_allocator_type(value: object) -> AllocatorType:
    known = isinstance(value, str | int) and not isinstance(value, bool)
    for kind in AllocatorType:
        if known and value in (kind, kind.name.lower()):
            return kind
    error = InvalidValueError if known else InvalidTypeError
    raise error(f"type must be 'naive', 'pooled' or an AllocatorType, got {value!r}")


class Stats(NamedTuple):
    """An allocator's counters. They are exact whenever no other thread is using it."""

    live_bytes: int
    """Bytes in live blocks, as requested."""
    reserved_bytes: int
    """Bytes taken from the backend: live, pending or idle. A pool counts whole pages."""
    pending_bytes: int
    """Bytes that were freed but that a stream may still be using."""
    peak_live_bytes: int
    """The highest ``live_bytes``: exact with one thread; see :ref:`counters` for several."""
    peak_reserved_bytes: int
    """The highest ``reserved_bytes``."""
    live_blocks: int
    """Blocks allocated and not yet freed."""
    allocs: int
    """Successful allocations."""
    frees: int
    """Successful frees."""
    backend_allocs: int
    """Calls that took memory from the backend."""
    page_moves: int
    """Pages moved to another address."""


def _to_bound(value: SupportsIndex | str | None, name: str) -> int:
    if not isinstance(value, str):
        return UNLIMITED if value is None else _ext.as_size(value, name)
    try:
        return parse_size(value)
    except InvalidValueError as error:
        raise InvalidValueError(f"{name}: {error}") from None


def _to_decay(value: object) -> float:
    if value is None:
        return NO_DECAY
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InvalidTypeError(f"decay must be a number of seconds or None, got {value!r}")
    if value < 0 or not value < sys.float_info.max:
        raise InvalidValueError(f"decay must be finite and not negative, or None; got {value!r}")
    return float(value)


def _from_bound(value: int) -> int | None:
    return None if value == UNLIMITED else value


def _as_address(ptr: SupportsIndex) -> int:
    """An integer that no pointer can hold becomes NULL, which no block contains."""
    try:
        address = operator.index(ptr)
    except TypeError:
        raise InvalidTypeError(f"ptr must be an integer, got {ptr!r}") from None
    return address if 0 <= address < 2**64 else 0


class Allocator(_ext.AllocatorBase):
    """What :class:`NaiveAllocator` and :class:`PooledAllocator` have in common.

    Every method is thread-safe. An allocator lives until its last block is freed.
    """

    __slots__ = ()

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        raise InvalidTypeError("Allocator is a base; create a NaiveAllocator or a PooledAllocator")

    def __init_subclass__(cls) -> None:
        if cls.__module__ != __name__:
            raise InvalidTypeError(
                f"cannot define {cls.__name__}: allocation runs in C and would bypass a subclass. "
                "To bring your own memory, give an allocator a backend"
            )

    @property
    def type(self) -> AllocatorType:
        """The kind of allocator."""
        return AllocatorType(lib.vmmem_allocator_get_type(self.handle))

    def alloc(
        self,
        nbytes: SupportsIndex,
        alignment: SupportsIndex = 64,
        type_hint: DTypeLike | None = None,
        *,
        zero: bool = False,
        stream: object = None,
    ) -> Buffer:
        """Allocate a block, which stays live until :meth:`free` or a :class:`Storage` frees it.

        ``alignment`` is a power of two; blocks are aligned to at least 64 bytes, or 256 on CUDA,
        whatever is asked. ``type_hint`` is there for TVM's callers: it is checked, and changes
        nothing. On a device, the block is ready for work on ``stream``.
        """
        # Ctrl-C cannot lose the block in these steps; native/extension/buffer.c explains why.
        buffer = _ext.blank_buffer()
        buffer._take_block_of = self.storage(nbytes, alignment, type_hint, zero=zero, stream=stream)
        return buffer

    def storage(
        self,
        nbytes: SupportsIndex,
        alignment: SupportsIndex = 64,
        type_hint: DTypeLike | None = None,
        *,
        zero: bool = False,
        stream: object = None,
        max_nbytes: SupportsIndex | str | None = None,
    ) -> Storage:
        """Allocate a block as :meth:`alloc` does, owned by a new :class:`Storage`.

        With ``max_nbytes``, a pool sets that many addresses aside, so that :meth:`Storage.resize`
        can grow the storage in place. Only the present size takes memory: see :doc:`growing`.
        """
        size = _ext.as_size(nbytes, "nbytes")
        alignment = _ext.as_size(alignment, "alignment")
        if type_hint is not None:
            DataType(type_hint)
        handle, streams = 0, None
        if stream is not None:
            resolved = resolve_stream(stream, self.device)
            handle, streams = resolved.handle, BlockStreams(resolved)
        flags = ZERO if zero else 0
        most = None if max_nbytes is None else _to_bound(max_nbytes, "max_nbytes")
        return _ext.allocate_storage(self, size, alignment, flags, handle, streams, most)

    @property
    def limit(self) -> int | Literal["auto"] | None:
        """The bound on reserved bytes, or None. It can be set, but not below what is in use.

        It takes a size such as ``"1.5GiB"`` too. A pool on the CPU also takes ``"auto"``, and then
        refuses to grow when the container or the machine would be nearly full: see :doc:`memory`.
        """
        if lib.vmmem_allocator_has_auto_limit(self.handle):
            return "auto"
        return _from_bound(lib.vmmem_allocator_get_limit(self.handle))

    @limit.setter
    def limit(self, limit: SupportsIndex | str | None) -> None:
        if isinstance(limit, str) and limit == "auto":
            lib.vmmem_allocator_set_auto_limit(self.handle)
        else:
            lib.vmmem_allocator_set_limit(self.handle, _to_bound(limit, "limit"))

    @property
    def decay(self) -> float | None:
        """The seconds for which memory stays idle before it goes back, or None to keep it.

        It starts as 5 for a pool of pageable host memory, and as None elsewhere. It can be set on
        any pool but one over your own backend.
        """
        seconds: float = lib.vmmem_allocator_get_decay(self.handle)
        return None if seconds == NO_DECAY else seconds

    @decay.setter
    def decay(self, seconds: float | None) -> None:
        lib.vmmem_allocator_set_decay(self.handle, _to_decay(seconds))

    @property
    def cache_limit(self) -> int | None:
        """The bound on idle bytes, or None. :meth:`resize_cache` sets it."""
        return _from_bound(lib.vmmem_allocator_get_cache_limit(self.handle))

    def resize_cache(self, nbytes: SupportsIndex | str | None) -> int:
        """Bound idle memory from now on, and return the bytes given back.

        The memory that has been idle longest goes first. None removes the bound.
        """
        return int(lib.vmmem_allocator_resize_cache(self.handle, _to_bound(nbytes, "nbytes")))

    def release(self, stream: object = None) -> int:
        """Give idle memory back, other threads' caches included, and return its bytes.

        On the CPU, the free parts of pages that still have a block go back too. Those pages stay
        reserved, so the result leaves them out.

        On a device it first waits for the work on freed blocks: on every stream, or else on
        ``stream``. Naming a stream also frees the blocks that were dropped while it captured.
        """
        released = ctypes.c_size_t()
        handle = None if stream is None else resolve_stream(stream, self.device).handle
        lib.vmmem_allocator_release(self.handle, handle, released)
        return released.value

    def compact(self) -> int:
        """Gather idle pages at consecutive addresses, and return the bytes moved."""
        return int(lib.vmmem_allocator_compact(self.handle))

    def sleep(self, keep: bool = True) -> None:
        """Give all of a pool's memory back, and keep its blocks' addresses; see :doc:`sleep`.

        It first waits for the device. The contents wait in host memory, or with ``keep=False`` are
        dropped, which is all that a pool on the CPU can do. Until :meth:`wake`, arrays may be
        dropped but not used.
        """
        if not isinstance(keep, bool):
            raise InvalidTypeError(f"keep must be True or False, got {keep!r}")
        lib.vmmem_allocator_sleep(self.handle, keep)

    def wake(self) -> None:
        """End a :meth:`sleep`. If the memory cannot be had, this raises and changes nothing."""
        lib.vmmem_allocator_wake(self.handle)

    @property
    def used_memory(self) -> int:
        """The reserved bytes, under TVM's name."""
        return self.stats().reserved_bytes

    def stats(self) -> Stats:
        """Read the counters."""
        counters = CStats()
        lib.vmmem_allocator_stats(self.handle, counters)
        return Stats(*counters)

    @property
    def refusals(self) -> int:
        """The number of requests that have run out of memory."""
        return int(lib.vmmem_allocator_refusals(self.handle))

    def reset_peaks(self) -> None:
        """Set both peaks to the present figures."""
        lib.vmmem_allocator_reset_peaks(self.handle)

    def owns(self, ptr: SupportsIndex) -> bool:
        """Whether an address lies in one of this allocator's live blocks. Any address is safe."""
        return bool(lib.vmmem_allocator_owns(self.handle, _as_address(ptr)))

    def base_ptr(self, ptr: SupportsIndex) -> int | None:
        """The start of the live block that contains an address, or None. Any address is safe."""
        base: int | None = lib.vmmem_allocator_base_ptr(self.handle, _as_address(ptr))
        return base

    def check(self) -> None:
        """Verify every invariant, or raise :class:`CorruptionError`. This visits every block."""
        lib.vmmem_allocator_check(self.handle)

    def summary(self) -> str:
        """A few lines on what is live and reserved, and the largest blocks. It visits every block.

        While the allocator is being recorded, the blocks have their labels.
        """
        text = ctypes.create_string_buffer(SUMMARY_BYTES)
        lib.vmmem_allocator_summary(self.handle, text, len(text))
        return text.value.decode(errors="replace")

    def __repr__(self) -> str:
        stats = self.stats()
        return (
            f"<{self.__class__.__name__} on {self.device}: "
            f"{stats.live_bytes} bytes live, {stats.reserved_bytes} reserved>"
        )

    def __reduce__(self) -> NoReturn:
        raise InvalidTypeError(f"{self!r} cannot be copied or pickled")


def _create(
    kind: AllocatorType,
    device: DeviceLike,
    backend: Backend | None,
    limit: SupportsIndex | str | None,
) -> Allocator:
    place = as_device(device)
    described = None if backend is None else describe_backend(backend)
    allocator = _ext.create_allocator(place, kind, described)
    allocator.limit = limit
    return allocator


class NaiveAllocator(Allocator):
    """A private allocator that calls the backend for each block, and keeps nothing idle.

    Its :attr:`~Allocator.used_memory` is exactly the live bytes, plus any that are pending on a
    stream. ``backend`` replaces the device's own source of memory.
    """

    __slots__ = ()

    def __new__(
        cls,
        device: DeviceLike,
        *,
        backend: Backend | None = None,
        limit: SupportsIndex | str | None = None,
    ) -> Self:
        return cast(Self, _create(AllocatorType.NAIVE, device, backend, limit))


class PooledAllocator(Allocator):
    """A private pool, which keeps freed pages and moves them to where they are needed next.

    It reserves memory in pages of 2 MiB, so ``limit`` counts in whole pages. ``backend``
    replaces the device's own source of memory. If ``decay`` is left out, the device decides: see
    :attr:`~Allocator.decay`.
    """

    __slots__ = ()

    def __new__(
        cls,
        device: DeviceLike,
        *,
        backend: Backend | None = None,
        limit: SupportsIndex | str | None = None,
        cache_limit: SupportsIndex | str | None = None,
        decay: float | EllipsisType | None = ...,
    ) -> Self:
        bound = _to_bound(cache_limit, "cache_limit")
        pool = _create(AllocatorType.POOLED, device, backend, limit)
        lib.vmmem_allocator_resize_cache(pool.handle, bound)
        if decay is not ...:
            pool.decay = decay
        return cast(Self, pool)


def as_allocator(value: object) -> Allocator:
    if not isinstance(value, Allocator):
        raise InvalidTypeError(f"allocator must be a vmmem.Allocator, got {value!r}")
    return value
