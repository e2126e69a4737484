"""One buffer, as programs give it to a table and get it back."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, NoReturn, Self

from vmmem.lifetimes.stacks import Stack

_ATTRIBUTES = ("stack", "freed", "lower_time", "upper_time")


class _Fields(NamedTuple):
    id: Hashable
    """Its name, which no other buffer has."""
    lower: int
    """The first step at which it is live."""
    upper: int
    """The first step at which it is no longer live."""
    size: int
    """Its size in bytes."""
    alignment: int = 1
    """What its offset must be a multiple of."""
    offset: int | None = None
    """Where a plan has placed it. If this is given to the planner, the buffer must stay there."""
    label: str = ""
    """Text for reports."""
    hint: int | None = None
    """A suggested offset. It is accepted, and not used."""
    gaps: Sequence[object] = ()
    """Steps at which the planner may give its bytes to other buffers. ``(L, U)`` says that it is
    unused from ``L`` up to ``U``, and ``(L, U, (a, b))`` that only its bytes from ``a`` up to ``b``
    are used then."""


class Lifetime(_Fields):
    """One buffer, which is live from ``lower`` up to, but not including, ``upper``.

    It is a named tuple of the nine fields from ``id`` to ``gaps``. The keyword-only attributes say
    what a recording saw, and take no part in unpacking or comparing.
    """

    stack: Stack = ()
    """The frames that allocated it, innermost first, if stacks were recorded."""
    freed: bool = True
    """False if it was still live when the trace ended."""
    lower_time: float | None = None
    """When it was allocated, in seconds since the Unix epoch."""
    upper_time: float | None = None
    """When it was freed, or else when the trace ended."""

    def __new__(
        cls,
        id: Hashable,
        lower: int,
        upper: int,
        size: int,
        alignment: int = 1,
        offset: int | None = None,
        label: str = "",
        hint: int | None = None,
        gaps: Sequence[object] = (),
        *,
        stack: Stack = (),
        freed: bool = True,
        lower_time: float | None = None,
        upper_time: float | None = None,
    ) -> Self:
        self = tuple.__new__(cls, (id, lower, upper, size, alignment, offset, label, hint, gaps))
        # Without these attributes, a buffer needs no dictionary and is about a third of the size.
        if stack != () or freed is not True or lower_time is not None or upper_time is not None:
            vars(self).update(
                stack=stack, freed=freed, lower_time=lower_time, upper_time=upper_time
            )
        return self

    def _replace(self, /, **changes: Any) -> Self:
        attributes = {name: changes.pop(name, getattr(self, name)) for name in _ATTRIBUTES}
        changed = super()._replace(**changes)
        vars(changed).update(attributes)
        return changed

    __replace__ = _replace

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError(f"cannot change {name!r}: a Lifetime is read-only; use _replace")

    __delattr__ = __setattr__
