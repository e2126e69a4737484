"""Sources of memory that users write in Python."""

from typing import Protocol

from vmmem.devices import Device, as_device
from vmmem.errors import InvalidTypeError
from vmmem.native import _ext


class Backend(Protocol):
    """Any object with these two methods can be a backend.

    For stream safety, add ``record_event(device, stream)``, returning an object with ``query()``
    and ``synchronize()``. One with streams of its own can add ``current_stream(device)`` and
    ``record_stream(device, ptr, stream)``. A stream is an integer handle, or None. The methods may
    be called from any thread, and may themselves use vmmem.

    An exception from any of them is raised by the vmmem call that was running. If there is no such
    call, as when an array's last reference is dropped, it goes to ``sys.unraisablehook``; but
    ``KeyboardInterrupt`` and ``SystemExit`` are then raised in the main thread, as Ctrl-C is.
    """

    def alloc(self, device: Device, nbytes: int, alignment: int, stream: int | None) -> int:
        """Return an address. Raise ``MemoryError``, or return 0, to have idle memory released."""

    def free(self, device: Device, ptr: int, nbytes: int, stream: int | None) -> None:
        """Take back what :meth:`alloc` gave."""


def describe_backend(backend: Backend) -> tuple[Backend, bool, bool, bool]:
    """The backend, and which optional methods it has, for the extension's backend.c."""
    if not all(callable(getattr(backend, name, None)) for name in ("alloc", "free")):
        raise InvalidTypeError(f"backend must have the methods alloc and free, got {backend!r}")
    return (
        backend,
        hasattr(backend, "record_event"),
        hasattr(backend, "current_stream"),
        hasattr(backend, "record_stream"),
    )


def register_backend(device_type: int, backend: Backend) -> None:
    """Serve every device of a DLPack type from a backend, for the life of the process.

    The type must not have one yet. To replace the memory of the CPU or a CUDA device, give
    ``backend=`` to a private allocator and make that the default.
    """
    code = as_device((device_type, 0)).type
    _ext.register_backend(code, describe_backend(backend))
