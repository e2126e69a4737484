"""Labels, which name what a thread allocates."""

import contextlib
import threading
from collections.abc import Iterator

from vmmem.errors import InvalidTypeError, InvalidValueError
from vmmem.native.binding import lib


class _Regions(threading.local):
    """The names of this thread's open :func:`label` statements, outermost first."""

    def __init__(self) -> None:
        self.open: dict[object, str] = {}

    def publish(self) -> None:
        path = "/".join(list(self.open.values()))
        lib.vmmem_set_label(path.encode(errors="backslashreplace") or None)


_regions = _Regions()


@contextlib.contextmanager
def label(name: str) -> Iterator[None]:
    """Label what this thread allocates within a ``with`` block, or a decorated function.

    Nested labels are joined with ``/``.
    """
    if not isinstance(name, str):
        raise InvalidTypeError(f"name must be a string, got {name!r}")
    if "\0" in name:
        raise InvalidValueError(f"name must have no NUL character, got {name!r}")
    # Generators and tasks can leave their `with` statements in any order.
    regions, key = _regions.open, object()
    regions[key] = name
    try:
        _regions.publish()
        yield
    finally:
        del regions[key]
        _regions.publish()
