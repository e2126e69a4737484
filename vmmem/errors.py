"""Each error derives from :class:`Error` and from the built-in that a caller would catch."""


class Error(Exception):
    """The base of every error that vmmem raises."""


class OutOfMemoryError(Error, MemoryError):
    """A request does not fit. The message gives the requested, live, reserved and limit bytes."""

    @property
    def summary(self) -> str:
        """The allocator's :meth:`~Allocator.summary` at the time. The message ends with it too."""
        return str(self).partition("\n")[2]


class DeviceError(Error, RuntimeError):
    """A device is not available, or its backend failed."""


class InvalidValueError(Error, ValueError):
    """An argument is out of range, or its object is in the wrong state."""


class InvalidTypeError(Error, TypeError):
    """An argument is of the wrong type."""


class InvalidIndexError(Error, IndexError):
    """An index is out of bounds, or is of a kind that cannot give a view."""


class NotFoundError(Error, LookupError):
    """The manager has no such allocator."""


class ExchangeError(Error, BufferError):
    """Memory cannot be shared in the way that was asked for."""


class CorruptionError(Error, RuntimeError):
    """:meth:`Allocator.check` found a broken invariant, or debug mode a stray write."""


class HookError(Error, RuntimeError):
    """A host library cannot be hooked or unhooked. The message says why."""


_BY_STATUS: dict[int, type[Error]] = {
    1: InvalidValueError,
    2: OutOfMemoryError,
    3: NotFoundError,
    4: DeviceError,
    5: InvalidValueError,
    6: CorruptionError,
}


def error_for_status(status: int, message: bytes) -> Error:
    """The exception for a failed call of the C library."""
    return _BY_STATUS.get(status, Error)(message.decode(errors="replace"))
